"""Taps on DeepSpeed's engine: what it is given, its backward pass and its update."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

from dsrepro.worker.probes.calls import wrap
from dsrepro.worker.recorder.masters import settings_of, steps_taken
from dsrepro.worker.watching.follower import Follower
from dsrepro.worker.watching.scaling import after_engines_hooks
from dsrepro.worker.watching.trainee import Asked, inner_optimizer, schedule_position
from dsrepro.worker.watching.watcher import Watcher
from dsrepro.worker.watching.writer import plain_config


def tap(watcher: Watcher) -> None:
    module = import_module("deepspeed.runtime.engine")
    engine = module.DeepSpeedEngine
    taps: list[tuple[Any, str, Callable[..., Any]]] = [
        (import_module("deepspeed.runtime.config").DeepSpeedConfig, "__init__", _read_config),
        (engine, "__init__", _build),
        (engine, "forward", _forward),
        (engine, "backward", _backward),
        (engine, "scale", _scale),
        (engine, "step", _step),
        (engine, "_take_model_step", _update),
        (module, "clip_grad_norm_", _clip),
        (getattr(getattr(sys.modules["deepspeed"], "zero", None), "Init", None), "__enter__", _enter_init),
    ]
    if pipeline := sys.modules.get("deepspeed.runtime.pipe.engine"):
        taps.append((pipeline.PipelineEngine, "train_batch", _step))
    for setter in ("safe_set_full_grad", "safe_set_local_grad"):
        taps.append((sys.modules["deepspeed.utils"], setter, partial(_action, "edits_gradients")))
    for owner, name, around in taps:
        wrap(owner, name, partial(around, watcher))


@contextmanager
def _inside(watcher: Watcher) -> Iterator[None]:
    watcher.engine_calls += 1
    try:
        yield
    finally:
        watcher.engine_calls -= 1


def _enter_init(watcher: Watcher, enter: Callable[..., Any], init: Any) -> Any:
    if watcher.is_on and not watcher.engine_calls and getattr(init, "enabled", True):
        with watcher.guard():
            watcher.lost_draws.begin()
    return enter(init)


def _read_config(watcher: Watcher, read: Callable[..., None], config: Any, *given: Any, **named: Any) -> None:
    """zero.Init reads one too, so a rank that raises before it has an engine may still have a config."""
    try:
        read(config, *given, **named)
    finally:
        with watcher.guard():
            if isinstance(vars(config).get("_param_dict"), dict):
                watcher.latest_config = plain_config(config._param_dict)


def _build(watcher: Watcher, build: Callable[..., None], engine: Any, *given: Any, **named: Any) -> None:
    asked, before = None, 0
    with watcher.guard():
        asked, before = _asked(named), steps_taken(named.get("optimizer"))
        asked.lost_draws = watcher.lost_draws.end(named["model"])
    with _inside(watcher):
        build(engine, *given, **named)
    with watcher.guard():
        assert asked
        asked.config = asked.config or plain_config(engine._config._param_dict)
        if isinstance(optimizer := inner_optimizer(engine), torch.optim.Optimizer):
            asked.started = [settings_of(group) for group in optimizer.param_groups]
            asked.early_steps = max(0, steps_taken(optimizer) - before)
        asked.has_scheduler, asked.position = (
            engine.lr_scheduler is not None,
            schedule_position(engine.lr_scheduler),
        )
        asked.scheduler_of_config = asked.has_scheduler and named.get("lr_scheduler") is None
        watcher.engines[engine] = asked
        if engine.optimizer is not optimizer:
            _tap_wrapper(watcher, engine.optimizer.__class__)


@cache
def _tap_wrapper(watcher: Watcher, wrapper: type) -> None:
    wrap(wrapper, "zero_grad", partial(_action, "zeroes_gradients", watcher))


def _asked(named: dict[str, Any]) -> Asked:
    configs = (
        getattr(named.get("config_class"), "_param_dict", None),
        named.get("config"),
        named.get("config_params"),
    )
    asked = Asked(plain_config(next((each for each in configs if isinstance(each, dict)), {})))
    optimizer, parameters, model = named.get("optimizer"), named.get("model_parameters"), named["model"]
    asked.has_optimizer = optimizer is not None
    asked.born_partitioned = any(hasattr(each, "ds_id") for each in model.parameters())
    groups = getattr(optimizer, "param_groups", []) if asked.has_optimizer else parameters
    if isinstance(groups, Iterator):  # Reading uses it up, so DeepSpeed gets the list, as it would make it.
        groups = named["model_parameters"] = list(groups)
    for group in groups or []:
        if isinstance(group, dict):
            if isinstance(group["params"], Iterator):
                group["params"] = list(group["params"])
            members = [group["params"]] if isinstance(group["params"], torch.Tensor) else group["params"]
            asked.group_of |= dict.fromkeys(map(id, members), len(asked.groups))
            asked.groups.append(settings_of(group))
            asked.handed_over.update(map(id, members))
        else:
            asked.handed_over.add(id(group))
    return asked


def _forward(watcher: Watcher, forward: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
    passes = watcher.passes
    earlier, passes.is_in_engine = passes.is_in_engine, True
    try:
        outputs = forward(*given, **named)
    finally:
        passes.is_in_engine = earlier
    with watcher.guard():
        if watcher.is_on:
            after_engines_hooks(outputs)
    return outputs


def _backward(
    watcher: Watcher, run: Callable[..., Any], engine: Any, loss: Any, *given: Any, **named: Any
) -> Any:
    divides = True
    with watcher.guard():
        names = _parameters_of(run)[2:]
        divides = bool((dict(zip(names, given, strict=False)) | named).get("scale_wrt_gas", True))
        if (overruled := getattr(engine, "__dict__", {}).get("scale_wrt_gas")) is not None:
            divides = bool(overruled)
    alias = watcher.begin_backward(loss, engine, divides)
    try:
        with _inside(watcher):
            return run(engine, loss if alias is None else alias, *given, **named)
    finally:
        if alias is not None:
            watcher.end_backward([alias])


@cache
def _parameters_of(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _scale(watcher: Watcher, scale: Callable[..., Any], engine: Any, loss: Any) -> Any:
    scaled = scale(engine, loss)
    watcher.passes.scaled = loss, scaled, lambda: 1.0
    return scaled


def _step(watcher: Watcher, step: Callable[..., Any], engine: Any, *given: Any, **named: Any) -> Any:
    if watcher.follows(engine):
        watcher.tell(Follower.note_step_call)
    with _inside(watcher):
        result = step(engine, *given, **named)
    if watcher.follows(engine):
        watcher.tell(Follower.look_at_gradients)
    return result


def _update(watcher: Watcher, update: Callable[..., Any], engine: Any, *given: Any, **named: Any) -> Any:
    is_followed, skipped_before = watcher.follows(engine), engine.skipped_steps
    if is_followed and watcher.has_trained_aside:
        watcher.leave_unfollowed("a second optimizer")
    if is_followed:
        watcher.tell(Follower.begin_update)
    try:
        with _inside(watcher):
            result = update(engine, *given, **named)
    except Exception:
        # DeepSpeed gives up in here, once it cannot lower the loss scale.
        if is_followed and getattr(engine.optimizer, "overflow", False):
            watcher.tell(lambda follower: follower.end_update(skipped=True))
        raise
    if is_followed:
        watcher.tell(lambda follower: follower.end_update(engine.skipped_steps > skipped_before))
    else:
        watcher.leave_unfollowed(
            "a second engine that trains" if watcher.follower else "an update whose passes it did not see"
        )
    watcher.count_update(engine)
    return result


def _clip(watcher: Watcher, clip: Callable[..., Any], *given: Any, **named: Any) -> Any:
    norm = clip(*given, **named)
    watcher.tell(lambda follower: follower.clipped_by_engine(norm))
    return norm


def _action(action: Any, watcher: Watcher, do: Callable[..., Any], *given: Any, **named: Any) -> Any:
    watcher.script_did(action)
    return do(*given, **named)
