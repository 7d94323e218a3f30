"""How do the probes, the recorder and the watcher get between a script and the libraries that it calls?

`around_modules` puts two functions of ours around every call of a module, and `wrap` puts one around a
library's function. Both stand aside while `torch.compile` traces. The helpers at the end are for dispatch
modes, which see each operator with its arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

Enter = Callable[[nn.Module, Any], bool | None]
"""It gets a module and the pair of its positional and keyword arguments."""
Leave = Callable[[nn.Module, Any], None]
"""It gets the module and its outputs, which are None if it raised."""
# Older torch lacks these. `bool()` then answers False.
is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
_is_dynamo_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", is_compiling)


@dataclass
class Shortcut:
    """Lets most calls of a large model's modules skip `enter` and `leave`, with only their name noted."""

    names: dict[int, str]
    """The modules' names, by `id`. A module that has none never takes the shortcut."""
    note: Callable[[str], None]
    open_except_to: frozenset[int] | None = None
    """The `id`s of the modules that must still go the long way. While it is None, all must."""


def around_modules(enter: Enter, leave: Leave, shortcut: Shortcut | None = None) -> Callable[[], None]:
    """Calls `enter` before every call of a module, and `leave` after it if `enter` returned True.

    Returns the function that undoes this. Hooks would do too, but they are saved and copied with a model.
    """
    call = nn.Module.__call__
    is_tracing = torch._C._is_tracing

    @wraps(call)
    def called(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # This runs hundreds of times in a step, so it calls as few functions as it can.
        if not _is_dynamo_compiling() and shortcut and shortcut.open_except_to is not None:
            identity = id(module)
            if identity in shortcut.names and identity not in shortcut.open_except_to:
                shortcut.note(shortcut.names[identity])
                return call(module, *args, **kwargs)
        if is_compiling() or is_tracing() or not enter(module, (args, kwargs)):
            return call(module, *args, **kwargs)
        outputs = None
        try:
            outputs = call(module, *args, **kwargs)
            return outputs
        finally:
            leave(module, outputs)

    nn.Module.__call__ = called  # type: ignore[method-assign]
    return lambda: setattr(nn.Module, "__call__", call)


def is_deepspeed_engine(module: nn.Module) -> bool:
    """Whether this is DeepSpeed's engine, which is a module too, but only wraps the model."""
    return hasattr(type(module), "_take_model_step")


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Makes `owner.name(...)` call `around(original, ...)`. A name that this release lacks is left out."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if is_compiling() else around(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], place: int, name: str) -> Any:
    """Returns an argument that may have been passed by position or by name, or None if it was left out."""
    return args[place] if place < len(args) else kwargs.get(name)


def tensors_among(value: Any) -> list[Tensor]:
    """Returns the tensors in an operator's arguments or results, however deep in lists and tuples."""
    if isinstance(value, Tensor):
        return [value]
    tensors = []
    if isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, Tensor):
                tensors.append(item)
            elif isinstance(item, list | tuple):
                tensors += tensors_among(item)
    return tensors


def has_storage(tensor: Tensor) -> bool:
    """Whether the tensor has memory of its own to follow, which sparse, meta and wrapper tensors lack."""
    return tensor.layout is torch.strided and not tensor.is_meta and not wraps_others([type(tensor)])


def wraps_others(types: Any) -> bool:
    """Whether one of these tensor types only holds other tensors, as FSDP's DTensor does."""
    return any(hasattr(tensor_type, "__tensor_flatten__") for tensor_type in types)


def is_tracing_shapes() -> bool:
    """Whether operators run on fake tensors, on which DTensor first works out the shape of a result."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
