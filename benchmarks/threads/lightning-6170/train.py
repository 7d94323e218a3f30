"""Train with gradient accumulation, making the calls that Lightning's loop makes on its DeepSpeed plugin."""

import argparse

import deepspeed
import torch

ACCUMULATE_GRAD_BATCHES = 4
CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": ACCUMULATE_GRAD_BATCHES,
    "gradient_clipping": 0.0,
    "zero_force_ds_cpu_optimizer": False,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 200000, "offload_optimizer": {"device": "cpu"}},
}

parser = argparse.ArgumentParser()
parser.add_argument("--loop", choices=["old", "new"], default="old")
options = parser.parse_args()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))
inputs = torch.randn(96, 2, 8, 16)
labels = (inputs @ torch.randn(16, 4)).argmax(-1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
engine, _, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
rank = engine.global_rank

for index in range(len(inputs)):
    loss = torch.nn.functional.cross_entropy(engine(inputs[index, rank]), labels[index, rank])
    if options.loop == "old":
        engine.backward(loss / ACCUMULATE_GRAD_BATCHES)
        if (index + 1) % ACCUMULATE_GRAD_BATCHES == 0:
            engine.step()
    else:
        engine.backward(loss)
        engine.step()

with torch.no_grad():
    loss = torch.nn.functional.cross_entropy(engine(inputs.view(-1, 16)), labels.view(-1))
if rank == 0:
    print(f"RESULT {engine.global_steps} updates in {len(inputs)} batches, loss {loss:.5f}")
