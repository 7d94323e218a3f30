"""Accumulates gradients in accelerate's usual way, under ZeRO-2."""

import os

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from torch import nn

os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
deepspeed.init_distributed("gloo")
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}
plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model, optimizer = accelerator.prepare(model, optimizer)

torch.manual_seed(1 + int(os.environ["RANK"]))
for _ in range(8):
    with accelerator.accumulate(model):
        loss = nn.functional.cross_entropy(model(torch.randn(4, 16)), torch.randint(4, (4,)))
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
print(f"RESULT 4 steps, loss {loss.item():.4f}")
