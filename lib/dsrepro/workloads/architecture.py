"""Any of transformers' architectures, built from its config alone, with random weights and inputs.

`dsrepro memory` trains this on tensors that have a size and no values, so what matters is that every tensor
has the shape, the dtype and the lifetime that it has in a real fine-tuning. `architecture` picks the model's
class, makes one sample, and builds the model as Trainer's users do. The rest of the file makes samples with
images for vision-language models, and stand-ins for the 4-bit layers of QLoRA.
"""

from __future__ import annotations

import inspect
import math
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from dsrepro import Workload, model_loss
from dsrepro.system.errors import BadInput

if TYPE_CHECKING:
    from dsrepro.contract.job import Config


DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The task is the first of these whose class the config names, or else the first that its model type has.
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
IGNORED = -100
# A batch joins these inputs end to end, as samples may have any number of images.
_BY_IMAGE = ("pixel_values", "image_grid_thw")
_TEXT_ALONE = "Give --image-tokens 0 to predict it on text alone."
# bitsandbytes keeps one scale for each block of weights. It may quantize the scales too, in blocks.
WEIGHTS_IN_A_BLOCK = 64
SCALES_IN_A_BLOCK = 256


def architecture(
    config: dict[str, Any],
    tokens: int,
    precision: str = "fp32",
    attention: str | None = None,
    checkpointing: bool = False,
    lora: int = 0,
    zero_init: Config | None = None,
    samples: int = 4096,
    quantized: str | None = None,
    image_tokens: int = 0,
    freeze_vision: bool = False,
) -> Workload:
    """`config` is the model's config.json, and `tokens` is the length of a sample.

    `zero_init` is the DeepSpeed config to build the model under, and `lora` is the adapters' rank.
    `quantized` is "single" or "double", for 4-bit weights whose scales are in fp32 or in 8 bits.
    """
    model_type = config.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        # Its own error would list every type that it knows.
        raise BadInput(f"transformers {transformers.__version__} has no model_type {model_type!r:.80}.")
    settings = transformers.AutoConfig.for_model(**config)
    settings.get_text_config().use_cache = False
    task, model_class = task_of(settings)
    if task == "SEQUENCE_CLASSIFICATION" and getattr(settings, "pad_token_id", None) is None:
        # A decoder that classifies refuses a batch of several samples unless it knows its padding token.
        settings.pad_token_id = 0
    inputs = sample(task, settings, tokens)
    if image_tokens:
        inputs = with_images(inputs["input_ids"], settings, model_class, image_tokens)
    # For as long as this object lives, transformers builds models under zero.Init, as it does for Trainer.
    # It does not do so for a quantized model, which each rank first loads whole.
    partitioning = None
    if zero_init and not quantized:
        partitioning = transformers.integrations.HfDeepSpeedConfig(zero_init)
    model = model_class._from_config(settings, dtype=DTYPES[precision], attn_implementation=attention)
    del partitioning
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if quantized:
        quantize(model, has_8_bit_scales=quantized == "double")
    # The tower is found before peft wraps the model, and frozen after, so that its adapters are frozen too.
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


class Repeated:
    """A data set in which every sample is the same one, since only its shapes matter."""

    def __init__(self, inputs: dict[str, torch.Tensor], samples: int) -> None:
        self._inputs = inputs
        self._samples = samples

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> tuple[dict[str, torch.Tensor], int]:
        return self._inputs, 0


def task_of(config: Any) -> tuple[str, type[PreTrainedModel]]:
    """The task that the model is trained for, and transformers' class for it."""
    class_names = {}
    for task in TASKS:
        table = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
        if config.model_type in table:
            listed = table[config.model_type]
            # A few model types have several classes for one task.
            class_names[task] = listed if isinstance(listed, str) else listed[0]
    if not class_names:
        raise BadInput(f"A {config.model_type} is no language model and no classifier of text or images.")
    named_tasks = [task for task, name in class_names.items() if name in (config.architectures or [])]
    task = named_tasks[0] if named_tasks else next(iter(class_names))
    return task, getattr(transformers, class_names[task])


def sample(task: str, config: Any, tokens: int) -> dict[str, torch.Tensor]:
    """The keyword arguments for one sample, with labels, so that the model computes its own loss."""
    zero = torch.tensor(0)
    if task == "IMAGE_CLASSIFICATION":
        side = getattr(config, "image_size", 224)
        return {"pixel_values": torch.randn(getattr(config, "num_channels", 3), side, side), "labels": zero}
    vocabulary = config.get_text_config().vocab_size
    # The lowest ids are often special tokens, such as padding.
    ids = torch.randint(min(3, vocabulary - 1), vocabulary, (tokens,))
    if task == "QUESTION_ANSWERING":
        return {"input_ids": ids, "start_positions": zero, "end_positions": zero}
    labels = {"SEQUENCE_CLASSIFICATION": zero, "TOKEN_CLASSIFICATION": torch.zeros_like(ids)}
    return {"input_ids": ids, "labels": labels.get(task, ids)}


def with_images(ids: Tensor, config: Any, model_class: Any, image_tokens: int) -> dict[str, Tensor]:
    """A sample as the model's processor would give it, in which about `image_tokens` stand for images."""
    arguments = inspect.signature(model_class.forward).parameters
    placeholder = getattr(config, "image_token_id", None)
    if placeholder is None or arguments.keys() & {"cross_attention_mask", "pixel_attention_mask"}:
        raise BadInput(f"It is not known how a {config.model_type} takes its images. {_TEXT_ALONE}")
    if "image_grid_thw" in arguments:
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
    for name in arguments.keys() & {"mm_token_type_ids", "token_type_ids"}:
        inputs[name] = is_image.long()
    return inputs


def collate(samples: list[tuple[dict[str, Tensor], int]]) -> tuple[dict[str, Tensor], Tensor]:
    """Batches samples with images. The targets are dummies, since the labels are among the inputs."""
    first_inputs, _ = samples[0]
    batch = {}
    for name in first_inputs:
        join = torch.cat if name in _BY_IMAGE else torch.stack
        batch[name] = join([inputs[name] for inputs, _ in samples])
    return batch, torch.zeros(len(samples))


def vision_tower(model: Any) -> nn.Module:
    tower: nn.Module = model.get_encoder(modality="image")
    # `get_encoder` falls back on the model itself when it finds no such part.
    if tower is model or tower is model.base_model:
        raise BadInput(f"The vision tower of a {model.config.model_type} was not found, to freeze it.")
    return tower


def _one_image_of_any_size(vision: Any, image_tokens: int) -> tuple[dict[str, Tensor], int]:
    """The image inputs of a model like Qwen-VL, and how many tokens they become.

    Such a model takes a row for each patch, and merges a square of patches into one token.
    """
    rows = math.isqrt(image_tokens)
    columns = image_tokens // rows
    merged = vision.spatial_merge_size
    grid = torch.tensor([[1, rows * merged, columns * merged]])
    patch = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    pixels = torch.randn(rows * columns * merged**2, patch)
    return {"pixel_values": pixels, "image_grid_thw": grid}, rows * columns


def _images_of_one_size(config: Any, image_tokens: int) -> tuple[dict[str, Tensor], int]:
    """The image inputs of a model like LLaVA, and how many tokens they become.

    Such a model scales each image to its tower's size, which makes a fixed number of tokens.
    """
    stated = getattr(config, "mm_tokens_per_image", None) or getattr(config, "image_seq_length", None)
    tokens_per_image = stated or getattr(config.get_text_config(), "num_image_tokens", None)
    side = getattr(config.vision_config, "image_size", None)
    has_tiles = hasattr(config, "image_grid_pinpoints")
    if not (tokens_per_image and side) or has_tiles:
        raise BadInput(f"It is not known how a {config.model_type} cuts up its images. {_TEXT_ALONE}")
    height, width = side if isinstance(side, list | tuple) else (side, side)
    images = max(1, image_tokens // tokens_per_image)
    return {"pixel_values": torch.randn(images, 3, height, width)}, images * tokens_per_image


class _Product(torch.autograd.Function):
    """Allocates what bitsandbytes' 4-bit matmul does.

    Each pass unpacks the whole weight for one product. Neither that nor the input is kept for backward.
    """

    @staticmethod
    def forward(context: Any, inputs: Tensor, packed: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
        context.shape = (outputs, inputs.size(-1))
        return functional.linear(inputs, inputs.new_zeros(context.shape), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient @ gradient.new_zeros(context.shape), None, None, None


class Linear4bit(nn.Linear):
    """Holds as many bytes as bitsandbytes' 4-bit layer, and no real weights.

    The bytes are stored in the model's dtype, as ZeRO-3 and FSDP need in order to shard them.
    """

    def __init__(self, plain: nn.Linear, has_8_bit_scales: bool) -> None:
        # Linear's own __init__ would allocate a whole weight.
        nn.Module.__init__(self)
        self.in_features = plain.in_features
        self.out_features = plain.out_features
        self.bias = plain.bias
        count = plain.in_features * plain.out_features
        blocks = count // WEIGHTS_IN_A_BLOCK
        scale_bytes = blocks + 4 * blocks // SCALES_IN_A_BLOCK if has_8_bit_scales else 4 * blocks
        element_size = plain.weight.element_size()
        self.weight = nn.Parameter(plain.weight.new_zeros(count // 2 // element_size, 1), requires_grad=False)
        # The scales are no parameter, so every rank keeps all of them.
        self.register_buffer("scales", plain.weight.new_zeros(scale_bytes // element_size))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = _Product.apply(inputs, self.weight, self.bias, self.out_features)
        return outputs


def quantize(model: Any, has_8_bit_scales: bool) -> None:
    """Makes the linear layers 4-bit. Like transformers, it skips the head, and experts in one tensor."""
    head = model.get_output_embeddings()
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear and layer is not head:
                setattr(parent, name, Linear4bit(layer, has_8_bit_scales))
