"""An explanation that fits the measurements, with the two experiments that would confirm it."""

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
MOST_NAMED = 3
LONGEST_NAME = 60


@dataclass(frozen=True)
class Suspect:
    kind: str
    what: str
    """A clause that says what the engine does."""
    quantities: frozenset[str]
    """What must stop departing once the reference does the same."""
    mirror: Hook | Mirror
    remedies: Remedies = field(default_factory=dict)
    """Changes to the run, any one of which should remove the difference."""
    leaves: frozenset[str] = frozenset()
    """Consequences on other ranks, which a reference that follows rank 0 cannot have."""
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


Notable = Mapping[float, list[Factor]]


def with_hook(hook: Hook) -> Callable[[Run], Run]:
    return lambda run: run.but(hooks=[*run.hooks, hook])


def with_keys(changes: Mapping[str, Any]) -> Callable[[Run], Run]:
    return lambda run: run.with_config(changes)


def resized(run: Run, micro_batch: int, accumulation: int, data_ranks: int) -> Run:
    keys = {"train_micro_batch_size_per_gpu": micro_batch, "gradient_accumulation_steps": accumulation}
    return run.with_config(keys | {"train_batch_size": None}, ranks=data_ranks * run.pipeline_stages)


def affected_steps(assessment: Assessment, quantities: Iterable[str]) -> tuple[list[int], str]:
    """The steps in which these quantities are off, and words for them if that is not every step."""
    rows = [row for row in assessment.rows if row.quantity in set(quantities)]
    off = sorted({row.step for row in rows if row.units > AGREES_UP_TO})
    judged = sorted({row.step for row in rows})
    last = assessment.rows[-1].step
    if off == judged:
        return list(range(1, last + 1)), ""
    if off == judged[-len(off) :]:
        follows_a_gap = off[0] - 1 not in assessment.alike
        return list(
            range(off[0], last + 1)
        ), f"from step {off[0]}{' at the latest' if follows_a_gap else ''}, "
    return off, f"in {'steps' if len(off) > 1 else 'step'} {listed(map(str, off))}, "


def simplest(value: float, tolerance: float, notable: Iterable[float] = ()) -> float:
    """The number with the shortest description within `tolerance` of `value`."""
    if not math.isfinite(value):
        return value
    if abs(value) <= tolerance:
        return 0.0
    candidates = [1.0, *notable, *(1 / each for each in notable), float(round(value))]
    candidates += [1 / round(1 / value)] if 1 / 64 <= abs(value) < 1 else []
    candidates += [float(f"{value:.{digits}g}") for digits in range(1, 10)]
    return float(next((each for each in candidates if abs(each - value) <= tolerance), value))


def notable_factors(ranks: int, accumulation: int, loss_scale: float = 1) -> Notable:
    values = {
        Factor.LOSS_SCALE: loss_scale,
        Factor.ACCUMULATION: accumulation,
        Factor.RANKS: ranks,
        Factor.TERMS: ranks * accumulation if ranks > 1 and accumulation > 1 else 1,
        Factor.ROOT_OF_RANKS: math.sqrt(ranks),
    }
    return {
        value: [each for each in values if values[each] == value] for value in values.values() if value != 1
    }


def by_factor(factor: float, notable: Notable) -> tuple[str, frozenset[str]]:
    """Words, and tags."""
    for value, equal in notable.items():
        for direction, each in (("large", factor), ("small", 1 / factor)):
            if math.isclose(each, value):
                name = " and ".join(equal)
                # A small number may equal one of these by chance.
                named = (
                    f"{name}, {value:.6g}" if value > 16 else f"a factor of {value:.4g}, which equals {name}"
                )
                return f"too {direction} by {named}", frozenset(
                    {direction, *(one.name.lower() for one in equal)}
                )
    return f"{factor:.4g} times what it should be", frozenset({"factor"})


def listed(names: Iterable[str]) -> str:
    first, rest = (names := list(names))[:MOST_NAMED], len(names) - MOST_NAMED
    first = [name if len(name) <= LONGEST_NAME else f"...{name[-LONGEST_NAME // 2 :]}" for name in first]
    return joined_by_and([*first, f"{rest} more"] if rest > 0 else first)
