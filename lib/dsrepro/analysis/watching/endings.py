"""How a watched command ended, and what that leaves to be said."""

import signal
from dataclasses import dataclass

from dsrepro.system.wording import counted
from dsrepro.values.watched import Recording

_UNKNOWN = "Nothing was run again, so it is not known whose fault that is."
# A process brings these on itself.
_FATAL = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


@dataclass(frozen=True)
class Ending:
    sentence: str
    verdict: str | None = None
    """In place of one that finds nothing wrong."""
    origin: str | None = None


def ending_of(recording: Recording) -> Ending | None:
    """None if the command ran to its end, or to the steps that were asked for."""
    manifest, steps = recording.manifest, max(recording.steps, default=0)
    when = f"after {counted(steps, 'step')}" if steps else "before its first update"
    # A rank whose collective fails has only lost another.
    errors = [
        (rank, each)
        for rank, own in recording.ranks.items()
        for each in own.raised
        if each["raised_in"] != "collective"
    ]
    if errors and manifest["ending"] != "stopped":
        rank, raised = errors[0]
        said = f"Rank {rank} raised {raised['error']} {when}"
        return {
            "loss_scaler": Ending(f"DeepSpeed gave up {when}, at its lowest loss scale.", "inconclusive"),
            "memory": Ending(f"Rank {rank} ran out of memory {when}.", "cannot_test", "machine"),
            "script": Ending(f"{said}, outside DeepSpeed.", "cannot_test", "your_code"),
            "model": Ending(f"{said}, in code that DeepSpeed called. {_UNKNOWN}", "cannot_test"),
            "initialize": Ending(f"{said}, in {raised['place']}. {_UNKNOWN}", "cannot_test"),
            "engine": Ending(f"{said}, in {raised['place']}. {_UNKNOWN}", "crashed"),
        }[raised["raised_in"]]
    if manifest["ending"] == "stopped":
        is_cut_off = any(own.is_cut_off for own in recording.ranks.values())
        return Ending(f"The recording breaks off {when}.", "cannot_test") if is_cut_off else None
    return _without_an_error(recording, when)


def _without_an_error(recording: Recording, when: str) -> Ending | None:
    """The exit code alone is not enough, since a shell script can end well after its ranks have died."""
    manifest = recording.manifest
    ranks = recording.ranks
    code = manifest["exit_code"] or 0
    received = " and ".join(map(_name_of, manifest.get("signals", [])))
    unfinished = [rank for rank, own in ranks.items() if own.header and not own.has_exited]
    if recording.could_not_write:
        unfinished = []  # Then a missing last line says nothing.
    is_clean = code == 0 and not unfinished
    if -code in _FATAL:
        return Ending(f"The command failed {when}, with {_name_of(-code)}. {_UNKNOWN}", "cannot_test")
    if manifest["ending"] == "unknown" or any(own.is_cut_off for own in ranks.values()):
        return Ending(
            f"The recording breaks off {when}, so how the command ended is not known.", "cannot_test"
        )
    if manifest["ending"] == "interrupted" and not (is_clean and received):
        # Whoever presses Ctrl-C wants the verdict so far. A manifest without signals may be a killed job's.
        is_ctrl_c = received == "SIGINT" and -code != signal.SIGKILL
        said = f"The command was interrupted, and the recording breaks off {when}."
        return Ending(said, None if is_ctrl_c else "cannot_test")
    if code < 0:
        return Ending(f"The command was killed by {_name_of(-code)} {when}.", "cannot_test")
    if received and not is_clean:
        return Ending(f"The command got {received}, and broke off {when}.", "cannot_test")
    if unfinished:
        # A launcher ends the other ranks as soon as one has died, so which was first is not known.
        who = f"Rank {unfinished[0]}" if len(unfinished) == 1 else counted(len(unfinished), "rank")
        said = f"{who} broke off {when}, as when a process is killed or aborts."
        return Ending(f"{said} The command exited with code {code}. {_UNKNOWN}", "cannot_test")
    for rank, own in ranks.items():
        if own.raised:
            return Ending(f"Rank {rank} lost touch with the others {when}. {_UNKNOWN}", "cannot_test")
    if code:
        return Ending(f"The command failed {when}, with code {code}. {_UNKNOWN}", "cannot_test")
    for rank, own in ranks.items():
        if own.has_failed:
            return Ending(f"Rank {rank} failed {when}, though the command did not. {_UNKNOWN}", "cannot_test")
    return Ending(f"The command got {received}, and ended by itself {when}.") if received else None


def _name_of(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def why_empty(recording: Recording, ending: Ending | None) -> str:
    """For a recording in which no step is whole."""
    written = [rank for rank, own in recording.ranks.items() if own.header]
    if written and not recording.headers:
        ranks = max(own.header["ranks"] for own in recording.ranks.values() if own.header)
        return (
            f"Only {len(written)} of {ranks} ranks left a recording. Every node must see the folder, and be "
            "handed PYTHONPATH."
        )
    manifest = recording.manifest
    if not manifest["was_loaded"] and not recording.ranks and manifest["ending"] == "exited":
        return (
            "The command never trains, as far as dsrepro can see: none of its processes loaded the recorder. "
            "That takes Python, with the PYTHONPATH that it was given and without -E, -I or -S."
        )
    if ending:
        return ""  # It might have trained, had it gone on.
    return (
        "The command never trains: no backward pass was followed by an optimizer's step, in Python 3.10 or "
        "newer."
    )
