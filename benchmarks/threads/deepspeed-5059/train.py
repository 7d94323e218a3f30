"""Trains in bf16 under ZeRO-3, with hpZ and prefetching."""

import argparse

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--hpz", type=int, default=2)
options = parser.parse_args()

config = {
    "train_micro_batch_size_per_gpu": 16,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "zero_optimization": {
        "stage": 3,
        "zero_hpz_partition_size": options.hpz,
        "overlap_comm": True,
        "reduce_bucket_size": 10_000,
        "stage3_prefetch_bucket_size": 2_000,
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
    },
}
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))
teacher = torch.randn(16, 4)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

torch.manual_seed(1 + engine.global_rank)
losses = []
for _ in range(6):
    inputs = torch.randn(16, 16)
    loss = nn.functional.cross_entropy(engine(inputs.bfloat16()).float(), (inputs @ teacher).argmax(-1))
    engine.backward(loss)
    engine.step()
    losses.append(f"{loss.item():.4f}")
if engine.global_rank == 0:
    print(f"RESULT losses: {', '.join(losses)}")
