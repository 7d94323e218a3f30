"""What are a model's parameters called, and what shape do they have, whichever rank or engine is asked?

Engines change both. ZeRO-3 empties a parameter, FSDP keeps a part of it, and expert parallelism gives each
rank its own experts and numbers them from 0. These functions undo that, so that the ranks and the witness
mean the same tensor by one name. With 4 experts on 2 ranks, for example:

    rank 1 calls it     moe.deepspeed_moe.experts.deepspeed_experts.0.weight
    and we call it      moe.deepspeed_moe.experts.deepspeed_experts.2.weight
"""

from __future__ import annotations

from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

# In a parameter's name, this leads from one of DeepSpeed's MOELayers to the experts that this rank holds.
_EXPERTS = ".experts.deepspeed_experts."


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Gives this rank's parameters. An expert is numbered among all of its layer's, not only this rank's."""
    named = {}
    for name, parameter in model.named_parameters():
        layer = _expert_parallel_layer(model, name)
        global_name = _global_expert_name(name, layer, _expert_parallel_rank(layer)) if layer else name
        named[global_name] = parameter
    return named


def trained_shapes(model: nn.Module) -> dict[str, torch.Size]:
    """Gives the shapes of all trained parameters, with the experts of other ranks.

    They come in the order that a model with every expert in one process has them in.
    """
    trained = {name: shape_of(p) for name, p in model.named_parameters() if p.requires_grad}
    shapes = {}
    for layer, consecutive_names in groupby(trained, lambda name: _expert_parallel_layer(model, name)):
        names = list(consecutive_names)
        if not layer:
            shapes.update({name: trained[name] for name in names})
            continue
        # Every rank's experts have the same shapes as this rank's.
        for expert_rank in range(layer.ep_size):
            shapes.update({_global_expert_name(name, layer, expert_rank): trained[name] for name in names})
    return shapes


def is_expert(parameter: Tensor) -> bool:
    """DeepSpeed marks an expert's parameters with `allreduce = False`."""
    return not getattr(parameter, "allreduce", True)


def shape_of(parameter: Tensor) -> torch.Size:
    """Gives the whole shape. ZeRO-3 leaves an empty tensor in place of a parameter that it partitions."""
    return getattr(parameter, "ds_shape", parameter.shape)


def local_part(tensor: Tensor) -> Tensor:
    """Gives this rank's part of a tensor that FSDP has sharded, and otherwise the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def _expert_parallel_layer(model: nn.Module, name: str) -> Any:
    """Finds the MOELayer of an expert's parameter, if other ranks hold some of that layer's experts."""
    layer_path, separator, _ = name.partition(_EXPERTS)
    layer = model.get_submodule(layer_path) if separator else None
    return layer if getattr(layer, "ep_size", 1) > 1 else None


def _expert_parallel_rank(layer: Any) -> int:
    if layer.ep_group is None:
        # `deepspeed.initialize` has yet to make the layer's group. This is the rank that it gives by default.
        return dist.get_rank() % layer.ep_size
    return dist.get_rank(layer.ep_group)


def _global_expert_name(name: str, layer: Any, expert_rank: int) -> str:
    layer_path, _, within_experts = name.partition(_EXPERTS)
    local_index, _, within_expert = within_experts.partition(".")
    global_index = expert_rank * layer.num_local_experts + int(local_index)
    return f"{layer_path}{_EXPERTS}{global_index}.{within_expert}"
