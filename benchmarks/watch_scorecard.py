"""The scorecard's faults and correct set-ups again, as `watch` records and judges them."""

import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from cases import DEFECTS, MISTAKES, Case
from correct import draw, draw_script
from dsrepro import Finding, Record, Run, compare
from forked import record_all
from under_watch import record_runs

# One recording cannot show these, for the reason beside each.
OUT_OF_REACH = {
    "4932, 0.19.2": "only the witness judges a forward pass",
    **dict.fromkeys(
        ["966, LAMB under ZeRO, 0.20.3", "7807, 0.19.2", "8441, 0.19.2", "8439, 0.20.3"],
        "only the witness knows this optimizer",
    ),
    "8068, default clipping, 0.19.3": "the witness is told what the config used to mean",
    **dict.fromkeys(
        [
            *("wrong learning rate", "rate scaled by ranks", "wrong beta", "wrong eps", "unasked decay"),
            *("dropped micro batch", "divided by accumulation twice", "doubled gradients"),
            *("slightly scaled from step 3", "halve one gradient"),
        ],
        "the script itself asks for this, and only the witness knows what was meant",
    ),
    **dict.fromkeys(
        ["resume without the optimizer", "resume without the scheduler"],
        "the script itself leaves this out, and only an unbroken run shows that it matters",
    ),
}
AT_ONCE = 20


def grade(finding: Finding, record: Record, expected: dict[str, str]) -> str:
    """A recording keeps no message, so a crash goes by its class. Two causes may be of one kind."""
    if "crash" in expected:
        errors = [rank.error for rank in finding.ending if rank.how == "raised"]
        return "right" if any(error and error in (record.raised or "") for error in errors) else "none"
    kinds = {cause.kind for cause in finding.causes}
    if not kinds <= expected.keys():
        return "wrong"
    return "right" if kinds == expected.keys() else "partial" if kinds else "none"


def faults(device: str) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as work:
        cases = DEFECTS | MISTAKES
        return pd.DataFrame(
            _score(name, case, Path(work, str(n)), device) for n, (name, case) in enumerate(cases.items())
        )


def correct(count: int, first_seed: int, device: str) -> pd.DataFrame:
    """A script takes the place of each set-up that a stranger would not write as our loop does."""
    drawn = {seed: draw(seed, device) for seed in range(first_seed, first_seed + count)}
    runs = {seed: run for seed, (_, run) in drawn.items() if _is_like_a_script(run)}
    scripts = {str(seed): draw_script(seed) for seed in drawn if seed not in runs}
    rows = []
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        record_all(work, scripts)
        seeds = list(runs)
        for start in range(0, len(seeds), AT_ONCE):
            record_runs({work / str(seed): runs[seed] for seed in seeds[start : start + AT_ONCE]})
        for seed, (workload, _) in drawn.items():
            finding = compare(work / str(seed))
            units = [] if finding.table is None else finding.table["largest error (units)"]
            rows.append(
                {
                    "seed": seed,
                    "workload": workload if seed in runs else "a script of its own",
                    "verdict": finding.verdict,
                    "summary": finding.summary,
                    "units": max(units, default=0),
                    "groups": _groups_in(finding),
                }
            )
    return pd.DataFrame(rows)


def _score(name: str, case: Case, folder: Path, device: str) -> dict[str, Any]:
    record = record_runs({folder: case.run.but(device=device)})[folder]
    finding = compare(folder)
    return {
        "case": name,
        "verdict": finding.verdict,
        "cause": grade(finding, record, case.causes),
        "said": "; ".join(cause.what for cause in finding.causes) or finding.summary[:110],
        "out of reach": OUT_OF_REACH.get(name, ""),
    }


def _is_like_a_script(run: Run) -> bool:
    """Our FSDP loop clips by hand. tests/test_watch_optimizers.py has other optimizers than Adam and SGD."""
    is_muon = run.config.get("optimizer", {}).get("type") == "Muon"
    return run.engine != "fsdp" and not is_muon and run.options.get("optimizer") not in ("RMSprop", "Adagrad")


def _groups_in(finding: Finding) -> int:
    measured = getattr(finding.records[0], "measured", None) if finding.records else None
    return len(set(measured.group_of)) if measured else 0
