"""Trains with a cosine schedule of its own, saves, and resumes in a new engine."""

import argparse
import math

import deepspeed
import torch
from torch import nn

STEPS = 16
RATE = 0.01
CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": RATE, "weight_decay": 0.01, "torch_adam": True}},
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 10_000},
}


class CosineSchedule:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.iteration = 0

    def step(self):
        self.iteration += 1
        self.set_rate()

    def set_rate(self):
        for group in self.optimizer.param_groups:
            group["lr"] = RATE * (1 + math.cos(math.pi * self.iteration / STEPS)) / 2

    def state_dict(self):
        return {"iteration": self.iteration}

    def load_state_dict(self, state):
        self.iteration = state["iteration"]
        self.set_rate()


def start(checkpoint=None):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    groups = [{"params": list(model.parameters())}]
    schedule = CosineSchedule(torch.optim.AdamW(groups, lr=RATE))
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=groups, lr_scheduler=schedule, config=CONFIG
    )
    if checkpoint:
        engine.load_checkpoint(checkpoint)
    if options.rebind:
        schedule.optimizer = engine.optimizer
    return engine


def fit(engine, steps):
    rank = engine.global_rank
    for step in steps:
        rates.append(engine.optimizer.param_groups[0]["lr"])
        loss = nn.functional.cross_entropy(engine(inputs[step, rank]), labels[step, rank])
        engine.backward(loss)
        engine.step()
    return loss.item()


parser = argparse.ArgumentParser()
parser.add_argument("--rebind", action="store_true")
parser.add_argument("--unbroken", action="store_true")
options = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(STEPS, 2, 8, 16)
labels = (inputs @ torch.randn(16, 4)).argmax(-1)
rates = []

engine = start()
fit(engine, range(6))
if not options.unbroken:
    engine.save_checkpoint("checkpoint")
    engine = start("checkpoint")
loss = fit(engine, range(6, STEPS))
if engine.global_rank == 0:
    print(f"RESULT rates of steps 7 and {STEPS}: {rates[6]:.6f} and {rates[-1]:.6f}. Last loss {loss:.6f}")
