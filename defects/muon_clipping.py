"""Takes one Muon step on a gradient far under the clipping limit, and exits 1 if clipping shortens it.

torchrun --standalone --nproc-per-node 1 muon_clipping.py 1   # ZeRO-1: fails
torchrun --standalone --nproc-per-node 1 muon_clipping.py 0   # no ZeRO: passes
"""

import sys

import deepspeed
import torch
from torch import nn

torch.compiler.set_stance("force_eager")  # Saves compiling Muon.


def length_of_a_step(clipping):
    config = {
        "train_micro_batch_size_per_gpu": 32,
        "gradient_clipping": clipping,
        "optimizer": {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}},
        "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 10000},
    }
    torch.manual_seed(0)
    model = nn.Linear(32, 32, bias=False)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    before = model.weight.detach().clone()
    engine.backward(0.1 * engine(torch.randn(32, 32, device=engine.device)).square().mean())
    engine.step()
    return (model.weight.detach() - before).norm()


ratio = float(length_of_a_step(clipping=1.0) / length_of_a_step(clipping=0.0))
print(f"With clipping at 1, the step is {ratio:.3f} times as long as without.")
sys.exit(int(ratio < 0.99))
