"""One update of an elementwise optimizer of torch's, made by its own class on the picked elements.

Such an optimizer treats each element by itself. So the picks of many tensors, or of a flat shard, can be
put into one small tensor, and must then come out as they did in the run.
"""

import inspect
from typing import Any, get_args

import numpy as np

from dsrepro.analysis.judge.joined import Picks
from dsrepro.contract.recording import SCALAR_STATE, TorchOptimizer


def update(
    name: TorchOptimizer, settings: dict[str, Any], state: Picks, gradient: np.ndarray, count: int
) -> Picks:
    """`state` holds `weight` and the moments. `count` is this update's number, from 1."""
    # A recording may be a stranger's, so it can only choose among these classes.
    assert name in get_args(TorchOptimizer)
    scalars = np.array([np.zeros(len(gradient)), *(state[key] for key in SCALAR_STATE if key in state)])
    kinds = np.unique(np.nan_to_num(scalars), axis=1, return_inverse=True)[1].ravel()
    after: Picks = {}
    for kind in np.unique(kinds):
        mask = kinds == kind
        own = {key: picks[mask] for key, picks in state.items()}
        for key, values in _step(name, settings, own, gradient[mask], count).items():
            after.setdefault(key, np.zeros(len(gradient)))[mask] = values
    return after


def _step(name: str, settings: dict[str, Any], state: Picks, gradient: np.ndarray, count: int) -> Picks:
    """It computes in fp32, as the run did, since Rprop goes by the sign of a product that can underflow."""
    # Importing torch takes seconds, which the recordings of Adam and SGD are spared.
    import torch

    def tensor(values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device="cpu")

    optimizer_class = getattr(torch.optim, name)
    settings = settings | {"decoupled_weight_decay": settings.get("decoupled", False)}
    accepted = inspect.signature(optimizer_class).parameters
    weight = tensor(state["weight"])
    weight.grad = tensor(gradient)
    moments = {key: tensor(picks[0] if key in SCALAR_STATE else picks) for key, picks in state.items()}
    del moments["weight"]
    try:
        optimizer = optimizer_class([weight], **{key: settings[key] for key in settings if key in accepted})
        if moments:
            optimizer.state[weight] = moments | {"step": tensor(count - 1)}
        optimizer.step()
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
        # The class refuses these settings or this state. Nothing is held against a reference that is NaN.
        return {"weight": np.full(len(gradient), np.nan)}
    after = optimizer.state[weight] | {"weight": weight}
    return {key: values.double().numpy() for key, values in after.items() if key != "step"}
