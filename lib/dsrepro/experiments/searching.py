"""Where along DeepSpeed's releases, or a clone's commits, does an answer change?

`bisect` finds two neighbours between which it changes, and `sweep` asks every release. Both turn their
subject into a run, get a criterion for the chosen judge from judges.py, and leave the search to
analysis/search.py. `release_table` serves `dsrepro releases`, which says which releases can be tested on this
machine at all.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from dsrepro.analysis.control import control_run
from dsrepro.analysis.judge.verdict import judge
from dsrepro.analysis.memory import PREDICTION_CAVEAT
from dsrepro.analysis.origin import message_of
from dsrepro.analysis.search import Search, bisect_over, sweep_over
from dsrepro.experiments.judges import CallsOf, Measure, criterion_for
from dsrepro.experiments.real_size import hollow_run
from dsrepro.experiments.runs import train
from dsrepro.experiments.subject import MOST_STEPS, Subject, as_run
from dsrepro.experiments.triage.complaint import complaint_in, run_for
from dsrepro.experiments.triage.setup import prepare
from dsrepro.intake.paste import read
from dsrepro.launch.releases import checkout, index
from dsrepro.launch.releases.index import NotInstalled, PipFailed
from dsrepro.launch.releases.install import install
from dsrepro.launch.reuse import as_one_call
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import first_sentence
from dsrepro.values.release_name import is_version, normal_release
from dsrepro.values.run import Run

Folder = str | PathLike[str]

# `control_run` needs a run to start from, and replaces its config.
_ANY_RUN = Run(config={"train_micro_batch_size_per_gpu": 1}, ranks=2)
_LONGEST_REASON = 150


@as_one_call
def bisect(
    subject: Subject,
    good: str,
    bad: str,
    *,
    judge: str | Measure = "verdict",
    repo: Folder | None = None,
    where: bool = True,
    **fields: Any,
) -> Search:
    """Finds two neighbours between which the answer changes. `good` may be the newer end.

    Finding `where` in the source takes more runs.
    """
    run, notes = _run_to_search(judge, subject, fields)
    releases = releases_between(good, bad, repo)
    if len(releases) < 2:
        raise BadInput(f"good and bad are both {good}. Give two different ends.")
    criterion = criterion_for(judge, run, releases[0])
    if not where:
        criterion = replace(criterion, explain=None)
    search = replace(bisect_over(releases, criterion), remarks=notes)
    if repo and search.verdict == "differs":
        return _name_the_commit(search, Path(repo).expanduser())
    return search


def _name_the_commit(search: Search, repo: Path) -> Search:
    """Names the later of the two neighbours, since that commit made the change."""
    assert search.good and search.bad
    is_fix = checkout.is_ancestor(repo, search.bad, search.good)
    commit = checkout.describe_commit(repo, search.good if is_fix else search.bad)
    lead = f"It {'goes' if is_fix else 'comes'} with commit {commit}."
    return replace(search, summary=f"{lead} {search.summary}", commit=commit)


@as_one_call
def sweep(
    subject: Subject, releases: Iterable[str | None], *, judge: str | Measure = "verdict", **fields: Any
) -> Search:
    """Gives the answer for each of `releases`, where None is the installed one, and every change."""
    run, notes = _run_to_search(judge, subject, fields)
    # A single name would be taken letter by letter. `Run` brings each name to its usual spelling.
    names = [] if isinstance(releases, str) else releases
    chosen = list(dict.fromkeys(run.but(release=name).release for name in names))
    if len(chosen) < 2:
        raise BadInput("A sweep takes two releases or more, such as releases_between('0.17.1', '0.18.2').")
    criterion = criterion_for(judge, run, chosen[0])
    if judge == "verdict" or (callable(judge) and not isinstance(judge, CallsOf)):
        # Explaining would take more runs for each change, and might speak of another count than the caller's.
        criterion = replace(criterion, explain=None)
    return replace(sweep_over(chosen, criterion), remarks=notes)


def releases_between(first: str, last: str | None = None, repo: Folder | None = None) -> list[str]:
    """Lists the published versions from `first` to `last`, both included, or to the newest.

    With `repo`, it lists that clone's commits.
    """
    if repo is None:
        last = last or index.published()[-1]
        ends = [normal_release(end) for end in (first, last)]
        if not all(map(is_version, ends)):
            raise BadInput("The ends must be versions. For commits, give the clone as repo (--repo).")
        return index.between(*ends)
    folder = Path(repo).expanduser().resolve()
    if not folder.is_dir():
        raise BadInput(f"The repo {repo} is not a folder.")
    return [f"{folder}@{commit}" for commit in checkout.commits_between(folder, first, last or "HEAD")]


def _run_to_search(judge: str | Measure, subject: Subject, fields: dict[str, Any]) -> tuple[Run, list[str]]:
    """Returns the run that each release is given, and notes on how it was made from the subject."""
    if judge == "memory":
        return _memory_run(subject, fields)
    if fields.keys() & {"model", "tokens", "checkpointing"}:
        raise BadInput("model, tokens and checkpointing go with the judge `memory`.")
    from_triage = _triages_run(subject, fields) if judge == "verdict" else None
    return from_triage or as_run(subject, **fields)


def _memory_run(subject: Subject, fields: dict[str, Any]) -> tuple[Run, list[str]]:
    """Memory is predicted for a `model`, and measured for a workload."""
    if "model" in fields or (isinstance(subject, Run) and subject.hollow):
        run, notes = hollow_run(subject, **fields)
        return run, [*notes, PREDICTION_CAVEAT]
    device = subject.device if isinstance(subject, Run) else "auto"
    with_real_tensors: dict[str, Any] = {"hollow": False, "device": device}
    return hollow_run(subject, **(with_real_tensors | fields))


def _triages_run(subject: Subject, fields: dict[str, Any]) -> tuple[Run, list[str]] | None:
    """Returns triage's run of a thread that needs more than its config: Trainer and LoRA, or a checkpoint."""
    if not isinstance(subject, str | PathLike) or not Path(subject).expanduser().is_file():
        return None
    if fields.get("pipeline_stages", 1) != 1:
        return None
    paste = read(subject)
    fields = {"steps": MOST_STEPS} | fields
    setup = prepare(paste, **fields)
    if not setup.run:
        return None
    run = run_for(complaint_in(paste), paste, setup.to_check(setup.run))
    if not (run.abilities.trainer or run.resume_at):
        return None
    return run, ["This is the run that triage makes of the file.", *map(str, setup.changes)]


class _Outcome(NamedTuple):
    """How the control (stage 0 with SGD in fp32) ends on a release, and the patches that it took."""

    control: str
    patches: str = ""


@as_one_call
def release_table(releases: Iterable[str], device: str = "auto") -> pd.DataFrame:
    """Runs the control on each release. Neighbours with the same outcome and patches share a row."""
    rows = []
    for outcome, neighbours in groupby(releases, key=lambda release: _run_control(release, device)):
        names = list(neighbours)
        ends = dict.fromkeys([names[0], names[-1]])
        rows.append((" to ".join(ends), len(names), outcome.control, outcome.patches))
    return pd.DataFrame(rows, columns=["releases", "count", "control", "patches"])


def _run_control(release: str, device: str) -> _Outcome:
    try:
        install(release)
    except PipFailed as error:
        return _Outcome(_fails(f"could not be installed: {error.reason}"))
    except NotInstalled:
        return _Outcome(_fails("could not be installed"))
    record = train(control_run(_ANY_RUN.but(release=release, device=device)))
    finding = judge(record)
    patches = ", ".join(record.patches)
    if finding.verdict == "agrees":
        return _Outcome("passes", patches)
    reason = message_of(record) if finding.verdict == "crashed" else finding.summary
    return _Outcome(_fails(reason), patches)


def _fails(reason: str) -> str:
    return f"fails: {first_sentence(reason)[:_LONGEST_REASON]}"
