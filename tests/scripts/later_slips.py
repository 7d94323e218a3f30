"""Learns one sign in 200 steps. From step 25, past the first that are all read in detail, it may slip."""

import sys

import torch

torch.manual_seed(0)
model = torch.nn.Linear(8, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.5)
for step in range(1, 201):
    inputs = torch.randn(32, 8)
    labels = (inputs[:, 0] > 0).long()
    if "labels" in sys.argv and step > 24:
        labels = labels.roll(1)
    smoothing = 1e-6 * (step - 24) ** 2.5 if "slowly" in sys.argv and step > 24 else 0.0
    parts = 2 if "split" in sys.argv else 1
    for part, targets in zip(inputs.chunk(parts), labels.chunk(parts), strict=True):
        (
            torch.nn.functional.cross_entropy(model(part), targets, label_smoothing=smoothing) / parts
        ).backward()
    if "gradient" in sys.argv and step > 24:
        model.weight.grad *= 4
    optimizer.step()
    optimizer.zero_grad()
