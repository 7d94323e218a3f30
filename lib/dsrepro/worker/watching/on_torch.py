"""Which of torch's functions are tapped, and what each call tells the watcher.

`arming.py` calls `tap` once torch has been imported. Each function below then stands around the one that the
table in `tap` pairs it with. It is called with the watcher, the original, and the original's arguments. Those
may come by keyword, so a parameter that is spelt out here, such as `parameters`, must keep torch's name.
Calls of modules go straight to the watcher, and optimizers' steps are seen through torch's global hooks.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dsrepro.worker.measures import tensors_in
from dsrepro.worker.probes.calls import argument, around_modules, wrap
from dsrepro.worker.watching.follower import Follower
from dsrepro.worker.watching.optimizers import holds_any, weights_of
from dsrepro.worker.watching.passes import ScaledLoss
from dsrepro.worker.watching.training import scale_of
from dsrepro.worker.watching.watcher import Watcher
from dsrepro.worker.watching.writer import WorldPlace


def tap(watcher: Watcher) -> None:
    """Installs the taps. A function that this torch lacks is left out."""
    around_modules(watcher.enter_module, watcher.leave_module, watcher.shortcut)
    watcher.journal.tap()

    steps = _OptimizerSteps(watcher)
    # A script may compile its optimizer's step, and the hooks with it. The remedy takes no bound method.
    untraced = getattr(torch, "_disable_dynamo", lambda hook: hook)
    register_optimizer_step_pre_hook(untraced(lambda *args: steps.before(*args)))
    register_optimizer_step_post_hook(untraced(lambda *args: steps.after(*args)))

    grad_scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    taps: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch.distributed, "init_process_group", _join_group),
        (torch.nn.parallel.DistributedDataParallel, "__init__", _build_ddp),
        (torch.optim.Optimizer, "__init__", _build_optimizer),
        (grad_scaler, "scale", _scale),
        (torch.autograd, "backward", partial(_backward, steps)),
        (torch.autograd, "grad", _grad),
        # Without DeepSpeed, the script's clipping is the step's.
        (torch.nn.utils, "clip_grad_norm_", _clip),
        (torch.nn.utils.clip_grad, "clip_grad_norm_", _clip),
        (torch.nn.utils, "clip_grads_with_norm_", _clip_with_norm),
        # With DeepSpeed it is only a request, which may not reach the gradient.
        (torch.nn.utils, "clip_grad_norm_", _request_norm_clip),
        (torch.nn.utils.clip_grad, "clip_grad_norm_", _request_norm_clip),
        (torch.nn.utils, "clip_grad_value_", _request_value_clip),
        (torch.nn.utils.clip_grad, "clip_grad_value_", _request_value_clip),
        (torch.optim.lr_scheduler.LRScheduler, "step", _step_scheduler),
        (torch.optim.Optimizer, "zero_grad", _zero_grad),
        (torch.nn.Module, "zero_grad", _zero_grad),
        (torch, "save", _save),
        (torch.nn.Module, "load_state_dict", _load),
        (sys, "excepthook", _uncaught),
        (sys, "exit", _exit),
        (os, "_exit", _exit_at_once),
    ]
    for owner, name, around in taps:
        wrap(owner, name, partial(around, watcher))
    wrap(grad_scaler, "step", steps.under_scaler)


def tap_fsdp(watcher: Watcher) -> None:
    """FSDP2 puts a gathered parameter in a sharded one's place while its module runs. We need both."""

    def build_param(build: Callable[..., None], holder: Any, *args: Any, **kwargs: Any) -> None:
        build(holder, *args, **kwargs)
        watcher.fsdp_params.add(holder)

    if module := sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param"):
        wrap(module.FSDPParam, "__init__", build_param)


def tap_accelerate(watcher: Watcher) -> None:
    """Under DeepSpeed, accelerate's `clip_grad_norm_` returns without calling torch's."""

    def request_clip(clip: Callable[..., Any], accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        return _request_norm_clip(watcher, partial(clip, accelerator), *args, **kwargs)

    wrap(sys.modules["accelerate.accelerator"].Accelerator, "clip_grad_norm_", request_clip)


# Setting up.


def _join_group(watcher: Watcher, join: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A job can hang before it has a process group, so the heartbeat starts under the launcher's rank."""
    with watcher.guard():
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            watcher.become_a_rank(WorldPlace(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])))
    join(*args, **kwargs)
    watcher.journal.progress += 1


def _build_ddp(watcher: Watcher, build: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    build(wrapper, *args, **kwargs)
    with watcher.guard():
        watcher.passes.wrapped_in_ddp.add(wrapper.module)


def _build_optimizer(
    watcher: Watcher, build: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    build(optimizer, *args, **kwargs)
    watcher.note_optimizer(optimizer)


# The backward pass.


def _scale(watcher: Watcher, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    scaled = scale(scaler, outputs)
    with watcher.guard():
        if watcher.is_on and scaler.is_enabled():
            watcher.passes.scaled_loss = ScaledLoss(outputs, scaled, read_scale=partial(scale_of, scaler))
    return scaled


# `threads.py` knows this tap by its name.
def _backward(
    steps: _OptimizerSteps, watcher: Watcher, run: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any
) -> Any:
    steps.forget_failed_step()
    roots = list(tensors_in(tensors))
    # Only one tensor with no gradient handed in can be a loss. Anything else goes to the watcher as a list.
    is_one_loss = len(roots) == 1 and argument(args, kwargs, 0, "grad_tensors") is None
    if not roots or watcher.begin_backward(roots[0] if is_one_loss else roots) is None:
        return run(tensors, *args, **kwargs)
    try:
        return run(tensors, *args, **kwargs)
    finally:
        watcher.end_backward(roots)


def _grad(watcher: Watcher, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`autograd.grad` within a backward pass runs our hooks on the weights, but adds to no `weight.grad`."""
    listening = [follower for follower in watcher.followers if follower.backward and not follower.is_muted]
    for follower in listening:
        follower.is_muted = True
    try:
        return run(*args, **kwargs)
    finally:
        for follower in listening:
            follower.is_muted = False


# Clipping.


def _clip(
    watcher: Watcher, clip: Callable[..., Tensor], parameters: Any, *args: Any, **kwargs: Any
) -> Tensor:
    parameters = _readable_twice(watcher, parameters)
    norm = clip(parameters, *args, **kwargs)
    _note_clipping(watcher, parameters, argument(args, kwargs, 0, "max_norm"), norm)
    return norm


def _clip_with_norm(
    watcher: Watcher, clip: Callable[..., None], parameters: Any, *args: Any, **kwargs: Any
) -> None:
    parameters = _readable_twice(watcher, parameters)
    clip(parameters, *args, **kwargs)
    limit = argument(args, kwargs, 0, "max_norm")
    norm = argument(args, kwargs, 1, "total_norm")
    _note_clipping(watcher, parameters, limit, norm)


def _readable_twice(watcher: Watcher, parameters: Any) -> Any:
    """Clipping uses a generator up. With several optimizers, we must know afterwards whose weights it had."""
    return list(parameters) if watcher.others.count and not isinstance(parameters, Tensor) else parameters


def _note_clipping(watcher: Watcher, parameters: Any, limit: Any, norm: Tensor) -> None:
    watcher.notify_holders(
        weights=lambda: list(tensors_in(parameters)),
        event=lambda follower: follower.note_script_clipped(float(limit), norm),
    )
    # A script with no optimizer updates with the clipped gradient, so that is read again.
    watcher.catch_update_by_hand()


def _request_norm_clip(
    watcher: Watcher, clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any
) -> Any:
    if _notes_clip_requests(watcher) and argument(args, kwargs, 1, "norm_type") in (None, 2):
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        limit = argument(args, kwargs, 0, "max_norm")
        watcher.notify(lambda follower: follower.note_clip_request("norm", float(limit or 0), parameters))
    return clip(parameters, *args, **kwargs)


def _request_value_clip(
    watcher: Watcher, clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any
) -> Any:
    if _notes_clip_requests(watcher):
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        limit = argument(args, kwargs, 0, "clip_value")
        watcher.notify(lambda follower: follower.note_clip_request("value", float(limit or 0), parameters))
    return clip(parameters, *args, **kwargs)


def _notes_clip_requests(watcher: Watcher) -> bool:
    """Only a detailed step keeps the gradient that shows whether the script's clipping has reached it."""
    follower = watcher.follower
    return bool(follower and follower.training.engine and follower.is_detailed and not watcher.engine_calls)


# The update.


class _OptimizerSteps:
    """The hooks before and after every `optimizer.step()`.

    They also see the optimizer inside DeepSpeed. There they only catch the gradient, and the taps on the
    engine say where the update begins and ends.
    """

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._depth = 0
        """How many calls of `step` are under way. A subclass that calls its parent's runs the hooks twice."""
        self._has_stepped = False
        self._is_in_closure = False
        self._closure_calls = 0

    def before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`args` begin with the optimizer. If this returns arguments, torch calls `step` with those."""
        self._depth += 1
        if self._depth > 1:
            return None
        closure = argument(args, kwargs, 1, "closure")
        if not closure:
            self._catch_gradient(optimizer, kwargs)
            return None

        # There is no gradient until the closure has run. Lightning runs all its passes in there.
        def run_then_catch() -> Any:
            if self._closure_calls and type(optimizer) is torch.optim.LBFGS:
                # LBFGS moves the weights between two evaluations, so each is a step of its own.
                self._end_update(optimizer, skipped=False)
            self._closure_calls += 1
            self._is_in_closure = True
            try:
                loss = closure()
            except BaseException:
                self._depth = 0
                raise
            finally:
                self._is_in_closure = False
            self._catch_gradient(optimizer, kwargs)
            return loss

        self._closure_calls = 0
        if len(args) >= 3:
            return None  # With more arguments behind it, the closure cannot be moved among the keywords.
        return args[:1], kwargs | {"closure": run_then_catch}

    def after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._depth = max(0, self._depth - 1)
        if not self._depth and not self._watcher.engine_calls:
            # A GradScaler leaves the skipping to a fused optimizer, and gives it this flag on the device.
            found_inf = getattr(optimizer, "found_inf", None)
            self._end_update(optimizer, skipped=False if found_inf is None else found_inf)

    def under_scaler(
        self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """At an overflow, `GradScaler.step` does not call an ordinary optimizer. That is a skipped step."""
        self._has_stepped = False
        loss = step(scaler, optimizer, *args, **kwargs)
        if not self._has_stepped and not self._watcher.engine_calls:
            inner = getattr(optimizer, "optimizer", optimizer)
            follower = self._watcher.follower_of_step(inner)
            with self._watcher.guard():
                if follower:
                    follower.begin_update()
            self._end_update(inner, skipped=True)
        return loss

    def forget_failed_step(self) -> None:
        """The hook after a step is not run if the step raises, and a script may go on all the same."""
        if not self._is_in_closure:
            self._depth = 0

    def _catch_gradient(self, optimizer: Any, kwargs: dict[str, Any]) -> None:
        follower = self._watcher.follower_of_step(optimizer)
        if not follower:
            return
        with self._watcher.guard():
            if not self._watcher.engine_calls:
                follower.begin_update_by_script()
            follower.catch_gradient(kwargs)

    def _end_update(self, optimizer: Any, skipped: bool | Tensor) -> None:
        self._has_stepped = True
        watcher = self._watcher
        follower = watcher.follower_of_step(optimizer)
        if follower:
            with watcher.guard():
                follower.end_update(skipped)
                watcher.others.after_update(follower)
        else:
            watcher.note_other_update(optimizer)
        watcher.count_update(optimizer)


# Between two steps.


def _step_scheduler(
    watcher: Watcher, step: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any
) -> None:
    step(scheduler, *args, **kwargs)
    watcher.notify_holders(
        weights=lambda: weights_of(scheduler.optimizer),
        event=lambda follower: setattr(follower, "scheduler", scheduler),
    )


def _zero_grad(watcher: Watcher, zero: Callable[..., None], owner: Any, *args: Any, **kwargs: Any) -> None:
    watcher.end_update_by_hand()
    zero(owner, *args, **kwargs)
    watcher.notify_holders(weights=lambda: weights_of(owner), event=Follower.note_zero_grad)


def _save(watcher: Watcher, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    watcher.end_update_by_hand()
    return save(*args, **kwargs)


def _load(watcher: Watcher, load: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """`on_files.py` checks a load into the first optimizer's weights. The others only learn of theirs."""
    watcher.end_update_by_hand()
    with watcher.guard():
        for follower in list(watcher.others.followers):
            follower.training.setup.was_loaded |= holds_any(follower.training.optimizer, model.parameters())
    return load(model, *args, **kwargs)


# The end of the process.


def _uncaught(
    watcher: Watcher, show: Callable[..., None], kind: Any, error: BaseException, trace: Any
) -> None:
    try:
        watcher.report(error)
    finally:
        # Ctrl-C, or a handler that exits on the launcher's signal, must not take the traceback away.
        show(kind, error, trace)


def _exit(watcher: Watcher, leave: Callable[[Any], None], status: Any = None) -> None:
    watcher.note_exit_code(status)
    leave(status)


def _exit_at_once(watcher: Watcher, leave: Callable[[int], None], status: int) -> None:
    """`os._exit` runs nothing that `atexit` holds. A process forked by multiprocessing always ends so."""
    try:
        watcher.note_exit_code(status)
        watcher.note_end_of_process()
    finally:
        leave(status)
