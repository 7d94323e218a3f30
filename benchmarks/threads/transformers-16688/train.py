"""Trains an encoder with LayerDrop. Every rank drops the same layers."""

import argparse
import random

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--layerdrop", type=float, default=0.2)
parser.add_argument("--stage", type=int, default=3)
arguments = parser.parse_args()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))
        self.head = nn.Linear(16, 4)

    def forward(self, hidden):
        for layer in self.layers:
            if self.training and random.random() < arguments.layerdrop:
                continue
            hidden = hidden + layer(hidden).tanh()
        return self.head(hidden)


deepspeed.init_distributed("gloo")
random.seed(42)
torch.manual_seed(42)
model = Encoder()
config = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
    "fp16": {"enabled": True, "initial_scale_power": 8},
    "zero_optimization": {"stage": arguments.stage, "reduce_bucket_size": 10_000},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
torch.manual_seed(1 + dist.get_rank())
for _ in range(6):
    loss = nn.functional.cross_entropy(engine(torch.randn(8, 16).half()).float(), torch.randint(4, (8,)))
    engine.backward(loss)
    engine.step()
print(f"RESULT 6 steps, loss {loss.item():.4f}")
