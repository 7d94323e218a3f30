"""Trains with accelerate under ZeRO-2, and saves its state every few steps."""

import argparse
import os

import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--save-everywhere", action="store_true")
options = parser.parse_args()

os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
# Naming the backend makes accelerate count the ranks on a CPU too.
PartialState(backend="gloo")
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}
accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model, optimizer = accelerator.prepare(model, optimizer)

torch.manual_seed(1 + accelerator.process_index)
for step in range(1, 7):
    noise = torch.randn(4, 16)
    loss = nn.functional.mse_loss(model(torch.randn(4, 16) + noise), noise)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    if step % 3 == 0 and (accelerator.is_main_process or options.save_everywhere):
        accelerator.save_state(f"checkpoint-{step}")
accelerator.wait_for_everyone()
accelerator.print(f"RESULT 6 steps, loss {loss.item():.4f}")
