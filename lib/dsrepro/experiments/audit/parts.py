"""What an audit varies: a config, a training script's habits, how it is saved, and the 16-bit optimizer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

from dsrepro.contract.ways import BACKWARD, RESUME_FROM
from dsrepro.experiments.audit.pairs import Combinations, Levels
from dsrepro.launch.planning import plan
from dsrepro.system.files import holds
from dsrepro.values.run import Run

CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "steps_per_print": 1000,
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
}
# A decay shows updates that should not happen.
_DECAYED = {"lr": 0.01, "weight_decay": 0.1}
OPTIMIZERS = {
    "AdamW": {"type": "AdamW", "params": _DECAYED | {"torch_adam": True}},
    "Adam": {"type": "Adam", "params": _DECAYED | {"torch_adam": True, "adam_w_mode": False}},
    "SGD": {"type": "SGD", "params": _DECAYED | {"momentum": 0.9}},
    "kernel": {"type": "AdamW", "params": _DECAYED | {"torch_adam": False}},
    "Muon": {"type": "Muon", "params": _DECAYED | {"torch_adam": True}},
}
# Smaller than the model's matrices, and no multiple of any.
_SMALL_BUCKETS = {
    "reduce_bucket_size": 300,
    "allgather_bucket_size": 240,
    "sub_group_size": 700,
    "stage3_param_persistence_threshold": 0,
    "stage3_prefetch_bucket_size": 300,
    "stage3_max_live_parameters": 1000,
}
_REDUCTIONS: dict[str, dict[str, bool]] = {
    "default": {},
    "not contiguous": {"contiguous_gradients": False},
    "allreduce": {"reduce_scatter": False},
    "round robin": {"round_robin_gradients": True},
}
_FRONT_ENDS = {"accelerate": "accelerate", "Trainer": "trainer_deepspeed"}
# Several settings together choose each of these, so pairs of those settings would not try its own code.
_WRAPPERS = {
    "fp16 without ZeRO": ("fp16", [0]),
    "bf16 without ZeRO": ("bf16", [0]),
    "bf16 pipeline": ("bf16", [0]),
    "fp32 accumulation": ("bf16", [1, 2, 3]),
}
# The text by which a release's engine.py shows that it has a level.
_NEEDS = {
    **BACKWARD,
    **RESUME_FROM,
    "unmanaged": "managed_gradient_accumulation",
    "Muon": "MUON",
    "MoE": "MoE",
    "fp32 accumulation": "gradient_accumulation_dtype",
}


@dataclass
class Part:
    name: str
    factors: dict[str, list[Any]]
    supported: Callable[[Levels], bool]
    run_for: Callable[[Levels], Run]
    is_shrinkable: bool = False
    """Whether `shrink` can write a script for its model."""

    @cached_property
    def combinations(self) -> Combinations:
        return Combinations(self.factors, self.supported)

    @property
    def plainest(self) -> Levels:
        return {name: levels[0] for name, levels in self.factors.items()}


def parts_of(
    usual: Run,
    stages: Sequence[int] = (0, 1, 2, 3),
    precisions: Sequence[str] = ("fp32", "bf16", "fp16"),
    rank_counts: Sequence[int] = (1, 2, 3),
    kernels: bool = False,
    base: str | None = None,
    scripts: bool = True,
) -> list[Part]:
    """Without the levels that `usual`'s release or the base lacks."""
    ranks = sorted(set(rank_counts))
    common: dict[str, list[Any]] = {
        "stage": sorted(set(stages)),
        "precision": sorted(set(precisions), reverse=True),
    }
    config: dict[str, list[Any]] = {
        "accum.": [1, 4],
        "clipping": [0.0, 0.05],
        "offload": ["none", "optimizer", "both"],
        "optimizer": ["AdamW", "Adam", "SGD", *(["kernel"] if kernels else [])],
        "scheduler": ["none", "warm-up", "decay", "cosine"],
        "resume": ["no", "yes"],
        "ranks": [*ranks, "pipeline"],
        "model": ["plain", "tied", "frozen", "unused", "twice-used"],
    }
    script: dict[str, list[Any]] = {
        "ranks": [count for count in ranks if count > 1] or ranks,
        "offload": ["none", "optimizer"],
        "optimizer": ["AdamW", "Muon"],
        "buckets": ["default", "small"],
        "model": ["plain", "LoRA", "zero.Init", "MoE"],
        "groups": [1, 2],
    }
    loop = {
        "ranks": script["ranks"][:1],
        "loop": [*BACKWARD, "unmanaged", *_FRONT_ENDS],
        "accum.": [1, 3],
        "clipping": [0.0, 0.05],
        "reduction": list(_REDUCTIONS),
        "checkpointing": ["none", "reentrant", "non-reentrant", "deepspeed"],
        "returns": ["tensor", "tuple", "dict", "dataclass"],
        "passes": [1, 2],
    }
    saving = {"resume": list(RESUME_FROM)}
    wrapping = {"ranks": script["ranks"][:1], "wrapper": list(_WRAPPERS)}
    wrapping |= {factor: config[factor] for factor in ("accum.", "clipping", "resume")}
    sources = [
        each.environment.deepspeed
        for each in plan([("", usual), ("", usual.but(release=base or usual.release))])
    ]

    def is_offered(level: Any) -> bool:
        engines = [source / "runtime/engine.py" for source in sources if source]
        return level not in _NEEDS or all(holds(engine, _NEEDS[level]) for engine in engines)

    def part(name: str, factors: dict[str, Any], supported: Any, run_for: Any) -> Part:
        offered = {factor: list(filter(is_offered, levels)) for factor, levels in (common | factors).items()}
        return Part(name, offered, supported, partial(run_for, usual), run_for is not _script_run)

    of_scripts = [
        part("Training loop", script | loop, _script_is_supported, _script_run),
        part("Saving and loading", script | saving, _script_is_supported, _script_run),
    ]
    has_a_sound_engine = any(stages) or "fp32" in precisions
    wrappers = part("16-bit optimizer", wrapping, _wrapper_is_supported, _wrapper_run)
    has_a_wrapper = any(
        _wrapper_is_supported({"wrapper": wrapper, "stage": stage, "precision": precision})
        for wrapper, stage, precision in product(wrappers.factors["wrapper"], stages, precisions)
    )
    return [
        part("Config", config, _config_is_supported, _config_run),
        *(of_scripts if scripts and has_a_sound_engine else []),
        *([wrappers] if has_a_wrapper else []),
    ]


def _config_is_supported(setup: Levels) -> bool:
    if setup["stage"] < {"none": 0, "optimizer": 1, "both": 3}[setup["offload"]]:
        return False
    return setup["ranks"] != "pipeline" or (
        setup["stage"] <= 1 and setup["offload"] == "none" and setup["model"] not in ("tied", "twice-used")
    )


def _wrapper_is_supported(setup: Levels) -> bool:
    precision, stages = _WRAPPERS[setup["wrapper"]]
    return setup["precision"] == precision and setup["stage"] in stages


def _script_is_supported(setup: Levels) -> bool:
    stage, model, loop, resume = setup["stage"], setup["model"], setup.get("loop"), setup.get("resume")
    is_muon = setup["optimizer"] == "Muon"
    refused = [
        # The config's part has stage 0 in 16 bits, whose own faults would hide all else.
        stage == 0 and (setup["precision"] != "fp32" or setup["offload"] != "none"),
        model == "zero.Init" and stage != 3,
        model == "MoE" and stage == 3,
        loop == "no_sync" and stage >= 2,
        loop in ("loss", "coalesced") and stage == 0,
        model == "MoE" and stage > 0 and setup.get("reduction") in ("not contiguous", "allreduce"),
        loop == "Trainer" and setup["groups"] == 2,
        is_muon and stage == 3 and setup.get("reduction", "allreduce") != "allreduce",
        resume == "fp32 export" and stage == 0,
        resume == "fewer ranks" and (setup["ranks"] == 1 or (is_muon and stage > 0)),
        # Neither export gathers the experts, and they cannot be spread over one rank fewer.
        model == "MoE" and resume not in (None, "checkpoint"),
    ]
    return not any(refused)


def _keys_of(setup: Levels) -> dict[str, Any]:
    to_host = {"device": "cpu"}
    return {
        "zero_optimization.stage": setup["stage"],
        "zero_optimization.offload_optimizer": None if setup["offload"] == "none" else to_host,
        "zero_optimization.offload_param": to_host if setup["offload"] == "both" else None,
        "gradient_accumulation_steps": setup.get("accum.", 1),
        "gradient_clipping": setup.get("clipping", 0.0),
        "optimizer": OPTIMIZERS[setup["optimizer"]],
        "fp16": {"initial_scale_power": 10},
    }


def _config_run(usual: Run, setup: Levels) -> Run:
    warm_up = {"warmup_num_steps": 3, "warmup_min_lr": 0.001, "warmup_max_lr": 0.01}
    total = {"total_num_steps": 2 * usual.steps}
    schedulers = {
        "none": None,
        "warm-up": {"type": "WarmupLR", "params": warm_up},
        "decay": {"type": "WarmupDecayLR", "params": warm_up | total},
        "cosine": {
            "type": "WarmupCosineLR",
            "params": {"warmup_num_steps": 3, "warmup_min_ratio": 0.1} | total,
        },
    }
    is_pipeline = setup["ranks"] == "pipeline"
    return usual.with_config(
        _keys_of(setup) | {"scheduler": schedulers[setup["scheduler"]]},
        workload="traits",
        options={"trait": setup["model"]},
        precision=setup["precision"],
        ranks=2 if is_pipeline else setup["ranks"],
        pipeline_stages=2 if is_pipeline else 1,
        resume_at=usual.steps // 2 if setup["resume"] == "yes" else None,
    )


def _wrapper_run(usual: Run, setup: Levels) -> Run:
    plain = {"offload": "none", "optimizer": "AdamW", "scheduler": "none", "model": "plain"}
    ranks = "pipeline" if setup["wrapper"] == "bf16 pipeline" else setup["ranks"]
    keys = {"data_types.grad_accum_dtype": "fp32"} if setup["wrapper"] == "fp32 accumulation" else {}
    return _config_run(usual, plain | setup | {"ranks": ranks}).with_config(keys)


def _script_run(usual: Run, setup: Levels) -> Run:
    loop, model = setup.get("loop", "engine"), setup["model"]
    needs_allreduce = setup["optimizer"] == "Muon" and setup["stage"] == 3
    zero = _REDUCTIONS["allreduce" if needs_allreduce else setup.get("reduction", "default")]
    sizes = _SMALL_BUCKETS if setup["buckets"] == "small" else {}
    keys = {f"zero_optimization.{key}": value for key, value in (zero | sizes).items()}
    keys |= {"managed_gradient_accumulation": False} if loop == "unmanaged" else {}
    checkpointing = setup.get("checkpointing", "none")
    return usual.with_config(
        _keys_of(setup) | keys,
        workload="habits",
        options={
            "lora": model == "LoRA",
            "zero_init": setup["precision"] if model == "zero.Init" else None,
            "ep_size": setup["ranks"] if model == "MoE" else 0,
            "groups": setup["groups"] == 2,
            "checkpointing": None if checkpointing == "none" else checkpointing,
            "returns": setup.get("returns", "tensor"),
            "second_pass": setup.get("passes") == 2,
        },
        precision=setup["precision"],
        ranks=setup["ranks"],
        engine=_FRONT_ENDS.get(loop, "deepspeed"),
        backward=loop if loop in BACKWARD else "engine",
        resume_at=usual.steps // 2 if "resume" in setup else None,
        resume_from=setup.get("resume", "checkpoint"),
    )
