"""Train under ZeRO-2, save, and resume, making the calls that Lightning's checkpoint connector makes."""

import argparse

import deepspeed
import torch

CONFIG = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 200000},
}


def start():
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    engine, _, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    return engine


def fit(engine, steps):
    rank = engine.global_rank
    for step in steps:
        loss = torch.nn.functional.cross_entropy(engine(inputs[step, rank]), labels[step, rank])
        engine.backward(loss)
        engine.step()
    return loss.item()


def save(engine):
    if options.connector == "new":
        engine.save_checkpoint("checkpoint")
        return
    checkpoint = {
        "state_dict": engine.module.state_dict(),
        "optimizer_states": [engine.optimizer.state_dict()],
    }
    if engine.global_rank == 0:
        torch.save(checkpoint, "last.ckpt")
    torch.distributed.barrier()


def restore(engine):
    if options.connector == "new":
        engine.load_checkpoint("checkpoint")
        return
    checkpoint = torch.load("last.ckpt", weights_only=False)
    engine.module.load_state_dict(checkpoint["state_dict"])
    engine.optimizer.load_state_dict(checkpoint["optimizer_states"][0])


parser = argparse.ArgumentParser()
parser.add_argument("--connector", choices=["old", "new"], default="old")
options = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(20, 2, 8, 16)
labels = (inputs @ torch.randn(16, 4)).argmax(-1)

engine = start()
fit(engine, range(10))
save(engine)

engine = start()
restore(engine)
loss = fit(engine, range(10, 20))
if engine.global_rank == 0:
    print(f"RESULT loss of step 20, after resuming at step 10: {loss:.6f}")
