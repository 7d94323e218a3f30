# Trains 1 step with DeepSpeed and with plain PyTorch, and exits 1 if the weights move differently.
#     torchrun --standalone --nproc_per_node 2 repro.py
# Gradients are not averaged: each rank's shard gets only that rank's own.
import copy
import os
import sys
from types import SimpleNamespace as Workload

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed
import torch
from torch import nn
from torch.utils.data import TensorDataset

CONFIG = {'optimizer': {'type': 'SGD', 'params': {'lr': 0.5}}, 'gradient_clipping': 0.0,
          'bf16': {'enabled': True}, 'train_micro_batch_size_per_gpu': 4, 'gradient_accumulation_steps': 1}
STEPS, RANKS, ACCUMULATION, MICRO = 1, 2, 1, 4
DTYPE, DEVICE, LIMIT = torch.bfloat16, "cpu", 0.05
FEATURES, CLASSES, HELD_OUT = (32, 10, 512)

def mlp(width: int=64, samples: int=16384, layers: int=3, bias: bool=True) -> Workload:
    model = nn.Sequential(nn.Linear(FEATURES, width, bias), nn.GELU())
    for _ in range(layers - 2):
        model.extend([nn.Linear(width, width, bias), nn.GELU()])
    model.append(nn.Linear(width, CLASSES, bias))
    inputs = torch.randn(samples + HELD_OUT, FEATURES)
    labels = (inputs @ torch.randn(FEATURES, CLASSES)).argmax(1)
    return Workload(model=model, train=TensorDataset(inputs[:samples], labels[:samples]), evaluation=TensorDataset(inputs[samples:], labels[samples:]))

def batch(step, micro, rank):
    start = ((step * ACCUMULATION + micro) * RANKS + rank) * MICRO
    x, y = torch.utils.data.default_collate([work.train[i % len(work.train)] for i in range(start, start + MICRO)])
    torch.manual_seed(start)
    return x.to(DEVICE, DTYPE if x.is_floating_point() else None), y.to(DEVICE)

getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False  # Saves compiling it.
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
work = mlp()
loss = getattr(work, "loss", lambda logits, y: torch.nn.functional.cross_entropy(logits.float(), y))
model, plain = copy.deepcopy(work.model), copy.deepcopy(work.model).to(DEVICE, DTYPE)
start = [p.detach().float().clone() for p in plain.parameters()]

masters = [weight.clone() for weight in start]
optimizer = torch.optim.SGD(masters, lr=0.5, momentum=0, dampening=0, weight_decay=0, nesterov=False)
for step in range(STEPS):
    for term in range(ACCUMULATION * RANKS):
        x, y = batch(step, *divmod(term, RANKS))
        loss(plain(x), y).backward()
    for master, p in zip(masters, plain.parameters()):
        master.grad, p.grad = None if p.grad is None else p.grad.float() / (ACCUMULATION * RANKS), None
    optimizer.step()
    for master, p in zip(masters, plain.parameters()):
        p.data.copy_(master)

trained = [p for p in model.parameters() if p.requires_grad]
engine = deepspeed.initialize(model=model, model_parameters=trained, config_params=CONFIG)[0]
for step in range(STEPS):
    for micro in range(ACCUMULATION):
        x, y = batch(step, micro, torch.distributed.get_rank())
        engine.backward(loss(engine(x), y))
        engine.step()

error = torch.zeros((), device=DEVICE)
for theirs, ours, before in zip(model.parameters(), plain.parameters(), start):
    gap, moved = ((theirs.data.float() - other.data.float()).abs().sum() for other in (ours, before))
    error = error.max(gap / moved.max((ours.data - before).abs().sum()).clamp(min=1e-30)).nan_to_num(1)
torch.distributed.all_reduce(error, torch.distributed.ReduceOp.MAX)
print(f"DeepSpeed {deepspeed.__version__}: the update is off by {error:.2%} of its size. The limit is {LIMIT}.")
sys.exit(int(error > LIMIT))
