"""What an audit varies: a config, a script's habits and saving, neutral settings and 16-bit optimizers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any

from dsrepro.config.keys import SEQUENCE_RANKS, TENSOR_RANKS
from dsrepro.contract.arithmetic import TORCH_NAMES
from dsrepro.contract.job import BACKWARD, RESUME_FROM
from dsrepro.experiments.audit.pairs import Combinations, Levels
from dsrepro.experiments.subject import with_suitable_workload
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
_PLAIN_CONFIG: Levels = {"offload": "none", "optimizer": "AdamW", "scheduler": "none", "model": "plain"}
_PLAIN_SCRIPT: Levels = {
    "offload": "none",
    "optimizer": "AdamW",
    "buckets": "default",
    "model": "plain",
    "groups": 1,
}
# It holds the largest partition. By default each rank would take 2 GB for these buffers.
_NVME_BUFFER = 1 << 22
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
    "autocast": "torch_autocast",
    "hpZ": "zero_hpz_partition_size",
    "AutoTP": "autotp_size",
    "Ulysses": "ulysses",
    "NVMe": "nvme",
}
_REFUSES_AUTOTP_AT_STAGE_3 = "'autotp' and 'zero_stage = 3'"


@dataclass
class Part:
    name: str
    factors: dict[str, list[Any]]
    supported: Callable[[Levels], bool]
    run_for: Callable[[Levels], Run]
    is_shrinkable: bool = False
    """Whether `shrink` can write a script for its model."""
    defining: tuple[str, ...] = ()
    """These factors have no plain level, as they are what the part is there for."""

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
    # A fault with dependent outputs needs all these levels at once, which pairs would seldom bring together.
    outputs: dict[str, list[Any]] = {
        "stage": common["stage"][-2:],
        "precision": common["precision"][:1],
        "ranks": script["ranks"][:1],
        "returns": ["loss and logits"],
        "loop": ["loss"],
        "accum.": [3],
    }
    even_ranks = [count for count in ranks if count % 2 == 0]
    neutral: dict[str, list[Any]] = {
        "ranks": (even_ranks or ranks)[-1:],
        # NVMe's kernel takes minutes to compile.
        "setting": ["autocast", "hpZ", "AutoTP", "Ulysses", *(["NVMe"] if kernels else [])],
    }
    # ZeRO-3 overlaps by default, so the other parts follow its streams too. Only here is memory pinned.
    overlapping: dict[str, list[Any]] = {
        "precision": common["precision"][-1:],
        "ranks": script["ranks"][:1],
        "overlap": ["on"],
        "offload": ["none", "pinned"],
        "buckets": ["default", "small"],
        "reduction": ["default", "not contiguous"],
    }
    sources = [
        each.environment.deepspeed
        for each in plan([("", usual), ("", usual.but(release=base or usual.release))])
    ]
    engines = [source / "runtime/engine.py" for source in sources if source]

    def is_offered(level: Any) -> bool:
        return level not in _NEEDS or all(holds(engine, _NEEDS[level]) for engine in engines)

    def part(name: str, factors: dict[str, Any], supported: Any, run_for: Any, **more: Any) -> Part:
        offered = {factor: list(filter(is_offered, levels)) for factor, levels in (common | factors).items()}
        return Part(name, offered, supported, partial(run_for, usual), **more)

    parts = [part("Config", config, _config_is_supported, _config_run, is_shrinkable=True)]
    has_a_sound_engine = any(stages) or "fp32" in precisions
    if scripts and has_a_sound_engine:
        parts.append(part("Training loop", script | loop, _script_is_supported, _script_run))
        parts.append(part("Saving and loading", script | saving, _script_is_supported, _script_run))
    slices_at_stage_3 = not any(holds(engine, _REFUSES_AUTOTP_AT_STAGE_3) for engine in engines)
    neutral_is_supported = partial(_neutral_is_supported, common["precision"][-1], slices_at_stage_3)
    # These have few combinations, and the caller's choice of levels may leave them none.
    small = [
        part("Neutral settings", neutral, neutral_is_supported, _neutral_run, defining=("setting",)),
        part("16-bit optimizer", wrapping, _wrapper_is_supported, _wrapper_run, is_shrinkable=True),
        part(
            "Streams", overlapping, lambda setup: setup["stage"] > 0, _overlapping_run, defining=("overlap",)
        ),
    ]
    if scripts:
        defining = ("returns", "loop", "accum.")
        small.insert(0, part("Outputs", outputs, _outputs_are_supported, _outputs_run, defining=defining))
    return parts + list(filter(_has_a_setup, small))


def _has_a_setup(part: Part) -> bool:
    setups = (dict(zip(part.factors, levels, strict=True)) for levels in product(*part.factors.values()))
    return any(map(part.supported, setups))


def _config_is_supported(setup: Levels) -> bool:
    if setup["stage"] < {"none": 0, "optimizer": 1, "both": 3}[setup["offload"]]:
        return False
    return setup["ranks"] != "pipeline" or (
        setup["stage"] <= 1 and setup["offload"] == "none" and setup["model"] not in ("tied", "twice-used")
    )


def _wrapper_is_supported(setup: Levels) -> bool:
    precision, stages = _WRAPPERS[setup["wrapper"]]
    return setup["precision"] == precision and setup["stage"] in stages


def _outputs_are_supported(setup: Levels) -> bool:
    return _script_is_supported(_PLAIN_SCRIPT | setup)


def _neutral_is_supported(hpz_precision: str, slices_at_stage_3: bool, setup: Levels) -> bool:
    """hpZ and NVMe exist only at stage 3. One precision for hpZ keeps that stage's set-ups few."""
    setting = setup["setting"]
    if setting == "hpZ" and setup["precision"] != hpz_precision:
        return False
    if setting == "AutoTP" and setup["stage"] == 3 and not slices_at_stage_3:
        return False
    if setting == "autocast":
        return setup["precision"] != "fp32"
    if setting in ("hpZ", "NVMe") and setup["stage"] != 3:
        return False
    # The config's part has stage 0 in 16 bits, whose own faults would hide all else.
    if setup["stage"] == 0 and setup["precision"] != "fp32":
        return False
    return setting == "NVMe" or setup["ranks"] % 2 == 0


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


def _neutral_run(usual: Run, setup: Levels) -> Run:
    run = _config_run(usual, _PLAIN_CONFIG | {"resume": "no", "accum.": 2, "clipping": 0.05} | setup)
    # Two runs are compared only while their weights are near, which lasts longer with smaller steps.
    run = run.with_config({"optimizer.params.lr": 0.001})
    if setup["setting"] == "autocast":
        # The precision is autocast's, and the weights stay in fp32.
        autocast = {"enabled": True, "dtype": TORCH_NAMES[setup["precision"]]}
        return run.with_config({"torch_autocast": autocast}, precision="fp32")
    if setup["setting"] == "hpZ":
        # A weight that persists is never gathered from the second partition.
        keys = {"zero_hpz_partition_size": 2, "stage3_param_persistence_threshold": 0}
        return run.with_config({f"zero_optimization.{key}": value for key, value in keys.items()})
    if setup["setting"] == "AutoTP":
        return with_suitable_workload(run.with_config({TENSOR_RANKS: 2}))
    if setup["setting"] == "Ulysses":
        return with_suitable_workload(run.with_config({SEQUENCE_RANKS: 2}))
    offload = {
        "zero_optimization.offload_optimizer": {"device": "nvme"},
        "zero_optimization.offload_param": {"device": "nvme", "buffer_size": _NVME_BUFFER},
    }
    return with_suitable_workload(run.with_config(offload))


def _overlapping_run(usual: Run, setup: Levels) -> Run:
    run = _script_run(usual, _PLAIN_SCRIPT | setup | {"accum.": 2})
    keys: dict[str, Any] = {"overlap_comm": True}
    if setup["offload"] == "pinned":
        offloaded = ["offload_optimizer", *(["offload_param"] if setup["stage"] == 3 else [])]
        keys |= {key: {"device": "cpu", "pin_memory": True} for key in offloaded}
    return run.with_config({f"zero_optimization.{key}": value for key, value in keys.items()})


def _outputs_run(usual: Run, setup: Levels) -> Run:
    return _script_run(usual, _PLAIN_SCRIPT | setup)


def _wrapper_run(usual: Run, setup: Levels) -> Run:
    ranks = "pipeline" if setup["wrapper"] == "bf16 pipeline" else setup["ranks"]
    keys = {"data_types.grad_accum_dtype": "fp32"} if setup["wrapper"] == "fp32 accumulation" else {}
    return _config_run(usual, _PLAIN_CONFIG | setup | {"ranks": ranks}).with_config(keys)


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
