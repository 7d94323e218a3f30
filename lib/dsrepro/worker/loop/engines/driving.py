"""The other ways in which DeepSpeed lets a script drive backward through one step's micro-batches."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from dsrepro.worker.loop.training import Batch, Training


def drive(training: Training, engine: Any, batches: list[Batch]) -> None:
    way = training.job.backward
    backward = training.timer("backward")(_backward(way, engine, len(batches)))
    if way in ("loss", "divided", "twice"):
        for batch in batches:
            backward(training.forward(engine, batch))
            engine.step()
        return
    with engine.coalesce_grad_reduction() if way == "coalesced" else nullcontext():
        for batch in batches:
            is_last = batch is batches[-1]
            engine.set_gradient_accumulation_boundary(is_last)
            with engine.no_sync() if way == "no_sync" and not is_last else nullcontext():
                backward(training.forward(engine, batch))
    # Leaving a coalescing block puts back the boundary that held before it.
    engine.set_gradient_accumulation_boundary(True)
    engine.step()


def _backward(way: str, engine: Any, accumulation: int) -> Callable[[Tensor], None]:
    def twice(loss: Tensor) -> None:
        engine.backward(loss / 2, retain_graph=True)
        engine.backward(loss / 2)

    calls = {
        "loss": lambda loss: engine.scale(loss).backward(),
        "divided": lambda loss: engine.backward(loss / accumulation, scale_wrt_gas=False),
        "twice": twice,
    }
    return calls.get(way, engine.backward)
