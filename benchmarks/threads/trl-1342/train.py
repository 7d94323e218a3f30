"""Trains on samples that are desirable or not, and logs the mean reward of the desirable ones."""

import argparse

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--gather-sums", action="store_true")
arguments = parser.parse_args()


def gather(values):
    gathered = values.new_empty(values.numel() * dist.get_world_size())
    dist.all_gather_into_tensor(gathered, values)
    return gathered


def mean_reward(rewards):
    if arguments.gather_sums:
        totals = gather(torch.tensor([rewards.sum(), len(rewards)])).view(-1, 2).sum(0)
        return totals[0] / totals[1]
    return gather(rewards).mean()


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
config = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
torch.manual_seed(1 + dist.get_rank())
for _ in range(4):
    samples = torch.randn(8, 16).bfloat16()
    is_desirable = torch.rand(8) < 0.5
    rewards = engine(samples).squeeze(1).float()
    loss = (1 - torch.sigmoid(torch.where(is_desirable, rewards, -rewards))).mean()
    logged = mean_reward(rewards[is_desirable].detach())
    engine.backward(loss)
    engine.step()
print(f"RESULT 4 steps, mean reward {logged:.4f}")
