"""Trains through accelerate with a warm-up that is sized as in accelerate's examples."""

import os

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from torch import nn

STEPS = 12
WARM_UP = 6

os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
deepspeed.init_distributed("gloo")
config = {
    "train_micro_batch_size_per_gpu": 16,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}
accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
teacher = torch.randn(16, 4)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
# A prepared scheduler is stepped once for each process.
warm_up = WARM_UP * accelerator.num_processes
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / warm_up))
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

torch.manual_seed(1 + accelerator.process_index)
rates = []
for _ in range(STEPS):
    inputs = torch.randn(16, 16)
    loss = nn.functional.cross_entropy(model(inputs), (inputs @ teacher).argmax(-1))
    rates.append(optimizer.param_groups[0]["lr"])
    accelerator.backward(loss)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
accelerator.print(f"RESULT rate after {WARM_UP} steps {rates[WARM_UP]:.5f}, last loss {loss.item():.6f}")
