"""Trains a small model of the next token under ZeRO-3, and then decodes with it."""

import argparse

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--synced", action="store_true")
arguments = parser.parse_args()
TOKENS = 8
END = TOKENS - 1


@torch.no_grad()
def greedy_search(engine, token):
    decoded = []
    for _ in range(2 * TOKENS):
        is_done = token == END
        unfinished = torch.tensor(float(not is_done))
        if arguments.synced:
            dist.all_reduce(unfinished)
        if not unfinished:
            break
        following = engine(torch.tensor([token])).argmax().item()
        if not is_done:
            token = following
            decoded.append(token)
    return decoded


torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(TOKENS, 32), nn.Tanh(), nn.Linear(32, TOKENS))
config = {
    "train_micro_batch_size_per_gpu": 32,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.1, "torch_adam": True}},
    # A real model is far larger than what ZeRO-3 keeps gathered.
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 10_000,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": 0,
    },
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
torch.manual_seed(1 + dist.get_rank())
for _ in range(6):
    tokens = torch.randint(END, (32,))
    engine.backward(nn.functional.cross_entropy(engine(tokens), tokens + 1))
    engine.step()

engine.eval()
decoded = greedy_search(engine, token=3 * dist.get_rank())
lengths = [torch.tensor(0) for _ in range(dist.get_world_size())]
dist.all_gather(lengths, torch.tensor(len(decoded)))
print(f"RESULT decoded {[int(length) for length in lengths]} tokens")
