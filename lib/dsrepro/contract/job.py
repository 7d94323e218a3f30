"""What are the ranks told to do?

A `Job` is a `Run` with every default and name resolved, as plain data. It holds all that can change the
result, and a `Placement` holds the rest: where the job runs and for how long. The caller writes both to
`order.json` in the run's folder, and the servers and ranks read them from there.

The tables of what each engine can do, and of the ways to drive backward and to resume, are here too, since
both the caller and the ranks go by them. `docs/api.md` explains the fields that a `Job` shares with a `Run`.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from dsrepro.system.files import write_json

# A DeepSpeed config, or one section of it. Its keys are DeepSpeed's, so it stays a dict.
Config = dict[str, Any]


# These two engines are named elsewhere. The others are told apart by their `Abilities`.
REFERENCE = "pytorch"
PLAIN_DEEPSPEED = "deepspeed"

# These are the ways in which a run may drive backward, and what it may resume from. Each has the text by
# which a release's runtime/engine.py shows that it offers that way.
BACKWARD_WAYS = {
    "engine": "def backward(",
    "loss": "def scale(",
    "divided": "scale_wrt_gas",
    "twice": "retain_graph",
    "boundary": "def set_gradient_accumulation_boundary(",
    "no_sync": "def no_sync(",
    "coalesced": "def coalesce_grad_reduction(",
}
RESUME_WAYS = {
    "checkpoint": "def load_checkpoint(",
    "fp32 export": "zero_to_fp32",
    "16-bit export": "def save_16bit_model(",
    "fewer ranks": "load_universal_checkpoint",
}


# Only a rank can fill in "auto" for these keys, since it depends on the model's hidden size.
SIZED_BY_THE_MODEL = (
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_prefetch_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
)


@dataclass(frozen=True)
class Abilities:
    """What one engine can do. Code asks this, and does not test the engine's name."""

    module: str
    """The file in `worker/loop/engines` that builds it."""
    deepspeed: bool = False
    distributed: bool = True
    """Whether each rank is a process. Otherwise one process stands for all ranks."""
    pipeline_module: str | None = None
    """This and the next two take the place of `module`, if the engine has that kind of parallelism."""
    tensor_parallel_module: str | None = None
    sequence_parallel_module: str | None = None
    resumes: bool = False
    """Whether it takes `resume_at`."""
    shards_weights: bool = False
    """Whether each rank keeps only a part of the weights, whatever the config says."""
    front_end: bool = False
    """Whether another library calls DeepSpeed."""
    trainer: bool = False
    """Whether Hugging Face's Trainer owns the loop."""
    imports: tuple[str, ...] = ()
    """Slow statements that are safe to run before a fork."""


_TRAINER_IMPORTS = ("from transformers import Trainer",)
ENGINES = {
    REFERENCE: Abilities("reference", distributed=False, pipeline_module="reference", resumes=True),
    "ddp": Abilities("ddp"),
    "fsdp": Abilities("fsdp", shards_weights=True, imports=("import torch.distributed.fsdp",)),
    PLAIN_DEEPSPEED: Abilities(
        "deepspeed",
        deepspeed=True,
        pipeline_module="pipeline",
        tensor_parallel_module="tensor_parallel",
        sequence_parallel_module="sequence_parallel",
        resumes=True,
    ),
    "accelerate": Abilities(
        "accelerate",
        deepspeed=True,
        front_end=True,
        imports=("import accelerate", "import transformers.integrations.deepspeed"),
    ),
    "trainer": Abilities("trainer", trainer=True, imports=_TRAINER_IMPORTS),
    "trainer_deepspeed": Abilities(
        "trainer_deepspeed", deepspeed=True, front_end=True, trainer=True, imports=_TRAINER_IMPORTS
    ),
}


@dataclass(frozen=True)
class Code:
    """A function, with all the source that is needed to define it."""

    name: str
    source: str
    path: str | None = None
    """The file that the source is from, if it is from one."""


@dataclass(frozen=True)
class Recipe:
    """What a DeepSpeed config asks for, in plain PyTorch's terms."""

    micro_batch: int
    accumulation: int
    precision: str
    accumulation_precision: str
    communication_precision: str
    buffer_precision: str | None
    clipping: float
    """The limit on the gradient norm, or 0 for none."""
    optimizer: str
    optimizer_settings: dict[str, Any]
    """The keyword arguments of the optimizer in plain PyTorch."""
    scheduler: str | None
    scheduler_settings: Config
    loss_scaling: Config
    """The loss scale's keys from the config's fp16 section. It is empty in other precisions."""

    def batch_keys(self) -> dict[str, int]:
        """Gives the config keys that fix the batch, on any number of ranks."""
        return {
            "train_micro_batch_size_per_gpu": self.micro_batch,
            "gradient_accumulation_steps": self.accumulation,
        }


@dataclass(frozen=True)
class Job:
    """Everything about one run that can change its result."""

    engine: str
    ranks: int
    """How many ranks share the data. Each is a whole pipeline, if there are stages."""
    pipeline_stages: int
    device: str
    config: Config
    recipe: Recipe
    workload: Code
    options: dict[str, Any]
    files: dict[str, str]
    """Those of the workload's options that are paths."""
    hooks: list[Code]
    reference_hooks: list[Code]
    steps: int
    epochs: int | None
    eval_every: int | None
    seed: int
    replay: int
    noise: int
    count: bool
    resume_at: int | None = None
    script: str | None = None
    """A program for each rank to run, in place of the training loop."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Trainer's arguments, with every default. The batch and the precision are in the recipe."""
    memory: bool = False
    hollow: bool = False
    gpu_gb: float | None = None
    hollow_rank: int = 0
    kernels: str = "ampere"
    trace: int = 0
    """The step from which work is charged to functions, or 0 for none."""
    coverage: bool = False
    fingerprints: bool = False
    streams: bool = False
    tensor_ranks: int = 1
    """Tensor parallelism spreads each of the `ranks` over this many processes."""
    sequence_ranks: int = 1
    """Sequence parallelism does the same."""
    backward: str = "engine"
    resume_from: str = "checkpoint"
    prelude: str = ""
    """This source repeats what the caller changed in imported modules. It runs before the workload."""

    @property
    def abilities(self) -> Abilities:
        return ENGINES[self.engine]

    @property
    def processes(self) -> int:
        """How many processes are really started."""
        if self.hollow or not self.abilities.distributed:
            return 1
        return self.ranks * self.pipeline_stages * self.tensor_ranks * self.sequence_ranks

    @property
    def zero_stage(self) -> int:
        zero = self.config.get("zero_optimization")
        if isinstance(zero, dict):
            return zero.get("stage", 0)
        return int(bool(zero))  # In DeepSpeed's oldest form, `"zero_optimization": true` means stage 1.

    @property
    def uses_deepspeed(self) -> bool:
        return self.abilities.deepspeed

    def on_fewer_ranks(self) -> Job:
        """Gives the job on one rank fewer. The global batch would no longer divide, so it is left implied."""
        config = {key: value for key, value in self.config.items() if key != "train_batch_size"}
        return replace(self, ranks=self.ranks - 1, config=config | self.recipe.batch_keys())


@dataclass(frozen=True)
class TurnTaking:
    """One arm's place among arms that are timed together."""

    folder: str
    """It holds the named pipes through which the arms pass the turn on."""
    arm: int
    order: list[int]
    """Which arm steps in each turn."""
    processes: list[int]
    """How many processes each arm has."""


@dataclass(frozen=True)
class Placement:
    """Where and for how long a job runs."""

    cwd: str
    import_path: list[str]
    time_limit: float
    gpus: list[str] = field(default_factory=list)
    turns: TurnTaking | None = None
    nodes: list[list[str]] = field(default_factory=list)
    """Commands that start the job's nodes. With none, it runs on this machine."""
    node_count: int = 1


def write_order(folder: Path, job: Job, placement: Placement) -> None:
    """Leaves the job and its placement in the run's folder."""
    write_json(folder / "order.json", [asdict(job), asdict(placement)])


def read_order(folder: Path) -> tuple[Job, Placement]:
    """Reads back what `write_order` left."""
    job, placement = json.loads((folder / "order.json").read_text())
    if placement["turns"]:
        placement["turns"] = TurnTaking(**placement["turns"])
    return job_from_json(job), Placement(**placement)


def job_from_json(values: dict[str, Any]) -> Job:
    """Undoes `asdict`, for a job that was read from JSON."""
    fields = dict(values)
    fields["recipe"] = Recipe(**values["recipe"])
    fields["workload"] = Code(**values["workload"])
    for key in ("hooks", "reference_hooks"):
        fields[key] = [Code(**code) for code in values[key]]
    return Job(**fields)


def sized_by_width(width: int) -> dict[str, int]:
    """Gives what Trainer fills in for each key of `SIZED_BY_THE_MODEL`, for a model of this hidden size."""
    reduce_bucket = width**2
    prefetch_bucket = int(0.9 * width**2)
    persistence_threshold = 10 * width
    return dict(zip(SIZED_BY_THE_MODEL, (reduce_bucket, prefetch_bucket, persistence_threshold), strict=True))
