"""Sorts a config's other keys: followed, dropped, beyond the reference, or unknown."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from dsrepro.config.sections import ConfigSections
from dsrepro.system.errors import BadInput
from dsrepro.system.privacy import scrub_foreign

# MERGED: (was keys.py) Sorts a config's other keys: followed, dropped, beyond the reference, or unknown.


BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# These change speed, memory or logging, and should leave the arithmetic alone.
NEUTRAL = {
    "activation_checkpointing",
    "comms_logger",
    "dataloader_drop_last",
    "deterministic_mode",
    "disable_allgather",
    "disable_python_gc",
    "dump_state",
    "fp32_allreduce",
    "gradient_predivide_factor",
    "graph_harvesting",
    "log_level",
    "managed_gradient_accumulation",
    "memory_breakdown",
    "pipeline",
    "prescale_gradients",
    "seq_parallel_comm_data_type",
    "seq_parallel_communication_data_type",
    "sparse_gradients",
    "steps_per_print",
    "timers",
    "use_data_before_expert_parallelism",
    "vocabulary_size",
    "wall_clock_breakdown",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
}
# These write files, contact services or start other programs.
DROPPED = {
    "aio",
    "autotuning",
    "checkpoint",
    "comet",
    "csv_monitor",
    "datastates",
    "datastates_ckpt",
    "flops_profiler",
    "nebula",
    "tensorboard",
    "wandb",
}
_SWITCHES = (
    "amp.enabled",
    "bf16.bf16_master_weights_and_grads",
    "bf16.bf16_optimizer_states",
    "compile.deepcompile",
    "compile.enabled",
    "compression_training",
    "curriculum_learning.enabled",
    "data_efficiency.enabled",
    "eigenvalue.enabled",
    "elasticity.enabled",
    "expert_parallel.enabled",
    "fp16.fp16_master_weights_and_grads",
    "hifloat8.enabled",
    "hybrid_engine.enabled",
    "low_precision",
    "mixed_precision",  # accelerate's, where it is none that a DeepSpeed config can state.
    "progressive_layer_drop.enabled",
    "quantization.hifloat8.enabled",
    "quantization.subchannel.enabled",
    "quantization.subchannel.fp8.enabled",
    "quantization.subchannel.int8.enabled",
    "quantization.torchao.fp8.enabled",
    "quantization.torchao.hifloat8.enabled",
    "quantize_training.enabled",
    "sparse_attention",
    "torch_autocast.enabled",
    "weight_quantization",
    "zero_optimization.offload_optimizer.super_offload",
    "zero_optimization.zero_quantized_gradients",
    "zero_optimization.zero_quantized_nontrainable_weights",
    "zero_optimization.zero_quantized_weights",
)
# Given a value that passes its test, each of these trains in a way that the reference cannot follow.
BEYOND_REFERENCE: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(_SWITCHES, bool),
    "data_parallel_size": bool,
    "data_types.keep_in_fp32_modules": lambda patterns: patterns not in ("auto", []),
    "gradient_allreduce_op": lambda operation: operation != "mean",
    "sequence_parallel_size": lambda size: size != 1,
    "tensor_parallel.autotp_size": bool,
    "zero_optimization.mics_shard_size": lambda size: size not in (-1, 0),
    # Under 1, a second optimizer steps the weights that stay on the GPU.
    "zero_optimization.offload_optimizer.ratio": lambda share: share != 1,
    "zero_optimization.reflow": lambda section: section is not False,
    "zero_optimization.zenflow": lambda section: section is not False,
}
# Where "auto" is a value of DeepSpeed's own, and no blank for Trainer to fill in.
_OWN_AUTO = ("data_types.keep_in_fp32_modules", "expert_parallel", "pipeline", "zero_optimization.zenflow")
KNOWN = {*NEUTRAL, *DROPPED, *ConfigSections.model_fields, *(key.split(".")[0] for key in BEYOND_REFERENCE)}
_FRACTIONAL = ("ratio", "cpuadam_cores_perc")
_WHOLE_NUMBER = TypeAdapter(int)
_ANY_NUMBER: TypeAdapter[float] = TypeAdapter(FiniteFloat)


def lookup(config: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config


def assign(config: dict[str, Any], dotted: str, value: Any) -> None:
    """None removes the key."""
    *parents, last = dotted.split(".")
    for parent in parents:
        config = config.setdefault(parent, {})
        if not isinstance(config, dict):
            raise BadInput(f"Cannot set {dotted}: {parent} is not a section of the config.")
    if value is None:
        config.pop(last, None)
    else:
        config[last] = value


def read_numbers(config: dict[str, Any]) -> None:
    """Replaces each text that DeepSpeed would take for a number, so that all our code sees that number.

    It reads `zero_optimization` with pydantic, which takes "2" for 2. In the other sections many releases
    fail on such text, and converting it would hide that.
    """
    _read_numbers_in(config.get("zero_optimization"))


def _read_numbers_in(section: Any) -> None:
    if not isinstance(section, dict):
        return
    for key, value in section.items():
        if isinstance(value, str) and key != "nvme_path":
            reader = _ANY_NUMBER if key in _FRACTIONAL else _WHOLE_NUMBER
            with suppress(ValidationError):
                section[key] = reader.validate_python(value)
        else:
            _read_numbers_in(value)


def auto_keys(value: Any, key: str = "") -> Iterator[str]:
    if key in _OWN_AUTO:
        return
    if value == "auto":
        yield key
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from auto_keys(inner, f"{key}.{name}" if key else name)


def beyond_reference(config: dict[str, Any]) -> list[str]:
    """Each key, with its value after a space if that is a word."""
    given = {key: lookup(config, key) for key in BEYOND_REFERENCE}
    found = [key for key, value in given.items() if value is not None and BEYOND_REFERENCE[key](value)]
    return [f"{key} {given[key]!s:.20}" if isinstance(given[key], str) else key for key in found]


def nvme_keys(config: dict[str, Any]) -> list[str]:
    keys = [f"zero_optimization.{part}.device" for part in ("offload_optimizer", "offload_param")]
    return [key for key in keys if lookup(config, key) == "nvme"]


def unknown_keys(config: dict[str, Any]) -> list[str]:
    return [key for key in config if key not in KNOWN]


def notes(config: dict[str, Any]) -> Iterator[str]:
    if dropped := sorted(DROPPED & config.keys()):
        yield f"Left out of the config, as they write files or contact services: {', '.join(dropped)}."
    for key in unknown_keys(config):
        close = get_close_matches(key[:80], KNOWN, n=1, cutoff=0.8)
        guess = f" It may be a misspelling of {close[0]}." if close else ""
        name = scrub_foreign(key)[:80]
        yield f"The reference does not know the config key {name!r}; DeepSpeed was given it as it is.{guess}"


# MERGED: (was switches.py) The settings that should leave the arithmetic alone, and that are judged by
# MERGED: switching them off.


AUTOCAST = "torch_autocast.enabled"
TENSOR_RANKS = "tensor_parallel.autotp_size"
SEQUENCE_RANKS = "sequence_parallel_size"
_FP16_SPELLINGS = ("fp16", "float16", "half")
_ADDED = (
    "Each rank passed back its own stretch's share of the gradient, for DeepSpeed to add. "
    "A script whose loss is gathered with its gradient passes back more, by the number of stretches."
)


@dataclass(frozen=True)
class Switch:
    name: str
    key: str
    off: dict[str, Any]
    """These changes to the config switch it off. None removes a key."""
    keeps_every_bit: bool = False
    """Otherwise it changes how the run rounds."""
    assumption: str = ""
    """This sentence says what our loop does, where a script might do otherwise."""


def switches_in(config: dict[str, Any]) -> list[Switch]:
    """Those that the config has on."""
    switches = []
    if lookup(config, AUTOCAST):
        switches.append(Switch("torch_autocast", AUTOCAST, {"torch_autocast": None}))
    if lookup(config, TENSOR_RANKS):
        switches.append(Switch("tensor parallelism", TENSOR_RANKS, {"tensor_parallel": None}))
    if ranks_for(config, SEQUENCE_RANKS) > 1:
        switches.append(
            Switch("sequence parallelism", SEQUENCE_RANKS, {SEQUENCE_RANKS: None}, assumption=_ADDED)
        )
    for key in nvme_keys(config):
        # Offload to the host runs the same optimizer on the same numbers.
        switches.append(Switch("NVMe offload", key, {key: "cpu"}, keeps_every_bit=True))
    return switches


def autocast_precision(config: dict[str, Any]) -> str | None:
    """Without a dtype it depends on the device, so the coarser one is given."""
    if not lookup(config, AUTOCAST):
        return None
    spelling = str(lookup(config, "torch_autocast.dtype")).lower().removeprefix("torch.")
    return "fp16" if spelling in _FP16_SPELLINGS else "bf16"


def ranks_for(config: dict[str, Any], key: str) -> int:
    """Tensor or sequence parallelism spreads each copy of the model over this many ranks."""
    size = lookup(config, key)
    return size if type(size) is int and size > 1 else 1
