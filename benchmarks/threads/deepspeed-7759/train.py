"""Trains with ZenFlow, which updates the important columns in every step and the rest in every fourth."""

import deepspeed
import torch
from torch import nn

CONFIG = {
    "train_micro_batch_size_per_gpu": 32,
    "bf16": {"enabled": True},
    "zero_optimization": {
        "stage": 2,
        "reduce_bucket_size": 10_000,
        "offload_optimizer": {"device": "cpu"},
        "zenflow": {"topk_ratio": 0.1, "update_interval": 4, "full_warm_up_rounds": 0, "overlap_step": False},
    },
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "weight_decay": 0.01}},
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 1.0,
    "zero_allow_untested_optimizer": True,
}
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 4))
teacher = torch.randn(32, 4)
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)

torch.manual_seed(1 + engine.global_rank)
losses = []
for _ in range(16):
    inputs = torch.randn(32, 32)
    labels = (inputs @ teacher).argmax(-1)
    loss = nn.functional.cross_entropy(engine(inputs.bfloat16()).float(), labels)
    engine.backward(loss)
    engine.step()
    losses.append(f"{loss.item():.3f}")
total = sum(parameter.double().sum().item() for parameter in model.parameters())
print(f"RESULT rank {engine.global_rank}: weights sum to {total:.6f}. Losses: {', '.join(losses)}")
