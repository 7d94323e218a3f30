"""Which options do the commands share, what do they print, and with which code do they exit?

A command that has an answer ends in `end_with`, with its verdict's code: 0 if all is well, 1 for a finding,
and 3 if the question stays open. One that raises ends in `explained`, with 2 for bad input and otherwise 3,
so that a script never takes a failure of ours for a fault of DeepSpeed's. Only `report` differs: without
`--exit-code` it exits with 0 whatever it finds, and with 1 if a report could not be written.
"""

import json
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dsrepro.system.errors import BadInput, PlainError, writing_to
from dsrepro.system.wording import escape_unprintable

if TYPE_CHECKING:
    from dsrepro.values.finding import Finding


NO_REPORT = 1
BAD_INPUT = 2
NO_ANSWER = 3
_EXIT_CODES = {
    "agrees": 0,
    "differs": 1,
    "crashed": 1,
    "inconclusive": NO_ANSWER,
    "cannot_test": NO_ANSWER,
    # These are the verdicts of `memory`.
    "predicted": 0,
    "fits": 0,
    "may_fit": 0,
    "does_not_fit": 1,
}
_DEBUG_VARIABLE = "DSREPRO_DEBUG"


# Typer offers the values of an enum as an option's choices.
class Device(str, Enum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


class Profile(str, Enum):
    quick = "quick"
    full = "full"


class EngineName(str, Enum):
    deepspeed = "deepspeed"
    fsdp = "fsdp"
    ddp = "ddp"


class JudgeName(str, Enum):
    VERDICT = "verdict"
    COUNT = "count"
    TIME = "time"
    MEMORY = "memory"


def _skip_the_store(fresh: bool) -> bool:
    """Applies `--fresh` through the environment, so that it reaches a report's kernels too."""
    if fresh:
        from dsrepro.launch.reuse import FRESH

        os.environ[FRESH] = "1"
    return fresh


DEVICE_HELP = "auto uses the GPUs for a comparison if there are enough for all its arms."
ConfigFile = Annotated[Path, typer.Argument(help="A DeepSpeed config, or pasted text that holds one.")]
Line = Annotated[int | None, typer.Option(help="Where the config starts, if the file has several.")]
Workload = Annotated[str, typer.Option(help="mlp, resnet, transformer, llama or FILE.py:FUNCTION.")]
Ranks = Annotated[int | None, typer.Option(help="Default: 2, or as many as the batch keys need.")]
Steps = Annotated[int | None, typer.Option(help="How many steps to replay. Default: 24.")]
TimeLimit = Annotated[float | None, typer.Option(metavar="SECONDS", help="For each run. Default: 1800.")]
Release = Annotated[str | None, typer.Option(help="A version, a checkout, or FOLDER@COMMIT.")]
Stages = Annotated[int, typer.Option(help="Split the model over this many of the ranks.")]
Python = Annotated[str | None, typer.Option(help="Another interpreter, with its own torch and packages.")]
DeviceOption = Annotated[Device, typer.Option(help=DEVICE_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Fresh = Annotated[
    bool, typer.Option("--fresh", callback=_skip_the_store, help="Reuse no stored run or report.")
]
ModelName = Annotated[
    str | None, typer.Option("--model", help="A name on huggingface.co, or a folder with its config.json.")
]
Tokens = Annotated[int | None, typer.Option(help="In each sample. Default: 2048, or the model's most.")]
Checkpointing = Annotated[bool, typer.Option("--checkpointing", help="Recompute the model's activations.")]
Repo = Annotated[Path | None, typer.Option(help="A DeepSpeed clone. The ends are then its commits or tags.")]
JudgeOption = Annotated[
    JudgeName, typer.Option(help="check's verdict, calls, a step's time, or peak memory.")
]
Operators = Annotated[list[str] | None, typer.Option("--operator", help="Count only these, such as zero_.")]


def say(text: str, err: bool = False) -> None:
    """Prints `text` without the control characters that a stranger's file could steer a terminal with."""
    print(escape_unprintable(text, but="\n\t"), file=sys.stderr if err else sys.stdout)


def show(finding: "Finding", as_json: bool) -> None:
    """Prints the finding as text, or as one JSON object."""
    from dsrepro.display import terminal

    if as_json:
        print(json.dumps(terminal.as_object(finding), allow_nan=False))
    else:
        say(terminal.as_text(finding))


def end_with(finding: "Finding", as_json: bool) -> None:
    """Prints the finding, and exits with the code of its verdict."""
    show(finding, as_json)
    raise typer.Exit(_EXIT_CODES[finding.verdict])


@contextmanager
def explained(exit_code: int = NO_ANSWER, as_json: bool = False) -> Iterator[None]:
    """Ends the command with a message in place of a traceback, if the block raises.

    Bad input exits with 2, and any other error with `exit_code`. For the latter, `as_json` also prints a
    `cannot_test` finding, so that a script still gets its one object.
    """
    try:
        with writing_to("the output or the cache"):
            yield
    except BadInput as error:
        say(f"Error: {error}", err=True)
        sys.exit(BAD_INPUT)
    except Exception as error:
        if os.environ.get(_DEBUG_VARIABLE):
            traceback.print_exc()
        message, origin = _message_and_origin(error)
        say(f"Error: {message}", err=True)
        if as_json:
            print(json.dumps(_error_as_finding(message, origin)))
        sys.exit(exit_code)


def _message_and_origin(error: Exception) -> tuple[str, str]:
    """What to tell the user, and whether the fault is the machine's or dsrepro's own."""
    if isinstance(error, PlainError):
        return str(error), "machine"
    if isinstance(error, OSError | MemoryError):
        return f"This machine stopped dsrepro. {type(error).__name__}: {error}", "machine"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"dsrepro itself failed, which says nothing about DeepSpeed. {type(error).__name__}: {error} "
        f"({Path(frame.filename).name}, line {frame.lineno}). {_DEBUG_VARIABLE}=1 shows the traceback.",
        "dsrepro",
    )


def _error_as_finding(message: str, origin: str) -> dict[str, object]:
    from dsrepro.display import terminal
    from dsrepro.system.privacy import scrub
    from dsrepro.values.finding import Finding

    finding = Finding("Could the command finish?", "cannot_test", scrub(message), origin=origin)
    return terminal.as_object(finding)
