"""`releases`: which releases can be tested on this machine, and why the others cannot."""

from collections.abc import Iterable
from itertools import groupby

import pandas as pd

from dsrepro.analysis.control import control_run
from dsrepro.analysis.crashes import message_of
from dsrepro.analysis.judge.verdict import judge
from dsrepro.experiments.runs import train
from dsrepro.launch.releases.install import install
from dsrepro.launch.releases.pip import NotInstalled, PipFailed
from dsrepro.launch.reuse import as_one_call
from dsrepro.values.run import Run

_ANY = Run(config={"train_micro_batch_size_per_gpu": 1}, ranks=2)
_REASON_LIMIT = 150


@as_one_call
def release_table(releases: Iterable[str], device: str = "auto") -> pd.DataFrame:
    """A row for each stretch of neighbouring releases with the same outcome and patches."""
    outcomes = [(release, *_control_on(release, device)) for release in releases]
    rows = []
    for outcome, stretch in groupby(outcomes, key=lambda each: each[1:]):
        names = [name for name, *_ in stretch]
        rows.append((" to ".join(dict.fromkeys([names[0], names[-1]])), len(names), *outcome))
    return pd.DataFrame(rows, columns=["releases", "count", "control", "patches"])


def _control_on(release: str, device: str) -> tuple[str, str]:
    """How the control ends, and the patches that it took."""
    try:
        install(release)
    except PipFailed as error:
        return _fails(f"could not be installed: {error.reason}"), ""
    except NotInstalled:
        return _fails("could not be installed"), ""
    record = train(control_run(_ANY.but(release=release, device=device)))
    finding, patches = judge(record), ", ".join(record.patches)
    if finding.verdict == "agrees":
        return "passes", patches
    return _fails(message_of(record) if finding.verdict == "crashed" else finding.summary), patches


def _fails(reason: str) -> str:
    first_sentence = reason.partition(". ")[0]
    return f"fails: {first_sentence[:_REASON_LIMIT]}"
