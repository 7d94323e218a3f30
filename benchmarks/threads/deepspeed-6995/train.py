"""Trains one linear layer under ZeRO."""

import argparse

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--through-engine", action="store_true")
arguments = parser.parse_args()

torch.manual_seed(0)
model = nn.Linear(10, 2)
config = {
    "train_batch_size": 4,
    "gradient_accumulation_steps": 1,
    "optimizer": {"type": "AdamW", "params": {"lr": 5e-5, "torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
torch.manual_seed(1 + dist.get_rank())
for _ in range(4):
    loss = nn.functional.cross_entropy(engine(torch.randn(2, 10)), torch.randint(2, (2,)))
    if arguments.through_engine:
        engine.backward(loss)
    else:
        loss.backward()
    engine.step()
print(f"RESULT 4 steps, loss {loss.item():.4f}")
