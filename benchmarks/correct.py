"""Draws set-ups that are correct, as far as anyone knows. The scorecard must raise no alarm on them."""

import random
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from dsrepro import Run
from dsrepro.system.cache import cache_folder

WORKLOADS: dict[str, tuple[str, dict[str, Any], int]] = {
    "mlp": ("mlp", {}, 3),
    "wide mlp": ("mlp", {"width": 300, "samples": 2048}, 2),
    **{trait: ("traits", {"trait": trait}, 1) for trait in ("tied", "frozen", "twice-used")},
    **{trait: ("traits", {"trait": trait}, 3) for trait in ("dropout", "BatchNorm")},
    "ResNet with BatchNorm": ("resnet", {"stages": 1, "size": 16}, 2),
    "GPT-2 with dropout": ("transformer", {"dropout": 0.1, "layers": 1}, 2),
    "Llama": ("llama", {"layers": 1}, 2),
}
STAGE = "zero_optimization.stage"
OFFLOAD = "zero_optimization.offload_optimizer"


def draw(seed: int, device: str = "cpu") -> tuple[str, Run]:
    """Every third set-up has several parameter groups, and some of the others have too."""
    chance = random.Random(seed)
    if seed % 3 == 0:
        return "parameter groups", _with_groups(_common(chance, seed, device), chance)
    (kind,) = chance.choices(list(KINDS), list(KINDS.values()))
    return kind.__name__.replace("_", " "), kind(_common(chance, seed, device), chance)


def draw_script(seed: int) -> str:
    """This gives a case for `forked.record_all`. The script has two parameter groups."""
    choose = random.Random(seed).choice
    engine = choose(["ddp", "fsdp", "deepspeed"])
    # FSDP2 has no loss scaler on a CPU.
    precision = choose(["fp32", "bf16"] if engine == "fsdp" else ["fp32", "bf16", "fp16"])
    flags = {
        "engine": engine,
        "precision": precision,
        "stage": choose([1, 2, 3]),
        "drive": choose(["backward", "direct", "boundary", "unmanaged"]),
        "model": choose(["mlp", "relu", "deep", "dropout", "checkpointed"]),
        "optimizer": choose(["AdamW", "Adam", "SGD"]),
        "accumulation": choose([1, 2, 3, 12]),
        "clip": choose([0.0, 0.1, 1.0]),
        "bias_lr": choose([1e-3, 1e-2]),
        "width": choose([64, 600]),
        "steps": choose([8, 40]),
        "seed": seed,
    }
    return " ".join(["loop.py", *(f"--{flag} {value}" for flag, value in flags.items())])


def _with_groups(run: Run, chance: random.Random) -> Run:
    run = chance.choice([own_parts, own_parts, zero_init])(run, chance)
    return run.but(options=dict(run.options) | {"groups": True})


def _common(chance: random.Random, seed: int, device: str) -> Run:
    precision = chance.choice(["fp32", "bf16", "fp16"])
    # Stage 0 has real defects in 16 bits.
    stage = chance.choice([0, 1, 2, 3] if precision == "fp32" else [1, 2, 3])
    adam = {
        "lr": chance.choice([1e-4, 1e-3, 1e-2]),
        "weight_decay": chance.choice([0.0, 0.1]),
        "torch_adam": True,
    }
    optimizers = [
        {"type": "AdamW", "params": adam},
        {"type": "Adam", "params": adam | {"adam_w_mode": False, "betas": [0.9, 0.95]}},
        {"type": "SGD", "params": {"lr": 0.03, "momentum": chance.choice([0.0, 0.9])}},
    ]
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": chance.choice([2, 4, 8]),
        "gradient_accumulation_steps": chance.choice([1, 2, 3, 4, 8]),
        "gradient_clipping": chance.choice([0.0, 0.1, 1.0]),
        "optimizer": chance.choice(optimizers),
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "fp16": {"initial_scale_power": chance.choice([8, 12])},
    }
    if stage and chance.random() < 0.2:
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
    if chance.random() < 0.3:
        config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 3, "warmup_min_lr": 1e-5}}
    run = Run(config=config, precision=precision, device=device)
    return run.but(ranks=chance.choice([1, 2, 2, 3, 4]), seed=seed, steps=4)


def plain_model(run: Run, chance: random.Random) -> Run:
    ((workload, options, _),) = chance.choices(list(WORKLOADS.values()), [w for *_, w in WORKLOADS.values()])
    return run.but(workload=workload, options=options)


def own_parts(run: Run, chance: random.Random) -> Run:
    """A collate function, parameter groups, an optimizer, a scheduler and checkpointing."""
    options = {
        "ragged": chance.random() < 0.5,
        "groups": chance.random() < 0.6,
        "dropout": chance.choice([0.0, 0.1]),
        "optimizer": chance.choice([None, None, "RMSprop", "Adagrad", "AdamW", "SGD"]),
        "scheduler": chance.choice([None, "step", "cosine", "warmup"]),
        "checkpointing": chance.choice([None, None, "reentrant", "non-reentrant", "deepspeed"]),
    }
    replaced = {part: None for part in ("optimizer", "scheduler") if options[part]}
    return run.with_config(replaced, workload="tagger", options=options)


def zero_init(run: Run, chance: random.Random) -> Run:
    run = own_parts(run, chance)
    return run.with_config({STAGE: 3}, options=dict(run.options) | {"zero_init": run.precision})


def pretrained_or_lora(run: Run, chance: random.Random) -> Run:
    options = {
        "pretrained": _saved_llama(),
        "loaded_in": chance.choice(["fp32", run.precision]),
        "lora": chance.choice([0, 4, 4]),
        "checkpointing": chance.choice([None, "reentrant", "non-reentrant"]),
    }
    return run.but(workload="finetune", options=options)


def experts(run: Run, chance: random.Random) -> Run:
    ep_size = chance.choice([size for size in (1, 2, 4) if run.ranks % size == 0])
    options = {"ep_size": ep_size, "top_k": chance.choice([1, 2]), "capacity": chance.choice([1.0, 2.0])}
    # DeepSpeed refuses experts under ZeRO-3.
    stage = min(2, run.full_config()["zero_optimization"]["stage"])
    return run.with_config({STAGE: stage}, workload="moe", options=options)


def uncompiled(training: Any) -> None:
    """DeepSpeed compiles its Muon, which takes a minute for each set of shapes."""
    import torch

    torch.compiler.set_stance("force_eager")


def muon(run: Run, chance: random.Random) -> Run:
    """ZeRO clips the update in place of the gradient, and ZeRO-3 refuses reduce_scatter."""
    params = {"lr": 0.01, "weight_decay": chance.choice([0.0, 0.1]), "torch_adam": True}
    changes: dict[str, Any] = {"optimizer": {"type": "Muon", "params": params}}
    if stage := run.full_config()["zero_optimization"]["stage"]:
        changes |= {"gradient_clipping": 0.0, "zero_optimization.reduce_scatter": stage < 3}
    return run.with_config(changes, workload=chance.choice(["mlp", "tagger"]), hooks=[uncompiled])


def trainer(run: Run, chance: random.Random) -> Run:
    config = run.full_config()
    arguments = {
        "per_device_train_batch_size": config["train_micro_batch_size_per_gpu"],
        "gradient_accumulation_steps": config["gradient_accumulation_steps"],
        "max_grad_norm": config["gradient_clipping"],
        "learning_rate": chance.choice([1e-4, 1e-2]),
        "weight_decay": chance.choice([0.0, 0.1]),
        "lr_scheduler_type": chance.choice(["linear", "cosine", "constant"]),
        "warmup_steps": chance.choice([0, 2]),
        "max_steps": 8,
        "gradient_checkpointing": chance.random() < 0.3,
        "average_tokens_across_devices": chance.random() < 0.7,
    }
    auto = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = {key: value for key, value in run.config.items() if key not in ("optimizer", "scheduler")}
    # Without DeepSpeed, Trainer means autocast by 16 bits.
    over_ddp = run.precision == "fp32" and chance.random() < 0.6
    return run.but(
        config=config | dict.fromkeys(auto, "auto"),
        arguments=arguments,
        engine="trainer" if over_ddp else "trainer_deepspeed",
        workload="causal_lm",
        options={"layers": 1},
    )


def fsdp(run: Run, chance: random.Random) -> Run:
    return chance.choice([own_parts, pretrained_or_lora])(run, chance).but(engine="fsdp")


@cache
def _saved_llama() -> Path:
    import torch

    from dsrepro.workloads.finetune import small_llama

    torch.manual_seed(0)
    small_llama().save_pretrained(folder := cache_folder("downloads") / "scorecard-llama")
    return folder


KINDS: dict[Callable[[Run, random.Random], Run], int] = {
    plain_model: 5,
    own_parts: 3,
    **dict.fromkeys([zero_init, pretrained_or_lora, experts, muon, trainer, fsdp], 2),
}
