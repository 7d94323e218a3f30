"""Puts functions of ours around every call of a module, and around functions of libraries."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

# MERGED: (was calls.py) Puts functions of ours around every call of a module, and around functions of
# MERGED: libraries.


Enter = Callable[[nn.Module, Any], bool | None]
Leave = Callable[[nn.Module, Any], None]
is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
_is_dynamo_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", is_compiling)


def is_wrapper(module: nn.Module) -> bool:
    """DeepSpeed's engine, which hooks the model's outputs after the model has given them."""
    return hasattr(type(module), "_take_model_step")


@dataclass
class Shortcut:
    """Lets most calls of a large model's modules go by with only their name noted."""

    names: dict[int, str]
    """These go by each module's identity. A module that has none never takes the shortcut."""
    note: Callable[[str], None]
    open_except_to: frozenset[int] | None = None
    """The shortcut is closed while this is None."""


def around_modules(enter: Enter, leave: Leave, shortcut: Shortcut | None = None) -> Callable[[], None]:
    """`leave` follows each `enter` that gives True. Gives the function that undoes this.

    Hooks would do, but they are saved and copied along with a model.
    """
    call = nn.Module.__call__
    is_tracing = torch._C._is_tracing

    @wraps(call)
    def called(module: nn.Module, /, *given: Any, **named: Any) -> Any:
        # This runs hundreds of times in a step, so it calls as few functions as it can.
        if not _is_dynamo_compiling() and shortcut and shortcut.open_except_to is not None:
            identity = id(module)
            if identity in shortcut.names and identity not in shortcut.open_except_to:
                shortcut.note(shortcut.names[identity])
                return call(module, *given, **named)
        if is_compiling() or is_tracing() or not enter(module, (given, named)):
            return call(module, *given, **named)
        outputs = None
        try:
            outputs = call(module, *given, **named)
            return outputs
        finally:
            leave(module, outputs)

    nn.Module.__call__ = called  # type: ignore[method-assign]
    return lambda: setattr(nn.Module, "__call__", call)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the original before its arguments. What this release lacks is left out."""
    if (original := getattr(owner, name, None)) is None:
        return

    @wraps(original)
    def wrapped(*given: Any, **named: Any) -> Any:
        return original(*given, **named) if is_compiling() else around(original, *given, **named)

    setattr(owner, name, wrapped)


def argument(given: tuple[Any, ...], named: dict[str, Any], place: int, name: str) -> Any:
    return given[place] if place < len(given) else named.get(name)


# MERGED: (was operators.py) What a dispatch mode needs to know about an operator's arguments.


def tensors_among(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    if isinstance(value, list | tuple):
        for each in value:
            if isinstance(each, Tensor):
                found.append(each)
            elif isinstance(each, list | tuple):
                found += tensors_among(each)
    return found


def has_storage(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta and not wraps_others([type(tensor)])


def wraps_others(types: Any) -> bool:
    """As FSDP's DTensor does."""
    return any(hasattr(each, "__tensor_flatten__") for each in types)


def is_tracing_shapes() -> bool:
    """DTensor works out an operator's result on fake tensors first."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
