"""Takes one SGD step with `loss.backward()` and accumulation, on a model that also returns its prediction.

torchrun --standalone --nproc-per-node 2 dependent_outputs.py both 2   # fails, as at stage 1
torchrun --standalone --nproc-per-node 2 dependent_outputs.py loss 2   # passes
"""

import sys

import deepspeed
import torch
from torch import nn

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 4,
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": int(sys.argv[2]), "reduce_bucket_size": 1000},
    "zero_allow_untested_optimizer": True,
}


class Model(nn.Linear):
    def forward(self, inputs):
        prediction = super().forward(inputs)
        loss = prediction.mean()
        return (loss, prediction) if sys.argv[1] == "both" else (loss,)


model = Model(1, 1)
nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
for _ in range(4):
    engine(torch.ones(1, 1, device=engine.device))[0].backward()
    engine.step()
print(f"The weight is {model.weight.item()}, and should be -1.")
sys.exit(model.weight.item() != -1)
