"""Trains with 1-bit LAMB. One of the model's parameters has no elements."""

import deepspeed
import torch
from torch import nn

CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_clipping": 0,
    "fp16": {"enabled": True, "initial_scale_power": 0},
    "optimizer": {
        "type": "OneBitLamb",
        "params": {"lr": 1e-2, "freeze_step": 3, "comm_backend_name": "nccl"},
    },
}


class Model(nn.Module):
    def __init__(self, extra_classes=0):
        super().__init__()
        self.body = nn.Linear(16, 32)
        self.head = nn.Linear(32, 4)
        self.extra_head = nn.Parameter(torch.zeros(extra_classes, 32))

    def forward(self, inputs):
        hidden = torch.tanh(self.body(inputs))
        return torch.cat([self.head(hidden), hidden @ self.extra_head.T], dim=1)


torch.manual_seed(0)
model = Model()
groups = [{"params": [*model.body.parameters(), *model.head.parameters()]}, {"params": [model.extra_head]}]
engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=CONFIG)
torch.manual_seed(1 + engine.global_rank)
losses = []
try:
    for _ in range(8):
        inputs = torch.randn(8, 16)
        loss = nn.functional.cross_entropy(engine(inputs.half()).float(), inputs[:, :4].argmax(1))
        losses.append(round(loss.item(), 4))
        engine.backward(loss)
        engine.step()
finally:
    masters = torch.cat([each.flatten() for each in engine.optimizer.param_groups[0]["params"]])
    print(f"RESULT losses {losses}, and {masters.isnan().sum()} of {len(masters)} master weights are NaN")
