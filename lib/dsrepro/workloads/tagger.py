"""A small tagger of generated tokens, with options for what a training script brings of its own.

Each token of the vocabulary has a fixed random tag, which the model learns. The options add parameter groups,
a torch optimizer or scheduler, padded batches, activation checkpointing and `zero.Init`, each of which takes
DeepSpeed down another path. `habits.py` builds on this model.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from dsrepro import Workload

VOCABULARY = 48
TAGS = 8
LENGTH = 8
HELD_OUT = 64
IGNORED = -100  # The loss skips a token with this tag.
OPTIMIZERS = {
    "RMSprop": partial(torch.optim.RMSprop, lr=1e-3, momentum=0.5),
    "Adagrad": partial(torch.optim.Adagrad, lr=1e-2),
    "AdamW": partial(torch.optim.AdamW, lr=2e-3, betas=(0.8, 0.95)),
    "SGD": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
}
SCHEDULERS = {
    "step": partial(lr_scheduler.StepLR, step_size=2, gamma=0.5),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=16),
    "warmup": partial(lr_scheduler.LambdaLR, lr_lambda=lambda updates: min(1, (updates + 1) / 4)),
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def checkpoint_in_deepspeed(block: nn.Module, hidden: Tensor) -> Tensor:
    import deepspeed

    return deepspeed.checkpointing.checkpoint(block, hidden)


CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "deepspeed": checkpoint_in_deepspeed,
}


class Tagger(nn.Module):
    """Two residual blocks between an embedding and a head. `checkpointed` runs each block in training."""

    def __init__(self, width: int, dropout: float, checkpointed: Callable[..., Tensor] | None) -> None:
        super().__init__()
        self.checkpointed = checkpointed
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 2 * width),
                nn.GELU(),
                nn.Dropout(dropout),
                nn.Linear(2 * width, width),
            )
            for _ in range(2)
        )
        self.head = nn.Linear(width, TAGS)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        for block in self.blocks:
            if self.checkpointed and self.training:
                hidden = hidden + self.checkpointed(block, hidden)
            else:
                hidden = hidden + block(hidden)
        return self.head(hidden)


def matrices_and_vectors(model: nn.Module) -> list[dict[str, Any]]:
    """Two parameter groups, so that biases and norms go without decay and at a learning rate of their own."""
    matrices = []
    vectors = []
    for parameter in model.parameters():
        # zero.Init has emptied the parameters by now, and kept their shapes.
        shape = getattr(parameter, "ds_shape", parameter.shape)
        if len(shape) > 1:
            matrices.append(parameter)
        else:
            vectors.append(parameter)
    return [
        {"params": matrices, "weight_decay": 0.1},
        {"params": vectors, "weight_decay": 0.0, "lr": 3e-4},
    ]


def padded(rows: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    tokens, tags = map(list, zip(*rows, strict=True))
    return pad_sequence(tokens, batch_first=True), pad_sequence(tags, batch_first=True, padding_value=IGNORED)


def tag_loss(logits: Tensor, tags: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float().flatten(0, 1), tags.flatten())


def tag_accuracy(logits: Tensor, tags: Tensor) -> tuple[Tensor, Tensor]:
    return (logits.argmax(-1) == tags).sum(), (tags != IGNORED).sum()


def chosen(option: str, name: str | None, choices: dict[str, Any]) -> Any:
    """Looks up the value of an option in `choices`. An option that was not given stays None."""
    if name is None:
        return None
    if name not in choices:
        raise ValueError(f"{option} is one of {', '.join(choices)}, not {name!r}")
    return choices[name]


def model_context(zero_init: str | None) -> Any:
    """The context in which to build the model: `zero.Init` in that precision, or none."""
    if not zero_init:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.Init(dtype=chosen("zero_init", zero_init, DTYPES))


def tagger(
    width: int = 24,
    samples: int = 1024,
    dropout: float = 0.0,
    groups: bool = False,
    optimizer: str | None = None,
    scheduler: str | None = None,
    ragged: bool = False,
    checkpointing: str | None = None,
    zero_init: str | None = None,
) -> Workload:
    """With `ragged`, the samples have unequal lengths. `zero_init` is the precision to build the model in."""
    tokens = torch.randint(VOCABULARY, (samples + HELD_OUT, LENGTH))
    tag_of_token = torch.randint(TAGS, (VOCABULARY,))
    tags = tag_of_token[tokens]
    shortest = 1 if ragged else LENGTH
    lengths = torch.randint(shortest, LENGTH + 1, (len(tokens),)).tolist()
    rows = [(tokens[row, :length], tags[row, :length]) for row, length in enumerate(lengths)]
    with model_context(zero_init):
        model = Tagger(width, dropout, chosen("checkpointing", checkpointing, CHECKPOINTS))
    return Workload(
        model=model,
        train=rows[:samples],
        evaluation=rows[samples:],
        loss=tag_loss,
        accuracy=tag_accuracy,
        collate=padded if ragged else None,
        parameter_groups=matrices_and_vectors if groups else None,
        optimizer=chosen("optimizer", optimizer, OPTIMIZERS),
        scheduler=chosen("scheduler", scheduler, SCHEDULERS),
    )
