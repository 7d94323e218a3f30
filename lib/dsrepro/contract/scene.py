"""What a watched rank was working on as it raised an error. It holds names, types and sizes, and no value."""

from typing_extensions import TypedDict

from dsrepro.contract.journal import Activity

MOST_NAMED = 6
SCRIPT = ""
"""This is the package of code that is in no library."""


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


class Code(TypedDict):
    """A function or a class, and whose it is."""

    package: str
    version: str
    name: str


class Missing(TypedDict):
    """An attribute or an argument that was asked for, and that `owner` does not have."""

    name: str
    owner: Code


class Scene(TypedDict):
    calls: list[str]
    """These are the script's own functions and the libraries' public ones, outermost first."""
    activity: Activity
    raiser: Code
    """This is the innermost function outside torch."""
    entry: Code
    """This is the function through which the raiser's package was entered."""
    caller: Code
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
