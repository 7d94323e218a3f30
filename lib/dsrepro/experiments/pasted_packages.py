"""Gives a run through Trainer the reporter's own transformers, peft and accelerate, where they work here."""

from importlib import metadata
from pathlib import Path

from packaging.version import Version

from dsrepro.experiments.runs import attempt, train
from dsrepro.experiments.triage.choice import packages_named
from dsrepro.experiments.triage.complaint import their_error_in
from dsrepro.intake.paste import Paste
from dsrepro.launch.releases.packages import interpreter_with
from dsrepro.launch.releases.pip import NotInstalled
from dsrepro.system.cache import cache_folder
from dsrepro.system.wording import joined_by_and
from dsrepro.values.run import Run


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
