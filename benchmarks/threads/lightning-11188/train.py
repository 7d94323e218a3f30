"""Trains, saves, and resumes in a new engine. As in Lightning, the loop steps the scheduler itself."""

import argparse

import deepspeed
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--keep-scheduler", action="store_true")
options = parser.parse_args()
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}


def start():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 20))
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    return engine, scheduler


def train(engine, scheduler, steps):
    rates = []
    for step in steps:
        samples = torch.Generator().manual_seed(100 * step + engine.global_rank)
        inputs = torch.randn(4, 32, generator=samples)
        loss = torch.nn.functional.mse_loss(engine(inputs), inputs[:, :2])
        engine.backward(loss)
        rates.append(round(engine.optimizer.param_groups[0]["lr"], 5))
        engine.step()
        scheduler.step()
    return rates


engine, scheduler = start()
before = train(engine, scheduler, range(6))
engine.save_checkpoint(
    "saved", client_state={"schedule": scheduler.state_dict()} if options.keep_scheduler else {}
)

engine, scheduler = start()
_, state = engine.load_checkpoint("saved")
if options.keep_scheduler:
    scheduler.load_state_dict(state["schedule"])
after = train(engine, scheduler, range(6, 12))
if engine.global_rank == 0:
    print(f"RESULT learning rates before the checkpoint {before}, and after it {after}")
