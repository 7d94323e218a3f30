"""Which of DeepSpeed's functions are tapped, and what each call tells the watcher.

`arming.py` calls `tap` once DeepSpeed has been imported. Each function below then stands around the one that
the table in `tap` pairs it with. It is called with the watcher, the original, and the original's arguments.
Those may come by keyword, so a parameter that is spelt out here, such as `loss`, must keep DeepSpeed's name.
Loading and saving are in `on_files.py`.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

from dsrepro.contract.recording import Action
from dsrepro.worker.probes.calls import wrap
from dsrepro.worker.recorder.masters import settings_of, steps_taken
from dsrepro.worker.watching.follower import Follower
from dsrepro.worker.watching.passes import ScaledLoss
from dsrepro.worker.watching.scaling import after_engines_hooks
from dsrepro.worker.watching.training import EngineSetup, inner_optimizer, schedule_position
from dsrepro.worker.watching.watcher import Watcher
from dsrepro.worker.watching.writer import plain_config


def tap(watcher: Watcher) -> None:
    """Installs the taps. A function that this release lacks is left out."""
    engine_module = import_module("deepspeed.runtime.engine")
    engine = engine_module.DeepSpeedEngine
    config = import_module("deepspeed.runtime.config").DeepSpeedConfig
    zero = getattr(sys.modules["deepspeed"], "zero", None)
    taps: list[tuple[Any, str, Callable[..., Any]]] = [
        (config, "__init__", _read_config),
        (engine, "__init__", _build_engine),
        (engine, "forward", _forward),
        (engine, "backward", _backward),
        (engine, "scale", _scale),
        (engine, "step", _step),
        (engine, "_take_model_step", _update),
        (engine_module, "clip_grad_norm_", _clip),
        (getattr(zero, "Init", None), "__enter__", _enter_zero_init),
    ]
    if pipeline := sys.modules.get("deepspeed.runtime.pipe.engine"):
        taps.append((pipeline.PipelineEngine, "train_batch", _step))
    for setter in ("safe_set_full_grad", "safe_set_local_grad"):
        taps.append((sys.modules["deepspeed.utils"], setter, partial(_note_action, "edits_gradients")))
    for owner, name, around in taps:
        wrap(owner, name, partial(around, watcher))


@contextmanager
def _inside_engine(watcher: Watcher) -> Iterator[None]:
    """What the taps on torch see meanwhile is DeepSpeed's doing, and not the script's."""
    watcher.engine_calls += 1
    try:
        yield
    finally:
        watcher.engine_calls -= 1


# Building an engine.


def _enter_zero_init(watcher: Watcher, enter: Callable[..., Any], init: Any) -> Any:
    if watcher.is_on and not watcher.engine_calls and getattr(init, "enabled", True):
        with watcher.guard():
            watcher.lost_draws.begin()
    return enter(init)


def _read_config(
    watcher: Watcher, read: Callable[..., None], config: Any, /, *args: Any, **kwargs: Any
) -> None:
    """zero.Init reads a config too, so a rank that raises before it has an engine may still have one."""
    try:
        read(config, *args, **kwargs)
    finally:
        with watcher.guard():
            if isinstance(vars(config).get("_param_dict"), dict):
                watcher.latest_config = plain_config(config._param_dict)


def _build_engine(
    watcher: Watcher, build: Callable[..., None], engine: Any, *args: Any, **kwargs: Any
) -> None:
    """`deepspeed.initialize` gives the engine all its arguments by keyword."""
    setup = None
    steps_before = 0
    with watcher.guard():
        steps_before = steps_taken(kwargs.get("optimizer"))
        setup = _setup_from_arguments(kwargs)
        setup.lost_draws = watcher.lost_draws.end(kwargs["model"])

    with _inside_engine(watcher):
        build(engine, *args, **kwargs)

    with watcher.guard():
        assert setup
        setup.config = setup.config or plain_config(engine._config._param_dict)
        optimizer = inner_optimizer(engine)
        if isinstance(optimizer, torch.optim.Optimizer):
            setup.started_groups = [settings_of(group) for group in optimizer.param_groups]
            setup.early_steps = max(0, steps_taken(optimizer) - steps_before)
        setup.has_scheduler = engine.lr_scheduler is not None
        setup.schedule_position = schedule_position(engine.lr_scheduler)
        setup.scheduler_of_config = setup.has_scheduler and kwargs.get("lr_scheduler") is None
        watcher.engines[engine] = setup
        if engine.optimizer is not optimizer:
            _tap_optimizer_wrapper(watcher, engine.optimizer.__class__)


def _setup_from_arguments(kwargs: dict[str, Any]) -> EngineSetup:
    """Reading an iterator uses it up. So any in `kwargs` is replaced by a list, as DeepSpeed would do."""
    # Releases hand the config over under different names, and it may also be a path.
    configs = (
        getattr(kwargs.get("config_class"), "_param_dict", None),
        kwargs.get("config"),
        kwargs.get("config_params"),
    )
    config = next((config for config in configs if isinstance(config, dict)), {})
    setup = EngineSetup(plain_config(config))
    optimizer = kwargs.get("optimizer")
    setup.was_given_optimizer = optimizer is not None
    setup.built_under_zero_init = any(hasattr(weight, "ds_id") for weight in kwargs["model"].parameters())

    if setup.was_given_optimizer:
        groups = getattr(optimizer, "param_groups", [])
    else:
        groups = kwargs.get("model_parameters")
    if isinstance(groups, Iterator):
        groups = list(groups)
        kwargs["model_parameters"] = groups
    for group in groups or []:
        if not isinstance(group, dict):
            setup.given_weights.add(id(group))  # `model_parameters` may be bare weights.
            continue
        if isinstance(group["params"], Iterator):
            group["params"] = list(group["params"])
        weights = [group["params"]] if isinstance(group["params"], torch.Tensor) else group["params"]
        setup.group_of_weight |= dict.fromkeys(map(id, weights), len(setup.given_groups))
        setup.given_groups.append(settings_of(group))
        setup.given_weights.update(map(id, weights))
    return setup


@cache
def _tap_optimizer_wrapper(watcher: Watcher, wrapper: type) -> None:
    """A wrapper has a `zero_grad` of its own. The cache keeps its class from being tapped twice."""
    wrap(wrapper, "zero_grad", partial(_note_action, "zeroes_gradients", watcher))


# A step.


def _forward(watcher: Watcher, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    passes = watcher.passes
    was_in_engine = passes.is_in_engine
    passes.is_in_engine = True
    try:
        outputs = forward(*args, **kwargs)
    finally:
        passes.is_in_engine = was_in_engine
    with watcher.guard():
        if watcher.is_on:
            after_engines_hooks(outputs)
    return outputs


def _scale(watcher: Watcher, scale: Callable[..., Any], engine: Any, loss: Any) -> Any:
    """After `engine.scale(loss).backward()`, torch sees only the scaled loss. This keeps the one before."""
    scaled = scale(engine, loss)
    watcher.passes.scaled_loss = ScaledLoss(unscaled=loss, scaled=scaled, read_scale=lambda: 1.0)
    return scaled


# `threads.py` knows this tap by its name.
def _backward(
    watcher: Watcher, run: Callable[..., Any], engine: Any, loss: Any, *args: Any, **kwargs: Any
) -> Any:
    divides = True
    with watcher.guard():
        names_after_loss = _parameter_names(run)[2:]
        options = dict(zip(names_after_loss, args, strict=False)) | kwargs
        divides = bool(options.get("scale_wrt_gas", True))
        # An attribute of the engine overrules the argument. `getattr` would go on to ask the model for it.
        overruling = getattr(engine, "__dict__", {}).get("scale_wrt_gas")
        if overruling is not None:
            divides = bool(overruling)

    followed_loss = watcher.begin_backward(loss, engine, divides)
    try:
        with _inside_engine(watcher):
            return run(engine, loss if followed_loss is None else followed_loss, *args, **kwargs)
    finally:
        if followed_loss is not None:
            watcher.end_backward([followed_loss])


@cache
def _parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _step(watcher: Watcher, step: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    if watcher.follows(engine):
        watcher.notify(Follower.note_engine_step_call)
    with _inside_engine(watcher):
        result = step(engine, *args, **kwargs)
    if watcher.follows(engine):
        watcher.notify(Follower.read_norms_before_script)
    return result


def _update(watcher: Watcher, update: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """The engine calls `_take_model_step` only at an accumulation boundary, so this is where a step ends."""
    is_followed = watcher.follows(engine)
    skipped_before = engine.skipped_steps
    if is_followed:
        if watcher.has_trained_aside:
            # The engine trains on after a plain optimizer's step, so the two belong to one training.
            watcher.note_unfollowed("a second optimizer")
        watcher.notify(Follower.begin_update)

    try:
        with _inside_engine(watcher):
            result = update(engine, *args, **kwargs)
    except Exception:
        # DeepSpeed raises in here once it cannot lower the loss scale. That last step is still recorded.
        if is_followed and getattr(engine.optimizer, "overflow", False):
            watcher.notify(lambda follower: follower.end_update(skipped=True))
        raise

    if is_followed:
        watcher.notify(lambda follower: follower.end_update(skipped=engine.skipped_steps > skipped_before))
    elif watcher.follower:
        watcher.note_unfollowed("a second engine that trains")
    else:
        watcher.note_unfollowed("an update whose passes it did not see")
    watcher.count_update(engine)
    return result


def _clip(watcher: Watcher, clip: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    norm = clip(*args, **kwargs)
    watcher.notify(lambda follower: follower.note_engine_clipped(norm))
    return norm


def _note_action(action: Action, watcher: Watcher, do: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    watcher.note_script_action(action)
    return do(*args, **kwargs)
