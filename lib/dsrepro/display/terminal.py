"""How does a command print a finding? `as_text` is for a person, and `as_object` for `--json`.

The text gives the verdict and its summary, then whose fault it is, the cause and the place, then the evidence
and the checks, and last the notes and the versions. A run on a CPU is said before all of that.
"""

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
    """Returns `Finding.to_dict` with the format's number, the notes, the versions and any timing."""
    fields = {
        "format": FORMAT,
        **finding.to_dict(),
        "notes": finding.notes,
        "provenance": _provenance(finding),
    }
    if finding.timing:
        fields["timing"] = finding.timing
    return fields


def as_text(finding: Finding) -> str:
    """Returns all that a command prints of a finding."""
    cpu_notes = [note for note in finding.notes if isinstance(note, CpuNote)]
    lines = [f"{note} Not confirmed on CUDA." for note in cpu_notes]
    lines.append(f"{finding.verdict}: {finding.summary}")
    if finding.origin:
        lines.append(f"Origin: {_ORIGINS[finding.origin]}.")
    if finding.cause:
        lines.append(f"Cause: {finding.cause}")
    if isinstance(finding, Located):
        lines += [f"Where: {place}" for place in finding.where]
        lines += [f"\n{excerpt.title}\n{excerpt.diff}\n" for excerpt in finding.excerpts]
    if finding.divergence:
        lines += [f"First divergence: {finding.divergence}", "", *_divergence_lines(finding.divergence)]
    if finding.text_figure:
        lines.append(finding.text_figure)
    if finding.table is not None and not finding.table.empty:
        lines += ["", finding.table.to_string(index=False, max_colwidth=_CELL_WIDTH), ""]
    lines += _check_lines(finding)
    if finding.traceback:
        lines += ["", finding.traceback]

    if finding.timing:
        lines.append(f"Time: {finding.timing}")
    lines += [f"Note: {note}" for note in _notes(finding) if note not in cpu_notes]
    lines.append("; ".join(f"{name} {value}" for name, value in _provenance(finding).items()))
    return "\n".join(lines).rstrip()


def _check_lines(finding: Finding) -> list[str]:
    """Lists the checks. Those with one result and scope, as when not run for one reason, share a line."""
    if not finding.checks:
        return []
    groups: dict[tuple[str, str], list[str]] = {}
    for check in finding.checks:
        groups.setdefault((RESULTS[check.result], check.scope), []).append(check.name)
    lines = [f"  {result:<7}  {', '.join(names)}: {scope}" for (result, scope), names in groups.items()]
    return ["Checks:", *lines, *_ending_lines(finding.ending), ""]


def _ending_lines(endings: list[RankEnding]) -> list[str]:
    """Says how the ranks ended. Ranks that ended alike share a line."""
    ranks_by_ending: dict[str, list[str]] = {}
    for ending in endings:
        error = f" ({ending.error})" if ending.error else ""
        after = "" if ending.step is None else f" after step {ending.step}"
        last = f". Last collective: {ending.collective}" if ending.collective else ""
        calls = f". In: {' > '.join(ending.calls)}" if ending.calls else ""
        ranks_by_ending.setdefault(ending.how + error + after + last + calls, []).append(str(ending.rank))
    # If all ended alike, and there is no stack to show, the check `ending` has said it all.
    if len(ranks_by_ending) <= 1 and not any(ending.calls for ending in endings):
        return []
    return [f"Ending of rank {', '.join(ranks)}: {how}." for how, ranks in ranks_by_ending.items()]


def _notes(finding: Finding) -> list[str]:
    """Returns the notes to print. A search's many patches would bury its answer, so they are only named."""
    patches = dict.fromkeys(name for record in finding.records for name in record.patches)
    if not (isinstance(finding, Located) and patches):
        return finding.notes
    others = [note for note in finding.notes if not isinstance(note, PatchNote)]
    return [*others, f"Patches, which --json explains: {', '.join(patches)}."]


def _divergence_lines(divergence: Divergence) -> list[str]:
    """Draws a row for each tensor, with a character for each step."""
    if divergence.units.empty:
        return []
    rows = divergence.shown(_MOST_ROWS)
    width = max(map(len, rows.index))
    lines = [f"{name:<{width}}  {''.join(map(_error_mark, units))}" for name, units in rows.iterrows()]
    return [
        *lines,
        "One column for each judged step. A dot is within rounding, and a digit n is about 10**n units.",
    ]


def _error_mark(units: float) -> str:
    if math.isnan(units):
        return " "
    if units <= AGREES_UP_TO:
        return "."
    clamped = min(max(units, 10), 1e9)  # The mark must be one digit from 1 to 9.
    return str(int(math.log10(clamped)))


def _provenance(finding: Finding) -> dict[str, str]:
    # A plain `Finding` is a check, which is about its first run. The others are its control and experiments.
    return provenance_of(finding.records[:1] if type(finding) is Finding else finding.records)
