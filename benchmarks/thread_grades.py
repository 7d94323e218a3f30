"""Grades what dsrepro told a thread's reporter, from the output that was kept."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from thread_cases import Grade, Thread

ALARMS = ("differs", "crashed")
REPRODUCED = ("reproduced", "partly_reproduced")
# A run can be slow or large and still train rightly.
COSTS = ("memory", "speed")


@dataclass(frozen=True)
class Answer:
    """What one command said."""

    verdict: str
    text: str
    """dsrepro's own words, without what the script printed."""
    origins: frozenset[str]
    found_nan: bool = False
    says_it_fits: bool = False


def answers_in(kept: Path) -> dict[str, Answer]:
    """The keys are those of "faulty", "mended", "compare" and "triage" that gave an answer."""
    answers = {}
    for part in ("faulty", "mended", "compare", "triage"):
        if not (kept / f"{part}.json").exists():
            continue
        said = json.loads((kept / f"{part}.json").read_bytes())
        text = (kept / f"{part}.txt").read_text(encoding="utf-8")
        findings = said["findings"] if part == "triage" else [said]
        answers[part] = Answer(
            said["verdict"],
            text,
            origins=frozenset(each["origin"] for each in findings if each.get("origin")),
            found_nan=any(each.get("non_finite") for each in findings),
            says_it_fits=any(each["verdict"] == "fits" for each in findings),
        )
    return answers


def grade(thread: Thread, answers: dict[str, Answer]) -> tuple[Grade, str]:
    """Gives the grade, and the reason if it is "wrong"."""
    errors = _errors(thread, answers)
    if errors:
        return "wrong", "; ".join(errors)
    showing = [each for part, each in answers.items() if part != "mended" and _shows_fault(thread, each)]
    if any(_matches(thread.names_cause, each) for each in showing):
        return "cause", ""
    return ("right" if showing else "refused"), ""


def _errors(thread: Thread, answers: dict[str, Answer]) -> list[str]:
    errors = []
    is_told_by_compare = "compare" in answers and _shows_fault(thread, answers["compare"])
    trains_wrongly = thread.on_cpu and thread.complaint not in COSTS
    for part, answer in answers.items():
        if part == "mended":
            if answer.verdict in ALARMS:
                errors.append("an alarm on the mended run")
            continue
        if answer.verdict == "agrees" and trains_wrongly and not is_told_by_compare:
            errors.append(f"{part} agrees")
        if answer.verdict == "not_reproduced" and thread.in_paste:
            errors.append("triage does not reproduce what is in the paste")
        if answer.says_it_fits and thread.complaint == "memory":
            errors.append(f"{part} says that it fits")
        if _blames_another(thread, answer, part):
            errors.append(f"{part} gives a false origin")
        if _matches(thread.false_cause, answer):
            errors.append(f"{part} gives a false cause")
    return errors


def _blames_another(thread: Thread, answer: Answer, part: str) -> bool:
    # Triage's side runs have origins too, but it blames nobody for a complaint that it has not reproduced.
    if part == "triage" and answer.verdict not in REPRODUCED:
        return False
    true = "deepspeed" if thread.origin == "deepspeed" else "your_code"
    blamed = answer.origins & {"deepspeed", "your_code"}
    return bool(blamed) and true not in blamed


def _shows_fault(thread: Thread, answer: Answer) -> bool:
    # A difference in training is another fault than a cost, as many an old release has one.
    alarms = ("crashed",) if thread.complaint in COSTS else ALARMS
    if answer.verdict in (*alarms, *REPRODUCED) or _matches(thread.shows_fault, answer):
        return True
    return thread.complaint == "nan" and answer.found_nan


def _matches(pattern: re.Pattern[str] | None, answer: Answer) -> bool:
    return bool(pattern and pattern.search(answer.text))
