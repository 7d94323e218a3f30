"""The reporter's config and model at their real size, beside what their logs say of memory."""

from dataclasses import dataclass, field
from typing import Any

from dsrepro.analysis.cards import Card
from dsrepro.analysis.memory import WHEN, Prediction
from dsrepro.contract.job import SIZED_BY_THE_MODEL
from dsrepro.contract.memory import GIB
from dsrepro.experiments.predicting import memory, memory_of_failed_run
from dsrepro.experiments.triage import memory_readings
from dsrepro.experiments.triage.adapt import Adapter
from dsrepro.experiments.triage.case import Case, case_or_assumed
from dsrepro.experiments.triage.memory_readings import Reading
from dsrepro.experiments.triage.request import Request
from dsrepro.intake import model_names
from dsrepro.intake.paste import Paste
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import joined_by_and
from dsrepro.values.memory import Memory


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
    readings = memory_readings.readings(paste)
    said = list(memory_readings.remarks(paste))
    if model is None:
        return Beside(None, [*said, _ask_for_model(paste)] if memory_readings.speaks_of_memory(paste) else [])
    if not case.configs:
        return Beside(None, [*said, "No prediction was made, since there is no config to run."])
    settings, assumed = _settings(case, tokens)
    predictor = memory_of_failed_run if memory_readings.ran_out(paste) else memory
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
    capacities = [each.capacity_gib for each in memory_readings.messages(paste).values() if each.capacity_gib]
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
    return [value for item in paste.of_kind(model_names.KIND) for value in item.values[key]]


def _ask_for_model(paste: Paste) -> str:
    names = [name for name in _stated(paste, "name") if model_names.is_hub_name(name)]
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


def _asked_of_trainer(request: Request, assumed: list[str]) -> dict[str, Any]:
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


def _compared(reading: Reading, predicted: Memory) -> str:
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
