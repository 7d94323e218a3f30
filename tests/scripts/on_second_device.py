"""Trains on the tests' second device, and leaves rank 0's waits for it, step by step, in a file."""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import second_device
from dsrepro.contract import grid
from dsrepro.worker.probes import peaks

parser = argparse.ArgumentParser()
parser.add_argument("waits", type=Path)
parser.add_argument("--stage", type=int, help="Without it, the loop is plain PyTorch.")
parser.add_argument("--precision", default="fp32")
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--busy", type=float, default=0.0, help="Seconds of the device's work in a forward pass.")
for switch in ("--offload", "--direct", "--fused", "--resume", "--tf32"):
    parser.add_argument(switch, action="store_true")
args = parser.parse_args()
ACCUMULATION = 2
# The device is slow. This makes step 4 a detailed one and step 7 a cheap one, among others that are whole.
grid.FIRST_STEPS = 6
STEPS = 7
# And this has step 7 trace the small model in outline.
peaks.SMALLEST_LIMIT = 2
peaks.SHARE_OF_A_STEP = 0
peaks.STEPS_KEPT = 1
device = second_device.install()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(16, 8)
        self.head = nn.Linear(8, 16)
        self.register_buffer("positions", torch.linspace(0, 1, 8), persistent=False)

    def forward(self, input_ids, attention_mask, labels):
        second_device.keep_busy(args.busy)
        hidden = (self.embedding(input_ids) + self.positions.to(self.head.weight.dtype)) * attention_mask[
            ..., None
        ]
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1).float(), labels.flatten())


def batch():
    tokens = torch.randint(16, (4, 6), generator=data).to(device, non_blocking=True)
    return {"input_ids": tokens, "attention_mask": tokens > 0, "labels": tokens}


def steps_of_deepspeed():
    import deepspeed

    zero = {"stage": args.stage, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    if args.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": ACCUMULATION,
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": args.precision == "bf16"},
        "fp16": {"enabled": args.precision == "fp16", "initial_scale_power": 18, "hysteresis": 1},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    while True:
        for _ in range(ACCUMULATION):
            loss = engine(**batch())
            engine.scale(loss).backward() if args.direct else engine.backward(loss)
            engine.step()
        yield


def steps_of_pytorch():
    scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
    while True:
        for _ in range(ACCUMULATION):
            scaler.scale(model(**batch()) / ACCUMULATION).backward()
        if not args.fused:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield


torch.backends.cuda.matmul.allow_tf32 = args.tf32
dist.init_process_group("gloo")
data = torch.Generator().manual_seed(dist.get_rank())
torch.manual_seed(0)
model = Tagger().to(device)
optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=args.fused)
if args.resume:
    model.load_state_dict({name: each.cpu() for name, each in model.state_dict().items()})
steps = steps_of_pytorch() if args.stage is None else steps_of_deepspeed()
by_step = second_device.waits_in_each(steps.__next__, STEPS)
if dist.get_rank() == 0:
    args.waits.write_text(json.dumps(by_step))
