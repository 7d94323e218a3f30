"""What is a suspect, and how is one built and worded?

A suspect is an explanation that fits the measurements, with the two experiments that would confirm it:

    what      "only the last micro-batch counts"
    mirror    makes the reference count only the last micro-batch, after which it should match the engine
    remedies  {"accumulation 1": ...}, after which the engine should match the unchanged reference

The other files of this folder yield suspects, and `explain.py` runs the experiments. The functions here
build remedies, round fitted numbers, and word steps, factors and lists.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from dsrepro.analysis.judge.assessment import Assessment
from dsrepro.contract.arithmetic import AGREES_UP_TO
from dsrepro.system.wording import joined_by_and
from dsrepro.values.mirrors import Mirror
from dsrepro.values.record import Record
from dsrepro.values.run import Run
from dsrepro.worker.hooks import Hook

Train = Callable[[Run], Record]
Remedies = dict[str, Callable[[Run], Run]]
"""Changes to a run, each under the words that name it in a sentence."""
MOST_NAMED = 3
LONGEST_NAME = 60


@dataclass(frozen=True)
class Suspect:
    """Something that the engine may be doing wrong, and that has not been tested yet."""

    kind: str
    what: str
    """A clause that says what the engine does."""
    quantities: frozenset[str]
    """What must stop departing once the reference does the same."""
    mirror: Hook | Mirror
    """Makes the reference do the same. A hook needs another run, and a `Mirror` is applied by the judge."""
    remedies: Remedies = field(default_factory=dict)
    """Changes to the run, any one of which should remove the difference."""
    leaves: frozenset[str] = frozenset()
    """Quantities that may still depart on other ranks, since the reference follows only rank 0."""
    read_back: bool = False
    """Whether the engine's own state shows it, so that it stands even if a second fault hides its effect."""
    tags: frozenset[str] = frozenset()
    """The fault's shape within its kind, without the numbers and names that vary with the set-up."""


class Factor(StrEnum):
    """Numbers in the set-up that a wrong factor often equals."""

    LOSS_SCALE = "the loss scale"
    ACCUMULATION = "the accumulation"
    RANKS = "the number of ranks"
    TERMS = "ranks times accumulation"
    ROOT_OF_RANKS = "the root of the number of ranks"


NotableFactors = Mapping[float, list[Factor]]
"""Each such number of one set-up, with everything that it equals."""


def with_hook(hook: Hook) -> Callable[[Run], Run]:
    """Returns a remedy that adds a hook to the engine's run."""
    return lambda run: run.but(hooks=[*run.hooks, hook])


def with_keys(changes: Mapping[str, Any]) -> Callable[[Run], Run]:
    """Returns a remedy that changes keys of the DeepSpeed config."""
    return lambda run: run.with_config(changes)


def resized(run: Run, micro_batch: int, accumulation: int, data_ranks: int) -> Run:
    """Returns the run with another split of the batch. `train_batch_size` is left for DeepSpeed to derive."""
    keys = {"train_micro_batch_size_per_gpu": micro_batch, "gradient_accumulation_steps": accumulation}
    return run.with_config(keys | {"train_batch_size": None}, ranks=data_ranks * run.pipeline_stages)


def affected_steps(assessment: Assessment, quantities: Iterable[str]) -> tuple[list[int], str]:
    """Returns the steps in which these quantities are off, and a prefix such as "from step 3, ".

    The prefix is empty if they are off in every step that was judged.
    """
    rows = [row for row in assessment.rows if row.quantity in set(quantities)]
    off = sorted({row.step for row in rows if row.units > AGREES_UP_TO})
    judged = sorted({row.step for row in rows})
    last = assessment.rows[-1].step
    if off == judged:
        return list(range(1, last + 1)), ""
    if off == judged[-len(off) :]:
        first = off[0]
        # If the step before was not looked at, the fault may have begun earlier.
        follows_a_gap = first - 1 not in assessment.alike
        when = f"from step {first}{' at the latest' if follows_a_gap else ''}, "
        return list(range(first, last + 1)), when
    return off, f"in {'steps' if len(off) > 1 else 'step'} {listed(map(str, off))}, "


def simplest(value: float, tolerance: float, notable: Iterable[float] = ()) -> float:
    """Returns the number with the shortest description within `tolerance` of `value`.

    It tries 0, 1, the numbers of the set-up and their inverses, a whole number, a fraction such as 1/3, and
    then ever more digits.
    """
    if not math.isfinite(value):
        return value
    if abs(value) <= tolerance:
        return 0.0
    candidates = [1.0, *notable, *(1 / number for number in notable), float(round(value))]
    if 1 / 64 <= abs(value) < 1:
        candidates.append(1 / round(1 / value))
    candidates += [float(f"{value:.{digits}g}") for digits in range(1, 10)]
    for candidate in candidates:
        if abs(candidate - value) <= tolerance:
            return float(candidate)
    return float(value)


def notable_factors(ranks: int, accumulation: int, loss_scale: float = 1) -> NotableFactors:
    """Returns the numbers of this set-up, other than 1, that a wrong factor might equal."""
    values = {
        Factor.LOSS_SCALE: loss_scale,
        Factor.ACCUMULATION: accumulation,
        Factor.RANKS: ranks,
        Factor.TERMS: ranks * accumulation if ranks > 1 and accumulation > 1 else 1,
        Factor.ROOT_OF_RANKS: math.sqrt(ranks),
    }
    notable: dict[float, list[Factor]] = {}
    for factor, value in values.items():
        if value != 1:
            notable.setdefault(value, []).append(factor)
    return notable


def describe_factor(factor: float, notable: NotableFactors) -> tuple[str, frozenset[str]]:
    """Returns words such as "too large by the loss scale, 65536", and the suspect's tags."""
    for value, equal_factors in notable.items():
        for direction, size in (("large", factor), ("small", 1 / factor)):
            if not math.isclose(size, value):
                continue
            name = " and ".join(equal_factors)
            # A small number may equal one of these by chance, so it is worded with more care.
            amount = f"{name}, {value:.6g}" if value > 16 else f"a factor of {value:.4g}, which equals {name}"
            tags = frozenset({direction, *(equal.name.lower() for equal in equal_factors)})
            return f"too {direction} by {amount}", tags
    return f"{factor:.4g} times what it should be", frozenset({"factor"})


def listed(names: Iterable[str]) -> str:
    """Joins the first few names, as in "a, b, c and 4 more". A long name keeps only its end."""
    names = list(names)
    shown = [
        name if len(name) <= LONGEST_NAME else f"...{name[-LONGEST_NAME // 2 :]}"
        for name in names[:MOST_NAMED]
    ]
    if len(names) > MOST_NAMED:
        shown.append(f"{len(names) - MOST_NAMED} more")
    return joined_by_and(shown)
