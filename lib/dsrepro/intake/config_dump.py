"""Reads the settings that the engine prints as it starts."""

import re
from contextlib import suppress
from typing import Any

from dsrepro.intake.config_file import ConfigProblem, parse_config
from dsrepro.intake.items import Found, Item, flattened

_SAME = (
    "gradient_accumulation_steps",
    "gradient_clipping",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "prescale_gradients",
    "gradient_predivide_factor",
    "communication_data_type",
)
_KEYS = {name: name for name in (*_SAME, "world_size")} | {
    "bfloat16_enabled": "bf16.enabled",
    "bfloat16_config": "bf16",
    "fp16_enabled": "fp16.enabled",
    "float16_config": "fp16",
    "loss_scale": "fp16.loss_scale",
    "grad_accum_dtype": "data_types.grad_accum_dtype",
    "optimizer_name": "optimizer.type",
    "optimizer_params": "optimizer.params",
    "scheduler_name": "scheduler.type",
    "scheduler_params": "scheduler.params",
    "zero_config": "zero_optimization",
    "zero_optimization_stage": "zero_optimization.stage",
}
# A long name leaves no room for dots.
ROW = re.compile(rf"(?<![\w\"'-])({'|'.join(_KEYS)}) (?:[.\ufffd]{{1,40}}|(?<=per_gpu )) (\S.{{0,5000}})")
_FIELDS = (
    *("enabled", "stage", "overlap_comm", "reduce_scatter", "contiguous_gradients", "reduce_bucket_size"),
    *(
        "round_robin_gradients",
        "zero_hpz_partition_size",
        "zero_quantized_weights",
        "zero_quantized_gradients",
    ),
)
_FIELD = re.compile(rf"\b({'|'.join(_FIELDS)})=([\w.]+)")
_OFFLOAD = re.compile(
    r"\b(offload_optimizer|offload_param)=\w+\(device=\W{0,2}(?:OffloadDeviceEnum\.)?(cpu|nvme)"
)
_WORDS = {"True": True, "False": False, "None": None}


class ConfigDump:
    def __init__(self, found: Found) -> None:
        self._found = found
        self._item: Item | None = None

    def feed(self, number: int, line: str) -> bool:
        if not (row := ROW.search(line)):
            return False
        settings = _settings(_KEYS[row[1]], row[2].strip())
        if self._item and any(self._item.values.get(key, value) != value for key, value in settings.items()):
            self.finish()
        note = 'These are the values that the engine resolved, so they outrank "auto" in a config.'
        self._item = self._item or Item("engine_config_dump", number, notes=[note])
        self._item.values |= settings
        return True

    def finish(self) -> None:
        item, self._item = self._item, None
        if item and item.values:
            self._found.add(item)


def _settings(key: str, text: str) -> dict[str, Any]:
    if key.endswith(".params"):
        with suppress(ConfigProblem):
            return flattened(parse_config(text, is_code=True).config, f"{key}.")
        return {}
    if key in ("bf16", "fp16", "zero_optimization"):
        fields = {f"{key}.{name}": _scalar(value) for name, value in _FIELD.findall(text)}
        return fields | {f"{key}.{part}.device": device for part, device in _OFFLOAD.findall(text)}
    value = _scalar(text.split()[0].rstrip("`,")[:60])
    return {} if value is None else {key: value}


def _scalar(text: str) -> Any:
    text = text.removeprefix("torch.")
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return _WORDS.get(text, text) if text.isidentifier() else None
