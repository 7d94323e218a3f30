"""The options that several commands take, and how commands print."""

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
from dsrepro.system.wording import spelled_out

if TYPE_CHECKING:
    from dsrepro.values.finding import Finding


# MERGED: (was shared.py) The options that several commands take, and how commands print.


EXIT_CODES = {"agrees": 0, "differs": 1, "crashed": 1, "inconclusive": 3, "cannot_test": 3}
EXIT_CODES |= {"predicted": 0, "fits": 0, "may_fit": 0, "does_not_fit": 1}


class Device(str, Enum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


class Profile(str, Enum):
    quick = "quick"
    full = "full"


class JudgeName(str, Enum):
    VERDICT = "verdict"
    COUNT = "count"
    TIME = "time"
    MEMORY = "memory"


def _skip_the_store(fresh: bool) -> bool:
    """This goes through the environment, so that it reaches a report's kernels too."""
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
    print(spelled_out(text, but="\n\t"), file=sys.stderr if err else sys.stdout)


def show(finding: "Finding", as_json: bool) -> None:
    from dsrepro.display import terminal

    if as_json:
        print(json.dumps(terminal.as_object(finding), allow_nan=False))
    else:
        say(terminal.as_text(finding))


def end_with(finding: "Finding", as_json: bool) -> None:
    show(finding, as_json)
    raise typer.Exit(EXIT_CODES[finding.verdict])


# MERGED: (was errors.py) How a command ends when it has no answer: with a message, and an exit code that is
# MERGED: no verdict.


NO_REPORT, BAD_INPUT, NO_ANSWER = 1, 2, 3
DEBUG = "DSREPRO_DEBUG"


@contextmanager
def explained(exit_code: int = NO_ANSWER, as_json: bool = False) -> Iterator[None]:
    try:
        with writing_to("the output or the cache"):
            yield
    except BadInput as error:
        say(f"Error: {error}", err=True)
        sys.exit(BAD_INPUT)
    except Exception as error:
        if os.environ.get(DEBUG):
            traceback.print_exc()
        message, origin = _described(error)
        say(f"Error: {message}", err=True)
        if as_json:
            print(json.dumps(_as_object(message, origin)))
        sys.exit(exit_code)


def _described(error: Exception) -> tuple[str, str]:
    if isinstance(error, PlainError):
        return str(error), "machine"
    if isinstance(error, OSError | MemoryError):
        return f"This machine stopped dsrepro. {type(error).__name__}: {error}", "machine"
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"dsrepro itself failed, which says nothing about DeepSpeed. {type(error).__name__}: {error} "
        f"({Path(place.filename).name}, line {place.lineno}). {DEBUG}=1 shows the traceback.",
        "dsrepro",
    )


def _as_object(message: str, origin: str) -> dict[str, object]:
    from dsrepro.display import terminal
    from dsrepro.system.privacy import scrub
    from dsrepro.values.finding import Finding

    return terminal.as_object(
        Finding("Could the command finish?", "cannot_test", scrub(message), origin=origin)
    )
