"""Where do the ranks' collectives part, and where does each rank stand in a stall?

`checks/collectives.py` finds the first collective on which the ranks of a group disagree, and often the
reason. A stall comes with each rank's `Heartbeat`, in which it last wrote down its step, its
activity and its stack. This file words both, for the verdicts and for what `watch` prints during a stall.

A stack is a list of calls, outermost first. A function of the script's own has its file and line in
brackets after its name, and one of a library has its dotted name alone.
"""

from collections.abc import Sequence
from itertools import takewhile

from dsrepro.analysis.judge.checks.collectives import (
    CollectiveMismatch,
    ComparedCollectives,
    MismatchReason,
    Side,
)
from dsrepro.analysis.judge.wording import as_sentence
from dsrepro.contract.journal import PASS_MARK, Heartbeat, Stall
from dsrepro.system.wording import counted, joined_by_and
from dsrepro.values.journals import Collective, Journal

_MOST_NAMED_RANKS = 4
_MOST_PLACES = 4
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
# For each reason: a clause on what happened, and what to change. `cause_of` fills in the braces, in which
# `odd` stands for the ranks that do something else than the others.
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
# Each activity of a rank, in words that follow "It was".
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


# The check `collectives`.


def scope(compared: ComparedCollectives) -> str:
    """Says what the check looked at, in a run whose collectives match."""
    return (
        f"Kind, size and order of {compared.count:,} collectives in {counted(compared.groups, 'group')}. "
        "DDP's are counted by pass. Sends, receives and those of compiled code were not compared."
    )


def describe_mismatch(mismatch: CollectiveMismatch) -> str:
    if not mismatch.sides:
        return f"By step {mismatch.step} the ranks have issued different collectives. The first is not known."
    return f"At step {mismatch.step} the ranks' collectives part. {describe_sides(mismatch)}"


def describe_sides(mismatch: CollectiveMismatch) -> str:
    """Says what each of the two sets of ranks was doing where they part."""
    first, second = map(_describe_side, mismatch.sides)
    return as_sentence(f"{first}, while {second}")


def cause_of(mismatch: CollectiveMismatch) -> tuple[str, str]:
    """Returns a clause on why the ranks part, and sentences on what to change."""
    assert mismatch.reason and mismatch.odd
    clause, advice = _REASONS[mismatch.reason]
    # The odd ranks have no collective there if they have left.
    collective = mismatch.odd.collective
    calls = collective.site.calls if collective else ()
    weight = collective.weight if collective else ""
    # A loop that goes round too often may be in the function that issues the collective, or in its caller.
    loop_calls = [call for call in reversed(calls) if not call.startswith(("torch.", "deepspeed."))][:2]
    fields = {
        "odd": _name_ranks(mismatch.odd.ranks),
        "where": f", in {_caller_of_model(calls)}" if calls else "",
        "within": innermost_calls(calls),
        "modules": joined_by_and(list(mismatch.modules)) if mismatch.modules else "",
        "repeated": f"gathered {weight}" if weight else "issued a collective",
        "rounds": " times against ".join(map(str, mismatch.rounds)),
        "lines": f", in {', from '.join(loop_calls)}" if loop_calls else "",
    }
    return clause.format(**fields), advice


def advice_for(kind: str) -> str:
    """Says what to change, given the `kind` of the cause that a mismatch was given."""
    _, advice = _REASONS[MismatchReason(kind)]
    return advice


def describe_collective(collective: Collective) -> str:
    """Gives its kind, its size and type, and the weight that it was for, as far as those are known."""
    operation = collective.operation
    size = f" of {operation.size:,} {operation.dtype}" if operation.size else ""
    weight = f" for {collective.weight}" if collective.weight else ""
    return f"{operation.kind}{size}{weight}"


def _describe_side(side: Side) -> str:
    ranks = _name_ranks(side.ranks)
    is_one = len(side.ranks) == 1
    if not side.collective:
        return f"{ranks} {'has' if is_one else 'have'} left"
    doing = DOING.get(side.activity) or f"in {_caller_of_model(side.collective.site.calls)}"
    if side.activity in ("forward", "evaluating") and not side.module.startswith(PASS_MARK):
        doing += f" at {side.module}"
    return f"{ranks} {'is' if is_one else 'are'} {doing}, with one {describe_collective(side.collective)}"


# Stalls. Their pulses are keyed by the rank as a string, since they come from JSON.


def describe_stall(stall: Stall) -> str:
    """Says who holds the run up, in a stall in which the collectives do not part."""
    places = _who_is_waited_for(stall) if stall["waited_for"] else _where_ranks_stand(stall)
    if any(pulse["activity"] == "building" for pulse in stall["pulses"].values()):
        return f"{places} {_STALE_LOCK}"
    return places


def describe_absent(pulses: dict[int, Heartbeat]) -> str:
    """Says where the ranks stood for which a collective waited until it gave up."""
    where = _describe_pulse(pulses[min(pulses)])
    return f"It had waited for {_name_ranks(list(pulses))}, which stood still {where}. {_TOO_SLOW}"


def describe_pause(stall: Stall) -> str:
    """Gives the note on a stall after which the run went on."""
    pulse = next(iter(stall["pulses"].values()), None)
    when = f"In step {pulse['step']}, no" if pulse else "No"
    sentence = f"{when} rank made progress for {stall['seconds']:.0f} s, and then the run went on."
    waited_for = stall["waited_for"]
    if waited_for:
        where = ""
        if pulse and str(waited_for[0]) in stall["pulses"]:
            where = f", which was {_describe_pulse(pulse)}"
        return f"{sentence} The others waited for {_name_ranks(waited_for)}{where}."
    if pulse:
        return f"{sentence} It was {_describe_pulse(pulse)}."
    return sentence


def stack_of_each_rank(stall: Stall, journals: dict[int, Journal]) -> list[str]:
    """Returns a line with each rank's step, last collective and stack. Ranks that are alike share one."""
    ranks_by_place: dict[str, list[int]] = {}
    for rank, pulse in stall["pulses"].items():
        issued = journals.get(int(rank), Journal()).collectives
        last = f"; last collective: {describe_collective(issued[-1])}" if issued else ""
        stack = " > ".join(pulse["calls"]) or "gives no sign"
        if pulse["has_exited"]:
            stack = "has exited"
        ranks_by_place.setdefault(f"step {pulse['step']}{last}; {stack}", []).append(int(rank))
    return [f"{_name_ranks(ranks).capitalize()}: {place}" for place, ranks in ranks_by_place.items()]


def _who_is_waited_for(stall: Stall) -> str:
    waited_for = stall["waited_for"]
    pulse = stall["pulses"].get(str(waited_for[0]))
    verb = "is" if len(waited_for) == 1 else "are"
    where = f"{verb} {_describe_pulse(pulse)}" if pulse else "never joined them"
    return f"The others wait for {_name_ranks(waited_for)}, which {where}."


def _where_ranks_stand(stall: Stall) -> str:
    ranks_by_place: dict[str, list[int]] = {}
    for rank, pulse in stall["pulses"].items():
        ranks_by_place.setdefault(_describe_pulse(pulse), []).append(int(rank))
    sentences = [
        f"{_name_ranks(ranks).capitalize()} {'is' if len(ranks) == 1 else 'are'} {place}."
        for place, ranks in ranks_by_place.items()
    ]
    return " ".join(sentences[:_MOST_PLACES])


def _describe_pulse(pulse: Heartbeat) -> str:
    if pulse["has_exited"]:
        return "at its exit"
    where = innermost_calls(pulse["calls"])
    doing = DOING.get(pulse["activity"])
    return f"{doing}, {where}" if doing else where


# Ranks and stacks.


def _name_ranks(ranks: Sequence[int]) -> str:
    if len(ranks) > _MOST_NAMED_RANKS:
        return f"rank {ranks[0]} and {len(ranks) - 1} others"
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {joined_by_and(list(map(str, ranks)))}"


def innermost_calls(calls: Sequence[str]) -> str:
    """Names the script's innermost function and one library function below it, as "in A, from B"."""
    if not calls:
        return "in no known place"
    last_of_script = max((place for place, call in enumerate(calls) if _is_the_scripts(call)), default=0)
    below = calls[last_of_script + 1 :]
    # The innermost function outside torch says most. If all are torch's, the outermost does.
    outside_torch = [call for call in below if not call.startswith("torch.")]
    in_library = outside_torch[-1:] if outside_torch else below[:1]
    return "in " + ", from ".join([*in_library, calls[last_of_script]])


def _caller_of_model(calls: tuple[str, ...]) -> str:
    """A model's own code is not what has to change, so this is the script's function that called it."""
    outside_model = list(takewhile(lambda call: not call.startswith("forward ("), calls))
    if not outside_model:
        return "no known place"
    return next((call for call in reversed(outside_model) if _is_the_scripts(call)), outside_model[-1])


def _is_the_scripts(call: str) -> bool:
    return call.endswith(")")
