"""What does each `dsrepro` command call, and how does it end?

No verdict is reached here. A command passes its options to a function of the library, which most often gives
a `Finding`, and `end_with` prints that and exits with its verdict's code. `explained` turns an exception into
a message and an exit code that cannot be taken for `agrees` or `differs`.

Typer shows a command's docstring as its `--help`, and lists the commands in the order of this file. Each
command imports what it needs only when it runs, so that `--help` is quick.
"""

import gc
import json
import os
import signal
import sys
from dataclasses import replace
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
    EngineName,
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


# The exit code of `report` is that of the first verdict here that any notebook got, and otherwise 0.
_REPORT_CODES = {"bad_input": BAD_INPUT, "failed": NO_REPORT}
# With `--exit-code`, 1 always means a finding, so a notebook that failed gets another code.
_REPORT_CODES_BY_FINDING = {
    "bad_input": BAD_INPUT,
    "reproduced": 1,
    "partly_reproduced": 1,
    "failed": NO_ANSWER,
    "cannot_test": NO_ANSWER,
}

app = typer.Typer(
    help="Reproduce reported DeepSpeed training issues.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(cache_commands, name="cache")
app.command()(pack)


def main() -> None:
    """Runs the command that `sys.argv` names. The `dsrepro` script and `python -m dsrepro` both call this."""
    gc.set_threshold(50_000)  # With fewer garbage collections, imports take a fifth less time.
    # By default SIGTERM ends Python at once. Raising SystemExit lets `finally` blocks clean up first.
    if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    with explained():
        app(prog_name="dsrepro")


@app.callback()
def choose_machines(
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
    # These options go into the environment, so that they reach a report's kernels too.
    if hosts is not None or slurm is not None:
        from dsrepro.launch.machine import cluster

        os.environ.update({cluster.HOSTS: hosts or "", cluster.SLURM: slurm or ""})
        if not cluster.chosen():
            raise BadInput('--hosts takes names, and --slurm takes options such as "--nodes=1".')
    if ranks_per_gpu is not None:
        from dsrepro.launch.machine import devices

        os.environ[devices.RANKS_PER_GPU] = str(ranks_per_gpu)
        devices.ranks_per_gpu()  # This refuses a bad number before any work starts.


# Every option after the first word of the user's command belongs to that command.
@app.command(context_settings={"allow_interspersed_args": False})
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
        # With --json, standard output must hold nothing but the one object.
        output = sys.stderr if as_json else None
        manifest = watching.record(command or [], folder, steps, release, output, memory, stall, end_on_stall)
        command_exit_code = manifest["exit_code"]
        say(f"The recording is in {folder}.", err=True)
        finding = watching.judge_folder(folder)
    if command_exit_code and finding.verdict == "agrees":
        # Its steps were right until Ctrl-C, but `dsrepro watch ... && next` must not go on.
        show(finding, as_json)
        # A negative code is the signal that ended the command, which a shell reports as 128 plus its number.
        raise typer.Exit(command_exit_code if command_exit_code > 0 else 128 - command_exit_code)
    end_with(finding, as_json)


@app.command()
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


@app.command()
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

    options = {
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
        finding = predicting.memory(config, **_without_unset(options))
    end_with(finding, as_json)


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
    from dsrepro.publish.folder import custom_label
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
        label = custom_label(row.page) or row.verdict
        has_no_report = row.verdict in ("failed", "bad_input")
        say(f"{row.notebook}: {label}. {row.summary}\n  {row.page}", err=has_no_report)
    codes = _REPORT_CODES_BY_FINDING if exit_code else _REPORT_CODES
    verdicts = set(outcomes["verdict"])
    for verdict, code in codes.items():
        if verdict in verdicts:
            raise typer.Exit(code)
    raise typer.Exit(0)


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

    fields = _run_fields(line, python, ranks, pipeline_stages, workload, steps, time_limit, device)
    if repro and base:
        raise BadInput("--repro goes without --base, which shows the changed lines instead.")
    # A path that cannot be written is refused now, and not after minutes of shrinking.
    if repro and (repro.exists() or not os.access(repro.parent, os.W_OK) or not repro.parent.is_dir()):
        raise BadInput(f"--repro needs a new file in a folder that can be written to, which {repro} is not.")
    with explained(as_json=as_json):
        finding = checking.check(config, release=release, base=base, resume_at=resume_at, **fields)
        if repro:
            remark = _write_reproducer(finding, repro)
            finding = replace(finding, remarks=[*finding.remarks, remark])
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

    fields = _run_fields(line, python, ranks, pipeline_stages, workload, steps, time_limit, device)
    fields = _add_model_fields(fields, model, tokens, checkpointing)
    with explained(as_json=as_json):
        finding = searching.bisect(
            config, good, bad, judge=_chosen_judge(judge, operator), repo=repo, **fields
        )
    _show_search(finding, operator, as_json)
    # A bisection that finds a difference has succeeded, so its codes are not those of `end_with`.
    raise typer.Exit(0 if finding.verdict == "differs" else NO_ANSWER)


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

    fields = _run_fields(line, python, ranks, pipeline_stages, workload, steps, time_limit, device)
    fields = _add_model_fields(fields, model, tokens, checkpointing)
    with explained(as_json=as_json):
        releases = searching.releases_between(first, last, repo)
        finding = searching.sweep(config, releases, judge=_chosen_judge(judge, operator), **fields)
    _show_search(finding, operator, as_json)
    raise typer.Exit(NO_ANSWER if finding.verdict == "cannot_test" else 0)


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
    rows = table.astype(str).to_numpy().tolist()
    say(markdown_table({"columns": list(table.columns), "rows": rows}))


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
    pasted = paste.read(*files or [Path("-")])
    if as_json:
        print(json.dumps(pasted.to_dict(), allow_nan=False))
    else:
        say(str(pasted))
    # A problem is an error only in a file of which nothing else was understood.
    understood_sources = {item.source for item in pasted.items if not item.problem}
    errors = [
        f"{item.source}: {item.problem.sentence}"
        for item in pasted.problems
        if item.problem and item.source not in understood_sources
    ]
    if errors:
        raise BadInput(scrub_foreign(" ".join(errors[:5])))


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
    is_any_missing = (rows["state"] == "missing").any()
    raise typer.Exit(int(is_any_missing))


def _run_fields(
    line: int | None,
    python: str | None,
    ranks: int | None,
    stages: int,
    workload: str,
    steps: int | None,
    time_limit: float | None,
    device: Device,
) -> dict[str, Any]:
    """The options that `check`, `bisect` and `sweep` share, as keyword arguments for the library."""
    options = {
        "line": line,
        "python": python,
        "ranks": ranks,
        "pipeline_stages": stages,
        "workload": workload,
        "steps": steps,
        "time_limit": time_limit,
        "device": device.value,
    }
    return _without_unset(options)


def _add_model_fields(
    fields: dict[str, Any], model: str | None, tokens: int | None, checkpointing: bool
) -> dict[str, Any]:
    """Adds the options with which a search predicts the memory of a model at its real size."""
    if model is not None:
        # Typer fills in these defaults, which must not be taken for choices that go against the model.
        defaults = {"workload": "mlp", "device": Device.auto.value}
        fields = {name: value for name, value in fields.items() if value != defaults.get(name)}
    options = {"model": model, "tokens": tokens, "checkpointing": checkpointing or None}
    return fields | _without_unset(options)


def _without_unset(options: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the options that were not given, so that the library's own defaults apply."""
    return {name: value for name, value in options.items() if value is not None}


def _write_reproducer(finding: "Finding", path: Path) -> str:
    """Shrinks the finding, writes its script if there is one, and returns a remark on what came of it."""
    from dsrepro.experiments.reproducing import can_shrink, shrink

    if not can_shrink(finding):
        return "No script was written, as there is no difference or repeatable crash to show."
    reproducer = shrink(finding)
    if not reproducer.script:
        return reproducer.summary
    path.write_text(reproducer.script_named(path.name), encoding="utf-8")
    return f"Wrote {path}. {reproducer.summary}"


def _chosen_judge(name: JudgeName, operators: list[str] | None) -> Any:
    from dsrepro.experiments.judges import CallsOf

    if operators and name != JudgeName.COUNT:
        raise BadInput("--operator goes with --judge count.")
    return CallsOf(tuple(operators)) if operators else name.value


def _show_search(finding: "Finding", operators: list[str] | None, as_json: bool) -> None:
    from dsrepro.experiments.judges import require_called

    if operators:
        require_called(operators, finding.records)
    show(finding, as_json)
