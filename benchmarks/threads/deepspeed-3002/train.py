"""LoRA on frozen layers that store their weights transposed, as GPT-2's do, under ZeRO-3."""

import argparse
import gc

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--no-zero-init", action="store_true")
options = parser.parse_args()
WIDTH = 256
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 0},
}


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5, requires_grad=False)
        self.down = nn.Linear(WIDTH, 4, bias=False)
        self.up = nn.Linear(4, WIDTH, bias=False)

    def forward(self, inputs):
        return torch.tanh(nn.functional.linear(inputs, self.weight.T) + self.up(self.down(inputs)))


def live_megabytes():
    gc.collect()
    storages = [
        each.untyped_storage() for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter)
    ]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values()) / 1e6


deepspeed.init_distributed("gloo")
torch.manual_seed(0)
with deepspeed.zero.Init(config_dict_or_path=CONFIG, dtype=torch.float32, enabled=not options.no_zero_init):
    model = nn.Sequential(Adapted(), Adapted(), Adapted())
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
torch.manual_seed(1 + engine.global_rank)
readings = []
losses = []
for step in range(1, 11):
    inputs = torch.randn(4, WIDTH)
    loss = nn.functional.mse_loss(engine(inputs), inputs)
    losses.append(f"{loss.item():.3g}")
    engine.backward(loss)
    engine.step()
    if step in (2, 10):
        readings.append(live_megabytes())
if engine.global_rank == 0:
    print(f"RESULT losses {', '.join(losses)}")
    print(f"RESULT tensors hold {readings[0]:.2f} MB after step 2, and {readings[1]:.2f} MB after step 10")
