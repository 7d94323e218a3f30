"""What was out of the ordinary at an error: in a tensor, or in the contexts that were open around it."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from dsrepro.contract.scene import META_DEVICE, MOST_NAMED, ZERO_INIT, Context, Oddity
from dsrepro.worker.recorder.stack import name_of_place
from dsrepro.worker.watching.statement import Statement, is_a

_PACKAGES = ("torch", "deepspeed")
# torch's messages use these words for them.
_WORDS: dict[Oddity, str] = {
    "inference": r"(?i)inference ?(tensor|mode)",
    "meta": r"(?i)\bmeta\b",
    "freed": r"storage (of )?size (of )?0|not allocated",
    "sparse": r"[Ss]parse",
    "strided": r"contiguous",
}


def oddities_of(tensor: Tensor) -> list[Oddity]:
    """None of these reads an element, so a device that is stuck is not waited for."""
    is_dense = tensor.layout == torch.strided
    has_storage = is_dense and not tensor.is_meta and type(tensor) in (Tensor, torch.nn.Parameter)
    holds: dict[Oddity, bool] = {
        "inference": tensor.is_inference(),
        "meta": tensor.is_meta,
        "freed": has_storage and tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0,
        "sparse": "sparse" in str(tensor.layout),
        "strided": is_dense and not tensor.is_contiguous(),
    }
    return [oddity for oddity in holds if holds[oddity]]


def oddities_in(message: str) -> list[Oddity]:
    return [oddity for oddity, words in _WORDS.items() if re.search(words, message)]


def contexts_around(places: list[tuple[FrameType, int]]) -> list[Context]:
    """All have been left by the time that an error is reported, so they are read from frames and source."""
    contexts: dict[str, Context] = {}
    for frame, line in places:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _PACKAGES:
            found = dict.fromkeys(_running_in(frame), "")
        else:
            found = dict.fromkeys(_opened_by(frame, line), name_of_place(frame, line))
        for name, place in found.items():
            if name:
                contexts.setdefault(name, {"name": name, "opened_in": place})
    return list(contexts.values())[-MOST_NAMED:]


def _running_in(frame: FrameType) -> Iterator[str]:
    """A decorator such as `no_grad` has a frame of its own, and so has zero.Init as it partitions."""
    factory = frame.f_locals.get("ctx_factory")
    if type(factory) is MethodType and vars(factory.__self__).get("mode") is not False:
        yield _name_of(type(factory.__self__), [])
    if frame.f_code.co_name == "_post_init_method":
        yield _name_of(type(frame.f_locals.get("self")), [])


def _opened_by(frame: FrameType, line: int) -> list[str]:
    # Parsing every file of a traceback would hold it back for seconds.
    before = linecache.getlines(frame.f_code.co_filename)[frame.f_code.co_firstlineno - 1 : line]
    if not any(text.lstrip().startswith("with ") for text in before):
        return []
    return [_name_of(called, arguments) for called, arguments in Statement(frame, line).contexts()]


def _name_of(called: Any, arguments: list[Any]) -> str:
    """This is empty for what is neither torch's nor DeepSpeed's."""
    if called is torch.device:
        return META_DEVICE if any(type(each) is str and each == "meta" for each in arguments) else ""
    if not (is_a(called, type) or is_a(called, FunctionType)):
        return ""
    package = str(called.__module__).partition(".")[0]
    name = f"{package}.{called.__name__}"
    if package not in _PACKAGES:
        return ""
    return ZERO_INIT if name == "deepspeed.Init" else name
