"""Runs a checkpointed layer twice before one backward pass.

torchrun --standalone --nproc-per-node 2 checkpointed_twice.py 2 reentrant       # AssertionError
torchrun --standalone --nproc-per-node 2 checkpointed_twice.py 3 reentrant       # AssertionError
torchrun --standalone --nproc-per-node 2 checkpointed_twice.py 2 non-reentrant   # passes
"""

import sys

import deepspeed
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
    "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 1000},
}


class Model(nn.Sequential):
    def forward(self, inputs):
        return checkpoint(self[1], self[0](inputs), use_reentrant=sys.argv[2] == "reentrant")


model = Model(nn.Linear(8, 8), nn.Linear(8, 8))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)
first, second = (engine(torch.randn(8, 8, device=engine.device)) for _ in range(2))
engine.backward((first - second).square().mean())
engine.step()
print("The step was taken.")
