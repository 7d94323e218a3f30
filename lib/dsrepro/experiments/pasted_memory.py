"""The reporter's config and model at their real size, beside what their logs say of memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from dsrepro.analysis.cards import Card
from dsrepro.analysis.memory import WHEN, Prediction
from dsrepro.contract.job import SIZED_BY_THE_MODEL
from dsrepro.contract.memory import GIB
from dsrepro.experiments.predicting import memory, memory_of_failed_run
from dsrepro.experiments.triage.adapt import Adapter
from dsrepro.experiments.triage.case import Case, case_or_assumed
from dsrepro.experiments.triage.launches import TrainerRequest
from dsrepro.intake import engine_logs, failures, mentions
from dsrepro.intake.failures import OutOfMemory
from dsrepro.intake.items import Item
from dsrepro.intake.paste import Paste
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import joined_by_and
from dsrepro.values.memory import Memory

# MERGED: (was memory_readings.py) What a paste says of memory. All of it is reported, and none measured
# MERGED: here.


MOST_ITEMS = 4
# A context and NCCL's buffers take a GiB or two, and some reserve is always idle.
_MUCH_OUTSIDE_GIB, _MUCH_IDLE = 4, 0.1


@dataclass(frozen=True)
class MemoryReading:
    """Of what torch had allocated. Its reserve is never compared, as no prediction sees it."""

    line: int
    phase: str | None
    """None for the whole run."""
    moment: Literal["peak", "end", "failure"]
    gib: float


def messages(paste: Paste) -> dict[int, OutOfMemory]:
    """By line. Those that say most come first."""
    found = {item.line: OutOfMemory(**item.values) for item in paste.of_kind(failures.KIND)}
    return dict(sorted(found.items(), key=lambda each: (not each[1].capacity_gib, not each[1].phase)))


def ran_out(paste: Paste) -> bool:
    return any(item.kind in (failures.KIND, failures.MENTION) for item in paste.items)


def speaks_of_memory(paste: Paste) -> bool:
    """Most releases print start-up's lines unasked, so only later ones show an interest."""
    moments = {moment for item in _logs(paste) for moment in item.values.get("moment", [])}
    return ran_out(paste) or bool(moments - {engine_logs.IN_START, engine_logs.AFTER_START})


def memory_readings(paste: Paste) -> list[MemoryReading]:
    found = [
        MemoryReading(line, message.phase, "failure", message.needed_gib)
        for line, message in list(messages(paste).items())[:MOST_ITEMS]
        if message.needed_gib is not None
    ]
    for item in _logs(paste)[:MOST_ITEMS]:
        for phase in engine_logs.PHASES:
            sizes = item.values.get(phase, {})
            if "peak_gib" in sizes:
                found.append(MemoryReading(item.line, phase, "peak", sizes["peak_gib"]))
            if "end_gib" in sizes:
                found.append(MemoryReading(item.line, phase, "end", sizes["end_gib"]))
    # Lines of `see_memory_usage` in the steps reset the counter that the throughput line prints.
    if not any(each.moment == "end" and each.phase != "start" for each in found):
        for item in paste.of_kind("throughput_log")[:MOST_ITEMS]:
            if peak := max(filter(None, item.values.get("max_mem_gb", [])), default=None):
                found.append(MemoryReading(item.line, None, "peak", peak))
    return found


def memory_remarks(paste: Paste) -> Iterator[str]:
    for line, message in list(messages(paste).items())[:MOST_ITEMS]:
        if message.allocated_gib is None or message.tried_gib is None or not message.capacity_gib:
            continue
        yield (
            f"At line {line}, torch had allocated {message.allocated_gib:.3g} GiB of a card of "
            f"{message.capacity_gib:.4g}, and was refused {message.tried_gib:.3g} more"
            + (f", {WHEN[message.phase]}." if message.phase else ".")
        )
        if message.reserved_gib is None or message.free_gib is None:
            continue
        outside = message.capacity_gib - message.free_gib - message.reserved_gib
        if outside > _MUCH_OUTSIDE_GIB:
            yield (
                f"At line {line}, {outside:.3g} GiB of the card was outside this rank's torch. Another "
                "process may hold it."
            )
        idle = message.reserved_gib - message.allocated_gib
        if idle > max(message.tried_gib, _MUCH_IDLE * message.capacity_gib):
            yield (
                f"At line {line}, {idle:.3g} GiB was reserved but idle, which is more than was asked for. "
                "That points to fragmentation: try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
            )


def _logs(paste: Paste) -> list[Item]:
    return paste.of_kind(engine_logs.KIND)


# MERGED: (was pasted_memory.py) The reporter's config and model at their real size, beside what their logs
# MERGED: say of memory.


@dataclass(frozen=True)
class Beside:
    prediction: Prediction | None = None
    lines: list[str] = field(default_factory=list)
    """What was reported, each with its prediction, or what a prediction still needs."""


def predict(
    paste: Paste,
    model: str | None,
    tokens: int | None,
    line: int | None,
    release: str | None,
    gpu: str | None = None,
) -> Beside:
    """Only a `model` that the caller names is fetched, and never one that the paste names."""
    case = case_or_assumed(paste, line)
    readings = memory_readings(paste)
    said = list(memory_remarks(paste))
    if model is None:
        return Beside(None, [*said, _ask_for_model(paste)] if speaks_of_memory(paste) else [])
    if not case.configs:
        return Beside(None, [*said, "No prediction was made, since there is no config to run."])
    settings, assumed = _settings(case, tokens)
    predictor = memory_of_failed_run if ran_out(paste) else memory
    try:
        card = Card.named(gpu) if gpu else _their_card(paste, assumed)
        prediction = predictor(_config(case), model=model, release=release, gpu=card, **settings)
    except BadInput as error:
        return Beside(None, [*said, f"No prediction was made. {error}"])
    if not prediction.memory:
        return Beside(prediction, said)
    # Logs are printed by rank 0, while any rank can be the one that runs out.
    compared = [
        _compared(reading, prediction.memory if reading.moment == "failure" else prediction.by_rank[0])
        for reading in readings
    ]
    return Beside(prediction, [*said, *compared, *assumed])


def _their_card(paste: Paste, assumed: list[str]) -> Card | None:
    """A message's capacity gives the size. A name gives the attention kernel, and otherwise the size too."""
    capacities = [each.capacity_gib for each in messages(paste).values() if each.capacity_gib]
    # "A100" and "A100 80G" are one card.
    sized = {mention.name for mention in paste.cards if mention.gb}
    named = {each: Card.mentioned(each) for each in paste.cards if each.gb or each.name not in sized}
    if capacities:
        capacity = capacities[0]
        alike = [card for card in named.values() if card.least_gib - 1 <= capacity <= card.most_gib]
        if len({card.has_flash for card in alike}) == 1:
            return alike[0].holding(capacity)
        return Card.of_capacity(capacity)
    if len(named) > 1:
        assumed.append(f"The paste names {joined_by_and(list(map(str, named)))}. Choose one with -p gpu=.")
    if len(named) != 1:
        return None
    ((mention, card),) = named.items()
    assumed.append(f"The GPU is taken to be the {mention} of line {paste.cards[mention]}.")
    return card


def _stated(paste: Paste, key: str) -> list[Any]:
    return [value for item in paste.of_kind(mentions.KIND) for value in item.values[key]]


def _ask_for_model(paste: Paste) -> str:
    names = [name for name in _stated(paste, "name") if mentions.is_hub_name(name)]
    return f"To set a prediction beside this, run it again with -p model={names[0] if names else 'NAME'}."


def _config(case: Case) -> dict[str, Any]:
    adapter = Adapter(case.config())
    adapter.make_safe()
    case.fill(adapter)
    for key in SIZED_BY_THE_MODEL:
        adapter.leave_to_trainer(key)
    adapter.leave_size_to_the_model()
    return adapter.config


def _settings(case: Case, tokens: int | None) -> tuple[dict[str, Any], list[str]]:
    lengths = _stated(case.paste, "tokens")
    assumed: list[str] = []
    settings = {
        "ranks": case.world_size,
        "tokens": tokens or min(lengths, default=None),
        "checkpointing": bool(case.request and case.request.arguments.get("gradient_checkpointing")),
        "lora": case.request.lora_rank if case.request else 0,
    }
    if case.request:
        settings |= _asked_of_trainer(case.request, assumed)
    if case.assumed_config:
        assumed.append(f"The paste has no config, so the prediction is for plain {case.assumed_config}.")
    if lengths and not tokens:
        assumed.append(f"Every batch is taken to have {min(lengths):,} tokens, the most that theirs can.")
    if not case.world_size:
        assumed.append("The paste does not say how many GPUs there are, which changes the prediction.")
    if not case.request:
        assumed.append("The paste has no Trainer arguments, so no checkpointing and no LoRA are assumed.")
    return settings, assumed


def _asked_of_trainer(request: TrainerRequest, assumed: list[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if request.bits:
        settings["bits"] = request.bits
        assumed.append("The paste asks for quantized weights, which are taken to be bitsandbytes'.")
    optim = request.stated.get("optim")
    if optim and "fused" in optim:
        settings["optimizer"] = "fused"
    elif optim == "adamw_torch":
        settings["optimizer"] = "foreach"
    elif optim:
        assumed.append("Their optimizer is not predicted. AdamW, with two moments in fp32, stands in.")
    return settings


def _compared(reading: MemoryReading, predicted: Memory) -> str:
    phase, when = reading.phase, WHEN[reading.phase] if reading.phase else "in all"
    reported = {
        "peak": f"peaked at {reading.gib:.3g} GiB {when}",
        "end": f"held {reading.gib:.3g} GiB when it had finished {when}",
        "failure": f"needed at least {reading.gib:.3g} GiB {when}",
    }[reading.moment]
    if phase and phase not in predicted.phases.index:
        return f"Line {reading.line}: torch {reported}. The prediction does not run that phase."
    column = "device_end" if reading.moment == "end" else "device_peak"
    size = predicted.phases[column][phase] if phase else predicted.device_peak
    return f"Line {reading.line}: torch {reported}. Predicted: {size / GIB:.3g} GiB."
