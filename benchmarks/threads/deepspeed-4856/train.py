"""Trains three models in turn under ZeRO-2, and lets go of each before the next."""

import gc

import deepspeed
import torch
from torch import nn

CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000},
}


def train():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    torch.manual_seed(1 + engine.global_rank)
    for _ in range(8):
        inputs = torch.randn(4, 256)
        engine.backward(nn.functional.mse_loss(engine(inputs), inputs))
        engine.step()
    engine.destroy()


def live_megabytes():
    gc.collect()
    storages = [
        each.untyped_storage() for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)
    ]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values()) / 1e6


deepspeed.init_distributed("gloo")
readings = []
for _ in range(3):
    train()
    readings.append(f"{live_megabytes():.2f}")
if torch.distributed.get_rank() == 0:
    print(f"RESULT tensors hold {', '.join(readings)} MB after each training")
