"""A small GPT-2 with random weights, learning generated sentences of unequal lengths."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel

from dsrepro import Workload

VOCABULARY = 64
HELD_OUT = 256
SUCCESSORS = 4
IGNORED = -100  # The loss skips a position with this target.


def transformer(
    width: int = 32, layers: int = 2, length: int = 16, samples: int = 4096, dropout: float = 0.0
) -> Workload:
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=length,
        n_embd=width,
        n_layer=layers,
        n_head=4,
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config)
    tokens = sentences(samples + HELD_OUT, length)
    inputs = tokens[:, :-1]
    targets = tokens[:, 1:]
    # Attention is causal, so what follows a sentence's end needs no mask, only no target.
    ends = torch.randint((length + 3) // 4, length + 1, (len(tokens), 1))
    targets = targets.masked_fill(torch.arange(length) >= ends, IGNORED)
    return Workload(
        model=model,
        train=TensorDataset(inputs[:samples], targets[:samples]),
        evaluation=TensorDataset(inputs[samples:], targets[samples:]),
        loss=next_token_loss,
        accuracy=next_token_accuracy,
    )


def next_token_loss(outputs: Any, targets: Tensor) -> Tensor:
    return functional.cross_entropy(outputs.logits.float().flatten(0, 1), targets.flatten())


def next_token_accuracy(outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of right and of scored tokens, which add up over batches."""
    return (outputs.logits.argmax(-1) == targets).sum(), (targets != IGNORED).sum()


def sentences(count: int, length: int) -> Tensor:
    """Makes `count` rows of `length + 1` tokens, in which each token is followed by one of a few others."""
    successors = torch.randint(VOCABULARY, (VOCABULARY, SUCCESSORS))
    tokens = [torch.randint(VOCABULARY, (count,))]
    for _ in range(length):
        choices = torch.randint(SUCCESSORS, (count,))
        tokens.append(successors[tokens[-1], choices])
    return torch.stack(tokens, 1)
