"""Does someone's own training command train as it should, and where do two such runs part?

`watch` runs the command unchanged, with a recorder in each of its ranks, and then judges what they wrote:

    new_folder -> record (launch/command.py) -> judged (analysis/watching) -> Finding

While the command runs, its ranks write into the recording's private folder. Those files hold single elements
of weights and gradients, so the first judging after the command has ended replaces them by one file of
results, which may be attached to an issue. `compare` judges two recordings and holds them against each other.
The command line calls the three steps itself, and notebooks call `watch`.
"""

import gzip
import json
import math
import os
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import IO, Any

import numpy as np

from dsrepro.analysis.watching.comparison import compare_findings, with_set_up_differences
from dsrepro.analysis.watching.costs import with_costs, with_memory, with_time
from dsrepro.analysis.watching.results import results_of
from dsrepro.analysis.watching.verdict import stall_message
from dsrepro.contract.folder import MANIFEST, PRIVATE, RESULTS, Manifest
from dsrepro.display import text_figures
from dsrepro.experiments.replaying import divergence_html
from dsrepro.intake.recordings import open_recording, open_results, rank_files
from dsrepro.launch import command as commands
from dsrepro.launch import setbacks
from dsrepro.launch.command import DEFAULT_STALL_SECONDS
from dsrepro.launch.machine import machine_lock
from dsrepro.launch.releases.index import NotInstalled
from dsrepro.launch.releases.install import install
from dsrepro.system.errors import BadInput, MachineFault, writing_to
from dsrepro.system.files import written_whole
from dsrepro.system.wording import escape_unprintable
from dsrepro.values.finding import Finding
from dsrepro.values.journals import read_journals
from dsrepro.values.release_name import normal_release, short_name
from dsrepro.values.watched import Results, finding_in

Folder = str | PathLike[str]

_NOT_TO_ATTACH = (
    "This folder holds the ranks' own files, with single elements of weights and gradients from which "
    "samples can be worked out. Do not attach it."
)


def watch(
    command: Sequence[Folder] | str,
    *,
    steps: int | None = None,
    release: str | None = None,
    out: Folder | None = None,
    output: IO[Any] | None = None,
    memory: bool = False,
    stall: float | None = None,
    end_on_stall: bool = False,
    warm: bool = True,
) -> Finding:
    """Runs a training command as it is, records it into the folder `out`, and judges that.

    `output` is an open file for what the command prints. `memory` also follows every tensor, which is slow.
    After `stall` seconds without progress it says where each rank is, and with `end_on_stall` ends them.
    On a CPU, a command from `script_command` is forked from a server that has made its imports, unless
    `warm` is off. No other command ever is.
    """
    folder = new_folder(out)
    # A notebook that is built beside others waits here while one of them is timing.
    machine_lock.give_way()
    manifest = record(command, folder, steps, release, output, memory, stall, end_on_stall, warm)
    finding = judge_folder(folder)
    if finding.origin == "machine":
        # A report that rests on this machine's failure must never count as up to date.
        setbacks.note()
    # Signals were passed on to the command while it ran. Ctrl-C or SIGTERM was meant for the caller as well.
    for number in manifest["signals"]:
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            signal.raise_signal(number)
    return finding


def new_folder(out: Folder | None) -> Path:
    """Chooses the folder for a recording, and refuses one that holds anything else. It does not create it."""
    folder = _as_path(out) if out is not None else Path(time.strftime("recording-%Y%m%d-%H%M%S"))
    # Another node's dsrepro may have begun here, but no rank writes before all nodes have joined.
    our_prefixes = (Path(MANIFEST).stem + ".", PRIVATE)
    other_files = [path for path in folder.glob("[!.]*") if not path.name.startswith(our_prefixes)]
    if rank_files(folder) or rank_files(folder / PRIVATE) or (folder / RESULTS).exists():
        raise BadInput(f"{folder} holds a recording already. Name another folder, or delete that one.")
    if other_files or (folder.exists() and not folder.is_dir()):
        raise BadInput(f"A recording needs a new or empty folder, which {folder} is not.")
    return folder


def record(
    command: Sequence[Folder] | str,
    folder: Path,
    steps: int | None,
    release: str | None,
    output: IO[Any] | None,
    memory: bool = False,
    stall: float | None = None,
    end_on_stall: bool = False,
    warm: bool = False,
) -> Manifest:
    """Checks the arguments, which are those of `watch`, and runs the command until it ends."""
    words = _command_words(command)
    if steps is not None and (type(steps) is not int or steps < 1):
        raise BadInput(f"steps must be a positive whole number, not {steps!r}.")
    if stall is None:
        stall = DEFAULT_STALL_SECONDS
    if type(stall) not in (int, float) or not 1 <= stall < math.inf:
        raise BadInput(f"stall must be a number of seconds, from 1, not {stall!r:.80}.")
    installed = None if release is None else _install_release(release)
    folder = folder.absolute()

    def say_where_ranks_are(manifest: Manifest) -> None:
        message = stall_message(manifest["stall"], read_journals(folder / PRIVATE))
        print(f"dsrepro: {message}", file=output or sys.stderr, flush=True)

    # What the caller has printed must come before the command's own output.
    sys.stdout.flush()
    return commands.record(
        words,
        folder,
        steps,
        installed,
        output,
        memory=bool(memory),
        stall=stall,
        ends_on_stall=bool(end_on_stall),
        on_stall=say_where_ranks_are,
        warm=warm,
    )


def _command_words(command: Sequence[Folder] | str) -> list[str]:
    try:
        words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
    except (ValueError, TypeError) as error:
        raise BadInput(
            f"The command must be a list of words, or text that splits into them: {error}."
        ) from None
    if not words or any("\0" in word for word in words):
        raise BadInput(
            "Give the command to watch, as in: dsrepro watch -- torchrun --nproc-per-node 2 train.py"
        )
    return words


def _install_release(release: str) -> Path:
    try:
        return install(normal_release(release))
    except NotInstalled as error:
        raise MachineFault(f"DeepSpeed {short_name(release)} could not be installed. {error}") from None


def judge_folder(folder: Folder) -> Finding:
    """Gives the verdict on the recording in `folder`."""
    return _finding_from(_load_or_judge(_as_path(folder)))


def _load_or_judge(folder: Path) -> Results:
    """Opens the folder's results or, if it has none yet, works them out from the ranks' own files."""
    results = open_results(folder)
    if results:
        return results
    try:
        recording = open_recording(folder)
    except BadInput:
        # Another node's `watch` may just have replaced the ranks' files by the results.
        results = open_results(folder)
        if results:
            return results
        raise
    results = results_of(recording)
    can_replace = (folder / PRIVATE).is_dir() and os.access(folder, os.W_OK)
    if can_replace and commands.is_over(folder, recording.manifest):
        _replace_rank_files(folder, results)
    if saved := open_results(folder):
        return saved
    return replace(results, remarks=[*results.remarks, _NOT_TO_ATTACH])


def _replace_rank_files(folder: Path, results: Results) -> None:
    with writing_to(folder), written_whole(folder / RESULTS) as partial:
        partial.write_bytes(gzip.compress(json.dumps(asdict(results)).encode(), mtime=0))
    # The ranks' files go only once the results are whole, so that one of the two can always be read.
    shutil.rmtree(folder / PRIVATE, ignore_errors=True)


def _finding_from(results: Results) -> Finding:
    finding = finding_in(results)
    finding = with_memory(finding, results)
    finding = with_time(finding, results.measured)
    return replace(finding, draw=divergence_html) if finding.divergence else finding


def compare(first: Folder, second: Folder | None = None) -> Finding:
    """Says where two recordings first part. Given only one, it gives the verdict on that."""
    if second is None:
        return judge_folder(first)
    folders = dict(zip(_labels(first, second), (first, second), strict=True))
    results = {label: _load_or_judge(_as_path(folder)) for label, folder in folders.items()}
    findings = {label: _finding_from(results[label]) for label in results}
    # A run that has blown up holds inf and NaN, of which numpy would warn.
    with np.errstate(all="ignore"):
        comparison = compare_findings(findings)
        comparison = with_set_up_differences(comparison, results)
        comparison = with_costs(comparison)
    if not comparison.divergence:
        return comparison
    quantity, curves = comparison.curves()
    text_figure = f"The {quantity}, by step:\n{text_figures.curves(curves, 'step', quantity)}"
    return replace(comparison, text_figure=text_figure, draw=_curves_html)


def _labels(first: Folder, second: Folder) -> list[str]:
    """Calls two recordings by their folders' names, if those can head two columns of the settings' table."""
    names = [escape_unprintable(_as_path(folder).resolve().name) for folder in (first, second)]
    # The table's first column is "setting".
    are_usable = len(set(names)) == 2 and "" not in names and "setting" not in names
    return names if are_usable else ["the first", "the second"]


def _curves_html(comparison: Finding) -> str:
    from dsrepro import plots

    return plots.parting(comparison)._repr_html_()


def _as_path(folder: Folder) -> Path:
    if not isinstance(folder, str | PathLike) or not str(folder) or "\0" in str(folder):
        raise BadInput(f"A recording is named by its folder, not by {folder!r:.80}.")
    return Path(os.path.expanduser(folder))  # noqa: PTH111
