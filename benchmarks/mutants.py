"""Do the quick gate and `watch` catch faults that nobody chose, and does `where` name their line?

Whether a mutant counts is settled without the judge: by free runs that are not the gate's own.
"""

import argparse
import math
import os
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from multiprocessing import get_context
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import numpy as np

from correct import draw
from dsrepro import Record, Run, check, check_each, compare
from dsrepro.analysis.where import steps_by_line
from dsrepro.experiments.audit.parts import CONFIG, parts_of
from dsrepro.experiments.repro_script import LIMITS
from dsrepro.experiments.runs import attempt
from dsrepro.launch.planning import plan
from dsrepro.launch.releases.install import EditedCopy, edited_copy, install
from dsrepro.launch.runner import run_all
from mutations import Mutation, mutations_of
from under_watch import record_runs

RELEASE, EARLIER = "0.20.4", "0.20.3"
FILES = [
    "runtime/engine.py",
    "runtime/zero/stage_1_and_2.py",
    "runtime/zero/stage3.py",
    "runtime/bf16_optimizer.py",
    "runtime/lr_schedules.py",
]
GATE_STEPS, FREE_STEPS = 6, 10
DRAWN, TRIED, PROJECTIONS = 30, 2, 12
# Of the set-ups that reach a line, so many are watched.
MOST_WATCHED = 8
# A run takes a second or two, and some mutants hang.
SECONDS = 25
Line = tuple[str, int]


@dataclass
class Followed:
    """A run on the unmutated release."""

    run: Run
    lines: set[Line]


@dataclass
class Trial:
    file: str
    mutation: Mutation
    free: list[Run]
    gate: list[Run]
    """Those of its set-ups that reach the line. The others cannot tell the mutant from the release."""
    is_hidden_too: bool
    """Whether to look for its line among a whole release's changes as well."""


def projected_weights(training: Any) -> None:
    """Logs random projections of the master weights, from which a distance can be told."""
    import torch

    def projections() -> dict[str, float]:
        flat = torch.cat([each.flatten() for each in training.engine.weights().values()]).double()
        directions = torch.randn(PROJECTIONS, len(flat), generator=torch.Generator().manual_seed(0))
        return {f"projection {index}": each for index, each in enumerate(directions.double() @ flat)}

    training.watch = projections


def audit_runs(seed: int, steps: int) -> list[Run]:
    parts = parts_of(Run(config=CONFIG, release=RELEASE, device="cpu", steps=steps, seed=seed))
    return [part.run_for(setup) for part in parts for setup in part.combinations.cover(seed)]


def free_runs() -> list[Run]:
    """Another covering of the audit's levels, and the scorecard's set-ups, which have other models."""
    drawn = [draw(seed)[1] for seed in range(DRAWN)]
    theirs = [run.but(release=RELEASE, steps=FREE_STEPS) for run in drawn if run.engine == "deepspeed"]
    return [run.but(hooks=[*run.hooks, projected_weights]) for run in [*audit_runs(1, FREE_STEPS), *theirs]]


def followed(runs: list[Run]) -> list[Followed]:
    records = run_all(plan([("coverage", run.but(coverage=True)) for run in runs]))
    return [Followed(each.run, set(steps_by_line(each))) for each in records if each.finished]


def on(release: str, run: Run) -> Run:
    return run.but(release=release, coverage=False, time_limit=SECONDS)


def distance(good: Record, bad: Record) -> float:
    """Between the final weights, as a share of how far they moved. Infinite if they are not finite."""
    ours, theirs = (
        np.array([list(row["watched"].values()) for row in each.raw[0]["steps"]]) for each in (good, bad)
    )
    share = np.linalg.norm(theirs[-1] - ours[-1]) / np.linalg.norm(ours[-1] - ours[0])
    return float(share) if math.isfinite(share) else math.inf


def effect_of(mutant: str, runs: list[Run]) -> tuple[str, Run | None]:
    """`counts`, with the run that shows it, or why it does not."""
    effect = "changes no weight"
    for run in runs:
        record = attempt(on(mutant, run))
        if not record.finished:
            return "crashes or hangs", None
        assert record.job
        apart = distance(attempt(run), record)
        if apart > LIMITS[record.job.recipe.precision]:
            return "counts", run
        effect = "stays within rounding" if apart else effect
    return effect, None


def most_alike_first(runs: list[Run], like: Run) -> list[Run]:
    """The order only saves time: the gate runs them all, and any that fails fails it."""

    def traits(run: Run) -> set[str]:
        zero, ways = run.config["zero_optimization"], [run.precision, run.backward, run.pipeline_stages]
        return set(map(str, [*zero.items(), *run.config.items(), *run.options.items(), *ways]))

    return sorted(runs, key=lambda run: -len(traits(run) & traits(like)))


def first_to_fail(mutant: str, runs: list[Run]) -> Run | None:
    for run in runs:
        replayed = on(mutant, run).but(replay=GATE_STEPS)
        if check_each({"": replayed}, causes=False, base=RELEASE)[""].departs:
            return replayed
    return None


def under_watch(mutant: str, runs: list[Run]) -> str:
    """A recording fails by itself where the release's agrees, or else parts from the release's."""
    outcome = "MISSED BY WATCH"
    for run in runs:
        with tempfile.TemporaryDirectory() as work:
            good, bad = Path(work, "good"), Path(work, "bad")
            record_runs({good: on(RELEASE, run), bad: on(mutant, run)})
            if compare(good).verdict == "agrees" and compare(bad).departs:
                return "watched"
            if compare(good, bad).departs:
                outcome = "compared"
    return outcome


def is_named(run: Run, base: str, line: Line) -> bool:
    places = getattr(check(run, causes=False, base=base), "where", [])
    return line in [(place.file, place.line) for place in places[:3]]


def drawn_mutations(package: Path, executed: set[Line], seed: int) -> Iterator[tuple[str, Mutation]]:
    """Each executed line has the same chance, and is drawn at most once."""
    chance = random.Random(seed)
    lines = [
        (file, mutations)
        for file in FILES
        for line, mutations in mutations_of((package / file).read_text()).items()
        if (file, line) in executed
    ]
    print(f"{len(lines)} executed lines can be mutated.", flush=True)
    chance.shuffle(lines)
    return ((file, chance.choice(mutations)) for file, mutations in lines)


@cache
def scratch_copy() -> EditedCopy:
    """One for each process of the pool, which removes it as it ends."""
    held = ExitStack()
    Finalize(held, held.close, exitpriority=0)
    return held.enter_context(edited_copy(install(RELEASE) / "deepspeed"))


def outcomes_of(trial: Trial) -> list[str]:
    source, line = (
        (install(RELEASE) / "deepspeed" / trial.file).read_text(),
        (trial.file, trial.mutation.line),
    )
    mutant = scratch_copy().with_files({trial.file: trial.mutation.applied_to(source)})
    effect, shown_by = effect_of(mutant, trial.free)
    if not shown_by:
        return [effect]
    gate = most_alike_first(trial.gate, shown_by)
    watched = under_watch(mutant, gate[:MOST_WATCHED])
    if not (failed := first_to_fail(mutant, gate)):
        return [effect, watched, "MISSED"]
    outcomes = [effect, watched, "caught", "named" if is_named(failed, RELEASE, line) else "NOT NAMED"]
    if trial.is_hidden_too:
        outcomes.append(f"{'named' if is_named(failed, EARLIER, line) else 'NOT NAMED'} from {EARLIER}")
    return outcomes


def trials(seed: int, hidden: int) -> Iterator[Trial]:
    free, gate = followed(free_runs()), followed(audit_runs(0, GATE_STEPS))
    print(f"{len(free)} free runs, and {len(gate)} set-ups of the gate that finish.", flush=True)
    executed = set().union(*(each.lines for each in free))
    drawn = drawn_mutations(install(RELEASE) / "deepspeed", executed, seed)
    for index, (file, mutation) in enumerate(drawn):
        line = file, mutation.line
        reaching = [each.run for each in free if line in each.lines]
        tried = random.Random(f"{seed} {line}").sample(reaching, min(TRIED, len(reaching)))
        yield Trial(file, mutation, tried, [each.run for each in gate if line in each.lines], index < hidden)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=3, help="0 to 2 were used in development.")
    parser.add_argument("--count", type=int, default=60, help="Stop when this many mutants count.")
    parser.add_argument("--hidden", type=int, default=300, help=f"Locate so many draws from {EARLIER} too.")
    given = parser.parse_args()
    tally: Counter[str] = Counter()
    drawn = list(trials(given.seed, given.hidden))
    with ProcessPoolExecutor(os.cpu_count(), get_context("spawn")) as pool:
        for trial, outcomes in zip(drawn, pool.map(outcomes_of, drawn), strict=True):
            tally.update(outcomes)
            print(f"{trial.file}:{trial.mutation.line}: {', '.join(outcomes)}", flush=True)
            if "counts" in outcomes:
                print(f"    - {trial.mutation.before.strip()}\n    + {trial.mutation.after.strip()}")
            if tally["counts"] == given.count:
                pool.shutdown(cancel_futures=True)
                break
    print("; ".join(f"{outcome}: {count}" for outcome, count in tally.items()))
    caught = min(tally["caught"], tally["watched"] + tally["compared"])
    sys.exit(caught < 0.95 * tally["counts"] or tally["named"] < 0.9 * tally["counts"])


if __name__ == "__main__":
    main()
