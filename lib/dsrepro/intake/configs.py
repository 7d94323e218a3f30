"""Is this text a DeepSpeed config, and what should a reader know about it?

`read_block` takes the text of one pair of braces from `BlockReader`. It tells a config from other dicts by
its keys, has `config_file` parse it, and yields an item with notes on old names and surprising defaults.
`ConfigDump` reads the other place where a paste shows a config: the rows that the engine prints as it starts.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from dsrepro.config import traps
from dsrepro.config.keys import BATCH_KEYS
from dsrepro.contract.job import Config
from dsrepro.intake.config_file import STRINGS_AND_COMMENTS, ConfigProblem, Parsed, parse_config
from dsrepro.intake.items import Item, ItemCollector, Problem, flattened

# Keys that only a DeepSpeed config has. Trainer's arguments share others, such as fp16.
_DEEPSPEED_KEYS = (
    *BATCH_KEYS[:2],
    "zero_optimization",
    "gradient_clipping",
    "steps_per_print",
    "wall_clock_breakdown",
)
# One of these alone is taken for a part of a config. Other libraries have an optimizer and a scheduler too.
_TELLING_SECTIONS = ("zero_optimization", "offload_optimizer", "offload_param", "fp16", "bf16")
_SECTIONS = (*_TELLING_SECTIONS, "optimizer", "scheduler")
# One of DeepSpeed's own keys, or a section with its brace: `"train_batch_size":` or `"fp16": {`.
_MENTION = re.compile(
    rf"""(?:{"|".join(_DEEPSPEED_KEYS)})\W{{0,2}}\s*:|(?:{"|".join(_SECTIONS)})\W{{0,2}}\s*:\s*\{{"""
)
_OLD_NAMES = {
    "bfloat16.enabled": "bf16.enabled",
    "fp32_allreduce": "communication_data_type fp32",
    "zero_optimization.cpu_offload": "offload_optimizer to the CPU",
    "zero_optimization.cpu_offload_param": "offload_param to the CPU",
    "zero_optimization.cpu_offload_params": "offload_param to the CPU",
    "zero_optimization.cpu_offload_use_pin_memory": "pin_memory in the offload sections",
    "zero_optimization.stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
}

# The rest is for the engine's dump, which names the attributes of DeepSpeedConfig.
_DUMPED_AS_IN_CONFIG = (
    "gradient_accumulation_steps",
    "gradient_clipping",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "prescale_gradients",
    "gradient_predivide_factor",
    "communication_data_type",
)
# Each name in the dump has the dotted key that it stands for in a config.
_DUMPED_KEYS = {name: name for name in (*_DUMPED_AS_IN_CONFIG, "world_size")} | {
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
# A row such as `gradient_clipping ............ 1.0`. The longest name leaves no room for dots:
# `train_micro_batch_size_per_gpu  4`.
_DUMP_ROW = re.compile(
    rf"(?<![\w\"'-])({'|'.join(_DUMPED_KEYS)}) (?:[.\ufffd]{{1,40}}|(?<=per_gpu )) (\S.{{0,5000}})"
)
_FIELDS = (
    "enabled",
    "stage",
    "overlap_comm",
    "reduce_scatter",
    "contiguous_gradients",
    "reduce_bucket_size",
    "round_robin_gradients",
    "zero_hpz_partition_size",
    "zero_quantized_weights",
    "zero_quantized_gradients",
)
# A section is dumped as its fields: `stage=3 overlap_comm=True`.
_FIELD = re.compile(rf"\b({'|'.join(_FIELDS)})=([\w.]+)")
# Such as `offload_param=DeepSpeedZeroOffloadParamConfig(device='cpu'`.
_OFFLOAD = re.compile(
    r"\b(offload_optimizer|offload_param)=\w+\(device=\W{0,2}(?:OffloadDeviceEnum\.)?(cpu|nvme)"
)
_WORDS = {"True": True, "False": False, "None": None}


def read_block(text: str, line: int, owner: str | None, is_code: bool) -> Iterator[Item]:
    """Yields an item for each config in a block that starts on `line`.

    `owner` is the key or variable that stands before the brace, and `is_code` says that the block stands in a
    Python statement.
    """
    if not (owner in _SECTIONS or mentions_config(text)):
        return
    uncommented = re.sub(STRINGS_AND_COMMENTS, lambda match: "" if match[0][0] in "#/" else match[0], text)
    is_lone_section = owner in _TELLING_SECTIONS and re.search(r"stage|enabled|device", uncommented)
    # `accelerate env` prints its own settings under this name, and AccelerateYaml reads those.
    is_accelerates_section = (
        owner == "deepspeed_config" and "zero_stage" in uncommented and "zero_optimization" not in uncommented
    )
    # An open comment may be what hides the keys.
    searched = uncommented if uncommented.endswith("}") else text
    if is_accelerates_section or not (is_lone_section or mentions_config(searched)):
        return
    try:
        parsed = parse_config(text, line, is_code)
    except ConfigProblem as error:
        sentence = f"In the config at line {line}, {error}"
        yield Item("ds_config", line, error.certain, problem=Problem(error.code, sentence))
        return
    if is_lone_section:
        sentence = f"Line {line} has only the {owner} section. Ask for the whole config."
        yield Item("ds_config", line, {str(owner): parsed.config}, problem=Problem("incomplete", sentence))
    else:
        yield from (_config_item(config, line, parsed) for config in _configs_in(parsed.config))


def mentions_config(text: str) -> bool:
    """Whether the text has a key of a DeepSpeed config. This is a quick test, before any parsing."""
    return bool(_MENTION.search(text))


def is_config_key(key: str) -> bool:
    """Whether this is one of the keys or sections by which a DeepSpeed config is recognized."""
    return key in BATCH_KEYS or key in _DEEPSPEED_KEYS or key in _SECTIONS


def leads_into_config(keys: list[str]) -> bool:
    """Whether a dict with this path of keys can only be a DeepSpeed config."""
    if any(key in BATCH_KEYS or key in _DEEPSPEED_KEYS for key in keys):
        return True
    return any(key in _SECTIONS and inner in ("enabled", "params", "type") for key, inner in pairwise(keys))


def _configs_in(settings: dict[str, Any]) -> list[Config]:
    """A config can sit inside other settings, such as Trainer's arguments."""
    has_section = any(isinstance(settings.get(key), dict) for key in _SECTIONS if "offload" not in key)
    is_foreign = any(key.startswith(("per_device_", "zero_stage")) for key in settings)
    wraps_a_config = any(
        isinstance(settings.get(key), dict) for key in ("deepspeed", "deepspeed_config", "ds_config")
    )
    if not (is_foreign or wraps_a_config) and (has_section or settings.keys() & set(_DEEPSPEED_KEYS)):
        return [settings]
    return [config for value in settings.values() if isinstance(value, dict) for config in _configs_in(value)]


def _config_item(config: Config, line: int, parsed: Parsed) -> Item:
    flat = flattened(config)
    item = Item("ds_config", line, config, [*parsed.notes, *_notes(flat)], repairs=parsed.repairs)
    # DeepSpeed asserts that the total is micro-batch x accumulation x data-parallel ranks.
    total, micro, accumulation = (_positive_int(flat.get(key)) for key in BATCH_KEYS)
    per_rank = (micro or 1) * (accumulation or 1)
    if total and total % per_rank:
        item.problem = Problem(
            "batch_mismatch",
            f"In the config at line {line}, train_batch_size {total} is not a multiple of {per_rank} "
            "(micro-batch x accumulation). DeepSpeed would stop on any number of ranks, so ask for the "
            "config that ran.",
        )
    item.implied = {"effective_batch": None if item.problem else total, "data_parallel_size": None}
    if total and micro and accumulation and not item.problem:
        item.implied["data_parallel_size"] = total // per_rank
    return item


def _positive_int(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None


def _notes(flat: dict[str, Any]) -> Iterator[str]:
    if auto := [key for key, value in flat.items() if value == "auto"]:
        yield f'Unknown until the Trainer or accelerate arguments are given, being "auto": {", ".join(auto)}.'
    yield from traps.facts(flat)
    for key in flat:
        if "." in key and key.rpartition(".")[2] in _DEEPSPEED_KEYS and not key.startswith("autotuning"):
            yield f"{key} belongs at the top of a config. Is a brace misplaced?"
    for old, meaning in _OLD_NAMES.items():
        if old in flat:
            yield f"{old} is an old name for {meaning}."
    if flat.get("zero_optimization") is True:
        yield "zero_optimization: true is the old way to ask for stage 1."


class ConfigDump:
    """Reads the settings that the engine prints as it starts, one to a row."""

    def __init__(self, collector: ItemCollector) -> None:
        self._collector = collector
        self._item: Item | None = None

    def feed(self, number: int, line: str) -> bool:
        """Returns whether the line was a row of the dump."""
        row = _DUMP_ROW.search(line)
        if not row:
            return False
        name, value_text = row.groups()
        settings = _dumped_settings(_DUMPED_KEYS[name], value_text.strip())
        # A key that comes again with another value belongs to another engine's dump.
        if self._item and any(self._item.values.get(key, value) != value for key, value in settings.items()):
            self.finish()
        note = 'These are the values that the engine resolved, so they outrank "auto" in a config.'
        self._item = self._item or Item("engine_config_dump", number, notes=[note])
        self._item.values |= settings
        return True

    def finish(self) -> None:
        item = self._item
        self._item = None
        if item and item.values:
            self._collector.add(item)


def _dumped_settings(key: str, text: str) -> dict[str, Any]:
    """Returns the settings in one row, by their dotted keys in a config."""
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
