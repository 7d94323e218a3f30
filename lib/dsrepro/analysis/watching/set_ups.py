"""Says what differs between a run that raised an error and one that did not, however early it raised."""

from dataclasses import replace

import pandas as pd

from dsrepro.analysis.watching.comparison import MOST_CONFIG_KEYS, Comparison, flat_config
from dsrepro.contract.scene import MOST_NAMED, SetUp
from dsrepro.system.wording import joined_by_and
from dsrepro.values.results import Measured, Results

UNSET = "not set"


def with_set_ups(found: Comparison, results: dict[str, Results]) -> Comparison:
    """What differs is only where to look, so the verdict and the origin stay."""
    for bad, good in (list(results), list(reversed(results))):
        raised = results[bad].raised_with
        measured = results[good].measured
        if raised and measured and not results[good].raised_with:
            own = results[bad].measured
            if own and own.config:
                # The latest config may be another engine's than that of the one that trains.
                raised = {**raised, "config": own.config}
            return _with_differences(found, bad, good, raised, measured)
    return found


def _with_differences(
    found: Comparison, bad: str, good: str, raised: SetUp, measured: Measured
) -> Comparison:
    # Only the run that raised has its versions without the build's suffix.
    versions = {name: version.partition("+")[0] for name, version in measured.provenance.items()}
    pairs = {name: (own, versions[name]) for name, own in raised["packages"].items() if name in versions}
    pairs |= _settings(raised, measured)
    pairs = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    named = [f"{name} ({ours} in {bad}, {theirs} in {good})" for name, (ours, theirs) in pairs.items()]
    if len(named) > MOST_NAMED:
        named[MOST_NAMED:] = ["more"]
    if named:
        said = f"Only {bad} raises an error, and they differ in {joined_by_and(named)}."
    else:
        said = f"Only {bad} raises an error. No version or setting that both recorded differs."
    if raised["config"] is None and measured.config:
        said += f" In {bad}, DeepSpeed had not read a config by then."
    table = found.table
    if table is None and pairs:
        rows = [[name, *pair] for name, pair in pairs.items()][:MOST_CONFIG_KEYS]
        table = pd.DataFrame(rows, columns=["setting", bad, good])[["setting", *found.each]]
    return replace(found, summary=f"{found.summary} {said}", table=table)


def _settings(raised: SetUp, measured: Measured) -> dict[str, tuple[str, str]]:
    if raised["config"] is None:
        return {}
    if not measured.config:
        return {"the use of DeepSpeed": ("yes", "no")}
    ours = flat_config(raised["config"])
    theirs = flat_config(measured.config)
    # A front end fills in each "auto" only as it makes the engine, and then adds keys of its own.
    is_unfinished = "auto" in ours.values()
    keys = [key for key in ours if ours[key] != "auto"] if is_unfinished else list(ours | theirs)
    return {key: (ours.get(key, UNSET), theirs.get(key, UNSET)) for key in keys}
