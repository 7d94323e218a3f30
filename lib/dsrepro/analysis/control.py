"""Guards a verdict on another release or interpreter, where a compatibility gap can imitate a defect."""

from collections.abc import Callable
from dataclasses import replace

from packaging.version import Version

from dsrepro.analysis.crashes import message_of
from dsrepro.analysis.judge.assessment import departing
from dsrepro.analysis.judge.verdict import judge
from dsrepro.values.finding import Finding
from dsrepro.values.record import Record
from dsrepro.values.release_name import is_version, own_release, short_name
from dsrepro.values.run import Run

QUESTION = "Does the simplest training, stage 0 with SGD in fp32, match plain PyTorch?"
_CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 0.0,
    "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
}
_STEPS = 3
_MAPPING = "map_cuda_to_cpu"
# Releases that need the same mapping, and whose ZeRO stages agree with the reference under it.
_NEIGHBOURS = ("0.4.0", "0.7.7", "0.8.0")


def needs_control(run: Run) -> bool:
    return bool(run.release or run.python)


def control_run(run: Run) -> Run:
    same = {name: getattr(run, name) for name in ("release", "python", "ranks", "device", "time_limit")}
    return Run(config=_CONFIG, steps=_STEPS, replay=_STEPS, **same)


def judge_control(record: Record) -> Finding:
    finding = judge(record)
    if finding.verdict in ("agrees", "cannot_test"):
        return Finding(QUESTION, finding.verdict, finding.summary, records=[record], origin=finding.origin)
    outcome = "crashes" if finding.verdict == "crashed" else "does not agree with plain PyTorch"
    release = short_name(record.run.release, record.run.python)
    summary = (
        f"Even the simplest training (stage 0, SGD, fp32) {outcome} on {release} here, so no result on it "
        f"can be trusted. {finding.summary}"
    )
    return Finding(QUESTION, "cannot_test", summary, records=[record])


def guarded(finding: Finding, control: Finding) -> Finding:
    records = [*finding.records, *control.records]
    if control.verdict == "agrees" or finding.verdict == "cannot_test":
        return replace(finding, records=records)
    return Finding(finding.question, "cannot_test", control.summary, records=records, origin=control.origin)


def cross_checked(finding: Finding, train: Callable[[Run], Record]) -> Finding:
    """Where CUDA was mapped to the CPU, a fault counts only once it is shown not to be the mapping's."""
    record = finding.records[0]
    # Of the causes, only this one is read from the engine's own state, which the mapping does not touch.
    shown = [(cause.kind, cause.shown_both_ways) for cause in finding.causes] == [("early step", True)]
    if _MAPPING not in record.patches or finding.verdict not in ("differs", "crashed") or shown:
        return finding
    unmapped = train(record.run.but(release=None, python=None))
    if unmapped.status == record.status and _symptoms(record) <= _symptoms(unmapped):
        summary = f"{finding.summary} {own_release()}, which needs no mapping to the CPU, does the same."
        return replace(finding, summary=summary, records=[*finding.records, unmapped])
    neighbour = train(record.run.but(release=_neighbour(record.run.release)))
    records, name = [*finding.records, neighbour], neighbour.run.release
    if neighbour.finished and _symptoms(record) - _symptoms(neighbour):
        summary = f"{finding.summary} {name} does not do this under the same patches."
        return replace(finding, summary=summary, records=records)
    summary = f"{finding.summary} Running {name} did not rule out that mapping CUDA to the CPU causes this."
    return Finding(finding.question, "inconclusive", summary, table=finding.table, records=records)


def _neighbour(release: str | None) -> str:
    own = Version(release) if release and is_version(release) else Version("0")
    return next((each for each in _NEIGHBOURS if Version(each) > own), _NEIGHBOURS[-2])


def _symptoms(record: Record) -> set[str]:
    if record.finished:
        return departing(record)
    return {message_of(record)}
