"""The options that several commands take, and how commands print."""

import json
import os
import sys
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dsrepro.system.wording import spelled_out

if TYPE_CHECKING:
    from dsrepro.values.finding import Finding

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
