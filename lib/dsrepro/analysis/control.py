"""Can a result on another release or interpreter be trusted?

Our patches for such a release could imitate a defect. So it must first pass a *control*, the simplest
training there is, or else `require_control` makes its finding `cannot_test`. Where a patch maps CUDA to the
CPU, `rule_out_mapping` also tries the run on other releases. `experiments/replaying.py` calls both.
"""

from dataclasses import replace

from packaging.version import Version

from dsrepro.analysis.judge.assessment import departing
from dsrepro.analysis.judge.verdict import judge
from dsrepro.analysis.origin import Attempt, message_of
from dsrepro.values.finding import Finding
from dsrepro.values.record import Record
from dsrepro.values.release_name import is_version, own_release, short_name
from dsrepro.values.run import Run

_CONTROL_QUESTION = "Does the simplest training, stage 0 with SGD in fp32, match plain PyTorch?"
_CONTROL_CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 0.0,
    "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
}
_CONTROL_STEPS = 3
# The patch that lets a release with no CPU accelerator run here, by sending its CUDA calls to the CPU.
_MAPPING = "map_cuda_to_cpu"
# Releases that need the same mapping, and whose ZeRO stages agree with the reference under it.
_NEIGHBOURS = ("0.4.0", "0.7.7", "0.8.0")


def needs_control(run: Run) -> bool:
    """On another release or interpreter, a gap in our patches can imitate a defect."""
    return bool(run.release or run.python)


def control_run(run: Run) -> Run:
    """Returns the simplest training, on the run's release, interpreter, ranks and device."""
    same = {name: getattr(run, name) for name in ("release", "python", "ranks", "device", "time_limit")}
    return Run(config=_CONTROL_CONFIG, steps=_CONTROL_STEPS, replay=_CONTROL_STEPS, **same)


def judge_control(record: Record) -> Finding:
    """Gives `agrees` or `cannot_test`, since a control that fails may be the fault of our patches."""
    finding = judge(record)
    if finding.verdict in ("agrees", "cannot_test"):
        return Finding(
            _CONTROL_QUESTION, finding.verdict, finding.summary, records=[record], origin=finding.origin
        )
    outcome = "crashes" if finding.verdict == "crashed" else "does not agree with plain PyTorch"
    release = short_name(record.run.release, record.run.python)
    summary = (
        f"Even the simplest training (stage 0, SGD, fp32) {outcome} on {release} here, so no result on it "
        f"can be trusted. {finding.summary}"
    )
    return Finding(_CONTROL_QUESTION, "cannot_test", summary, records=[record])


def require_control(finding: Finding, control: Finding) -> Finding:
    """Lets the finding stand if its control agrees, and otherwise makes it `cannot_test`."""
    records = [*finding.records, *control.records]
    if control.verdict == "agrees" or finding.verdict == "cannot_test":
        return replace(finding, records=records)
    return Finding(finding.question, "cannot_test", control.summary, records=records, origin=control.origin)


def rule_out_mapping(finding: Finding, attempt: Attempt) -> Finding:
    """Where CUDA was mapped to the CPU, a fault counts only once it is shown not to be the mapping's."""
    record = finding.records[0]
    if _MAPPING not in record.patches or finding.verdict not in ("differs", "crashed"):
        return finding
    # Of the causes, only this one is read from the engine's own state, which the mapping does not touch.
    if [(cause.kind, cause.shown_both_ways) for cause in finding.causes] == [("early step", True)]:
        return finding

    unmapped = attempt(record.run.but(release=None, python=None))
    if unmapped.status == record.status and _symptoms(record) <= _symptoms(unmapped):
        summary = f"{finding.summary} {own_release()}, which needs no mapping to the CPU, does the same."
        return replace(finding, summary=summary, records=[*finding.records, unmapped])

    neighbour = attempt(record.run.but(release=_neighbour(record.run.release)))
    records = [*finding.records, neighbour]
    name = neighbour.run.release
    if neighbour.finished and _symptoms(record) - _symptoms(neighbour):
        summary = f"{finding.summary} {name} does not do this under the same patches."
        return replace(finding, summary=summary, records=records)
    summary = f"{finding.summary} Running {name} did not rule out that mapping CUDA to the CPU causes this."
    return Finding(finding.question, "inconclusive", summary, table=finding.table, records=records)


def _neighbour(release: str | None) -> str:
    """Returns the next newer of `_NEIGHBOURS`. If none is newer, it is the last but one."""
    version = Version(release) if release and is_version(release) else Version("0")
    return next((neighbour for neighbour in _NEIGHBOURS if Version(neighbour) > version), _NEIGHBOURS[-2])


def _symptoms(record: Record) -> set[str]:
    """Returns the quantities that depart or, for a run that did not finish, its error."""
    if record.finished:
        return departing(record)
    return {message_of(record)}
