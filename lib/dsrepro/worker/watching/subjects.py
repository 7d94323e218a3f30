"""What a script trains: its weights, its optimizer, and where this rank keeps each master weight."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import nn

from dsrepro.contract.watched import Engine, Settings
from dsrepro.worker.measures import Tensors
from dsrepro.worker.models import local, named_parameters
from dsrepro.worker.recorder import layout
from dsrepro.worker.recorder.layout import Shard
from dsrepro.worker.watching.plain_values import plain_names, settings_of
from dsrepro.worker.watching.writer import place

# Wrappers that put their own attribute in front of every name.
_WRAPPED_IN = {"DistributedDataParallel": "module", "OptimizedModule": "_orig_mod"}
_KERNELS = ("FusedAdam", "DeepSpeedCPUAdam")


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
    """By a parameter's identity."""
    has_optimizer: bool = True
    born_partitioned: bool = False
    started: list[Settings] = field(default_factory=list)
    early_steps: int = 0
    has_scheduler: bool = False
    scheduler_of_config: bool = False
    position: int | None = None
    """The scheduler's, once the engine was built."""
    was_loaded: bool = False
    """Whether a checkpoint was loaded since the last update."""


class Subject:
    """Holds the model and the engine weakly, so that a script can free them."""

    def __init__(
        self,
        kind: Engine,
        roots: dict[str, nn.Module],
        optimizer: torch.optim.Optimizer,
        asked: Asked,
        engine: Any = None,
        sharded: Mapping[int, Any] | None = None,
    ) -> None:
        """`roots` are by the prefix of their names, and `sharded` by their gathered form's identity."""
        self._sharded = sharded or {}
        self.kind, self.optimizer, self.asked = kind, optimizer, asked
        self.roots, self._engine = weakref.WeakValueDictionary(roots), engine and weakref.ref(engine)

    @property
    def engine(self) -> Any:
        return self._engine and self._engine()

    @cached_property
    def parameters(self) -> Tensors:
        held = {id(p) for group in self.optimizer.param_groups for p in group["params"]}
        if self.engine:
            held = {id(p) for group in _engines_groups(self.engine) for p in group}
        named = {
            id(p): (prefix + name, p)
            for prefix, root in self.roots.items()
            for name, own in named_parameters(root).items()
            if (p := self._sharded.get(id(own), own)).requires_grad and id(p) in held
        }
        if not self.engine:
            loose = [
                p for group in self.optimizer.param_groups for p in group["params"] if id(p) not in named
            ]
            named |= {id(p): (f"parameter{n}", p) for n, p in enumerate(loose) if p.requires_grad}
        elif len(named) < len(held):
            raise CannotFollow("an optimizer with weights that are frozen or outside the engine's model")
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

    def name_of(self, module: nn.Module) -> str:
        return self.module_names.get(id(module)) or plain_names([type(module).__name__])[0]

    def shards(self) -> list[Shard]:
        if self.engine:
            return layout.find_shards(self.engine.optimizer, self.parameters)
        return [shard for name, p in self.parameters.items() if (shard := _own_rows(name, p)).length]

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

    def groups(self) -> list[Settings]:
        optimizer = self.optimizer
        is_adamw = isinstance(optimizer, torch.optim.AdamW) or getattr(optimizer, "adam_w_mode", False)
        return [
            settings_of(group) | {"decoupled": bool(is_adamw or group.get("decoupled_weight_decay"))}
            for group in optimizer.param_groups
        ]

    def counts(self, shards: list[Shard]) -> list[int]:
        counts = {id(holder): count_of(state) for holder, state in self.optimizer.state.items()}
        if type(self.optimizer).__name__ == "FusedAdam":
            # It counts a group's steps in the state of its last parameter, and leaves the others at 0.
            for group in self.optimizer.param_groups:
                members = [id(each) for each in group["params"] if id(each) in counts]
                steps = max((counts[each] for each in members), default=0)
                counts |= dict.fromkeys(members, steps)
        return [counts.get(id(shard.holder), 0) for shard in shards]

    @property
    def loss_scale(self) -> float:
        wrapper = getattr(self.engine, "optimizer", None)
        return float(getattr(getattr(wrapper, "loss_scale_config", wrapper), "cur_scale", 1))

    @property
    def is_pipeline(self) -> bool:
        return hasattr(self.engine, "grid") and hasattr(self.engine, "stage_id")


def count_of(state: dict[str, Any]) -> int:
    return int(state.get("step", state.get("momentum_buffer") is not None))


def schedule_position(scheduler: Any) -> int | None:
    position = getattr(scheduler, "last_batch_iteration", getattr(scheduler, "last_epoch", None))
    return position if type(position) is int else None


def of_engine(engine: Any, asked: Asked) -> Subject:
    if getattr(engine.optimizer, "swap_optimizer", False):
        raise CannotFollow("offload to NVMe")
    subject = Subject("deepspeed", {"": unwrapped(engine.module)}, inner_optimizer(engine), asked, engine)
    slices = engine.grid.get_slice_parallel_world_size() if subject.is_pipeline else engine.mp_world_size
    if slices > 1 or getattr(engine, "sequence_parallel_size", 1) > 1:
        raise CannotFollow("tensor or sequence parallelism")
    return subject


def of_plain_pytorch(
    called: Iterable[nn.Module], optimizers: Iterable[torch.optim.Optimizer], gathered: Iterable[Any]
) -> Subject | None:
    """None if no optimizer holds a weight of the modules that were called."""
    called = list(dict.fromkeys(called))
    # FSDP leaves a root's weights gathered after its forward pass, and the optimizer has the sharded ones.
    sharded = {id(getattr(each, "_unsharded_param", None)): each.sharded_param for each in gathered}
    weights = {id(sharded.get(id(p), p)) for module in called for p in module.parameters() if p.requires_grad}
    owners = [
        each
        for each in optimizers
        if any(id(p) in weights for group in each.param_groups for p in group["params"])
    ]
    if not owners:
        return None
    if len(owners) > 1:
        raise CannotFollow("several optimizers")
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
    kind: Engine = (
        "fsdp" if "FSDPModule" in kinds else "ddp" if "DistributedDataParallel" in kinds else "pytorch"
    )
    return Subject(kind, dict(zip(prefixes, roots, strict=True)), owners[0], Asked(), sharded=sharded)


def inner_optimizer(engine: Any) -> Any:
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def unwrapped(module: nn.Module) -> nn.Module:
    inner = _WRAPPED_IN.get(type(module).__name__)
    return unwrapped(getattr(module, inner)) if inner else module


def _engines_groups(engine: Any) -> list[list[Any]]:
    for name in ("bit16_groups", "bf16_groups", "fp16_groups"):
        if hasattr(engine.optimizer, name):
            return getattr(engine.optimizer, name)
    return [[p for p in group["params"] if p.requires_grad] for group in engine.optimizer.param_groups]


def _own_rows(name: str, weight: Any) -> Shard:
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
