"""Which quantities are larger in one traced run than in another, and what is responsible."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from dsrepro.analysis.statistics import SMALLEST_EFFECT
from dsrepro.contract.probes import Traced, TracedQuantity, TraceMode
from dsrepro.system.wording import in_bytes, rounded
from dsrepro.values.place import Place
from dsrepro.values.record import Record

# MERGED: (was charges.py) Reads a traced run: what one step spent under each stack of functions, on the
# MERGED: mean rank.


Key = TypeVar("Key")
_PASSES = {
    TracedQuantity.CALLS: TraceMode.CALLS,
    TracedQuantity.ENTRIES: TraceMode.CALLS,
    TracedQuantity.CPU_TIME: TraceMode.CPU_TIME,
}


@dataclass(frozen=True)
class ChargedFunction:
    """Lines move from release to release, so they do not tell functions apart."""

    file: str
    name: str
    line: int = field(default=0, compare=False)

    @property
    def place(self) -> Place | None:
        return Place(self.file, self.line, self.name) if self.file else None


OUTSIDE = ChargedFunction("", "code outside DeepSpeed")
Stack = tuple[ChargedFunction, ...]


@dataclass(frozen=True)
class Charge:
    phase: str
    stack: Stack
    """From `OUTSIDE` down to the nearest function."""
    operator: str
    amount: float


def steps_of(record: Record, kind: TraceMode) -> list[int]:
    """Positions of the steps of this kind that made an update."""
    return [
        index
        for index, row in enumerate(record.raw[0]["steps"])
        if row.get("trace") and row["trace"]["kind"] == kind and not row["skipped"]
    ]


def charges_by_step(
    record: Record, quantity: TracedQuantity, operators: Collection[str] = ()
) -> list[list[Charge]]:
    return [
        [
            charge
            for rank in record.raw
            for charge in _read(rank["steps"][index]["trace"], quantity, 1 / len(record.raw))
            if not operators or charge.operator in operators
        ]
        for index in steps_of(record, _PASSES.get(quantity, TraceMode.OPERATORS))
    ]


def charges_of(record: Record, quantity: TracedQuantity, operators: Collection[str] = ()) -> list[Charge]:
    """Of the step with the median total, if several measured it."""
    steps = sorted(charges_by_step(record, quantity, operators), key=total)
    return steps[(len(steps) - 1) // 2] if steps else []


def total(charges: Iterable[Charge]) -> float:
    return sum(charge.amount for charge in charges)


def summed(pairs: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    sums: dict[Key, float] = defaultdict(float)
    for key, amount in pairs:
        sums[key] += amount
    return dict(sums)


def _read(traced: Traced, quantity: TracedQuantity, weight: float) -> list[Charge]:
    functions = [ChargedFunction(file, name, line) for file, line, name in traced["functions"]]
    # Every collective passes through DeepSpeed's `comm`, and what matters is who asked for it.
    is_collective = quantity in (TracedQuantity.COLLECTIVES, TracedQuantity.EXCHANGED)
    kept = {
        n: each for n, each in enumerate(functions) if not (is_collective and each.file.startswith("comm/"))
    }
    return [
        Charge(phase, (OUTSIDE, *(kept[each] for each in stack if each in kept)), operator, weight * amount)
        for phase, stack, what, operator, amount in traced["charges"]
        if what == quantity
    ]


# MERGED: (was blame.py) Finds the functions that are responsible for a rise, which are not always those
# MERGED: that it is spent in.


# A function is taken to run more often from this multiple on.
MORE_OFTEN = 1.2
Entries = dict[ChargedFunction, float]


@dataclass(frozen=True)
class Blame:
    function: ChargedFunction
    caller: ChargedFunction
    phase: str
    extra: float


def entries_of(charges: list[Charge]) -> Entries:
    """How often each function is called. One that was running before any phase began has 0."""
    running = {function: 0.0 for charge in charges for function in charge.stack}
    return running | summed((charge.stack[-1], charge.amount) for charge in charges)


def blame(before: list[Charge], after: list[Charge], entries: tuple[Entries, Entries]) -> list[Blame]:
    """Largest first."""
    rises = _rises(before, after, *entries)
    # Work that only moved, into a new or renamed function, is a fall under the same caller.
    moved = summed(
        (each.function if each.function in entries[1] else each.caller, each.extra)
        for each in _rises(after, before, *entries[::-1])
    )
    arrived = summed((each.caller, each.extra) for each in rises if each.function not in entries[0])
    parts: dict[ChargedFunction, list[Blame]] = defaultdict(list)
    extras: dict[ChargedFunction, float] = defaultdict(float)
    for each in rises:
        share = 0.0 if each.function in entries[0] else moved.get(each.caller, 0) / arrived[each.caller]
        parts[each.function].append(each)
        extras[each.function] += each.extra * max(0, 1 - share)
    blames = []
    for function, own in parts.items():
        callers = summed((each.caller, each.extra) for each in own)
        phases = summed((each.phase, each.extra) for each in own)
        caller, phase = max(callers, key=callers.__getitem__), max(phases, key=phases.__getitem__)
        blames.append(Blame(function, caller, phase, extras[function]))
    return sorted((each for each in blames if each.extra > 0), key=lambda each: -each.extra)


def _rises(before: list[Charge], after: list[Charge], earlier: Entries, later: Entries) -> list[Blame]:
    """A function's rise is taken whoever calls it, and then shared out among its stacks that grew."""
    old, new = (summed(((each.phase, each.stack), each.amount) for each in side) for side in (before, after))
    grown = {key: amount - old.get(key, 0) for key, amount in new.items() if amount > old.get(key, 0)}
    old_own, new_own, grown_own = (
        summed((stack[-1], amount) for (_, stack), amount in side.items()) for side in (old, new, grown)
    )
    rises = []
    for (phase, stack), amount in grown.items():
        if (net := new_own[stack[-1]] - old_own.get(stack[-1], 0)) > 0:
            index = _responsible(stack, earlier, later)
            extra = net * amount / grown_own[stack[-1]]
            rises.append(Blame(stack[index], stack[index - 1] if index else OUTSIDE, phase, extra))
    return rises


def _responsible(stack: Stack, earlier: Entries, later: Entries) -> int:
    """A function that runs more often only because its caller does passes the blame up to that caller."""

    def runs_more(function: ChargedFunction) -> bool:
        return function not in earlier or later.get(function, 0) > MORE_OFTEN * earlier[function]

    nearest = index = len(stack) - 1
    while index > 0 and runs_more(stack[index]) and runs_more(stack[index - 1]):
        index -= 1
    # With no function of DeepSpeed's in common, all would go to the engine's three methods.
    return index if any(each.file and not runs_more(each) for each in stack[:index]) else nearest


# MERGED: (was rises.py) Which quantities are larger in one traced run than in another, and what is
# MERGED: responsible.


COUNTS = (
    TracedQuantity.COLLECTIVES,
    TracedQuantity.CALLS,
    TracedQuantity.OPERATORS,
    TracedQuantity.EXCHANGED,
    TracedQuantity.WRITTEN,
)
IN_BYTES = (TracedQuantity.EXCHANGED, TracedQuantity.WRITTEN)
# A few steps of one launch settle only a large change in time.
FEWEST_STEPS, CLEAR_RISE = 5, 0.2
SMALLEST_SHARE = 0.05
# Added to both sides, so that a few more bytes or one more call on next to nothing is no large factor.
_SLACK = {TracedQuantity.EXCHANGED: 1e4, TracedQuantity.WRITTEN: 1e4, TracedQuantity.COLLECTIVES: 4}


@dataclass(frozen=True)
class Rise:
    quantity: TracedQuantity
    before: float
    after: float
    phase: str
    """That in which it grows most."""
    blames: list[Blame]
    collective: str | None = None
    """If the amounts are this one's alone."""

    @property
    def factor(self) -> float:
        return factor_of(self.quantity, self.before, self.after)

    @property
    def amounts(self) -> str:
        """As in "148 calls of allreduce_ against 6"."""
        after, before = (in_words(self.quantity, each) for each in (self.after, self.before))
        unit = (
            f"calls of {self.collective}" if self.collective else self.quantity.value.removeprefix("bytes ")
        )
        return f"{after} {unit} against {before}"

    def share(self, blamed: Blame) -> float:
        """Of all that grew. Other functions may have shrunk."""
        return blamed.extra / sum(each.extra for each in self.blames)

    @property
    def is_spread(self) -> bool:
        return self.share(self.blames[0]) < 0.5

    @property
    def leading(self) -> list[Blame]:
        return [each for each in self.blames if self.share(each) >= SMALLEST_SHARE] or self.blames[:1]

    @property
    def culprit(self) -> str:
        """A clause on the first of `blames`."""
        first = self.blames[0]
        share = f"{self.share(first):.0%} of the rise is"
        if self.is_spread:
            share = f"the rise is spread out, and its largest part, {self.share(first):.0%}, is"
        if not first.function.file:
            return f"{share} in {first.function.name}" + (
                "" if first.function == OUTSIDE else ", not in DeepSpeed"
            )
        caller = f", called by {first.caller.name}" if first.caller.file else ""
        return f"{share} under {first.function.name} ({first.function.file}:{first.function.line}){caller}"


def factor_of(quantity: TracedQuantity, before: float, after: float) -> float:
    slack = _SLACK.get(quantity, 1)
    return (after + slack) / (before + slack)


def in_words(quantity: TracedQuantity, amount: float) -> str:
    if quantity in IN_BYTES:
        return in_bytes(amount)
    return rounded(amount, 3) if quantity is TracedQuantity.CPU_TIME or amount < 100 else f"{amount:,.0f}"


def rise_in(
    quantity: TracedQuantity, baseline: Record, arm: Record, operators: Collection[str] = ()
) -> Rise | None:
    """However small. `operators` leaves out all others, whether or not they are collectives."""
    kinds = (TracedQuantity.OPERATORS, TracedQuantity.COLLECTIVES) if operators else (quantity,)
    before, after = (
        [charge for kind in kinds for charge in charges_of(each, kind, operators)] for each in (baseline, arm)
    )
    if total(after) <= total(before):
        return None
    earlier, later = (
        entries_of(charges_of(each, TracedQuantity.ENTRIES)) | {OUTSIDE: 0} for each in (baseline, arm)
    )
    if not (blames := blame(before, after, (earlier, later))):
        return None
    return Rise(quantity, total(before), total(after), _phase_that_grows(before, after), blames)


def counted_rises(baseline: Record, arm: Record) -> list[Rise]:
    """By the largest factor first."""
    others = [
        rise_in(quantity, baseline, arm) for quantity in COUNTS if quantity is not TracedQuantity.COLLECTIVES
    ]
    rises = filter(None, [_collective_rise(baseline, arm), *others])
    return sorted(
        (each for each in rises if each.factor > 1 + SMALLEST_EFFECT), key=lambda each: -each.factor
    )


def collective_behind(before: Mapping[str, float], after: Mapping[str, float]) -> str | None:
    """The collective that accounts for a rise in all their calls. One that replaces another does not."""
    extra = sum(after.values()) - sum(before.values())
    if extra <= 0:
        return None
    name = max(after, key=lambda name: after[name] - before.get(name, 0))
    return name if extra / 2 <= after[name] - before.get(name, 0) <= 2 * extra else None


def cpu_time_rise(baseline: Record, arm: Record) -> Rise | None:
    before, after = (
        [*map(total, charges_by_step(each, TracedQuantity.CPU_TIME))] for each in (baseline, arm)
    )
    return rise_in(TracedQuantity.CPU_TIME, baseline, arm) if is_clearly_more(before, after) else None


def is_clearly_more(before: Sequence[float], after: Sequence[float]) -> bool:
    """Every step took longer than every one of the others, and the median by a wide margin."""
    if min(len(before), len(after)) < FEWEST_STEPS:
        return False
    return min(after) > max(before) and bool(np.median(after) > (1 + CLEAR_RISE) * np.median(before))


def places_of(rises: Sequence[Rise]) -> list[Place]:
    places = (each.function.place for rise in rises for each in rise.leading)
    return list(dict.fromkeys(filter(None, places)))


def _collective_rise(baseline: Record, arm: Record) -> Rise | None:
    before, after = (
        summed((charge.operator, charge.amount) for charge in charges_of(each, TracedQuantity.COLLECTIVES))
        for each in (baseline, arm)
    )
    name = collective_behind(before, after)
    rise = rise_in(TracedQuantity.COLLECTIVES, baseline, arm, [name] if name else ())
    return rise and replace(rise, collective=name)


def _phase_that_grows(before: list[Charge], after: list[Charge]) -> str:
    grown = summed([*((c.phase, c.amount) for c in after), *((c.phase, -c.amount) for c in before)])
    return max(grown, key=grown.__getitem__)
