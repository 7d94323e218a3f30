"""Trains a pipeline of two stages in bf16, and logs the loss on rank 0."""

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch import nn

CONFIG = {
    "train_micro_batch_size_per_gpu": 16,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.0,
    "bf16": {"enabled": True},
}


def batches():
    while True:
        inputs = torch.randn(16, 16, generator=generator)
        yield inputs.bfloat16(), (inputs @ teacher).argmax(-1)


deepspeed.init_distributed("gloo")
torch.manual_seed(0)
layers = [nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4)]
teacher = torch.randn(16, 4)
generator = torch.Generator().manual_seed(1)
model = PipelineModule(layers, num_stages=2, loss_fn=nn.CrossEntropyLoss(), partition_method="uniform")
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)

data = batches()
losses = [f"{engine.train_batch(data).item():.3f}" for _ in range(8)]
if engine.global_rank == 0:
    print(f"RESULT losses: {', '.join(losses)}")
