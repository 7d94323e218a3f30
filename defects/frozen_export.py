"""Exports a model with a frozen layer through zero_to_fp32, and exits 1 if any tensor is missing.

torchrun --standalone --nproc-per-node 2 frozen_export.py FOLDER 1   # ZeRO-1: fails
torchrun --standalone --nproc-per-node 2 frozen_export.py FOLDER 2   # ZeRO-2: passes
"""

import sys

import deepspeed
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn

folder, stage = sys.argv[1], int(sys.argv[2])
CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
    "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
}

model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model[1].parameters(), config=CONFIG)
engine.save_checkpoint(folder)
missing = sorted(model.state_dict().keys() - get_fp32_state_dict_from_zero_checkpoint(folder).keys())
print(f"The export lacks {missing or 'nothing'}.")
sys.exit(bool(missing))
