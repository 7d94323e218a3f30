"""Calls backward twice through one forward pass.

torchrun --standalone --nproc-per-node 2 retained_graph.py 3   # ZeRO-3: RuntimeError
torchrun --standalone --nproc-per-node 2 retained_graph.py 2   # ZeRO-2: passes
"""

import sys

import deepspeed
import torch
from torch import nn

CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
    "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 1000},
}

model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)
outputs = engine(torch.randn(8, 8, device=engine.device))
engine.backward(outputs.square().mean(), retain_graph=True)
engine.backward(outputs.abs().mean())
engine.step()
print("The step was taken.")
