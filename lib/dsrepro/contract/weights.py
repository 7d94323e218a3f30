"""What a watched rank writes of loading and saving, and how a tensor in a file is paired with the model's.

The checks `loading` and `saving` rest on these lines of the recording. The rank compares a load with the
model itself, and writes the outcome as `Loaded`. For a save it writes both sides, the model's weights as
`Held` and the file's as `Saved`, and the judge compares them.

A tensor is known by a few of its elements, at `positions`. `KeyMatcher` pairs a file's keys with the model's
names, and `are_close` compares the elements. In each line, `updates` counts the updates made so far.
"""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal, get_args

import numpy as np
from typing_extensions import NotRequired, TypedDict

SAVED_PICKS = 32
"""At most this many elements stand for a tensor."""
# Wrappers put these into a parameter's name, and saving may or may not take them out again.
_WRAPPER_PARTS = {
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
# These are the machine epsilons. Picks are kept in fp32, so fp64 is no finer here.
_EPS = {"float64": 2.0**-23, "float32": 2.0**-23, "bfloat16": 2.0**-7, "float16": 2.0**-10}
# Near zero, fp16 rounds to multiples of this, so its error is no longer relative.
_FP16_SMALLEST = 2.0**-24

Copy = Literal["model", "master", "gathered", "secondary"]
"""The copies of one weight that a rank may hold.

- `model` is the model's own, or under ZeRO-3 or FSDP this rank's part of it.
- `master` is the one that the optimizer updates.
- `gathered` is the whole weight, while it is gathered.
- `secondary` is the part that hpZ gathers from.
"""


class Picked(TypedDict):
    """The values at a tensor's `positions`, as far as one copy holds them. A shard holds only some."""

    first: int
    """The index, among the positions, of the first value."""
    values: str
    """They are packed as in `recording.py`."""
    dtype: Float
    """The type of the copy that they were read from."""


class HeldTensor(TypedDict):
    """One of the model's tensors. Its `size` counts the elements of the whole."""

    size: int
    aliases: list[str]
    """The other names of a tied weight."""
    is_trained: bool
    copies: list[Picked]
    """The picks of the model's copy and of the master weights, where the rank has them."""
    is_buffer: NotRequired[bool]
    """Whether it is a buffer. Only persistent ones are listed."""


class Held(TypedDict):
    """The weights that a rank holds as training begins, or as they are saved."""

    row: Literal["held"]
    updates: int
    tensors: dict[str, HeldTensor]
    is_state_dict: NotRequired[bool]
    """Whether the model's state dict has all these names, since nothing overrides it or hooks into it."""


class SavedTensor(TypedDict):
    """One tensor in a file. Its `size` counts elements."""

    size: int
    picked: Picked | None
    """It is None for integers, and for what is quantized or sharded."""


class Saved(TypedDict):
    """The tensors that were handed to torch.save or safetensors, by their keys."""

    row: Literal["saved"]
    updates: int
    by: str
    """The name of the function that saved them."""
    is_deepspeeds: bool
    """Whether that function is DeepSpeed's."""
    is_meant_whole: bool
    """Whether the function promises all of the trained model, as its `save_pretrained` does."""
    tensors: dict[str, SavedTensor]
    read: list[int]
    """For an export, the fingerprints of the checkpoint that it was made from."""
    omits_frozen: NotRequired[bool]
    """Whether the script gave `exclude_frozen_parameters`."""
    is_declined: NotRequired[bool]
    """Whether the function returned without writing a file."""


class Removed(TypedDict):
    """As the rank ends, some files of a sharded save are gone, though their index still lists them."""

    row: Literal["removed"]
    updates: int
    shards: int
    """How many files are gone."""


class Checkpointed(TypedDict):
    """A rank's part in `save_checkpoint`.

    The tensors in those files have no names, so each is known by a fingerprint, which is a hash of some of
    its elements. `weights`, `masters` and `moments` are the fingerprints of what the rank held.
    """

    row: Literal["checkpointed"]
    updates: int
    weights: list[int]
    masters: list[int]
    moments: list[int]
    written: list[int]
    """The fingerprints of the tensors that it wrote."""
    omits_frozen: NotRequired[bool]


class Misplaced(TypedDict):
    """A copy of the weight `name` that does not hold the values that it should."""

    name: str
    copy: Copy


class Loaded(TypedDict):
    """What came of the loads before a step, as that step found it. Each list keeps only its first few."""

    row: Literal["loaded"]
    step: int
    by: list[str]
    """The names of the functions that loaded."""
    arrived: int
    """How many tensors hold what was loaded."""
    lost: list[Misplaced]
    """The copies that do not hold what was loaded."""
    misnamed: list[str]
    """The tensors that were left out, since their keys have another prefix."""
    changed: list[str]
    """The tensors that arrived, and were changed before the step."""
    new: list[str]
    """The tensors that were not loaded at all."""
    fits_nothing: bool
    """Whether a load had no key that fits any parameter."""
    optimizer: Literal["arrived", "lost", "left out", "not judged"]
    """What became of the optimizer's state. It is `left out` if the script did not ask for it."""
    found_nothing: bool
    """Whether `load_checkpoint` returned without loading."""
    updates: NotRequired[int]
    """The run goes on after this many updates. It is 0 if the script asked for the weights alone."""
    lr: NotRequired[float]
    """The first group's learning rate, as the optimizer's state was loaded."""
    ignored_sizes: NotRequired[bool]
    """Whether `from_pretrained` lost most weights under ZeRO-3, when told to ignore mismatched sizes."""


class Refusal(TypedDict):
    """`load_state_dict` raised its error with these tensors empty on one side, and whole on the other."""

    reason: Literal["empty file", "partitioned model"]
    tensors: list[str]


@lru_cache(maxsize=1024)
def positions(size: int) -> np.ndarray:
    """Returns the sorted indices of the elements that stand for a flattened tensor of this size."""
    if size <= SAVED_PICKS:
        return np.arange(size)
    # There is one in each of `SAVED_PICKS` equal ranges. Multiples of the golden ratio give each another
    # offset within its range, so that they do not all fall in one column of a matrix.
    offsets = np.arange(1, SAVED_PICKS + 1) * (math.sqrt(5) - 1) / 2 % 1
    indices = (np.arange(SAVED_PICKS) + offsets) * size / SAVED_PICKS
    return np.unique(indices.astype(np.int64))


def are_close(one: np.ndarray, other: np.ndarray, *dtypes: str) -> np.ndarray:
    """Says of each pair of values whether it is equal up to one rounding to the coarsest of the types."""
    relative = max(_EPS.get(dtype, 1) for dtype in dtypes)
    absolute = _FP16_SMALLEST if "float16" in dtypes else 0
    return np.isclose(one, other, rtol=relative, atol=absolute, equal_nan=True)


class KeyMatcher:
    """Finds the parameter that a file's key stands for. Either may have a prefix that the other lacks.

    So the key "module.encoder.fc.weight" fits the parameter "encoder.fc.weight", and so does "fc.weight".
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._by_parts: dict[tuple[str, ...], str] = {}
        self._by_suffix: dict[tuple[str, ...], str | None] = {}
        for name in names:
            parts = _unwrapped_parts(name)
            self._by_parts[parts] = name
            for suffix in _suffixes(parts):
                # A suffix that two parameters share stands for neither.
                self._by_suffix[suffix] = None if suffix in self._by_suffix else name

    def of(self, key: str) -> str | None:
        """Returns the name of the parameter that the key stands for, if there is one."""
        parts = _unwrapped_parts(key)
        name = self._by_parts.get(parts) or self._by_suffix.get(parts)
        if name:
            return name
        for suffix in _suffixes(parts):
            if name := self._by_parts.get(suffix):
                return name
        return None


def _unwrapped_parts(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _WRAPPER_PARTS)


def _suffixes(parts: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Drops ever more of a name's prefix. A bare "weight" would fit anything, so two parts must be left."""
    for start in range(1, len(parts) - 1):
        yield parts[start:]
