"""Takes one SGD step from two halves of a loss, and exits 1 if it is not the step from the whole loss.

torchrun --standalone --nproc-per-node 2 experts_twice.py 0   # no ZeRO: fails
torchrun --standalone --nproc-per-node 2 experts_twice.py 1   # ZeRO-1: passes
"""

import sys

import deepspeed
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as with_experts_apart
from torch import nn

CONFIG = {
    "train_micro_batch_size_per_gpu": 32,
    "gradient_clipping": 0.0,
    "optimizer": {"type": "SGD", "params": {"lr": 1.0}},
    "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 1000},
    "zero_allow_untested_optimizer": True,
}


def step_of_an_expert(parts):
    torch.manual_seed(0)
    model = MoE(8, nn.Linear(8, 8), num_experts=2, ep_size=2)
    groups = with_experts_apart({"params": list(model.parameters()), "name": "all"})
    engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=CONFIG)
    weight = model.deepspeed_moe.experts.deepspeed_experts[0].weight
    before = weight.detach().clone()
    loss = engine(torch.randn(32, 8, device=engine.device))[0].square().mean()
    for _ in range(parts):
        engine.backward(loss / parts, retain_graph=True)
    engine.step()
    return (weight.detach() - before).norm()


ratio = float(step_of_an_expert(parts=2) / step_of_an_expert(parts=1))
print(f"The expert's step from two halves is {ratio:.3f} times that from the whole loss.")
sys.exit(int(abs(ratio - 1) > 0.001))
