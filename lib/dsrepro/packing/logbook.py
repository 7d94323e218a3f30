"""The folder of a visit's results. Each line is written as soon as it is known, so a killed job loses none.

It needs only the standard library. It holds four files however many steps ran, which is easy to bring home.
"""

import json
import shutil
import time
import zipfile
from collections import Counter
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path

from dsrepro.system.errors import BadInput
from dsrepro.system.files import written_whole

LONGEST_DETAIL = 300


class StepState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "failed"
    TOO_SLOW = "too slow"


@dataclass(frozen=True)
class LogbookEntry:
    step: str
    """A command's name, or a test's id."""
    state: StepState
    detail: str = ""
    seconds: float = 0
    at: float = field(default_factory=time.time)

    @property
    def is_test(self) -> bool:
        return "::" in self.step

    @property
    def is_open(self) -> bool:
        return self.state in (StepState.WAITING, StepState.RUNNING)

    @property
    def went_wrong(self) -> bool:
        return self.state in (StepState.FAILED, StepState.TOO_SLOW)


@dataclass(frozen=True)
class Logbook:
    folder: Path

    @property
    def steps(self) -> Path:
        """The first line names the device. Each later one is an `Entry`, and a step's last one counts."""
        return self.folder / "steps.jsonl"

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def summary(self) -> Path:
        return self.folder / "summary.md"

    @property
    def files(self) -> Path:
        return self.folder / "files.zip"

    def open_for(self, device: str) -> None:
        """What passed in a rehearsal must never count as done on a GPU."""
        heading = json.dumps({"device": device})
        if not self.steps.exists():
            if any(self.folder.iterdir()):
                raise BadInput(f"{self.folder} holds other files. Give a new folder, or an earlier visit's.")
            self.steps.write_text(heading)
        elif self.steps.read_text(errors="replace").partition("\n")[0] != heading:
            raise BadInput(f"{self.folder} is not from a visit with --device {device}. Give a new folder.")

    def note(self, entry: LogbookEntry) -> None:
        # The line break comes first, so that a line which a kill cut short does not spoil the next.
        with self.steps.open("a") as stream:
            stream.write("\n" + json.dumps(asdict(entry)))

    def entries(self) -> dict[str, LogbookEntry]:
        latest = {}
        for line in self.steps.read_text(errors="replace").splitlines()[1:]:
            try:
                fields = json.loads(line)
                entry = LogbookEntry(**fields | {"state": StepState(fields["state"])})
            except (ValueError, TypeError, KeyError):
                continue
            latest[entry.step] = entry
        return latest

    def keep(self, made: Path) -> None:
        """Adds the files under `made` to the archive, in place of earlier ones of the same names."""
        paths = {str(path.relative_to(made)): path for path in sorted(made.rglob("*")) if path.is_file()}
        if not paths:
            return
        with (
            written_whole(self.files, only_writer=True) as partial,
            zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            if self.files.exists():
                _copy_members(self.files, archive, but=set(paths))
            for name, path in paths.items():
                archive.write(path, name)

    def summarize(self, device: str) -> str:
        """Writes the summary, with what went wrong first, and gives its totals."""
        entries = sorted(self.entries().values(), key=lambda entry: not entry.went_wrong)
        counts = Counter(entry.state for entry in entries)
        totals = ", ".join(f"{counts[state]} {state}" for state in StepState if counts[state])
        title = (
            "A visit to a GPU" if device == "cuda" else "A rehearsal on a CPU, which says nothing of a GPU"
        )
        lines = [f"# {title}", "", f"Steps: {totals}.", ""]
        lines += ["| Step | State | Seconds | Detail |", "|---|---|---|---|"]
        for entry in entries:
            cells = [entry.step, entry.state, f"{entry.seconds:.0f}", entry.detail[:LONGEST_DETAIL]]
            lines.append(f"| {' | '.join(map(_as_cell, cells))} |")
        with written_whole(self.summary, only_writer=True) as partial:
            partial.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return totals


def _as_cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def _copy_members(source: Path, archive: zipfile.ZipFile, but: set[str]) -> None:
    with zipfile.ZipFile(source) as earlier:
        for name in earlier.namelist():
            if name not in but:
                with earlier.open(name) as old, archive.open(name, "w") as new:
                    shutil.copyfileobj(old, new)
