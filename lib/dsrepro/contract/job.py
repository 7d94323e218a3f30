"""What the ranks are told: a run with every default and name resolved, as plain data."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from dsrepro.system.files import write_json

# A DeepSpeed config, or one section of it. Its keys are DeepSpeed's, so it stays a dict.
Config = dict[str, Any]

# MERGED: (was engines.py) What each engine can do. No other file tests an engine's name.


REFERENCE = "pytorch"
PLAIN_DEEPSPEED = "deepspeed"


@dataclass(frozen=True)
class Abilities:
    module: str
    """In `worker/loop/engines`."""
    deepspeed: bool = False
    distributed: bool = True
    """Otherwise one process stands for all ranks."""
    pipeline_module: str | None = None
    tensor_parallel_module: str | None = None
    sequence_parallel_module: str | None = None
    resumes: bool = False
    shards_weights: bool = False
    """Whether each rank keeps only a part of the weights, whatever the config says."""
    front_end: bool = False
    """Whether another library calls DeepSpeed."""
    trainer: bool = False
    """Whether Hugging Face's Trainer owns the loop."""
    imports: tuple[str, ...] = ()
    """Slow statements that are safe to run before a fork."""


_TRAINER = ("from transformers import Trainer",)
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
    "trainer": Abilities("trainer", trainer=True, imports=_TRAINER),
    "trainer_deepspeed": Abilities(
        "trainer_deepspeed", deepspeed=True, front_end=True, trainer=True, imports=_TRAINER
    ),
}


# MERGED: (was ways.py) How a run may drive backward, and what it may resume from.


# Each with the text by which a release's engine.py shows that it has it.
BACKWARD = {
    "engine": "def backward(",
    "loss": "def scale(",
    "divided": "scale_wrt_gas",
    "twice": "retain_graph",
    "boundary": "def set_gradient_accumulation_boundary(",
    "no_sync": "def no_sync(",
    "coalesced": "def coalesce_grad_reduction(",
}
RESUME_FROM = {
    "checkpoint": "def load_checkpoint(",
    "fp32 export": "zero_to_fp32",
    "16-bit export": "def save_16bit_model(",
    "fewer ranks": "load_universal_checkpoint",
}


# MERGED: (was job.py) What the ranks are told: a run with every default and name resolved, as plain data.


# Keys whose "auto" only a rank can fill in, from the model's hidden size.
SIZED_BY_THE_MODEL = (
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_prefetch_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
)


def sized_by_width(width: int) -> dict[str, int]:
    """What Trainer puts in place of those "auto", for a model of this hidden size."""
    return dict(zip(SIZED_BY_THE_MODEL, (width**2, int(0.9 * width**2), 10 * width), strict=True))


@dataclass(frozen=True)
class Code:
    """A function, with all the source that is needed to define it."""

    name: str
    source: str
    path: str | None = None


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
    optimizer: str
    optimizer_settings: dict[str, Any]
    scheduler: str | None
    scheduler_settings: dict[str, Any]
    loss_scaling: dict[str, Any]

    def batch_keys(self) -> dict[str, int]:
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
    config: dict[str, Any]
    recipe: Recipe
    workload: Code
    options: dict[str, Any]
    files: dict[str, str]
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
    """Trainer's, with every default. The recipe has the batch and the precision."""
    memory: bool = False
    hollow: bool = False
    gpu_gb: float | None = None
    hollow_rank: int = 0
    kernels: str = "ampere"
    trace: int = 0
    """The step from which work is charged to functions, if it is."""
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
        if self.hollow or not self.abilities.distributed:
            return 1
        return self.ranks * self.pipeline_stages * self.tensor_ranks * self.sequence_ranks

    @property
    def zero_stage(self) -> int:
        zero = self.config.get("zero_optimization")
        return zero.get("stage", 0) if isinstance(zero, dict) else int(bool(zero))

    def on_fewer_ranks(self) -> Job:
        config = {key: value for key, value in self.config.items() if key != "train_batch_size"}
        return replace(self, ranks=self.ranks - 1, config=config | self.recipe.batch_keys())

    @property
    def uses_deepspeed(self) -> bool:
        return self.abilities.deepspeed


@dataclass(frozen=True)
class TurnTaking:
    """One arm's place among arms that are timed together."""

    folder: str
    arm: int
    order: list[int]
    processes: list[int]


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
    write_json(folder / "order.json", [asdict(job), asdict(placement)])


def read_order(folder: Path) -> tuple[Job, Placement]:
    job, placement = json.loads((folder / "order.json").read_text())
    if placement["turns"]:
        placement["turns"] = TurnTaking(**placement["turns"])
    return job_from(job), Placement(**placement)


def job_from(values: dict[str, Any]) -> Job:
    parts: dict[str, Any] = {"recipe": Recipe(**values["recipe"]), "workload": Code(**values["workload"])}
    parts |= {key: [Code(**code) for code in values[key]] for key in ("hooks", "reference_hooks")}
    return Job(**values | parts)
