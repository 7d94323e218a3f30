"""What a reporter complains of, and which run could show it."""

from typing import Literal, get_args

from dsrepro.contract.job import PLAIN_DEEPSPEED
from dsrepro.intake import failures
from dsrepro.intake.items import Item
from dsrepro.intake.paste import Paste
from dsrepro.system.wording import counted
from dsrepro.values.record import Record
from dsrepro.values.run import Run

Complaint = Literal["hang", "memory", "crash", "checkpoint", "nan", "speed", "loss"]
"""Of two that a sentence speaks of, the earlier one is the complaint, as in "NaN after resuming"."""
COMPLAINTS: tuple[Complaint, ...] = get_args(Complaint)
NAMED: dict[Complaint, str] = {
    "hang": "a hang",
    "memory": "memory",
    "crash": "a crash",
    "checkpoint": "a checkpoint",
    "nan": "NaN",
    "speed": "speed",
    "loss": "the loss",
}
TITLES: dict[Complaint, str] = {
    "hang": "Does the pasted set-up hang?",
    "memory": "Does the pasted set-up fit in memory?",
    "crash": "Does the pasted set-up crash?",
    "checkpoint": "Does the pasted set-up save and load what it trained?",
    "nan": "Does the pasted set-up give NaN?",
    "speed": "Is the pasted set-up slower?",
    "loss": "Does the pasted config train as plain PyTorch would?",
}
_SHOWN_BY: dict[str, Complaint] = {
    failures.WATCHDOG: "hang",
    failures.KIND: "memory",
    failures.TRACEBACK: "crash",
}
_WAYS_TO_SAVE = ("fp32 export", "16-bit export", "fewer ranks")
RESUME_AT = 2
MOST_GROUPS = 6
SMALL_LOSS = 0.5
_HIDDEN_NAN = "That is how a NaN is logged: each group's norm becomes -1, and Trainer drops the loss."
# Two messages are of one error if so many of the shorter one's words are in the other.
SHARED_WORDS = 0.75


def complaint_in(paste: Paste) -> Complaint:
    """The title decides, else a pasted error, else what most sentences speak of."""
    kinds = {item.kind for item in paste.items}
    shown = [complaint for kind, complaint in _SHOWN_BY.items() if kind in kinds]
    titled = [each for each in COMPLAINTS if each in paste.topics.title]
    # DeepSpeed ends a run that overflows with an error, and a title such as "Cannot resume" names no error.
    if "nan" in titled and titled[0] == "crash":
        return "nan"
    if titled[:1] == ["checkpoint"] and shown:
        return shown[0]
    # In "Error when computing the loss", the loss is only where it broke.
    has_failed = "failure" in paste.topics.title
    if has_failed and shown and titled[:1] in (["loss"], ["speed"]):
        return shown[0]
    counts = paste.topics.sentences
    spoken_of = sorted((each for each in COMPLAINTS if counts[each]), key=lambda each: -counts[each])
    # A run that trains rightly here says nothing against "It does not work", so that is no `loss`.
    otherwise: Complaint = "crash" if has_failed else "loss"
    complaint = [*titled, *shown, *spoken_of, otherwise][0]
    return "nan" if complaint == "loss" and hidden_nan(paste) else complaint


def hidden_nan(paste: Paste) -> str | None:
    """DeepSpeed logs -1 for each group's norm that is not finite, and Trainer logs 0 for such a loss."""
    for item in paste.of_kind("trainer_log", "trainer_state"):
        losses = item.values.get("loss") or []
        norms = item.values.get("grad_norm") or []
        for loss, norm in zip(losses, norms, strict=False):
            if loss == 0 and norm and _is_root_of_a_count(norm):
                return (
                    f"The run at line {item.line} logs a loss of 0 with a norm of {norm:.4g}. {_HIDDEN_NAN}"
                )
        if not any(norms) and _falls_to_zero(losses):
            return (
                f"The loss of the run at line {item.line} falls to exactly 0 at once, and stays there. "
                "That is how Trainer logs a loss that is not finite."
            )
    if paste.topics.sentences["stand-in norm"]:
        return f"The thread speaks of a norm that is the root of 2 or 3. {_HIDDEN_NAN}"
    return None


def _falls_to_zero(losses: list[float | None]) -> bool:
    """A loss that is learnt down to 0 passes through small values first."""
    above_zero = [loss for loss in losses if loss]
    return losses[-2:] == [0, 0] and bool(above_zero) and above_zero[-1] > SMALL_LOSS


def _is_root_of_a_count(norm: float) -> bool:
    return any(abs(norm - groups**0.5) < 0.005 for groups in range(1, MOST_GROUPS + 1))


def run_for(complaint: Complaint, paste: Paste, run: Run) -> Run:
    """This saves and resumes if the complaint needs that. Only a plain loop can, so it follows Trainer."""
    phases = {item.values.get("phase") for item in paste.of_kind(failures.TRACEBACK)}
    is_about_saving = phases & {"load", "save"} or "checkpoint" in paste.topics.title
    if complaint != "checkpoint" and not (complaint == "crash" and is_about_saving):
        return run
    ways = [way for way in _WAYS_TO_SAVE if paste.topics.sentences[way]]
    if run.ranks == 1 and "fewer ranks" in ways:
        ways.remove("fewer ranks")
    way = [*ways, "checkpoint"][0]
    return run.but(
        engine=PLAIN_DEEPSPEED, steps=max(run.steps, RESUME_AT + 2), resume_at=RESUME_AT, resume_from=way
    )


def their_error_in(record: Record, paste: Paste) -> Item | None:
    """This is the pasted error that the run has raised too."""
    name, _, message = (record.raised or "").partition(":")
    ours = failures.words_of(message)
    for item in paste.of_kind(failures.TRACEBACK):
        if item.values["error"] != name.rstrip("."):
            continue
        if item.words and ours and len(item.words & ours) >= SHARED_WORDS * min(len(item.words), len(ours)):
            return item
        # An assertion may have no message, and then only its place tells it from another.
        frames = [line for line in (record.traceback or "").splitlines() if line.lstrip().startswith("File ")]
        if not (item.words or ours) and frames and frames[-1].endswith(f" in {item.values.get('function')}"):
            return item
    return None


def remarks_on_watchdog(paste: Paste) -> list[str]:
    """The watchdog speaks only for ranks that wait, but what they wait in can already tell them apart."""
    remarks = []
    for item in paste.of_kind(failures.WATCHDOG):
        values = item.values
        waits = set(zip(values["sequence"], values["operation"], values["elements_in"], strict=True))
        ranks = counted(len(values["rank"]), "rank")
        lead = f"Line {item.line}: NCCL's watchdog ended {ranks} that waited"
        if len(waits) == 1:
            cause = "The cause lies with a rank that did not issue it, which may have printed nothing."
            remarks.append(f"{lead} in one {values['operation'][0]}. {cause}")
        elif len({sequence for sequence, *_ in waits}) < len(waits):
            remarks.append(
                f"{lead} in different collectives with the same number. So they ran different code."
            )
        else:
            remarks.append(
                f"{lead} in collectives with different numbers. So some had issued more than others."
            )
    return remarks
