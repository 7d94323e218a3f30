"""Takes one step with `loss.backward()`, on a model that returns its loss in a container.

torchrun --standalone --nproc-per-node 2 dataclass_output.py dataclass 1    # KeyError, as at stages 2 and 3
torchrun --standalone --nproc-per-node 2 dataclass_output.py namedtuple 1   # passes
"""

import dataclasses
import sys
from collections import namedtuple

import deepspeed
import torch
from torch import nn

CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
    "zero_optimization": {"stage": int(sys.argv[2]), "reduce_bucket_size": 1000},
}
Output = {"dataclass": dataclasses.make_dataclass, "namedtuple": namedtuple}[sys.argv[1]]("Output", ["loss"])


class Model(nn.Sequential):
    def forward(self, inputs):
        return Output(super().forward(inputs).square().mean())


model = Model(nn.Linear(8, 8))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)
engine(torch.randn(8, 8, device=engine.device)).loss.backward()
engine.step()
print("The step was taken.")
