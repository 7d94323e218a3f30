"""The default workload: a small classifier that is quick, and has no source of noise but rounding.

This source is copied into `repro.py`, where lines are scarce, so it has comments in place of docstrings.
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from dsrepro import Workload

FEATURES, CLASSES, HELD_OUT = 32, 10, 512


def mlp(width: int = 64, samples: int = 16384, layers: int = 3, bias: bool = True) -> Workload:
    model = nn.Sequential(nn.Linear(FEATURES, width, bias), nn.GELU())
    for _ in range(layers - 2):
        model.extend([nn.Linear(width, width, bias), nn.GELU()])
    model.append(nn.Linear(width, CLASSES, bias))
    inputs = torch.randn(samples + HELD_OUT, FEATURES)
    # A random linear map gives the labels, so there is something to learn.
    labels = (inputs @ torch.randn(FEATURES, CLASSES)).argmax(1)
    return Workload(
        model=model,
        train=TensorDataset(inputs[:samples], labels[:samples]),
        evaluation=TensorDataset(inputs[samples:], labels[samples:]),
    )
