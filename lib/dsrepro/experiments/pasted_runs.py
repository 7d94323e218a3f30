"""The runs of a pasted set-up: on the reporter's release if that is known, and on the one in this Python."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

from packaging.version import Version

from dsrepro.analysis.causes.suspect import resized
from dsrepro.config.keys import BATCH_KEYS, lookup
from dsrepro.config.recipe import read_recipe
from dsrepro.contract.job import PLAIN_DEEPSPEED
from dsrepro.experiments.checking import check
from dsrepro.experiments.runs import attempt, train
from dsrepro.experiments.triage import reading
from dsrepro.experiments.triage.choice import packages_named
from dsrepro.experiments.triage.complaint import Complaint, run_for, their_error_in
from dsrepro.experiments.triage.setup import DEFAULT_WORKLOAD, STAND_IN, Setup
from dsrepro.intake.failures import TRACEBACK
from dsrepro.intake.paste import Paste
from dsrepro.launch.releases.index import NotInstalled
from dsrepro.launch.releases.install import interpreter_with
from dsrepro.system.cache import cache_folder
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import joined_by_and
from dsrepro.values.finding import Finding
from dsrepro.values.record import Record
from dsrepro.values.release_name import own_release, short_name
from dsrepro.values.run import Run

# MERGED: (was pasted_packages.py) Gives a run through Trainer the reporter's own transformers, peft and
# MERGED: accelerate, where they work here.


def versions_in(paste: Paste, run: Run) -> dict[str, str]:
    """These are the pasted versions of the packages that the run uses."""
    # A build from source has the number of the release that came next.
    named = {name: Version(version).base_version for name, version in packages_named(paste).items()}
    if not run.options.get("lora"):
        named.pop("peft", None)
    return named


def has_pasted_packages(run: Run) -> bool:
    """An interpreter that the user has given lies outside the cache."""
    return Path(run.python or "").is_relative_to(cache_folder("releases"))


def with_their_packages(run: Run, paste: Paste) -> tuple[Run, str]:
    """This also gives a sentence on which versions it has, unless the paste names no others."""
    named = versions_in(paste, run)
    if (
        run.python
        or not run.abilities.trainer
        or all(metadata.version(name) == named[name] for name in named)
    ):
        return run, ""
    listed = joined_by_and([f"{name} {version}" for name, version in named.items()])
    try:
        theirs = run.but(python=str(interpreter_with(named)))
    except NotInstalled as error:
        return run, f"The reporter's {listed} could not be installed, so ours ran. {error}"
    # Without DeepSpeed, only dsrepro's own use of these packages can fail.
    alone = theirs.but(engine="trainer", release=None, steps=1, eval_every=None)
    # Packages that do not fit together fail there too, and that may be just what the reporter met.
    if not train(alone).finished and not their_error_in(attempt(theirs), paste):
        return run, f"The reporter's {listed} do not run here, so ours ran."
    return theirs, f"The first run had {listed}, as pasted or from that source's next release."


# MERGED: (was pasted_runs.py) The runs of a pasted set-up: on the reporter's release if that is known, and
# MERGED: on the one in this Python.


@dataclass(frozen=True)
class PastedRuns:
    named: dict[str, Run] = field(default_factory=dict)
    """These are whole runs by their labels, with the reporter's first. There are none if nothing can run."""
    to_check: list[Run] = field(default_factory=list)
    """These are the same, with what the complaint needs, such as a save and a resume."""
    release: str | None = None
    """This is the reporter's."""
    has_theirs: bool = False
    changes: list[str] = field(default_factory=list)
    """Each sentence says how the runs differ from what was pasted."""

    def beside_pytorch(self) -> dict[str, Run]:
        first = next(iter(self.named.values()))
        return {"PyTorch": first.but(engine="pytorch"), **self.named}


def runs_of(
    paste: Paste, setup: Setup, complaint: Complaint, release: str | None, python: str | None
) -> PastedRuns:
    """`release` and `python` overrule the paste."""
    why_not = ""
    if not release:
        release, why_not = reading.their_release(paste)
    if not setup.run:
        return PastedRuns(release=release, changes=list(filter(None, [*map(str, setup.changes), why_not])))

    # Plain PyTorch cannot follow DeepSpeed's autocast, so whole runs have it off, and must say so.
    without = ", autocast off" if setup.has_autocast else ""
    named = {}
    packages = ""
    has_theirs = bool(release or python)
    is_same_as_ours = False
    if has_theirs:
        theirs, packages = with_their_packages(setup.run_on(release, python), paste)
        named[f"{short_name(theirs.release, python)} (the reporter's){without}"] = theirs
        is_same_as_ours = theirs.release == own_release() and not theirs.python
    elif complaint == "crash":
        # An error is often that of another package, so their versions count even with no release named.
        theirs, packages = with_their_packages(setup.run_on(None), paste)
        if theirs.python:
            named[f"{own_release()} (the reporter's packages){without}"] = theirs
    if not is_same_as_ours:
        named[f"{own_release()}{without}"] = setup.run_on(None)

    to_check = [run_for(complaint, paste, setup.to_check(run)) for run in named.values()]
    changes = list(filter(None, [*map(str, setup.changes), packages, why_not]))
    return PastedRuns(named, to_check, release, has_theirs, changes)


def check_up_to_any_trouble(run: Run) -> Finding:
    """`check` ends after the first steps, and a NaN or a crash may come later."""
    whole = train(run)
    last = whole.non_finite.step if whole.non_finite else whole.failed_step
    return check(run, steps=last) if last else check(run)


# MERGED: (was pasted_error.py) Looks for a run that raises the pasted error, and then for each single
# MERGED: change with which it goes away.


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
