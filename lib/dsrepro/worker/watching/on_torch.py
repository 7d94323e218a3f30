"""Taps on torch: calls of modules, backward passes, clipping, the loss scale and optimizers' steps."""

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
from dsrepro.worker.watching.trainee import scale_of
from dsrepro.worker.watching.watcher import Watcher


def tap(watcher: Watcher) -> None:
    around_modules(watcher.enter, watcher.leave, watcher.shortcut)
    watcher.journal.tap()
    updates, scaler = Updates(watcher), getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    # A script may compile its optimizer's step, and the hooks with it. This takes no bound method.
    untraced = getattr(torch, "_disable_dynamo", lambda hook: hook)
    register_optimizer_step_pre_hook(untraced(lambda *given: updates.before(*given)))
    register_optimizer_step_post_hook(untraced(lambda *given: updates.after(*given)))
    schedulers = torch.optim.lr_scheduler
    taps: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch.autograd, "backward", partial(_backward, updates)),
        (torch.optim.Optimizer, "zero_grad", _zero),
        (torch.nn.Module, "zero_grad", _zero),
        (torch, "save", _save),
        (torch.nn.Module, "load_state_dict", _load),
        (torch.autograd, "grad", _grad),
        (torch.optim.Optimizer, "__init__", _new_optimizer),
        (torch.nn.utils, "clip_grad_norm_", _clip),
        (torch.nn.utils.clip_grad, "clip_grad_norm_", _clip),
        (torch.nn.utils, "clip_grads_with_norm_", _clip_with_norm),
        (torch.nn.utils, "clip_grad_norm_", _ask_for_norm),
        (torch.nn.utils.clip_grad, "clip_grad_norm_", _ask_for_norm),
        (torch.nn.utils, "clip_grad_value_", _ask_for_value),
        (torch.nn.utils.clip_grad, "clip_grad_value_", _ask_for_value),
        (scaler, "scale", _scale),
        (schedulers.LRScheduler, "step", _step_scheduler),
        (torch.nn.parallel.DistributedDataParallel, "__init__", _wrap_in_ddp),
        (torch.distributed, "init_process_group", _join),
        (sys, "excepthook", _uncaught),
        (sys, "exit", _exit),
        (os, "_exit", _exit_at_once),
    ]
    for owner, name, around in taps:
        wrap(owner, name, partial(around, watcher))
    wrap(scaler, "step", updates.under_scaler)


def tap_fsdp(watcher: Watcher) -> None:
    """FSDP2 puts another parameter in a sharded one's place while its module runs."""

    def noted(build: Callable[..., None], holder: Any, *given: Any, **named: Any) -> None:
        build(holder, *given, **named)
        watcher.gathered.add(holder)

    if module := sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param"):
        wrap(module.FSDPParam, "__init__", noted)


def tap_accelerate(watcher: Watcher) -> None:
    """Under DeepSpeed, accelerate's `clip_grad_norm_` returns without calling torch's."""

    def asked(clip: Callable[..., Any], accelerator: Any, *given: Any, **named: Any) -> Any:
        return _ask_for_norm(watcher, partial(clip, accelerator), *given, **named)

    wrap(sys.modules["accelerate.accelerator"].Accelerator, "clip_grad_norm_", asked)


class Updates:
    """torch's hooks also see the optimizer inside DeepSpeed, whose engine then says where a step ends."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._depth, self._stepped = watcher, 0, False
        self._is_in_closure = False
        self._evaluations = 0
        """So often has the step that is under way called its closure."""

    def forget_failed_step(self) -> None:
        """The hook after a step is not run if that raises, and a script may go on all the same."""
        if not self._is_in_closure:
            self._depth = 0

    def before(self, optimizer: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        self._depth += 1
        if self._depth > 1:  # A subclass calls its parent's step.
            return None
        if closure := argument(given, named, 1, "closure"):
            self._evaluations = 0

            # Lightning runs its passes in there.
            def then_read() -> Any:
                if self._evaluations and type(optimizer) is torch.optim.LBFGS:
                    # It moves the weights between two evaluations, so each is a step of its own.
                    self._end(optimizer, skipped=False)
                self._evaluations += 1
                self._is_in_closure = True
                try:
                    loss = closure()
                except BaseException:
                    self._depth = 0
                    raise
                finally:
                    self._is_in_closure = False
                self._read(optimizer, named)
                return loss

            return (given[:1], named | {"closure": then_read}) if len(given) < 3 else None
        self._read(optimizer, named)
        return None

    def after(self, optimizer: Any, given: Any, named: Any) -> None:
        self._depth = max(0, self._depth - 1)
        if not self._depth and not self._watcher.engine_calls:
            found = getattr(optimizer, "found_inf", None)
            self._end(optimizer, skipped=False if found is None else found)

    def under_scaler(
        self, step: Callable[..., Any], scaler: Any, optimizer: Any, *given: Any, **named: Any
    ) -> Any:
        self._stepped = False
        loss = step(scaler, optimizer, *given, **named)
        if not self._stepped and not self._watcher.engine_calls:
            inner = getattr(optimizer, "optimizer", optimizer)
            follower = self._watcher.follower_of_step(inner)
            with self._watcher.guard():
                if follower:
                    follower.begin_update()
            self._end(inner, skipped=True)
        return loss

    def _read(self, optimizer: Any, named: dict[str, Any]) -> None:
        follower = self._watcher.follower_of_step(optimizer)
        if not follower:
            return
        with self._watcher.guard():
            if not self._watcher.engine_calls:
                follower.begin_update_of_script()
            follower.catch(named)

    def _end(self, optimizer: Any, skipped: bool | Tensor) -> None:
        watcher, self._stepped = self._watcher, True
        follower = watcher.follower_of_step(optimizer)
        if follower:
            with watcher.guard():
                follower.end_update(skipped)
                watcher.others.after_update(follower)
        else:
            watcher.note_other_update(optimizer)
        watcher.count_update(optimizer)


def _zero(watcher: Watcher, zero: Callable[..., None], owner: Any, *given: Any, **named: Any) -> None:
    watcher.end_update_by_hand()
    zero(owner, *given, **named)
    watcher.tell_holders(lambda: weights_of(owner), Follower.zeroed_by_script)


def _save(watcher: Watcher, save: Callable[..., Any], *given: Any, **named: Any) -> Any:
    watcher.end_update_by_hand()
    return save(*given, **named)


def _load(watcher: Watcher, load: Callable[..., Any], model: Any, *given: Any, **named: Any) -> Any:
    """`on_files.py` judges what is loaded into the first optimizer's weights. The others take it as it is."""
    watcher.end_update_by_hand()
    with watcher.guard():
        for follower in list(watcher.others.passes):
            follower.trainee.asked.was_loaded |= holds_any(follower.trainee.optimizer, model.parameters())
    return load(model, *given, **named)


def _backward(
    updates: Updates, watcher: Watcher, run: Callable[..., Any], tensors: Any, *given: Any, **named: Any
) -> Any:
    updates.forget_failed_step()
    roots = list(tensors_in(tensors))
    seeded = argument(given, named, 0, "grad_tensors") is not None
    if not roots or watcher.begin_backward(roots[0] if len(roots) == 1 and not seeded else roots) is None:
        return run(tensors, *given, **named)
    try:
        return run(tensors, *given, **named)
    finally:
        watcher.end_backward(roots)


def _grad(watcher: Watcher, run: Callable[..., Any], *given: Any, **named: Any) -> Any:
    tapping = [each for each in watcher.followers if each.backward and not each.is_muted]
    for follower in tapping:
        follower.is_muted = True
    try:
        return run(*given, **named)
    finally:
        for follower in tapping:
            follower.is_muted = False


def _new_optimizer(
    watcher: Watcher, build: Callable[..., None], optimizer: Any, *given: Any, **named: Any
) -> None:
    build(optimizer, *given, **named)
    watcher.note_optimizer(optimizer)


def _clip(
    watcher: Watcher, clip: Callable[..., Tensor], parameters: Any, *given: Any, **named: Any
) -> Tensor:
    parameters = _readable_twice(watcher, parameters)
    norm = clip(parameters, *given, **named)
    _note_clipping(watcher, parameters, argument(given, named, 0, "max_norm"), norm)
    return norm


def _clip_with_norm(
    watcher: Watcher, clip: Callable[..., None], parameters: Any, *given: Any, **named: Any
) -> None:
    parameters = _readable_twice(watcher, parameters)
    clip(parameters, *given, **named)
    limit = argument(given, named, 0, "max_norm")
    _note_clipping(watcher, parameters, limit, argument(given, named, 1, "total_norm"))


def _ask_for_norm(
    watcher: Watcher, clip: Callable[..., Any], parameters: Any, *given: Any, **named: Any
) -> Any:
    if _reads_clips(watcher) and argument(given, named, 1, "norm_type") in (None, 2):
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        limit = argument(given, named, 0, "max_norm")
        watcher.tell(lambda follower: follower.note_clip("norm", float(limit or 0), parameters))
    return clip(parameters, *given, **named)


def _ask_for_value(
    watcher: Watcher, clip: Callable[..., Any], parameters: Any, *given: Any, **named: Any
) -> Any:
    if _reads_clips(watcher):
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        limit = argument(given, named, 0, "clip_value")
        watcher.tell(lambda follower: follower.note_clip("value", float(limit or 0), parameters))
    return clip(parameters, *given, **named)


def _reads_clips(watcher: Watcher) -> bool:
    """Only a detailed step keeps the gradient that shows whether the script's clipping has reached it."""
    follower = watcher.follower
    return bool(follower and follower.trainee.engine and follower.is_detailed and not watcher.engine_calls)


def _readable_twice(watcher: Watcher, parameters: Any) -> Any:
    """With several optimizers, it must be known afterwards whose gradients were clipped."""
    return list(parameters) if watcher.others.count and not isinstance(parameters, Tensor) else parameters


def _note_clipping(watcher: Watcher, parameters: Any, limit: Any, norm: Tensor) -> None:
    watcher.tell_holders(
        lambda: list(tensors_in(parameters)), lambda follower: follower.clipped_by_script(float(limit), norm)
    )
    watcher.catch_update_by_hand()


def _scale(watcher: Watcher, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    scaled = scale(scaler, outputs)
    with watcher.guard():
        if watcher.is_on and scaler.is_enabled():
            watcher.passes.scaled = outputs, scaled, partial(scale_of, scaler)
    return scaled


def _step_scheduler(
    watcher: Watcher, step: Callable[..., None], scheduler: Any, *given: Any, **named: Any
) -> None:
    step(scheduler, *given, **named)
    watcher.tell_holders(
        lambda: weights_of(scheduler.optimizer), lambda follower: setattr(follower, "scheduler", scheduler)
    )


def _wrap_in_ddp(
    watcher: Watcher, build: Callable[..., None], wrapper: Any, *given: Any, **named: Any
) -> None:
    build(wrapper, *given, **named)
    with watcher.guard():
        watcher.passes.wrapped_in_ddp.add(wrapper.module)


def _join(watcher: Watcher, join: Callable[..., None], *given: Any, **named: Any) -> None:
    """A job can hang before it has a group, so a launcher's word for the rank is taken until then."""
    with watcher.guard():
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            watcher.become_a_rank((int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])))
    join(*given, **named)
    watcher.journal.progress += 1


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
    """This runs nothing that `atexit` holds. A process that multiprocessing has forked always ends so."""
    try:
        watcher.note_exit_code(status)
        watcher.say_goodbye()
    finally:
        leave(status)
