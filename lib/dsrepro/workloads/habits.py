"""A small tagger with the habits of a training script, in any combination."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from dsrepro import Workload
from dsrepro.workloads.tagger import (
    CHECKPOINTS,
    DTYPES,
    LENGTH,
    TAGS,
    VOCABULARY,
    Tagger,
    chosen,
    matrices_and_vectors,
    tag_loss,
)

# An odd width, so that two ranks need padding.
WIDTH, SAMPLES, ADAPTER_RANK = 21, 1024, 3
WITH_LOSS = "loss and logits"


@dataclass
class Tagged:
    logits: Tensor


# How the logits are packed, and unpacked.
RETURNS: dict[str, Any] = {
    "tensor": (lambda logits: logits, lambda outputs: outputs),
    "tuple": (lambda logits: (None, [logits]), lambda outputs: outputs[1][0]),
    "dict": (lambda logits: {"logits": logits, "hidden": None}, lambda outputs: outputs["logits"]),
    "dataclass": (Tagged, lambda outputs: outputs.logits),
    WITH_LOSS: (None, lambda outputs: outputs[1]),
}


class Packing(Tagger):
    returns = "tensor"
    tag_of_token: Tensor

    def forward(self, tokens: Tensor) -> Any:
        logits = super().forward(tokens)
        # As in transformers' models, one output is then computed from the other.
        if self.returns == WITH_LOSS:
            return tag_loss(logits, self.tag_of_token.to(tokens.device)[tokens]), logits
        return RETURNS[self.returns][0](logits)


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
    logits_of = chosen("returns", returns, RETURNS)[1]
    building: Any = nullcontext()
    if zero_init:
        import deepspeed

        building = deepspeed.zero.Init(dtype=chosen("zero_init", zero_init, DTYPES))
    with building:
        model = Packing(WIDTH, 0.1, chosen("checkpointing", checkpointing, CHECKPOINTS))
    model.returns = returns
    model.tag_of_token = tag_of_token
    block: Any
    for block in model.blocks if lora else []:
        block[0].requires_grad_(False)
        block[1], block[4] = Adapted(block[1]), Adapted(block[4])
    if ep_size:
        model.blocks[-1] = Routed(2 * ep_size, ep_size)

    def loss(outputs: Any, targets: Tensor) -> Tensor:
        first = outputs[0] if returns == WITH_LOSS else tag_loss(logits_of(outputs), targets)
        # The model is called again past the engine, as a consistency loss does.
        return first + tag_loss(logits_of(model(targets)), targets) if second_pass else first

    return Workload(
        model=model,
        train=TensorDataset(tokens, tags),
        loss=loss,
        accuracy=None,
        parameter_groups=trained_groups if groups else None,
    )


def trained_groups(model: nn.Module) -> list[dict[str, Any]]:
    groups = matrices_and_vectors(model)
    return [group | {"params": [each for each in group["params"] if each.requires_grad]} for group in groups]
