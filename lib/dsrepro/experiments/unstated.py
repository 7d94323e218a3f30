"""What does `memory` assume where its caller has not said?

A config that was written for Trainer says "auto" for the batch, the precision and the bucket sizes, and often
has no optimizer. A question seldom gives the length of a sample. Each of these can change the peak, so each
function here fills one in, and adds what it chose to an `Assumptions`, which the answer then states.
`real_size.py` calls them in turn. The `model` that they take is a Hugging Face `config.json`.
"""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from dsrepro.analysis.cards import Card
from dsrepro.config import keys
from dsrepro.contract.job import SIZED_BY_THE_MODEL, Config, sized_by_width
from dsrepro.experiments.model_configs import config_without_dtypes, precision_of, width_of
from dsrepro.system.errors import BadInput, unknown
from dsrepro.values.run import Run

_ModelConfig = Mapping[str, Any]

_ATTENTIONS = ("sdpa", "flash", "math", "eager")
_USUAL_TOKENS = 2048
_USUAL_IMAGE_TOKENS = 1024
_MOST_TOKENS = 1 << 20
_LARGEST_LORA = 4096
# torch's AdamW makes two temporary copies of what it updates in a plain loop, and one with `foreach`.
_OPTIMIZERS: dict[str, dict[str, bool]] = {
    "fused": {"fused": True},
    "foreach": {"foreach": True},
    "unfused": {"foreach": False},
}
_UNFUSED_ADAM = (
    "The config has no optimizer, so the one that needs most is assumed: torch's unfused AdamW, whose step "
    "makes two fp32 copies of what it updates. Trainer's adamw_torch makes one from torch 2.1 on "
    "(--optimizer foreach), and its adamw_torch_fused makes none (--optimizer fused)."
)
_, _MICRO, _ = keys.BATCH_KEYS
# DeepSpeed takes the section for bf16 under either name.
_PRECISION_KEYS = {"bf16.enabled": "bf16", "bfloat16.enabled": "bf16", "fp16.enabled": "fp16"}


@dataclass
class Assumptions:
    """Collects what the reader must be told of a set-up."""

    assumed: list[str] = field(default_factory=list)
    """These can decide a verdict, so they open its summary. Each follows the word "Assuming"."""
    notes: list[str] = field(default_factory=list)
    """These are whole sentences, which become the answer's remarks."""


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
        limits = {"tokens": (1, _MOST_TOKENS), "lora": (0, _LARGEST_LORA), "image_tokens": (0, _MOST_TOKENS)}
        for name, (least, most) in limits.items():
            value = getattr(self, name)
            is_left_out = value is None and name != "lora"
            if not is_left_out and (type(value) is not int or not least <= value <= most):
                raise BadInput(f"{name} must be a whole number from {least} to {most}, not {value!r}.")
        for name in ("checkpointing", "freeze_vision"):
            if type(getattr(self, name)) is not bool:
                raise BadInput(f"{name} is True or False, not {getattr(self, name)!r}.")
        if self.attention not in (None, *_ATTENTIONS):
            raise unknown("attention", self.attention, _ATTENTIONS)
        if self.bits not in (None, 4):
            raise BadInput(
                f"Of quantized weights, only those of 4 bits are predicted, not {self.bits!r:.40}."
            )

    def options_for(self, model: _ModelConfig, assumptions: Assumptions) -> dict[str, Any]:
        """Gives the options with which the workload `architecture` builds this model."""
        tokens = self.tokens or _usual_length(model, assumptions)
        options = {
            "config": config_without_dtypes(model),
            "tokens": tokens,
            "checkpointing": self.checkpointing,
            "lora": self.lora,
            # "flash" and "math" are two kernels of torch's sdpa, between which the run's `kernels` chooses.
            "attention": "sdpa" if self.attention in ("flash", "math") else self.attention,
        }
        if quantization := self._quantization(model, assumptions):
            options["quantized"] = quantization
        if isinstance(model.get("vision_config"), dict):
            options |= self._vision_options(tokens, assumptions)
        elif self.image_tokens or self.freeze_vision:
            raise BadInput("image_tokens and freeze_vision go with a model that has a vision_config.")
        return options

    def _quantization(self, model: _ModelConfig, assumptions: Assumptions) -> str | None:
        """Gives "single" or "double" for bitsandbytes' 4 bits, and None for a model that is not quantized."""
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
        language_model = model.get("text_config") or model
        if any(key.endswith("_experts") for key in language_model):
            assumptions.assumed.append("experts that are not quantized, as in transformers 5")
        is_double = saved.get("bnb_4bit_use_double_quant", False) if saved else True
        assumptions.notes.append(
            f"Linear layers hold what bitsandbytes' do, in 4 bits with{'' if is_double else 'out'} double "
            "quantization. The head, the embeddings and experts that are stacked in one tensor stay whole. "
            "The host's peak at start-up is too high: it has the whole model before it is quantized."
        )
        return "double" if is_double else "single"

    def _vision_options(self, tokens: int, assumptions: Assumptions) -> dict[str, Any]:
        image_tokens = self.image_tokens
        if image_tokens is None:
            image_tokens = min(_USUAL_IMAGE_TOKENS, tokens // 2)
            assumptions.assumed.append(f"about {image_tokens:,} tokens of images in each sample")
        if image_tokens >= tokens:
            raise BadInput(f"image_tokens are a part of the {tokens:,} tokens, so they must be fewer.")
        if not self.freeze_vision:
            assumptions.notes.append(
                "The vision tower is trained too. Most front ends freeze it: --freeze-vision."
            )
        return {"image_tokens": image_tokens, "freeze_vision": self.freeze_vision}


def with_batch_and_precision(
    config: Config, model: _ModelConfig, card: Card | None, assumptions: Assumptions
) -> Config:
    """Fills in the "auto" that Trainer takes from its arguments, which a config alone does not give."""
    config = deepcopy(config)
    if config.get(_MICRO) == "auto":
        config[_MICRO] = 1
        assumptions.assumed.append("a micro-batch of 1")
        assumptions.notes.append('The micro-batch says "auto". Give yours with --micro-batch.')
    auto_keys = {key: name for key, name in _PRECISION_KEYS.items() if keys.lookup(config, key) == "auto"}
    is_settled = any(keys.lookup(config, key) is True for key in _PRECISION_KEYS)
    precision = None
    if auto_keys and not is_settled:
        model_dtype = precision_of(model)
        precision = _usual_precision(model_dtype, set(auto_keys.values()), card)
        assumptions.assumed.append(
            f"{precision} (the model's dtype)" if precision == model_dtype else precision
        )
        assumptions.notes.append('The precision says "auto". Give yours with --precision.')
    # If the config enables a precision itself, every "auto" becomes False.
    for key, name in auto_keys.items():
        keys.assign(config, key, name == precision)
    return config


def with_bucket_sizes(config: Config, model: _ModelConfig | None, assumptions: Assumptions) -> Config:
    """Fills in the "auto" that Trainer works out from the model's width."""
    auto_keys = [key for key in SIZED_BY_THE_MODEL if keys.lookup(config, key) == "auto"]
    if not auto_keys:
        return config
    width = width_of(model) if model else None
    sizes = sized_by_width(width) if width else {}
    config = deepcopy(config)
    for key in auto_keys:
        # None removes the key, which leaves DeepSpeed's default.
        keys.assign(config, key, sizes.get(key))
    how = f"as Trainer does, for a width of {width}" if width else "with DeepSpeed's defaults"
    assumptions.notes.append(f'The bucket sizes that say "auto" are filled in {how}.')
    return config


def with_sizes_unquoted(config: Config, assumptions: Assumptions) -> Config:
    """Turns a size such as "5e8" into a number. DeepSpeed refuses it, but what it means is plain."""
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
            assumptions.notes.append(
                f'zero_optimization.{key:.80} is the text "{text:.40}", which is taken for {zero[key]:,} '
                "here. DeepSpeed refuses it, so remove the quotes."
            )
    return config


def with_optimizer(run: Run, optimizer: str | None, has_model: bool, assumptions: Assumptions) -> Run:
    """Adds an AdamW to a config that has no optimizer.

    Such a config leaves the optimizer to the user's script, and which implementation that script takes
    decides the peak of the optimizer's step.
    """
    if optimizer is not None and (not isinstance(optimizer, str) or optimizer not in _OPTIMIZERS):
        raise unknown("optimizer", optimizer, _OPTIMIZERS)
    if "optimizer" in run.config:
        if optimizer:
            assumptions.notes.append(
                f"The config's own optimizer is run, as DeepSpeed would, and not {optimizer}."
            )
        return run
    if not optimizer and not (has_model and run.abilities.deepspeed):
        return run
    offload = keys.lookup(run.full_config(), "zero_optimization.offload_optimizer.device")
    if run.abilities.deepspeed and offload in ("cpu", "nvme"):
        assumptions.notes.append(
            "The config has no optimizer, so DeepSpeed's CPU Adam is run, as under Trainer."
        )
        optimizer = "fused"
    elif not optimizer:
        assumptions.assumed.append("torch's unfused AdamW")
        assumptions.notes.append(_UNFUSED_ADAM)
        optimizer = "unfused"
    is_deepspeeds_kernel = run.abilities.deepspeed and optimizer == "fused"
    # DeepSpeed builds its own Adam unless `torch_adam` asks for torch's.
    params = {} if is_deepspeeds_kernel else {"torch_adam": True, **_OPTIMIZERS[optimizer]}
    return run.with_config({"optimizer": {"type": "AdamW", "params": params}})


def _usual_precision(model_dtype: str | None, allowed: set[str], card: Card | None) -> str:
    """Guesses the user's precision. `allowed` are those that the config leaves to "auto"."""
    if model_dtype == "fp32":
        return model_dtype
    # A card without flash attention is older than Ampere, so it has no bf16 either.
    if "fp16" in allowed and card and card.has_flash is False:
        return "fp16"
    if model_dtype and model_dtype in allowed:
        return model_dtype
    # By the alphabet, bf16 is chosen over fp16.
    return min(allowed)


def _usual_length(model: _ModelConfig, assumptions: Assumptions) -> int:
    language_model = model["text_config"] if isinstance(model.get("text_config"), dict) else model
    longest = language_model.get("max_position_embeddings") or language_model.get("n_positions")
    tokens = min(longest, _USUAL_TOKENS) if type(longest) is int and longest > 0 else _USUAL_TOKENS
    # A model of images alone takes no tokens, so nothing is assumed of it.
    if "image_size" not in model:
        assumptions.assumed.append(f"{tokens:,} tokens")
        assumptions.notes.append(
            f"No length was given, so {tokens} tokens are assumed. Give yours with --tokens."
        )
    return tokens
