"""Runs someone's own command with the recorder on its import path, and ends it after the steps asked for."""

import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil

from dsrepro.contract.folder import (
    FORKED_PREFIX,
    FORMAT,
    MANIFEST,
    PRIVATE,
    START_PREFIX,
    TRAINING_PREFIX,
    Manifest,
    Order,
)
from dsrepro.launch import signals, stalls
from dsrepro.launch.machine import devices
from dsrepro.launch.machine.environment import PACKAGE
from dsrepro.launch.warm import scripts
from dsrepro.system.cache import cache_folder
from dsrepro.system.errors import BadInput, writing_to
from dsrepro.system.files import write_json

GRACE_SECONDS = 5
POLL_SECONDS = 0.1
# While its command runs, a `watch` touches this file in its start folder. One that is silent was killed.
_RUNNING = "running"
LONGEST_SILENCE_SECONDS = 120
_RANKS_NEED = ("worker", "contract", "system")
_STOPPED = re.compile(r"\.stopped\d+of(\d+)")


def record(
    command: list[str],
    folder: Path,
    steps: int | None = None,
    release: Path | None = None,
    output: IO[Any] | None = None,
    records: bool = True,
    memory: bool = False,
    stall: float = stalls.DEFAULT_SECONDS,
    ends_on_stall: bool = False,
    on_stall: Callable[[Manifest], None] = lambda manifest: None,
    warm: bool = False,
) -> Manifest:
    """`output` takes what the command prints, which otherwise goes where ours does.

    With `warm`, a command from `script_command` is forked from a server where that is possible.
    """
    # Nobody could stop the ranks of a notebook whose kernel has gone, so they end with it.
    caller = os.getpid() if "ipykernel" in sys.modules else None
    order: Order = {
        "steps": steps,
        "release": release.name if release else None,
        "ends_with": caller,
        "records": records,
        "memory": memory,
        "stall": stall,
        "shared_gpus": devices.shared_gpus(),
    }
    with start_folder(folder, order) as start:
        manifest = new_manifest(start)
        variables = _variables(start, release)
        # Memory is followed from the first import on.
        script = scripts.script_in(command) if warm and records and not memory else None
        if script:
            with writing_to(folder):
                command = scripts.warm_command(script, start, release, variables) or command
        with signals.started(command, variables, output) as relay:
            _write(manifest, folder)

            def tell_of_stall() -> None:
                _write(manifest, folder)  # A scheduler may kill dsrepro along with the hung job.
                on_stall(manifest)

            stall_watch = stalls.StallWatch(folder / PRIVATE, manifest, stall, tell_of_stall)

            def is_to_be_ended() -> bool:
                if steps and _has_stopped(folder):
                    return True
                stall_watch.look(was_signalled=bool(relay.received))
                return ends_on_stall and stall_watch.has_run_out

            if _wait_for_command(relay, start, is_to_be_ended) or _wait_for_ranks(
                relay, start, is_to_be_ended
            ):
                manifest["ending"] = "stopped" if _has_stopped(folder) else "stalled"
                _end_all(relay.process, start)
            else:
                manifest["ending"] = "interrupted" if signal.SIGINT in relay.received else "exited"
                manifest["exit_code"] = relay.process.returncode
            manifest["signals"] = relay.received
            manifest["was_loaded"] = (start / "loaded").exists()
            _write(manifest, folder)
    return manifest


def new_manifest(start: Path) -> Manifest:
    return {
        "format": FORMAT,
        "ending": "unknown",
        "exit_code": None,
        "was_loaded": False,
        "sizes": {},
        "watch": start.name,
    }


def _write(manifest: Manifest, folder: Path) -> None:
    """A full disk must not end someone's training."""
    with suppress(OSError):
        manifest["sizes"] = {
            path.name: path.stat().st_size for path in (folder / PRIVATE).glob("rank*.jsonl.gz")
        }
        write_json(folder / MANIFEST, manifest)


def _variables(start: Path, release: Path | None) -> dict[str, str]:
    imports = [str(start), str(release or ""), os.environ.get("PYTHONPATH")]
    # A command finds the launchers beside dsrepro, unless the PATH has others.
    programs = [os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, imports)),
        "PATH": os.pathsep.join(programs),
    }
    if release:  # A kernel that one release built must not be loaded by another.
        variables["TORCH_EXTENSIONS_DIR"] = str(cache_folder("kernels") / f"{release.name}-watched")
    return variables


@contextmanager
def start_folder(folder: Path, order: Order) -> Iterator[Path]:
    """Inside the recording's, since that is the one folder which every node must see."""
    if os.pathsep in str(folder):
        raise BadInput(f"The folder {folder} has a colon in its path, which PYTHONPATH cannot hold.")
    is_new = not folder.exists()
    try:
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            start = Path(tempfile.mkdtemp(prefix=START_PREFIX, dir=folder))
    except OSError as error:
        raise BadInput(f"Cannot write a recording to {folder}: {error.strerror}.") from None
    try:
        with writing_to(folder):
            for part in _RANKS_NEED:
                shutil.copytree(
                    PACKAGE / part, start / "dsrepro" / part, ignore=shutil.ignore_patterns("__pycache__")
                )
            shutil.copy(PACKAGE / "__init__.py", start / "dsrepro")
            shutil.copy(PACKAGE / "worker/watching/start.py", start / "sitecustomize.py")
            write_json(start / "order.json", order)
            (folder / PRIVATE).mkdir(exist_ok=True)
            # Compiled files would hold this path, and the folder stays behind if dsrepro is killed.
            for package in {path.parent for path in start.rglob("*.py")}:
                (package / "__pycache__").touch()
        yield start
    finally:
        # A Python that outlives the command may still import the recorder and the patches from there.
        if not _is_still_needed(start):
            shutil.rmtree(start, ignore_errors=True)
        # Each node may have a dsrepro of its own, which has yet to see the marks.
        for mark in [] if any(folder.glob(f"{START_PREFIX}*")) else list(folder.glob(".stopped*")):
            mark.unlink(missing_ok=True)
        if not (folder / MANIFEST).exists() and not any(folder.glob(f"{START_PREFIX}*")):
            # The command could not be started.
            with suppress(OSError):
                (folder / PRIVATE).rmdir()
                if is_new:
                    folder.rmdir()


def _wait_for_command(relay: signals.Relay, start: Path, is_to_be_ended: Callable[[], bool]) -> bool:
    """Gives True as soon as it is to be ended, and False when it has ended by itself."""
    touched = -math.inf
    try:
        while relay.process.poll() is None:
            if is_to_be_ended():
                return True
            if time.monotonic() - touched > GRACE_SECONDS:
                touched = time.monotonic()
                with suppress(OSError):
                    (start / _RUNNING).touch()
            relay.pause(POLL_SECONDS)
        return False
    finally:
        with suppress(OSError):
            (start / _RUNNING).unlink()


def _wait_for_ranks(relay: signals.Relay, start: Path, is_to_be_ended: Callable[[], bool]) -> bool:
    """The same for ranks that outlive the command: in a shell's background, or on another node.

    Once the command has failed or the job was signalled, someone is waiting for our exit. Ranks that are
    still busy a little later, perhaps with a checkpoint, are left to go on as they would without us.
    """
    deadline = math.inf
    while not is_to_be_ended():
        if relay.process.returncode or relay.received:
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if time.monotonic() > deadline or not _may_still_train(start):
            return False
        relay.pause(POLL_SECONDS)
    return True


def is_over(folder: Path, manifest: Manifest | None) -> bool:
    """Whether no more steps are awaited. A `watch` that was killed never says so, and then time tells."""
    if manifest and manifest["ending"] != "unknown":
        return not _is_running(folder)
    written = max((path.stat().st_mtime for path in (folder / PRIVATE).iterdir()), default=0)
    return not _is_running(folder) and time.time() - written > LONGEST_SILENCE_SECONDS


def _is_running(folder: Path) -> bool:
    """Whether any node's `watch` is still waiting for its command."""
    for mark in folder.glob(f"{START_PREFIX}*/{_RUNNING}"):
        with suppress(OSError):
            if time.time() - mark.stat().st_mtime < LONGEST_SILENCE_SECONDS:
                return True
    return False


def _may_still_train(start: Path) -> bool:
    if _is_running(start.parent):
        return True
    pythons = _pythons_of(start)
    if any(start.parent.glob(f"{PRIVATE}/rank*")):
        # The others are no ranks, as a TensorBoard in the background is not.
        return any((start / f"{TRAINING_PREFIX}{each.pid}").exists() for each in pythons)
    return bool(pythons)


def _is_still_needed(start: Path) -> bool:
    """Helpers, such as multiprocessing's resource tracker, end a moment after the command."""
    deadline = time.monotonic() + 1
    while _pythons_of(start):
        if time.monotonic() > deadline:
            return True
        time.sleep(POLL_SECONDS)
    return False


def _pythons_of(start: Path) -> list[psutil.Process]:
    return [each for each in _started_with(start) if _is_python(each)]


def _is_python(process: psutil.Process) -> bool:
    try:
        return Path(process.exe()).name.startswith("python")
    except psutil.Error:
        return False


def _has_stopped(folder: Path) -> bool:
    ranks = [int(found[1]) for path in folder.glob(".stopped*") if (found := _STOPPED.fullmatch(path.name))]
    return bool(ranks) and len(ranks) >= max(ranks)


def _end_all(process: subprocess.Popen[bytes], start: Path) -> None:
    """torchrun would answer SIGTERM with a traceback. srun needs it, to end its job."""
    members = _processes_of(process, start)
    for member in members:
        with suppress(psutil.Error):
            member.send_signal(signal.SIGKILL if _is_python(member) else signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    for member in [*members, *_processes_of(process, start)]:
        with suppress(psutil.Error):
            member.kill()
    process.wait()


def _processes_of(process: subprocess.Popen[bytes], start: Path) -> list[psutil.Process]:
    """Parents come first."""
    members = []
    with suppress(psutil.Error):
        if process.poll() is None:
            parent = psutil.Process(process.pid)
            members = [parent, *parent.children(recursive=True)]
    return members + [each for each in _started_with(start) if each not in members]


def _started_with(start: Path) -> list[psutil.Process]:
    """A process that has left its parent is known by the folder in its PYTHONPATH."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if str(start) in process.environ().get("PYTHONPATH", "").split(os.pathsep):
                found.append(process)
    # The system shows a fork with its server's variables.
    for mark in start.glob(f"{FORKED_PREFIX}*"):
        with suppress(psutil.Error):
            found.append(psutil.Process(int(mark.name.removeprefix(FORKED_PREFIX))))
    return found
