"""Short trainings that DeepSpeed follows rightly, each with or without a slip. The first word names it."""

import sys
from contextlib import nullcontext

import deepspeed
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 1.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000},
}
ZERO_3 = CONFIG | {"zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000}}


class TinyGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(32, 16)
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
        self.head = nn.Linear(16, 32)
        self.is_checkpointed = False

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        if self.is_checkpointed:
            return self.head(checkpoint(self.layers, hidden, use_reentrant=True))
        return self.head(self.layers(hidden))


def loss_of(model, shift=1):
    tokens = torch.randint(32, (4, 12), generator=data)
    logits = model(tokens)[:, : 12 - shift]
    return cross_entropy(logits.flatten(0, 1).float(), tokens[:, shift:].flatten())


def train(model, config=CONFIG, shift=1, factor=1.0):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for _ in range(3):
        engine.backward(factor * loss_of(engine, shift))
        engine.step()


def shifted(by):
    train(TinyGPT(), shift=int(by))


def times(factor):
    train(TinyGPT(), factor=float(factor))


def checkpointed():
    model = TinyGPT()
    model.is_checkpointed = True
    model.embedding.requires_grad_(False)
    train(model)


def drawn(how):
    with deepspeed.zero.Init(config_dict_or_path=ZERO_3, enabled=how != "whole"):
        model = TinyGPT()
    weight = model.embedding.weight
    gathered = deepspeed.zero.GatheredParameters(weight, modifier_rank=0)
    if how == "twice":
        nn.init.normal_(weight, std=0.02)
    with nullcontext() if how == "partitioned" else gathered:
        weight.data.copy_(0.02 * torch.randn(32, 16)) if how in ("whole", "twice") else weight.data.normal_()
    train(model, ZERO_3)
    assert "normal_" not in vars(torch.Tensor)


def init_without_config():
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    with deepspeed.zero.Init(dtype=torch.float16):
        model = TinyGPT()
    train(model, ZERO_3 | {"bf16": {"enabled": True}})


def uninitialized():
    model = TinyGPT()
    model.head.weight.data[5, 3] = torch.nan
    train(model)


def overflowing():
    model = TinyGPT()
    model.layers[2].weight.data.fill_(60_000)
    train(model, CONFIG | {"fp16": {"enabled": True}})


def engine_with(**config):
    model = TinyGPT()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG | config)[0]


class WithTerm(TinyGPT):
    def forward(self, tokens):
        logits = super().forward(tokens)
        return logits, logits.square().mean()


def term(factor, stage):
    model = WithTerm()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    config = ZERO_3 if stage == "3" else CONFIG
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for step in range(3):
        tokens = torch.randint(32, (4, 12), generator=data)
        logits, auxiliary = engine(tokens)
        loss = cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        if factor != "unused":
            loss = loss + {"zero": 0, "growing": step / 10}[factor] * auxiliary
        engine.backward(loss)
        engine.step()


def scheduled(how):
    model = TinyGPT()
    own = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(own, 0.5)
    config = CONFIG | {"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}}
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    for _ in range(4):
        engine.backward(loss_of(engine))
        engine.step()
        scheduler.step()
        if how == "halved":
            engine.optimizer.param_groups[0]["lr"] = scheduler.get_last_lr()[0] / 2


def counted(accumulation, passes, calls, divisor):
    engine = engine_with(gradient_accumulation_steps=int(accumulation), zero_optimization={"stage": 0})
    for _ in range(4):
        for _ in range(int(passes)):
            engine.backward(loss_of(engine) / int(divisor))
        for _ in range(int(calls)):
            engine.step()


def clipped(by, limit):
    """With no gradient left, torch's clipping by value raises. The bf16 optimizer leaves copies behind."""
    in_bf16 = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    engine = engine_with(**in_bf16, zero_optimization={"stage": 1}) if by == "value" else engine_with()
    for _ in range(2):
        engine.backward(20 * loss_of(engine))
        getattr(nn.utils, f"clip_grad_{by}_")(engine.parameters(), float(limit))
        engine.step()


def unused(how):
    """ZeRO decays a weight that gets no gradient. A hook may also put the head's update off, by far more."""
    model = TinyGPT()
    model.spare = nn.Parameter(torch.ones(8))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]
    if how == "beside":
        optimizer.register_step_post_hook(
            lambda *_: optimizer.param_groups[0]["params"][0].data[-32:].add_(1)
        )
    for _ in range(2):
        engine.backward(loss_of(engine))
        engine.step()


def fused():
    model = TinyGPT()
    both = nn.Parameter(torch.cat([model.head.weight, model.head.bias[:, None]], 1).detach())
    del model.head.weight, model.head.bias
    model.head.both = both
    model.head.forward = lambda hidden: nn.functional.linear(hidden, both[:, :-1], both[:, -1])
    train(model)


def accelerated(how, limit=1.0):
    from accelerate import Accelerator, DeepSpeedPlugin

    plugin = DeepSpeedPlugin(CONFIG | {"gradient_accumulation_steps": 2})
    accelerator = Accelerator(gradient_accumulation_steps=2, deepspeed_plugin=plugin)
    model = TinyGPT()
    engine, _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    for number in range(6):
        with nullcontext() if how == "outside" else accelerator.accumulate(engine):
            accelerator.backward(loss_of(engine))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(engine.parameters(), float(limit))
        if how == "unheard" and number == 0:
            # From here on the engine counts by itself, one micro-batch behind.
            engine.set_gradient_accumulation_boundary = lambda is_boundary: None
            engine._is_gradient_accumulation_boundary = None


deepspeed.init_distributed("gloo")
data = torch.Generator().manual_seed(torch.distributed.get_rank() + 1)
torch.manual_seed(0)
globals()[sys.argv[1]](*sys.argv[2:])
torch.distributed.barrier()
