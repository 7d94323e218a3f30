"""What does the reporter complain of, and which run could show it?

Right gradients do not answer someone whose job hangs, so triage starts from the complaint. `complaint_in`
reads it from the thread's title, errors and sentences. `run_for` adds a save and a resume where the complaint
needs them, and `their_error_in` tells whether a run of ours has raised the pasted error. The experiments
themselves are in experiments/complaints.py.
"""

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
# The notebook has these words for each complaint, in a sentence and as the report's title.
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
# Each of these kinds of pasted error shows a complaint. An earlier kind outranks a later one.
_SHOWN_BY: dict[str, Complaint] = {
    failures.WATCHDOG: "hang",
    failures.OUT_OF_MEMORY: "memory",
    failures.TRACEBACK: "crash",
}
# Each is both a topic that a thread can speak of and a value of `Run.resume_from`.
_WAYS_TO_SAVE = ("fp32 export", "16-bit export", "fewer ranks")
_RESUME_AT = 2
_MOST_PARAMETER_GROUPS = 6
_SMALL_LOSS = 0.5
_HIDDEN_NAN = "That is how a NaN is logged: each group's norm becomes -1, and Trainer drops the loss."
# Two messages are of one error if this share of the shorter one's words is in the other.
_SHARED_WORDS = 0.75


def complaint_in(paste: Paste) -> Complaint:
    """The title decides the complaint, else a pasted error, else what most sentences speak of."""
    kinds = {item.kind for item in paste.items}
    from_errors = [complaint for kind, complaint in _SHOWN_BY.items() if kind in kinds]
    from_title = [complaint for complaint in COMPLAINTS if complaint in paste.topics.title]
    first_in_title = from_title[0] if from_title else None
    title_says_it_fails = "failure" in paste.topics.title

    # DeepSpeed ends a run that keeps overflowing with an error, so that crash is only the NaN's end.
    if first_in_title == "crash" and "nan" in from_title:
        return "nan"
    # A title such as "Cannot resume" names no error, so the pasted one says more.
    if first_in_title == "checkpoint" and from_errors:
        return from_errors[0]
    # In "Error when computing the loss", the loss is only where it broke.
    if first_in_title in ("loss", "speed") and title_says_it_fails and from_errors:
        return from_errors[0]

    counts = paste.topics.sentences
    from_sentences = [complaint for complaint in COMPLAINTS if counts[complaint]]
    from_sentences.sort(key=lambda complaint: -counts[complaint])
    # A run that trains rightly here says nothing against "It does not work", so that is no `loss`.
    fallback: Complaint = "crash" if title_says_it_fails else "loss"
    candidates = [*from_title, *from_errors, *from_sentences, fallback]
    if candidates[0] == "loss" and hidden_nan(paste):
        return "nan"
    return candidates[0]


def hidden_nan(paste: Paste) -> str | None:
    """Says where the paste shows a NaN that was logged as a plain number, if it does.

    Trainer logs 0 for a loss that is not finite. DeepSpeed takes -1 for each parameter group's norm that is
    not finite, so the norm over n such groups is logged as the root of n.
    """
    for item in paste.of_kind("trainer_log", "trainer_state"):
        losses = item.values.get("loss") or []
        norms = item.values.get("grad_norm") or []
        for loss, norm in zip(losses, norms, strict=False):
            if loss == 0 and norm and _is_root_of_group_count(norm):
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
    return losses[-2:] == [0, 0] and bool(above_zero) and above_zero[-1] > _SMALL_LOSS


def _is_root_of_group_count(norm: float) -> bool:
    return any(abs(norm - groups**0.5) < 0.005 for groups in range(1, _MOST_PARAMETER_GROUPS + 1))


def run_for(complaint: Complaint, paste: Paste, run: Run) -> Run:
    """Returns the run, with a save and a resume if the complaint needs them.

    Only our plain loop can resume, so it takes Trainer's place and follows the same arguments.
    """
    phases = {item.values.get("phase") for item in paste.of_kind(failures.TRACEBACK)}
    is_about_saving = phases & {"load", "save"} or "checkpoint" in paste.topics.title
    needs_resume = complaint == "checkpoint" or (complaint == "crash" and is_about_saving)
    if not needs_resume:
        return run
    ways = [way for way in _WAYS_TO_SAVE if paste.topics.sentences[way]]
    if run.ranks == 1 and "fewer ranks" in ways:
        ways.remove("fewer ranks")
    way = ways[0] if ways else "checkpoint"
    return run.but(
        engine=PLAIN_DEEPSPEED, steps=max(run.steps, _RESUME_AT + 2), resume_at=_RESUME_AT, resume_from=way
    )


def their_error_in(record: Record, paste: Paste) -> Item | None:
    """Returns the pasted traceback whose error the run has raised too, if there is one."""
    error_class, _, message = (record.raised or "").partition(":")
    our_words = failures.error_words(message)
    for item in paste.of_kind(failures.TRACEBACK):
        if item.values["error"] != error_class.rstrip("."):
            continue
        if item.words and our_words:
            shorter = min(len(item.words), len(our_words))
            if len(item.words & our_words) >= _SHARED_WORDS * shorter:
                return item
        # An assertion may have no message, and then only its place tells it from another.
        elif not item.words and not our_words and _was_raised_in(record, item.values.get("function")):
            return item
    return None


def _was_raised_in(record: Record, function: str | None) -> bool:
    frames = [line for line in (record.traceback or "").splitlines() if line.lstrip().startswith("File ")]
    return bool(frames) and frames[-1].endswith(f" in {function}")


def remarks_on_watchdog(paste: Paste) -> list[str]:
    """Says what NCCL's watchdog lines show. They are only of ranks that wait, but can tell those apart."""
    remarks = []
    for item in paste.of_kind(failures.WATCHDOG):
        values = item.values
        # NCCL numbers the collectives that a rank issues, so ranks that keep together wait in the same one.
        waits = set(zip(values["sequence"], values["operation"], values["elements_in"], strict=True))
        ranks = counted(len(values["rank"]), "rank")
        lead = f"Line {item.line}: NCCL's watchdog ended {ranks} that waited"
        if len(waits) == 1:
            cause = "The cause lies with a rank that did not issue it, which may have printed nothing."
            remarks.append(f"{lead} in one {values['operation'][0]}. {cause}")
        elif len(set(values["sequence"])) < len(waits):
            remarks.append(
                f"{lead} in different collectives with the same number. So they ran different code."
            )
        else:
            remarks.append(
                f"{lead} in collectives with different numbers. So some had issued more than others."
            )
    return remarks
