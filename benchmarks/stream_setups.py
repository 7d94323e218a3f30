"""Set-ups that between them reach DeepSpeed's waits for streams and events."""

from dataclasses import replace
from typing import Any

from dsrepro import Run, Workload
from dsrepro.experiments.streams import with_simulated_streams

_PINNED = {"device": "cpu", "pin_memory": True}
_DEEP = {"layers": 6, "bias": False}
_SMALL = {"reduce_bucket_size": 3000}
_OVERLAP = {"overlap_comm": True}
_SCATTERED = {"contiguous_gradients": False}
_OFFLOAD = {"offload_optimizer": _PINNED}
_BOTH_OFFLOADED = _OFFLOAD | {"offload_param": _PINNED}
_NONE_PERSIST = {"stage3_param_persistence_threshold": 0}


def _run(stage: int, zero: dict[str, Any], **fields: Any) -> Run:
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": stage} | zero,
    }
    return with_simulated_streams(Run(config=config, **{"ranks": 2, "precision": "bf16"} | fields))


def norm_first() -> Workload:
    """Its first layer has only weights that persist, so it waits for no later gather before using them."""
    from torch import nn

    from dsrepro.workloads.mlp import FEATURES, mlp

    workload = mlp()
    return replace(workload, model=nn.Sequential(nn.LayerNorm(FEATURES), workload.model))


SETUPS = {
    "ZeRO-2": _run(2, _OVERLAP),
    "ZeRO-1": _run(1, _OVERLAP),
    "ZeRO-2, large tensors": _run(2, _OVERLAP | _SMALL, options=_DEEP),
    "ZeRO-2, not contiguous": _run(2, _OVERLAP | _SCATTERED, options=_DEEP),
    "ZeRO-2, by rank": _run(2, _OVERLAP | _SMALL | {"use_multi_rank_bucket_allreduce": False}, options=_DEEP),
    "ZeRO-2, coalesced": _run(2, _OVERLAP, backward="coalesced"),
    "ZeRO-2, offload": _run(2, _OVERLAP | _OFFLOAD, options=_DEEP),
    "ZeRO-2, offload, large tensors": _run(2, _OVERLAP | _OFFLOAD | _SMALL, options=_DEEP),
    "ZeRO-2, two streams": _run(2, _OVERLAP, workload="branched"),
    "ZeRO-2, two streams, no overlap": _run(2, {}, workload="branched"),
    "ZeRO-2, two streams, not contiguous": _run(2, _SCATTERED, workload="branched"),
    "ZeRO-2, two streams, offload": _run(2, _OVERLAP | _OFFLOAD, workload="branched"),
    "ZeRO-2, two streams, offload alone": _run(2, _OFFLOAD, workload="branched"),
    "ZeRO-3": _run(3, {}, options={"layers": 6}),
    "ZeRO-3, a norm first": _run(3, {}, workload=norm_first),
    "ZeRO-3, none persist": _run(3, _NONE_PERSIST, options=_DEEP),
    "ZeRO-3, large tensors": _run(3, _SMALL, options=_DEEP),
    "ZeRO-3, offload": _run(3, _BOTH_OFFLOADED, options={"layers": 6}),
    "ZeRO-3, fp16": _run(3, {}, precision="fp16"),
    "ZeRO-3, hpZ": _run(3, _NONE_PERSIST | {"zero_hpz_partition_size": 2}, ranks=4),
    "ZeRO-3, two streams": _run(3, {}, workload="branched", options={"layers": 3}),
}
