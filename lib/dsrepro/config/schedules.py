"""Which learning rate and which fp16 loss scale does a config ask for in each step?

Both are written without DeepSpeed's code, so that a fault in its schedulers or its scaler is not shared by
the reference. The reference trains with them, and the judge holds a run's learning rate against
`learning_rate`. The ranks import this file, so it has to run on the oldest Python that they may have.
"""

from __future__ import annotations

import math

from dsrepro.contract.job import Config, Recipe


def learning_rate(recipe: Recipe, updates: int, group: int = 0, base: float | None = None) -> float:
    """Returns the rate that the config asks for once `updates` updates have been applied.

    `group` is a parameter group's index, and `base` its own learning rate if that is not the config's.
    """
    base = recipe.optimizer_settings["lr"] if base is None else base
    # A list among the scheduler's params has a value for each parameter group.
    params: Config = {
        key: value[group] if isinstance(value, list) else value
        for key, value in recipe.scheduler_settings.items()
    }
    if recipe.scheduler is None:
        return base
    already_taken = params.get("last_batch_iteration", -1) + 1
    if already_taken:
        # A scheduler that resumes expects to find its latest rate in the optimizer.
        if not updates:
            return base
        updates += already_taken
    if recipe.scheduler == "LRRangeTest":
        return _range_test_rate(params, updates)

    # DeepSpeed's warm-up counts from -1, so the first two updates both use the lowest rate.
    iteration = updates - 1
    if recipe.scheduler == "WarmupCosineLR":
        return _cosine_rate(params, iteration, base)
    if iteration < _warmup_length(params):
        share = _warmup_share(params, iteration)
    elif recipe.scheduler == "WarmupDecayLR":
        share = max(0, params["total_num_steps"] - iteration) / _decay_length(params)
    else:
        share = 1.0
    lowest = params["warmup_min_lr"]
    highest = base if params["warmup_max_lr"] is None else params["warmup_max_lr"]
    return lowest + (highest - lowest) * share


def _range_test_rate(params: Config, updates: int) -> float:
    progress = updates / params["lr_range_test_step_size"]
    if params["lr_range_test_staircase"]:
        progress = math.floor(progress)
    return params["lr_range_test_min_lr"] * (1 + params["lr_range_test_step_rate"] * progress)


def _cosine_rate(params: Config, iteration: int, base: float) -> float:
    if iteration < 0:
        return 0.0
    warmup_length = _warmup_length(params)
    if iteration < warmup_length:
        floor = params["warmup_min_ratio"]
        share = _warmup_share(params, iteration)
    else:
        floor = params["cos_min_ratio"]
        progress = min(1, (iteration - warmup_length + 1) / _decay_length(params))
        share = (1 + math.cos(math.pi * progress)) / 2
    return base * (floor + (1 - floor) * share)


def _warmup_length(params: Config) -> float:
    # DeepSpeed warms up for at least two steps, since it divides by the logarithm of the length.
    return max(2, params["warmup_num_steps"])


def _decay_length(params: Config) -> float:
    return max(1, params.get("total_num_steps", 0) - _warmup_length(params))


def _warmup_share(params: Config, iteration: int) -> float:
    """Returns how far the warm-up has come, from 0 to 1. Any type but "linear" is logarithmic."""
    so_far = max(iteration, 0)
    length = _warmup_length(params)
    if params["warmup_type"] == "linear":
        return so_far / length
    return math.log(so_far + 1, length)


class LossScale:
    """The fp16 loss scale, which halves after repeated overflow and doubles after a window without any.

    `settings` is the config's `fp16` section. Outside fp16 it is empty, and the scale is always 1.
    """

    def __init__(self, settings: Config) -> None:
        self._settings = settings
        self._is_dynamic = bool(settings) and not settings["loss_scale"]
        self.value = (
            2.0 ** settings["initial_scale_power"] if self._is_dynamic else settings.get("loss_scale", 1)
        )
        # Overflows first count this down to 1, and only those after that lower the scale.
        self._hysteresis = settings.get("hysteresis", 0)
        self._steps_since_overflow = 0

    def update(self, overflow: bool) -> None:
        if not self._is_dynamic:
            return
        if overflow:
            self._steps_since_overflow = 0
            if self._hysteresis > 1:
                self._hysteresis -= 1
            else:
                self.value = max(self.value / 2, self._settings["min_loss_scale"])
            return
        steps = self._steps_since_overflow
        window_passed = steps > 0 and steps % self._settings["loss_scale_window"] == 0
        if window_passed:
            self.value *= 2
        if window_passed or self._settings["consecutive_hysteresis"]:
            self._hysteresis = self._settings["hysteresis"]
        self._steps_since_overflow += 1
