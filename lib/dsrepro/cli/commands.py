"""The `dsrepro` command. Each command imports what it needs, so that `--help` is quick."""

import gc
import json
import os
import signal
import sys
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dsrepro.cli.shared import (
    BAD_INPUT,
    DEVICE_HELP,
    NO_ANSWER,
    NO_REPORT,
    AsJson,
    Checkpointing,
    ConfigFile,
    Device,
    DeviceOption,
    Fresh,
    JudgeName,
    JudgeOption,
    Line,
    ModelName,
    Operators,
    Profile,
    Python,
    Ranks,
    Release,
    Repo,
    Stages,
    Steps,
    TimeLimit,
    Tokens,
    Workload,
    end_with,
    explained,
    say,
    show,
)
from dsrepro.cli.upkeep import cache_commands, pack
from dsrepro.system.errors import BadInput

if TYPE_CHECKING:
    from dsrepro.values.finding import Finding


# MERGED: (was watching.py) The commands `watch` and `compare`.


def watch(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND...", show_default=False)] = None,
    steps: Annotated[int | None, typer.Option(help="End the command after so many optimizer steps.")] = None,
    release: Release = None,
    out: Annotated[
        Path | None, typer.Option(help="A new folder for the recording. Default: named by the time.")
    ] = None,
    memory: Annotated[
        bool,
        typer.Option(
            "--memory", help="Also say where memory goes. It slows steps and turns torch.compile off."
        ),
    ] = False,
    stall: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", help="With no progress for so long, say where each rank is. Default: 300."
        ),
    ] = None,
    end_on_stall: Annotated[
        bool, typer.Option("--end-on-stall", help="Also end the command then, so that it frees its GPUs.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run your own training command as it is, record it, and judge it."""
    from dsrepro.experiments import watching

    with explained(as_json=as_json):
        folder = watching.new_folder(out)
        output = sys.stderr if as_json else None
        manifest = watching.record(command or [], folder, steps, release, output, memory, stall, end_on_stall)
        code = manifest["exit_code"]
        say(f"The recording is in {folder}.", err=True)
        finding = watching.judged(folder)
    if code and finding.verdict == "agrees":
        # Its steps were right until Ctrl-C, but `dsrepro watch ... && next` must not go on.
        show(finding, as_json)
        raise typer.Exit(code if code > 0 else 128 - code)
    end_with(finding, as_json)


def compare(
    first: Annotated[Path, typer.Argument(help="A folder that watch wrote.")],
    second: Annotated[
        Path | None, typer.Argument(help="Another. Without it, the first is judged by itself.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show where two recordings first part."""
    from dsrepro.experiments import watching

    with explained(as_json=as_json):
        finding = watching.compare(first, second)
    end_with(finding, as_json)


# MERGED: (was memory.py) The command `memory`.


class EngineName(str, Enum):
    deepspeed = "deepspeed"
    fsdp = "fsdp"
    ddp = "ddp"


def memory(
    config: ConfigFile,
    model: ModelName = None,
    workload: Annotated[str | None, typer.Option(help="In place of a model, as for check.")] = None,
    ranks: Ranks = None,
    tokens: Tokens = None,
    micro_batch: Annotated[int | None, typer.Option(help="Default: the config's.")] = None,
    precision: Annotated[str | None, typer.Option(help="fp32, bf16 or fp16. Default: the config's.")] = None,
    checkpointing: Checkpointing = False,
    lora: Annotated[int, typer.Option(metavar="RANK", help="Train adapters on all linear layers.")] = 0,
    bits: Annotated[int | None, typer.Option(help="4, with --lora, is QLoRA.")] = None,
    image_tokens: Annotated[int | None, typer.Option(help="So many of --tokens are images'.")] = None,
    freeze_vision: Annotated[bool, typer.Option("--freeze-vision", help="Leave the vision tower.")] = False,
    attention: Annotated[str | None, typer.Option(help="sdpa, flash, math or eager.")] = None,
    optimizer: Annotated[
        str | None, typer.Option(help="The script's AdamW, if the config has none: fused, foreach, unfused.")
    ] = None,
    engine: Annotated[EngineName, typer.Option(help="fsdp is FSDP2.")] = EngineName.deepspeed,
    release: Release = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="CARD", help="Does it fit this card? A100-40GB, T4, or a size: 40.")
    ] = None,
    gpu_gb: Annotated[
        float | None, typer.Option(help="As --gpu, for a size alone: a name's GB (40), or GiB (39.39).")
    ] = None,
    collectives: Annotated[bool, typer.Option("--collectives", help="Count those of a step.")] = False,
    line: Line = None,
    python: Python = None,
    time_limit: TimeLimit = None,
    fresh: Fresh = False,
    as_json: AsJson = False,
) -> None:
    """Predict what the highest rank needs at real size, with no GPU and no weights."""
    from dsrepro.experiments import predicting

    given = {
        "model": model,
        "workload": workload,
        "ranks": ranks,
        "tokens": tokens,
        "micro_batch": micro_batch,
        "precision": precision,
        "checkpointing": checkpointing,
        "lora": lora,
        "bits": bits,
        "image_tokens": image_tokens,
        "freeze_vision": freeze_vision,
        "attention": attention,
        "optimizer": optimizer,
        "engine": engine.value,
        "release": release,
        "gpu": gpu,
        "gpu_gb": gpu_gb,
        "count": collectives,
        "line": line,
        "python": python,
        "time_limit": time_limit,
    }
    with explained(as_json=as_json):
        stated: dict = {name: value for name, value in given.items() if value is not None}
        finding = predicting.memory(config, **stated)
    end_with(finding, as_json)


# MERGED: (was commands.py) The `dsrepro` command. Each command imports what it needs, so that `--help` is
# MERGED: quick.


app = typer.Typer(
    help="Reproduce reported DeepSpeed training issues.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(cache_commands, name="cache")
app.command()(pack)
app.command(context_settings={"allow_interspersed_args": False})(watch)
app.command()(compare)
app.command()(memory)


@app.callback()
def where(
    hosts: Annotated[
        str | None, typer.Option(help="Spread each run over these machines: node1,node2.")
    ] = None,
    slurm: Annotated[
        str | None, typer.Option(help='Send each run to Slurm with srun\'s options: "-N 2".')
    ] = None,
    ranks_per_gpu: Annotated[
        int | None, typer.Option(help="Let this many ranks share a GPU, except in timed runs.")
    ] = None,
) -> None:
    if hosts is not None or slurm is not None:
        from dsrepro.launch.machine import cluster

        os.environ.update({cluster.HOSTS: hosts or "", cluster.SLURM: slurm or ""})
        if not cluster.chosen():
            raise BadInput('--hosts takes names, and --slurm takes options such as "--nodes=1".')
    if ranks_per_gpu is not None:
        from dsrepro.launch.machine import devices

        os.environ[devices.RANKS_PER_GPU] = str(ranks_per_gpu)
        devices.ranks_per_gpu()


@app.command()
def report(
    names: Annotated[
        list[str] | None, typer.Argument(help="Notebooks, by name or number. Default: all.")
    ] = None,
    parameter: Annotated[list[str] | None, typer.Option("-p", "--parameter", metavar="KEY=VALUE")] = None,
    profile: Annotated[Profile | None, typer.Option(help="Default: quick.")] = None,
    device: Annotated[Device | None, typer.Option(help=DEVICE_HELP)] = None,
    out: Annotated[Path, typer.Option(help="Where each notebook's folder goes.")] = Path("reports"),
    exit_code: Annotated[
        bool,
        typer.Option("--exit-code", help="Exit 1 if anything is reproduced, and 3 if it cannot be tested."),
    ] = False,
    fresh: Fresh = False,
) -> None:
    """Run notebooks and write their reports."""
    # jsonschema would spend seconds building this optional parser for IRIs, which notebooks do not hold.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    from dsrepro.publish.build import make_reports
    from dsrepro.publish.folder import own_label
    from dsrepro.publish.parameters import split_assignments

    with explained(exit_code=NO_ANSWER if exit_code else NO_REPORT):
        outcomes = make_reports(
            *names or [],
            parameters=split_assignments(parameter or []),
            profile=profile.value if profile else None,
            device=device.value if device else None,
            out=str(out),
        )
    for row in outcomes.itertuples():
        say(
            f"{row.notebook}: {own_label(row.page) or row.verdict}. {row.summary}\n  {row.page}",
            err=row.verdict in ("failed", "bad_input"),
        )
    codes = {"bad_input": BAD_INPUT, "failed": NO_REPORT}
    if exit_code:
        # 1 then means a finding alone.
        codes = {
            "bad_input": BAD_INPUT,
            "reproduced": 1,
            "partly_reproduced": 1,
            "failed": NO_ANSWER,
            "cannot_test": NO_ANSWER,
        }
    verdicts = set(outcomes["verdict"])
    raise typer.Exit(next((code for verdict, code in codes.items() if verdict in verdicts), 0))


@app.command()
def check(
    config: ConfigFile,
    release: Release = None,
    base: Annotated[str | None, typer.Option(help="Fail only on what this release does not also do.")] = None,
    line: Line = None,
    python: Python = None,
    ranks: Ranks = None,
    pipeline_stages: Stages = 1,
    workload: Workload = "mlp",
    steps: Steps = None,
    time_limit: TimeLimit = None,
    device: DeviceOption = Device.auto,
    resume_at: Annotated[int | None, typer.Option(help="Save after this step, and resume from that.")] = None,
    repro: Annotated[
        Path | None, typer.Option(help="Shrink a failure, and write a script to this file.")
    ] = None,
    fresh: Fresh = False,
    as_json: AsJson = False,
) -> None:
    """Does DeepSpeed with this config train as plain PyTorch would with what the config says?"""
    from dsrepro.experiments import checking

    fields = _fields(line, python, ranks, pipeline_stages, workload, steps, time_limit, device)
    if repro and base:
        raise BadInput("--repro goes without --base, which shows the changed lines instead.")
    if repro and (repro.exists() or not os.access(repro.parent, os.W_OK) or not repro.parent.is_dir()):
        raise BadInput(f"--repro needs a new file in a folder that can be written to, which {repro} is not.")
    with explained(as_json=as_json):
        finding = checking.check(config, release=release, base=base, resume_at=resume_at, **fields)
        if repro:
            finding = replace(finding, remarks=[*finding.remarks, _write_reproducer(finding, repro)])
    end_with(finding, as_json)


@app.command()
def bisect(
    config: ConfigFile,
    good: Annotated[str, typer.Option(help="May be the newer end, to find a fix.")],
    bad: Annotated[str, typer.Option()],
    repo: Repo = None,
    judge: JudgeOption = JudgeName.VERDICT,
    operator: Operators = None,
    model: ModelName = None,
    tokens: Tokens = None,
    checkpointing: Checkpointing = False,
    line: Line = None,
    python: Python = None,
    ranks: Ranks = None,
    pipeline_stages: Stages = 1,
    workload: Workload = "mlp",
    steps: Steps = None,
    time_limit: TimeLimit = None,
    device: DeviceOption = Device.auto,
    fresh: Fresh = False,
    as_json: AsJson = False,
) -> None:
    """Find two neighbouring releases or commits between which the answer changes."""
    from dsrepro.experiments import searching

    fields = _fields(line, python, ranks, pipeline_stages, workload, steps, time_limit, device)
    fields = _with_model(fields, model, tokens, checkpointing)
    with explained(as_json=as_json):
        found = searching.bisect(config, good, bad, judge=_judge(judge, operator), repo=repo, **fields)
    _show_search(found, operator, as_json)
    raise typer.Exit(0 if found.verdict == "differs" else 3)


@app.command()
def sweep(
    config: ConfigFile,
    first: Annotated[str, typer.Option("--from")],
    last: Annotated[str, typer.Option("--to")],
    repo: Repo = None,
    judge: JudgeOption = JudgeName.VERDICT,
    operator: Operators = None,
    model: ModelName = None,
    tokens: Tokens = None,
    checkpointing: Checkpointing = False,
    line: Line = None,
    python: Python = None,
    ranks: Ranks = None,
    pipeline_stages: Stages = 1,
    workload: Workload = "mlp",
    steps: Steps = None,
    time_limit: TimeLimit = None,
    device: DeviceOption = Device.auto,
    fresh: Fresh = False,
    as_json: AsJson = False,
) -> None:
    """Show every change of the answer along a range of releases or commits."""
    from dsrepro.experiments import searching

    fields = _fields(line, python, ranks, pipeline_stages, workload, steps, time_limit, device)
    fields = _with_model(fields, model, tokens, checkpointing)
    with explained(as_json=as_json):
        releases = searching.releases_between(first, last, repo)
        found = searching.sweep(config, releases, judge=_judge(judge, operator), **fields)
    _show_search(found, operator, as_json)
    raise typer.Exit(3 if found.verdict == "cannot_test" else 0)


@app.command()
def releases(
    first: Annotated[str | None, typer.Option("--from", help="Default: the oldest.")] = None,
    last: Annotated[str | None, typer.Option("--to", help="Default: the newest.")] = None,
    device: DeviceOption = Device.auto,
    fresh: Fresh = False,
) -> None:
    """Install each release, run the control on it, and print a Markdown table."""
    from dsrepro.display.markdown import markdown_table
    from dsrepro.experiments.searching import release_table, releases_between
    from dsrepro.launch.releases.index import published

    table = release_table(releases_between(first or published()[0], last), device.value)
    say(markdown_table({"columns": list(table.columns), "rows": table.astype(str).to_numpy().tolist()}))


@app.command()
def read(
    files: Annotated[list[Path] | None, typer.Argument(help="Pasted text. Default: standard input.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what was understood from pasted configs, logs or a whole thread."""
    from dsrepro.intake import paste
    from dsrepro.system.privacy import scrub_foreign

    if not files and sys.stdin.isatty():
        raise BadInput("Name a file, or pipe text in.")
    found = paste.read(*files or [Path("-")])
    if as_json:
        print(json.dumps(found.to_dict(), allow_nan=False))
    else:
        say(str(found))
    understood = {item.source for item in found.items if not item.problem}
    if failed := [item for item in found.problems if item.problem and item.source not in understood]:
        raise BadInput(
            scrub_foreign(" ".join(f"{i.source}: {i.problem[1]}" for i in failed[:5] if i.problem))
        )


@app.command()
def new(number: Annotated[int, typer.Argument(help="The DeepSpeed issue's number.")]) -> None:
    """Start a notebook from the template."""
    from dsrepro.publish.catalog import new_notebook

    say(f"Wrote {new_notebook(number)}. Edit it in JupyterLab, then run `dsrepro report {number}`.")


@app.command()
def doctor() -> None:
    """Say what this machine can run, and what is missing."""
    from dsrepro.launch.machine import machine_check

    rows = machine_check.doctor()
    for row in rows.itertuples():
        say(f"{row.what:<13} {row.state:<8} {row.detail}")
    raise typer.Exit(int((rows["state"] == "missing").any()))


def _fields(
    line: int | None,
    python: str | None,
    ranks: int | None,
    stages: int,
    workload: str,
    steps: int | None,
    time_limit: float | None,
    device: Device,
) -> dict[str, Any]:
    given = {
        "line": line,
        "python": python,
        "ranks": ranks,
        "pipeline_stages": stages,
        "workload": workload,
        "steps": steps,
        "time_limit": time_limit,
        "device": device.value,
    }
    return {name: value for name, value in given.items() if value is not None}


def _with_model(
    fields: dict[str, Any], model: str | None, tokens: int | None, checkpointing: bool
) -> dict[str, Any]:
    if model is not None:
        usual = {"workload": "mlp", "device": Device.auto.value}
        fields = {name: value for name, value in fields.items() if value != usual.get(name)}
    given = {"model": model, "tokens": tokens, "checkpointing": checkpointing or None}
    return fields | {name: value for name, value in given.items() if value is not None}


def _write_reproducer(finding: "Finding", path: Path) -> str:
    from dsrepro.experiments.reproducing import can_shrink, shrink

    if not can_shrink(finding):
        return "No script was written, as there is no difference or repeatable crash to show."
    reproducer = shrink(finding)
    if not reproducer.script:
        return reproducer.summary
    path.write_text(reproducer.script_named(path.name), encoding="utf-8")
    return f"Wrote {path}. {reproducer.summary}"


def _judge(name: JudgeName, operators: list[str] | None) -> Any:
    from dsrepro.experiments.judges import CallsOf

    if operators and name != JudgeName.COUNT:
        raise BadInput("--operator goes with --judge count.")
    return CallsOf(tuple(operators)) if operators else name.value


def _show_search(found: "Finding", operators: list[str] | None, as_json: bool) -> None:
    from dsrepro.experiments.judges import require_called

    if operators:
        require_called(operators, found.records)
    show(found, as_json)


def main() -> None:
    gc.set_threshold(50_000)  # Imports then take a fifth less.
    if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with explained():
        app(prog_name="dsrepro")
