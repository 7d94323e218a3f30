"""What a script trains: its weights, its optimizer, and where this rank keeps each master weight.

At the first backward pass the watcher calls `training_of_engine` or `training_in_plain_pytorch`. Both give a
`WatchedTraining`, which answers the same questions whether the script uses DeepSpeed, DDP, FSDP2 or one
process. What cannot be recorded at all raises `CannotFollow`. What only hides the master weights is an
`obstacle`, and the loss, the norm and the learning rate are then still recorded.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from dsrepro.contract.recording import Settings, TorchOptimizer, Untrained
from dsrepro.worker.failure import CannotJudge
from dsrepro.worker.measures import Tensors, is_plain
from dsrepro.worker.models import local_part, named_parameters, shape_of
from dsrepro.worker.recorder.shards import Shard, find_shards
from dsrepro.worker.transfers import Reading
from dsrepro.worker.watching.writer import place_in_world, plain_name, plain_names

if TYPE_CHECKING:
    from dsrepro.contract.job import Config


# DDP and torch.compile keep the model under these attributes, which come in front of every weight's name.
_WRAPPED_IN = {"DistributedDataParallel": "module", "OptimizedModule": "_orig_mod"}
_ADAM_KERNELS = ("FusedAdam", "DeepSpeedCPUAdam")
# DeepSpeed's optimizer wrappers keep the model's own weights under one of these attributes.
_MODEL_GROUPS_IN_WRAPPER = ("bit16_groups", "bf16_groups", "fp16_groups")
_MOST_BUFFERS = 512
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class CannotFollow(Exception):
    """Stops the recording. `what` is shown to the user, and `origin` says whose limit or mistake it is."""

    def __init__(self, what: str, origin: Literal["dsrepro", "your_code"] = "dsrepro") -> None:
        super().__init__(what)
        self.origin = origin


@dataclass
class EngineSetup:
    """What an engine was given and what it made of that. Plain PyTorch has one with the defaults.

    The update is judged by the settings that DeepSpeed was given, so those are read before it can change any.
    """

    # These are read before the engine is built.
    config: Config = field(default_factory=dict)
    given_groups: list[Settings] = field(default_factory=list)
    group_of_weight: dict[int, int] = field(default_factory=dict)
    """The index in `given_groups` of each weight, by its `id`."""
    given_weights: set[int] = field(default_factory=set)
    """The `id` of each weight that the script handed over to be trained."""
    was_given_optimizer: bool = True
    built_under_zero_init: bool = False
    lost_draws: list[str] = field(default_factory=list)
    """The weights whose random initialization had no effect. See `loads.LostDraws`."""

    # These are read once it is built.
    started_groups: list[Settings] = field(default_factory=list)
    """The optimizer's parameter groups. An engine that has no optimizer has none."""
    early_steps: int = 0
    has_scheduler: bool = False
    scheduler_of_config: bool = False
    schedule_position: int | None = None

    was_loaded: bool = False
    """Whether weights or a checkpoint were loaded since the last step began."""


def training_of_engine(
    engine: Any, setup: EngineSetup, optimizers: Iterable[torch.optim.Optimizer]
) -> WatchedTraining:
    """The training that a DeepSpeed engine does. `optimizers` are all that the process has built."""
    roots = {"": unwrapped(engine.module)}
    optimizer = inner_optimizer(engine)
    return WatchedTraining("deepspeed", roots, optimizer, setup, engine, all_optimizers=optimizers)


def training_in_plain_pytorch(
    optimizer: Any,
    called: list[nn.Module],
    optimizers: Iterable[torch.optim.Optimizer],
    sharded: Mapping[int, Any],
) -> WatchedTraining:
    """The training that one optimizer does without DeepSpeed.

    `called` are the modules that it trains, as the script called them, and so with their wrappers. A script
    that only calls functions has none.
    """
    class_names = _class_names_in(called)
    if "FullyShardedDataParallel" in class_names:
        raise CannotFollow("the first FSDP (FullyShardedDataParallel)")
    ddp_groups: list[Any] = [
        module.process_group for module in called if type(module).__name__ == "DistributedDataParallel"
    ]
    if any(group.size() != place_in_world().world_size for group in ddp_groups):
        raise CannotFollow("DDP over only some of the ranks")

    if "FSDPModule" in class_names:
        kind = "fsdp"
    elif "DistributedDataParallel" in class_names:
        kind = "ddp"
    else:
        kind = "pytorch"

    models = [unwrapped(module) for module in called if _has_trainable_weight(module)]
    if len(models) == 1:
        roots = {"": models[0]}
    else:
        roots = {f"{type(model).__name__}{number}.": model for number, model in enumerate(models)}
    return WatchedTraining(kind, roots, optimizer, EngineSetup(), sharded=sharded, all_optimizers=optimizers)


class WatchedTraining:
    """One optimizer with the models that it trains, and its engine if it has one.

    The models and the engine are held weakly, so that a script can free them. `roots` are the outermost
    models, under the prefix that their weights' names get. `sharded` comes from `sharded_by_gathered`.
    """

    def __init__(
        self,
        kind: str,
        roots: dict[str, nn.Module],
        optimizer: torch.optim.Optimizer,
        setup: EngineSetup,
        engine: Any = None,
        sharded: Mapping[int, Any] | None = None,
        all_optimizers: Iterable[torch.optim.Optimizer] = (),
    ) -> None:
        self.kind = kind
        self.optimizer = optimizer
        self.setup = setup
        self.roots = weakref.WeakValueDictionary(roots)
        self._engine = weakref.ref(engine) if engine else None
        self._sharded = sharded or {}
        self._all_optimizers = all_optimizers
        self._ids_in_groups: list[int] = []
        self._unrecorded_weights: list[Tensor] = []

        trained = set(map(id, self.weights.values()))
        self._frozen_at_first: Tensors = {}
        for prefix, root in roots.items():
            for name, weight in root.named_parameters():
                if not weight.requires_grad and id(weight) not in trained:
                    self._frozen_at_first[prefix + name] = weight

    @property
    def engine(self) -> Any:
        """It is None in plain PyTorch, and once the script has freed its engine."""
        return self._engine() if self._engine else None

    @property
    def engine_updates(self) -> int:
        """How many updates the engine has applied, with those of a checkpoint that it loaded."""
        return self.engine.global_steps - self.engine.skipped_steps

    @property
    def is_pipeline(self) -> bool:
        return hasattr(self.engine, "grid") and hasattr(self.engine, "stage_id")

    @property
    def device(self) -> torch.device:
        if self.engine:
            return torch.device(self.engine.device)
        return next(iter(self.weights.values())).device

    # The model's tensors.

    @cached_property
    def weights(self) -> Tensors:
        """The weights that the optimizer trains as the recording begins, by name."""
        trained = set(map(id, self._trained_in_groups()))
        # Going by identity lists a weight that two models share only once.
        names: dict[int, str] = {}
        weights: dict[int, Tensor] = {}
        for prefix, root in self.roots.items():
            for name, parameter in named_parameters(root).items():
                weight = self.stored(parameter)
                if id(weight) in trained:
                    names[id(weight)] = prefix + name
                    weights[id(weight)] = weight

        if not self.engine:
            outside_models = [weight for weight in self._trained_in_groups() if id(weight) not in weights]
            for number, weight in enumerate(outside_models):
                names[id(weight)] = f"parameter{number}"
                weights[id(weight)] = weight
        elif len(weights) < len(trained):
            raise CannotFollow("an optimizer with weights that are outside the engine's model")

        if any(weight.is_complex() for weight in weights.values()):
            raise CannotFollow("complex weights")
        return dict(zip(plain_names(names.values()), weights.values(), strict=True))

    def modules(self) -> Iterator[nn.Module]:
        for root in self.roots.values():
            yield from root.modules()

    @cached_property
    def module_names(self) -> dict[int, str]:
        """The name of each module, by its `id`. A model with no prefix goes by its class."""
        identities = []
        names = []
        for prefix, root in self.roots.items():
            for path, module in root.named_modules():
                identities.append(id(module))
                names.append((prefix + path).strip(".") or type(module).__name__)
        return dict(zip(identities, plain_names(names), strict=True))

    def buffers(self) -> Tensors:
        """The buffers that no checkpoint holds, such as rotary tables. Others may move as a model trains."""
        names = []
        buffers = []
        for module in self.modules():
            if not module._non_persistent_buffers_set or id(module) not in self.module_names:
                continue
            for name, buffer in module.named_buffers(recurse=False):
                is_unsaved = name in module._non_persistent_buffers_set
                if is_unsaved and buffer.is_floating_point() and is_plain(buffer):
                    names.append(f"{self.module_names[id(module)]}.{name}")
                    buffers.append(buffer)
        return dict(zip(plain_names(names[:_MOST_BUFFERS]), buffers[:_MOST_BUFFERS], strict=True))

    def stored(self, weight: Tensor) -> Tensor:
        """The sharded weight behind one that FSDP has left gathered, and otherwise the weight itself."""
        return self._sharded.get(id(weight), weight)

    def shards(self) -> list[Shard]:
        """This rank's shards of the master weights. Without DeepSpeed, a weight is its own master."""
        if self.engine:
            return find_shards(self.engine.optimizer, self.weights)
        shards = [local_shard(name, weight) for name, weight in self.weights.items()]
        return [shard for shard in shards if shard.length]

    def readable_shards(self) -> list[Shard]:
        """The same as `shards`, but empty where an obstacle hides them."""
        return [] if self.obstacle() else self.shards()

    def obstacle(self) -> str | None:
        """What keeps the master weights from being read as shards of one model, if anything does."""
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

    # How the update can be judged.

    @cached_property
    def has_formula(self) -> bool:
        """Whether the optimizer is plain Adam, AdamW or SGD, whose update the judge works out itself."""
        optimizer_class = type(self.optimizer)
        is_from_torch = optimizer_class in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
        is_named_as_kernel = optimizer_class.__name__ in _ADAM_KERNELS
        is_kernel = is_named_as_kernel and optimizer_class.__module__.startswith("deepspeed.")
        is_variant = any(
            group.get("amsgrad") or group.get("maximize") or not group.get("bias_correction", True)
            for group in self.optimizer.param_groups
        )
        return (is_from_torch or is_kernel) and not is_variant

    @property
    def torch_optimizer(self) -> TorchOptimizer | None:
        """The class of torch.optim that the judge can run. A subclass may compute anything, so it is none."""
        for name in get_args(TorchOptimizer):
            if type(self.optimizer) is getattr(torch.optim, name, None):
                return name
        return None

    @property
    def is_fitted(self) -> bool:
        """Whether the judge can only fit each move to the gradients, as it has no formula for it."""
        return not self.engine and type(self.optimizer) in (torch.optim.LBFGS, ByHand)

    @property
    def has_decayed_masters(self) -> bool:
        """Whether the master weights are rightly a little off the model's own.

        Older releases take a step on zero gradients as they start. Its weight decay reaches only the master
        weights, until the first real update copies them into the model.
        """
        return bool(self.setup.early_steps and self.engine_updates == 0)

    @property
    def loss_scale(self) -> float | Tensor:
        """The engine's loss scale. Under `torch_autocast`, a GradScaler of torch's keeps it."""
        wrapper = getattr(self.engine, "optimizer", None)
        grad_scaler = getattr(wrapper, "torch_autocast_gradscaler", None)
        if grad_scaler:
            return scale_of(grad_scaler)
        scale_owner = getattr(wrapper, "loss_scale_config", wrapper)
        return float(getattr(scale_owner, "cur_scale", 1))

    # What the script has done to the model or the optimizer.

    def trains_other_weights(self) -> bool:
        """Whether the optimizer has come to update a weight that is not among `weights`."""
        # This is asked in every step, so the groups are only searched again when their members have changed.
        identities = list(map(id, self._in_groups()))
        if identities != self._ids_in_groups:
            recorded = set(map(id, self.weights.values()))
            self._ids_in_groups = identities
            self._unrecorded_weights = [weight for weight in self._in_groups() if id(weight) not in recorded]
        return any(map(self._is_trained, self._unrecorded_weights))

    def untrained(self) -> Untrained | None:
        """The first weight that the script has unfrozen, and that gets a gradient but has no optimizer."""
        unfrozen = {name: weight for name, weight in self._frozen_at_first.items() if weight.requires_grad}
        if not unfrozen:
            return None
        groups = [group for optimizer in self._all_optimizers for group in optimizer.param_groups]
        optimized = {id(weight) for group in groups for weight in group["params"]}
        for name, weight in unfrozen.items():
            if weight.grad is not None and id(weight) not in optimized:
                return {"name": plain_name(name), "was_handed_over": id(weight) in self.setup.given_weights}
        return None

    def versions(self) -> list[int]:
        """torch counts each weight's changes in place, such as an Embedding makes for its `max_norm`."""
        return [weight._version for weight in self.weights.values()]

    def has_idle_layers(self) -> bool:
        """Whether evaluation mode switches anything off: dropout, or the statistics of a trained norm."""
        return any(map(_is_switched_off_by_eval, self.modules()))

    def has_step_hooks(self) -> bool:
        return any(getattr(self.optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post"))

    def _trained_in_groups(self) -> list[Any]:
        return list(filter(self._is_trained, self._in_groups()))

    def _is_trained(self, weight: Tensor) -> bool:
        # ZeRO goes on holding a weight that is frozen after it has started, so that one counts too.
        is_updated = weight.requires_grad or self._model_groups_attribute is not None
        # A weight with no elements has nothing to judge. Some models keep one to learn their device.
        return is_updated and shape_of(weight).numel() > 0

    def _in_groups(self) -> list[Any]:
        """The model's weights in all parameter groups. Under a wrapper, the optimizer only has copies."""
        if self._model_groups_attribute:
            return list(chain.from_iterable(getattr(self.engine.optimizer, self._model_groups_attribute)))
        return list(chain.from_iterable(group["params"] for group in self.optimizer.param_groups))

    @cached_property
    def _model_groups_attribute(self) -> str | None:
        wrapper = getattr(self.engine, "optimizer", None)
        return next((name for name in _MODEL_GROUPS_IN_WRAPPER if hasattr(wrapper, name)), None)


class ByHand:
    """Stands in for the optimizer of a script that has none, and updates its weights with lines of its own.

    It has the two attributes that the recorder reads of an optimizer. No call marks such an update, so it is
    found by the weights having moved. The header names the optimizer's class, and so holds this name.
    """

    def __init__(self, weights: list[Tensor]) -> None:
        self.param_groups = [{"params": weights}]
        self.state: dict[Tensor, Any] = {}
        self._remembered: Reading | None = None

    def remember(self) -> None:
        """Takes checksums of the weights after a backward pass, for `has_moved` to compare with."""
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
        weights = [local_part(weight).detach() for weight in self.param_groups[0]["params"]]
        return Reading([weight.view(_INTEGER_OF_SIZE[weight.element_size()]).sum() for weight in weights])


def inner_optimizer(engine: Any) -> Any:
    """The optimizer inside DeepSpeed's ZeRO, fp16 or bf16 wrapper. An engine may have no wrapper."""
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def unwrapped(module: nn.Module) -> nn.Module:
    """The model inside DDP and torch.compile, whose weights have the same names with or without those."""
    attribute = _WRAPPED_IN.get(type(module).__name__)
    return unwrapped(getattr(module, attribute)) if attribute else module


def sharded_by_gathered(fsdp_params: Iterable[Any]) -> dict[int, Any]:
    """Each weight that FSDP2 has sharded, by the `id` of its gathered form.

    FSDP leaves a root module's weights gathered after its forward pass, while the optimizer has the shards.
    """
    return {id(getattr(param, "_unsharded_param", None)): param.sharded_param for param in fsdp_params}


def local_shard(name: str, weight: Any) -> Shard:
    """The elements of a weight that this rank holds without DeepSpeed: its rows under FSDP2, or else all."""
    if local_part(weight) is weight:
        return Shard(name, start=0, length=weight.numel(), holder=weight, offset=0)

    # FSDP2 cuts the rows along the last dimension of its device mesh, and replicates along any before it.
    *outer, last = weight.placements
    is_cut_by_rows = last.is_shard(0) and type(last).__name__ == "Shard"
    if not (is_cut_by_rows and all(placement.is_replicate() for placement in outer)):
        raise CannotFollow("tensor parallelism")
    mesh = weight.device_mesh
    if mesh.size() != place_in_world().world_size:
        raise CannotFollow("FSDP over only some of the ranks")

    sharding_dimension = len(outer)
    rows_per_rank = -(-len(weight) // mesh.size(sharding_dimension))  # This rounds up.
    start = mesh.get_local_rank(sharding_dimension) * rows_per_rank * weight.shape[1:].numel()
    return Shard(name, start=start, length=local_part(weight).numel(), holder=weight, offset=0)


def scale_of(scaler: Any) -> float | Tensor:
    """A GradScaler keeps its scale on the device once it has been used, and `get_scale` would wait for it."""
    scale = getattr(scaler, "_scale", None)
    return scaler.get_scale() if scale is None else scale


def schedule_position(scheduler: Any) -> int | None:
    """A scheduler's count of its steps: DeepSpeed's `last_batch_iteration` or torch's `last_epoch`."""
    position = getattr(scheduler, "last_batch_iteration", getattr(scheduler, "last_epoch", None))
    return position if type(position) is int else None


def scheduled_rate(scheduler: Any) -> float | None:
    """The first learning rate in the scheduler's own optimizer, which may not be the one that is stepped."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    rate = groups[0].get("lr") if groups else None
    # Reading a rate that is kept on the device would wait for it.
    return rate if isinstance(rate, float) else None


def _class_names_in(models: list[nn.Module]) -> set[str]:
    """The base classes count too, since FSDP2 gives a module a new class that inherits from `FSDPModule`."""
    names: set[str] = set()
    for model in models:
        for module in model.modules():
            names.update(base.__name__ for base in type(module).__mro__)
    return names


def _has_trainable_weight(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _is_switched_off_by_eval(module: nn.Module) -> bool:
    if module.training:
        return False
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return module.track_running_stats and _has_trainable_weight(module)
    if isinstance(module, nn.modules.dropout._DropoutNd) and module.p:
        return True
    # Attention layers keep their dropout rate as a number, and call the function.
    rates = [value for name, value in vars(module).items() if "drop" in name and type(value) is float]
    return any(rates)
