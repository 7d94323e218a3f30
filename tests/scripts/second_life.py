"""Trains, saves, and resumes in a new engine: second_life.py SCHEDULE STAGE [FLAG...].

SCHEDULE is `config`, or says what the script does for its own: `lost`, `kept` or `offset`. The flag `freed`
deletes the first engine, and `unlike` gives the second another config.
"""

import gc
import os
import sys

import deepspeed
import torch
from torch import nn

schedule, stage, *flags = sys.argv[1:]
deepspeed.init_distributed()
folder = f"files{os.environ['MASTER_PORT']}"


def start(done):
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.5 if done and "unlike" in flags else 1.0,
        "zero_optimization": {"stage": int(stage), "reduce_bucket_size": 10_000},
    }
    if schedule == "config":
        config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 20}}
    torch.manual_seed(done)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    offset = done if schedule == "offset" else 0
    scheduler = None
    if schedule != "config":
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (offset + step + 1) / 20)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], scheduler


def train(engine, scheduler, steps):
    for step in steps:
        samples = torch.Generator().manual_seed(100 * step + engine.global_rank)
        inputs = torch.randn(4, 16, generator=samples).to(engine.device)
        engine.backward(nn.functional.mse_loss(engine(inputs), inputs[:, :2]))
        engine.step()
        if scheduler:
            scheduler.step()


first, first_scheduler = start(0)
train(first, first_scheduler, range(5))
first.save_checkpoint(folder, client_state={"own": first_scheduler and first_scheduler.state_dict()})
if "freed" in flags:
    first.destroy()
    del first, first_scheduler
    gc.collect()
second, scheduler = start(5)
state = second.load_checkpoint(folder)[1]
if schedule == "kept":
    scheduler.load_state_dict(state["own"])
train(second, scheduler, range(5, 9))
second.save_checkpoint(folder)
torch.distributed.destroy_process_group()
