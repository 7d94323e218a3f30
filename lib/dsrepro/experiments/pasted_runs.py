"""The runs of a pasted set-up: on the reporter's release if that is known, and on the one in this Python."""

from dataclasses import dataclass, field

from dsrepro.experiments.checking import check
from dsrepro.experiments.pasted_packages import with_their_packages
from dsrepro.experiments.runs import train
from dsrepro.experiments.triage import reading
from dsrepro.experiments.triage.complaint import Complaint, run_for
from dsrepro.experiments.triage.setup import Setup
from dsrepro.intake.paste import Paste
from dsrepro.values.finding import Finding
from dsrepro.values.release_name import own_release, short_name
from dsrepro.values.run import Run


@dataclass(frozen=True)
class PastedRuns:
    named: dict[str, Run] = field(default_factory=dict)
    """These are whole runs by their labels, with the reporter's first. There are none if nothing can run."""
    to_check: list[Run] = field(default_factory=list)
    """These are the same, with what the complaint needs, such as a save and a resume."""
    release: str | None = None
    """This is the reporter's."""
    has_theirs: bool = False
    changes: list[str] = field(default_factory=list)
    """Each sentence says how the runs differ from what was pasted."""

    def beside_pytorch(self) -> dict[str, Run]:
        first = next(iter(self.named.values()))
        return {"PyTorch": first.but(engine="pytorch"), **self.named}


def runs_of(
    paste: Paste, setup: Setup, complaint: Complaint, release: str | None, python: str | None
) -> PastedRuns:
    """`release` and `python` overrule the paste."""
    why_not = ""
    if not release:
        release, why_not = reading.their_release(paste)
    if not setup.run:
        return PastedRuns(release=release, changes=list(filter(None, [*map(str, setup.changes), why_not])))

    # Plain PyTorch cannot follow DeepSpeed's autocast, so whole runs have it off, and must say so.
    without = ", autocast off" if setup.has_autocast else ""
    named = {}
    packages = ""
    has_theirs = bool(release or python)
    is_same_as_ours = False
    if has_theirs:
        theirs, packages = with_their_packages(setup.run_on(release, python), paste)
        named[f"{short_name(theirs.release, python)} (the reporter's){without}"] = theirs
        is_same_as_ours = theirs.release == own_release() and not theirs.python
    elif complaint == "crash":
        # An error is often that of another package, so their versions count even with no release named.
        theirs, packages = with_their_packages(setup.run_on(None), paste)
        if theirs.python:
            named[f"{own_release()} (the reporter's packages){without}"] = theirs
    if not is_same_as_ours:
        named[f"{own_release()}{without}"] = setup.run_on(None)

    to_check = [run_for(complaint, paste, setup.to_check(run)) for run in named.values()]
    changes = list(filter(None, [*map(str, setup.changes), packages, why_not]))
    return PastedRuns(named, to_check, release, has_theirs, changes)


def check_up_to_any_trouble(run: Run) -> Finding:
    """`check` ends after the first steps, and a NaN or a crash may come later."""
    whole = train(run)
    last = whole.non_finite.step if whole.non_finite else whole.failed_step
    return check(run, steps=last) if last else check(run)
