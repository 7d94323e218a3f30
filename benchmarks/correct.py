"""Draws set-ups that are correct, as far as anyone knows. The scorecard must raise no alarm on them."""

import random
from typing import Any

from dsrepro import Run

WORKLOADS: dict[str, tuple[str, dict[str, Any], int]] = {
    "mlp": ("mlp", {}, 3),
    "wide mlp": ("mlp", {"width": 300, "samples": 2048}, 2),
    **{trait: ("traits", {"trait": trait}, 1) for trait in ("tied", "frozen", "twice-used")},
    **{trait: ("traits", {"trait": trait}, 3) for trait in ("dropout", "BatchNorm")},
    "ResNet with BatchNorm": ("resnet", {"stages": 1, "size": 16}, 2),
    "GPT-2 with dropout": ("transformer", {"dropout": 0.1, "layers": 1}, 2),
    "Llama": ("llama", {"layers": 1}, 2),
}


def draw(seed: int, device: str = "cpu") -> tuple[str, Run]:
    chance = random.Random(seed)
    (name,) = chance.choices(list(WORKLOADS), [weight for *_, weight in WORKLOADS.values()])
    workload, options, _ = WORKLOADS[name]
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
    run = Run(config=config, workload=workload, options=options, precision=precision, device=device)
    return name, run.but(ranks=chance.choice([1, 2, 2, 3, 4]), seed=seed, steps=4)
