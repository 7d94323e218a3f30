"""The section Memory, which a report has only where memory was measured or predicted."""

import base64
from collections.abc import Mapping

from dsrepro.analysis.memory import LINES_SHOWN, ON_A_CPU, UNSEEN, WHEN, remarks_on
from dsrepro.contract.memory import PHASES
from dsrepro.display import plots
from dsrepro.publish.result import Compared, Comparison, Detail
from dsrepro.system.wording import in_bytes
from dsrepro.values.memory import Memory, place_of
from dsrepro.values.record import Arms, Record

_MEASURED = "Bytes in live tensors, on the rank whose device peak is highest."
_PREDICTED = "What is marked as predicted ran as one rank, on tensors that have real sizes and no values."


def memory_section(experiments: Mapping[str, Arms]) -> list[Comparison]:
    measured = {title: found for title, arms in experiments.items() if (found := _measured(arms))}
    records = [record for arms in measured.values() for record in arms.values()]
    if not records:
        return []
    seen = {phase for record in records for each in record.memories for phase in each.phases.index}
    phases: list[str] = [phase for phase in PHASES if phase in seen]
    real = [record for record in records if not record.run.hollow]
    said = [_MEASURED] if real else []
    said += [ON_A_CPU] if any(record.run.device == "cpu" for record in real) else []
    said += [_PREDICTED, UNSEEN] if len(real) < len(records) else []
    return [
        {
            "title": "Memory",
            "remark": " ".join([*said, "The table has the device's peak in each phase, and the host's."]),
            "columns": ["set-up", *("start-up" if phase == "start" else phase for phase in phases), "host"],
            "parts": [_part(title, arms, phases) for title, arms in measured.items()],
        }
    ]


def _measured(arms: Arms) -> dict[str, Record]:
    """Each arm's first seed that has any."""
    firsts = {arm: next((r for r in records if r.memory), None) for arm, records in arms.records.items()}
    return {arm: record for arm, record in firsts.items() if record}


def _part(title: str, arms: dict[str, Record], phases: list[str]) -> Compared:
    chart = plots.memory(arms)
    found = {_label(arm, record): record.memory for arm, record in arms.items() if record.memory}
    part: Compared = {
        "experiment": title,
        "rows": [[arm, *_peaks(each, phases), in_bytes(each.host_peak)] for arm, each in found.items()],
        "caption": chart.caption,
        "remarks": [f"{arm}: {remark}" for arm, each in found.items() for remark in remarks_on(each)],
        "details": [_largest_lines(arm, each) for arm, each in found.items() if len(each.lines())],
    }
    if not chart.is_empty:
        part["figure"] = base64.b64encode(chart.png).decode()
    return part


def _label(arm: str, record: Record) -> str:
    marks = ["predicted"] if record.run.hollow else []
    marks += [] if record.finished else ["did not finish"]
    return f"{arm} ({', '.join(marks)})" if marks else arm


def _peaks(memory: Memory, phases: list[str]) -> list[str]:
    peaks = memory.phases["device_peak"]
    return [in_bytes(peaks[phase]) if phase in peaks else "" for phase in phases]


def _largest_lines(arm: str, memory: Memory) -> Detail:
    lines = memory.lines().head(LINES_SHOWN).to_dict("records")
    rows = [[str(place_of(line)), line["kind"], in_bytes(line["bytes"])] for line in lines]
    return {
        "title": f"{arm}: the lines that hold most at its peak, {WHEN[memory.peak_phase()]}",
        "table": {"columns": ["made at", "kind", "size"], "rows": rows},
    }
