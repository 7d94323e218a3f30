"""The settings that should leave the arithmetic alone, and that are judged by switching them off."""

from dataclasses import dataclass
from typing import Any

from dsrepro.config.keys import lookup, nvme_keys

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
