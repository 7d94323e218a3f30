"""Train a small network with accelerate, clip its gradients, and print how far the weights move."""

import argparse

import torch
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

MAX_NORM = 0.05

parser = argparse.ArgumentParser()
parser.add_argument("--ddp", action="store_true")
parser.add_argument("--gradient-clipping", type=float)
options = parser.parse_args()

if options.ddp:
    accelerator = Accelerator(cpu=True)
else:
    plugin = DeepSpeedPlugin(
        zero_stage=2, gradient_accumulation_steps=1, gradient_clipping=options.gradient_clipping
    )
    accelerator = Accelerator(
        deepspeed_plugin=plugin, kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")]
    )

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
inputs = torch.randn(192, 16)
targets = inputs @ torch.randn(16, 1)
loader = DataLoader(TensorDataset(inputs, targets), batch_size=8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
before = parameters_to_vector(model.parameters()).detach().clone()
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for batch, target in loader:
    loss = torch.nn.functional.mse_loss(model(batch), target)
    accelerator.backward(loss)
    if accelerator.sync_gradients:
        accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()

moved = (parameters_to_vector(model.parameters()) - before).norm()
accelerator.print(f"RESULT the weights moved by {moved:.6f} in {len(loader)} steps")
