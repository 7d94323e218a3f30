"""Runs the most telling checks in a short job on a GPU node. Run again, it goes on where it stopped.

It installs from the pack that DSREPRO_PACK names, so it needs only the standard library itself.
"""

# The docstring above is also this script's `--help`. A job goes as follows:
#
#   main         locks the folder of results, which is the logbook (logbook.py).
#   visit        looks for a GPU, and installs from the pack (install.py).
#   _plan_steps  lists the commands, with the most telling first.
#   Visit        runs those that the logbook has not settled, until the time is up.
#   conclude     writes the summary, and gives the exit code.

import argparse
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

if __name__ == "__main__":
    # dsrepro is not installed yet, so it is imported from the checkout.
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from dsrepro.packing import install
from dsrepro.packing.install import CHECKOUT
from dsrepro.packing.logbook import Logbook, LogbookEntry, StepState
from dsrepro.system.errors import BadInput, PlainError
from dsrepro.system.files import locked
from dsrepro.system.folders import PACK_VARIABLE, Pack, pack_in_use
from dsrepro.worker.lifetime import end_with_parent, kill_session, signal_group

POLL_SECONDS = 0.5
# A command that is interrupted has so long to end its ranks, before it is killed.
GRACE_SECONDS = 10
# Work stops so long before the limit, which leaves that grace and time to write the summary.
RESERVE_SECONDS = 20
# These are the exit codes.
WENT_WRONG = 1
BAD_INPUT = 2
UNFINISHED = 3

_HAS_GPU = "import sys, torch; sys.exit(not torch.cuda.is_available())"

# This is the name under which data/offline.json lists the tests. Its other names are reports.
GPU_TESTS = "test-gpu"
TEST_STEPS = ("pytest, on what only a GPU runs", "pytest, on what both devices run")
# A test has up to two ranks, their servers, and pytest's own worker.
CORES_FOR_A_TEST = 4
MOST_TESTS_AT_ONCE = 4
# A worker in place of a dead one would find other tests left than the rest did, so pytest is started anew.
SIDE_BY_SIDE = ("--dist=loadgroup", "--max-worker-restart=0")
_PYTEST_GOT_THROUGH = (0, 1, 5)  # All passed, some failed, or none was left.
_CONFIG_TO_CHECK = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
    "zero_optimization": {"stage": 2, "overlap_comm": True},
}
_CONFIG_TO_WATCH = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
}


@dataclass(frozen=True)
class VisitStep:
    """One command of a visit. What it writes into the folder `made` is kept in the logbook's archive."""

    name: str
    command: list[str]

    @property
    def runs_tests(self) -> bool:
        """Whether this runs pytest. Each test is then a step too, and this passes if pytest gets through."""
        return self.name in TEST_STEPS

    def outcome(self, code: int, made: Path) -> tuple[StepState, str]:
        """The state and the detail to note, once the command has exited with `code`."""
        good_codes = _PYTEST_GOT_THROUGH if self.runs_tests else (0,)
        if code not in good_codes:
            return StepState.FAILED, f"It exited with {code}. See the log."
        # `report` exits with 0 whatever its verdict.
        for path in made.glob("*/result.json"):
            result = json.loads(path.read_bytes())
            state = StepState.FAILED if result["verdict"] == "cannot_test" else StepState.PASSED
            return state, f"{result['verdict']}: {result['headline']}"
        return StepState.PASSED, ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="A new folder, or that of the visit so far.")
    parser.add_argument(
        "--minutes", type=_positive_minutes, default=9, help="It ends within so many. Default: 9."
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a rehearsal.")
    parser.add_argument("--venv", type=Path, default=CHECKOUT / "build/visit", help="Where to install.")
    parser.add_argument("--again", action="store_true", help="Also repeat what failed or was too slow.")
    arguments = parser.parse_args()
    book = Logbook(arguments.results.absolute())
    try:
        pack = pack_in_use()
        if not pack:
            raise BadInput(f"Set {PACK_VARIABLE} to the folder that `dsrepro pack` made.")
        book.folder.mkdir(parents=True, exist_ok=True)
        with locked(book.folder, wait=False):
            return visit(
                book, pack, arguments.venv.absolute(), arguments.device, arguments.minutes, arguments.again
            )
    except BlockingIOError:
        print(f"Error: Another visit is writing to {book.folder}.", file=sys.stderr)
    except (PlainError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
    return BAD_INPUT


def _positive_minutes(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def visit(book: Logbook, pack: Pack, environment: Path, device: str, minutes: float, again: bool) -> int:
    """Does one job's work, and returns its exit code. With `again`, what went wrong is repeated."""
    book.open_for(device)
    if again:
        reopen_what_went_wrong(book)
    os.environ.update(_environment_variables(pack, device))
    python = environment / "bin/python"
    with tempfile.TemporaryDirectory(prefix="dsrepro-visit-") as work:
        job = Visit(book, Path(work), device, minutes * 60)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, frame: job.stop_now())
        if device == "cuda" and job.prepare("look for a GPU", [sys.executable, "-c", _HAS_GPU]):
            raise BadInput(f"The torch of {sys.executable} sees no GPU. To rehearse, give --device cpu.")
        _install(job, book, pack, environment)
        steps = _plan_steps(python, Path(work), book.folder, device, pack.made_for())
        job.follow(steps)
    return conclude(book, steps, device)


def reopen_what_went_wrong(book: Logbook) -> None:
    """Reopens the steps that failed or were too slow, and the pytest steps through which tests are run."""
    for entry in book.entries().values():
        if entry.went_wrong or entry.step in TEST_STEPS:
            book.note(LogbookEntry(entry.step, StepState.WAITING))


def _environment_variables(pack: Pack, device: str) -> dict[str, str]:
    variables = {PACK_VARIABLE: str(pack.folder), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    if device == "cpu":
        return variables | {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    # Most steps need two ranks, and the node may have only one GPU.
    return variables | {"DSREPRO_RANKS_PER_GPU": os.environ.get("DSREPRO_RANKS_PER_GPU") or "2"}


def conclude(book: Logbook, steps: list[VisitStep], device: str) -> int:
    """Writes the summary, prints its totals, and returns the exit code."""
    print(f"Steps: {book.summarize(device)}. See {book.summary}.")
    entries = book.entries()
    if any(entries[step.name].is_open for step in steps):
        print("Run the same command again to go on.")
        return UNFINISHED
    # What is still open here is a test that pytest never got to.
    return WENT_WRONG if any(entry.went_wrong or entry.is_open for entry in entries.values()) else 0


def _plan_steps(
    python: Path, work: Path, results: Path, device: str, packed: Sequence[str]
) -> list[VisitStep]:
    """The steps, with the most telling first, since a visit may get only one job.

    `packed` has the names that the pack was made for. The commands' configs are written into `work`.
    """
    (work / "checked.json").write_text(json.dumps(_CONFIG_TO_CHECK))
    (work / "watched.json").write_text(json.dumps(_CONFIG_TO_WATCH))
    dsrepro = [str(python), "-m", "dsrepro"]
    check = [*dsrepro, "check", "checked.json", f"--device={device}"]
    watch = [*dsrepro, "watch", "--out=made/recording", "--", *_finetune_command(python)]
    first = [
        VisitStep("doctor", [*dsrepro, "doctor"]),
        VisitStep("check, one rank", [*check, "--ranks=1"]),
        VisitStep("watch", watch),
        # On one GPU, this shows whether NCCL lets two ranks share it, as most later steps need.
        VisitStep("check, two ranks", [*check, "--ranks=2"]),
    ]
    report_flags = [f"--device={_device_for_reports(device)}", "--out=made"]
    reports = [
        VisitStep(f"report {name}", [*dsrepro, "report", name, *report_flags])
        for name in packed
        if name != GPU_TESTS
    ]
    if GPU_TESTS not in packed:
        return [*first, *reports]

    pytest = _pytest_command(python, results, device)
    gpu_only_step, both_devices_step = TEST_STEPS
    only_for_gpus = sorted(map(str, CHECKOUT.glob("tests/test_gpu*.py")))
    others = [str(CHECKOUT / "tests"), *(f"--ignore={path}" for path in only_for_gpus)]
    return [
        *first,
        VisitStep(gpu_only_step, [*pytest, *only_for_gpus]),
        *reports,
        VisitStep(both_devices_step, [*pytest, *others]),
    ]


def _device_for_reports(device: str) -> str:
    """A comparison may need more GPUs than there are. Its report then says that it used the CPU."""
    return "auto" if device == "cuda" else "cpu"


def _finetune_command(python: Path) -> list[str]:
    torchrun = [str(python), "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1"]
    flags = ["--deepspeed=watched.json", "--bf16", "--max_steps=6", "--gradient_accumulation_steps=2"]
    quiet = ["--output_dir=trained", "--save_strategy=no", "--report_to=none", "--disable_tqdm=true"]
    return [*torchrun, str(CHECKOUT / "data/scripts/finetune.py"), *flags, *quiet]


def _pytest_command(python: Path, results: Path, device: str) -> list[str]:
    command = [str(python), "-m", "pytest", "-m", "gpu", "--quiet", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-p", "dsrepro.packing.logged_tests", f"--logbook={results}"]
    cores = len(os.sched_getaffinity(0))
    at_once = min(cores // CORES_FOR_A_TEST, MOST_TESTS_AT_ONCE)
    if at_once > 1:
        command += [f"--numprocesses={at_once}", *SIDE_BY_SIDE]
    return command if device == "cuda" else [*command, "--rehearse"]


class Visit:
    """One job's part of a visit. No step may take over half of it, so each job settles at least one."""

    def __init__(self, book: Logbook, work: Path, device: str, seconds: float) -> None:
        self._book = book
        self._work = work
        self._device = device
        self._deadline = time.monotonic() + seconds - min(RESERVE_SECONDS, seconds / 4)
        self.longest_step = seconds / 2
        self._reopen_interrupted()

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def stop_now(self) -> None:
        self._deadline = 0

    def prepare(self, name: str, command: list[str]) -> int | None:
        """Runs a command that the logbook does not track, since the next job may be on another machine.

        It returns the exit code, or None if the time ran out.
        """
        started = time.monotonic()
        code = self._run(VisitStep(name, command))
        print(f"{name}: {time.monotonic() - started:.0f} s", flush=True)
        return code

    def follow(self, steps: list[VisitStep]) -> None:
        """Runs the steps that are still open, in order, for as long as there is time."""
        known = self._book.entries()
        for step in steps:
            if step.name not in known:
                self._book.note(LogbookEntry(step.name, StepState.WAITING))
        for step in steps:
            # After a test that crashed or was too slow, pytest is started again for the others.
            while self.has_time and self._book.entries()[step.name].is_open:
                self._attempt(step)

    def _attempt(self, step: VisitStep) -> None:
        """Runs the step's command once. The step stays open if it was interrupted or has tests left."""
        book = self._book
        made = self._work / "made"
        shutil.rmtree(made, ignore_errors=True)
        started = time.monotonic()
        settled_before = self._count_settled()
        if not step.runs_tests:
            book.note(LogbookEntry(step.name, StepState.RUNNING))
        code = self._run(step)
        seconds = time.monotonic() - started
        if code is not None:
            must_restart = False
            if step.runs_tests:
                self._fail_running_tests(code)
                # A pytest that settled no test would settle none the next time either.
                must_restart = self._has_open_tests() and self._count_settled() > settled_before
            if not must_restart:
                book.keep(made)
                state, detail = step.outcome(code, made)
                book.note(LogbookEntry(step.name, state, detail, seconds))
        self._reopen_interrupted()
        print(f"{step.name}: {book.entries()[step.name].state}, {seconds:.0f} s", flush=True)
        book.summarize(self._device)

    def _run(self, step: VisitStep) -> int | None:
        """Runs the command into the log. It returns the exit code, or None if it had to be stopped."""
        with self._book.log.open("a") as log:
            print(f"\n=== {step.name}, {time.strftime('%F %T')} ===", file=log, flush=True)
            process = subprocess.Popen(
                step.command,
                cwd=self._work,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=_as_interruptible_child,
            )
        try:
            summarized_size = 0
            while self.has_time and not self._give_up_on_slow_steps():
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(POLL_SECONDS)
                # pytest adds to the logbook as it goes, and the summary keeps up in case the job is killed.
                if summarized_size != self._book.steps.stat().st_size:
                    summarized_size = self._book.steps.stat().st_size
                    self._book.summarize(self._device)
            return None
        finally:
            _end_command(process)

    def _fail_running_tests(self, code: int) -> None:
        """A test that is still running when pytest has exited is taken for what ended it."""
        for test in self._running_entries():
            detail = f"pytest ended in this test, with code {code}."
            self._book.note(LogbookEntry(test.step, StepState.FAILED, detail))

    def _has_open_tests(self) -> bool:
        return any(entry.is_open and entry.is_test for entry in self._book.entries().values())

    def _count_settled(self) -> int:
        return sum(not entry.is_open for entry in self._book.entries().values())

    def _running_entries(self) -> list[LogbookEntry]:
        return [entry for entry in self._book.entries().values() if entry.state == StepState.RUNNING]

    def _give_up_on_slow_steps(self) -> bool:
        """Settles each step that has run for too long, and says whether there was one."""
        slow = [entry for entry in self._running_entries() if time.time() - entry.at > self.longest_step]
        for entry in slow:
            self._book.note(replace(entry, state=StepState.TOO_SLOW, seconds=self.longest_step))
        return bool(slow)

    def _reopen_interrupted(self) -> None:
        for entry in self._running_entries():
            self._book.note(LogbookEntry(entry.step, StepState.WAITING, "It was interrupted."))


def _install(job: Visit, book: Logbook, pack: Pack, environment: Path) -> None:
    """Installs from the pack, unless an earlier job did so with the same Python and wheels.

    Installing again would cost time, and the store would take the packages for new ones and repeat its runs.
    """
    mark = environment / "installed-from.txt"
    wheels = "\n".join([sys.executable, *sorted(path.name for path in pack.wheels.iterdir())])
    if mark.exists() and mark.read_text() == wheels:
        return
    code = job.prepare("install", [sys.executable, install.__file__, str(environment)])
    if code:
        last_line = book.log.read_text(errors="replace").splitlines()[-1]
        raise BadInput(f"{last_line.removeprefix('Error: ')} See {book.log}.")
    if code == 0:
        mark.write_text(wheels)


def _as_interruptible_child() -> None:
    # A shell has its background jobs ignore SIGINT, and their children would inherit that.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    end_with_parent(signal.SIGINT)


def _end_command(process: subprocess.Popen[bytes]) -> None:
    """Interrupts as Ctrl-C does before it kills, so that the command ends its ranks in other sessions."""
    if process.poll() is None:
        signal_group(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    kill_session(process.pid)
    process.wait()


if __name__ == "__main__":
    sys.exit(main())
