"""Runs someone's own command with the recorder on its import path, and ends it after the steps asked for."""

import math
import os
import re
import shutil
import signal
import socket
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
    WatchOrder,
)
from dsrepro.contract.journal import ProcessGroup, Pulse, Stall, beat_seconds
from dsrepro.launch import signals
from dsrepro.launch.machine import devices
from dsrepro.launch.machine.environment import PACKAGE
from dsrepro.launch.warm import scripts
from dsrepro.system.cache import cache_folder
from dsrepro.system.errors import BadInput, writing_to
from dsrepro.system.files import write_json
from dsrepro.values.recording import Journal, read_journals, read_pulses

# MERGED: (was stalls.py) Notices when no rank of a watched command makes progress. It only reads the ranks'
# MERGED: pulses.


DEFAULT_SECONDS = 300
"""That is half of NCCL's time-out, so the ranks are placed before its watchdog ends them."""
# A command that is ended after so long without progress was not stopped in the middle of its work.
STILL_SECONDS = 60
MOST_PAUSES = 8


class StallWatch:
    """It keeps `stall` and `pauses` in the manifest, and calls `on_stall` once for each stall."""

    def __init__(self, folder: Path, manifest: Manifest, limit: float, on_stall: Callable[[], None]) -> None:
        self.has_run_out = False
        self._folder = folder
        self._manifest = manifest
        self._limit = limit
        self._on_stall = on_stall
        self._looked = time.monotonic()
        self._progress: dict[int, tuple[int, bool]] = {}
        self._steps = 0
        self._idle = 0.0

    def look(self, was_signalled: bool) -> None:
        beat = beat_seconds(self._limit)
        passed = time.monotonic() - self._looked
        if passed < beat / 2:
            return
        self._looked += passed
        pulses = read_pulses(self._folder)
        steps = max((pulse["step"] for pulse in pulses.values()), default=0)
        is_frozen = was_signalled and steps == self._steps
        if is_frozen and "stall" in self._manifest:
            return  # What the ranks do as they are ended is no progress, and hides where they were.
        self._steps = steps

        progress = {rank: (pulse["progress"], pulse["has_exited"]) for rank, pulse in pulses.items()}
        if progress != self._progress:
            self._progress = progress
            self._go_on()
        elif any(map(_is_alive, pulses.values())):
            self._idle += min(passed, beat + 1)  # After Ctrl-Z, the clock has run on without any of us.
            self._stand_still(pulses)

    def _go_on(self) -> None:
        stall = self._manifest.pop("stall", None)
        pauses = self._manifest.setdefault("pauses", [])
        if stall and self.has_run_out and len(pauses) < MOST_PAUSES:
            named = map(str, stall["waited_for"] or stall["pulses"])
            first = next((rank for rank in named if rank in stall["pulses"]), None)
            stall["pulses"] = {first: stall["pulses"][first]} if first else {}
            pauses.append(stall)
        self._idle = 0
        self.has_run_out = False

    def _stand_still(self, pulses: dict[int, Pulse]) -> None:
        if self._idle < min(self._limit, STILL_SECONDS):
            return
        if "stall" not in self._manifest:
            ahead, behind = _who_waits(read_journals(self._folder))
            self._manifest["stall"] = Stall(
                seconds=0, waiting=sorted(ahead), waited_for=sorted(behind - ahead), pulses={}
            )
        stall = self._manifest["stall"]
        stall["seconds"] = round(self._idle, 1)
        # The manifest is attached to threads, and a host's name is nobody's business.
        stall["pulses"] = {str(rank): pulse | {"host": "", "process": 0} for rank, pulse in pulses.items()}
        if self._idle >= self._limit and not self.has_run_out:
            self.has_run_out = True
            self._on_stall()


def _who_waits(journals: dict[int, Journal]) -> tuple[set[int], set[int]]:
    """These are the ranks that are ahead of another in some group, and those that are behind."""
    counts: dict[ProcessGroup, dict[int, int]] = {}
    for rank, own in journals.items():
        for group, number in {each.group: each.number for each in own.collectives if each.number}.items():
            counts.setdefault(group, dict.fromkeys(group.members, 0))[rank] = number
    ahead = {rank for own in counts.values() for rank in own if own[rank] > min(own.values())}
    behind = {rank for own in counts.values() for rank in own if own[rank] < max(own.values())}
    pulses = {rank: own.pulse for rank, own in journals.items() if own.pulse}
    joining = {rank for rank, pulse in pulses.items() if pulse["activity"] == "joining"}
    if joining:
        return joining, set(range(pulses[min(joining)]["ranks"])) - joining
    return ahead, behind


def _is_alive(pulse: Pulse) -> bool:
    """A shell script may go on with other work once its ranks have ended."""
    if pulse["host"] != socket.gethostname():
        return not pulse["has_exited"]
    try:
        return psutil.Process(pulse["process"]).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


# MERGED: (was command.py) Runs someone's own command with the recorder on its import path, and ends it
# MERGED: after the steps asked for.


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
    stall: float = DEFAULT_SECONDS,
    ends_on_stall: bool = False,
    on_stall: Callable[[Manifest], None] = lambda manifest: None,
    warm: bool = False,
) -> Manifest:
    """`output` takes what the command prints, which otherwise goes where ours does.

    With `warm`, a command from `script_command` is forked from a server where that is possible.
    """
    # Nobody could stop the ranks of a notebook whose kernel has gone, so they end with it.
    caller = os.getpid() if "ipykernel" in sys.modules else None
    order: WatchOrder = {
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

            stall_watch = StallWatch(folder / PRIVATE, manifest, stall, tell_of_stall)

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
def start_folder(folder: Path, order: WatchOrder) -> Iterator[Path]:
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
