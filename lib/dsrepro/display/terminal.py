"""A finding as a command prints it."""

import math
from typing import Any

from dsrepro.contract.arithmetic import AGREES_UP_TO
from dsrepro.values.checks import RESULTS, Divergence, RankEnding
from dsrepro.values.finding import Finding, Located
from dsrepro.values.record import CpuNote, PatchNote, provenance_of

FORMAT = 1
_CELL_WIDTH = 100
_MOST_ROWS = 12
_ORIGINS = {
    "deepspeed": "DeepSpeed",
    "your_code": "your script, model, data, hooks or settings",
    "machine": "this machine",
    "dsrepro": "a limit of dsrepro",
}


def as_object(finding: Finding) -> dict[str, Any]:
    said = {"format": FORMAT, **finding.to_dict(), "notes": finding.notes, "provenance": _provenance(finding)}
    return said | {"timing": finding.timing} if finding.timing else said


def as_text(finding: Finding) -> str:
    first = [note for note in finding.notes if isinstance(note, CpuNote)]
    lines = [f"{note} Not confirmed on CUDA." for note in first]
    lines.append(f"{finding.verdict}: {finding.summary}")
    if finding.origin:
        lines.append(f"Origin: {_ORIGINS[finding.origin]}.")
    if finding.cause:
        lines.append(f"Cause: {finding.cause}")
    if isinstance(finding, Located):
        lines += [f"Where: {place}" for place in finding.where]
        lines += [f"\n{each.title}\n{each.diff}\n" for each in finding.excerpts]
    if finding.divergence:
        lines += [f"First divergence: {finding.divergence}", "", *_drawn(finding.divergence)]
    if finding.sketch:
        lines.append(finding.sketch)
    if finding.table is not None and not finding.table.empty:
        lines += ["", finding.table.to_string(index=False, max_colwidth=_CELL_WIDTH), ""]
    lines += _checks(finding)
    if finding.traceback:
        lines += ["", finding.traceback]
    if finding.timing:
        lines.append(f"Time: {finding.timing}")
    lines += [f"Note: {note}" for note in _notes(finding) if note not in first]
    lines.append("; ".join(f"{name} {value}" for name, value in _provenance(finding).items()))
    return "\n".join(lines).rstrip()


def _checks(finding: Finding) -> list[str]:
    """Checks that were not made for the same reason share a line."""
    names: dict[tuple[str, str], list[str]] = {}
    for check in finding.checks:
        names.setdefault((RESULTS[check.result], check.scope), []).append(check.name)
    lines = [f"  {result:<7}  {', '.join(own)}: {scope}" for (result, scope), own in names.items()]
    return ["Checks:", *lines, *_endings(finding.ending), ""] if lines else []


def _endings(ranks: list[RankEnding]) -> list[str]:
    """Ranks that ended alike share a line. Where all did, the check has said it."""
    alike: dict[str, list[str]] = {}
    for each in ranks:
        error = f" ({each.error})" if each.error else ""
        after = "" if each.step is None else f" after step {each.step}"
        last = f". Last collective: {each.collective}" if each.collective else ""
        calls = f". In: {' > '.join(each.calls)}" if each.calls else ""
        alike.setdefault(each.how + error + after + last + calls, []).append(str(each.rank))
    lines = [f"Ending of rank {', '.join(own)}: {how}." for how, own in alike.items()]
    return lines if len(lines) > 1 or any(each.calls for each in ranks) else []


def _notes(finding: Finding) -> list[str]:
    """Several releases have many patches between them, which would bury the answer."""
    patches = dict.fromkeys(name for record in finding.records for name in record.patches)
    if not (isinstance(finding, Located) and patches):
        return finding.notes
    others = [note for note in finding.notes if not isinstance(note, PatchNote)]
    return [*others, f"Patches, which --json explains: {', '.join(patches)}."]


def _drawn(divergence: Divergence) -> list[str]:
    def mark(units: float) -> str:
        if not units > AGREES_UP_TO:
            return " " if math.isnan(units) else "."
        return str(int(math.log10(min(max(units, 10), 1e9))))

    if divergence.units.empty:
        return []
    rows = divergence.shown(_MOST_ROWS)
    width = max(map(len, rows.index))
    drawn = [f"{name:<{width}}  {''.join(map(mark, units))}" for name, units in rows.iterrows()]
    return [
        *drawn,
        "One column for each judged step. A dot is within rounding, and a digit n is about 10**n units.",
    ]


def _provenance(finding: Finding) -> dict[str, str]:
    """A check is about its first run. The others are its control and its experiments."""
    return provenance_of(finding.records[:1] if type(finding) is Finding else finding.records)
