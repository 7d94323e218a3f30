"""What a rank tells of loading and saving, and how a tensor in a file is paired with one in the model."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, get_args

import numpy as np
from typing_extensions import NotRequired, TypedDict

PICKS = 32
# Wrappers put these into a parameter's name, and saving may or may not take them out again.
_WRAPPERS = {
    "module",
    "_orig_mod",
    "_forward_module",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "modules_to_save",
    "default",
}
Float = Literal["float64", "float32", "bfloat16", "float16"]
FLOATS = get_args(Float)
# Picks are kept in fp32.
_EPS = {"float64": 2.0**-23, "float32": 2.0**-23, "bfloat16": 2.0**-7, "float16": 2.0**-10}
_FP16_SMALLEST = 2.0**-24

Copy = Literal["model", "master", "gathered", "secondary"]
"""Under ZeRO-3 or FSDP, `model` is this rank's part. `secondary` is the part that hpZ gathers from."""


class Picked(TypedDict):
    """These are the values at `positions`, from its `first`, that one copy of a tensor holds."""

    first: int
    values: str
    dtype: Float


class HeldTensor(TypedDict):
    size: int
    aliases: list[str]
    """These are the other names of a tied weight."""
    is_trained: bool
    copies: list[Picked]
    is_buffer: NotRequired[bool]
    """Only persistent buffers are held."""


class Held(TypedDict):
    """These are the weights that a rank holds as training begins, or as they are saved."""

    row: Literal["held"]
    updates: int
    tensors: dict[str, HeldTensor]
    is_state_dict: NotRequired[bool]
    """Whether the model's state dict has all these names, since nothing overrides it or hooks into it."""


class SavedTensor(TypedDict):
    size: int
    picked: Picked | None
    """It is None for integers, and for what is quantized or sharded."""


class Saved(TypedDict):
    """These tensors were handed to torch.save or safetensors under their names."""

    row: Literal["saved"]
    updates: int
    by: str
    is_deepspeeds: bool
    is_meant_whole: bool
    """Whether the function promises all of the trained model, as its `save_pretrained` does."""
    tensors: dict[str, SavedTensor]
    read: list[int]
    """For an export, these are the fingerprints of the checkpoint that it was made from."""
    omits_frozen: NotRequired[bool]
    """Whether the script gave `exclude_frozen_parameters`."""
    is_declined: NotRequired[bool]
    """Whether the function returned without writing a file."""


class Removed(TypedDict):
    """As the rank ends, so many shards that it wrote are gone, though their index still lists them."""

    row: Literal["removed"]
    updates: int
    shards: int


class Checkpointed(TypedDict):
    """This is a rank's part in `save_checkpoint`, whose tensors have no names, and so go by fingerprint."""

    row: Literal["checkpointed"]
    updates: int
    weights: list[int]
    masters: list[int]
    moments: list[int]
    written: list[int]
    omits_frozen: NotRequired[bool]


class Misplaced(TypedDict):
    name: str
    copy: Copy


class Loaded(TypedDict):
    """This is what came of the loads before a step, as that step found it. Lists keep their first few."""

    row: Literal["loaded"]
    step: int
    by: list[str]
    arrived: int
    lost: list[Misplaced]
    """These copies do not hold what was loaded."""
    misnamed: list[str]
    """These tensors were left out, since their keys have another prefix."""
    changed: list[str]
    """These arrived, and were changed before the step."""
    new: list[str]
    """These were not loaded at all."""
    fits_nothing: bool
    """Whether a load had no key that fits any parameter."""
    optimizer: Literal["arrived", "lost", "left out", "not judged"]
    found_nothing: bool
    """Whether `load_checkpoint` returned without loading."""
    updates: NotRequired[int]
    """The run goes on after so many updates. It is 0 if the script asked for the weights alone."""
    lr: NotRequired[float]
    """This is the first group's, as the optimizer's state was loaded."""
    ignored_sizes: NotRequired[bool]
    """Whether `from_pretrained` lost most weights under ZeRO-3, when told to ignore mismatched sizes."""


class Refusal(TypedDict):
    """`load_state_dict` raised its error with these tensors empty on one side, and whole on the other."""

    reason: Literal["empty file", "partitioned model"]
    tensors: list[str]


@lru_cache(maxsize=1024)
def positions(size: int) -> np.ndarray:
    """There is one in each of so many equal stretches, at a place that does not line up with a column."""
    if size <= PICKS:
        return np.arange(size)
    within = np.arange(1, PICKS + 1) * (math.sqrt(5) - 1) / 2 % 1
    return np.unique(((np.arange(PICKS) + within) * size / PICKS).astype(np.int64))


def are_close(one: np.ndarray, other: np.ndarray, *dtypes: str) -> np.ndarray:
    """This says of each pair whether it is equal up to one rounding to the coarsest of the types."""
    floor = _FP16_SMALLEST if "float16" in dtypes else 0
    return np.isclose(one, other, rtol=max(_EPS.get(each, 1) for each in dtypes), atol=floor, equal_nan=True)


class Names:
    """Finds the parameter that a key stands for. Either may have a prefix that the other lacks."""

    def __init__(self, names: Iterable[str]) -> None:
        self._whole: dict[tuple[str, ...], str] = {}
        self._by_end: dict[tuple[str, ...], str | None] = {}
        for name in names:
            parts = _parts(name)
            self._whole[parts] = name
            for start in range(1, len(parts) - 1):
                self._by_end[parts[start:]] = None if parts[start:] in self._by_end else name

    def of(self, key: str) -> str | None:
        parts = _parts(key)
        found = self._whole.get(parts) or self._by_end.get(parts)
        # A bare "weight" would fit anything, so two parts must be left.
        shorter = (self._whole.get(parts[start:]) for start in range(1, len(parts) - 1))
        return found or next(filter(None, shorter), None)


def _parts(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _WRAPPERS)
