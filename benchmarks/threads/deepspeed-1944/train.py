"""Trains a pipeline of two stages, and evaluates many batches in a row between the steps."""

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch import nn

CONFIG = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2, "gradient_clipping": 0}


def batches():
    generator = torch.Generator().manual_seed(1)
    while True:
        inputs = torch.randn(4, 16, generator=generator)
        yield inputs, inputs[:, :4].argmax(1)


deepspeed.init_distributed("gloo")
torch.manual_seed(0)
layers = [nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)]
model = PipelineModule(layers, num_stages=2, loss_fn=nn.CrossEntropyLoss(), partition_method="uniform")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
samples = batches()
losses = []
for _ in range(4):
    losses.append(round(engine.train_batch(samples).item(), 4))
    for _ in range(50):
        engine.eval_batch(samples)
if engine.global_rank == 0:
    print(f"RESULT losses {losses}, and 200 evaluations ended")
