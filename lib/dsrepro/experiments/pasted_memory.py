"""Does the reporter's set-up explain the memory that their logs show?

The triage notebook calls `predict`. It runs their config and model at the real size, on tensors that have a
shape and no values. It then sets the prediction beside each reading in the paste: out-of-memory messages, the
lines of `see_memory_usage`, and the peak in DeepSpeed's throughput line. Those readings are the reporter's,
and none was measured here.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from dsrepro.analysis.cards import Card
from dsrepro.analysis.memory import PHASE_IN_WORDS, Prediction
from dsrepro.contract.job import SIZED_BY_THE_MODEL, Config
from dsrepro.contract.memory import GIB
from dsrepro.experiments.predicting import memory, memory_of_failed_run
from dsrepro.experiments.triage.adapt import Adapter
from dsrepro.experiments.triage.case import Case, case_or_assumed
from dsrepro.experiments.triage.launches import TrainerRequest
from dsrepro.intake import engine_logs, failures, mentions
from dsrepro.intake.failures import OutOfMemory
from dsrepro.intake.paste import Paste
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import joined_by_and
from dsrepro.values.memory import Memory

_MOST_ITEMS = 4
# A CUDA context and NCCL's buffers take a GiB or two outside torch's allocator.
_MUCH_OUTSIDE_GIB = 4
# Some of the allocator's reserve is always idle. This share of the card is more than usual.
_MUCH_IDLE = 0.1


@dataclass(frozen=True)
class MemoryComparison:
    """A prediction for the pasted set-up, if one could be made, beside what was reported."""

    prediction: Prediction | None = None
    lines: list[str] = field(default_factory=list)
    """These say what was reported, each with its prediction, or what a prediction still needs."""


@dataclass(frozen=True)
class _Reading:
    """How much torch had allocated, by the paste. Its reserve is never compared, as no prediction sees it."""

    line: int
    phase: str | None
    """This is None for the whole run."""
    moment: Literal["peak", "end", "failure"]
    gib: float


def predict(
    paste: Paste,
    model: str | None,
    tokens: int | None,
    line: int | None,
    release: str | None,
    gpu: str | None = None,
) -> MemoryComparison:
    """Predicts the memory of the pasted config with `model`, and sets the pasted readings beside that.

    Only a `model` that the caller names is fetched, and never one that the paste names.
    """
    case = case_or_assumed(paste, line)
    readings = _readings_in(paste)
    remarks = list(_remarks_on_failures(paste))
    if model is None:
        return MemoryComparison(lines=[*remarks, _ask_for_model(paste)] if _speaks_of_memory(paste) else [])
    if not case.configs:
        return MemoryComparison(lines=[*remarks, "No prediction was made, since there is no config to run."])
    assumed: list[str] = []
    settings = _prediction_settings(case, tokens, assumed)
    predictor = memory_of_failed_run if _ran_out(paste) else memory
    try:
        card = Card.named(gpu) if gpu else _their_card(paste, assumed)
        prediction = predictor(_real_size_config(case), model=model, release=release, gpu=card, **settings)
    except BadInput as error:
        return MemoryComparison(lines=[*remarks, f"No prediction was made. {error}"])
    if not prediction.memory:
        return MemoryComparison(prediction, remarks)
    # Logs are printed by rank 0, while any rank can be the one that runs out.
    compared = [
        _compare(reading, prediction.memory if reading.moment == "failure" else prediction.by_rank[0])
        for reading in readings
    ]
    return MemoryComparison(prediction, [*remarks, *compared, *assumed])


def _out_of_memory_messages(paste: Paste) -> dict[int, OutOfMemory]:
    """Returns the messages by line. Those with the card's size come first, and then those with a phase."""
    messages = {item.line: OutOfMemory(**item.values) for item in paste.of_kind(failures.OUT_OF_MEMORY)}
    lines = sorted(messages, key=lambda line: (not messages[line].capacity_gib, not messages[line].phase))
    return {line: messages[line] for line in lines}


def _ran_out(paste: Paste) -> bool:
    return any(
        item.kind in (failures.OUT_OF_MEMORY, failures.MENTIONED_OUT_OF_MEMORY) for item in paste.items
    )


def _speaks_of_memory(paste: Paste) -> bool:
    """Most releases print start-up's memory unasked, so only later lines show an interest."""
    moments = {
        moment for item in paste.of_kind(engine_logs.MEMORY_LOG) for moment in item.values.get("moment", [])
    }
    return _ran_out(paste) or bool(moments - {engine_logs.IN_START, engine_logs.AFTER_START})


def _readings_in(paste: Paste) -> list[_Reading]:
    readings = []
    for line, message in list(_out_of_memory_messages(paste).items())[:_MOST_ITEMS]:
        if message.needed_gib is not None:
            readings.append(_Reading(line, message.phase, "failure", message.needed_gib))
    for item in paste.of_kind(engine_logs.MEMORY_LOG)[:_MOST_ITEMS]:
        for phase in engine_logs.PHASES:
            sizes = item.values.get(phase, {})
            if "peak_gib" in sizes:
                readings.append(_Reading(item.line, phase, "peak", sizes["peak_gib"]))
            if "end_gib" in sizes:
                readings.append(_Reading(item.line, phase, "end", sizes["end_gib"]))
    # Lines of `see_memory_usage` in the steps reset the counter that the throughput line prints.
    peak_was_reset = any(reading.moment == "end" and reading.phase != "start" for reading in readings)
    if not peak_was_reset:
        for item in paste.of_kind("throughput_log")[:_MOST_ITEMS]:
            peaks = [peak for peak in item.values.get("max_mem_gb", []) if peak]
            if peaks:
                readings.append(_Reading(item.line, None, "peak", max(peaks)))
    return readings


def _remarks_on_failures(paste: Paste) -> Iterator[str]:
    """Says what each out-of-memory message shows by itself, with no prediction."""
    for line, message in list(_out_of_memory_messages(paste).items())[:_MOST_ITEMS]:
        if message.allocated_gib is None or message.tried_gib is None or not message.capacity_gib:
            continue
        when = f", {PHASE_IN_WORDS[message.phase]}" if message.phase else ""
        yield (
            f"At line {line}, torch had allocated {message.allocated_gib:.3g} GiB of a card of "
            f"{message.capacity_gib:.4g}, and was refused {message.tried_gib:.3g} more{when}."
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


def _mentioned(paste: Paste, key: str) -> list[Any]:
    """Returns the models' names or the sequence lengths that the paste mentions, for "name" or "tokens"."""
    return [value for item in paste.of_kind(mentions.MODEL) for value in item.values[key]]


def _ask_for_model(paste: Paste) -> str:
    names = [name for name in _mentioned(paste, "name") if mentions.is_hub_name(name)]
    return f"To set a prediction beside this, run it again with -p model={names[0] if names else 'NAME'}."


def _their_card(paste: Paste, assumed: list[str]) -> Card | None:
    """Works out the reporter's GPU, and adds to `assumed` if that rests only on a name.

    A message's capacity gives the size. A name gives the attention kernel, and otherwise the size too.
    """
    messages = _out_of_memory_messages(paste).values()
    capacities = [message.capacity_gib for message in messages if message.capacity_gib]
    # "A100" and "A100 80G" are one card, so the mention without a size is passed over.
    names_with_size = {mention.name for mention in paste.cards if mention.gb}
    distinct = [mention for mention in paste.cards if mention.gb or mention.name not in names_with_size]
    cards = {mention: Card.mentioned(mention) for mention in distinct}
    if capacities:
        capacity = capacities[0]
        fitting = [card for card in cards.values() if card.least_gib - 1 <= capacity <= card.most_gib]
        agree_on_kernel = len({card.has_flash for card in fitting}) == 1
        return fitting[0].holding(capacity) if agree_on_kernel else Card.of_capacity(capacity)
    if len(cards) > 1:
        assumed.append(f"The paste names {joined_by_and(list(map(str, cards)))}. Choose one with -p gpu=.")
    if len(cards) != 1:
        return None
    (mention,) = cards
    assumed.append(f"The GPU is taken to be the {mention} of line {paste.cards[mention]}.")
    return cards[mention]


def _real_size_config(case: Case) -> Config:
    """Returns the config unscaled, with "auto" still in the keys that follow from the model."""
    adapter = Adapter(case.config())
    adapter.make_safe()
    case.fill(adapter)
    for key in SIZED_BY_THE_MODEL:
        adapter.leave_to_trainer(key)
    adapter.leave_size_to_the_model()
    return adapter.config


def _prediction_settings(case: Case, tokens: int | None, assumed: list[str]) -> dict[str, Any]:
    """Returns keyword arguments for `memory`, and adds a sentence to `assumed` for each that is a guess."""
    lengths = _mentioned(case.paste, "tokens")
    settings = {
        "ranks": case.world_size,
        # Each length that is mentioned is a limit, so the lowest is the one that holds.
        "tokens": tokens or min(lengths, default=None),
        "checkpointing": bool(case.request and case.request.arguments.get("gradient_checkpointing")),
        "lora": case.request.lora_rank if case.request else 0,
    }
    if case.request:
        settings |= _quantization_and_optimizer(case.request, assumed)
    if case.assumed_config:
        assumed.append(f"The paste has no config, so the prediction is for plain {case.assumed_config}.")
    if lengths and not tokens:
        assumed.append(f"Every batch is taken to have {min(lengths):,} tokens, the most that theirs can.")
    if not case.world_size:
        assumed.append("The paste does not say how many GPUs there are, which changes the prediction.")
    if not case.request:
        assumed.append("The paste has no Trainer arguments, so no checkpointing and no LoRA are assumed.")
    return settings


def _quantization_and_optimizer(request: TrainerRequest, assumed: list[str]) -> dict[str, Any]:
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


def _compare(reading: _Reading, predicted: Memory) -> str:
    phase = reading.phase
    when = PHASE_IN_WORDS[phase] if phase else "in all"
    wordings = {
        "peak": f"peaked at {reading.gib:.3g} GiB {when}",
        "end": f"held {reading.gib:.3g} GiB when it had finished {when}",
        "failure": f"needed at least {reading.gib:.3g} GiB {when}",
    }
    reported = wordings[reading.moment]
    if phase and phase not in predicted.phases.index:
        return f"Line {reading.line}: torch {reported}. The prediction does not run that phase."
    column = "device_end" if reading.moment == "end" else "device_peak"
    size = predicted.phases[column][phase] if phase else predicted.device_peak
    return f"Line {reading.line}: torch {reported}. Predicted: {size / GIB:.3g} GiB."
