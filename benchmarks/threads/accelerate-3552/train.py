"""Accumulates 3 micro-batches with accelerate, over epochs of 7."""

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 3,
    "gradient_clipping": 1.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 100_000},
}
torch.distributed.init_process_group("gloo")
accelerator = Accelerator(gradient_accumulation_steps=3, deepspeed_plugin=DeepSpeedPlugin(config))
torch.manual_seed(0)
inputs = torch.randn(7 * 4 * accelerator.num_processes, 16)
loader = DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), batch_size=4)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

meant = []
made = []
count = 0
for _ in range(2):
    for features, labels in loader:
        count += 1
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(features), labels))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            meant.append(count)
        if model.global_steps > len(made):
            made.append(count)
accelerator.print(f"RESULT accelerate's steps end at micro-batches {meant}, and DeepSpeed's at {made}")
