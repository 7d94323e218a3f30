"""Deletes each of DeepSpeed's waits that a run reaches, one at a time, and asks `streams` for a new race.

A wait that is not missed must be in redundant_waits.json, with the reason. Where the reason is that other
waits do its work, those are deleted too, and that must then bring a race which they alone do not.
"""

import ast
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dsrepro.analysis.judge.checks.streams import race_identity, races_in
from dsrepro.experiments.runs import attempt, attempt_each
from dsrepro.launch.releases.install import EditedCopy, edited_copy, install
from stream_setups import SETUPS

RELEASE = "0.20.4"
WAITS = ("wait_stream", "wait_event", "synchronize", "wait", "record_stream")
REDUNDANT = Path(__file__).with_name("redundant_waits.json")
Seen = set[tuple[str, str]]


@dataclass(frozen=True)
class Wait:
    file: str
    line: int
    last_line: int
    column: int
    text: str

    @property
    def name(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


def waits_in(package: Path, file: str) -> Iterator[Wait]:
    for node in ast.walk(ast.parse((package / file).read_text())):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            called = node.value.func
            # DeepSpeed also writes instrument_w_nvtx(handle.wait)().
            if isinstance(called, ast.Call) and called.args:
                called = called.args[0]
            if isinstance(called, ast.Attribute) and called.attr in WAITS:
                yield Wait(
                    file, node.lineno, node.end_lineno or node.lineno, node.col_offset, ast.unparse(node)
                )


def without(package: Path, waits: list[Wait]) -> dict[str, str]:
    files = {wait.file: (package / wait.file).read_text().splitlines() for wait in waits}
    for wait in waits:
        blanks = [""] * (wait.last_line - wait.line)
        files[wait.file][wait.line - 1 : wait.last_line] = [" " * wait.column + "pass", *blanks]
    return {file: "\n".join(lines) + "\n" for file, lines in files.items()}


class Trial:
    def __init__(self, package: Path, copy: EditedCopy) -> None:
        self._package = package
        self._copy = copy
        self._known: dict[str, Seen] = {}
        self.reached_by: dict[Wait, list[str]] = {}
        runs = {name: run.but(release=RELEASE, coverage=True) for name, run in SETUPS.items()}
        for name, record in attempt_each(runs).items():
            assert record.finished, f"{name}: {record.error}"
            self._known[name] = set(map(race_identity, races_in(record)))
            # Start-up is step 0, and is not judged.
            lines = {
                (file, line) for rank in record.raw for file, line, steps in rank["coverage"] if max(steps)
            }
            for file in {file for file, _ in lines}:
                for wait in waits_in(package, file):
                    if (file, wait.line) in lines:
                        self.reached_by.setdefault(wait, []).append(name)

    def outcome(self, wait: Wait, others: list[Wait]) -> str | None:
        """Says what deleting `wait` brings, beyond what deleting the `others` does."""
        setups = self.reached_by[wait]
        known = self._known
        if others:
            release = self._copy.with_files(without(self._package, others))
            records = attempt_each({name: SETUPS[name].but(release=release) for name in setups})
            known = {name: set(map(race_identity, races_in(record))) for name, record in records.items()}
        release = self._copy.with_files(without(self._package, [wait, *others]))
        for name in setups:
            record = attempt(SETUPS[name].but(release=release, time_limit=120))
            if not record.finished:
                return f"crashes in {name}"
            if set(map(race_identity, races_in(record))) - known[name]:
                return f"caught in {name}"
        return None


def main() -> int:
    package = install(RELEASE) / "deepspeed"
    reasons = json.loads(REDUNDANT.read_text())["waits"]
    tally: dict[str, dict[str, int]] = {}
    with edited_copy(package) as copy:
        trial = Trial(package, copy)
        waits = {
            wait.name: wait for wait in sorted(trial.reached_by, key=lambda wait: (wait.file, wait.line))
        }
        for name in sys.argv[1:] or waits:
            wait = waits[name]
            outcome = trial.outcome(wait, [])
            if not outcome and name in reasons:
                others = [waits[other] for other in reasons[name].get("covered_by", [])]
                is_shown = not others or (trial.outcome(wait, others) or "").startswith("caught")
                outcome = f"redundant: {reasons[name]['why']}" if is_shown else None
            outcome = outcome or "missed"
            print(f"{name:38} {wait.text[:70]:70} {outcome}", flush=True)
            counts = tally.setdefault("record_stream" if "record_stream" in wait.text else "waits", {})
            kind = outcome.split()[0].rstrip(":")
            counts[kind] = counts.get(kind, 0) + 1
    print(json.dumps(tally))
    return int(any("missed" in counts for counts in tally.values()))


if __name__ == "__main__":
    sys.exit(main())
