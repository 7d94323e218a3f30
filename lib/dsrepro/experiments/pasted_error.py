"""Looks for a run that raises the pasted error, and then for each single change with which it goes away."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from itertools import islice
from typing import Any

from dsrepro.analysis.causes.suspect import resized
from dsrepro.config.keys import BATCH_KEYS, lookup
from dsrepro.config.recipe import read_recipe
from dsrepro.contract.engines import PLAIN_DEEPSPEED
from dsrepro.experiments.pasted_packages import has_pasted_packages, versions_in
from dsrepro.experiments.runs import attempt
from dsrepro.experiments.triage.complaint import their_error_in
from dsrepro.experiments.triage.trainer_run import DEFAULT_WORKLOAD, STAND_IN
from dsrepro.intake.failures import TRACEBACK
from dsrepro.intake.paste import Paste
from dsrepro.launch.releases.packages import interpreter_with
from dsrepro.launch.releases.pip import NotInstalled
from dsrepro.system.errors import BadInput
from dsrepro.values.record import Record
from dsrepro.values.run import Run

FEW_STEPS = 3
MOST_CHANGES = 40
MOST_CURES = 4
STAGE = "zero_optimization.stage"
# A paste seldom tells of these. The error itself shows whether one matters, so trying them is no guess.
_HABITS: dict[str, dict[str, Any]] = {
    "a frozen layer": {"workload": "traits", "options": {"trait": "frozen"}},
    "a weight that no pass uses": {"workload": "traits", "options": {"trait": "unused"}},
    "tied weights": {"workload": "traits", "options": {"trait": "tied"}},
    "a layer that runs twice": {"workload": "traits", "options": {"trait": "twice-used"}},
    "reentrant checkpointing": {"workload": "habits", "options": {"checkpointing": "reentrant"}},
    "checkpointing that is not reentrant": {
        "workload": "habits",
        "options": {"checkpointing": "non-reentrant"},
    },
    "a dataclass as the model's output": {"workload": "habits", "options": {"returns": "dataclass"}},
    "two forward passes for one backward pass": {"workload": "habits", "options": {"second_pass": True}},
    "two backward passes for one forward pass": {"backward": "twice"},
    "loss.backward() in place of the engine's": {"backward": "loss"},
    "no_sync() between updates": {"backward": "no_sync"},
}
Change = tuple[str, Callable[[], Run]]


@dataclass(frozen=True)
class Met:
    """A run that has raised the pasted error."""

    record: Record
    error: str
    habit: str = ""
    """This is what had to be added to the pasted set-up."""


def meet(record: Record, paste: Paste) -> Met | None:
    """`record` is of the pasted set-up. If that finishes, it is tried with each common habit of a script."""
    if error := their_error_in(record, paste):
        return Met(record, error.values["error"])
    is_our_model = record.run.workload in (DEFAULT_WORKLOAD, STAND_IN)
    if not (record.finished and is_our_model and paste.of_kind(TRACEBACK)):
        return None
    for habit, fields in _HABITS.items():
        with suppress(BadInput):
            plain = {"engine": PLAIN_DEEPSPEED, "workload": DEFAULT_WORKLOAD, "options": {}}
            run = _short(record.run, FEW_STEPS).but(**plain | fields)
            other = attempt(_accumulating(run) if run.backward == "no_sync" else run)
            if error := their_error_in(other, paste):
                return Met(other, error.values["error"], habit)
    return None


def cures(met: Met, paste: Paste) -> list[str]:
    """Each of these changes, alone, lets the run get past its error. Each ends "It goes away with"."""
    run = _short(met.record.run, (met.record.failed_step or 0) + 1)
    # Otherwise every change would seem to help.
    if not their_error_in(attempt(run), paste):
        return []
    changes = [*_other_packages(run, paste), *islice(_other_settings(run), MOST_CHANGES)]
    return list(islice((name for name, change in changes if _finishes(run, change)), MOST_CURES))


def goes_with_our_release(met: Met) -> bool:
    """The other packages stay, since the error may be theirs."""
    run = _short(met.record.run, (met.record.failed_step or 0) + 1)
    return _finishes(run, lambda: run.but(release=None))


def _short(run: Run, steps: int) -> Run:
    return run.but(steps=max(steps, FEW_STEPS, (run.resume_at or 0) + 1), replay=0, streams=False)


def _accumulating(run: Run) -> Run:
    """With no accumulation, there is no micro-batch between two updates."""
    recipe = read_recipe(run.full_config(), run.batch_ranks)[0]
    return run if recipe.accumulation > 1 else resized(run, recipe.micro_batch, 2, run.data_ranks)


def _finishes(run: Run, change: Callable[[], Run]) -> bool:
    with suppress(BadInput, NotInstalled):
        changed = change()
        return changed != run and attempt(changed).finished
    return False


def _other_packages(run: Run, paste: Paste) -> Iterator[Change]:
    theirs = versions_in(paste, run) if has_pasted_packages(run) else {}
    for name, version in theirs.items():
        ours = metadata.version(name)
        if version != ours:
            yield f"{name} {ours} in place of {version}", partial(_with_packages, run, theirs | {name: ours})


def _with_packages(run: Run, versions: dict[str, str]) -> Run:
    is_ours = all(metadata.version(name) == version for name, version in versions.items())
    return run.but(python=None if is_ours else str(interpreter_with(versions)))


def _other_settings(run: Run) -> Iterator[Change]:
    """The narrowest come first, since they say most about the cause."""
    config = dict(run.config)
    zero = config.get("zero_optimization")
    keys = [f"zero_optimization.{key}" for key in zero] if isinstance(zero, dict) else []
    keys += [key for key in config if key not in (*BATCH_KEYS, "zero_optimization")]
    for key in keys:
        if key != STAGE:
            yield f"no {key} in the config", partial(run.with_config, {key: None})
    if run.arguments.get("gradient_checkpointing"):
        arguments = dict(run.arguments) | {"gradient_checkpointing": False}
        yield "no gradient_checkpointing", partial(run.but, arguments=arguments)
    if run.options.get("lora"):
        yield "no LoRA", partial(run.but, options=dict(run.options) | {"lora": 0})
    recipe = read_recipe(run.full_config(), run.batch_ranks)[0]
    if recipe.accumulation > 1:
        yield "no accumulation", partial(resized, run, recipe.micro_batch, 1, run.data_ranks)
    stage = lookup(config, STAGE)
    if isinstance(stage, int) and stage > 0:
        yield f"ZeRO stage {stage - 1}", partial(run.with_config, {STAGE: stage - 1})
