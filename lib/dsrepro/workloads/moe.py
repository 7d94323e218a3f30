"""A small classifier around one of DeepSpeed's mixture-of-experts layers, on generated data.

This source may be copied into `repro.py`, where lines are scarce, so it has comments in place of docstrings.
"""

import torch
from deepspeed.moe.layer import MoE
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from dsrepro import Workload

FEATURES, CLASSES, TOKENS, HELD_OUT = 16, 10, 8, 128
# This is the weight of the gate's auxiliary loss, which spreads the tokens over the experts.
BALANCE = 0.01


class Mixture(nn.Module):
    def __init__(self, width: int, layer: nn.Module) -> None:
        super().__init__()
        self.first, self.mixture, self.last = nn.Linear(FEATURES, width), layer, nn.Linear(width, CLASSES)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.first(tokens)
        # DeepSpeed's layer gives its output, the auxiliary loss, and how many tokens each expert got.
        mixed, imbalance, _ = self.mixture(hidden)
        return self.last(hidden + mixed), imbalance


def balanced_loss(outputs: tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
    logits, imbalance = outputs
    return functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten()) + BALANCE * imbalance


def moe(
    width: int = 16,
    experts: int = 4,
    ep_size: int = 1,
    top_k: int = 1,
    capacity: float = 1.0,
    drop_tokens: bool = True,
    samples: int = 1024,
) -> Workload:
    inputs = torch.randn(samples + HELD_OUT, TOKENS, FEATURES)
    labels = (inputs @ torch.randn(FEATURES, CLASSES)).argmax(-1)
    expert = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
    layer = MoE(
        width,
        expert,
        num_experts=experts,
        ep_size=ep_size,
        k=top_k,
        capacity_factor=capacity,
        min_capacity=1,
        drop_tokens=drop_tokens,
    )
    return Workload(
        model=Mixture(width, layer),
        train=TensorDataset(inputs[:samples], labels[:samples]),
        evaluation=TensorDataset(inputs[samples:], labels[samples:]),
        loss=balanced_loss,
        accuracy=lambda outputs, labels: (outputs[0].argmax(-1) == labels).float().mean(),
    )
