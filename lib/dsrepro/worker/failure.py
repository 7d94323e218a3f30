"""Says why a rank failed, and whose code it was in, as far as the rank itself can tell."""

from __future__ import annotations

import errno
import os
import re
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dsrepro.contract.failure import RankFailure
from dsrepro.system.errors import NO_SPACE, BadInput
from dsrepro.worker.patches import applied

LOADED_WORKLOAD, LOADED_HOOK = "dsrepro_loaded_workload", "dsrepro_loaded_hook"
_PACKAGE = Path(__file__).parents[1]
# The default loss and accuracy, and the built-in models, fail only over what the user gave them.
_WORKLOAD_MODULES = (LOADED_WORKLOAD, "dsrepro.workloads")
# An error in these frames themselves is a function or a data set of the wrong form.
_CALLERS_OF_THE_WORKLOAD = ("dsrepro.worker.loop.training", "dsrepro.worker.loop.steps")
_READERS_OF_THE_CONFIG = {"deepspeed.runtime.config", "deepspeed.runtime.lr_schedules"}
_REFUSALS = (errno.EROFS, errno.EACCES, errno.EMFILE, errno.ENFILE, errno.EIO)
_BUILDERS = re.compile(r"op_builder|^torch\.utils\.cpp_extension$|^torch\._inductor\.cpp_builder$")
_NO_COMPILER = (
    "DeepSpeed could not build a kernel that this config needs; `dsrepro doctor` shows what is missing, "
    "and torch_adam avoids the Adam kernels."
)
_MISSING_HERE = {
    r"no support for \w+ in Gloo|ProcessGroupGloo does not support": (
        "This torch's gloo lacks a collective that the run needs."
    ),
    r"Torch not compiled with CUDA|Found no NVIDIA driver|supports NVIDIA CUDA only": "This run needs a GPU.",
}


class CannotJudge(Exception):
    """The run holds something that the reference cannot follow, or that the release lacks."""

    def __init__(self, message: str, origin: str | None = "dsrepro") -> None:
        super().__init__(message)
        self.origin = origin


class WrongExport(Exception):
    """DeepSpeed's fault, though it is dsrepro that notices."""


@dataclass
class Position:
    step: int | None = None
    """None while the process is set up, and 0 while the workload and the engine are built."""


position = Position()


def describe(error: BaseException, rank: int) -> RankFailure:
    message, raised_in = f"{type(error).__name__}: {error}", _whose_code(error)
    ran_out = isinstance(error, MemoryError) or bool(
        re.search("out of memory|can't allocate memory", message)
    )
    failure = RankFailure(
        rank=rank,
        time=time.time(),
        step=position.step,
        status="crashed",
        origin=None,
        raised_in=raised_in,
        message="",
        details="",
        ran_out=ran_out,
        disk_errno=_system_error(error, NO_SPACE),
        patches=applied.patches(),
    )
    if failure["disk_errno"]:
        # Without details, since there may be no room for them.
        return failure | {"status": "cannot_test", "origin": "machine"}
    if isinstance(error, BadInput):
        return failure | {"status": "bad_input", "origin": "your_code", "message": str(error)}
    if isinstance(error, CannotJudge):
        return failure | {"status": "cannot_test", "origin": error.origin, "message": str(error)}
    failure["details"] = their_traceback(error)
    if lacking := _machine_lacks(error, message):
        return failure | {"status": "cannot_test", "origin": "machine", "message": f"{lacking} {message}"}
    origin = None
    if ran_out:
        origin = "machine"
    elif raised_in == "hook":
        origin = "your_code"
    elif raised_in == "config":
        origin, message = "your_code", f"This release refuses the config. {message}"
    elif raised_in == "dsrepro":
        innermost = traceback.extract_tb(error.__traceback__)[-1]
        message += f" ({Path(innermost.filename).name}, line {innermost.lineno})"
    return failure | {"origin": origin, "message": message}


def _whose_code(error: BaseException) -> str:
    """`dsrepro`, `hook` or `config` if it was raised there; else `deepspeed`, `workload` or `library`."""
    if isinstance(error, WrongExport):
        return "deepspeed"
    modules = list(_modules(error))
    parties = [_party(module) for module in modules]
    if modules[-1] in _CALLERS_OF_THE_WORKLOAD:
        return "workload"
    if parties[-1] == "dsrepro":
        return "dsrepro"
    if _innermost_party(error) == "hook":
        return "hook"
    is_refusal = (
        isinstance(error, ValueError | AssertionError) or type(error).__name__ == "DeepSpeedConfigError"
    )
    if is_refusal and not position.step and set(modules) & _READERS_OF_THE_CONFIG:
        return "config"
    return next((party for party in ("deepspeed", "workload") if party in parties), "library")


def _innermost_party(error: BaseException) -> str:
    return [party for party in map(_party, _modules(error)) if party != "library"][-1]


def their_traceback(error: BaseException) -> str:
    """Without dsrepro's own frames."""
    whole = part = traceback.TracebackException.from_exception(error)
    while True:
        theirs = [frame for frame in part.stack if not Path(frame.filename).is_relative_to(_PACKAGE)]
        part.stack = traceback.StackSummary.from_list(theirs)
        if not (earlier := part.__cause__ or part.__context__):
            return "".join(whole.format())
        part = earlier


def _machine_lacks(error: BaseException, message: str) -> str | None:
    for pattern, lacking in _MISSING_HERE.items():
        if re.search(pattern, message):
            return lacking
    if any(map(_BUILDERS.search, _modules(error))):
        return _NO_COMPILER
    if _innermost_party(error) not in ("workload", "hook") and _system_error(error, _REFUSALS):
        return "This machine refused access to a file."
    if position.step is None:
        return "The ranks could not be started on this machine."
    return None


def _system_error(error: BaseException, codes: tuple[int, ...]) -> int | None:
    """Compiled code gives only the words, which a user's own error may happen to hold."""
    by_words = not isinstance(error, BadInput) and _innermost_party(error) not in ("workload", "hook")
    for each in filter(None, (error, error.__cause__)):
        for code in codes:
            if getattr(each, "errno", None) == code or (by_words and os.strerror(code) in str(each)):
                return code
    return None


def _modules(error: BaseException) -> Iterator[str]:
    """From the outermost frame in."""
    return (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))


def _party(module: str) -> str:
    if module.startswith(_WORKLOAD_MODULES):
        return "workload"
    if module.startswith(LOADED_HOOK):
        return "hook"
    package = module.partition(".")[0]
    return package if package in ("dsrepro", "deepspeed") else "library"
