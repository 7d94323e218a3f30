"""What a rank that raises an error leaves for the caller.

A rank of our own loop writes a `RankFailure`, which has the message and the traceback.

A watched rank's results get attached to public threads, so it keeps no message and no value. It describes
what it was working on as a `ErrorState`, with names, types and sizes only. `worker/watching/errors.py` reads
that from the traceback's frames, and `analysis/judge/checks/raising.py` looks in it for a cause.
"""

from typing import Literal

from typing_extensions import NotRequired, TypedDict

from dsrepro.contract.job import Config
from dsrepro.contract.journal import Activity

MOST_NAMED = 6
"""A `ErrorState` names at most this many operands, containers, contexts, attributes or weights of a kind."""
SCRIPT = ""
"""This stands for the package of code that is in no library."""
ZERO_INIT = "deepspeed.zero.Init"
META_DEVICE = 'torch.device("meta")'
"""This and `ZERO_INIT` are the names of two contexts, as a `Context` gives them."""

Oddity = Literal["inference", "meta", "freed", "sparse", "strided"]
"""The ways in which a tensor can be out of the ordinary.

It can be made in inference mode, be on the meta device, have no storage, be sparse, or not be contiguous.
"""
MeantObject = Literal["engine", "wrapped model", "model's config"]
"""The objects that get mixed up with another once a model is wrapped."""


class RankFailure(TypedDict):
    """Why a rank of our own loop stopped."""

    rank: int
    time: float
    step: int | None
    status: Literal["crashed", "cannot_test", "bad_input"]
    origin: str | None
    """Whose fault it is, or None where only another run can tell."""
    raised_in: str
    """Whose code raised it: `dsrepro`, `hook`, `config`, `deepspeed`, `workload` or `library`."""
    message: str
    details: str
    ran_out: bool
    """Whether it ran out of memory."""
    disk_errno: int | None
    """The error's number, if a write failed for lack of room."""
    patches: dict[str, str]
    """The name of each compatibility patch that dsrepro made, with what it does."""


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


class ContainerState(TypedDict):
    """A dict, a list, a tuple or None, which the failing statement looks into or zips."""

    name: str
    kind: str
    """The name of its type."""
    length: int | None
    is_handed_in: bool
    """Whether the scene's `caller` gave it to its `entry`."""


class Context(TypedDict):
    """A context manager of torch's or DeepSpeed's that was open."""

    name: str
    opened_in: str
    """Where it was opened. This is empty if the place is not known."""


class SetUp(TypedDict):
    """What a rank that raised ran with. It may never have got as far as an engine."""

    packages: dict[str, str]
    """The version of each package, by name."""
    config: Config | None
    """The latest config that DeepSpeed was given."""


class CodeOwner(TypedDict):
    """A function or a class, and whose it is."""

    package: str
    version: str
    name: str


class Missing(TypedDict):
    """An attribute or an argument that was asked for, and that `owner` does not have."""

    name: str
    owner: CodeOwner
    held_by: NotRequired[MeantObject]
    """The object that does have it, and so is the one that was meant."""


class ErrorState(TypedDict):
    """What a watched rank was doing when it raised an error."""

    calls: list[str]
    """The script's own functions and the libraries' public ones, outermost first."""
    activity: Activity
    raiser: CodeOwner
    """The innermost function outside torch."""
    entry: CodeOwner
    """The function through which the raiser's package was entered."""
    caller: CodeOwner
    """The function that called `entry`."""
    module: str
    """The innermost module that was running, with its class. It is empty if none was."""
    is_held: bool
    """Whether that module is part of an engine's model."""
    operands: list[Operand]
    stage: int | None
    """ZeRO's stage, or None if no engine has been built."""
    dtype: str
    """The type in which the engine keeps the model's weights. It is empty without an engine."""
    has_partitioned_weights: bool
    shown_dtypes: list[str]
    """The floating-point types that the error's message names."""
    shows_empty_size: bool
    """Whether the message has a size of 0, which is that of a weight that ZeRO-3 has not gathered."""
    shows_device: bool
    """Whether the message speaks of a device."""
    shows_time_out: bool
    """Whether the message speaks of a time-out."""
    missing: Missing | None
    refused_by: list[str] | None
    """The attributes that the condition of a failing `assert` or `raise` reads, or None for other errors."""
    has_detached_loss: bool
    """Whether the loss that went into `backward` requires no gradient."""
    late_weights: list[str]
    """The weights in a ZeRO-3 engine's model that were never partitioned."""
    unreduced_weights: list[str]
    """The weights for whose gradients DDP waited in vain."""
    latest_modules: list[str]
    """The modules that have been called since the journal's last line."""
    shown_oddities: NotRequired[list[Oddity]]
    """The oddities that the message speaks of."""
    of_torch: NotRequired[str]
    """The method of an optimizer or a scheduler of torch's that failed, on its caller's behalf."""
    containers: NotRequired[list[ContainerState]]
    contexts: NotRequired[list[Context]]
    """The open contexts, outermost first."""
    is_born_partitioned: NotRequired[bool]
    """Whether the module that was running was built under zero.Init, and has no engine yet."""
