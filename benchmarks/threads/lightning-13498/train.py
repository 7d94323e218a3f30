"""Trains for two epochs on a stream, of which each rank reads its own part."""

import argparse
from contextlib import nullcontext

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

parser = argparse.ArgumentParser()
parser.add_argument("--equal", action="store_true")
parser.add_argument("--ddp", action="store_true")
arguments = parser.parse_args()


class Stream(IterableDataset):
    def __iter__(self):
        generator = torch.Generator().manual_seed(dist.get_rank())
        length = 6 if arguments.equal else 6 + 4 * dist.get_rank()
        return iter(torch.randn(length, 32, generator=generator))


deepspeed.init_distributed("gloo")
torch.manual_seed(0)
layer = nn.Linear(32, 2)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
if arguments.ddp:
    model = nn.parallel.DistributedDataParallel(layer)
else:
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
    }
    model, *_ = deepspeed.initialize(model=layer, optimizer=optimizer, config=config)

for _ in range(2):
    with model.join() if arguments.ddp else nullcontext():
        for batch in DataLoader(Stream(), batch_size=2):
            loss = model(batch).square().mean()
            if arguments.ddp:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            else:
                model.backward(loss)
                model.step()
    dist.barrier()
print(f"RESULT 2 epochs, loss {loss.item():.4f}")
