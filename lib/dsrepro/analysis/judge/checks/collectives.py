"""The check `collectives`: did the ranks of each group issue the same ones, in the same order and size?

Before each collective, a rank writes it to its journal (`contract/journal.py`). `compare` lines the journals
up, group by group, and finds the first place where the ranks part:

    number   41           42           43
    rank 0   all_gather   all_gather   reduce_scatter
    rank 1   all_gather   all_gather   all_gather       <- they issue different ones
    rank 2   all_gather   all_gather   (has left)       <- or one never issues it

The ranks there form two `Side`s. `_with_reason` then tries to tell why they parted, from what each side was
doing and which modules it had run. docs/hangs.md lists the reasons, and `wording_ranks.py` words them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

from dsrepro.contract.journal import PASS_MARK, ProcessGroup, Stall
from dsrepro.values.journals import Collective, Journal
from dsrepro.values.record import Record

_TRAINING = ("forward", "backward", "update")
_PIPELINE_CALLS = (".train_batch", ".eval_batch")


class MismatchReason(Enum):
    """Why the ranks parted. Each value is the `kind` of the cause that a finding gives."""

    FEWER_BATCHES = "unequal batches"
    FEWER_TOKENS = "unequal tokens"
    FEWER_EVALUATIONS = "unequal evaluation"
    SAVES_ALONE = "save on one rank"
    LOADS_ALONE = "load on one rank"
    EVALUATES_ALONE = "evaluation on one rank"
    SKIPPED_MODULE = "skipped module"
    FEWER_CALLS = "unequal calls"
    OTHER_MODULES = "other modules"
    UNEQUAL_SIZES = "unequal sizes"
    UNEQUAL_TYPES = "unequal types in a collective"
    CALLS_ALONE = "collective on one rank"
    OTHER_ORDER = "order of groups"
    LEFT_EARLY = "early exit"
    OTHER_MODELS = "unequal models"
    OTHER_PASS = "unequal passes"
    OTHER_GRADIENTS = "unequal gradients"
    MORE_ROUNDS = "unequal loops"


_REASON_IF_ALONE = {
    "saving": MismatchReason.SAVES_ALONE,
    "loading": MismatchReason.LOADS_ALONE,
    "evaluating": MismatchReason.EVALUATES_ALONE,
    "generating": MismatchReason.EVALUATES_ALONE,
}


@dataclass(frozen=True)
class Side:
    """Some ranks that do the same thing at the place where the ranks part."""

    ranks: tuple[int, ...]
    collective: Collective | None
    """What they issued there. It is None if they have left."""
    history: list[Collective]
    """The first of these ranks' collectives in all groups, up to and with that one."""
    later: list[Collective] = field(default_factory=list)
    """What that rank went on to issue."""

    @property
    def activity(self) -> str:
        return self.collective.site.activity if self.collective else "leaving"

    @property
    def module(self) -> str:
        """The latest module that was called, if any was."""
        return next((issued.modules[-1] for issued in reversed(self.history) if issued.modules), "")


@dataclass(frozen=True)
class CollectiveMismatch:
    """Where the ranks of a group part, and why if that can be told."""

    step: int
    group: ProcessGroup
    sides: tuple[Side, ...]
    """There are two, or none if the journals do not reach back to it. It is then at `step` or before."""
    reason: MismatchReason | None = None
    odd: Side | None = None
    """The side that the reason is about, such as the one that skipped a module."""
    modules: tuple[str, ...] = ()
    """The module that was skipped, or the two that the sides run in each other's place."""
    rounds: tuple[int, ...] = ()
    """How often `odd` and the other side have issued the collective that `odd` repeats."""

    @property
    def origin(self) -> str | None:
        """Whose fault it is. With one exception, every reason that we can name is the script's doing."""
        if not self.reason:
            return None
        # The type of what an engine sends may be its own choice, or may follow from the script's tensors.
        collective = self.odd.collective if self.odd else None
        if self.reason == MismatchReason.UNEQUAL_TYPES and collective and collective.site.is_engines:
            return None
        return "your_code"


@dataclass(frozen=True)
class ComparedCollectives:
    """The result of the check."""

    count: int
    groups: int
    """So many collectives were compared, in so many groups. Other groups had a rank without a journal."""
    parting: CollectiveMismatch | None
    """The earliest mismatch in any group, or None if the ranks agree."""


class _ForwardPass(NamedTuple):
    step: int
    modules: list[str]


def compare(journals: dict[int, Journal], stall: Stall | None, was_signalled: bool) -> ComparedCollectives:
    """Compares the ranks' journals. `was_signalled` says that the ranks were told to end from outside."""
    groups = {}
    for journal in journals.values():
        for collective in journal.collectives:
            if collective.number:  # Sends and receives have no number, and are not compared.
                groups[_group_key(collective.group)] = collective.group

    left = _ranks_that_left(journals, stall, was_signalled)
    known_ranks = {rank for rank, journal in journals.items() if journal.collectives or rank in left}
    counts = []
    mismatches = []
    for group in groups.values():
        if known_ranks.issuperset(group.members):
            lined_up = _GroupJournals(group, journals)
            counts.append(min(lined_up.totals.values()))
            mismatch = lined_up.find_unequal() or lined_up.find_missing(left, stall)
            if mismatch:
                mismatches.append(mismatch)

    earliest = min(mismatches, key=lambda mismatch: mismatch.step, default=None)
    if earliest and earliest.sides:
        earliest = _with_reason(earliest)
    return ComparedCollectives(count=sum(counts), groups=len(counts), parting=earliest)


def compare_loop_ranks(record: Record) -> ComparedCollectives:
    """Compares the collectives of a run of our own loop."""
    if not record.finished:
        # Once one rank had failed, we ended the others.
        return compare(record.journals, stall=None, was_signalled=True)

    # A run that finished keeps no journals, but only each rank's count and hash for each group.
    totals: dict[str, set[tuple[int, int]]] = {}
    for result in record.raw:
        for name, (count, digest) in result.get("collectives", {}).items():
            totals.setdefault(name, set()).add((count, digest))
    unequal_groups = [name for name, distinct in totals.items() if len(distinct) > 1]
    mismatch = None
    if unequal_groups:
        group = ProcessGroup(unequal_groups[0], members=(), backend="")
        mismatch = CollectiveMismatch(len(record.steps), group, sides=())
    compared = sum(min(count for count, _ in distinct) for distinct in totals.values())
    return ComparedCollectives(count=compared, groups=len(totals), parting=mismatch)


def _group_key(group: ProcessGroup) -> tuple[str, tuple[int, ...]]:
    return group.name, group.members


def _ranks_that_left(journals: dict[int, Journal], stall: Stall | None, was_signalled: bool) -> set[int]:
    """Returns the ranks that ended of their own accord. One that failed or was told to end is excused."""
    if stall:
        pulses = {int(rank): pulse for rank, pulse in stall["pulses"].items()}
    elif was_signalled:
        return set()
    else:
        pulses = {rank: journal.pulse for rank, journal in journals.items() if journal.pulse}
    return {
        rank
        for rank, pulse in pulses.items()
        if (pulse["has_exited"] or pulse["activity"] == "leaving") and not pulse["has_failed"]
    }


class _GroupJournals:
    """The collectives of one process group, lined up across its ranks by their number in that group."""

    def __init__(self, group: ProcessGroup, journals: dict[int, Journal]) -> None:
        self._group = group
        self._journals = journals
        key = _group_key(group)
        self._issued: dict[int, dict[int, Collective]] = {}
        for rank in group.members:
            self._issued[rank] = {
                collective.number: collective
                for collective in journals[rank].collectives
                if collective.number and _group_key(collective.group) == key
            }
        self.totals = {rank: max(by_number, default=0) for rank, by_number in self._issued.items()}
        """How many collectives each rank has issued in this group."""

    def find_unequal(self) -> CollectiveMismatch | None:
        """Finds the first place in which two ranks issued different collectives."""
        for number in sorted(set().union(*self._issued.values())):
            issued = self._issued_at(number)
            if len({collective.digest for collective in issued.values()}) == 1:
                continue
            if _any_is_unwinding(issued):
                return None  # The error that it was handling came first.
            if len({collective.operation for collective in issued.values()}) == 1:
                # Only the running hashes differ, so the ranks parted in lines that the journals have dropped.
                return CollectiveMismatch(_earliest_step(issued), self._group, sides=())
            hidden = self._find_hidden_before(number)
            return hidden or self._split_into_sides(issued, key=lambda collective: collective.operation)
        return None

    def find_missing(self, left: set[int], stall: Stall | None) -> CollectiveMismatch | None:
        """Finds a collective that some rank will never issue, as it has left or waits in another group."""
        number = min(self.totals.values()) + 1
        issued = self._issued_at(number)
        if not issued or _any_is_unwinding(issued):
            return None
        behind = [rank for rank, total in self.totals.items() if total < number]
        gone = [rank for rank in behind if rank in left]
        # A rank that is merely slow is no mismatch. In a deadlock, the one that is behind is waiting too.
        is_deadlock = stall and not stall["waited_for"] and behind[0] in stall["waiting"]
        if not gone and not is_deadlock:
            return None

        awaited = next(iter(issued.values()))
        ahead = self._side(tuple(issued), awaited)
        absent_ranks = tuple(gone or behind)
        history = self._journals[absent_ranks[0]].collectives
        absent = Side(absent_ranks, None if gone else history[-1], history)
        hidden = self._find_hidden_before(number)
        return hidden or CollectiveMismatch(awaited.step, self._group, (ahead, absent))

    def _find_hidden_before(self, mismatch_number: int) -> CollectiveMismatch | None:
        """Looks back, as far as the step before, for equal collectives that served different activities.

        Those can hide a mismatch for a while. Under ZeRO-3, one rank's evaluation in a callback gathers the
        same weights as the others' next forward pass.
        """
        step = _earliest_step(self._issued_at(mismatch_number))
        earliest = None
        for number in range(mismatch_number - 1, 0, -1):
            issued = self._issued_at(number)
            if not issued or max(collective.step for collective in issued.values()) < step - 1:
                break
            sites = [collective.site for collective in issued.values()]
            if any(site.is_engines for site in sites) and len({site.activity for site in sites}) > 1:
                earliest = issued
        if not earliest:
            return None
        return self._split_into_sides(earliest, key=lambda collective: collective.site.activity)

    def _issued_at(self, number: int) -> dict[int, Collective]:
        """Returns, by rank, the collective with this number, for the ranks whose journal has it."""
        return {rank: by_number[number] for rank, by_number in self._issued.items() if number in by_number}

    def _split_into_sides(
        self, issued: dict[int, Collective], key: Callable[[Collective], object]
    ) -> CollectiveMismatch:
        """Groups the ranks by `key`, and takes the smallest and the largest group as the two sides."""
        ranks_by_key: dict[object, list[int]] = {}
        for rank, collective in issued.items():
            ranks_by_key.setdefault(key(collective), []).append(rank)
        by_size = sorted(ranks_by_key.values(), key=len)
        in_rank_order = sorted([by_size[0], by_size[-1]])
        sides = tuple(self._side(tuple(ranks), issued[ranks[0]]) for ranks in in_rank_order)
        return CollectiveMismatch(_earliest_step(issued), self._group, sides)

    def _side(self, ranks: tuple[int, ...], collective: Collective) -> Side:
        collectives = self._journals[ranks[0]].collectives
        end = collectives.index(collective) + 1
        return Side(ranks, collective, history=collectives[:end], later=collectives[end:])


def _earliest_step(issued: dict[int, Collective]) -> int:
    return min(collective.step for collective in issued.values())


def _any_is_unwinding(issued: dict[int, Collective]) -> bool:
    return any(collective.is_unwinding for collective in issued.values())


def _with_reason(mismatch: CollectiveMismatch) -> CollectiveMismatch:
    """Adds the first reason that fits a mismatch between two sides, if any does."""
    # These go by what the two sides are doing. Each asks whether `odd` is the one that strayed from `rest`.
    for find_reason in (_stopped_early, _works_alone, _sends_another_type, _script_strays):
        for odd, rest in _both_ways(mismatch):
            reason = find_reason(odd, rest)
            if reason:
                return replace(mismatch, reason=reason, odd=odd)

    # The others go by the modules and passes that led there, in which a pipeline's stages rightly differ.
    if _are_different_stages(*mismatch.sides):
        return mismatch
    return (
        _explain_by_loop(mismatch)
        or _explain_by_modules(mismatch)
        or _explain_by_passes(mismatch)
        or mismatch
    )


def _both_ways(mismatch: CollectiveMismatch) -> list[tuple[Side, Side]]:
    first, second = mismatch.sides
    return [(first, second), (second, first)]


def _stopped_early(odd: Side, rest: Side) -> MismatchReason | None:
    """Finds that `odd` has come to the end of something that both were doing."""
    is_out_of_data = odd.collective is None or odd.collective.has_run_out
    rest_has_data = rest.collective and not rest.collective.has_run_out
    if odd.activity == rest.activity and not (is_out_of_data and rest_has_data):
        return None
    earlier = odd.history[:-1] if odd.collective else odd.history
    was_doing = earlier[-1].site.activity if earlier else None
    if was_doing == rest.activity == "generating":
        return MismatchReason.FEWER_TOKENS
    if was_doing == rest.activity == "evaluating":
        return MismatchReason.FEWER_EVALUATIONS
    if is_out_of_data and rest.activity in _TRAINING and odd.activity not in _TRAINING:
        return MismatchReason.FEWER_BATCHES
    return None


def _works_alone(odd: Side, rest: Side) -> MismatchReason | None:
    """Finds that only `odd` saves, loads or evaluates, as under an `if rank == 0`."""
    return _REASON_IF_ALONE.get(odd.activity) if odd.activity != rest.activity else None


def _sends_another_type(odd: Side, rest: Side) -> MismatchReason | None:
    """Finds that both sides make the same call, with tensors that differ only in their type."""
    if not odd.collective or not rest.collective or odd.collective.site != rest.collective.site:
        return None
    odd_operation = odd.collective.operation
    rest_operation = rest.collective.operation
    if odd_operation.dtype == rest_operation.dtype:
        return None
    # Within a pass, an engine's like collectives may be for other modules, which is then the cause.
    if odd.collective.site.is_engines and not _are_different_stages(odd, rest):
        return None
    is_otherwise_equal = odd_operation._replace(dtype="") == rest_operation._replace(dtype="")
    return MismatchReason.UNEQUAL_TYPES if is_otherwise_equal else None


def _script_strays(odd: Side, rest: Side) -> MismatchReason | None:
    """Finds that `odd` has left, or that its collective is the script's own and has no counterpart."""
    if odd.collective is None:
        return MismatchReason.LEFT_EARLY
    if rest.collective is None or odd.collective.site.is_engines:
        return None
    if rest.collective.site.is_engines:
        return MismatchReason.CALLS_ALONE

    # Both collectives are the script's own.
    if odd.collective.group != rest.collective.group:
        return MismatchReason.OTHER_ORDER
    is_same_line = odd.collective.site.calls == rest.collective.site.calls
    if is_same_line and odd.collective.operation.size != rest.collective.operation.size:
        return MismatchReason.UNEQUAL_SIZES
    if odd.collective.step <= rest.collective.step and _is_at_new_line(odd) and not _is_at_new_line(rest):
        return MismatchReason.CALLS_ALONE
    return None


def _is_at_new_line(side: Side) -> bool:
    """Whether this is the first collective that is known to come from its line of the script."""
    return all(earlier.site.calls != side.history[-1].site.calls for earlier in side.history[:-1])


def _are_different_stages(first: Side, second: Side) -> bool:
    """Whether the sides are different stages of a DeepSpeed pipeline, which begin with different modules."""
    calls = [call for collective in first.history for call in collective.site.calls]
    is_pipeline = any(call.startswith("deepspeed.") and call.endswith(_PIPELINE_CALLS) for call in calls)
    return is_pipeline and _first_module(first) != _first_module(second)


def _first_module(side: Side) -> str:
    called = (name for collective in side.history for name in collective.modules)
    return next((name for name in called if not name.startswith(PASS_MARK)), "")


def _explain_by_loop(mismatch: CollectiveMismatch) -> CollectiveMismatch | None:
    """Finds that one side issues again what both have just issued from one line, while the other goes on."""
    for odd, rest in _both_ways(mismatch):
        repeated = odd.collective
        # A loop that calls modules is better told by those.
        if not repeated or repeated.modules or not rest.collective:
            continue
        # An engine issues many collectives that look alike from one line, unless they name their weight.
        if repeated.site.is_engines and not repeated.weight:
            continue
        odd_rounds = _times_in_last_pass(odd.history, repeated)
        rest_rounds = _times_in_last_pass(rest.history[:-1], repeated)
        if odd_rounds > rest_rounds > 0:
            rounds = (odd_rounds, rest_rounds)
            return replace(mismatch, reason=MismatchReason.MORE_ROUNDS, odd=odd, rounds=rounds)
    return None


def _times_in_last_pass(history: list[Collective], sought: Collective) -> int:
    """Counts the collectives like `sought` since the latest forward pass of its step began."""
    times = 0
    for issued in reversed(history):
        if issued.step != sought.step:
            break
        if (issued.site, issued.operation, issued.weight) == (sought.site, sought.operation, sought.weight):
            times += 1
        if any(name.startswith(PASS_MARK) for name in issued.modules):
            break
    return times


def _explain_by_modules(mismatch: CollectiveMismatch) -> CollectiveMismatch | None:
    """Finds that the sides ran different modules in the forward passes of the step in which they part."""
    first, second = mismatch.sides
    first_passes = list(_forward_passes(first))
    second_passes = list(_forward_passes(second))
    known_orders = [forward.modules for forward in first_passes + second_passes]
    first_in_step = [forward.modules for forward in first_passes if forward.step == mismatch.step]
    second_in_step = [forward.modules for forward in second_passes if forward.step == mismatch.step]

    # The passes are held against each other in pairs, from the latest back.
    for first_modules, second_modules in reversed(list(zip(first_in_step, second_in_step, strict=False))):
        explained = _explain_by_one_pass(mismatch, first_modules, second_modules, known_orders)
        if explained:
            return explained

    # Once a side has ended its pass, it has skipped whatever only the other side called.
    for odd, odd_passes, rest_passes in (
        (first, first_in_step, second_in_step),
        (second, second_in_step, first_in_step),
    ):
        called = {name for modules in odd_passes for name in modules}
        called_by_rest = [name for modules in rest_passes for name in modules]
        skipped = next((name for name in called_by_rest if name not in called), "")
        if skipped and odd.activity != "forward":
            return replace(mismatch, reason=MismatchReason.SKIPPED_MODULE, odd=odd, modules=(skipped,))
    return None


def _explain_by_one_pass(
    mismatch: CollectiveMismatch,
    first_modules: list[str],
    second_modules: list[str],
    known_orders: list[list[str]],
) -> CollectiveMismatch | None:
    """Explains the first place where the sides' passes call different modules, if there is such a place."""
    shared_length = min(len(first_modules), len(second_modules))
    place = next((n for n in range(shared_length) if first_modules[n] != second_modules[n]), None)
    if place is None:
        return None

    first, second = mismatch.sides
    for odd, odd_modules, rest_modules in (
        (second, second_modules, first_modules),
        (first, first_modules, second_modules),
    ):
        # `odd` skipped the other's module if it never gets to it, and runs one that is known to come later.
        skipped = rest_modules[place]
        instead = odd_modules[place]
        if skipped in odd_modules[place:]:
            continue
        if any(_comes_before(skipped, instead, modules) for modules in known_orders):
            reason = MismatchReason.FEWER_CALLS if skipped in odd_modules else MismatchReason.SKIPPED_MODULE
            return replace(mismatch, reason=reason, odd=odd, modules=(skipped,))
    swapped = (first_modules[place], second_modules[place])
    return replace(mismatch, reason=MismatchReason.OTHER_MODULES, odd=first, modules=swapped)


def _forward_passes(side: Side) -> Iterator[_ForwardPass]:
    """Cuts the modules that a side has called into forward passes, at each call of the whole model."""
    step = 0
    modules: list[str] = []
    for collective in side.history + side.later:
        for name in collective.modules:
            if name.startswith(PASS_MARK):
                yield _ForwardPass(step, modules)
                step = collective.step
                modules = []
            modules.append(name)
    yield _ForwardPass(step, modules)


def _comes_before(earlier: str, later: str, modules: list[str]) -> bool:
    return earlier in modules and later in modules[modules.index(earlier) :]


def _explain_by_passes(mismatch: CollectiveMismatch) -> CollectiveMismatch | None:
    """Explains unequal collectives of the engine's, where both sides have called the same modules so far."""
    first, second = mismatch.sides
    if not (first.collective and second.collective):
        return None
    if not (first.collective.site.is_engines and second.collective.site.is_engines):
        return None
    if not (first.module or second.module):
        # Before any pass, an engine's broadcasts carry the model's weights.
        are_broadcasts = first.collective.operation.kind == second.collective.operation.kind == "broadcast"
        return replace(mismatch, reason=MismatchReason.OTHER_MODELS, odd=first) if are_broadcasts else None

    for odd, rest in _both_ways(mismatch):
        if rest.activity != "backward":
            continue
        odd_passes = _passes_begun(odd, mismatch.step)
        rest_passes = _passes_begun(rest, mismatch.step)
        if odd_passes > rest_passes:
            return replace(mismatch, reason=MismatchReason.OTHER_PASS, odd=odd)
        if odd_passes == rest_passes and odd.activity in ("backward", "update"):
            return replace(mismatch, reason=MismatchReason.OTHER_GRADIENTS, odd=odd)
    return None


def _passes_begun(side: Side, step: int) -> int:
    in_step = [collective for collective in side.history if collective.step == step]
    return sum(name.startswith(PASS_MARK) for collective in in_step for name in collective.modules)
