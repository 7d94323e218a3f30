"""Builds a model under zero.Init, as a loader does for ZeRO-3, and trains it in bf16."""

import argparse
import weakref

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--keep-settings", action="store_true")
options = parser.parse_args()

CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000},
}


class Settings:
    """The loader finds these through a weak reference, as transformers does."""

    latest = None

    def __init__(self, config):
        self.config = config
        Settings.latest = weakref.ref(self)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(32)
        self.up = nn.Linear(32, 64)
        self.down = nn.Linear(64, 32)

    def forward(self, hidden):
        # Like Gemma 3, this has a residual stream with values of several hundred thousand.
        return hidden + 600 * self.down(600 * self.up(self.norm(hidden)).relu())


def load():
    settings = Settings.latest()
    with deepspeed.zero.Init(config_dict_or_path=settings.config if settings else None):
        return nn.Sequential(nn.Embedding(64, 32), Block(), Block(), nn.RMSNorm(32), nn.Linear(32, 64))


deepspeed.init_distributed("gloo")
# A GPU has fp16, which DeepSpeed does not grant to each CPU.
deepspeed.get_accelerator().is_fp16_supported = lambda: True
rank = torch.distributed.get_rank()
torch.manual_seed(0)
settings = Settings(CONFIG)
if not options.keep_settings:
    del settings
model = load()
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)

generator = torch.Generator().manual_seed(rank)
losses = []
for _ in range(6):
    tokens = torch.randint(64, (4, 16), generator=generator)
    loss = nn.functional.cross_entropy(engine(tokens).flatten(0, 1).float(), (tokens.flatten() + 1) % 64)
    engine.backward(loss)
    engine.step()
    losses.append(round(loss.item(), 3))
if rank == 0:
    print(f"RESULT losses {losses}, last norm {engine.get_global_grad_norm()}")
