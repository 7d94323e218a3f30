"""Words where the ranks part in their collectives, and where each stands in a stall."""

from itertools import takewhile

from dsrepro.analysis.judge.checks.collectives import (
    CollectiveMismatch,
    ComparedCollectives,
    MismatchReason,
    Side,
)
from dsrepro.contract.journal import PASS_MARK, Pulse, Stall
from dsrepro.system.wording import counted, joined_by_and
from dsrepro.values.recording import Collective, Journal

MOST_NAMED_RANKS = 4
MOST_PLACES = 4
NO_COLLECTIVES = "There is one rank, or the ranks' collectives were not recorded."
ON_NCCL = (
    "Here gloo ends with an error. NCCL would wait or go on with wrong values, so on GPUs expect a hang."
)
_TOO_SLOW = (
    "If that is only slow, do it before training, or raise the time-out of the process group, which is "
    "ddp_timeout in Trainer."
)
_STALE_LOCK = (
    "A kernel's build can take minutes. If no compiler is running, it waits for the lock of a build that was "
    "killed: delete that kernel's folder in TORCH_EXTENSIONS_DIR, by default ~/.cache/torch_extensions."
)
# Each has a clause on what happened, and what to change.
_REASONS = {
    MismatchReason.FEWER_BATCHES: (
        "{odd} ran out of batches before the others",
        "Give every rank the same number of batches, as a DistributedSampler does, and let none skip one.",
    ),
    MismatchReason.FEWER_TOKENS: (
        "{odd} generated fewer tokens than the others",
        "Under ZeRO-3, pass synced_gpus=True to generate, and call it equally often on every rank.",
    ),
    MismatchReason.FEWER_EVALUATIONS: (
        "{odd} evaluated fewer batches than the others",
        "Run the same number of forward passes on every rank. "
        "In a loop that decodes, go on until all are done.",
    ),
    MismatchReason.SAVES_ALONE: (
        "only {odd} went to save the model{where}",
        "Call that on every rank, after the same step. It decides by itself which ranks write.",
    ),
    MismatchReason.LOADS_ALONE: ("only {odd} went to load weights{where}", "Call that on every rank."),
    MismatchReason.EVALUATES_ALONE: (
        "only {odd} ran a forward pass outside training{where}",
        "The model's forward pass talks to the other ranks, so run it on all of them, and print on one.",
    ),
    MismatchReason.SKIPPED_MODULE: (
        "{odd} skipped the module {modules}, which the others ran",
        "Run each module on every rank, if need be on a dummy input whose output is multiplied by zero.",
    ),
    MismatchReason.FEWER_CALLS: (
        "{odd} ran the module {modules} fewer times than the others",
        "Call it equally often on every rank, for instance once with all its inputs in one batch.",
    ),
    MismatchReason.OTHER_MODULES: (
        "the ranks ran different modules, {modules}",
        "Run the same modules in the same order on every rank.",
    ),
    MismatchReason.UNEQUAL_SIZES: (
        "the ranks gave tensors of unequal sizes to one collective{where}",
        "Pad them to the same size first, as for unequal numbers of tokens.",
    ),
    MismatchReason.UNEQUAL_TYPES: (
        "the ranks gave tensors of unequal types to one collective, {within}, so what arrives is misread",
        "Cast them to one type first. If DeepSpeed made the tensors, try a newer release.",
    ),
    MismatchReason.CALLS_ALONE: (
        "only {odd} issued a collective{where}",
        "Issue it on every rank, after the same number of batches.",
    ),
    MismatchReason.OTHER_ORDER: (
        "the ranks wait for each other in different groups",
        "Use the groups in the same order on every rank.",
    ),
    MismatchReason.LEFT_EARLY: (
        "{odd} left before the others were done",
        "Let every rank get to the same end.",
    ),
    MismatchReason.OTHER_MODELS: (
        "the ranks' models have tensors of other sizes or types",
        "Build the same model on every rank, whatever its data is, and change it on all of them or on none.",
    ),
    MismatchReason.OTHER_PASS: (
        "{odd} began another forward pass where the others went backward",
        "If it skips a batch, as for a loss that is NaN, go backward on a loss of zero instead. Otherwise "
        "call the model equally often on every rank.",
    ),
    MismatchReason.OTHER_GRADIENTS: (
        "the ranks ran the same modules, but reduce other gradients or in another order",
        "Look for a term of the loss that only some ranks have, and keep it on all with a factor of zero. "
        "Freeze the same weights on every rank.",
    ),
    MismatchReason.MORE_ROUNDS: (
        "{odd} {repeated} more often than the others ({rounds}){lines}",
        "Look there for a loop whose length depends on the rank's own data. Let every rank go round as often "
        "as the one that needs most, or take the collective out of the loop.",
    ),
}
DOING = {
    "joining": "waiting to join the others",
    "building": "building a kernel",
    "loading": "loading",
    "forward": "in a forward pass",
    "backward": "in the backward pass",
    "update": "in the update",
    "evaluating": "in a forward pass without gradients",
    "generating": "generating",
    "saving": "saving",
    "leaving": "leaving the group",
}


def ranks_named(ranks: tuple[int, ...] | list[int]) -> str:
    if len(ranks) > MOST_NAMED_RANKS:
        return f"rank {ranks[0]} and {len(ranks) - 1} others"
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {joined_by_and(list(map(str, ranks)))}"


def of_parting(parting: CollectiveMismatch) -> str:
    if not parting.sides:
        return f"By step {parting.step} the ranks have issued different collectives. The first is not known."
    return f"At step {parting.step} the ranks' collectives part. {of_sides(parting)}"


def of_sides(parting: CollectiveMismatch) -> str:
    one, other = map(_of_side, parting.sides)
    return f"{one[0].upper()}{one[1:]}, while {other}."


def cause_of(parting: CollectiveMismatch) -> tuple[str, str]:
    """This gives a clause on why they part, and a sentence on what to change."""
    assert parting.reason and parting.odd
    clause, advice = _REASONS[parting.reason]
    calls = parting.odd.collective.site.calls if parting.odd.collective else ()
    where = f", in {_last_of_script(calls)}" if calls else ""
    modules = joined_by_and(list(parting.modules)) if parting.modules else ""
    weight = parting.odd.collective.weight if parting.odd.collective else ""
    # The loop may be in the function that issues the collective, or in its caller.
    lines = [call for call in reversed(calls) if not call.startswith(("torch.", "deepspeed."))][:2]
    fields = {
        "odd": ranks_named(parting.odd.ranks),
        "where": where,
        "within": innermost_of(calls),
        "modules": modules,
        "repeated": f"gathered {weight}" if weight else "issued a collective",
        "rounds": " times against ".join(map(str, parting.rounds)),
        "lines": f", in {', from '.join(lines)}" if lines else "",
    }
    return clause.format(**fields), advice


def advice_for(kind: str) -> str:
    return _REASONS[MismatchReason(kind)][1]


def scope(compared: ComparedCollectives) -> str:
    return (
        f"Kind, size and order of {compared.count:,} collectives in {counted(compared.groups, 'group')}. "
        "DDP's are counted by pass. Sends, receives and those of compiled code were not compared."
    )


def of_collective(collective: Collective) -> str:
    operation = collective.operation
    size = f" of {operation.size:,} {operation.dtype}" if operation.size else ""
    weight = f" for {collective.weight}" if collective.weight else ""
    return f"{operation.kind}{size}{weight}"


def of_stall(stall: Stall) -> str:
    """This is for a stall in which the collectives do not part."""
    said = _who_is_where(stall)
    if any(pulse["activity"] == "building" for pulse in stall["pulses"].values()):
        return f"{said} {_STALE_LOCK}"
    return said


def _who_is_where(stall: Stall) -> str:
    if not stall["waited_for"]:
        return " ".join(_places(stall))
    pulse = stall["pulses"].get(str(stall["waited_for"][0]))
    verb = "is" if len(stall["waited_for"]) == 1 else "are"
    where = f"{verb} {_of_pulse(pulse)}" if pulse else "never joined them"
    return f"The others wait for {ranks_named(stall['waited_for'])}, which {where}."


def of_absent(pulses: dict[int, Pulse]) -> str:
    if not pulses:
        return ""
    where = _of_pulse(pulses[min(pulses)])
    return f"It had waited for {ranks_named(list(pulses))}, which stood still {where}. {_TOO_SLOW}"


def of_pause(stall: Stall) -> str:
    pulse = next(iter(stall["pulses"].values()), None)
    when = f"In step {pulse['step']}, no" if pulse else "No"
    said = f"{when} rank made progress for {stall['seconds']:.0f} s, and then the run went on."
    if stall["waited_for"]:
        where = (
            f", which was {_of_pulse(pulse)}"
            if pulse and str(stall["waited_for"][0]) in stall["pulses"]
            else ""
        )
        return f"{said} The others waited for {ranks_named(stall['waited_for'])}{where}."
    return f"{said} It was {_of_pulse(pulse)}." if pulse else said


def where_each_is(stall: Stall, journals: dict[int, Journal]) -> list[str]:
    """Ranks that are in the same place share a line."""
    alike: dict[str, list[int]] = {}
    for rank, pulse in stall["pulses"].items():
        issued = journals.get(int(rank), Journal()).collectives
        last = f"; last collective: {of_collective(issued[-1])}" if issued else ""
        calls = "has exited" if pulse["has_exited"] else " > ".join(pulse["calls"]) or "gives no sign"
        alike.setdefault(f"step {pulse['step']}{last}; {calls}", []).append(int(rank))
    return [f"{ranks_named(ranks).capitalize()}: {place}" for place, ranks in alike.items()]


def _of_side(side: Side) -> str:
    ranks = ranks_named(side.ranks)
    is_one = len(side.ranks) == 1
    if not side.collective:
        return f"{ranks} {'has' if is_one else 'have'} left"
    doing = DOING.get(side.activity) or f"in {_last_of_script(side.collective.site.calls)}"
    if side.activity in ("forward", "evaluating") and not side.module.startswith(PASS_MARK):
        doing += f" at {side.module}"
    return f"{ranks} {'is' if is_one else 'are'} {doing}, with one {of_collective(side.collective)}"


def _last_of_script(calls: tuple[str, ...]) -> str:
    """A model's own code is not what has to change, so this is the function that called the model."""
    outside = list(takewhile(lambda call: not call.startswith("forward ("), calls)) or ["no known place"]
    return next((call for call in reversed(outside) if call.endswith(")")), outside[-1])


def _of_pulse(pulse: Pulse) -> str:
    if pulse["has_exited"]:
        return "at its exit"
    where = innermost_of(pulse["calls"])
    doing = DOING.get(pulse["activity"])
    return f"{doing}, {where}" if doing else where


def innermost_of(calls: tuple[str, ...] | list[str]) -> str:
    """This is the script's last function, and the first that it called in a library."""
    if not calls:
        return "in no known place"
    own = max((place for place, call in enumerate(calls) if call.endswith(")")), default=0)
    called = [call for call in calls[own + 1 :] if not call.startswith("torch.")][-1:] or calls[
        own + 1 : own + 2
    ]
    return "in " + ", from ".join([*called, calls[own]])


def _places(stall: Stall) -> list[str]:
    alike: dict[str, list[int]] = {}
    for rank, pulse in stall["pulses"].items():
        alike.setdefault(_of_pulse(pulse), []).append(int(rank))
    return [
        f"{ranks_named(ranks).capitalize()} {'is' if len(ranks) == 1 else 'are'} {place}."
        for place, ranks in list(alike.items())[:MOST_PLACES]
    ]
