"""What can the reporter look into next, and what do we still have to ask them?

The triage report ends with these. `leads` names settings in the config that often surprise people.
`questions` asks for whatever the paste lacks and another run could use. None of it bears on the verdict.
"""

from collections.abc import Iterator
from typing import NamedTuple

from packaging.version import Version

from dsrepro.config import traps
from dsrepro.experiments.triage import choice
from dsrepro.experiments.triage.complaint import Complaint
from dsrepro.experiments.triage.logs import CURVE_KINDS
from dsrepro.experiments.triage.setup import Setup, listed_lines
from dsrepro.intake.failures import TRACEBACK
from dsrepro.intake.items import flattened, printable
from dsrepro.intake.paste import Paste
from dsrepro.values.release_name import is_version


class _Watching(NamedTuple):
    """The options that `watch` needs for a complaint, and what it then tells."""

    options: str
    tells: str


_WATCHING: dict[Complaint, _Watching] = {
    "hang": _Watching(" --stall 120", "says where each rank waits"),
    "memory": _Watching(" --memory", "follows memory from step to step"),
    "crash": _Watching("", "says where each rank stops, and why"),
    "checkpoint": _Watching("", "checks what is saved and loaded"),
    "nan": _Watching("", "names the module in which a NaN arises"),
    "speed": _Watching("", "times each step for `dsrepro compare` with a fast run"),
    "loss": _Watching("", "checks your own gradients and updates"),
}


def how_to_watch(complaint: Complaint) -> str:
    """Words the next step for a paste that says too little. Watching needs nothing from the paste."""
    options, tells = _WATCHING[complaint]
    return f"Run `dsrepro watch{options} -- YOUR COMMAND`, which {tells}. Attach the recording."


def leads(paste: Paste, setup: Setup, release: str | None) -> list[str]:
    """Returns what in the config might explain the complaint. None of it is shown to be the cause."""
    # A lead in a config that we made up would say nothing of theirs.
    if setup.item is None or setup.assumed_config:
        return []
    resolved = choice.resolved_values(paste)
    given = flattened(choice.as_config(setup.item))
    flat = {key: resolved.get(key, value) if value == "auto" else value for key, value in given.items()}
    version = Version(release) if release and is_version(release) else None
    return printable(list(traps.leads(flat, version, setup.world_size)))


def questions(paste: Paste, setup: Setup, complaint: Complaint = "loss") -> list[str]:
    """Returns the questions for the reporter, beginning with those on what could not be read."""
    problems = [item.problem for item in paste.items if item.problem]
    asked = [sentence for _, sentence in problems]
    if setup.item and setup.item.doubt:
        asked.append(setup.item.doubt)
    # The obstacle may be one of those problems, which is not asked about twice.
    if setup.obstacle and setup.obstacle not in printable(asked):
        asked.append(f"{setup.obstacle} Which config ran?")
    asked += _ask_about_config(paste, setup)
    asked += _ask_about_release(paste)
    if setup.guessed:
        asked.append(
            f'What did "auto" become for {", ".join(setup.guessed)}? Trainer\'s arguments would say.'
        )
    if setup.item and not setup.world_size:
        asked.append("On how many GPUs did it run?")
    asked += _ask_for_evidence(paste, complaint)
    return printable(
        [*dict.fromkeys(asked), "Can you share the model and data, or a small script that shows it?"]
    )


def _ask_about_config(paste: Paste, setup: Setup) -> Iterator[str]:
    launch = setup.launch
    if launch and launch.rivals:
        lines = listed_lines(launch.rivals)
        yield f"The commands or YAML files on lines {lines} differ. Which one shows the problem?"
    if setup.run and launch and launch.front_end and launch.lacks_its_yaml:
        yield f"Can you paste the YAML of {launch}?"
    if setup.assumed_config:
        yield f"Can you paste the DeepSpeed config? Plain {setup.assumed_config} was assumed."
        stages = sorted(paste.named_setup.stage_lines)
        if len(stages) > 1:
            yield f"Which stage shows the problem: {' or '.join(map(str, stages))}?"
    elif setup.run and setup.item and setup.item not in paste.items and setup.item.kind == "ds_config":
        yield "Can you paste the DeepSpeed config? The one that the front end ships was assumed."
    configs = choice.config_items(paste)
    if len(configs) > 1:
        lines = listed_lines(item.line for item in configs)
        yield f"The configs on lines {lines} differ. Which one shows the problem?"


def _ask_about_release(paste: Paste) -> Iterator[str]:
    named = choice.releases_named(paste) + choice.other_releases(paste)
    if len(named) > 1:
        yield f"Which release ran: {' or '.join(named)}? We need the one that shows the problem."
    elif not choice.releases_named(paste, stated_only=True):
        yield f"Which release ran: {named[0]}?" if named else "Which release ran? Please paste ds_report."
    for item in paste.of_kind("ds_report"):
        if item.values.get("git_hash"):
            yield (
                f"The ds_report on line {item.line} is of a source build. "
                "Does it happen on a published release?"
            )


def _ask_for_evidence(paste: Paste, complaint: Complaint) -> Iterator[str]:
    curves = [item for item in paste.items if item.kind in CURVE_KINDS and "loss" in item.values]
    if len(curves) < 2 and complaint in ("loss", "nan", "checkpoint"):
        yield (
            "Can you paste, as text, the loss of both runs that you compare, with the same seed "
            "and global batch?"
        )
    if complaint == "crash" and not paste.of_kind(TRACEBACK):
        yield "Can you paste the whole traceback, of the rank that fails first?"
    if complaint == "hang":
        yield "Does any rank do something that the others do not, such as save, evaluate or skip a module?"
    if not paste.of_kind("timer_log") and complaint in ("loss", "speed"):
        yield 'If it is about speed, can you paste the timer lines that "wall_clock_breakdown": true prints?'
