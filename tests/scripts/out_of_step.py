"""Ranks that do unlike things: out_of_step.py SLIP ENGINE [right]. With `right`, the slip is mended.

ENGINE is a ZeRO stage or `ddp`.
"""

import os
import sys
import time
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

slip, stage = sys.argv[1:3]
is_right = "right" in sys.argv
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
if slip == "never_joins" and os.environ["RANK"] == "1":
    time.sleep(0 if is_right else 1000)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank = dist.get_rank()
is_odd = rank == dist.get_world_size() - 1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.text = nn.Linear(16, 32)
        self.vision = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 32))
        self.experts = nn.ModuleList([nn.Linear(32, 32), nn.Linear(32, 32)])
        self.head = nn.Linear(32, 5 if slip == "classes" and is_odd and not is_right else 4)

    def forward(self, x, pictures=1, order=(0, 1)):
        hidden = self.text(x)
        for number in range(2 if is_right else pictures):
            hidden = hidden + (number < pictures) * self.vision(x)
        if slip == "term" and is_unlike:
            hidden = hidden.detach() + 0 * hidden if is_right else hidden.detach()
        for number in order:
            hidden = self.experts[number](hidden).tanh()
        return self.head(hidden)


def look_at(weight):
    with deepspeed.zero.GatheredParameters([weight]):
        weight.detach().sum()


def write_a_sample():
    with torch.no_grad():
        model(inputs[:1])


def log(loss):
    dist.all_reduce(loss.detach().clone())


def gather_predictions(count):
    dist.all_gather(
        [torch.zeros(count, device=device) for _ in range(dist.get_world_size())],
        torch.ones(count, device=device),
    )


def generate():
    """The odd rank has fewer tokens to write."""
    tokens = torch.full((1, 3), 5, device=device)
    llama.generate(tokens, max_new_tokens=2 if is_odd else 6, pad_token_id=0, synced_gpus=is_right)


def wait_for_the_disk(seconds):
    print("Waiting for the disk.", flush=True)
    time.sleep(seconds)


def after_step_3(loss):
    if slip == "save" and (rank == 0 or is_right):
        model.save_checkpoint(f"checkpoint{os.environ['MASTER_PORT']}")
    if slip == "sample" and (rank == 0 or is_right):
        write_a_sample()
    if slip == "evaluation":
        for _ in range(2 if is_odd and not is_right else 3):
            write_a_sample()
    if slip == "chunks":
        for _ in range(3 if is_odd or is_right else 2):
            look_at(model.module.head.weight)
    if slip == "log" and (rank == 0 or is_right):
        log(loss)
    if slip == "gather":
        gather_predictions(5 if is_odd and not is_right else 7)
    if slip == "types":
        dist.all_reduce(torch.ones(2, device=device, dtype=torch.int32 if is_odd and not is_right else None))
    if slip == "llama":
        generate()
    if slip == "groups":
        for group in groups[::-1] if is_odd and not is_right else groups:
            dist.all_reduce(loss.detach().clone(), group=group)
            loss.item()
    if slip == "time_out":
        impatient = dist.new_group(timeout=timedelta(seconds=10))
        dist.barrier(impatient)
        if is_odd:
            wait_for_the_disk(1000)
        dist.barrier(impatient)
    if slip == "slow" and is_odd:
        wait_for_the_disk(float(os.environ.get("PAUSE", 1)) if is_right else 1000)


torch.manual_seed(0)
model = Model().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
if stage == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    import deepspeed

    zero = {"stage": int(stage), "reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 0}
    if "prefetch" not in sys.argv:
        zero |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 1.0, "zero_optimization": zero}
    model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
if slip == "llama":
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=32, eos_token_id=None, **sizes))
    deepspeed.initialize(model=llama.eval(), config=config)
groups = [dist.new_group(), dist.new_group()] if slip == "groups" else []

torch.manual_seed(1 + rank)
batches = 3 if slip == "batches" and is_odd and not (is_right and stage != "ddp") else 5
inputs = torch.randn(4 * batches, 16, device=device)
loader = DataLoader(TensorDataset(inputs, inputs[:, :4].argmax(1)), batch_size=4)
with model.join() if slip == "batches" and is_right and stage == "ddp" else nullcontext():
    for step, (x, y) in enumerate(loader, 1):
        is_unlike = is_odd and step == 3
        order = (1, 0) if slip == "order" and is_unlike and not is_right else (0, 1)
        pictures = {"skip": 0, "twice": 2}.get(slip, 1) if is_unlike else 1
        loss = nn.functional.cross_entropy(model(x, pictures, order), y)
        if slip == "bad_batch" and is_unlike:
            if not is_right:
                continue
            loss = 0 * loss
        if stage == "ddp":
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            model.backward(loss)
            model.step()
        if step == 3:
            after_step_3(loss)
if "barrier" in sys.argv:
    dist.barrier()
dist.destroy_process_group()
