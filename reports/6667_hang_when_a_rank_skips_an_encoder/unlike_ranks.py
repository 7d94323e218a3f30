"""Trains a classifier of text and pictures, in which the last rank can do something that the others do not.

torchrun --nproc-per-node 2 unlike_ranks.py --config ds.json --slip skip [--blank-picture]
"""

import argparse
import json
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--config", help="DeepSpeed's; without it, DDP trains with find_unused_parameters")
parser.add_argument("--slip", default="none", choices=["none", "skip", "evaluate", "run_out", "save"])
parser.add_argument("--from-step", type=int, default=3, help="the first step with the slip")
parser.add_argument("--blank-picture", action="store_true", help="encode one where there is none")
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--folder", default=".", help="for the checkpoint")
args = parser.parse_args()
config = json.loads(Path(args.config).read_text()) if args.config else {}
config.setdefault("train_micro_batch_size_per_gpu", 32)
CLASSES = 4


class Model(nn.Module):
    """Each sample has a text and a picture. Only some have a second picture, for a second encoder."""

    def __init__(self):
        super().__init__()
        self.text = nn.Linear(16, 32)
        self.vision = nn.Sequential(nn.Linear(16, 48), nn.GELU(), nn.Linear(48, 32))
        self.second_vision = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 32))
        self.head = nn.Sequential(nn.GELU(), nn.Linear(32, CLASSES))

    def forward(self, text, picture, second_picture=None):
        hidden = self.text(text) + self.vision(picture)
        if second_picture is not None:
            hidden = hidden + self.second_vision(second_picture)
        elif args.blank_picture:
            hidden = hidden + 0 * self.second_vision(torch.zeros_like(picture[:1]))
        return self.head(hidden)


deepspeed.init_distributed()
is_odd = dist.get_rank() == dist.get_world_size() - 1
device = torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else "cpu"
torch.manual_seed(0)
model = Model()
optimizer = None if "optimizer" in config else torch.optim.AdamW(model.parameters(), lr=3e-3)
if args.config:
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, model_parameters=model.parameters(), config=config
    )
    device = engine.device
else:
    engine = nn.parallel.DistributedDataParallel(model.to(device), find_unused_parameters=True)

micro_batch = config["train_micro_batch_size_per_gpu"]
accumulation = config.get("gradient_accumulation_steps", 1)
steps = args.from_step - 1 if args.slip == "run_out" and is_odd else args.steps
torch.manual_seed(1 + dist.get_rank())
inputs = torch.randn(steps * accumulation * micro_batch, 3, 16)
labels = (inputs[:, 0] + inputs[:, 1] + inputs[:, 2] / 2)[:, :CLASSES].argmax(1)
dtype = next(model.parameters()).dtype

for number, (batch, label) in enumerate(DataLoader(TensorDataset(inputs, labels), micro_batch)):
    step = number // accumulation + 1
    slips = is_odd and step >= args.from_step and step % 2 == args.from_step % 2
    text, picture, second_picture = batch.to(device, dtype).unbind(1)
    if slips and args.slip == "evaluate":
        with torch.no_grad():
            engine(text, picture, second_picture)
    if slips and args.slip == "save":
        engine.save_checkpoint(args.folder)
    logits = engine(text, picture, None if slips and args.slip == "skip" else second_picture)
    loss = nn.functional.cross_entropy(logits.float(), label.to(device))
    if args.config:
        engine.backward(loss)
        engine.step()
    else:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
