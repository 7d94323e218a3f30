"""How did a watched command end, and what does its script do that its author should know?

These are the sentences that only `watch` needs, since our own loop has no script to remark on.
`analysis/watching/verdict.py` puts them into the summary and the notes. None of them decides a verdict.
"""

from collections.abc import Iterator
from itertools import pairwise

from dsrepro.analysis.judge.checks import update
from dsrepro.analysis.judge.checks.ending import Ending, EndingKind
from dsrepro.analysis.judge.joined import JoinedRun
from dsrepro.analysis.judge.setup import precision_of
from dsrepro.system.wording import counted
from dsrepro.values.recording import Recording

NOTHING_TRAINS = (
    "Nothing trains: the optimizer takes its steps, but none of its weights has a gradient. Unfreeze some, "
    "and build the optimizer from the model that is called."
)
NO_STEP_OF_ANOTHER = "an optimizer whose weights get gradients, and which takes no step"
_UNKNOWN = "Nothing was run again, so it is not known whose fault that is."
_ENDINGS = {
    EndingKind.FINISHED: "Every rank got to its end, {when}.",
    EndingKind.FINISHED_ON_SIGNAL: "The command got {error}, and ended by itself {when}.",
    EndingKind.TOOK_ITS_STEPS: "The command was ended {when}, as was asked.",
    EndingKind.CTRL_C: "The command was interrupted, and the recording breaks off {when}.",
    EndingKind.INTERRUPTED: "The command was interrupted, and the recording breaks off {when}.",
    EndingKind.CUT_OFF: "The recording breaks off {when}, so how the command ended is not known.",
    EndingKind.KILLED: "The command was killed by {error} {when}.",
    EndingKind.BROKE_OFF_ON_SIGNAL: "The command got {error}, and broke off {when}.",
    EndingKind.RANKS_BROKE_OFF: (
        "{who} broke off {when}, as when a process is killed. The command exited with code {error}. {unknown}"
    ),
    EndingKind.ABORTED: "The command failed {when}, with {error}. {unknown}",
    EndingKind.RANK_ABORTED: "{who} aborted {when}, with {error}. {unknown}",
    EndingKind.LOST_TOUCH: "{who} lost touch with the others {when}. {unknown}",
    EndingKind.STALLED: "The run stalled {when}: no rank made progress for {error}.",
    EndingKind.FAILED: "The command failed {when}, with code {error}. {unknown}",
    EndingKind.RANK_FAILED: "{who} failed {when}, though the command did not. {unknown}",
    EndingKind.AT_LOWEST_SCALE: "DeepSpeed gave up {when}, at its lowest loss scale.",
    EndingKind.OUT_OF_MEMORY: "{who} ran out of memory {when}.",
    EndingKind.RAISED_IN_SCRIPT: "{who} raised {error} {when}, outside DeepSpeed.",
    EndingKind.RAISED_IN_MODEL: "{who} raised {error} {when}, in code that DeepSpeed called. {unknown}",
    EndingKind.RAISED_AT_START: "{who} raised {error} {when}, in {place}. {unknown}",
    EndingKind.RAISED_IN_ENGINE: "{who} raised {error} {when}, in {place}. {unknown}",
}


def describe_ending(ending: Ending, is_explained: bool) -> str:
    """`is_explained` says that the caller goes on to name the cause, so the fault is not called unknown."""
    who = f"Rank {ending.ranks[0]}" if len(ending.ranks) == 1 else counted(len(ending.ranks), "rank")
    when = f"after {counted(ending.steps, 'step')}" if ending.steps else "before its first update"
    unknown = "" if is_explained else _UNKNOWN
    template = _ENDINGS[ending.kind]
    return template.format(
        who=who, when=when, error=ending.error, place=ending.place, unknown=unknown
    ).strip()


def why_empty(recording: Recording, ending: Ending) -> str:
    """Says why a recording has no whole step, or nothing if the way in which the command ended says it."""
    assert recording.manifest
    headers = [rank.header for rank in recording.ranks.values() if rank.header]
    if headers and not recording.headers:
        expected = max(header["ranks"] for header in headers)
        return (
            f"Only {len(headers)} of {expected} ranks left a "
            "recording. Every node must see the folder, and be handed PYTHONPATH."
        )
    has_no_recorder = not recording.manifest["was_loaded"] and not recording.ranks
    if has_no_recorder and recording.manifest["ending"] == "exited":
        return (
            "The command never trains, as far as dsrepro can see: none of its processes loaded the recorder. "
            "That takes Python, with the PYTHONPATH that it was given and without -E, -I or -S."
        )
    if ending.kind not in (EndingKind.FINISHED, EndingKind.TOOK_ITS_STEPS):
        return ""  # It might have trained, had it gone on.
    if headers:
        return "Backward passes ran, and the optimizer took no step. An update by hand beside it is not seen."
    return (
        "The command never trains, as far as dsrepro can see: no backward pass was followed by an update, in "
        "Python 3.10 or newer. An update from torch.autograd.grad or torch.func is not seen."
    )


def hints(run: JoinedRun) -> Iterator[str]:
    """Yields a note for each thing that the script does which is unusual, but may well be meant."""
    recording = run.recording
    assert recording.script
    if recording.steps_with("overruns"):
        yield (
            "A step has more backward passes than the config's accumulation. Some releases then keep only "
            "the last; set gradient_accumulation_steps, or call engine.set_gradient_accumulation_boundary."
        )
    yield from _hints_on_schedule(recording)
    if run.header["engine"] == "deepspeed":
        yield from _hints_on_changed_settings(recording)
    else:
        yield from _hints_without_deepspeed(recording)
    if run.setup.torch_optimizer and recording.script["early_steps"]:
        yield "DeepSpeed steps the optimizer on zero gradients as it starts, which may change its state."

    master_precision = precision_of(run.header["master_type"])
    if master_precision != "fp32":
        yield (
            f"The weights are updated in {master_precision} with no fp32 copy, "
            "which rounds small updates away. The update is judged only to that precision."
        )

    details = [rows[0]["detail"] for rows in recording.steps.values()]
    frozen_for_a_time = [detail["paused"][0] for detail in details if detail and detail["paused"]]
    if frozen_for_a_time and run.header["settings"].get("ZeRO stage"):
        yield (
            f"ZeRO counts the steps in which {frozen_for_a_time[0]} is frozen, and plain PyTorch would not. "
            "So once it is unfrozen, Adam corrects its bias less. The update was judged by ZeRO's count."
        )


def _hints_on_schedule(recording: Recording) -> Iterator[str]:
    assert recording.script
    steps = recording.steps_with("sets_learning_rate")
    if steps and recording.script["scheduler_of_config"]:
        yield f"From step {steps[0]} the script sets the learning rate, so the schedule was not judged."
    # A scheduler that is stepped twice fails the check `update`, and needs no note as well.
    steps = recording.steps_with("steps_scheduler")
    if steps and not update.stepped_twice_from(recording):
        yield f"The script moves the engine's scheduler before step {steps[0]}, so it is not judged."


def _hints_on_changed_settings(recording: Recording) -> Iterator[str]:
    """Names the first setting of the optimizer that changed between the engine's start and its first step."""
    script = recording.script
    detail = recording.steps[1][0]["detail"]
    if not script or not detail or detail["was_loaded"]:
        return
    for started, used in zip(script["started"], detail["groups"], strict=False):
        # A warm-up of the script's own begins by changing the learning rate.
        for key in sorted(started.keys() & used.keys() - {"lr"}):
            if started[key] != used[key]:
                yield (
                    f"The script changes the optimizer's {key} from {started[key]} to {used[key]} once the "
                    "engine is built. The update was judged by the new value."
                )
                return


def _hints_without_deepspeed(recording: Recording) -> Iterator[str]:
    zeroing_steps = recording.steps_with("zeroes_gradients")
    # With several optimizers it is right to clear what another one's backward pass has left.
    if zeroing_steps and not recording.has_several_optimizers:
        yield (
            f"In step {zeroing_steps[0]} the script zeroes the gradients after a backward pass, which then "
            "counts for nothing."
        )
    paces = _scheduler_paces(recording)
    # This is no fault, since accelerate steps a scheduler once for each rank on purpose.
    if len(paces) == 1 and max(paces) > 1:
        yield f"The scheduler moves {max(paces)} steps for each update. Its length must allow for that."


def _scheduler_paces(recording: Recording) -> set[int]:
    """Returns each distance that rank 0's scheduler was seen to move from one update to the next."""
    paces = set()
    for (step, passes), (next_step, next_passes) in pairwise(recording.passes.items()):
        _, position = passes[0]["schedule_positions"]
        _, next_position = next_passes[0]["schedule_positions"]
        if next_step == step + 1 and position is not None and next_position is not None:
            paces.add(next_position - position)
    return paces
