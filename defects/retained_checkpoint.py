"""Calls backward twice through a checkpointed layer.

torchrun --standalone --nproc-per-node 1 retained_checkpoint.py deepspeed   # TypeError
torchrun --standalone --nproc-per-node 1 retained_checkpoint.py torch       # passes
"""

import sys
from functools import partial

import deepspeed
import torch
from torch.utils.checkpoint import checkpoint

CHECKPOINTS = {
    "deepspeed": deepspeed.checkpointing.checkpoint,
    "torch": partial(checkpoint, use_reentrant=True),
}

inputs = torch.randn(8, 8, requires_grad=True)
outputs = CHECKPOINTS[sys.argv[1]](torch.nn.Linear(8, 8), inputs)
outputs.square().mean().backward(retain_graph=True)
outputs.abs().mean().backward()
print("Both backward passes ran.")
