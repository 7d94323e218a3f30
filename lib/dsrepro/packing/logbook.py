"""What has a visit done so far, and what is left for its next job?

The logbook is the folder of a visit's results. `visit.py` and the pytest plugin append a line whenever a step
changes its state, so a job that is killed loses nothing that was known. However many steps ran, the folder
holds four files, which makes it easy to bring home. This module needs only the standard library.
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

_LONGEST_DETAIL = 300


class StepState(StrEnum):
    """A step is open while it waits or runs. In any other state it is settled, and later jobs leave it."""

    WAITING = "waiting"
    RUNNING = "running"
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "failed"
    TOO_SLOW = "too slow"


@dataclass(frozen=True)
class LogbookEntry:
    """One line of the logbook: the state that a step entered `at` that time."""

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
    """Everything is read from the folder anew each time, since pytest's processes write to it too."""

    folder: Path

    @property
    def steps(self) -> Path:
        """The first line names the device, and each later one is a `LogbookEntry`."""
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
        """Starts the logbook, or checks that it is for the same device.

        What passed in a rehearsal on a CPU must never count as done on a GPU.
        """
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
        """The latest entry of each step, by the step's name."""
        latest = {}
        for line in self.steps.read_text(errors="replace").splitlines()[1:]:
            try:
                fields = json.loads(line)
                fields["state"] = StepState(fields["state"])
                entry = LogbookEntry(**fields)
            except (ValueError, TypeError, KeyError):
                continue  # A kill has cut this line short.
            latest[entry.step] = entry
        return latest

    def keep(self, made: Path) -> None:
        """Adds the files under `made` to the archive, in place of earlier ones of the same names."""
        paths = {str(path.relative_to(made)): path for path in sorted(made.rglob("*")) if path.is_file()}
        if not paths:
            return
        # A zip file's members cannot be replaced, so the archive is written anew.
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
            cells = [entry.step, entry.state, f"{entry.seconds:.0f}", entry.detail[:_LONGEST_DETAIL]]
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
