"""Any of transformers' architectures, built from its config alone, with random weights and inputs."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from dsrepro import Workload, model_loss
from dsrepro.system.errors import BadInput

# MERGED: (was _four_bits.py) Linear layers that hold what bitsandbytes' 4-bit layers hold, for QLoRA. They
# MERGED: have no real weights.


WEIGHTS_IN_A_BLOCK = 64
SCALES_IN_A_BLOCK = 256


class _Product(torch.autograd.Function):
    """Each pass unpacks the whole weight for one product. Neither that nor the input is kept."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, packed: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
        context.shape = (outputs, inputs.size(-1))
        return functional.linear(inputs, inputs.new_zeros(context.shape), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient @ gradient.new_zeros(context.shape), None, None, None


class Linear4bit(nn.Linear):
    """Its bytes are stored in the model's dtype, as ZeRO-3 and FSDP need in order to shard them."""

    def __init__(self, plain: nn.Linear, has_8_bit_scales: bool) -> None:
        nn.Module.__init__(self)
        self.in_features = plain.in_features
        self.out_features = plain.out_features
        self.bias = plain.bias
        count = plain.in_features * plain.out_features
        blocks = count // WEIGHTS_IN_A_BLOCK
        scale_bytes = blocks + 4 * blocks // SCALES_IN_A_BLOCK if has_8_bit_scales else 4 * blocks
        size = plain.weight.element_size()
        self.weight = nn.Parameter(plain.weight.new_zeros(count // 2 // size, 1), requires_grad=False)
        # The scales are no parameter, so every rank keeps all of them.
        self.register_buffer("scales", plain.weight.new_zeros(scale_bytes // size))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = _Product.apply(inputs, self.weight, self.bias, self.out_features)
        return outputs


def quantize(model: Any, has_8_bit_scales: bool) -> None:
    """As transformers does, it leaves the head alone, and experts that are stacked into one tensor."""
    head = model.get_output_embeddings()
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear and layer is not head:
                setattr(parent, name, Linear4bit(layer, has_8_bit_scales))


# MERGED: (was _images.py) Samples with images, in the form that a vision-language model's processor gives
# MERGED: them.


IGNORED = -100
# A batch joins these end to end, as samples may have any number of images.
_BY_IMAGE = ("pixel_values", "image_grid_thw")
_TEXT_ALONE = "Give --image-tokens 0 to predict it on text alone."


def with_images(ids: Tensor, config: Any, kind: Any, image_tokens: int) -> dict[str, Tensor]:
    """About `image_tokens` of the `ids` become an image's, or as many whole images as come nearest."""
    takes = inspect.signature(kind.forward).parameters
    placeholder = getattr(config, "image_token_id", None)
    if placeholder is None or takes.keys() & {"cross_attention_mask", "pixel_attention_mask"}:
        raise BadInput(f"It is not known how a {config.model_type} takes its images. {_TEXT_ALONE}")
    if "image_grid_thw" in takes:
        inputs, count = _one_image_of_any_size(config.vision_config, image_tokens)
    else:
        inputs, count = _images_of_one_size(config, image_tokens)
    if count >= len(ids):
        raise BadInput(f"An image takes {count} tokens here, and a sample has {len(ids)}.")
    # A random id must not be taken for the mark of an image or a video.
    ids = torch.ones_like(ids)
    ids[:count] = placeholder
    is_image = ids == placeholder
    inputs |= {"input_ids": ids, "labels": ids.masked_fill(is_image, IGNORED)}
    for name in takes.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[name] = is_image.long()
    return inputs


def collate(samples: list[tuple[dict[str, Tensor], int]]) -> tuple[dict[str, Tensor], Tensor]:
    batch = {}
    for name in samples[0][0]:
        join = torch.cat if name in _BY_IMAGE else torch.stack
        batch[name] = join([inputs[name] for inputs, _ in samples])
    return batch, torch.zeros(len(samples))


def vision_tower(model: Any) -> nn.Module:
    tower: nn.Module = model.get_encoder(modality="image")
    if tower is model or tower is model.base_model:
        raise BadInput(f"The vision tower of a {model.config.model_type} was not found, to freeze it.")
    return tower


def _one_image_of_any_size(vision: Any, image_tokens: int) -> tuple[dict[str, Tensor], int]:
    """Qwen's kind takes a row for each patch, and merges a square of patches into one token."""
    rows = math.isqrt(image_tokens)
    columns = image_tokens // rows
    merged = vision.spatial_merge_size
    grid = torch.tensor([[1, rows * merged, columns * merged]])
    patch = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    pixels = torch.randn(rows * columns * merged**2, patch)
    return {"pixel_values": pixels, "image_grid_thw": grid}, rows * columns


def _images_of_one_size(config: Any, image_tokens: int) -> tuple[dict[str, Tensor], int]:
    """LLaVA's kind scales each image to the tower's size, which makes a fixed number of tokens."""
    stated = getattr(config, "mm_tokens_per_image", None) or getattr(config, "image_seq_length", None)
    each = stated or getattr(config.get_text_config(), "num_image_tokens", None)
    side = getattr(config.vision_config, "image_size", None)
    has_tiles = hasattr(config, "image_grid_pinpoints")
    if not (each and side) or has_tiles:
        raise BadInput(f"It is not known how a {config.model_type} cuts up its images. {_TEXT_ALONE}")
    height, width = side if isinstance(side, list | tuple) else (side, side)
    images = max(1, image_tokens // each)
    return {"pixel_values": torch.randn(images, 3, height, width)}, images * each


# MERGED: (was architecture.py) Any of transformers' architectures, built from its config alone, with random
# MERGED: weights and inputs.


DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The first that the config names is taken, or else the first that its kind of model has.
TASKS = (
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
    "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLASSIFICATION",
    "QUESTION_ANSWERING",
)


class Repeated:
    def __init__(self, inputs: dict[str, torch.Tensor], samples: int) -> None:
        self._inputs, self._samples = inputs, samples

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> tuple[dict[str, torch.Tensor], int]:
        return self._inputs, 0


def task_of(config: Any) -> tuple[str, type[PreTrainedModel]]:
    tables = {task: getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS}
    names = {task: table[config.model_type] for task, table in tables.items() if config.model_type in table}
    names = {task: name if isinstance(name, str) else name[0] for task, name in names.items()}
    if not names:
        raise BadInput(f"A {config.model_type} is no language model and no classifier of text or images.")
    task, *_ = [task for task, name in names.items() if name in (config.architectures or [])] or names
    return task, getattr(transformers, names[task])


def sample(task: str, config: Any, tokens: int) -> dict[str, torch.Tensor]:
    zero = torch.tensor(0)
    if task == "IMAGE_CLASSIFICATION":
        side = getattr(config, "image_size", 224)
        return {"pixel_values": torch.randn(getattr(config, "num_channels", 3), side, side), "labels": zero}
    ids = torch.randint(min(3, (size := config.get_text_config().vocab_size) - 1), size, (tokens,))
    if task == "QUESTION_ANSWERING":
        return {"input_ids": ids, "start_positions": zero, "end_positions": zero}
    labels = {"SEQUENCE_CLASSIFICATION": zero, "TOKEN_CLASSIFICATION": torch.zeros_like(ids)}
    return {"input_ids": ids, "labels": labels.get(task, ids)}


def architecture(
    config: dict[str, Any],
    tokens: int,
    precision: str = "fp32",
    attention: str | None = None,
    checkpointing: bool = False,
    lora: int = 0,
    zero_init: dict[str, Any] | None = None,
    samples: int = 4096,
    quantized: str | None = None,
    image_tokens: int = 0,
    freeze_vision: bool = False,
) -> Workload:
    """`zero_init` is the DeepSpeed config to build the model under. `lora` is a rank.

    `quantized` is "single" or "double", for 4-bit weights whose scales are in fp32 or in 8 bits.
    """
    if (model_type := config.get("model_type")) not in transformers.CONFIG_MAPPING:
        # Its own error would list every type that it knows.
        raise BadInput(f"transformers {transformers.__version__} has no model_type {model_type!r:.80}.")
    settings = transformers.AutoConfig.for_model(**config)
    settings.get_text_config().use_cache = False
    task, kind = task_of(settings)
    if task == "SEQUENCE_CLASSIFICATION" and getattr(settings, "pad_token_id", None) is None:
        settings.pad_token_id = 0
    inputs = sample(task, settings, tokens)
    if image_tokens:
        inputs = with_images(inputs["input_ids"], settings, kind, image_tokens)
    # For as long as this object lives, transformers builds models under zero.Init, as it does for Trainer.
    # It does not do so for a quantized model, which each rank first loads whole.
    partitioning = zero_init and not quantized and transformers.integrations.HfDeepSpeedConfig(zero_init)
    model = kind._from_config(settings, dtype=DTYPES[precision], attn_implementation=attention)
    del partitioning
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if quantized:
        quantize(model, has_8_bit_scales=quantized == "double")
    frozen = vision_tower(model) if freeze_vision else None
    if lora:
        from peft import LoraConfig, get_peft_model

        adapters = LoraConfig(r=lora, lora_alpha=2 * lora, target_modules="all-linear")
        model = get_peft_model(model, adapters, autocast_adapter_dtype=False)
    if frozen:
        frozen.requires_grad_(False)
    return Workload(
        model=model.train(),
        train=Repeated(inputs, samples),
        loss=model_loss,
        accuracy=None,
        collate=collate if image_tokens else None,
    )
