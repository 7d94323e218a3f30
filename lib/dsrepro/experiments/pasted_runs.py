"""Which runs does triage make of a pasted set-up, and does one of them raise the pasted error?

`runs_of` puts the set-up on the reporter's release, with their transformers, peft and accelerate where those
work here, and on the release in this Python. The notebook checks each of those runs.

For a crash, complaints.py goes on from there. `find_their_error` looks for a run that raises the pasted
error, and `cures` for each single change with which that error goes away.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import Version

from dsrepro.analysis.causes.suspect import resized
from dsrepro.config.keys import BATCH_KEYS, lookup
from dsrepro.config.recipe import read_recipe
from dsrepro.contract.job import PLAIN_DEEPSPEED, Recipe
from dsrepro.experiments.checking import check
from dsrepro.experiments.runs import attempt, train
from dsrepro.experiments.triage import reading
from dsrepro.experiments.triage.choice import packages_named
from dsrepro.experiments.triage.complaint import Complaint, run_for, their_error_in
from dsrepro.experiments.triage.setup import Setup
from dsrepro.experiments.triage.small_run import DEFAULT_WORKLOAD, TRAINER_WORKLOAD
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

_FEWEST_STEPS = 3
# Each change that is tried costs a run.
_MOST_CHANGES = 40
_MOST_CURES = 4
_STAGE = "zero_optimization.stage"
# Scripts often do these things, and a paste seldom tells of them. Each comes with the fields of a run that
# does it. The error itself shows whether one matters, so trying them is no guess.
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


@dataclass(frozen=True)
class PastedRuns:
    """The runs of a pasted set-up. There are none if nothing can run."""

    named: dict[str, Run] = field(default_factory=dict)
    """These are whole runs by their labels, with the reporter's first."""
    to_check: list[Run] = field(default_factory=list)
    """These are the same, with what the complaint needs, such as a save and a resume."""
    release: str | None = None
    """This is the reporter's release."""
    has_theirs: bool = False
    """Whether the first run is on the reporter's release or interpreter."""
    changes: list[str] = field(default_factory=list)
    """Each sentence says how the runs differ from what was pasted."""

    def beside_pytorch(self) -> dict[str, Run]:
        """Returns the whole runs, after one in which plain PyTorch follows the same config."""
        first = next(iter(self.named.values()))
        return {"PyTorch": first.but(engine="pytorch"), **self.named}


def runs_of(
    paste: Paste, setup: Setup, complaint: Complaint, release: str | None, python: str | None
) -> PastedRuns:
    """Puts the set-up on the reporter's release and on ours. `release` and `python` overrule the paste."""
    release_note = ""
    if not release:
        release, release_note = reading.their_release(paste)
    if not setup.run:
        return PastedRuns(release=release, changes=_list_changes(setup, release_note))

    # Plain PyTorch cannot follow DeepSpeed's autocast, so whole runs have it off, and must say so.
    suffix = ", autocast off" if setup.has_autocast else ""
    named = {}
    packages_note = ""
    has_theirs = bool(release or python)
    is_same_as_ours = False
    if has_theirs:
        theirs, packages_note = _use_their_packages(setup.run_on(release, python), paste)
        named[f"{short_name(theirs.release, python)} (the reporter's){suffix}"] = theirs
        is_same_as_ours = theirs.release == own_release() and not theirs.python
    elif complaint == "crash":
        # An error is often that of another package, so their versions count even with no release named.
        theirs, packages_note = _use_their_packages(setup.run_on(release=None), paste)
        if theirs.python:
            named[f"{own_release()} (the reporter's packages){suffix}"] = theirs
    if not is_same_as_ours:
        named[f"{own_release()}{suffix}"] = setup.run_on(release=None)

    to_check = [run_for(complaint, paste, setup.to_check(run)) for run in named.values()]
    # The changes are listed last, because `run_on` and `to_check` can add to them.
    changes = _list_changes(setup, packages_note, release_note)
    return PastedRuns(named, to_check, release, has_theirs, changes)


def _list_changes(setup: Setup, *notes: str) -> list[str]:
    sentences = [*map(str, setup.changes), *notes]
    return [sentence for sentence in sentences if sentence]


def _use_their_packages(run: Run, paste: Paste) -> tuple[Run, str]:
    """Gives a run through Trainer the reporter's transformers, peft and accelerate, where they work here.

    The sentence that comes with the run says which versions it has. It is empty if none had to be tried.
    """
    versions = _pasted_versions(paste, run)
    if run.python or not run.abilities.trainer or _are_installed_here(versions):
        return run, ""
    listed = joined_by_and([f"{name} {version}" for name, version in versions.items()])
    try:
        theirs = run.but(python=str(interpreter_with(versions)))
    except NotInstalled as error:
        return run, f"The reporter's {listed} could not be installed, so ours ran. {error}"
    # Without DeepSpeed, only dsrepro's own use of these packages can fail.
    without_deepspeed = theirs.but(engine="trainer", release=None, steps=1, eval_every=None)
    # Packages that do not fit together fail there too, and that may be just what the reporter met.
    if not train(without_deepspeed).finished and not their_error_in(attempt(theirs), paste):
        return run, f"The reporter's {listed} do not run here, so ours ran."
    return theirs, f"The first run had {listed}, as pasted or from that source's next release."


def _pasted_versions(paste: Paste, run: Run) -> dict[str, str]:
    """Returns the pasted versions of the packages that the run uses."""
    # A build from source has the number of the release that came next.
    versions = {name: Version(version).base_version for name, version in packages_named(paste).items()}
    if not run.options.get("lora"):
        versions.pop("peft", None)
    return versions


def _are_installed_here(versions: dict[str, str]) -> bool:
    return all(metadata.version(name) == version for name, version in versions.items())


def check_up_to_any_trouble(run: Run) -> Finding:
    """Checks the run up to its first NaN or crash, which may come after the steps that `check` looks at."""
    record = train(run)
    troubled_step = record.non_finite.step if record.non_finite else record.failed_step
    return check(run, steps=troubled_step) if troubled_step else check(run)


@dataclass(frozen=True)
class RaisedError:
    """The pasted error, as one of our runs has raised it."""

    record: Record
    error: str
    """This is the name of the error's class."""
    habit: str = ""
    """This is what had to be added to the pasted set-up, if anything."""


class _Variation(NamedTuple):
    """One change to a run. The run is made only when it is tried, since that may install packages."""

    words: str
    make_run: Callable[[], Run]


def find_their_error(record: Record, paste: Paste) -> RaisedError | None:
    """Looks for a run that raises the pasted error.

    `record` is of the pasted set-up. If that has finished, it is tried with each common habit of a script.
    """
    traceback = their_error_in(record, paste)
    if traceback:
        return RaisedError(record, traceback.values["error"])
    # A workload that the user has given has its own habits, and is not replaced.
    is_our_model = record.run.workload in (DEFAULT_WORKLOAD, TRAINER_WORKLOAD)
    if not (record.finished and is_our_model and paste.of_kind(TRACEBACK)):
        return None
    plain = {"engine": PLAIN_DEEPSPEED, "workload": DEFAULT_WORKLOAD, "options": {}}
    for habit, fields in _HABITS.items():
        # A habit that cannot go with this config is passed over.
        with suppress(BadInput):
            run = _shorten(record.run, _FEWEST_STEPS).but(**(plain | fields))
            if run.backward == "no_sync":
                run = _ensure_accumulation(run)
            with_habit = attempt(run)
            traceback = their_error_in(with_habit, paste)
            if traceback:
                return RaisedError(with_habit, traceback.values["error"], habit)
    return None


def cures(raised: RaisedError, paste: Paste) -> list[str]:
    """Returns changes that each, alone, let the run get past its error. Each ends "It goes away with"."""
    run = _run_just_past(raised)
    # If the shortened run did not raise the error, every change would seem to help.
    if not their_error_in(attempt(run), paste):
        return []
    variations = [*_package_variations(run, paste), *islice(_setting_variations(run), _MOST_CHANGES)]
    # This is lazy, so that no more runs are made once there are enough cures.
    helpful = (variation.words for variation in variations if _finishes_when_changed(run, variation.make_run))
    return list(islice(helpful, _MOST_CURES))


def finishes_on_our_release(raised: RaisedError) -> bool:
    """Whether changing only DeepSpeed removes the error. The other packages stay, as it may be theirs."""
    run = _run_just_past(raised)
    return _finishes_when_changed(run, lambda: run.but(release=None))


def _run_just_past(raised: RaisedError) -> Run:
    return _shorten(raised.record.run, (raised.record.failed_step or 0) + 1)


def _shorten(run: Run, steps: int) -> Run:
    """Only the error matters here, so the run is not replayed and its streams are not checked."""
    return run.but(steps=max(steps, _FEWEST_STEPS, (run.resume_at or 0) + 1), replay=0, streams=False)


def _recipe(run: Run) -> Recipe:
    return read_recipe(run.full_config(), run.batch_ranks).recipe


def _ensure_accumulation(run: Run) -> Run:
    """With no accumulation, there is no micro-batch between two updates to run under `no_sync`."""
    recipe = _recipe(run)
    return run if recipe.accumulation > 1 else resized(run, recipe.micro_batch, 2, run.data_ranks)


def _finishes_when_changed(run: Run, make_changed_run: Callable[[], Run]) -> bool:
    with suppress(BadInput, NotInstalled):
        changed = make_changed_run()
        return changed != run and attempt(changed).finished
    return False


def _package_variations(run: Run, paste: Paste) -> Iterator[_Variation]:
    """Puts our version in place of each of the reporter's packages in turn."""
    # An interpreter that the user has given lies outside the cache, and its packages are not ours to swap.
    if not Path(run.python or "").is_relative_to(cache_folder("releases")):
        return
    their_versions = _pasted_versions(paste, run)
    for name, theirs in their_versions.items():
        ours = metadata.version(name)
        if theirs != ours:
            versions = their_versions | {name: ours}
            yield _Variation(f"{name} {ours} in place of {theirs}", partial(_use_packages, run, versions))


def _use_packages(run: Run, versions: dict[str, str]) -> Run:
    return run.but(python=None if _are_installed_here(versions) else str(interpreter_with(versions)))


def _setting_variations(run: Run) -> Iterator[_Variation]:
    """Takes out each setting in turn. The narrowest come first, since they say most about the cause."""
    config = dict(run.config)
    zero = config.get("zero_optimization")
    keys = [f"zero_optimization.{key}" for key in zero] if isinstance(zero, dict) else []
    keys += [key for key in config if key not in (*BATCH_KEYS, "zero_optimization")]
    for key in keys:
        if key != _STAGE:
            yield _Variation(f"no {key} in the config", partial(run.with_config, {key: None}))
    if run.arguments.get("gradient_checkpointing"):
        arguments = dict(run.arguments) | {"gradient_checkpointing": False}
        yield _Variation("no gradient_checkpointing", partial(run.but, arguments=arguments))
    if run.options.get("lora"):
        yield _Variation("no LoRA", partial(run.but, options=dict(run.options) | {"lora": 0}))
    recipe = _recipe(run)
    if recipe.accumulation > 1:
        yield _Variation("no accumulation", partial(resized, run, recipe.micro_batch, 1, run.data_ranks))
    stage = lookup(config, _STAGE)
    if isinstance(stage, int) and stage > 0:
        yield _Variation(f"ZeRO stage {stage - 1}", partial(run.with_config, {_STAGE: stage - 1}))
