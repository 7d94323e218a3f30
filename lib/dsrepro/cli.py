"""The `dsrepro` command. Each command imports what it needs, so that `--help` is quick."""

import json
import signal
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from dsrepro.errors import BadInput, PlainError

app = typer.Typer(
    help="Reproduce reported DeepSpeed training issues.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
CHECK_EXIT_CODES = {"agrees": 0, "differs": 1, "crashed": 1, "inconclusive": 3, "cannot_test": 3}


class Device(str, Enum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


class Profile(str, Enum):
    quick = "quick"
    full = "full"


DEVICE_HELP = "auto uses the GPUs for a comparison if there are enough for all its arms."


@app.command()
def report(
    names: Annotated[
        list[str] | None, typer.Argument(help="Notebooks, by name or number. Default: all.")
    ] = None,
    parameter: Annotated[list[str] | None, typer.Option("-p", "--parameter", metavar="KEY=VALUE")] = None,
    profile: Annotated[Profile | None, typer.Option(help="Default: quick.")] = None,
    device: Annotated[Device | None, typer.Option(help=DEVICE_HELP)] = None,
    out: Annotated[Path, typer.Option(help="Where each notebook's folder goes.")] = Path("reports"),
) -> None:
    """Run notebooks and write their reports."""
    from dsrepro.report.build import make_reports
    from dsrepro.report.parameters import split_assignments

    outcomes = make_reports(
        *names or [],
        parameters=split_assignments(parameter or []),
        profile=profile.value if profile else None,
        device=device.value if device else None,
        out=out,
    )
    for row in outcomes.itertuples():
        _say(f"{row.notebook}: {row.verdict}. {row.summary}\n  {row.page}")
    failed = set(outcomes["verdict"])
    raise typer.Exit(2 if "bad_input" in failed else 1 if "failed" in failed else 0)


@app.command()
def check(
    config: Annotated[Path, typer.Argument(help="A DeepSpeed config: JSON, Hjson or a Python dict.")],
    ranks: int = 2,
    workload: Annotated[str, typer.Option(help="mlp, resnet, transformer or FILE.py:FUNCTION.")] = "mlp",
    device: Annotated[Device, typer.Option(help=DEVICE_HELP)] = Device.auto,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Does DeepSpeed with this config train as plain PyTorch would with what the config says?"""
    from dsrepro import checking
    from dsrepro.record import ON_CPU

    finding = checking.check(config, ranks=ranks, workload=workload, device=device.value)
    record = finding.records[0]
    if as_json:
        print(
            json.dumps(
                {"format": 1, **finding.to_dict(), "notes": finding.notes, "provenance": record.provenance}
            )
        )
    else:
        first = [note for note in finding.notes if note.startswith(ON_CPU)]
        lines = [f"{note} Not confirmed on CUDA." for note in first]
        lines.append(f"{finding.verdict}: {finding.summary}")
        lines += [f"Cause: {finding.cause}"] if finding.cause else []
        lines += ["", finding.table.to_string(index=False), ""] if finding.table is not None else []
        lines += ["", record.traceback] if record.traceback and finding.verdict == "crashed" else []
        lines += [f"Note: {note}" for note in finding.notes if note not in first]
        lines += [", ".join(f"{name} {value}" for name, value in record.provenance.items())]
        _say("\n".join(lines).rstrip())
    raise typer.Exit(CHECK_EXIT_CODES[finding.verdict])


@app.command()
def new(number: Annotated[int, typer.Argument(help="The DeepSpeed issue's number.")]) -> None:
    """Start a notebook from the template."""
    from dsrepro.report.catalog import new_notebook

    _say(f"Wrote {new_notebook(number)}. Edit it in JupyterLab, then run `dsrepro report {number}`.")


@app.command()
def doctor() -> None:
    """Say what this machine can run, and what is missing."""
    from dsrepro import machine_check

    rows = machine_check.doctor()
    for row in rows.itertuples():
        _say(f"{row.what:<13} {row.state:<8} {row.detail}")
    raise typer.Exit(int((rows["state"] == "missing").any()))


def _say(text: str, err: bool = False) -> None:
    """Prints `text` without the control characters that a stranger's file could steer a terminal with."""
    shown = "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
    print(shown, file=sys.stderr if err else sys.stdout)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="dsrepro")
    except PlainError as error:
        _say(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, BadInput) else 1)
