"""The leads that a pasted config gives, and what is still to be asked."""

from packaging.version import Version

from dsrepro.config import traps
from dsrepro.experiments.triage import choice
from dsrepro.experiments.triage.complaint import Complaint
from dsrepro.experiments.triage.logs import CURVE_KINDS
from dsrepro.experiments.triage.setup import Setup
from dsrepro.intake.failures import TRACEBACK
from dsrepro.intake.items import flattened, printable
from dsrepro.intake.paste import Paste
from dsrepro.values.release_name import is_version

# For each complaint, these are the options that `watch` needs, and what it then tells.
_WATCHING: dict[Complaint, tuple[str, str]] = {
    "hang": (" --stall 120", "says where each rank waits"),
    "memory": (" --memory", "follows memory from step to step"),
    "crash": ("", "says where each rank stops, and why"),
    "checkpoint": ("", "checks what is saved and loaded"),
    "nan": ("", "names the module in which a NaN is born"),
    "speed": ("", "times each step for `dsrepro compare` with a fast run"),
    "loss": ("", "checks your own gradients and updates"),
}


def how_to_watch(complaint: Complaint) -> str:
    """This needs nothing from the paste, so it is the next step wherever the paste says too little."""
    options, tells = _WATCHING[complaint]
    return f"Run `dsrepro watch{options} -- YOUR COMMAND`, which {tells}. Attach the recording."


def leads(paste: Paste, setup: Setup, release: str | None) -> list[str]:
    """None of these is shown to be the cause."""
    # A lead in a config that we made up would say nothing of theirs.
    if setup.item is None or setup.assumed_config:
        return []
    resolved = choice.resolved_values(paste)
    given = flattened(choice.as_config(setup.item))
    flat = {key: resolved.get(key, value) if value == "auto" else value for key, value in given.items()}
    version = Version(release) if release and is_version(release) else None
    return printable(list(traps.leads(flat, version, setup.world_size)))


def questions(paste: Paste, setup: Setup, complaint: Complaint = "loss") -> list[str]:
    asked = [item.problem[1] for item in paste.problems if item.problem]
    if setup.item and setup.item.doubt:
        asked.append(setup.item.doubt)
    if setup.obstacle and setup.obstacle not in printable(asked):
        asked.append(f"{setup.obstacle} Which config ran?")
    if setup.launch and setup.launch.rivals:
        lines = ", ".join(map(str, setup.launch.rivals[:20]))
        asked.append(f"The commands or YAML files on lines {lines} differ. Which one shows the problem?")
    if setup.run and setup.launch and setup.launch.front_end and setup.launch.lacks_its_yaml:
        asked.append(f"Can you paste the YAML of {setup.launch}?")
    if setup.assumed_config:
        asked.append(f"Can you paste the DeepSpeed config? Plain {setup.assumed_config} was assumed.")
        stages = sorted(paste.named_setup.stage_lines)
        if len(stages) > 1:
            asked.append(f"Which stage shows the problem: {' or '.join(map(str, stages))}?")
    elif setup.run and setup.item and setup.item not in paste.items and setup.item.kind == "ds_config":
        asked.append("Can you paste the DeepSpeed config? The one that the front end ships was assumed.")
    if len(configs := choice.config_items(paste)) > 1:
        asked.append(
            f"The configs on lines {', '.join(str(item.line) for item in configs[:20])} differ. "
            "Which one shows the problem?"
        )
    named = choice.releases_named(paste) + choice.other_releases(paste)
    if len(named) > 1:
        asked.append(f"Which release ran: {' or '.join(named)}? We need the one that shows the problem.")
    elif not choice.releases_named(paste, stated_only=True):
        asked.append(
            f"Which release ran: {named[0]}?" if named else "Which release ran? Please paste ds_report."
        )
    asked += [
        f"The ds_report on line {item.line} is of a source build. Does it happen on a published release?"
        for item in paste.of_kind("ds_report")
        if item.values.get("git_hash")
    ]
    if setup.guessed:
        asked.append(
            f'What did "auto" become for {", ".join(setup.guessed)}? Trainer\'s arguments would say.'
        )
    if setup.item and not setup.world_size:
        asked.append("On how many GPUs did it run?")
    curves = [item for item in paste.items if item.kind in CURVE_KINDS and "loss" in item.values]
    if len(curves) < 2 and complaint in ("loss", "nan", "checkpoint"):
        asked.append(
            "Can you paste, as text, the loss of both runs that you compare, with the same seed "
            "and global batch?"
        )
    if complaint == "crash" and not paste.of_kind(TRACEBACK):
        asked.append("Can you paste the whole traceback, of the rank that fails first?")
    if complaint == "hang":
        asked.append(
            "Does any rank do something that the others do not, such as save, evaluate or skip a module?"
        )
    if not paste.of_kind("timer_log") and complaint in ("loss", "speed"):
        asked.append(
            'If it is about speed, can you paste the timer lines that "wall_clock_breakdown": true prints?'
        )
    return printable(
        [*dict.fromkeys(asked), "Can you share the model and data, or a small script that shows it?"]
    )
