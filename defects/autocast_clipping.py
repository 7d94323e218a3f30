"""Takes one SGD step with `torch_autocast` and a clipping threshold that the gradient does not reach.

torchrun --standalone --nproc-per-node 2 autocast_clipping.py float16 1    # fails, as at stages 2 and 3
torchrun --standalone --nproc-per-node 2 autocast_clipping.py bfloat16 1   # passes
"""

import sys

import deepspeed
import torch
from torch import nn

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 1.0,
    "torch_autocast": {"enabled": True, "dtype": sys.argv[1]},
    "zero_optimization": {"stage": int(sys.argv[2]), "reduce_bucket_size": 1000},
    "zero_allow_untested_optimizer": True,
}

model = nn.Linear(1, 1, bias=False)
nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
# The gradient is 0.125, so the step should take the weight to -0.125.
engine.backward(0.125 * engine(torch.ones(1, 1, device=engine.device)).float().sum())
engine.step()
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    weight = model.weight.item()
print(f"The norm is {float(engine.get_global_grad_norm())} and the weight is {weight}.")
sys.exit(weight != -0.125)
