"""Train a stack of linear layers with Muon in fp16 under ZeRO-2."""

import argparse

import deepspeed
import torch

WIDTH = 128

parser = argparse.ArgumentParser()
parser.add_argument("--initial-scale-power", type=int, default=16)
options = parser.parse_args()

config = {
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "muon", "params": {"lr": 0.05, "torch_adam": True}},
    "gradient_clipping": 0.0,
    "fp16": {"enabled": True, "initial_scale_power": options.initial_scale_power},
    "zero_optimization": {"stage": 2, "reduce_scatter": False, "reduce_bucket_size": 200000},
}

# Compiling Muon for a CPU takes far longer than this training.
torch.compiler.set_stance("force_eager")
torch.manual_seed(0)
model = torch.nn.Sequential(*[torch.nn.Linear(WIDTH, WIDTH) for _ in range(5)])
inputs = torch.randn(30, 2, 4, WIDTH).half()
labels = torch.randint(0, WIDTH, (30, 2, 4))
initial = [weight.detach().half() for weight in model.parameters()]
engine, _, _, _ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
rank = engine.global_rank

try:
    for batch, label in zip(inputs[:, rank], labels[:, rank], strict=True):
        loss = torch.nn.functional.cross_entropy(engine(batch), label)
        engine.backward(loss)
        engine.step()
finally:
    changed = sum(not torch.equal(old, new) for old, new in zip(initial, model.parameters(), strict=True))
    moved = (model[0].weight.float() - initial[0].float()).norm()
    if rank == 0:
        print(
            f"RESULT {changed} of {len(initial)} parameters changed, the first by {moved:.4f}; "
            f"{engine.skipped_steps} of {engine.global_steps} steps skipped"
        )
