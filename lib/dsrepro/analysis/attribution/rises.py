"""Which counts are larger in one traced run than in another, and which functions are to blame?

A traced step *charges* each operator, collective or call to the stack of functions that it ran under.
`rise_in` takes one quantity through three steps:

1. `charges_of` reads both runs' charges, as on the mean rank.
2. `_assign_blame` finds the functions whose charges grew. One that runs more often only as its caller does
   passes the blame up to that caller, and work that only moved into a new function is not blamed.
3. A `Rise` holds the two totals and the blames, and words them.

`finding.py`, the gate and the searches over releases call this.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from dsrepro.analysis.statistics import SMALLEST_EFFECT
from dsrepro.contract.probes import Traced, TracedQuantity, TraceMode
from dsrepro.contract.results import StepRow
from dsrepro.system.wording import in_bytes, rounded
from dsrepro.values.place import Place
from dsrepro.values.record import Record

Key = TypeVar("Key")

COUNTS = (
    TracedQuantity.COLLECTIVES,
    TracedQuantity.CALLS,
    TracedQuantity.OPERATORS,
    TracedQuantity.EXCHANGED,
    TracedQuantity.WRITTEN,
)
IN_BYTES = (TracedQuantity.EXCHANGED, TracedQuantity.WRITTEN)
# A few steps of one launch settle only a large change in time.
FEWEST_STEPS = 5
CLEAR_RISE = 0.2
# A function with a smaller share of a rise is not listed.
SMALLEST_SHARE = 0.05
# A function is taken to run more often from this multiple on.
MORE_OFTEN = 1.2
# This is added to both sides, so that a few more bytes or calls on next to nothing make no large factor.
_SLACK = {TracedQuantity.EXCHANGED: 1e4, TracedQuantity.WRITTEN: 1e4, TracedQuantity.COLLECTIVES: 4}
# Each step measures one thing. Every quantity that is not here comes from the step that counts operators.
_MEASURED_IN = {
    TracedQuantity.CALLS: TraceMode.CALLS,
    TracedQuantity.ENTRIES: TraceMode.CALLS,
    TracedQuantity.CPU_TIME: TraceMode.CPU_TIME,
}
# An amount in bytes is shown with its own unit, as in "3 MiB written".
_WORDS_AFTER_BYTES = {TracedQuantity.EXCHANGED: "in collectives", TracedQuantity.WRITTEN: "written"}


@dataclass(frozen=True)
class ChargedFunction:
    """A function on a stack. Its line does not tell it apart, as lines move from release to release."""

    file: str
    name: str
    line: int = field(default=0, compare=False)

    @property
    def place(self) -> Place | None:
        return Place(self.file, self.line, self.name) if self.file else None


OUTSIDE = ChargedFunction("", "code outside DeepSpeed")
Stack = tuple[ChargedFunction, ...]
Entries = dict[ChargedFunction, float]
"""How often each function is called in a step."""


@dataclass(frozen=True)
class Charge:
    """An amount of one quantity that was spent under one stack."""

    phase: str
    stack: Stack
    """It runs from `OUTSIDE` down to the innermost function."""
    operator: str
    amount: float


@dataclass(frozen=True)
class Blame:
    """The part of a rise that one function is responsible for."""

    function: ChargedFunction
    caller: ChargedFunction
    phase: str
    extra: float


@dataclass(frozen=True)
class Rise:
    """One quantity that is larger in a step of the second run, with the functions to blame."""

    quantity: TracedQuantity
    before: float
    after: float
    phase: str
    """The phase in which it grows most."""
    blames: list[Blame]
    """The largest comes first."""
    collective: str | None = None
    """If this is given, the amounts are of this collective alone."""

    @property
    def factor(self) -> float:
        return growth_factor(self.quantity, self.before, self.after)

    @property
    def amounts(self) -> str:
        """Words both amounts, as in "148 calls of allreduce_ against 6"."""
        if self.collective:
            unit = f"calls of {self.collective}"
        else:
            unit = _WORDS_AFTER_BYTES.get(self.quantity, self.quantity.value)
        after = amount_in_words(self.quantity, self.after)
        before = amount_in_words(self.quantity, self.before)
        return f"{after} {unit} against {before}"

    def share(self, blamed: Blame) -> float:
        """Returns its share of all that grew, which exceeds the rise if other functions shrank."""
        return blamed.extra / sum(other.extra for other in self.blames)

    @property
    def is_spread(self) -> bool:
        return self.share(self.blames[0]) < 0.5

    @property
    def leading(self) -> list[Blame]:
        """The blames that are large enough to list, or else the first."""
        return [blamed for blamed in self.blames if self.share(blamed) >= SMALLEST_SHARE] or self.blames[:1]

    @property
    def culprit(self) -> str:
        """A clause on the first of `blames`."""
        first = self.blames[0]
        function = first.function
        if self.is_spread:
            share = f"the rise is spread out, and its largest part, {self.share(first):.0%}, is"
        else:
            share = f"{self.share(first):.0%} of the rise is"
        if function == OUTSIDE:
            return f"{share} in {function.name}"
        if not function.file:
            return f"{share} in {function.name}, not in DeepSpeed"
        caller = f", called by {first.caller.name}" if first.caller.file else ""
        return f"{share} under {function.name} ({function.file}:{function.line}){caller}"


def counted_rises(baseline: Record, arm: Record) -> list[Rise]:
    """Lists the counts that rose by more than `SMALLEST_EFFECT`, by the largest factor first."""
    rises = [_collective_rise(baseline, arm)]
    rises += [
        rise_in(quantity, baseline, arm) for quantity in COUNTS if quantity is not TracedQuantity.COLLECTIVES
    ]
    large = [rise for rise in rises if rise and rise.factor > 1 + SMALLEST_EFFECT]
    return sorted(large, key=lambda rise: -rise.factor)


def rise_in(
    quantity: TracedQuantity, baseline: Record, arm: Record, operators: Collection[str] = ()
) -> Rise | None:
    """Returns the rise in one quantity, however small.

    With `operators`, it counts only the calls of those, whether or not they are collectives.
    """
    kinds = (TracedQuantity.OPERATORS, TracedQuantity.COLLECTIVES) if operators else (quantity,)
    before = [charge for kind in kinds for charge in charges_of(baseline, kind, operators)]
    after = [charge for kind in kinds for charge in charges_of(arm, kind, operators)]
    if total(after) <= total(before):
        return None
    blames = _assign_blame(before, after, _entries(baseline), _entries(arm))
    if not blames:
        return None
    return Rise(quantity, total(before), total(after), _phase_that_grows(before, after), blames)


def cpu_time_rise(baseline: Record, arm: Record) -> Rise | None:
    """Returns the rise in CPU time only if it is clear, since time, unlike a count, is noisy."""
    before = [total(step) for step in _charges_by_step(baseline, TracedQuantity.CPU_TIME)]
    after = [total(step) for step in _charges_by_step(arm, TracedQuantity.CPU_TIME)]
    return rise_in(TracedQuantity.CPU_TIME, baseline, arm) if is_clearly_more(before, after) else None


def is_clearly_more(before: Sequence[float], after: Sequence[float]) -> bool:
    """Is every step of `after` longer than every one of `before`, and the median by a wide margin?"""
    if min(len(before), len(after)) < FEWEST_STEPS:
        return False
    return min(after) > max(before) and bool(np.median(after) > (1 + CLEAR_RISE) * np.median(before))


def _collective_rise(baseline: Record, arm: Record) -> Rise | None:
    """Returns the rise in the calls of one collective if that accounts for it, and else in those of all."""

    def calls_by_name(record: Record) -> dict[str, float]:
        charges = charges_of(record, TracedQuantity.COLLECTIVES)
        return summed((charge.operator, charge.amount) for charge in charges)

    name = collective_behind(calls_by_name(baseline), calls_by_name(arm))
    rise = rise_in(TracedQuantity.COLLECTIVES, baseline, arm, [name] if name else ())
    return replace(rise, collective=name) if rise else None


def collective_behind(before: Mapping[str, float], after: Mapping[str, float]) -> str | None:
    """Names the collective behind a rise in all their calls. One that only replaces another is not it."""
    extra = sum(after.values()) - sum(before.values())
    if extra <= 0:
        return None
    name = max(after, key=lambda name: after[name] - before.get(name, 0))
    return name if extra / 2 <= after[name] - before.get(name, 0) <= 2 * extra else None


def _phase_that_grows(before: list[Charge], after: list[Charge]) -> str:
    gains = [(charge.phase, charge.amount) for charge in after]
    losses = [(charge.phase, -charge.amount) for charge in before]
    return _largest_sum([*gains, *losses])


def growth_factor(quantity: TracedQuantity, before: float, after: float) -> float:
    """Says how many times `before` the amount `after` is, with some slack added to both."""
    slack = _SLACK.get(quantity, 1)
    return (after + slack) / (before + slack)


def amount_in_words(quantity: TracedQuantity, amount: float) -> str:
    """Formats an amount. A count need not be whole, as it is a mean over the ranks."""
    if quantity in IN_BYTES:
        return in_bytes(amount)
    if quantity is TracedQuantity.CPU_TIME or amount < 100:
        return rounded(amount, 3)
    return f"{amount:,.0f}"


def places_of(rises: Sequence[Rise]) -> list[Place]:
    """Lists the leading functions that are in DeepSpeed's source, each once and likeliest first."""
    places = (blamed.function.place for rise in rises for blamed in rise.leading)
    return list(dict.fromkeys(filter(None, places)))


# Reading a trace


def charges_of(record: Record, quantity: TracedQuantity, operators: Collection[str] = ()) -> list[Charge]:
    """Returns one step's charges on the mean rank. Of several steps, it takes that with the median total."""
    steps = sorted(_charges_by_step(record, quantity, operators), key=total)
    return steps[(len(steps) - 1) // 2] if steps else []


def _charges_by_step(
    record: Record, quantity: TracedQuantity, operators: Collection[str] = ()
) -> list[list[Charge]]:
    steps = []
    for index in traced_steps(record, _MEASURED_IN.get(quantity, TraceMode.OPERATORS)):
        charges = []
        for rank in record.raw:
            charges += _read_charges(trace_of(rank["steps"][index]), quantity, weight=1 / len(record.raw))
        steps.append([charge for charge in charges if not operators or charge.operator in operators])
    return steps


def traced_steps(record: Record, kind: TraceMode) -> list[int]:
    """Lists the positions of the steps that were traced in this way, and that made an update."""
    return [
        index
        for index, row in enumerate(record.raw[0]["steps"])
        if row.get("trace") and trace_of(row)["kind"] == kind and not row["skipped"]
    ]


def trace_of(row: StepRow) -> Traced:
    """Returns what the tracer measured in a step that is known to be traced. All ranks trace the same."""
    assert row["trace"]
    return row["trace"]


def _read_charges(traced: Traced, quantity: TracedQuantity, weight: float) -> list[Charge]:
    functions = [ChargedFunction(file, name, line) for file, line, name in traced["functions"]]
    # Every collective passes through DeepSpeed's `comm`, and what matters is who asked for it.
    is_collective = quantity in (TracedQuantity.COLLECTIVES, TracedQuantity.EXCHANGED)
    kept = {
        index: function
        for index, function in enumerate(functions)
        if not (is_collective and function.file.startswith("comm/"))
    }
    charges = []
    for phase, indices, charged_quantity, operator, amount in traced["charges"]:
        if charged_quantity == quantity:
            stack = (OUTSIDE, *(kept[index] for index in indices if index in kept))
            charges.append(Charge(phase, stack, operator, weight * amount))
    return charges


def _entries(record: Record) -> Entries:
    """Counts each function's calls. One that was already running before any phase began has 0."""
    charges = charges_of(record, TracedQuantity.ENTRIES)
    running = {function: 0.0 for charge in charges for function in charge.stack}
    called = summed((charge.stack[-1], charge.amount) for charge in charges)
    return running | called | {OUTSIDE: 0}


def total(charges: Iterable[Charge]) -> float:
    """Adds up the charges' amounts."""
    return sum(charge.amount for charge in charges)


def summed(pairs: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    """Adds up the amounts under each key."""
    sums: dict[Key, float] = defaultdict(float)
    for key, amount in pairs:
        sums[key] += amount
    return dict(sums)


def _largest_sum(pairs: Iterable[tuple[Key, float]]) -> Key:
    sums = summed(pairs)
    return max(sums, key=sums.__getitem__)


# Finding who is to blame


def _assign_blame(
    before: list[Charge], after: list[Charge], entries_before: Entries, entries_after: Entries
) -> list[Blame]:
    """Lists the functions that are responsible for a rise, largest first. It may be spent in others."""
    gains = _gains_by_stack(before, after, entries_before, entries_after)
    falls = _gains_by_stack(after, before, entries_after, entries_before)

    # Work that only moved into a new or renamed function shows as a fall under the same caller. So each
    # caller's fall is set against what its new callees gained.
    fallen = summed(
        (fall.function if fall.function in entries_after else fall.caller, fall.extra) for fall in falls
    )
    arrived = summed((gain.caller, gain.extra) for gain in gains if gain.function not in entries_before)
    gains_by_function: dict[ChargedFunction, list[Blame]] = defaultdict(list)
    extras: dict[ChargedFunction, float] = defaultdict(float)
    for gain in gains:
        is_new = gain.function not in entries_before
        moved_share = fallen.get(gain.caller, 0) / arrived[gain.caller] if is_new else 0.0
        gains_by_function[gain.function].append(gain)
        extras[gain.function] += gain.extra * max(0, 1 - moved_share)

    # Each function is listed once, with the caller and the phase under which it gained most.
    blames = []
    for function, parts in gains_by_function.items():
        if extras[function] > 0:
            caller = _largest_sum((part.caller, part.extra) for part in parts)
            phase = _largest_sum((part.phase, part.extra) for part in parts)
            blames.append(Blame(function, caller, phase, extras[function]))
    return sorted(blames, key=lambda blamed: -blamed.extra)


def _gains_by_stack(
    before: list[Charge], after: list[Charge], entries_before: Entries, entries_after: Entries
) -> list[Blame]:
    """Shares each innermost function's net rise, whoever calls it, among its stacks that grew."""

    def by_innermost(amounts: dict[tuple[str, Stack], float]) -> dict[ChargedFunction, float]:
        return summed((stack[-1], amount) for (_, stack), amount in amounts.items())

    old = summed(((charge.phase, charge.stack), charge.amount) for charge in before)
    new = summed(((charge.phase, charge.stack), charge.amount) for charge in after)
    grown = {key: amount - old.get(key, 0) for key, amount in new.items() if amount > old.get(key, 0)}
    old_by_function = by_innermost(old)
    new_by_function = by_innermost(new)
    grown_by_function = by_innermost(grown)
    gains = []
    for (phase, stack), amount in grown.items():
        innermost = stack[-1]
        net = new_by_function[innermost] - old_by_function.get(innermost, 0)
        if net > 0:
            index = _responsible_frame(stack, entries_before, entries_after)
            caller = stack[index - 1] if index else OUTSIDE
            gains.append(Blame(stack[index], caller, phase, net * amount / grown_by_function[innermost]))
    return gains


def _responsible_frame(stack: Stack, entries_before: Entries, entries_after: Entries) -> int:
    """A function that runs more often only because its caller does passes the blame up to that caller."""

    def runs_more(function: ChargedFunction) -> bool:
        if function not in entries_before:
            return True
        return entries_after.get(function, 0) > MORE_OFTEN * entries_before[function]

    innermost = len(stack) - 1
    index = innermost
    while index > 0 and runs_more(stack[index]) and runs_more(stack[index - 1]):
        index -= 1
    # With no function of DeepSpeed's in common, all would go to the engine's three methods.
    has_common_caller = any(function.file and not runs_more(function) for function in stack[:index])
    return index if has_common_caller else innermost
