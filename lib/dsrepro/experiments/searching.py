"""`bisect` and `sweep`: where along DeepSpeed's releases, or a clone's commits, does an answer change?"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any, cast

import pandas as pd

from dsrepro.analysis.judge.verdict import judge
from dsrepro.analysis.memory import UNSEEN
from dsrepro.analysis.origin import control_run, message_of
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
from dsrepro.values.release_name import is_version, normal_release
from dsrepro.values.run import Run

# MERGED: (was searching.py) `bisect` and `sweep`: where along DeepSpeed's releases, or a clone's commits,
# MERGED: does an answer change?


Folder = str | PathLike[str]


def releases_between(first: str, last: str | None = None, repo: Folder | None = None) -> list[str]:
    """Published versions from `first` to `last`, both included, or to the newest. With `repo`, commits."""
    last = last or (index.published()[-1] if repo is None else "HEAD")
    if repo is None:
        ends = [normal_release(end) for end in (first, last)]
        if not all(map(is_version, ends)):
            raise BadInput("The ends must be versions. For commits, give the clone as repo (--repo).")
        return index.between(*ends)
    folder = Path(repo).expanduser().resolve()
    if not folder.is_dir():
        raise BadInput(f"The repo {repo} is not a folder.")
    return [f"{folder}@{commit}" for commit in checkout.commits_between(folder, first, last)]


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
    run, notes = _run_for(judge, subject, fields)
    releases = releases_between(good, bad, repo)
    if len(releases) < 2:
        raise BadInput(f"good and bad are both {good}. Give two different ends.")
    criterion = criterion_for(judge, run, releases[0])
    found = replace(
        bisect_over(releases, criterion if where else replace(criterion, explain=None)), remarks=notes
    )
    return _with_commit(found, Path(repo).expanduser()) if repo and found.verdict == "differs" else found


def _with_commit(found: Search, repo: Path) -> Search:
    assert found.good and found.bad
    is_fix = checkout.is_ancestor(repo, found.bad, found.good)
    commit = checkout.described(repo, found.good if is_fix else found.bad)
    lead = f"It {'goes' if is_fix else 'comes'} with commit {commit}."
    return replace(found, summary=f"{lead} {found.summary}", commit=commit)


@as_one_call
def sweep(
    subject: Subject, releases: Iterable[str | None], *, judge: str | Measure = "verdict", **fields: Any
) -> Search:
    """Gives the answer for each of `releases`, where None is the installed one, and every change."""
    run, notes = _run_for(judge, subject, fields)
    listed = [] if isinstance(releases, str) else [run.but(release=each).release for each in releases]
    if len(chosen := list(dict.fromkeys(listed))) < 2:
        raise BadInput("A sweep takes two releases or more, such as releases_between('0.17.1', '0.18.2').")
    criterion = criterion_for(judge, run, chosen[0])
    if judge == "verdict" or (callable(judge) and not isinstance(judge, CallsOf)):
        # That would take more runs for each change, and might speak of another count than the caller's.
        criterion = replace(criterion, explain=None)
    return replace(sweep_over(chosen, criterion), remarks=notes)


def _as_in_triage(subject: Subject, fields: dict[str, Any]) -> tuple[Run, list[str]] | None:
    """A thread may need more than its config: Trainer and LoRA, or a checkpoint."""
    is_file = isinstance(subject, str | PathLike) and Path(subject).expanduser().is_file()
    if not is_file or fields.get("pipeline_stages", 1) != 1:
        return None
    paste = read(cast(Folder, subject))
    fields = {"steps": MOST_STEPS} | fields
    setup = prepare(paste, trainer=True, **fields)
    if not setup.run:
        return None
    run = run_for(complaint_in(paste), paste, setup.to_check(setup.run))
    if not (run.abilities.trainer or run.resume_at):
        return None
    return run, ["This is the run that triage makes of the file.", *map(str, setup.changes)]


def _run_for(judge: str | Measure, subject: Subject, fields: dict[str, Any]) -> tuple[Run, list[str]]:
    """Memory is predicted for a `model`, and measured for a workload."""
    if judge != "memory":
        if fields.keys() & {"model", "tokens", "checkpointing"}:
            raise BadInput("model, tokens and checkpointing go with the judge `memory`.")
        return (_as_in_triage(subject, fields) if judge == "verdict" else None) or as_run(subject, **fields)
    if "model" in fields or (isinstance(subject, Run) and subject.hollow):
        run, notes = hollow_run(subject, **fields)
        return run, [*notes, UNSEEN]
    device = subject.device if isinstance(subject, Run) else "auto"
    real: dict[str, Any] = {"hollow": False, "device": device}
    return hollow_run(subject, **real | fields)


# MERGED: (was release_table.py) `releases`: which releases can be tested on this machine, and why the
# MERGED: others cannot.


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
