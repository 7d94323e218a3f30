"""`watch` and `compare`: judge someone's own training command from its recording."""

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

from dsrepro.analysis.watching.comparison import compare_findings, with_set_ups
from dsrepro.analysis.watching.costs import with_costs, with_memory, with_time
from dsrepro.analysis.watching.results import results_of
from dsrepro.analysis.watching.verdict import tell_of_stall
from dsrepro.contract.folder import MANIFEST, PRIVATE, RESULTS, Manifest
from dsrepro.display import text_figures
from dsrepro.experiments.replaying import divergence_html
from dsrepro.intake.recordings import open_recording, open_results, rank_files
from dsrepro.launch import command as commands
from dsrepro.launch import setbacks
from dsrepro.launch.command import DEFAULT_SECONDS
from dsrepro.launch.machine import machine_lock
from dsrepro.launch.releases.index import NotInstalled
from dsrepro.launch.releases.install import install
from dsrepro.system.errors import BadInput, MachineFault, writing_to
from dsrepro.system.files import written_whole
from dsrepro.system.wording import spelled_out
from dsrepro.values.finding import Finding
from dsrepro.values.recording import read_journals
from dsrepro.values.release_name import normal_release, short_name
from dsrepro.values.watched import Results, finding_in

Folder = str | PathLike[str]
NOT_TO_ATTACH = (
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
    machine_lock.give_way()
    manifest = record(command, folder, steps, release, output, memory, stall, end_on_stall, warm)
    finding = judged(folder)
    if finding.origin == "machine":
        setbacks.note()
    # The command has had its signals and its time. Ctrl-C or SIGTERM was meant for the caller as well.
    for number in manifest["signals"]:
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            signal.raise_signal(number)
    return finding


def new_folder(out: Folder | None) -> Path:
    folder = _path(out) if out is not None else Path(time.strftime("recording-%Y%m%d-%H%M%S"))
    # Another node's dsrepro may have begun here, but no rank writes before all nodes have joined.
    strangers = [
        path
        for path in folder.glob("[!.]*")
        if not path.name.startswith((Path(MANIFEST).stem + ".", PRIVATE))
    ]
    if rank_files(folder) or rank_files(folder / PRIVATE) or (folder / RESULTS).exists():
        raise BadInput(f"{folder} holds a recording already. Name another folder, or delete that one.")
    if strangers or (folder.exists() and not folder.is_dir()):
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
    if steps is not None and (type(steps) is not int or steps < 1):
        raise BadInput(f"steps must be a positive whole number, not {steps!r}.")
    stall = DEFAULT_SECONDS if stall is None else stall
    if type(stall) not in (int, float) or not 1 <= stall < math.inf:
        raise BadInput(f"stall must be a number of seconds, from 1, not {stall!r:.80}.")
    try:
        installed = None if release is None else install(normal_release(release))
    except NotInstalled as error:
        raise MachineFault(f"DeepSpeed {short_name(release or '')} could not be installed. {error}") from None

    def say_where_ranks_are(manifest: Manifest) -> None:
        said = tell_of_stall(manifest["stall"], read_journals(folder / PRIVATE))
        print(f"dsrepro: {said}", file=output or sys.stderr, flush=True)

    sys.stdout.flush()
    folder = folder.absolute()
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


def judged(folder: Folder) -> Finding:
    return _finding_of(_results_in(_path(folder)))


def _finding_of(results: Results) -> Finding:
    finding = with_time(with_memory(finding_in(results), results), results.measured)
    return replace(finding, draw=divergence_html) if finding.divergence else finding


def _results_in(folder: Path) -> Results:
    """Whoever first judges a finished command replaces the ranks' own files by what may be attached."""
    results = open_results(folder)
    if results:
        return results
    try:
        recording = open_recording(folder)
    except BadInput:
        # Another node's `watch` may just have done so.
        results = open_results(folder)
        if results:
            return results
        raise
    results = results_of(recording)
    is_ours_to_finish = (folder / PRIVATE).is_dir() and os.access(folder, os.W_OK)
    if is_ours_to_finish and commands.is_over(folder, recording.manifest):
        with writing_to(folder), written_whole(folder / RESULTS) as partial:
            partial.write_bytes(gzip.compress(json.dumps(asdict(results)).encode(), mtime=0))
        shutil.rmtree(folder / PRIVATE, ignore_errors=True)
    return open_results(folder) or replace(results, remarks=[*results.remarks, NOT_TO_ATTACH])


def compare(first: Folder, second: Folder | None = None) -> Finding:
    """Where two recordings first part. Given one, the verdict on it."""
    if second is None:
        return judged(first)
    names = [spelled_out(_path(each).resolve().name) for each in (first, second)]
    labels = names if len({*names, "", "setting"}) == 4 else ["the first", "the second"]
    results = {label: _results_in(_path(each)) for label, each in zip(labels, (first, second), strict=True)}
    each = {label: _finding_of(own) for label, own in results.items()}
    with np.errstate(all="ignore"):
        found = with_costs(with_set_ups(compare_findings(each), results))
    if not found.divergence:
        return found
    name, curves = found.curves()
    return replace(
        found, sketch=f"The {name}, by step:\n{text_figures.curves(curves, 'step', name)}", draw=_curves_html
    )


def _curves_html(found: Finding) -> str:
    from dsrepro.display import plots

    return plots.parting(found)._repr_html_()


def _path(folder: Folder) -> Path:
    if not isinstance(folder, str | PathLike) or not str(folder) or "\0" in str(folder):
        raise BadInput(f"A recording is named by its folder, not by {folder!r:.80}.")
    return Path(os.path.expanduser(folder))  # noqa: PTH111
