"""How does a notebook watch one of the scripts in `data/scripts` in several set-ups?

    script = WatchedScript("my_script.py", ranks=2)
    script.watch("ZeRO-2", {"config": zero_2})
    script.watch("ZeRO-3", {"config": zero_3})
    script.compare("ZeRO-2", "ZeRO-3")

Each call of `watch` turns its flags into a command line, and hands that to `watching.py`. The run's
recording, output and table go into a temporary folder of its own, where its label finds them again.
"""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from dsrepro.experiments.watching import compare, watch
from dsrepro.launch.warm.scripts import script_command
from dsrepro.system.errors import MachineFault, unknown
from dsrepro.values.finding import Finding

Flags = Mapping[str, Any]

# `compare` calls a recording by its folder's name, and file systems limit that to 255 bytes.
_LONGEST_NAME = 60
_LINES_QUOTED = 20
# This is the first line of what torchrun itself prints once a rank has failed.
_TORCHRUNS_REPORT = re.compile(r"^.*elastic/multiprocessing/api\.py", re.MULTILINE)


class WatchedScript:
    """Runs `data/scripts/NAME` under torchrun, and keeps each run's recording for as long as it lives."""

    def __init__(self, name: str, ranks: int, device: str = "auto", *, writes_table: bool = False) -> None:
        """A script that `writes_table` is given `--table=FILE`, and writes its own measurements there."""
        self.name = name
        self._command = script_command(name, ranks, device)
        self._writes_table = writes_table
        self._temporary = tempfile.TemporaryDirectory(prefix="dsrepro-")
        self._run_folders: dict[str, Path] = {}

    @property
    def source(self) -> str:
        """This is the script's text, to attach to the report."""
        return Path(self._command[-1]).read_text(encoding="utf-8")

    @property
    def folder(self) -> Path:
        """A script may write here. The folder is deleted with the recordings."""
        return Path(self._temporary.name)

    def watch(self, label: str, flags: Flags, release: str | None = None, **options: Any) -> Finding:
        """Runs the script with these flags, and judges the run. `options` are those of `watch`.

        A flag that is True stands alone, and one that is False or None is left out. A dict, such as a
        DeepSpeed config, is given as a JSON file. A label that is used again names the later run.
        """
        run_folder = Path(tempfile.mkdtemp(dir=self.folder))
        self._run_folders[label] = run_folder
        if self._writes_table:
            flags = {**flags, "table": run_folder / "table.csv"}
        command = [*self._command, *flags_as_arguments(flags, run_folder)]
        with (run_folder / "output.txt").open("a") as output:
            return watch(command, release=release, out=self._recording(label), output=output, **options)

    def compare(self, first: str, second: str) -> Finding:
        """Says where the runs with these labels first part."""
        return compare(self._recording(first), self._recording(second))

    def output(self, label: str) -> str:
        """This is all that the run printed."""
        return (self._run_folder(label) / "output.txt").read_text(encoding="utf-8", errors="replace")

    def table(self, label: str) -> pd.DataFrame:
        """This is what the run wrote to `--table`, indexed by its first column."""
        try:
            return pd.read_csv(self._run_folder(label) / "table.csv", index_col=0)
        except (FileNotFoundError, pd.errors.EmptyDataError):
            printed = self._end_of_output(label)
            raise MachineFault(
                f"{self.name} ended before it had measured anything in '{label}'. {printed}"
            ) from None

    def _end_of_output(self, label: str) -> str:
        """torchrun's own traceback comes last and hides the script's, so it is cut off."""
        script_output, *_ = _TORCHRUNS_REPORT.split(self.output(label))
        return "\n".join(["It printed:", *script_output.splitlines()[-_LINES_QUOTED:]])

    def _run_folder(self, label: str) -> Path:
        if label not in self._run_folders:
            raise unknown(f"run of {self.name}", label, self._run_folders)
        return self._run_folders[label]

    def _recording(self, label: str) -> Path:
        # A slash would make two folders, and PYTHONPATH cannot hold a colon.
        name = label.replace("/", " ").replace(":", " ").strip(". ")[:_LONGEST_NAME]
        return self._run_folder(label) / "recording" / name


def flags_as_arguments(flags: Flags, folder: Path) -> list[str]:
    """Turns flags into command-line arguments. A flag that is a dict is written into `folder` as JSON."""
    words = []
    for flag, value in flags.items():
        if isinstance(value, Mapping):
            path = folder / f"{flag}.json"
            path.write_text(json.dumps(value), encoding="utf-8")
            words.append(f"--{flag}={path}")
        elif value is True:
            words.append(f"--{flag}")
        elif value is not False and value is not None:
            words.append(f"--{flag}={value}")
    return words
