"""The check `ending`: did each rank get to its end?

For a watched command, `command_ending` weighs the ranks' last lines, the exit code, the signals that came and
any stall, and gives one `Ending`. That says whether the check passed, and which verdict replaces an `agrees`.
`rank_endings` then says how each rank ended, and `loop_rank_endings` does the same for our own loop.
"""

import signal
from dataclasses import dataclass
from enum import Enum, auto

from dsrepro.contract.failure import SCRIPT, ErrorState
from dsrepro.contract.folder import Manifest
from dsrepro.contract.journal import Heartbeat, Stall
from dsrepro.contract.weights import Refusal
from dsrepro.values.checks import CheckResult, HowRankEnded, RankEnding
from dsrepro.values.record import Record
from dsrepro.values.recording import RankRecording, Recording

# A process brings these signals on itself.
_FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class EndingKind(Enum):
    """The ways in which a watched command can end."""

    FINISHED = auto()
    FINISHED_ON_SIGNAL = auto()  # It got a signal, and then ended cleanly.
    TOOK_ITS_STEPS = auto()  # We stopped it after the steps that `--steps` asked for.
    CTRL_C = auto()
    INTERRUPTED = auto()  # It got a SIGINT, but may have been killed as well.
    CUT_OFF = auto()  # The recording is incomplete, so how it ended is not known.
    KILLED = auto()
    BROKE_OFF_ON_SIGNAL = auto()  # It got a signal, and then did not end cleanly.
    RANKS_BROKE_OFF = auto()  # Some ranks never wrote their last line.
    ABORTED = auto()  # The command died of one of `_FATAL_SIGNALS`.
    RANK_ABORTED = auto()
    LOST_TOUCH = auto()  # A collective raised an error, and no rank raised one of its own.
    STALLED = auto()
    FAILED = auto()  # Only the exit code shows that anything went wrong.
    RANK_FAILED = auto()  # A rank's exit code shows it, though the command's is 0.
    AT_LOWEST_SCALE = auto()  # DeepSpeed's loss scaler gave up.
    OUT_OF_MEMORY = auto()
    RAISED_IN_SCRIPT = auto()
    RAISED_IN_MODEL = auto()
    RAISED_AT_START = auto()
    RAISED_IN_ENGINE = auto()


_KIND_BY_RAISED_IN = {
    "loss_scaler": EndingKind.AT_LOWEST_SCALE,
    "memory": EndingKind.OUT_OF_MEMORY,
    "script": EndingKind.RAISED_IN_SCRIPT,
    "model": EndingKind.RAISED_IN_MODEL,
    "initialize": EndingKind.RAISED_AT_START,
    "engine": EndingKind.RAISED_IN_ENGINE,
}
_PASSED = (EndingKind.FINISHED, EndingKind.FINISHED_ON_SIGNAL)
_STOPPED_BY_USER = (EndingKind.TOOK_ITS_STEPS, EndingKind.CTRL_C)
_CRASHES = (
    EndingKind.ABORTED,
    EndingKind.RANK_ABORTED,
    EndingKind.LOST_TOUCH,
    EndingKind.STALLED,
    EndingKind.RAISED_IN_ENGINE,
)
_ORIGINS = {EndingKind.OUT_OF_MEMORY: "machine", EndingKind.RAISED_IN_SCRIPT: "your_code"}


@dataclass(frozen=True)
class Ending:
    """How a watched command ended."""

    kind: EndingKind
    steps: int
    """The last step that every rank recorded."""
    ranks: tuple[int, ...] = ()
    """The ranks that it concerns, if it does not concern the whole command."""
    error: str = ""
    """This is a signal, an exit code, the length of a stall, or the class of what was raised."""
    place: str = ""
    """Where the error was raised."""
    scene: ErrorState | None = None
    """What the rank was working on as it raised the error. `raising.py` reads a cause from it."""
    refusal: Refusal | None = None
    """This is set if `load_state_dict` raised the error, over tensors that are empty on one side."""

    @property
    def result(self) -> CheckResult:
        """The result of the check `ending`."""
        if self.kind in _PASSED:
            return "passed"
        return "not_run" if self.kind in (*_STOPPED_BY_USER, EndingKind.CUT_OFF) else "failed"

    @property
    def verdict(self) -> str | None:
        """The verdict that replaces one that finds nothing wrong, or None if that may stand."""
        if self.kind in (*_PASSED, *_STOPPED_BY_USER):
            return None
        if self.kind == EndingKind.AT_LOWEST_SCALE:
            return "inconclusive"
        return "crashed" if self.kind in _CRASHES else "cannot_test"

    @property
    def origin(self) -> str | None:
        """Whose fault it is, where the kind of ending alone shows that."""
        if (
            self.kind == EndingKind.RAISED_IN_SCRIPT
            and self.scene
            and self.scene["raiser"]["package"] != SCRIPT
        ):
            return None  # A front end's own error need not be the script's doing.
        return _ORIGINS.get(self.kind)


def command_ending(recording: Recording) -> Ending:
    """Works out how a watched command ended. One failure sets off others, so the most telling is taken."""
    manifest = recording.manifest
    assert manifest
    steps = max(recording.steps, default=0)
    is_cut_off = any(recorded.is_cut_off for recorded in recording.ranks.values())
    if manifest["ending"] == "stopped":
        return Ending(EndingKind.CUT_OFF if is_cut_off else EndingKind.TOOK_ITS_STEPS, steps)

    by_error = _ending_by_error(recording, steps)
    if by_error:
        return by_error
    stall = stall_of(recording)
    if stall:
        return Ending(EndingKind.STALLED, steps, error=f"{stall['seconds']:,.0f} s")

    # A process that dies of a signal has minus that signal as its exit code.
    code = manifest["exit_code"] or 0
    if -code in _FATAL_SIGNALS:
        return Ending(EndingKind.ABORTED, steps, error=_signal_name(-code))
    for rank, recorded in recording.ranks.items():
        if recorded.fatal_signal:
            return Ending(EndingKind.RANK_ABORTED, steps, ranks=(rank,), error=recorded.fatal_signal)

    if manifest["ending"] == "unknown" or is_cut_off:
        return Ending(EndingKind.CUT_OFF, steps)
    return _ending_by_exit(recording, manifest, steps)


def _ending_by_error(recording: Recording, steps: int) -> Ending | None:
    """Returns the ending for the first rank that raised an error of its own, if any did."""
    for rank, recorded in recording.ranks.items():
        for raised in recorded.raised:
            if raised["raised_in"] == "collective":
                continue  # A rank whose collective fails has only lost another.
            kind = _KIND_BY_RAISED_IN[raised["raised_in"]]
            # These two are about the whole run, and not about the statement that met them.
            scene = (
                None
                if kind in (EndingKind.AT_LOWEST_SCALE, EndingKind.OUT_OF_MEMORY)
                else raised.get("scene")
            )
            return Ending(
                kind,
                steps,
                ranks=(rank,),
                error=raised["error"],
                place=raised["place"],
                scene=scene,
                refusal=raised.get("refusal"),
            )
    return None


def _ending_by_exit(recording: Recording, manifest: Manifest, steps: int) -> Ending:
    """Returns the ending of a command in which nothing crashed or stalled, as far as we saw."""
    code = manifest["exit_code"] or 0
    signals = manifest.get("signals", [])
    signal_names = " and ".join(map(_signal_name, signals))
    # The exit code alone is not enough, since a shell script can end well after its ranks have died.
    unfinished = _unfinished_ranks(recording)
    is_clean = code == 0 and not unfinished

    if manifest["ending"] == "interrupted" and not (is_clean and signals):
        # Whoever presses Ctrl-C wants the verdict so far. A manifest without signals may be a killed job's.
        is_ctrl_c = signals == [signal.SIGINT] and -code != signal.SIGKILL
        return Ending(EndingKind.CTRL_C if is_ctrl_c else EndingKind.INTERRUPTED, steps)
    if code < 0:
        return Ending(EndingKind.KILLED, steps, error=_signal_name(-code))
    if signals and not is_clean:
        return Ending(EndingKind.BROKE_OFF_ON_SIGNAL, steps, error=signal_names)

    if unfinished and not absent_ranks(recording):
        # A launcher ends the other ranks as soon as one has died, so which was first is not known.
        return Ending(EndingKind.RANKS_BROKE_OFF, steps, ranks=unfinished, error=str(code))
    # Any error that is left at this point was raised in a collective.
    for rank, recorded in recording.ranks.items():
        if recorded.raised:
            return Ending(EndingKind.LOST_TOUCH, steps, ranks=(rank,))

    if code:
        return Ending(EndingKind.FAILED, steps, error=str(code))
    for rank, recorded in recording.ranks.items():
        if recorded.has_failed:
            return Ending(EndingKind.RANK_FAILED, steps, ranks=(rank,))
    return Ending(
        EndingKind.FINISHED_ON_SIGNAL if signals else EndingKind.FINISHED, steps, error=signal_names
    )


def _unfinished_ranks(recording: Recording) -> tuple[int, ...]:
    """Returns the ranks that began to train, and never wrote the line that says that they ended."""
    if recording.could_not_write:
        return ()  # Then a missing last line says nothing.
    return tuple(
        rank for rank, recorded in recording.ranks.items() if recorded.header and not recorded.has_exited
    )


def stall_of(recording: Recording) -> Stall | None:
    """Returns the stall that ended the command, if one did."""
    manifest = recording.manifest
    if not manifest or manifest["ending"] == "stopped":
        return None
    pulses = [journal.pulse for journal in recording.journals.values() if journal.pulse]
    has_ended_well = manifest["exit_code"] == 0 and all(pulse["has_exited"] for pulse in pulses)
    if has_ended_well and not manifest.get("signals"):
        return None  # A long last save or upload looks like a stall, but ends by itself.
    return manifest.get("stall")


def absent_ranks(recording: Recording) -> dict[int, Heartbeat]:
    """Returns the ranks that stood still outside any collective while another gave up waiting in one."""
    # By rank and group, this is the number of the latest collective that was issued.
    latest = {}
    for rank, journal in recording.journals.items():
        latest[rank] = {issued.group: issued.number for issued in journal.collectives if issued.number}
    timed_out = [rank for rank, recorded in recording.ranks.items() if _may_have_timed_out(recorded)]
    awaited = [group_and_number for rank in timed_out for group_and_number in latest.get(rank, {}).items()]

    absent = {}
    for rank, journal in recording.journals.items():
        # A pulse has calls only if its rank has made no progress since the one before.
        if rank in timed_out or not journal.pulse or not journal.pulse["calls"] or not journal.collectives:
            continue
        if any(rank in group.members and latest[rank].get(group, 0) < number for group, number in awaited):
            absent[rank] = journal.pulse
    return absent


def _may_have_timed_out(recorded: RankRecording) -> bool:
    """When a collective times out, NCCL's watchdog aborts the rank, and gloo raises an error."""
    scenes = [raised["scene"] for raised in recorded.raised if "scene" in raised]
    return recorded.fatal_signal == "SIGABRT" or any(scene["shows_time_out"] for scene in scenes)


def rank_endings(recording: Recording, ending: Ending) -> list[RankEnding]:
    """Says how each rank of a watched command ended, given how the command did."""
    # A rank that hangs early may have a journal and nothing else.
    ranks = sorted(recording.ranks.keys() | recording.journals.keys())
    return [_rank_ending(rank, recording.ranks.get(rank, RankRecording()), ending) for rank in ranks]


def _rank_ending(rank: int, recorded: RankRecording, ending: Ending) -> RankEnding:
    step = max(recorded.steps, default=0)
    if ending.kind in _STOPPED_BY_USER:
        return RankEnding(rank, "stopped", step)
    if ending.kind == EndingKind.STALLED:
        return RankEnding(rank, "stalled", step)
    if recorded.raised:
        return RankEnding(rank, "raised", step, recorded.raised[0]["error"])
    if recorded.fatal_signal:
        return RankEnding(rank, "aborted", step, recorded.fatal_signal)
    if recorded.has_exited:
        return RankEnding(rank, "failed" if recorded.has_failed else "finished", step)
    if ending.kind in (EndingKind.KILLED, EndingKind.BROKE_OFF_ON_SIGNAL):
        return RankEnding(rank, "killed", step, ending.error)
    return RankEnding(rank, "unknown", step)


def loop_rank_endings(record: Record) -> list[RankEnding]:
    """Says how each rank of our own loop ended."""
    ranks = range(record.job.processes if record.job else 0)
    if record.finished:
        return [RankEnding(rank, "finished", len(record.steps)) for rank in ranks]

    how: HowRankEnded
    if record.raised:
        how = "raised"
    elif record.ran_out:
        how = "killed"
    else:
        how = "aborted"
    whole_steps = None if record.failed_step is None else max(0, record.failed_step - 1)
    # Once one rank has failed, we end the others wherever they are.
    return [
        RankEnding(rank, how, whole_steps)
        if rank == record.failed_rank
        else RankEnding(rank, "unknown", None)
        for rank in ranks
    ]


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
