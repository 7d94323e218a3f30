"""A ZeRO-2 loop that can empty CUDA's cache in every step, as Trainer's training_step did."""

import argparse
import statistics
import time

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--empty-cache", action="store_true")
options = parser.parse_args()
CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000},
}

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128))
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=CONFIG)
torch.manual_seed(1 + engine.global_rank)
seconds = []
for _ in range(12):
    began = time.perf_counter()
    inputs = torch.randn(8, 128).to(engine.device)
    loss = nn.functional.mse_loss(engine(inputs), inputs)
    if options.empty_cache:
        torch.cuda.empty_cache()
    engine.backward(loss)
    engine.step()
    seconds.append(time.perf_counter() - began)
if engine.global_rank == 0:
    print(f"RESULT a step takes {1000 * statistics.median(seconds):.1f} ms")
