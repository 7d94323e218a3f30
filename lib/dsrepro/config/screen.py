"""Sorts a config's other keys: harmless, dropped, beyond the reference, or unknown."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from dsrepro.config.sections import Config
from dsrepro.errors import BadInput

# These change speed, memory or logging, and should leave the arithmetic alone.
NEUTRAL = {
    "activation_checkpointing",
    "comms_logger",
    "dataloader_drop_last",
    "disable_allgather",
    "disable_python_gc",
    "dump_state",
    "fp32_allreduce",
    "gradient_predivide_factor",
    "log_level",
    "memory_breakdown",
    "prescale_gradients",
    "sparse_gradients",
    "steps_per_print",
    "timers",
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
    "flops_profiler",
    "nebula",
    "tensorboard",
    "wandb",
}
# When on, these are meant to train differently from a plain loop.
BEYOND_REFERENCE = (
    "amp.enabled",
    "bf16.bf16_master_weights_and_grads",
    "bf16.bf16_optimizer_states",
    "compression_training",
    "curriculum_learning.enabled",
    "data_efficiency.enabled",
    "eigenvalue.enabled",
    "elasticity.enabled",
    "fp16.fp16_master_weights_and_grads",
    "hybrid_engine.enabled",
    "progressive_layer_drop.enabled",
    "quantize_training.enabled",
    "tensor_parallel.autotp_size",
    "torch_autocast.enabled",
    "zero_optimization.reflow",
    "zero_optimization.zenflow",
    "zero_optimization.zero_quantized_gradients",
    "zero_optimization.zero_quantized_nontrainable_weights",
    "zero_optimization.zero_quantized_weights",
)
KNOWN = {*NEUTRAL, *DROPPED, *Config.model_fields, *(key.split(".")[0] for key in BEYOND_REFERENCE)}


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


def auto_keys(value: Any, key: str = "") -> Iterator[str]:
    if value == "auto" and key != "keep_in_fp32_modules":
        yield key
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from auto_keys(inner, f"{key}.{name}" if key else name)


def beyond_reference(config: dict[str, Any]) -> list[str]:
    return [key for key in BEYOND_REFERENCE if lookup(config, key)]


def nvme_keys(config: dict[str, Any]) -> list[str]:
    keys = [f"zero_optimization.{part}.device" for part in ("offload_optimizer", "offload_param")]
    return [key for key in keys if lookup(config, key) == "nvme"]


def unknown_keys(config: dict[str, Any]) -> list[str]:
    return [key for key in config if key not in KNOWN]


def notes(config: dict[str, Any]) -> Iterator[str]:
    if dropped := sorted(DROPPED & config.keys()):
        yield f"Left out of the config, as they write files or contact services: {', '.join(dropped)}."
    for key in unknown_keys(config):
        close = get_close_matches(key, KNOWN, n=1)
        guess = f" It may be a misspelling of {close[0]}." if close else ""
        yield f"The reference does not know the config key {key!r}; DeepSpeed was given it as it is.{guess}"
