"""A small classifier with one trait that engines must take care over, such as a tied or an unused weight.

When this source is copied into `repro.py`, only the branch of the chosen trait is kept. That works for tests
of the form `trait == "name"`.
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from dsrepro import Workload


def traits(trait: str = "plain") -> Workload:
    layers: list[nn.Module] = [nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 10)]
    if trait == "tied":
        # Two modules hold one parameter, as an embedding and a head often do.
        layers[2].weight = layers[1].weight
    elif trait == "frozen":
        layers[1].requires_grad_(False)
    elif trait == "unused":
        # Linear never calls this child, so its trainable parameters get no gradient.
        layers[1].spare = nn.Linear(32, 32)
    elif trait == "twice-used":
        # One module runs twice in each forward pass.
        layers[2] = layers[1]
    elif trait == "dropout":
        layers[1] = nn.Sequential(layers[1], nn.Dropout(0.2))
    elif trait == "BatchNorm":
        # It has buffers, and its output depends on the other samples of the micro-batch.
        layers[1] = nn.Sequential(layers[1], nn.BatchNorm1d(32))
    elif trait != "plain":
        raise ValueError("trait is plain, tied, frozen, unused, twice-used, dropout or BatchNorm")
    model = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2], nn.GELU(), layers[3])
    inputs = torch.randn(4096, 32)
    labels = (inputs @ torch.randn(32, 10)).argmax(1)
    return Workload(model=model, train=TensorDataset(inputs, labels))
