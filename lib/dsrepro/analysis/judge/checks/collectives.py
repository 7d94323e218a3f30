"""The check `collectives`: did the ranks of each group issue the same ones, in the same order and size?"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum

from dsrepro.contract.journal import PASS_MARK, ProcessGroup, Stall
from dsrepro.values.record import Record
from dsrepro.values.recording import Collective, Journal

_TRAINING = ("forward", "backward", "update")
_PIPELINE_CALLS = (".train_batch", ".eval_batch")


class MismatchReason(Enum):
    """Each value is the kind of a cause."""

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


@dataclass(frozen=True)
class Side:
    """These ranks do alike where the ranks part."""

    ranks: tuple[int, ...]
    collective: Collective | None
    """This is None if they have left."""
    history: list[Collective]
    """These are the first one's collectives in all groups, up to and with that one."""
    later: list[Collective] = field(default_factory=list)

    @property
    def activity(self) -> str:
        return self.collective.site.activity if self.collective else "leaving"

    @property
    def module(self) -> str:
        """This is the latest that was called."""
        return next((each.modules[-1] for each in reversed(self.history) if each.modules), "")


@dataclass(frozen=True)
class CollectiveMismatch:
    step: int
    group: ProcessGroup
    sides: tuple[Side, ...]
    """There are two, or none if the journals do not reach back to it. It is then at `step` or before."""
    reason: MismatchReason | None = None
    odd: Side | None = None
    """This is the side that the reason is about."""
    modules: tuple[str, ...] = ()
    """This is the module that was skipped, or the two that the sides run in each other's place."""
    rounds: tuple[int, ...] = ()
    """This is how often `odd` and the other side have issued the collective that `odd` repeats."""

    @property
    def origin(self) -> str | None:
        """The type of what an engine sends may be its own choice, or may follow from the script's tensors."""
        collective = self.odd.collective if self.odd else None
        is_engines_type = (
            self.reason == MismatchReason.UNEQUAL_TYPES and collective and collective.site.is_engines
        )
        return "your_code" if self.reason and not is_engines_type else None


@dataclass(frozen=True)
class ComparedCollectives:
    count: int
    groups: int
    """So many collectives were compared, in so many groups. Others had a rank without a journal."""
    parting: CollectiveMismatch | None


def compare(journals: dict[int, Journal], stall: Stall | None, was_signalled: bool) -> ComparedCollectives:
    groups = {
        each.group[:2]: each.group for own in journals.values() for each in own.collectives if each.number
    }
    left = _ranks_that_left(journals, stall, was_signalled)
    counts = []
    partings = []
    for group in groups.values():
        if all(rank in journals and (journals[rank].collectives or rank in left) for rank in group.members):
            issued = _InGroup(group, journals)
            counts.append(min(issued.totals.values()))
            partings.append(issued.mismatch() or issued.absence(left, stall))
    first = min(filter(None, partings), key=lambda each: each.step, default=None)
    return ComparedCollectives(
        sum(counts), len(counts), _explained(first) if first and first.sides else first
    )


def of_our_ranks(record: Record) -> ComparedCollectives:
    """A run that finished keeps only each group's totals. One that failed had its other ranks ended."""
    if not record.finished:
        return compare(record.journals, None, was_signalled=True)
    totals: dict[str, set[tuple[int, int]]] = {}
    for result in record.raw:
        for name, (count, digest) in result.get("collectives", {}).items():
            totals.setdefault(name, set()).add((count, digest))
    unlike = [name for name, own in totals.items() if len(own) > 1]
    parting = CollectiveMismatch(len(record.steps), ProcessGroup(unlike[0], (), ""), ()) if unlike else None
    return ComparedCollectives(sum(min(own)[0] for own in totals.values()), len(totals), parting)


def _ranks_that_left(journals: dict[int, Journal], stall: Stall | None, was_signalled: bool) -> set[int]:
    """A rank that failed, or was told to end, has a reason of its own to be missing."""
    pulses = {rank: own.pulse for rank, own in journals.items() if own.pulse and not was_signalled}
    if stall:
        pulses = {int(rank): pulse for rank, pulse in stall["pulses"].items()}
    return {
        rank
        for rank, pulse in pulses.items()
        if (pulse["has_exited"] or pulse["activity"] == "leaving") and not pulse["has_failed"]
    }


class _InGroup:
    def __init__(self, group: ProcessGroup, journals: dict[int, Journal]) -> None:
        self._group = group
        self._journals = journals
        self._issued = {
            rank: {
                each.number: each
                for each in journals[rank].collectives
                if each.number and each.group[:2] == group[:2]
            }
            for rank in group.members
        }
        self.totals = {rank: max(own, default=0) for rank, own in self._issued.items()}

    def mismatch(self) -> CollectiveMismatch | None:
        """Two ranks issued different collectives in the same place."""
        for number in sorted(set().union(*self._issued.values())):
            issued = self._at(number)
            if len({each.digest for each in issued.values()}) == 1:
                continue
            if any(each.is_unwinding for each in issued.values()):
                return None  # The error that it was handling came first.
            if len({each.operation for each in issued.values()}) == 1:
                return CollectiveMismatch(min(each.step for each in issued.values()), self._group, ())
            return self._first_at_odds(number) or self._parting(issued, lambda each: each.operation)
        return None

    def absence(self, left: set[int], stall: Stall | None) -> CollectiveMismatch | None:
        """A rank will never issue what another waits in: it has left, or it waits in another group."""
        number = min(self.totals.values()) + 1
        issued = self._at(number)
        if not issued or any(each.is_unwinding for each in issued.values()):
            return None
        behind = [rank for rank, total in self.totals.items() if total < number]
        gone = [rank for rank in behind if rank in left]
        is_deadlock = stall and not stall["waited_for"] and behind[0] in stall["waiting"]
        if not gone and not is_deadlock:
            return None
        first = next(iter(issued))
        ahead = self._side(tuple(issued), issued[first])
        history = self._journals[(gone or behind)[0]].collectives
        absent = Side(tuple(gone or behind), None if gone else history[-1], history)
        return self._first_at_odds(number) or CollectiveMismatch(
            issued[first].step, self._group, (ahead, absent)
        )

    def _first_at_odds(self, mismatch: int) -> CollectiveMismatch | None:
        """Equal collectives can hide a parting for a while, as a callback's pass and a step's do."""
        step = min(each.step for each in self._at(mismatch).values())
        found = None
        for number in range(mismatch - 1, 0, -1):
            issued = self._at(number)
            sites = [each.site for each in issued.values()]
            if not issued or max(each.step for each in issued.values()) < step - 1:
                break
            if any(site.is_engines for site in sites) and len({site.activity for site in sites}) > 1:
                found = issued
        return self._parting(found, lambda each: each.site.activity) if found else None

    def _at(self, number: int) -> dict[int, Collective]:
        return {rank: own[number] for rank, own in self._issued.items() if number in own}

    def _parting(
        self, issued: dict[int, Collective], key: Callable[[Collective], object]
    ) -> CollectiveMismatch:
        alike: dict[object, list[int]] = {}
        for rank, each in issued.items():
            alike.setdefault(key(each), []).append(rank)
        by_size = sorted(alike.values(), key=len)
        sides = [self._side(tuple(ranks), issued[ranks[0]]) for ranks in sorted([by_size[0], by_size[-1]])]
        return CollectiveMismatch(min(each.step for each in issued.values()), self._group, tuple(sides))

    def _side(self, ranks: tuple[int, ...], collective: Collective) -> Side:
        issued = self._journals[ranks[0]].collectives
        end = issued.index(collective) + 1
        return Side(ranks, collective, issued[:end], issued[end:])


def _explained(parting: CollectiveMismatch) -> CollectiveMismatch:
    one, other = parting.sides
    for reason_of in (_of_stopping, _of_one_ranks_work, _of_types, _of_script):
        for odd, rest in ((one, other), (other, one)):
            reason = reason_of(odd, rest)
            if reason:
                return replace(parting, reason=reason, odd=odd)
    if _are_other_stages(one, other):
        return parting
    for with_reason in (_with_rounds, _with_modules, _with_passes):
        explained = with_reason(parting)
        if explained.reason:
            return explained
    return parting


def _of_stopping(odd: Side, rest: Side) -> MismatchReason | None:
    """`odd` has come to the end of something that both were doing."""
    has_run_out = odd.collective is None or odd.collective.has_run_out
    if odd.activity != rest.activity or (has_run_out and rest.collective and not rest.collective.has_run_out):
        before = odd.history[:-1] if odd.collective else odd.history
        was_doing = before[-1].site.activity if before else None
        if was_doing == rest.activity == "generating":
            return MismatchReason.FEWER_TOKENS
        if was_doing == rest.activity == "evaluating":
            return MismatchReason.FEWER_EVALUATIONS
        if has_run_out and rest.activity in _TRAINING and odd.activity not in _TRAINING:
            return MismatchReason.FEWER_BATCHES
    return None


def _of_one_ranks_work(odd: Side, rest: Side) -> MismatchReason | None:
    reasons = {
        "saving": MismatchReason.SAVES_ALONE,
        "loading": MismatchReason.LOADS_ALONE,
        "evaluating": MismatchReason.EVALUATES_ALONE,
        "generating": MismatchReason.EVALUATES_ALONE,
    }
    return reasons.get(odd.activity) if odd.activity != rest.activity else None


def _of_types(odd: Side, rest: Side) -> MismatchReason | None:
    """Within a pass, an engine's like collectives may be for other modules, which is then the cause."""
    ours = odd.collective
    theirs = rest.collective
    if not ours or not theirs or ours.site != theirs.site or ours.operation.dtype == theirs.operation.dtype:
        return None
    if ours.site.is_engines and not _are_other_stages(odd, rest):
        return None
    is_otherwise_equal = ours.operation._replace(dtype="") == theirs.operation._replace(dtype="")
    return MismatchReason.UNEQUAL_TYPES if is_otherwise_equal else None


def _are_other_stages(one: Side, other: Side) -> bool:
    """The stages of a pipeline are meant to run other modules, and in other turns."""
    calls = [call for each in one.history for call in each.site.calls]
    if not any(call.startswith("deepspeed.") and call.endswith(_PIPELINE_CALLS) for call in calls):
        return False
    return _first_module(one) != _first_module(other)


def _first_module(side: Side) -> str:
    called = (name for each in side.history for name in each.modules)
    return next((name for name in called if not name.startswith(PASS_MARK)), "")


def _of_script(odd: Side, rest: Side) -> MismatchReason | None:
    ours = odd.collective
    theirs = rest.collective
    if ours is None:
        return MismatchReason.LEFT_EARLY
    if theirs is None or ours.site.is_engines:
        return None
    if theirs.site.is_engines:
        return MismatchReason.CALLS_ALONE
    if ours.group != theirs.group:
        return MismatchReason.OTHER_ORDER
    if ours.site.calls == theirs.site.calls and ours.operation.size != theirs.operation.size:
        return MismatchReason.UNEQUAL_SIZES
    return (
        MismatchReason.CALLS_ALONE
        if ours.step <= theirs.step and _is_new(odd) and not _is_new(rest)
        else None
    )


def _is_new(side: Side) -> bool:
    """Whether this is the first collective that is known to come from its line of the script."""
    return all(each.site.calls != side.history[-1].site.calls for each in side.history[:-1])


def _with_modules(parting: CollectiveMismatch) -> CollectiveMismatch:
    """The two sides' forward passes are held against each other, from the latest back."""
    one, other = parting.sides
    ours = list(_passes(one))
    theirs = list(_passes(other))
    our_step = [modules for step, modules in ours if step == parting.step]
    their_step = [modules for step, modules in theirs if step == parting.step]
    for first, second in reversed(list(zip(our_step, their_step, strict=False))):
        place = next(
            (n for n, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), None
        )
        if place is None:
            continue
        known = [modules for _, modules in ours + theirs]
        for side, own, others in ((other, second, first), (one, first, second)):
            skipped = others[place]
            following = own[place]
            if skipped not in own[place:] and any(
                _comes_before(skipped, following, modules) for modules in known
            ):
                reason = MismatchReason.FEWER_CALLS if skipped in own else MismatchReason.SKIPPED_MODULE
                return replace(parting, reason=reason, odd=side, modules=(skipped,))
        return replace(
            parting, reason=MismatchReason.OTHER_MODULES, odd=one, modules=(first[place], second[place])
        )
    # Once both have ended their pass, what only one of them called was skipped by the other.
    for side, passes, others_passes in ((one, our_step, their_step), (other, their_step, our_step)):
        called = {name for modules in passes for name in modules}
        skipped = next((name for modules in others_passes for name in modules if name not in called), "")
        if skipped and side.activity != "forward":
            return replace(parting, reason=MismatchReason.SKIPPED_MODULE, odd=side, modules=(skipped,))
    return parting


def _with_passes(parting: CollectiveMismatch) -> CollectiveMismatch:
    """This is for sides whose forward passes called the same modules, as far as both have got."""
    one, other = parting.sides
    if not (one.collective and other.collective):
        return parting
    if not (one.collective.site.is_engines and other.collective.site.is_engines):
        return parting
    if not (one.module or other.module):
        # Before any pass, an engine's broadcasts carry the model's weights.
        are_broadcasts = one.collective.operation.kind == other.collective.operation.kind == "broadcast"
        return replace(parting, reason=MismatchReason.OTHER_MODELS, odd=one) if are_broadcasts else parting
    for odd, rest in ((one, other), (other, one)):
        if rest.activity != "backward":
            continue
        if _passes_begun(odd, parting.step) > _passes_begun(rest, parting.step):
            return replace(parting, reason=MismatchReason.OTHER_PASS, odd=odd)
        if _passes_begun(rest, parting.step) > _passes_begun(odd, parting.step):
            continue
        if odd.activity in ("backward", "update"):
            return replace(parting, reason=MismatchReason.OTHER_GRADIENTS, odd=odd)
    return parting


def _with_rounds(parting: CollectiveMismatch) -> CollectiveMismatch:
    """One side issues again what both have just issued from the same line, while the other has gone on."""
    one, other = parting.sides
    for odd, rest in ((one, other), (other, one)):
        repeated = odd.collective
        # A loop that calls modules is better told by those.
        if not repeated or repeated.modules or not rest.collective:
            continue
        # An engine issues many collectives that look alike from one line, unless they name their weight.
        if repeated.site.is_engines and not repeated.weight:
            continue
        ours = _times_in_last_pass(odd.history, repeated)
        theirs = _times_in_last_pass(rest.history[:-1], repeated)
        if ours > theirs > 0:
            return replace(parting, reason=MismatchReason.MORE_ROUNDS, odd=odd, rounds=(ours, theirs))
    return parting


def _times_in_last_pass(history: list[Collective], sought: Collective) -> int:
    times = 0
    for each in reversed(history):
        if each.step != sought.step:
            break
        times += (each.site, each.operation, each.weight) == (sought.site, sought.operation, sought.weight)
        if any(name.startswith(PASS_MARK) for name in each.modules):
            break
    return times


def _passes_begun(side: Side, step: int) -> int:
    issued = [each for each in side.history if each.step == step]
    return sum(name.startswith(PASS_MARK) for each in issued for name in each.modules)


def _passes(side: Side) -> Iterator[tuple[int, list[str]]]:
    """These are the modules of each forward pass, with its step."""
    step = 0
    modules: list[str] = []
    for collective in side.history + side.later:
        for name in collective.modules:
            if name.startswith(PASS_MARK):
                yield step, modules
                step = collective.step
                modules = []
            modules.append(name)
    yield step, modules


def _comes_before(one: str, other: str, modules: list[str]) -> bool:
    return one in modules and other in modules[modules.index(one) :]
