"""Why did a rank fail, and in whose code?

`describe` turns an exception into the `RankFailure` that the rank leaves for the caller. It settles what
the error and its traceback can show by themselves: a full disk, bad input, something that the machine
lacks, a hook's own mistake. For any other crash it leaves `origin` open, and only says whose code the
traceback passed through. The caller then decides with further runs, as "Whose fault" in `docs/method.md`
sets out.
"""

from __future__ import annotations

import errno
import os
import re
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from dsrepro.contract.failure import RankFailure
from dsrepro.system.errors import NO_SPACE, BadInput
from dsrepro.worker.patches import applied

# The user's code is run in modules whose names begin with these, by which its frames are known.
LOADED_WORKLOAD = "dsrepro_loaded_workload"
LOADED_HOOK = "dsrepro_loaded_hook"

_PACKAGE = Path(__file__).parents[1]
# The default loss and accuracy, and the built-in models, fail only over what the user gave them.
_WORKLOAD_MODULES = (LOADED_WORKLOAD, "dsrepro.workloads")
# An error in these modules' own frames comes from a function or a data set of the wrong form.
_CALLERS_OF_THE_WORKLOAD = (
    "dsrepro.worker.loop.rank_state",
    "dsrepro.worker.loop.training",
    "dsrepro.worker.loop.steps",
)
_READERS_OF_THE_CONFIG = {"deepspeed.runtime.config", "deepspeed.runtime.lr_schedules"}
_KERNEL_BUILDERS = re.compile(r"op_builder|^torch\.utils\.cpp_extension$|^torch\._inductor\.cpp_builder$")
_ACCESS_ERRNOS = (errno.EROFS, errno.EACCES, errno.EMFILE, errno.ENFILE, errno.EIO)
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory")
_NO_COMPILER = (
    "DeepSpeed could not build a kernel that this config needs; `dsrepro doctor` shows what is missing, "
    "and torch_adam avoids the Adam kernels."
)
# Each pattern matches a library's message, and its sentence says what this machine lacks.
_MISSING_HERE = {
    r"no support for \w+ in Gloo|ProcessGroupGloo does not support": (
        "This torch's gloo lacks a collective that the run needs."
    ),
    r"Torch not compiled with CUDA|Found no NVIDIA driver|supports NVIDIA CUDA only": "This run needs a GPU.",
}


class CannotJudge(Exception):
    """The run holds something that the reference cannot follow, or that the release lacks.

    `origin` says whose limit that is. It is None for a feature that the release does not have yet.
    """

    def __init__(self, message: str, origin: str | None = "dsrepro") -> None:
        super().__init__(message)
        self.origin = origin


class WrongExport(Exception):
    """Exported weights do not fit the model. That is DeepSpeed's fault, though dsrepro raises it."""


@dataclass
class Position:
    """How far this process has come. The loop keeps it up to date, so that a failure can name its step."""

    step: int | None = None
    """None while the process is set up, and 0 while the workload and the engine are built."""


position = Position()


def describe(error: BaseException, rank: int) -> RankFailure:
    """Classifies a rank's error. The first explanation that holds is taken."""
    message = f"{type(error).__name__}: {error}"
    raised_in = _whose_code(error)
    ran_out = isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(message))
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
        disk_errno=_find_errno(error, NO_SPACE),
        patches=applied.patches(),
    )
    if failure["disk_errno"]:
        # The details are left out, since there may be no room to write them.
        return failure | {"status": "cannot_test", "origin": "machine"}
    if isinstance(error, BadInput):
        return failure | {"status": "bad_input", "origin": "your_code", "message": str(error)}
    if isinstance(error, CannotJudge):
        return failure | {"status": "cannot_test", "origin": error.origin, "message": str(error)}
    failure["details"] = traceback_without_ours(error)
    if lack := _what_the_machine_lacks(error, message):
        return failure | {"status": "cannot_test", "origin": "machine", "message": f"{lack} {message}"}

    origin = None
    if ran_out:
        origin = "machine"
    elif raised_in == "hook":
        origin = "your_code"
    elif raised_in == "config":
        origin = "your_code"
        message = f"This release refuses the config. {message}"
    elif raised_in == "dsrepro":
        # The details leave our frames out, so the message must say where it was.
        innermost = traceback.extract_tb(error.__traceback__)[-1]
        message += f" ({Path(innermost.filename).name}, line {innermost.lineno})"
    return failure | {"origin": origin, "message": message}


def traceback_without_ours(error: BaseException) -> str:
    """Formats the traceback, with those of the errors that led to it, and leaves out dsrepro's frames."""
    whole_chain = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = whole_chain
    while link:
        frames = [frame for frame in link.stack if not Path(frame.filename).is_relative_to(_PACKAGE)]
        link.stack = traceback.StackSummary.from_list(frames)
        link = link.__cause__ or link.__context__
    return "".join(whole_chain.format())


def _whose_code(error: BaseException) -> str:
    """Gives `dsrepro`, `hook` or `config` if the error was raised there.

    Otherwise it gives `deepspeed` or `workload` if the traceback passes through them, and else `library`.
    """
    if isinstance(error, WrongExport):
        return "deepspeed"
    modules = _modules_in_traceback(error)
    innermost_module = modules[-1]
    if innermost_module in _CALLERS_OF_THE_WORKLOAD:
        return "workload"
    if _owner_of(innermost_module) == "dsrepro":
        return "dsrepro"
    if _innermost_owner(error) == "hook":
        return "hook"
    is_refusal = (
        isinstance(error, ValueError | AssertionError) or type(error).__name__ == "DeepSpeedConfigError"
    )
    is_before_training = not position.step
    if is_refusal and is_before_training and set(modules) & _READERS_OF_THE_CONFIG:
        return "config"
    owners = {_owner_of(module) for module in modules}
    if "deepspeed" in owners:
        return "deepspeed"
    return "workload" if "workload" in owners else "library"


def _what_the_machine_lacks(error: BaseException, message: str) -> str | None:
    for pattern, lack in _MISSING_HERE.items():
        if re.search(pattern, message):
            return lack
    if any(_KERNEL_BUILDERS.search(module) for module in _modules_in_traceback(error)):
        return _NO_COMPILER
    if not _is_from_users_code(error) and _find_errno(error, _ACCESS_ERRNOS):
        return "This machine refused access to a file."
    if position.step is None:
        return "The ranks could not be started on this machine."
    return None


def _find_errno(error: BaseException, codes: tuple[int, ...]) -> int | None:
    """Gives the first of `codes` that the error or its cause stands for."""
    # Compiled code gives only the system's words, and no number. But a user's error may happen to hold them.
    trusts_words = not isinstance(error, BadInput) and not _is_from_users_code(error)
    for candidate in filter(None, (error, error.__cause__)):
        for code in codes:
            if getattr(candidate, "errno", None) == code:
                return code
            if trusts_words and os.strerror(code) in str(candidate):
                return code
    return None


def _is_from_users_code(error: BaseException) -> bool:
    return _innermost_owner(error) in ("workload", "hook")


def _innermost_owner(error: BaseException) -> str:
    """Looks past libraries such as torch, to whoever called them."""
    owners = [_owner_of(module) for module in _modules_in_traceback(error)]
    return [owner for owner in owners if owner != "library"][-1]


def _modules_in_traceback(error: BaseException) -> list[str]:
    """Names the module of each frame, from the outermost in."""
    return [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]


def _owner_of(module: str) -> str:
    if module.startswith(_WORKLOAD_MODULES):
        return "workload"
    if module.startswith(LOADED_HOOK):
        return "hook"
    package = module.partition(".")[0]
    return package if package in ("dsrepro", "deepspeed") else "library"
