"""A small Llama that takes `labels` and computes its own loss, on answers of unequal lengths.

Micro-batches then have unequal numbers of scored tokens, so the mean of their losses is not the mean over
the batch's tokens. That shows how a front end normalizes the loss under gradient accumulation.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, OPTConfig, OPTForCausalLM

from dsrepro import Workload, model_loss

VOCABULARY = 64
HELD_OUT = 64
IGNORED = -100  # The loss skips a token with this label.


def causal_lm(
    width: int = 32,
    layers: int = 2,
    length: int = 16,
    samples: int = 1024,
    rotary: bool = True,
    lora: int = 0,
    heads: int = 4,
) -> Workload:
    """Without `rotary` it is an OPT, which learns its positions and has no buffers. `lora` is a rank."""
    # Each token is the one before it plus 1 or 2. What comes before the answer is a prompt, and not scored.
    moves = torch.randint(1, 3, (samples + HELD_OUT, length))
    starts = torch.randint(VOCABULARY, (len(moves), 1))
    tokens = (starts + moves.cumsum(1)) % VOCABULARY
    prompt_lengths = torch.randint(1, length, (len(tokens), 1))
    labels = tokens.masked_fill(torch.arange(length) < prompt_lengths, IGNORED)
    data = [
        ({"input_ids": row, "labels": scored}, scored) for row, scored in zip(tokens, labels, strict=True)
    ]
    model = small_model(width, layers, length, rotary, heads)
    if lora:
        from peft import LoraConfig, get_peft_model

        adapters = LoraConfig(task_type="CAUSAL_LM", r=lora, lora_alpha=2 * lora, target_modules="all-linear")
        model = get_peft_model(model, adapters)
    return Workload(
        model=model,
        train=data[:samples],
        evaluation=data[samples:],
        loss=model_loss,
        accuracy=next_token_accuracy,
    )


def next_token_accuracy(outputs: Any, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of right and of scored tokens. The logits at a position predict the next label."""
    predicted = outputs.logits[:, :-1].argmax(-1)
    next_labels = labels[:, 1:]
    return (predicted == next_labels).sum(), (next_labels != IGNORED).sum()


def small_model(width: int, layers: int, length: int, rotary: bool, heads: int = 4) -> Any:
    sizes: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": length,
        "use_cache": False,
    }
    if rotary:
        return LlamaForCausalLM(LlamaConfig(intermediate_size=2 * width, **sizes))
    plain: dict[str, Any] = {"dropout": 0.0, "enable_bias": False, "tie_word_embeddings": False}
    return OPTForCausalLM(OPTConfig(ffn_dim=2 * width, activation_function="gelu", **plain, **sizes))
