"""What a rank that fails writes for the caller."""

from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict

from dsrepro.contract.journal import Activity

# MERGED: (was rank_failure.py) What a rank that fails writes for the caller.


class RankFailure(TypedDict):
    rank: int
    time: float
    step: int | None
    status: Literal["crashed", "cannot_test", "bad_input"]
    origin: str | None
    """Whose fault it is, or None where only another run can tell."""
    raised_in: str
    """Whose code: `dsrepro`, `hook`, `config`, `deepspeed`, `workload` or `library`."""
    message: str
    details: str
    ran_out: bool
    disk_errno: int | None
    """Set if a write failed for lack of room."""
    patches: dict[str, str]


# MERGED: (was scene.py) What a watched rank was working on as it raised an error. It holds names, types and
# MERGED: sizes, and no value.


MOST_NAMED = 6
SCRIPT = ""
"""This is the package of code that is in no library."""
ZERO_INIT = "deepspeed.zero.Init"
META_DEVICE = 'torch.device("meta")'

Oddity = Literal["inference", "meta", "freed", "sparse", "strided"]
"""These are the ways in which a tensor can be out of the ordinary."""
Holder = Literal["engine", "wrapped model", "model's config"]
"""These are the objects that get mixed up with another once a model is wrapped."""


class Operand(TypedDict):
    """A tensor that the failing statement names."""

    name: str
    """A weight has its name in the model, and another tensor that of its variable."""
    dtype: str
    device: str
    shape: list[int]
    is_weight: bool
    is_partitioned: bool
    """Whether it is a weight of ZeRO-3's that is not gathered."""
    is_gathered: NotRequired[bool]
    """Whether it is a weight of ZeRO-3's that is whole at the moment."""
    oddities: NotRequired[list[Oddity]]


class Container(TypedDict):
    """A dict, a list, a tuple or None, which the failing statement looks into or zips."""

    name: str
    kind: str
    length: int | None
    is_handed_in: bool
    """Whether the scene's `caller` gave it to its `entry`."""


class Context(TypedDict):
    """A context manager of torch's or DeepSpeed's that was open."""

    name: str
    opened_in: str
    """This is empty if the place is not known."""


class SetUp(TypedDict):
    """What a rank that raised ran with. It may never have got as far as an engine."""

    packages: dict[str, str]
    config: dict[str, Any] | None
    """This is the latest that DeepSpeed was given."""


class CodeOwner(TypedDict):
    """A function or a class, and whose it is."""

    package: str
    version: str
    name: str


class Missing(TypedDict):
    """An attribute or an argument that was asked for, and that `owner` does not have."""

    name: str
    owner: CodeOwner
    held_by: NotRequired[Holder]
    """This object does have it, and so is the one that was meant."""


class Scene(TypedDict):
    calls: list[str]
    """These are the script's own functions and the libraries' public ones, outermost first."""
    activity: Activity
    raiser: CodeOwner
    """This is the innermost function outside torch."""
    entry: CodeOwner
    """This is the function through which the raiser's package was entered."""
    caller: CodeOwner
    """This is the function that called `entry`."""
    module: str
    """This is the innermost module that was running, with its class."""
    is_held: bool
    """Whether that module is part of an engine's model."""
    operands: list[Operand]
    stage: int | None
    """This is ZeRO's, and None if no engine has been built."""
    dtype: str
    """This is the type in which the engine keeps the model's weights."""
    has_partitioned_weights: bool
    shown_dtypes: list[str]
    """These are the floating-point types that the message names."""
    shows_empty_size: bool
    shows_device: bool
    shows_time_out: bool
    missing: Missing | None
    refused_by: list[str] | None
    """These are the attributes that the condition of a failing `assert` or `raise` reads."""
    has_detached_loss: bool
    late_weights: list[str]
    """These are in a ZeRO-3 engine's model, and were never partitioned."""
    unreduced_weights: list[str]
    """DDP waited in vain for the gradients of these."""
    latest_modules: list[str]
    """These have been called since the journal's last line."""
    shown_oddities: NotRequired[list[Oddity]]
    """These are the ones that the message speaks of."""
    of_torch: NotRequired[str]
    """This method of an optimizer or a scheduler of torch's failed, on its caller's behalf."""
    containers: NotRequired[list[Container]]
    contexts: NotRequired[list[Context]]
    """The outermost comes first."""
    is_born_partitioned: NotRequired[bool]
    """Whether the module that was running was built under zero.Init, and has no engine yet."""
