"""What each engine can do. No other file tests an engine's name."""

from __future__ import annotations

from dataclasses import dataclass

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
