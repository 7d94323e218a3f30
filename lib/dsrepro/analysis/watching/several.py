"""Makes one finding of those on several optimizers, each of which was judged as a run of its own."""

from dataclasses import replace

from dsrepro.system.wording import counted
from dsrepro.values.checks import Check, Result
from dsrepro.values.finding import Finding
from dsrepro.values.recording import Recording

_WORST_FIRST = ("differs", "inconclusive", "cannot_test", "agrees")
# A run only agrees if these passed for every optimizer. Another check need not apply to each.
_NEEDED_OF_EACH = ("gradient", "update")
_LONGEST_NAME = 60


def as_one(findings: dict[Recording, Finding]) -> Finding:
    """The worst leads, and of two alike the one whose optimizer came first."""
    labelled = {
        _label(number, recording): each for number, (recording, each) in enumerate(findings.items(), 1)
    }
    label = min(labelled, key=lambda label: _WORST_FIRST.index(labelled[label].verdict))
    worst = labelled[label]
    all_of_them = counted(len(labelled), "optimizer")
    if worst.verdict == "agrees":
        lead = f"Each of the script's {all_of_them} was judged by itself, and agrees. This is of {label}."
    else:
        lead = f"The script has {all_of_them}, and this is of {label}."
    checks = [_check(check, labelled) for check in worst.checks]
    remarks = [remark for each in labelled.values() for remark in each.remarks]
    # What an agreement says beside that, as of a reset, would otherwise be lost.
    remarks += [f"Of {other}: {each.summary}" for other, each in labelled.items() if other != label]
    return replace(
        worst, summary=f"{lead} {worst.summary}", checks=checks, remarks=list(dict.fromkeys(remarks))
    )


def _label(number: int, recording: Recording) -> str:
    header = next((own.header for own in recording.ranks.values() if own.header), None)
    if not header:
        return f"optimizer {number}"
    first_tensor = next(iter(header["sizes"]))[:_LONGEST_NAME]
    return f"optimizer {number} ({header['settings'].get('optimizer')}, with {first_tensor})"


def _check(leading: Check, labelled: dict[str, Finding]) -> Check:
    own = {
        label: check
        for label, each in labelled.items()
        for check in each.checks
        if check.name == leading.name
    }
    order: tuple[Result, ...] = (
        ("failed", "not_run", "passed") if leading.name in _NEEDED_OF_EACH else ("failed", "passed")
    )
    for result in order:
        scopes = [f"Of {label}: {check.scope}" for label, check in own.items() if check.result == result]
        if scopes:
            return replace(leading, result=result, scope=" ".join(scopes))
    return leading
