"""A script that meets a real error in its second step: raises.py SLIP ENGINE.

ENGINE is a ZeRO stage or `ddp`.
"""

import sys
from types import SimpleNamespace

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

slip, stage = sys.argv[1:3]
dist.init_process_group("gloo")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8, 16)
        self.extra = nn.Linear(16, 16)
        self.head = nn.Linear(16, 8)
        self.config = SimpleNamespace(width=16)
        if slip == "inference":
            self.scale = nn.Parameter(torch.ones(16))

    def forward(self, tokens, slip=None):
        hidden = self.embedding(tokens)
        if slip != "skip":
            hidden = self.extra(hidden)
        if slip == "float":
            hidden = hidden + torch.ones(16)
        if hasattr(self, "scale"):
            hidden = hidden * self.scale
        if slip == "shape":
            hidden = hidden[:, :5]
        if slip == "device":
            elsewhere = torch.ones(4, 16, device="meta")
            hidden = torch.cat([hidden, elsewhere])
        return self.head(hidden)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        angles = torch.rand(4, device="meta")
        self.register_buffer("table", torch.zeros(4, device="cpu").copy_(angles))


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.AdamW(model.parameters())
zero = {"reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
if slip == "inference":
    # Weights this small stay gathered from one pass to the next.
    zero["stage3_param_persistence_threshold"] = 1000
config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": slip in ("float", "shape")}}
if stage == "ddp":
    engine = nn.parallel.DistributedDataParallel(model)
else:
    config["zero_optimization"] = zero | {"stage": int(stage)}
    if slip == "meta" and stage == "3":
        with torch.device("meta"), deepspeed.zero.Init(config_dict_or_path=config):
            Rotary()
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

torch.manual_seed(1 + dist.get_rank())
for step in (1, 2, 3):
    now = slip if step == 2 else None
    tokens = torch.randint(8, (4,))
    if now == "weight":
        torch.ones(16) @ model.embedding.weight.t()
    if now == "second_model":
        with deepspeed.zero.Init(dtype=torch.float32):
            teacher = Model()
        teacher(tokens)
    if now == "load":
        model.load_state_dict(Model().state_dict())
    if now == "late":
        model.head.bias = nn.Parameter(torch.zeros(8))
    if now == "no_sync":
        engine.no_sync().__enter__()
    if now == "lacking":
        engine.optimizer.train()
    if now == "bare":
        model.save_16bit_model("saved")
    if now == "config":
        print(engine.config.width)
    if now == "groups":
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
        optimizer.param_groups.append({})
        scheduler.step()
    if now == "argument":
        deepspeed.initialize(model=model, ds_config=config)
    if now == "inference":
        # This partitions them again, as a front end does that copies the weights out.
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            pass
        with torch.inference_mode():
            engine(tokens)
    if now == "state":
        engine.optimizer.load_state_dict(engine.optimizer.state_dict())
    if now == "secret":
        raise ValueError("/home/somebody/a private sample")
    loss = nn.functional.cross_entropy(engine(tokens, now).float(), tokens)
    if now == "detached":
        loss = loss.detach()
    if stage == "ddp":
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    else:
        engine.backward(loss)
        engine.step()
