"""Which keys of a config can the reference follow, and what is done with the others?

A key is named by its dotted path, as in `zero_optimization.stage`, and `lookup` and `assign` take such paths.
The keys that the reference follows are declared in sections.py. Every other key is one of these:

    NEUTRAL            It is passed to DeepSpeed, and must not change the results.
    DROPPED            It is removed before the run.
    BEYOND_REFERENCE   It changes the training in a way that plain PyTorch cannot follow.
    unknown            It is passed to DeepSpeed, and the reader is told so.

A few settings are also a `Switch`: they are judged by comparing a run that has them on with one that has not.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, NamedTuple

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from dsrepro.config.sections import ConfigSections
from dsrepro.contract.job import Config
from dsrepro.system.errors import BadInput
from dsrepro.system.privacy import scrub_foreign

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
AUTOCAST = "torch_autocast.enabled"
TENSOR_RANKS = "tensor_parallel.autotp_size"
SEQUENCE_RANKS = "sequence_parallel_size"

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
# These are beyond the reference whenever they have a true value.
_FEATURE_FLAGS = (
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
    "mixed_precision",  # Triage adds this for a precision of accelerate's that no config can state.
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
    **dict.fromkeys(_FEATURE_FLAGS, bool),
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
KNOWN = {*NEUTRAL, *DROPPED, *ConfigSections.model_fields, *(key.split(".")[0] for key in BEYOND_REFERENCE)}

# In and under these keys, "auto" is a value of DeepSpeed's own, and not a blank for Trainer to fill in.
_NATIVE_AUTO = ("data_types.keep_in_fp32_modules", "expert_parallel", "pipeline", "zero_optimization.zenflow")
# Under `zero_optimization`, all numbers but these are read as whole ones.
_FRACTIONAL_KEYS = ("ratio", "cpuadam_cores_perc")
_WHOLE_NUMBER = TypeAdapter(int)
_ANY_NUMBER: TypeAdapter[float] = TypeAdapter(FiniteFloat)
_FP16_SPELLINGS = ("fp16", "float16", "half")
_SEQUENCE_PARALLEL_ASSUMPTION = (
    "Each rank passed back its own stretch's share of the gradient, for DeepSpeed to add. "
    "A script whose loss is gathered with its gradient passes back more, by the number of stretches."
)


def lookup(config: Any, dotted: str) -> Any:
    """Returns the value of a dotted key, or None if the key or a section on the way to it is missing."""
    for key in dotted.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return config


def assign(config: Config, dotted: str, value: Any) -> None:
    """Sets a dotted key in place, and makes the sections on the way to it. None removes the key."""
    *parents, last = dotted.split(".")
    section = config
    for parent in parents:
        section = section.setdefault(parent, {})
        if not isinstance(section, dict):
            raise BadInput(f"Cannot set {dotted}: {parent} is not a section of the config.")
    if value is None:
        section.pop(last, None)
    else:
        section[last] = value


def read_numbers(config: Config) -> None:
    """Replaces each text that DeepSpeed would take for a number, so that all our code sees that number.

    DeepSpeed reads `zero_optimization` with pydantic, which takes "2" for 2. In the other sections many
    releases fail on such text, and converting it would hide that.
    """
    _read_numbers_in(config.get("zero_optimization"))


def _read_numbers_in(section: Any) -> None:
    if not isinstance(section, dict):
        return
    for key, value in section.items():
        if isinstance(value, str) and key != "nvme_path":
            reader = _ANY_NUMBER if key in _FRACTIONAL_KEYS else _WHOLE_NUMBER
            with suppress(ValidationError):
                section[key] = reader.validate_python(value)
        else:
            _read_numbers_in(value)


def auto_keys(value: Any, key: str = "") -> Iterator[str]:
    """Yields each dotted key of a config whose "auto" is left for Trainer or accelerate to fill in."""
    if key in _NATIVE_AUTO:
        return
    if value == "auto":
        yield key
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from auto_keys(inner, f"{key}.{name}" if key else name)


class Unmirrored(NamedTuple):
    """A setting that the reference cannot follow."""

    key: str
    value: str | None = None
    """This is given if it is a name, such as an optimizer's, so that a message can show it."""

    @property
    def section(self) -> str:
        return self.key.partition(".")[0]

    def __str__(self) -> str:
        return self.key if self.value is None else f"{self.key} {self.value}"


def beyond_reference(config: Config) -> list[Unmirrored]:
    """Lists the settings of `BEYOND_REFERENCE` that the config has on."""
    settings = []
    for key, is_beyond in BEYOND_REFERENCE.items():
        value = lookup(config, key)
        if value is not None and is_beyond(value):
            settings.append(Unmirrored(key, value[:20] if isinstance(value, str) else None))
    return settings


def nvme_keys(config: Config) -> list[str]:
    """Returns the `device` keys that offload to NVMe."""
    keys = [f"zero_optimization.{part}.device" for part in ("offload_optimizer", "offload_param")]
    return [key for key in keys if lookup(config, key) == "nvme"]


def unknown_keys(config: Config) -> list[str]:
    """Returns the top-level keys that we do not know. Keys inside a section are not looked at."""
    return [key for key in config if key not in KNOWN]


def notes_on_dropped_and_unknown(config: Config) -> Iterator[str]:
    """Tells the reader which keys DeepSpeed does not get, and which the reference does not know."""
    dropped = sorted(DROPPED & config.keys())
    if dropped:
        yield f"Left out of the config, as they write files or contact services: {', '.join(dropped)}."
    for key in unknown_keys(config):
        close = get_close_matches(key[:80], KNOWN, n=1, cutoff=0.8)
        guess = f" It may be a misspelling of {close[0]}." if close else ""
        name = scrub_foreign(key)[:80]
        yield f"The reference does not know the config key {name!r}; DeepSpeed was given it as it is.{guess}"


@dataclass(frozen=True)
class Switch:
    """A setting that should leave the arithmetic alone, and that is judged by switching it off."""

    name: str
    key: str
    off: dict[str, Any]
    """These changes to the config switch it off. None removes a key."""
    keeps_every_bit: bool = False
    """If this is false, the setting may change how the run rounds."""
    assumption: str = ""
    """This sentence says what our loop does, where a script might do otherwise."""


def switches_in(config: Config) -> list[Switch]:
    """Returns the switches that the config has on."""
    switches = []
    if lookup(config, AUTOCAST):
        switches.append(Switch("torch_autocast", AUTOCAST, off={"torch_autocast": None}))
    if lookup(config, TENSOR_RANKS):
        switches.append(Switch("tensor parallelism", TENSOR_RANKS, off={"tensor_parallel": None}))
    if ranks_for(config, SEQUENCE_RANKS) > 1:
        switches.append(
            Switch(
                "sequence parallelism",
                SEQUENCE_RANKS,
                off={SEQUENCE_RANKS: None},
                assumption=_SEQUENCE_PARALLEL_ASSUMPTION,
            )
        )
    for key in nvme_keys(config):
        # Offload to the host runs the same optimizer on the same numbers.
        switches.append(Switch("NVMe offload", key, off={key: "cpu"}, keeps_every_bit=True))
    return switches


def autocast_precision(config: Config) -> str | None:
    """Returns the precision of `torch_autocast`, or None if that is off.

    Without a dtype the precision depends on the device, so the coarser one, bf16, is returned.
    """
    if not lookup(config, AUTOCAST):
        return None
    spelling = str(lookup(config, "torch_autocast.dtype")).lower().removeprefix("torch.")
    return "fp16" if spelling in _FP16_SPELLINGS else "bf16"


def ranks_for(config: Config, key: str) -> int:
    """Returns how many ranks share each copy of the model, for `TENSOR_RANKS` or `SEQUENCE_RANKS`."""
    size = lookup(config, key)
    return size if type(size) is int and size > 1 else 1
