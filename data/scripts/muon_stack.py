"""Trains a stack of linear layers, and notes in each step which of its numbers are not finite.

torchrun --nproc-per-node 2 muon_stack.py --config ds.json [--clear-momentum] [--table steps.csv]
"""

import argparse
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist

CLASSES = 8

parser = argparse.ArgumentParser()
parser.add_argument("--config", required=True, help="DeepSpeed's, with the optimizer")
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--layers", type=int, default=5)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--clear-momentum", action="store_true", help="zero whatever in it is not finite")
parser.add_argument("--table", help="a CSV file to write, with a row for each step")
args = parser.parse_args()

# Compiling Muon takes far longer than this training.
torch.compiler.set_stance("force_eager")
torch.manual_seed(0)
model = torch.nn.Sequential(*[torch.nn.Linear(args.width, args.width) for _ in range(args.layers)])
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=args.config)
initial = [layer.weight.detach().clone() for layer in model]
data = torch.Generator().manual_seed(engine.global_rank)

activations = []
gradients = []
for layer in model:
    layer.register_forward_hook(lambda module, inputs, output: activations.append(output.detach().clone()))
for weight in model.parameters():
    # This is the gradient as autograd makes it, before DeepSpeed or Muon has touched it.
    weight.register_hook(lambda gradient: gradients.append(gradient.clone()))


def momenta():
    states = engine.optimizer.optimizer.state.values()
    return [state["momentum_buffer"] for state in states if "momentum_buffer" in state]


def largest(tensors):
    """This is over all ranks. A NaN counts as infinite."""
    peak = torch.zeros((), device=engine.device)
    for tensor in tensors:
        own = tensor.float().abs().max().nan_to_num(nan=torch.inf, posinf=torch.inf)
        peak = torch.maximum(peak, own.to(engine.device))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return peak.item()


rows = ["step,loss,activation,gradient,momentum,moved"]
for step in range(1, args.steps + 1):
    activations.clear()
    gradients.clear()
    inputs = torch.randn(engine.train_micro_batch_size_per_gpu(), args.width, generator=data)
    inputs = inputs.to(engine.device, model[0].weight.dtype)
    # The class is the largest of the first few inputs, which a linear model can learn.
    loss = torch.nn.functional.cross_entropy(engine(inputs), inputs[:, :CLASSES].argmax(1))
    engine.backward(loss)
    try:
        engine.step()
    finally:
        # At its lowest loss scale DeepSpeed raises on every rank, and that step belongs in the table too.
        if args.clear_momentum:
            for momentum in momenta():
                momentum.nan_to_num_(nan=0, posinf=0, neginf=0)
        peaks = [largest(each) for each in ([loss.detach()], activations, gradients, momenta())]
        changes = [layer.weight.detach().float() - old for layer, old in zip(model, initial, strict=True)]
        moved = torch.stack(changes).norm().item()
        rows.append(",".join(map(str, [step, *peaks, moved])))
        if args.table and engine.global_rank == 0:
            Path(args.table).write_text("\n".join(rows))
        dist.barrier()
