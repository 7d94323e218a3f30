"""The check `ending`: did each rank get to its end?"""

import signal
from dataclasses import dataclass
from enum import Enum, auto

from dsrepro.contract.failure import SCRIPT, Scene
from dsrepro.contract.folder import Manifest
from dsrepro.contract.journal import Pulse, Stall
from dsrepro.contract.weights import Refusal
from dsrepro.values.checks import How, RankEnding, Result
from dsrepro.values.record import Record
from dsrepro.values.recording import RankRecording, Recording

# A process brings these on itself.
_FATAL = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class Kind(Enum):
    FINISHED = auto()
    FINISHED_ON_SIGNAL = auto()
    TOOK_ITS_STEPS = auto()
    CTRL_C = auto()
    INTERRUPTED = auto()
    CUT_OFF = auto()
    KILLED = auto()
    BROKE_OFF_ON_SIGNAL = auto()
    RANKS_BROKE_OFF = auto()
    ABORTED = auto()
    RANK_ABORTED = auto()
    LOST_TOUCH = auto()
    STALLED = auto()
    FAILED = auto()
    RANK_FAILED = auto()
    AT_LOWEST_SCALE = auto()
    OUT_OF_MEMORY = auto()
    RAISED_IN_SCRIPT = auto()
    RAISED_IN_MODEL = auto()
    RAISED_AT_START = auto()
    RAISED_IN_ENGINE = auto()


_RAISED = {
    "loss_scaler": Kind.AT_LOWEST_SCALE,
    "memory": Kind.OUT_OF_MEMORY,
    "script": Kind.RAISED_IN_SCRIPT,
    "model": Kind.RAISED_IN_MODEL,
    "initialize": Kind.RAISED_AT_START,
    "engine": Kind.RAISED_IN_ENGINE,
}
_PASSED = (Kind.FINISHED, Kind.FINISHED_ON_SIGNAL)
_STOPPED_BY_USER = (Kind.TOOK_ITS_STEPS, Kind.CTRL_C)
_CRASHES = (Kind.ABORTED, Kind.RANK_ABORTED, Kind.LOST_TOUCH, Kind.STALLED, Kind.RAISED_IN_ENGINE)
_ORIGINS = {Kind.OUT_OF_MEMORY: "machine", Kind.RAISED_IN_SCRIPT: "your_code"}


@dataclass(frozen=True)
class Ending:
    """How a watched command ended."""

    kind: Kind
    steps: int
    ranks: tuple[int, ...] = ()
    """These are the ranks that it concerns, if it does not concern the whole command."""
    error: str = ""
    """This is a signal, an exit code, the length of a stall, or the class of what was raised."""
    place: str = ""
    scene: Scene | None = None
    refusal: Refusal | None = None

    @property
    def result(self) -> Result:
        if self.kind in _PASSED:
            return "passed"
        return "not_run" if self.kind in (*_STOPPED_BY_USER, Kind.CUT_OFF) else "failed"

    @property
    def verdict(self) -> str | None:
        """This takes the place of a verdict that finds nothing wrong."""
        if self.kind in (*_PASSED, *_STOPPED_BY_USER):
            return None
        if self.kind == Kind.AT_LOWEST_SCALE:
            return "inconclusive"
        return "crashed" if self.kind in _CRASHES else "cannot_test"

    @property
    def origin(self) -> str | None:
        if self.kind == Kind.RAISED_IN_SCRIPT and self.scene and self.scene["raiser"]["package"] != SCRIPT:
            return None  # A front end's own error need not be the script's doing.
        return _ORIGINS.get(self.kind)


def of_command(recording: Recording) -> Ending:
    manifest = recording.manifest
    assert manifest
    steps = max(recording.steps, default=0)
    is_cut_off = any(own.is_cut_off for own in recording.ranks.values())
    if manifest["ending"] == "stopped":
        return Ending(Kind.CUT_OFF if is_cut_off else Kind.TOOK_ITS_STEPS, steps)
    for rank, own in recording.ranks.items():
        # A rank whose collective fails has only lost another.
        for raised in (each for each in own.raised if each["raised_in"] != "collective"):
            kind = _RAISED[raised["raised_in"]]
            # These two are about the whole run, and not about the statement that met them.
            scene = None if kind in (Kind.AT_LOWEST_SCALE, Kind.OUT_OF_MEMORY) else raised.get("scene")
            return Ending(
                kind, steps, (rank,), raised["error"], raised["place"], scene, raised.get("refusal")
            )
    code = manifest["exit_code"] or 0
    stall = stall_of(recording)
    if stall:
        return Ending(Kind.STALLED, steps, error=f"{stall['seconds']:,.0f} s")
    if -code in _FATAL:
        return Ending(Kind.ABORTED, steps, error=_name_of(-code))
    for rank, own in recording.ranks.items():
        if own.fatal_signal:
            return Ending(Kind.RANK_ABORTED, steps, (rank,), own.fatal_signal)
    if manifest["ending"] == "unknown" or is_cut_off:
        return Ending(Kind.CUT_OFF, steps)
    return _without_an_error(recording, manifest, steps)


def stall_of(recording: Recording) -> Stall | None:
    """This is the stall that ended the command. A long last save or upload ends by itself, and is none."""
    manifest = recording.manifest
    if not manifest or manifest["ending"] == "stopped":
        return None
    pulses = [own.pulse for own in recording.journals.values() if own.pulse]
    has_ended_well = manifest["exit_code"] == 0 and all(pulse["has_exited"] for pulse in pulses)
    return None if has_ended_well and not manifest.get("signals") else manifest.get("stall")


def absent_ranks(recording: Recording) -> dict[int, Pulse]:
    """These stood still outside any collective while another gave up waiting in one."""
    issued = {
        rank: {each.group: each.number for each in own.collectives if each.number}
        for rank, own in recording.journals.items()
    }
    failed = [rank for rank, own in recording.ranks.items() if _may_have_timed_out(own)]
    absent = {}
    for rank, own in recording.journals.items():
        # A pulse has calls only if its rank has made no progress since the one before.
        if rank in failed or not own.pulse or not own.pulse["calls"] or not own.collectives:
            continue
        awaited = [each for other in failed for each in issued.get(other, {}).items()]
        if any(rank in group.members and issued[rank].get(group, 0) < number for group, number in awaited):
            absent[rank] = own.pulse
    return absent


def _may_have_timed_out(own: RankRecording) -> bool:
    """NCCL's watchdog aborts the rank, and gloo raises an error."""
    scenes = [each["scene"] for each in own.raised if "scene" in each]
    return own.fatal_signal == "SIGABRT" or any(scene["shows_time_out"] for scene in scenes)


def of_ranks(recording: Recording, ending: Ending) -> list[RankEnding]:
    """A rank may hang before it has a file of its own."""
    ranks = sorted(recording.ranks.keys() | recording.journals.keys())
    return [_of_rank(rank, recording.ranks.get(rank, RankRecording()), ending) for rank in ranks]


def of_our_ranks(record: Record) -> list[RankEnding]:
    """Once one of our own ranks has failed, the others are ended wherever they are."""
    ranks = range(record.job.processes if record.job else 0)
    if record.finished:
        return [RankEnding(rank, "finished", len(record.steps)) for rank in ranks]
    how: How = "raised" if record.raised else "killed" if record.ran_out else "aborted"
    step = None if record.failed_step is None else max(0, record.failed_step - 1)
    return [
        RankEnding(rank, how, step) if rank == record.failed_rank else RankEnding(rank, "unknown", None)
        for rank in ranks
    ]


def _without_an_error(recording: Recording, manifest: Manifest, steps: int) -> Ending:
    """The exit code alone is not enough, since a shell script can end well after its ranks have died."""
    code = manifest["exit_code"] or 0
    signals = manifest.get("signals", [])
    received = " and ".join(map(_name_of, signals))
    unfinished = tuple(rank for rank, own in recording.ranks.items() if own.header and not own.has_exited)
    if recording.could_not_write:
        unfinished = ()  # Then a missing last line says nothing.
    is_clean = code == 0 and not unfinished
    if manifest["ending"] == "interrupted" and not (is_clean and received):
        # Whoever presses Ctrl-C wants the verdict so far. A manifest without signals may be a killed job's.
        is_ctrl_c = signals == [signal.SIGINT] and -code != signal.SIGKILL
        return Ending(Kind.CTRL_C if is_ctrl_c else Kind.INTERRUPTED, steps)
    if code < 0:
        return Ending(Kind.KILLED, steps, error=_name_of(-code))
    if received and not is_clean:
        return Ending(Kind.BROKE_OFF_ON_SIGNAL, steps, error=received)
    if unfinished and not absent_ranks(recording):
        # A launcher ends the other ranks as soon as one has died, so which was first is not known.
        return Ending(Kind.RANKS_BROKE_OFF, steps, unfinished, str(code))
    for rank, own in recording.ranks.items():
        if own.raised:
            return Ending(Kind.LOST_TOUCH, steps, (rank,))
    if code:
        return Ending(Kind.FAILED, steps, error=str(code))
    for rank, own in recording.ranks.items():
        if own.has_failed:
            return Ending(Kind.RANK_FAILED, steps, (rank,))
    return Ending(Kind.FINISHED_ON_SIGNAL if received else Kind.FINISHED, steps, error=received)


def _of_rank(rank: int, own: RankRecording, ending: Ending) -> RankEnding:
    step = max(own.steps, default=0)
    if ending.kind in _STOPPED_BY_USER:
        return RankEnding(rank, "stopped", step)
    if ending.kind == Kind.STALLED:
        return RankEnding(rank, "stalled", step)
    if own.raised:
        return RankEnding(rank, "raised", step, own.raised[0]["error"])
    if own.fatal_signal:
        return RankEnding(rank, "aborted", step, own.fatal_signal)
    if own.has_exited:
        return RankEnding(rank, "failed" if own.has_failed else "finished", step)
    is_killed = ending.kind in (Kind.KILLED, Kind.BROKE_OFF_ON_SIGNAL)
    return RankEnding(rank, "killed", step, ending.error) if is_killed else RankEnding(rank, "unknown", step)


def _name_of(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
