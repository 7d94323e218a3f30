"""Fine-tunes a causal language model from transformers on generated text, whole or through LoRA."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import TensorDataset
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from dsrepro import Workload

HELD_OUT = 64
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def finetune(
    pretrained: Path | None = None,
    loaded_in: str = "fp32",
    lora: int = 0,
    checkpointing: str | None = None,
    length: int = 8,
    samples: int = 1024,
) -> Workload:
    """Without a `pretrained` folder, the model is a small Llama with random weights.

    `loaded_in` is the dtype that the weights have when the engine gets them, which may differ from the run's
    precision. `lora` is the adapters' rank, and 0 trains the whole model.
    """
    if loaded_in not in DTYPES:
        raise ValueError("loaded_in is fp32, bf16 or fp16")
    if checkpointing not in (None, "reentrant", "non-reentrant"):
        raise ValueError("checkpointing is reentrant or non-reentrant")
    # Each token is the one before it plus 1 or 2, from a random first one.
    moves = torch.randint(1, 3, (samples + HELD_OUT, length + 1))
    moves[:, 0] = torch.randint(2**16, (len(moves),))
    if pretrained:
        model = AutoModelForCausalLM.from_pretrained(pretrained, local_files_only=True)
    else:
        model = small_llama()
    for parameter in model.parameters():  # As from_pretrained's dtype does, this leaves the buffers alone.
        parameter.data = parameter.data.to(DTYPES[loaded_in])
    model.config.use_cache = False
    tokens = moves.cumsum(1) % model.config.vocab_size
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    if lora:
        model = with_lora(model, lora)
    return Workload(
        model=model.train(),
        train=TensorDataset(tokens[:samples, :-1], tokens[:samples, 1:]),
        evaluation=TensorDataset(tokens[samples:, :-1], tokens[samples:, 1:]),
        loss=next_token_loss,
        accuracy=next_token_accuracy,
    )


def small_llama() -> Any:
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))


def with_lora(model: Any, rank: int) -> Any:
    """Adds adapters. Over 16-bit weights peft makes them in fp32, and each engine then casts them."""
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))


def next_token_loss(outputs: Any, targets: Tensor) -> Tensor:
    return functional.cross_entropy(outputs.logits.float().flatten(0, 1), targets.flatten())


def next_token_accuracy(outputs: Any, targets: Tensor) -> Tensor:
    return (outputs.logits.argmax(-1) == targets).float().mean()
