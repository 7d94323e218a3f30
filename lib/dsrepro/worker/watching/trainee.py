"""What a script trains: its weights, its optimizer, and where this rank keeps each master weight."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from dsrepro.contract.recording import Settings, TorchOptimizer, Untrained
from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.measures import Tensors, is_plain
from dsrepro.worker.models import local, named_parameters, shape_of
from dsrepro.worker.recorder import masters
from dsrepro.worker.recorder.masters import Shard
from dsrepro.worker.transfers import Reading
from dsrepro.worker.watching.writer import place, plain_names

# MERGED: (was by_hand.py) Stands in for the optimizer of a script that has none, and updates its weights
# MERGED: itself.


_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ByHand:
    """It has what the recorder reads of an optimizer. No call marks such a step, so the weights must tell."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.param_groups = [{"params": weights}]
        self.state: dict[Tensor, Any] = {}
        self._remembered: Reading | None = None

    def remember(self) -> None:
        """This comes after each backward pass."""
        self._remembered = self._checksums()

    def has_moved(self) -> bool:
        """A change through `.data` is not counted in a tensor's version, so this waits for the values."""
        if self._remembered is None:
            return False
        has_moved = not np.array_equal(self._checksums().values(), self._remembered.values())
        if has_moved:
            self._remembered = None
        return has_moved

    def _checksums(self) -> Reading:
        """A sum of the bits is exact, where one of the values would round a small update away."""
        weights = [local(weight).detach() for weight in self.param_groups[0]["params"]]
        return Reading([each.view(_INTEGERS[each.element_size()]).sum() for each in weights])


# MERGED: (was trainee.py) What a script trains: its weights, its optimizer, and where this rank keeps each
# MERGED: master weight.


# Wrappers that put their own attribute in front of every name.
_WRAPPED_IN = {"DistributedDataParallel": "module", "OptimizedModule": "_orig_mod"}
_KERNELS = ("FusedAdam", "DeepSpeedCPUAdam")
_WRAPPERS_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")
MOST_BUFFERS = 512


class CannotFollow(Exception):
    def __init__(self, what: str, origin: Literal["dsrepro", "your_code"] = "dsrepro") -> None:
        super().__init__(what)
        self.origin = origin


@dataclass
class Asked:
    """What an engine was given, before it could change any of it."""

    config: dict[str, Any] = field(default_factory=dict)
    groups: list[Settings] = field(default_factory=list)
    group_of: dict[int, int] = field(default_factory=dict)
    """These go by each parameter's identity, as `handed_over` does."""
    handed_over: set[int] = field(default_factory=set)
    has_optimizer: bool = True
    born_partitioned: bool = False
    lost_draws: list[str] = field(default_factory=list)
    started: list[Settings] = field(default_factory=list)
    early_steps: int = 0
    has_scheduler: bool = False
    scheduler_of_config: bool = False
    position: int | None = None
    """The scheduler's, once the engine was built."""
    was_loaded: bool = False
    """Whether weights or a checkpoint were loaded since the last step began."""


class Trainee:
    """Holds the model and the engine weakly, so that a script can free them."""

    def __init__(
        self,
        kind: str,
        roots: dict[str, nn.Module],
        optimizer: torch.optim.Optimizer,
        asked: Asked,
        engine: Any = None,
        sharded: Mapping[int, Any] | None = None,
        all_optimizers: Iterable[torch.optim.Optimizer] = (),
    ) -> None:
        """`roots` are by the prefix of their names, and `sharded` by their gathered form's identity."""
        self._sharded = sharded or {}
        self.kind = kind
        self.optimizer = optimizer
        self.asked = asked
        self.roots = weakref.WeakValueDictionary(roots)
        self._engine = engine and weakref.ref(engine)
        self._all_optimizers = all_optimizers
        self._identities: list[int] = []
        self._strangers: list[Tensor] = []
        trained = set(map(id, self.weights.values()))
        self._frozen_at_first = {
            prefix + name: weight
            for prefix, root in roots.items()
            for name, weight in root.named_parameters()
            if not weight.requires_grad and id(weight) not in trained
        }

    @property
    def engine(self) -> Any:
        return self._engine and self._engine()

    @property
    def device(self) -> torch.device:
        return torch.device(self.engine.device) if self.engine else next(iter(self.weights.values())).device

    @cached_property
    def weights(self) -> Tensors:
        """ZeRO goes on holding a weight that is frozen after it has started, so that one counts too."""
        held = set(map(id, self._held()))
        named = {
            id(p): (prefix + name, p)
            for prefix, root in self.roots.items()
            for name, own in named_parameters(root).items()
            if id(p := self._sharded.get(id(own), own)) in held
        }
        if not self.engine:
            loose = [p for p in self._held() if id(p) not in named]
            named |= {id(p): (f"parameter{n}", p) for n, p in enumerate(loose)}
        elif len(named) < len(held):
            raise CannotFollow("an optimizer with weights that are outside the engine's model")
        if any(p.is_complex() for _, p in named.values()):
            raise CannotFollow("complex weights")
        names = plain_names(name for name, _ in named.values())
        return {name: p for name, (_, p) in zip(names, named.values(), strict=True)}

    @cached_property
    def module_names(self) -> dict[int, str]:
        modules = [
            (prefix + name, each)
            for prefix, root in self.roots.items()
            for name, each in root.named_modules()
        ]
        names = plain_names(name.strip(".") or type(each).__name__ for name, each in modules)
        return {id(each): name for name, (_, each) in zip(names, modules, strict=True)}

    def buffers(self) -> Tensors:
        """These are the ones that no checkpoint holds, such as rotary tables. Others move as it trains."""
        found = [
            (f"{self.module_names[id(module)]}.{name}", buffer)
            for root in self.roots.values()
            for module in root.modules()
            if module._non_persistent_buffers_set
            for name, buffer in module.named_buffers(recurse=False)
            if id(module) in self.module_names and name in module._non_persistent_buffers_set
        ]
        kept = [(name, each) for name, each in found if each.is_floating_point() and is_plain(each)][
            :MOST_BUFFERS
        ]
        return dict(zip(plain_names(name for name, _ in kept), (each for _, each in kept), strict=True))

    def stored(self, weight: Tensor) -> Tensor:
        """FSDP leaves some weights gathered, and this is the sharded one behind such a weight."""
        return self._sharded.get(id(weight), weight)

    def obstacle(self) -> str | None:
        """This says what keeps the master weights from being read as parts of one model, if anything does."""
        engine = self.engine
        if engine and getattr(engine.optimizer, "swap_optimizer", False):
            return "offload to NVMe"
        if engine:
            slices = engine.grid.get_slice_parallel_world_size() if self.is_pipeline else engine.mp_world_size
            if slices > 1 or getattr(engine, "sequence_parallel_size", 1) > 1:
                return "tensor or sequence parallelism"
        try:
            self.shards()
        except CannotFollow as error:
            return str(error)
        except CannotJudge:
            return "this release's optimizer wrapper"
        return None

    def trains_other_weights(self) -> bool:
        """Whether the optimizer now updates a weight that it did not at first."""
        # This is asked in every step, so weights are only looked at again when the groups hold others.
        identities = list(map(id, self._in_groups()))
        if identities != self._identities:
            known = set(map(id, self.weights.values()))
            self._identities = identities
            self._strangers = [weight for weight in self._in_groups() if id(weight) not in known]
        return any(map(self._is_trained, self._strangers))

    def untrained(self) -> Untrained | None:
        thawed = {name: each for name, each in self._frozen_at_first.items() if each.requires_grad}
        if not thawed:
            return None
        groups = [group for optimizer in self._all_optimizers for group in optimizer.param_groups]
        held = {id(weight) for group in groups for weight in group["params"]}
        for name, weight in thawed.items():
            if weight.grad is not None and id(weight) not in held:
                return {
                    "name": plain_names([name])[0],
                    "was_handed_over": id(weight) in self.asked.handed_over,
                }
        return None

    def shards(self) -> list[Shard]:
        if self.engine:
            return masters.find_shards(self.engine.optimizer, self.weights)
        return [shard for name, p in self.weights.items() if (shard := own_rows(name, p)).length]

    @cached_property
    def has_formula(self) -> bool:
        optimizer = self.optimizer
        is_torchs = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
        is_kernel = type(optimizer).__name__ in _KERNELS and type(optimizer).__module__.startswith(
            "deepspeed."
        )
        varies = any(
            group.get("amsgrad") or group.get("maximize") or not group.get("bias_correction", True)
            for group in optimizer.param_groups
        )
        return (is_torchs or is_kernel) and not varies

    @property
    def torch_optimizer(self) -> TorchOptimizer | None:
        """A subclass may compute anything, so only the class itself counts."""
        names: tuple[TorchOptimizer, ...] = get_args(TorchOptimizer)
        return next(
            (name for name in names if type(self.optimizer) is getattr(torch.optim, name, None)), None
        )

    @property
    def is_fitted(self) -> bool:
        return not self.engine and type(self.optimizer) in (torch.optim.LBFGS, ByHand)

    @property
    def has_decayed_masters(self) -> bool:
        """Older releases take a step on zero gradients as they start, which decays only the masters."""
        return bool(self.asked.early_steps and self.engine.global_steps == self.engine.skipped_steps)

    @property
    def loss_scale(self) -> float | Tensor:
        wrapper = getattr(self.engine, "optimizer", None)
        autocasts = getattr(wrapper, "torch_autocast_gradscaler", None)
        if autocasts:
            return scale_of(autocasts)
        return float(getattr(getattr(wrapper, "loss_scale_config", wrapper), "cur_scale", 1))

    @property
    def is_pipeline(self) -> bool:
        return hasattr(self.engine, "grid") and hasattr(self.engine, "stage_id")

    def versions(self) -> list[int]:
        """torch counts the changes in place of each weight, such as an Embedding makes for its max_norm."""
        return [weight._version for weight in self.weights.values()]

    def has_idle_layers(self) -> bool:
        """Whether evaluation mode switches anything off: dropout, or the statistics of a trained norm."""
        return any(_trains_otherwise(module) for root in self.roots.values() for module in root.modules())

    def has_step_hooks(self) -> bool:
        return any(getattr(self.optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post"))

    def _held(self) -> list[Any]:
        return list(filter(self._is_trained, self._in_groups()))

    def _is_trained(self, weight: Tensor) -> bool:
        """A weight with no elements has nothing to judge. Some models keep one to learn their device."""
        is_updated = weight.requires_grad or self._wrappers_groups is not None
        return is_updated and shape_of(weight).numel() > 0

    def _in_groups(self) -> list[Any]:
        if self._wrappers_groups:
            return list(chain.from_iterable(getattr(self.engine.optimizer, self._wrappers_groups)))
        return list(chain.from_iterable(group["params"] for group in self.optimizer.param_groups))

    @cached_property
    def _wrappers_groups(self) -> str | None:
        """DeepSpeed's wrappers keep the model's own weights under this name. The optimizer gets copies."""
        wrapper = getattr(self.engine, "optimizer", None)
        return next((name for name in _WRAPPERS_GROUPS if hasattr(wrapper, name)), None)


def _trains_otherwise(module: nn.Module) -> bool:
    if module.training:
        return False
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return module.track_running_stats and any(each.requires_grad for each in module.parameters())
    # Attention layers keep their rate as a number, and call the function.
    rates = [value for name, value in vars(module).items() if "drop" in name and type(value) is float]
    return any([*rates, isinstance(module, nn.modules.dropout._DropoutNd) and module.p])


def scale_of(scaler: Any) -> float | Tensor:
    """A GradScaler keeps its scale on the device once it has been used, and `get_scale` would wait for it."""
    scale = getattr(scaler, "_scale", None)
    return scaler.get_scale() if scale is None else scale


def schedule_position(scheduler: Any) -> int | None:
    position = getattr(scheduler, "last_batch_iteration", getattr(scheduler, "last_epoch", None))
    return position if type(position) is int else None


def scheduled_rate(scheduler: Any) -> float | None:
    """Reading a rate that is kept on the device would wait for it."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    rate = groups[0].get("lr") if groups else None
    return rate if isinstance(rate, float) else None


def of_engine(engine: Any, asked: Asked, optimizers: Iterable[torch.optim.Optimizer]) -> Trainee:
    roots = {"": unwrapped(engine.module)}
    return Trainee("deepspeed", roots, inner_optimizer(engine), asked, engine, all_optimizers=optimizers)


def sharded_by_gathered(gathered: Iterable[Any]) -> dict[int, Any]:
    """FSDP leaves a root's weights gathered after its forward pass, and an optimizer has the shards."""
    return {id(getattr(each, "_unsharded_param", None)): each.sharded_param for each in gathered}


def of_plain_pytorch(
    optimizer: Any,
    called: list[nn.Module],
    optimizers: Iterable[torch.optim.Optimizer],
    sharded: Mapping[int, Any],
) -> Trainee:
    """`called` are the modules that it trains. A script that only calls functions has none."""
    kinds = {base.__name__ for each in called for module in each.modules() for base in type(module).__mro__}
    if "FullyShardedDataParallel" in kinds:
        raise CannotFollow("the first FSDP (FullyShardedDataParallel)")
    groups: list[Any] = [
        each.process_group for each in called if type(each).__name__ == "DistributedDataParallel"
    ]
    if any(group.size() != place()[1] for group in groups):
        raise CannotFollow("DDP over only some of the ranks")
    roots = [unwrapped(each) for each in called if any(p.requires_grad for p in each.parameters())]
    prefixes = [""] if len(roots) == 1 else [f"{type(each).__name__}{n}." for n, each in enumerate(roots)]
    kind = "fsdp" if "FSDPModule" in kinds else "ddp" if "DistributedDataParallel" in kinds else "pytorch"
    named_roots = dict(zip(prefixes, roots, strict=True))
    return Trainee(kind, named_roots, optimizer, Asked(), sharded=sharded, all_optimizers=optimizers)


def inner_optimizer(engine: Any) -> Any:
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def unwrapped(module: nn.Module) -> nn.Module:
    inner = _WRAPPED_IN.get(type(module).__name__)
    return unwrapped(getattr(module, inner)) if inner else module


def own_rows(name: str, weight: Any) -> Shard:
    if local(weight) is weight:
        return Shard(name, 0, weight.numel(), weight, 0)
    *copies, last = weight.placements
    if not (
        last.is_shard(0) and type(last).__name__ == "Shard" and all(each.is_replicate() for each in copies)
    ):
        raise CannotFollow("tensor parallelism")
    if weight.device_mesh.size() != place()[1]:
        raise CannotFollow("FSDP over only some of the ranks")
    rows = -(-len(weight) // weight.device_mesh.size(len(copies)))
    start = weight.device_mesh.get_local_rank(len(copies)) * rows * weight.shape[1:].numel()
    return Shard(name, start, local(weight).numel(), weight, 0)
