"""`Run`: one training run, as a frozen value.

A `Run` checks all its fields as it is made, so bad input is refused with a sentence before any process
starts. Verbs such as `check` and `shrink` derive the runs that they need with `but` and `with_config`, and
`launch/` turns each into the `Job` that the ranks are given.
"""

from __future__ import annotations

import copy
import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsrepro.config.arguments import TrainerConfig, follow_config_changes, join
from dsrepro.config.keys import SEQUENCE_RANKS, TENSOR_RANKS, assign, ranks_for, read_numbers
from dsrepro.config.recipe import PRECISIONS, read_recipe, with_precision
from dsrepro.contract.job import BACKWARD_WAYS, ENGINES, PLAIN_DEEPSPEED, RESUME_WAYS, Abilities, Config
from dsrepro.contract.memory import KERNELS
from dsrepro.system.errors import BadInput, unknown
from dsrepro.system.explained import Explained
from dsrepro.values.mirrors import Mirror
from dsrepro.values.release_name import normal_release, short_name

DEVICES = ("auto", "cpu", "cuda")
MAX_RANKS = 256
# A hollow run is one process, which stands in for the other ranks.
MAX_HOLLOW_RANKS = 1024
# These fields are whole numbers, and this is the least that each may be.
_SMALLEST = {
    "ranks": 1,
    "pipeline_stages": 1,
    "steps": 1,
    "epochs": 1,
    "eval_every": 1,
    "resume_at": 1,
    "seed": 0,
    "replay": 0,
    "noise": 0,
    "trace": 0,
    "hollow_rank": 0,
}

Function = str | Callable[..., Any]
"""A workload or a hook, given as the function itself or by name."""


class Frozen(Mapping[str, Any]):
    """A read-only, hashable copy of nested settings."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = copy.deepcopy(dict(settings))

    def __getitem__(self, key: str) -> Any:
        return copy.deepcopy(self._settings[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def __len__(self) -> int:
        return len(self._settings)

    def __hash__(self) -> int:
        # The values may be dicts and lists, so only the keys are hashed.
        return hash(frozenset(self._settings))

    def __repr__(self) -> str:
        return repr(self._settings)


@dataclass(frozen=True, kw_only=True)
class Run(Explained):
    """One training run, as a frozen value. `train` runs it, and `check` holds it against plain PyTorch.

    Attributes:
        config: A DeepSpeed config. Every engine follows it.
        workload: The model and data: a built-in name such as "mlp", "FILE.py:FUNCTION", or a function.
        options: The workload's keyword arguments.
        engine: What trains it, such as "deepspeed", "pytorch", "ddp", "fsdp" or "trainer".
        arguments: Keywords of Trainer's TrainingArguments. Every engine follows them.
        release: Another DeepSpeed, as a version, a checkout's folder or FOLDER@COMMIT.
        python: Another interpreter, with its own torch and packages.
        ranks: The number of processes, each of which has a GPU or stands in for one.
        pipeline_stages: Splits an nn.Sequential over so many of the ranks.
        device: "auto", "cpu" or "cuda".
        precision: "fp32", "bf16" or "fp16". None takes the config's.
        steps, epochs: The length, in optimizer steps unless epochs is given.
        eval_every: Steps between evaluations. None evaluates after each epoch, or at the end.
        seed: Decides the weights, the order of samples and every random draw.
        hooks: Functions that change the run. Each is called in every rank.
        resume_at: Saves after this step, and goes on from there in new processes.
        resume_from: "checkpoint", "fp32 export", "16-bit export" or "fewer ranks".
        backward: How the script drives DeepSpeed's backward pass.
        time_limit: Seconds, after which the run is ended.
        count: Counts operator calls, bytes and collectives.
        memory: Follows every tensor, to say where memory goes.
        replay: How many steps are compared with plain PyTorch. `check` sets it.
        reference_hooks: Hooks for the plain PyTorch that those steps are compared with.
        noise: Seeds a change in plain PyTorch's rounding. `measure_noise` sets it.
        streams: Simulates a GPU's streams, to find races. `check` sets it.
        fingerprints: Sums the weights around each step, to compare two runs. `check` sets it.
        hollow, hollow_rank: Runs as that one rank, on tensors with no values. `memory` sets them.
        gpu_gb, kernels: The size of the GPU, and its choice of attention kernels. `memory` sets them.
        trace: The first step whose work is charged to functions. `attribute_time` sets it.
        coverage: Notes which of DeepSpeed's lines run. `bisect` sets it.
        but: This run with some fields replaced, as in but(ranks=4).
        with_config: This run with config keys set by dotted name (None removes one), and fields replaced.
        full_config: The config with `precision` and what the `arguments` decide written into it.
    """

    config: Mapping[str, Any]
    workload: Function = "mlp"
    options: Mapping[str, Any] = field(default_factory=dict)
    engine: str = "deepspeed"
    release: str | None = None
    python: str | None = None
    ranks: int = 1
    pipeline_stages: int = 1
    device: str = "auto"
    precision: str | None = None
    steps: int = 24
    epochs: int | None = None
    eval_every: int | None = None
    seed: int = 0
    hooks: Sequence[Function] = ()
    replay: int = 0
    reference_hooks: Sequence[Function | Mirror] = ()
    noise: int = 0
    count: bool = False
    resume_at: int | None = None
    trace: int = 0
    time_limit: float = 1800
    arguments: Mapping[str, Any] = field(default_factory=dict)
    memory: bool = False
    hollow: bool = False
    gpu_gb: float | None = None
    coverage: bool = False
    fingerprints: bool = False
    streams: bool = False
    backward: str = "engine"
    resume_from: str = "checkpoint"
    hollow_rank: int = 0
    kernels: str = "ampere"

    def __post_init__(self) -> None:
        self._normalize_fields()
        self._check_choices()
        self._check_combinations()
        self._check_numbers()
        self._check_parallelism()
        self._check_stops()
        self._check_backward_and_resuming()
        # This is called only for its errors, so that a bad config is refused here and not in a rank.
        read_recipe(self.full_config(), self.batch_ranks)

    @property
    def saved_by(self) -> str:
        """The name of the function or script that writes the weights that the run resumes from."""
        if self.resume_from == "fp32 export":
            return "zero_to_fp32.py"
        if self.resume_from == "16-bit export":
            return "save_16bit_model"
        return "save_checkpoint" if self.abilities.deepspeed else "torch.save"

    @property
    def abilities(self) -> Abilities:
        """What this run's engine can do."""
        return ENGINES[self.engine]

    @property
    def data_ranks(self) -> int:
        """How many whole copies of the model share each batch."""
        return self.batch_ranks // self.tensor_ranks

    @property
    def batch_ranks(self) -> int:
        """The ranks that DeepSpeed divides train_batch_size by. Each tensor-parallel rank counts in it."""
        return self.ranks // self.pipeline_stages // self.sequence_ranks

    @property
    def tensor_ranks(self) -> int:
        """Tensor parallelism spreads each copy of the model over this many ranks."""
        if self.hollow or self.pipeline_stages > 1 or not self.abilities.tensor_parallel_module:
            return 1
        return ranks_for(dict(self.config), TENSOR_RANKS)

    @property
    def sequence_ranks(self) -> int:
        """Sequence parallelism spreads each sample over this many ranks."""
        if self.hollow or self.pipeline_stages > 1 or not self.abilities.sequence_parallel_module:
            return 1
        return ranks_for(dict(self.config), SEQUENCE_RANKS)

    def but(self, **changes: Any) -> Run:
        """This run with some fields replaced."""
        names = [spec.name for spec in dataclasses.fields(self)]
        for name in changes.keys() - set(names):
            raise unknown("field", name, names)
        return dataclasses.replace(self, **changes)

    def with_config(self, changes: Mapping[str, Any], **fields: Any) -> Run:
        """This run with config keys set by dotted name (None removes one), and fields replaced.

        An argument of Trainer's that stands for a changed key changes with it.
        """
        config = dict(self.config)
        for dotted, value in changes.items():
            assign(config, dotted, value)
        fields.setdefault("arguments", follow_config_changes(self.arguments, dict(self.config), config))
        return self.but(config=config, **fields)

    def full_config(self) -> Config:
        """The config with `precision` and what the `arguments` decide written into it."""
        return self.joined().config

    def joined(self) -> TrainerConfig:
        """Combines the config with `precision` and Trainer's `arguments`, which fill in its "auto" values."""
        # The round trip through JSON gives plain copies, as a rank would read them.
        config, arguments = json.loads(json.dumps([dict(self.config), dict(self.arguments)]))
        if self.precision:
            config = with_precision(config, self.precision)
            arguments |= {name: self.precision == name for name in ("bf16", "fp16")}
        if not self.arguments:
            return TrainerConfig(config)
        trainer_alone = self.abilities.trainer and not self.abilities.deepspeed
        steps = None if self.epochs else self.steps
        return join(config, arguments, self.batch_ranks, steps, trainer_alone)

    def _normalize_fields(self) -> None:
        """Copies what the caller could still change, and gives each value one spelling."""
        # The dataclass is frozen, so its own `__setattr__` would refuse these.
        for name in ("config", "options", "arguments"):
            object.__setattr__(self, name, _freeze_settings(name, getattr(self, name)))
        config = dict(self.config)
        read_numbers(config)
        object.__setattr__(self, "config", Frozen(config))
        for name in ("hooks", "reference_hooks"):
            hooks = getattr(self, name)
            if not isinstance(hooks, list | tuple):
                raise BadInput(f"{name} takes a list of functions, such as {name}=[my_hook].")
            object.__setattr__(self, name, tuple(hooks))
        if self.release is not None:
            object.__setattr__(self, "release", normal_release(self.release))
        if self.python is not None:
            object.__setattr__(self, "python", _find_interpreter(self.python))

    def _check_choices(self) -> None:
        if not isinstance(self.engine, str) or self.engine not in ENGINES:
            raise unknown("engine", self.engine, ENGINES)
        if self.device not in DEVICES:
            raise unknown("device", self.device, DEVICES)
        if self.precision not in (None, *PRECISIONS):
            raise unknown("precision", self.precision, PRECISIONS)
        if self.kernels not in KERNELS:
            raise unknown("kernels", self.kernels, KERNELS)
        for name in ("count", "memory", "hollow", "coverage", "fingerprints", "streams"):
            if type(getattr(self, name)) is not bool:
                raise BadInput(f"{name} is True or False, not {getattr(self, name)!r}.")

    def _check_combinations(self) -> None:
        """Refuses ways of measuring that would disturb each other, or that the engine cannot serve."""
        if self.replay and (self.memory or self.hollow):
            raise BadInput("Replay needs real numbers and memory of its own, so leave out memory and hollow.")
        if self.hollow and (self.pipeline_stages != 1 or self.resume_at or self.device == "cuda"):
            raise BadInput("A hollow run is on the CPU, has no pipeline stages and cannot be resumed.")
        if self.abilities.trainer and self.count:
            raise BadInput("Trainer's loop runs in a thread of its own, where operators cannot be counted.")
        if self.arguments and self.pipeline_stages != 1:
            raise BadInput("Trainer has no pipeline, so a run with arguments has one stage.")
        if self.count and self.replay:
            raise BadInput("Replay's own work would be counted, so use count and replay in separate runs.")
        if self.trace and (self.count or self.replay or self.resume_at):
            raise BadInput("A run with trace cannot also have count, replay or resume_at.")
        if self.streams and (self.replay or self.memory or self.hollow or self.count or self.trace):
            raise BadInput("A run with streams cannot also have replay, memory, hollow, count or trace.")
        if self.streams and (self.engine != PLAIN_DEEPSPEED or self.device != "cpu"):
            raise BadInput("A run with streams needs engine='deepspeed' and device='cpu'.")
        if self.noise and self.abilities.distributed:
            raise BadInput("Noise is measured on the reference: use engine='pytorch' with noise.")

    def _check_numbers(self) -> None:
        for name, smallest in _SMALLEST.items():
            value = getattr(self, name)
            if value is None and name in ("epochs", "eval_every", "resume_at"):
                continue
            # `isinstance` would let True pass for 1.
            if type(value) is not int or not smallest <= value < 2**31:
                raise BadInput(f"{name} must be a whole number from {smallest} to 2**31, not {value!r}.")
        most_ranks = MAX_HOLLOW_RANKS if self.hollow else MAX_RANKS
        if self.ranks > most_ranks:
            raise BadInput(f"ranks is {self.ranks}; the limit is {most_ranks}.")
        if self.hollow_rank >= self.ranks:
            raise BadInput(f"hollow_rank is {self.hollow_rank}, and must be under ranks, {self.ranks}.")
        if self.gpu_gb is not None and (type(self.gpu_gb) not in (int, float) or not 0 < self.gpu_gb < 1e6):
            raise BadInput(f"gpu_gb must be a positive number of GiB, not {self.gpu_gb!r}.")

    def _check_parallelism(self) -> None:
        if self.ranks % self.pipeline_stages:
            raise BadInput(
                f"ranks is {self.ranks}, and must be a multiple of {self.pipeline_stages} pipeline stages."
            )
        for key, size in (("autotp_size", self.tensor_ranks), (SEQUENCE_RANKS, self.sequence_ranks)):
            if self.ranks % size:
                raise BadInput(f"ranks is {self.ranks}, and must be a multiple of {key} {size}.")
        if self.tensor_ranks > 1 and self.sequence_ranks > 1:
            raise BadInput(f"dsrepro runs either autotp_size or {SEQUENCE_RANKS}, and the config has both.")
        if self.pipeline_stages > 1 and not self.abilities.pipeline_module:
            raise BadInput(f"The {self.engine} engine has no pipeline. Use engine='deepspeed'.")

    def _check_stops(self) -> None:
        """Checks where the run is cut short: by saving and resuming, or by its time limit."""
        if self.resume_at and not self.abilities.resumes:
            raise BadInput(f"The {self.engine} engine cannot be resumed here. Use engine='deepspeed'.")
        if self.resume_at and not self.epochs and self.resume_at >= self.steps:
            raise BadInput(
                f"resume_at is {self.resume_at}, which leaves none of {self.steps} steps to resume."
            )
        if type(self.time_limit) not in (int, float) or not 0 < self.time_limit < 1e9:
            raise BadInput(f"time_limit must be a positive number of seconds, not {self.time_limit!r}.")

    def _check_backward_and_resuming(self) -> None:
        for name, choices in (("backward", BACKWARD_WAYS), ("resume_from", RESUME_WAYS)):
            choice = getattr(self, name)
            if not isinstance(choice, str) or choice not in choices:
                raise unknown(f"{name}:", choice, choices)
        is_driven_for_us = self.abilities.front_end or self.pipeline_stages > 1
        if self.backward != "engine" and self.abilities.deepspeed and is_driven_for_us:
            raise BadInput("A pipeline, accelerate and Trainer drive backward themselves, so leave it out.")
        if self.backward != "engine" and self.config.get("managed_gradient_accumulation") is False:
            raise BadInput("Without managed_gradient_accumulation, backward can only be 'engine'.")
        if self.resume_at and self.resume_from != "checkpoint" and self.pipeline_stages > 1:
            raise BadInput("A pipeline resumes only from a checkpoint.")
        if self.resume_at and self.resume_from == "fewer ranks" and self.ranks == 1:
            raise BadInput("To resume from fewer ranks, a run needs at least 2.")

    def _repr_html_(self) -> str:
        from dsrepro.system.tables import pairs_html

        values = {spec.name: _shown(getattr(self, spec.name)) for spec in dataclasses.fields(self)}
        # A page may be published, so paths are cut down to their last part.
        values["options"] = {
            key: option.name if isinstance(option, Path) else option for key, option in self.options.items()
        }
        values["release"] = short_name(self.release) if self.release else None
        return pairs_html({name: value for name, value in values.items() if value not in (None, "", {})})


def _shown(value: Any) -> Any:
    """Shows a function by its name, and a tuple of hooks as a list of names."""
    if isinstance(value, tuple):
        return ", ".join(map(_shown, value))
    return getattr(value, "__name__", value)


def _find_interpreter(python: Any) -> str:
    """Returns the absolute path of an interpreter that was given by its name, path or environment.

    Links are not followed: an environment's python is one, and its place decides which packages it sees.
    """
    if isinstance(python, str | os.PathLike):
        given = os.path.expanduser(python)  # noqa: PTH111
        if "\0" not in given:
            executable = shutil.which(given) or shutil.which(f"{given}/bin/python")
            if executable:
                return str(Path(executable).absolute())
    raise BadInput(f"python is {str(python)!r:.80}, which is not an interpreter or an environment's folder.")


def _freeze_settings(name: str, settings: Any) -> Frozen:
    """Copies the field `name`. It is sent to the ranks as JSON, though a workload's option may be a path."""
    if not isinstance(settings, Mapping):
        raise BadInput(f"{name} must be a dict, not {type(settings).__name__}.")
    for key, value in settings.items():
        if name == "options" and isinstance(value, Path):
            continue
        try:
            json.dumps({key: value}, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise BadInput(f"{name}[{key!r}] must be a plain JSON value: {error}.") from None
    return Frozen(settings)
