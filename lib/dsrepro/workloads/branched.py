"""A small classifier with a branch in each layer, which runs on a stream of its own if it can.

Autograd then makes that branch's gradients on that stream too, so they reach DeepSpeed on two streams.
"""

import sys
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from dsrepro import Workload
from dsrepro.workloads.mlp import CLASSES, FEATURES, mlp


class Branched(nn.Module):
    """Adds two linear layers of the same input, of which `branch` runs on the side stream."""

    def __init__(self, width: int, side_stream: Any) -> None:
        super().__init__()
        self.trunk = nn.Linear(width, width)
        self.branch = nn.Linear(width, width)
        self.side_stream = side_stream

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.side_stream:
            return (self.branch(inputs) + self.trunk(inputs)).tanh()
        accelerator = _accelerator()
        main_stream = accelerator.current_stream()
        # The waits order each use of a tensor after its making, so the model has no race of its own.
        # `record_stream` keeps the allocator from reusing memory that the other stream may still read.
        self.side_stream.wait_stream(main_stream)
        inputs.record_stream(self.side_stream)
        with accelerator.stream(self.side_stream):
            branch_output = self.branch(inputs)
        trunk_output = self.trunk(inputs)
        main_stream.wait_stream(self.side_stream)
        branch_output.record_stream(main_stream)
        return (branch_output + trunk_output).tanh()


def branched(width: int = 32, layers: int = 8) -> Workload:
    """A stack of `Branched` layers, on the data of `mlp`."""
    accelerator = _accelerator()
    has_streams = accelerator and not accelerator.is_synchronized_device()
    side_stream = accelerator.Stream() if has_streams else None
    blocks = [Branched(width, side_stream) for _ in range(layers)]
    model = nn.Sequential(nn.Linear(FEATURES, width), *blocks, nn.Linear(width, CLASSES))
    return replace(mlp(), model=model)


def _accelerator() -> Any:
    """DeepSpeed's accelerator, or None in a run of plain PyTorch, which has not imported DeepSpeed."""
    module = sys.modules.get("deepspeed.accelerator")
    return module.get_accelerator() if module else None
