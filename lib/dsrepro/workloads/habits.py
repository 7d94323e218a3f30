"""A small tagger with the habits of a training script, in any combination.

The audit varies these: LoRA, `zero.Init`, experts, parameter groups, activation checkpointing, the container
in which the model returns its logits, and a second forward pass. The model and the task are `tagger.py`'s.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from dsrepro import Workload
from dsrepro.workloads.tagger import (
    CHECKPOINTS,
    LENGTH,
    TAGS,
    VOCABULARY,
    Tagger,
    chosen,
    matrices_and_vectors,
    model_context,
    tag_loss,
)

# The width is odd, so that the shards of two ranks need padding.
WIDTH = 21
SAMPLES = 1024
ADAPTER_RANK = 3
WITH_LOSS = "loss and logits"


@dataclass
class Tagged:
    logits: Tensor


class Container(NamedTuple):
    """How the model wraps its logits, and how the loss gets them out again."""

    wrap: Any
    unwrap: Callable[[Any], Tensor]


# ZeRO-3 looks for the tensors in each module's output to hook its backward pass, so the container matters.
RETURNS = {
    "tensor": Container(wrap=lambda logits: logits, unwrap=lambda outputs: outputs),
    "tuple": Container(wrap=lambda logits: (None, [logits]), unwrap=lambda outputs: outputs[1][0]),
    "dict": Container(
        wrap=lambda logits: {"logits": logits, "hidden": None}, unwrap=lambda outputs: outputs["logits"]
    ),
    "dataclass": Container(wrap=Tagged, unwrap=lambda outputs: outputs.logits),
    WITH_LOSS: Container(wrap=None, unwrap=lambda outputs: outputs[1]),
}


class Packing(Tagger):
    """A tagger that gives its logits in the container that `returns` names."""

    returns = "tensor"
    tag_of_token: Tensor

    def forward(self, tokens: Tensor) -> Any:
        logits = super().forward(tokens)
        # As in transformers' models, one output is then computed from the other.
        if self.returns == WITH_LOSS:
            return tag_loss(logits, self.tag_of_token.to(tokens.device)[tokens]), logits
        return RETURNS[self.returns].wrap(logits)


class Adapted(nn.Module):
    """LoRA: a frozen layer, and a thin path beside it that starts at zero."""

    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen.requires_grad_(False)
        self.down = nn.Linear(frozen.in_features, ADAPTER_RANK, bias=False)
        self.up = nn.Linear(ADAPTER_RANK, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.frozen(hidden) + self.up(self.down(hidden))


class Routed(nn.Module):
    """DeepSpeed's mixture of experts as a block, which drops the auxiliary loss that the layer also gives."""

    def __init__(self, experts: int, ep_size: int) -> None:
        super().__init__()
        from deepspeed.moe.layer import MoE

        expert = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())
        self.mixture = MoE(WIDTH, expert, experts, ep_size, capacity_factor=2.0, min_capacity=1)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.mixture(hidden)[0]


def habits(
    lora: bool = False,
    zero_init: str | None = None,
    ep_size: int = 0,
    groups: bool = False,
    checkpointing: str | None = None,
    returns: str = "tensor",
    second_pass: bool = False,
) -> Workload:
    """With an `ep_size`, the last block is a mixture of twice that many experts."""
    torch.compiler.set_stance("force_eager")  # DeepSpeed compiles its Muon, which takes a minute.
    tokens = torch.randint(VOCABULARY, (SAMPLES, LENGTH))
    tag_of_token = torch.randint(TAGS, (VOCABULARY,))
    tags = tag_of_token[tokens]
    logits_of = chosen("returns", returns, RETURNS).unwrap
    with model_context(zero_init):
        model = Packing(WIDTH, dropout=0.1, checkpointed=chosen("checkpointing", checkpointing, CHECKPOINTS))
    model.returns = returns
    model.tag_of_token = tag_of_token
    if lora:
        for block in model.blocks:
            add_adapters(block)
    if ep_size:
        model.blocks[-1] = Routed(2 * ep_size, ep_size)

    def loss(outputs: Any, targets: Tensor) -> Tensor:
        first_loss = outputs[0] if returns == WITH_LOSS else tag_loss(logits_of(outputs), targets)
        if not second_pass:
            return first_loss
        # The model is called again past the engine, as a consistency loss does. Any tag is a valid token.
        return first_loss + tag_loss(logits_of(model(targets)), targets)

    return Workload(
        model=model,
        train=TensorDataset(tokens, tags),
        loss=loss,
        accuracy=None,
        parameter_groups=trained_groups if groups else None,
    )


def add_adapters(block: Any) -> None:
    """Freezes one of `Tagger`'s blocks, and puts an adapter beside each of its two linear layers."""
    norm, widening, _, _, narrowing = block
    norm.requires_grad_(False)
    block[1] = Adapted(widening)
    block[4] = Adapted(narrowing)


def trained_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The groups of `matrices_and_vectors`, without the parameters that LoRA has frozen."""
    groups = matrices_and_vectors(model)
    for group in groups:
        group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
    return groups
