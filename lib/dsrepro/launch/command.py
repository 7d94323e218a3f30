"""How does `dsrepro watch` run someone's own command, and when does it end it?

`record` copies the recorder into a *start folder*, and puts that first on the command's PYTHONPATH. Every
Python that the command starts then imports the recorder as `sitecustomize`, whichever launcher is between.
The ranks may be on other machines, so they and we talk only through files (see `contract/folder.py`).

While the command runs, `record` passes signals on and has a `StallWatch` look for progress. It ends the
command once every rank has taken the steps that were asked for, or on a stall if that was asked for. How the
command ended goes into the recording's manifest, which is also returned.
"""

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
    WatchOrder,
)
from dsrepro.launch import signals
from dsrepro.launch.machine import devices
from dsrepro.launch.machine.environment import PACKAGE
from dsrepro.launch.stalls import StallWatch
from dsrepro.launch.warm import scripts
from dsrepro.system.cache import cache_folder
from dsrepro.system.errors import BadInput, writing_to
from dsrepro.system.files import write_json

DEFAULT_STALL_SECONDS = 300
"""A stall is reported after this long. That is half of NCCL's time-out, so its watchdog has not yet acted."""
GRACE_SECONDS = 5
POLL_SECONDS = 0.1
# While its command runs, a `watch` touches this file in its start folder. One that is silent was killed.
_RUNNING = "running"
LONGEST_SILENCE_SECONDS = 120
# These packages of ours are copied into the start folder, as the command's Python may not have dsrepro.
_RANKS_NEED = ("worker", "contract", "system")
# Each rank leaves such a file after its last step. The second number is the world size.
_STOPPED_MARK = re.compile(r"\.stopped\d+of(\d+)")


def record(
    command: list[str],
    folder: Path,
    steps: int | None = None,
    release: Path | None = None,
    output: IO[Any] | None = None,
    records: bool = True,
    memory: bool = False,
    stall: float = DEFAULT_STALL_SECONDS,
    ends_on_stall: bool = False,
    on_stall: Callable[[Manifest], None] = lambda manifest: None,
    warm: bool = False,
) -> Manifest:
    """Runs `command`, with its ranks recording into `folder`, and says how it ended.

    `release` is a folder with another DeepSpeed. `output` takes what the command prints, which otherwise goes
    where ours does. `on_stall` is called when no rank has made progress for `stall` seconds. With `warm`, a
    command from `script_command` is forked from a server where that is possible.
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
        variables = _command_variables(start, release)
        # Memory is followed from the first import on, which a fork has behind it.
        script = scripts.script_in(command) if warm and records and not memory else None
        if script:
            with writing_to(folder):
                command = scripts.warm_command(script, start, release, variables) or command
        with signals.started(command, variables, output) as relay:
            _write_manifest(manifest, folder)

            def tell_of_stall() -> None:
                _write_manifest(manifest, folder)  # A scheduler may kill dsrepro along with the hung job.
                on_stall(manifest)

            stall_watch = StallWatch(folder / PRIVATE, manifest, stall, tell_of_stall)

            def is_to_be_ended() -> bool:
                if steps and _all_ranks_stopped(folder):
                    return True
                stall_watch.look(was_signalled=bool(relay.received))
                return ends_on_stall and stall_watch.has_run_out

            _wait_and_note_ending(relay, folder, start, is_to_be_ended, manifest)
            manifest["signals"] = relay.received
            manifest["was_loaded"] = (start / "loaded").exists()
            _write_manifest(manifest, folder)
    return manifest


def _wait_and_note_ending(
    relay: signals.Relay, folder: Path, start: Path, is_to_be_ended: Callable[[], bool], manifest: Manifest
) -> None:
    """Waits until the command and its ranks have ended, or ends them, and puts which in the manifest."""
    if _wait_for_command(relay, start, is_to_be_ended) or _wait_for_ranks(relay, start, is_to_be_ended):
        manifest["ending"] = "stopped" if _all_ranks_stopped(folder) else "stalled"
        _end_all(relay.process, start)
    else:
        manifest["ending"] = "interrupted" if signal.SIGINT in relay.received else "exited"
        manifest["exit_code"] = relay.process.returncode


def new_manifest(start: Path) -> Manifest:
    """The manifest of a command that has not ended yet."""
    return {
        "format": FORMAT,
        "ending": "unknown",
        "exit_code": None,
        "was_loaded": False,
        "sizes": {},
        "watch": start.name,
    }


def _write_manifest(manifest: Manifest, folder: Path) -> None:
    """Errors are ignored, because a full disk must not end someone's training."""
    with suppress(OSError):
        manifest["sizes"] = {
            path.name: path.stat().st_size for path in (folder / PRIVATE).glob("rank*.jsonl.gz")
        }
        write_json(folder / MANIFEST, manifest)


def _command_variables(start: Path, release: Path | None) -> dict[str, str]:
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
    """Makes the folder from which the command's Pythons import the recorder and read `order`.

    It lies inside the recording's `folder`, since that is the one folder which every node must see.
    """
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
            _copy_recorder(start)
            write_json(start / "order.json", order)
            (folder / PRIVATE).mkdir(exist_ok=True)
            # Compiled files would hold this path, and the folder stays behind if dsrepro is killed.
            # A file in the place of each __pycache__ stops Python from writing them.
            for package in {path.parent for path in start.rglob("*.py")}:
                (package / "__pycache__").touch()
        yield start
    finally:
        _clean_up(folder, start, is_new)


def _copy_recorder(start: Path) -> None:
    for part in _RANKS_NEED:
        shutil.copytree(
            PACKAGE / part, start / "dsrepro" / part, ignore=shutil.ignore_patterns("__pycache__")
        )
    shutil.copy(PACKAGE / "__init__.py", start / "dsrepro")
    shutil.copy(PACKAGE / "worker/watching/start.py", start / "sitecustomize.py")


def _clean_up(folder: Path, start: Path, is_new: bool) -> None:
    # A Python that outlives the command may still import the recorder and the patches from there.
    if not _is_still_needed(start):
        shutil.rmtree(start, ignore_errors=True)
    # Each node may have a dsrepro of its own, which has yet to see the marks.
    if not any(folder.glob(f"{START_PREFIX}*")):
        for mark in list(folder.glob(".stopped*")):
            mark.unlink(missing_ok=True)
    if not (folder / MANIFEST).exists() and not any(folder.glob(f"{START_PREFIX}*")):
        # The command could not be started.
        with suppress(OSError):
            (folder / PRIVATE).rmdir()
            if is_new:
                folder.rmdir()


def _wait_for_command(relay: signals.Relay, start: Path, is_to_be_ended: Callable[[], bool]) -> bool:
    """Gives True as soon as the command is to be ended, and False when it has ended by itself."""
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
    """Waits in the same way for ranks that outlive the command, in a shell's background or on another node.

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


def _all_ranks_stopped(folder: Path) -> bool:
    marks = [_STOPPED_MARK.fullmatch(path.name) for path in folder.glob(".stopped*")]
    world_sizes = [int(mark[1]) for mark in marks if mark]
    return bool(world_sizes) and len(world_sizes) >= max(world_sizes)


def _may_still_train(start: Path) -> bool:
    if _is_running(start.parent):
        return True
    pythons = _running_pythons(start)
    if any(start.parent.glob(f"{PRIVATE}/rank*")):
        # Once ranks have shown themselves, other Pythons, such as a TensorBoard, are not waited for.
        return any((start / f"{TRAINING_PREFIX}{python.pid}").exists() for python in pythons)
    return bool(pythons)


def _is_still_needed(start: Path) -> bool:
    """Whether a Python is left after a second, in which helpers such as a resource tracker end."""
    deadline = time.monotonic() + 1
    while _running_pythons(start):
        if time.monotonic() > deadline:
            return True
        time.sleep(POLL_SECONDS)
    return False


def _end_all(process: subprocess.Popen[bytes], start: Path) -> None:
    """Ends the command and all that it started.

    Pythons get SIGKILL, because torchrun would answer SIGTERM with a traceback. Other programs first get
    SIGTERM, which srun needs in order to end its job.
    """
    members = _all_processes(process, start)
    for member in members:
        with suppress(psutil.Error):
            member.send_signal(signal.SIGKILL if _is_python(member) else signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    for member in [*members, *_all_processes(process, start)]:
        with suppress(psutil.Error):
            member.kill()
    process.wait()


def _all_processes(process: subprocess.Popen[bytes], start: Path) -> list[psutil.Process]:
    """The command and all that it has started, parents first."""
    members = []
    with suppress(psutil.Error):
        if process.poll() is None:
            parent = psutil.Process(process.pid)
            members = [parent, *parent.children(recursive=True)]
    return members + [other for other in _processes_using(start) if other not in members]


def _running_pythons(start: Path) -> list[psutil.Process]:
    return [process for process in _processes_using(start) if _is_python(process)]


def _processes_using(start: Path) -> list[psutil.Process]:
    """Finds processes by the start folder in their PYTHONPATH, even those that have left their parent."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if str(start) in process.environ().get("PYTHONPATH", "").split(os.pathsep):
                processes.append(process)
    # The system shows a warm fork with its server's variables, so each leaves a mark with its process id.
    for mark in start.glob(f"{FORKED_PREFIX}*"):
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(mark.name.removeprefix(FORKED_PREFIX))))
    return processes


def _is_python(process: psutil.Process) -> bool:
    try:
        return Path(process.exe()).name.startswith("python")
    except psutil.Error:
        return False
