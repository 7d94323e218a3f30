"""Fit a small network in fp32 with gradient clipping, and print the size of its first and last update."""

import deepspeed
import torch
from torch.nn.utils import parameters_to_vector

CONFIG = {"train_micro_batch_size_per_gpu": 8, "gradient_clipping": 1.0}

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
inputs = torch.randn(24, 2, 8, 16)
targets = inputs @ torch.randn(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
engine, _, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
rank = engine.global_rank

updates = []
for batch, target in zip(inputs[:, rank], targets[:, rank], strict=True):
    before = parameters_to_vector(model.parameters()).detach()
    loss = torch.nn.functional.mse_loss(engine(batch), target)
    engine.backward(loss)
    engine.step()
    updates.append((parameters_to_vector(model.parameters()) - before).norm().item())

if rank == 0:
    print(f"RESULT first update {updates[0]:.5f}, last update {updates[-1]:.5f}, last loss {loss:.5f}")
