"""Trains models under ZeRO-3 that gather their weights in several ways. Each has its own number of layers."""

import gc
import weakref

import deepspeed
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 32
TIGHT = {
    "stage3_prefetch_bucket_size": 1000,
    "stage3_max_live_parameters": 2000,
    "stage3_max_reuse_distance": 2000,
    "stage3_param_persistence_threshold": 0,
}


class Stack(nn.Module):
    def __init__(self, depth, recomputes=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(depth))
        self.recomputes = recomputes

    def forward(self, hidden):
        for layer in self.layers:
            change = checkpoint(layer, hidden, use_reentrant=False) if self.recomputes else layer(hidden)
            hidden = hidden + torch.tanh(change)
        return hidden


def train(model, limits, steps=3):
    zero = {"stage": 3, "reduce_bucket_size": 10_000, **limits}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    config["zero_allow_untested_optimizer"] = True
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(steps):
        engine.backward(engine(torch.randn(2, WIDTH, requires_grad=True)).square().mean())
        engine.step()
    return engine


def gather_whole(model):
    local = torch.zeros(1)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return weakref.ref(local)


# The limits explain what these three gather.
recomputing = train(Stack(12, recomputes=True), TIGHT)
within_defaults = train(Stack(13), {}, steps=1)
gather_whole(within_defaults.module)
layer_by_layer = train(Stack(14), TIGHT, steps=1)
for each in layer_by_layer.module.layers:
    gather_whole(each)

# DeepSpeed fetches a module's external parameters with it, and holds them through its pass.
claiming = Stack(15)
with_external = train(claiming, TIGHT, steps=1)
for weight in claiming.parameters():
    deepspeed.zero.register_external_parameter(claiming, weight)
with_external(torch.randn(2, WIDTH))

whole = train(Stack(16), TIGHT, steps=1)
gc.disable()
assert gather_whole(whole.module)() is None, "A tensor of the caller's has outlived its call."
