"""Fills in what a config leaves to Trainer and what a question leaves out, and keeps a list of each."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from dsrepro.analysis.cards import Card
from dsrepro.config import keys
from dsrepro.contract.job import SIZED_BY_THE_MODEL, sized_by_width
from dsrepro.downloads import for_building, precision_of, width_of
from dsrepro.system.errors import BadInput, unknown
from dsrepro.values.run import Run

ATTENTIONS = ("sdpa", "flash", "math", "eager")
USUAL_TOKENS, MOST_TOKENS, LARGEST_LORA = 2048, 1 << 20, 4096
USUAL_IMAGE_TOKENS = 1024
# torch's AdamW makes two temporary copies of what it updates in a plain loop, and one with `foreach`.
OPTIMIZERS: dict[str, dict[str, bool]] = {
    "fused": {"fused": True},
    "foreach": {"foreach": True},
    "unfused": {"foreach": False},
}
UNFUSED_ADAM = (
    "The config has no optimizer, so the one that needs most is assumed: torch's unfused AdamW, whose step "
    "makes two fp32 copies of what it updates. Trainer's adamw_torch makes one from torch 2.1 on "
    "(--optimizer foreach), and its adamw_torch_fused makes none (--optimizer fused)."
)
_TOTAL, _MICRO, _ACCUMULATION = keys.BATCH_KEYS
_PRECISION_KEYS = {"bf16.enabled": "bf16", "bfloat16.enabled": "bf16", "fp16.enabled": "fp16"}


@dataclass
class Assumptions:
    """What the reader must be told of a set-up."""

    assumed: list[str] = field(default_factory=list)
    """These can decide a verdict, so they open its summary. Each follows the word "Assuming"."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ModelSettings:
    """How a model is trained, as the caller gave it. docs/memory.md describes each."""

    tokens: int | None = None
    checkpointing: bool = False
    lora: int = 0
    attention: str | None = None
    bits: int | None = None
    image_tokens: int | None = None
    freeze_vision: bool = False

    def __post_init__(self) -> None:
        limits = {"tokens": (1, MOST_TOKENS), "lora": (0, LARGEST_LORA), "image_tokens": (0, MOST_TOKENS)}
        for name, (least, most) in limits.items():
            value = getattr(self, name)
            is_left_out = value is None and name != "lora"
            if not is_left_out and (type(value) is not int or not least <= value <= most):
                raise BadInput(f"{name} must be a whole number from {least} to {most}, not {value!r}.")
        for name in ("checkpointing", "freeze_vision"):
            if type(getattr(self, name)) is not bool:
                raise BadInput(f"{name} is True or False, not {getattr(self, name)!r}.")
        if self.attention not in (None, *ATTENTIONS):
            raise unknown("attention", self.attention, ATTENTIONS)
        if self.bits not in (None, 4):
            raise BadInput(
                f"Of quantized weights, only those of 4 bits are predicted, not {self.bits!r:.40}."
            )

    def options_for(self, model: Mapping[str, Any], told: Assumptions) -> dict[str, Any]:
        """These are the options of the workload `architecture`."""
        tokens = self.tokens or _usual_length(model, told)
        options = {
            "config": for_building(model),
            "tokens": tokens,
            "checkpointing": self.checkpointing,
            "lora": self.lora,
            # The run's `kernels` tell the others apart.
            "attention": "sdpa" if self.attention in ("flash", "math") else self.attention,
        }
        if quantized := self._quantized(model, told):
            options["quantized"] = quantized
        if isinstance(model.get("vision_config"), dict):
            options |= self._vision(tokens, told)
        elif self.image_tokens or self.freeze_vision:
            raise BadInput("image_tokens and freeze_vision go with a model that has a vision_config.")
        return options

    def _quantized(self, model: Mapping[str, Any], told: Assumptions) -> str | None:
        saved = model.get("quantization_config")
        if not saved and not self.bits:
            return None
        if saved and not (isinstance(saved, dict) and saved.get("load_in_4bit")):
            raise BadInput(
                "This model is quantized, and not to bitsandbytes' 4 bits, which is the only kind that can "
                "be predicted. Give the unquantized one, with --bits 4 for QLoRA."
            )
        if not self.lora:
            raise BadInput("Weights of 4 bits cannot be trained. Give the adapters' rank with --lora.")
        if any(key.endswith("_experts") for key in model.get("text_config") or model):
            told.assumed.append("experts that are not quantized, as in transformers 5")
        is_double = saved.get("bnb_4bit_use_double_quant", False) if saved else True
        told.notes.append(
            f"Linear layers hold what bitsandbytes' do, in 4 bits with{'' if is_double else 'out'} double "
            "quantization. The head, the embeddings and experts that are stacked in one tensor stay whole. "
            "The host's peak at start-up is too high: it has the whole model before it is quantized."
        )
        return "double" if is_double else "single"

    def _vision(self, tokens: int, told: Assumptions) -> dict[str, Any]:
        image_tokens = self.image_tokens
        if image_tokens is None:
            image_tokens = min(USUAL_IMAGE_TOKENS, tokens // 2)
            told.assumed.append(f"about {image_tokens:,} tokens of images in each sample")
        if image_tokens >= tokens:
            raise BadInput(f"image_tokens are a part of the {tokens:,} tokens, so they must be fewer.")
        if not self.freeze_vision:
            told.notes.append("The vision tower is trained too. Most front ends freeze it: --freeze-vision.")
        return {"image_tokens": image_tokens, "freeze_vision": self.freeze_vision}


def with_batch_and_precision(
    config: dict[str, Any], model: Mapping[str, Any], card: Card | None, told: Assumptions
) -> dict[str, Any]:
    """Trainer fills these "auto" in from its arguments, which a config alone does not give."""
    config = deepcopy(config)
    if config.get(_MICRO) == "auto":
        config[_MICRO] = 1
        told.assumed.append("a micro-batch of 1")
        told.notes.append('The micro-batch says "auto". Give yours with --micro-batch.')
    left = {key: name for key, name in _PRECISION_KEYS.items() if keys.lookup(config, key) == "auto"}
    is_settled = any(keys.lookup(config, key) is True for key in _PRECISION_KEYS)
    precision = None
    if left and not is_settled:
        saved = precision_of(model)
        precision = _usual_precision(saved, set(left.values()), card)
        told.assumed.append(f"{precision} (the model's dtype)" if precision == saved else precision)
        told.notes.append('The precision says "auto". Give yours with --precision.')
    for key, name in left.items():
        keys.assign(config, key, name == precision)
    return config


def with_bucket_sizes(
    config: dict[str, Any], model: Mapping[str, Any] | None, told: Assumptions
) -> dict[str, Any]:
    """Fills in the "auto" that Trainer works out from the model's width."""
    left = [key for key in SIZED_BY_THE_MODEL if keys.lookup(config, key) == "auto"]
    if not left:
        return config
    width = width_of(model) if model else None
    sizes = sized_by_width(width) if width else {}
    config = deepcopy(config)
    for key in left:
        keys.assign(config, key, sizes.get(key))
    how = f"as Trainer does, for a width of {width}" if width else "with DeepSpeed's defaults"
    told.notes.append(f'The bucket sizes that say "auto" are filled in {how}.')
    return config


def with_sizes_unquoted(config: dict[str, Any], told: Assumptions) -> dict[str, Any]:
    """DeepSpeed refuses a size such as "5e8". What it means is plain, so its memory can still be told."""
    config = deepcopy(config)
    keys.read_numbers(config)
    zero = config.get("zero_optimization")
    if not isinstance(zero, dict):
        return config
    for key, text in zero.items():
        if not isinstance(text, str):
            continue
        with suppress(ValueError, OverflowError):
            zero[key] = int(float(text))
            told.notes.append(
                f'zero_optimization.{key:.80} is the text "{text:.40}", which is taken for {zero[key]:,} '
                "here. DeepSpeed refuses it, so remove the quotes."
            )
    return config


def with_optimizer(run: Run, optimizer: str | None, has_model: bool, told: Assumptions) -> Run:
    """A config without one leaves the optimizer to the script, and the kernel decides the step's peak."""
    if optimizer is not None and (not isinstance(optimizer, str) or optimizer not in OPTIMIZERS):
        raise unknown("optimizer", optimizer, OPTIMIZERS)
    if "optimizer" in run.config:
        if optimizer:
            told.notes.append(f"The config's own optimizer is run, as DeepSpeed would, and not {optimizer}.")
        return run
    if not optimizer and not (has_model and run.abilities.deepspeed):
        return run
    offload = keys.lookup(run.full_config(), "zero_optimization.offload_optimizer.device")
    if run.abilities.deepspeed and offload in ("cpu", "nvme"):
        told.notes.append("The config has no optimizer, so DeepSpeed's CPU Adam is run, as under Trainer.")
        optimizer = "fused"
    elif not optimizer:
        told.assumed.append("torch's unfused AdamW")
        told.notes.append(UNFUSED_ADAM)
        optimizer = "unfused"
    is_deepspeeds_kernel = run.abilities.deepspeed and optimizer == "fused"
    params = {} if is_deepspeeds_kernel else {"torch_adam": True} | OPTIMIZERS[optimizer]
    return run.with_config({"optimizer": {"type": "AdamW", "params": params}})


def _usual_precision(saved: str | None, allowed: set[str], card: Card | None) -> str:
    if saved == "fp32":
        return saved
    if "fp16" in allowed and card and card.has_flash is False:
        return "fp16"
    return saved if saved and saved in allowed else min(allowed)


def _usual_length(model: Mapping[str, Any], told: Assumptions) -> int:
    text = model["text_config"] if isinstance(model.get("text_config"), dict) else model
    longest = text.get("max_position_embeddings") or text.get("n_positions")
    tokens = min(longest, USUAL_TOKENS) if type(longest) is int and longest > 0 else USUAL_TOKENS
    if "image_size" not in model:
        told.assumed.append(f"{tokens:,} tokens")
        told.notes.append(f"No length was given, so {tokens} tokens are assumed. Give yours with --tokens.")
    return tokens
