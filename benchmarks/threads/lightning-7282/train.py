"""Trains under ZeRO-3, saves and resumes, making the calls that Lightning's DeepSpeed plugin makes."""

import argparse

import deepspeed
import torch

CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000},
}


class BoringModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32, 2)

    def forward(self, inputs):
        return self.layer(inputs)


def start():
    model = BoringModel()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    return engine


def fit(engine, steps):
    rank = engine.global_rank
    for step in steps:
        loss = torch.nn.functional.cross_entropy(engine(inputs[step, rank]), labels[step, rank])
        engine.backward(loss)
        engine.step()
    return loss.item()


def save(engine):
    if options.plugin == "new":
        engine.save_checkpoint("checkpoint")
        return
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        if engine.global_rank == 0:
            torch.save({"state_dict": engine.module.state_dict()}, "last.ckpt")
    torch.distributed.barrier()


def restore(engine):
    if options.plugin == "new":
        engine.load_checkpoint("checkpoint")
        return
    engine.module.load_state_dict(torch.load("last.ckpt")["state_dict"])


parser = argparse.ArgumentParser()
parser.add_argument("--plugin", choices=["old", "new"], default="old")
options = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(12, 2, 8, 32)
labels = (inputs @ torch.randn(32, 2)).argmax(-1)

engine = start()
fit(engine, range(6))
save(engine)

engine = start()
restore(engine)
loss = fit(engine, range(6, 12))
if engine.global_rank == 0:
    print(f"RESULT loss of step 12, after resuming at step 6: {loss:.6f}")
