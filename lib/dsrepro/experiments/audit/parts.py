"""What does an audit vary, and which run stands for a set-up?

The settings are divided into parts, and pairs of levels are covered within each part. A part is three
functions, which stand together below:

    _config_part           lists its factors, each with its plainest level first.
    _config_is_supported   leaves out the set-ups that DeepSpeed refuses, or that would tell nothing.
    _config_run            turns a set-up into a `Run`.

Every part also has the factors "stage" and "precision". `parts_of` gathers the parts for one release, and
docs/audit.md has a table of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

from dsrepro.config.keys import SEQUENCE_RANKS, TENSOR_RANKS
from dsrepro.contract.arithmetic import TORCH_NAMES
from dsrepro.contract.job import BACKWARD_WAYS, RESUME_WAYS, Config
from dsrepro.experiments.audit.pairs import Combinations, Levels
from dsrepro.experiments.subject import with_suitable_workload
from dsrepro.launch.planning import plan
from dsrepro.system.files import file_contains
from dsrepro.values.run import Run

_Factors = dict[str, list[Any]]

# Every set-up's config starts from this. The last two keys let ZeRO and offload take any of the optimizers.
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "steps_per_print": 1000,
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
}
_ACCUMULATIONS = [1, 4]
_CLIPPINGS = [0.0, 0.05]
_RESUMES = ["no", "yes"]
_LEAST_STAGE_FOR_OFFLOAD = {"none": 0, "optimizer": 1, "both": 3}
# Weight decay moves a weight even on a zero gradient, so it shows updates that should not happen.
_DECAYED = {"lr": 0.01, "weight_decay": 0.1}
_OPTIMIZERS = {
    "AdamW": {"type": "AdamW", "params": _DECAYED | {"torch_adam": True}},
    "Adam": {"type": "Adam", "params": _DECAYED | {"torch_adam": True, "adam_w_mode": False}},
    "SGD": {"type": "SGD", "params": _DECAYED | {"momentum": 0.9}},
    "kernel": {"type": "AdamW", "params": _DECAYED | {"torch_adam": False}},
    "Muon": {"type": "Muon", "params": _DECAYED | {"torch_adam": True}},
}
# These sizes are smaller than the model's matrices, and no multiple of any.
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
# A part that borrows another's way of making a run takes these levels for the factors that it lacks.
_PLAIN_CONFIG: Levels = {"offload": "none", "optimizer": "AdamW", "scheduler": "none", "model": "plain"}
_PLAIN_SCRIPT: Levels = {
    "offload": "none",
    "optimizer": "AdamW",
    "buckets": "default",
    "model": "plain",
    "groups": 1,
}
# This holds the largest partition. By default each rank would take 2 GB for these buffers.
_NVME_BUFFER = 1 << 22
_FRONT_ENDS = {"accelerate": "accelerate", "Trainer": "trainer_deepspeed"}
# Each wrapper has the precision and the stages under which DeepSpeed uses it. Several settings together
# choose one, so pairs of those settings would not try its own code.
_WRAPPERS = {
    "fp16 without ZeRO": ("fp16", [0]),
    "bf16 without ZeRO": ("bf16", [0]),
    "bf16 pipeline": ("bf16", [0]),
    "fp32 accumulation": ("bf16", [1, 2, 3]),
}
# A release has one of these levels only if its engine.py holds this text.
_SIGNS_IN_ENGINE = {
    **BACKWARD_WAYS,
    **RESUME_WAYS,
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
    """A group of factors whose levels are tried in pairs."""

    name: str
    factors: _Factors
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


@dataclass(frozen=True)
class _Scope:
    """What the caller chose to audit, and what the releases in question offer."""

    usual: Run
    stages: list[int]
    precisions: list[str]
    """These are in the order fp32, fp16, bf16, so that the plainest is first."""
    rank_counts: list[int]
    kernels: bool
    engine_files: list[Path]
    """These are `runtime/engine.py` of the audited release and of the base."""

    @property
    def several_ranks(self) -> list[int]:
        """These are the rank counts above 1, if the caller chose any."""
        return [count for count in self.rank_counts if count > 1] or self.rank_counts

    def offered(self, factors: _Factors) -> _Factors:
        """Adds the stage and the precision, unless they are given, and drops the levels a release lacks."""
        factors = {"stage": self.stages, "precision": self.precisions, **factors}
        return {factor: list(filter(self._is_offered, levels)) for factor, levels in factors.items()}

    def _is_offered(self, level: Any) -> bool:
        if level not in _SIGNS_IN_ENGINE:
            return True
        return all(file_contains(file, _SIGNS_IN_ENGINE[level]) for file in self.engine_files)


def parts_of(
    usual: Run,
    stages: Sequence[int] = (0, 1, 2, 3),
    precisions: Sequence[str] = ("fp32", "bf16", "fp16"),
    rank_counts: Sequence[int] = (1, 2, 3),
    kernels: bool = False,
    base: str | None = None,
    scripts: bool = True,
) -> list[Part]:
    """Gives the audit's parts, without the levels that `usual`'s release or the `base` lacks.

    Each set-up's run is made from `usual`. `kernels` adds the levels that compile one of DeepSpeed's own,
    and `scripts` the parts that vary what a training script does.
    """
    scope = _Scope(
        usual,
        stages=sorted(set(stages)),
        precisions=sorted(set(precisions), reverse=True),
        rank_counts=sorted(set(rank_counts)),
        kernels=kernels,
        engine_files=_engine_files(usual, base),
    )
    parts = [_config_part(scope)]
    # The scripts' parts leave out stage 0 in 16 bits, so they need ZeRO or fp32.
    if scripts and (any(stages) or "fp32" in precisions):
        parts += [_loop_part(scope), _saving_part(scope)]

    # These have few combinations, and the caller's choice of levels may leave them none.
    small_parts = [_outputs_part(scope)] if scripts else []
    small_parts += [_neutral_part(scope), _wrapper_part(scope), _streams_part(scope)]
    return parts + [part for part in small_parts if _has_a_setup(part)]


def _engine_files(usual: Run, base: str | None) -> list[Path]:
    plans = plan([("", usual), ("", usual.but(release=base or usual.release))])
    packages = [planned.environment.deepspeed for planned in plans]
    return [package / "runtime/engine.py" for package in packages if package]


def _has_a_setup(part: Part) -> bool:
    setups = (dict(zip(part.factors, levels, strict=True)) for levels in product(*part.factors.values()))
    return any(map(part.supported, setups))


def _common_keys(setup: Levels) -> Config:
    """Gives the config keys that every part sets, by their dotted names. None removes a key."""
    to_host = {"device": "cpu"}
    return {
        "zero_optimization.stage": setup["stage"],
        "zero_optimization.offload_optimizer": None if setup["offload"] == "none" else to_host,
        "zero_optimization.offload_param": to_host if setup["offload"] == "both" else None,
        "gradient_accumulation_steps": setup.get("accum.", 1),
        "gradient_clipping": setup.get("clipping", 0.0),
        "optimizer": _OPTIMIZERS[setup["optimizer"]],
        # The loss scale starts low, so that no step is skipped as an overflow.
        "fp16": {"initial_scale_power": 10},
    }


def _zero_keys(settings: Config) -> Config:
    return {f"zero_optimization.{key}": value for key, value in settings.items()}


# "Config" varies the config and the model's traits, under the plainest training loop.


def _config_part(scope: _Scope) -> Part:
    factors: _Factors = {
        "accum.": _ACCUMULATIONS,
        "clipping": _CLIPPINGS,
        "offload": ["none", "optimizer", "both"],
        "optimizer": ["AdamW", "Adam", "SGD", *(["kernel"] if scope.kernels else [])],
        "scheduler": ["none", "warm-up", "decay", "cosine"],
        "resume": _RESUMES,
        "ranks": [*scope.rank_counts, "pipeline"],
        "model": ["plain", "tied", "frozen", "unused", "twice-used"],
    }
    run_for = partial(_config_run, scope.usual)
    return Part("Config", scope.offered(factors), _config_is_supported, run_for, is_shrinkable=True)


def _config_is_supported(setup: Levels) -> bool:
    if setup["stage"] < _LEAST_STAGE_FOR_OFFLOAD[setup["offload"]]:
        return False
    if setup["ranks"] != "pipeline":
        return True
    # DeepSpeed's pipeline engine refuses ZeRO-2 and 3.
    return setup["stage"] <= 1 and setup["offload"] == "none" and setup["model"] not in ("tied", "twice-used")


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
        _common_keys(setup) | {"scheduler": schedulers[setup["scheduler"]]},
        workload="traits",
        options={"trait": setup["model"]},
        precision=setup["precision"],
        ranks=2 if is_pipeline else setup["ranks"],
        pipeline_stages=2 if is_pipeline else 1,
        resume_at=usual.steps // 2 if setup["resume"] == "yes" else None,
    )


# "Training loop", "Saving and loading" and "Outputs" vary what a script does, with the workload `habits`.


def _loop_part(scope: _Scope) -> Part:
    factors: _Factors = {
        **_script_factors(scope),
        "ranks": scope.several_ranks[:1],
        "loop": [*BACKWARD_WAYS, "unmanaged", *_FRONT_ENDS],
        "accum.": [1, 3],
        "clipping": _CLIPPINGS,
        "reduction": list(_REDUCTIONS),
        "checkpointing": ["none", "reentrant", "non-reentrant", "deepspeed"],
        "returns": ["tensor", "tuple", "dict", "dataclass"],
        "passes": [1, 2],
    }
    return Part(
        "Training loop", scope.offered(factors), _script_is_supported, partial(_script_run, scope.usual)
    )


def _saving_part(scope: _Scope) -> Part:
    factors = _script_factors(scope) | {"resume": list(RESUME_WAYS)}
    run_for = partial(_script_run, scope.usual)
    return Part("Saving and loading", scope.offered(factors), _script_is_supported, run_for)


def _script_factors(scope: _Scope) -> _Factors:
    return {
        "ranks": scope.several_ranks,
        "offload": ["none", "optimizer"],
        "optimizer": ["AdamW", "Muon"],
        "buckets": ["default", "small"],
        "model": ["plain", "LoRA", "zero.Init", "MoE"],
        "groups": [1, 2],
    }


def _script_is_supported(setup: Levels) -> bool:
    stage = setup["stage"]
    model = setup["model"]
    loop = setup.get("loop")
    resume = setup.get("resume")
    is_muon = setup["optimizer"] == "Muon"
    refused = [
        # The config's part has stage 0 in 16 bits, whose own faults would hide all else.
        stage == 0 and (setup["precision"] != "fp32" or setup["offload"] != "none"),
        model == "zero.Init" and stage != 3,
        model == "MoE" and stage == 3,
        # DeepSpeed refuses no_sync once gradients are partitioned.
        loop == "no_sync" and stage >= 2,
        loop in ("loss", "coalesced") and stage == 0,
        # With experts, ZeRO asserts contiguous_gradients and reduce_scatter.
        model == "MoE" and stage > 0 and setup.get("reduction") in ("not contiguous", "allreduce"),
        loop == "Trainer" and setup["groups"] == 2,
        # ZeRO-3 refuses Muon with reduce_scatter.
        is_muon and stage == 3 and setup.get("reduction", "allreduce") != "allreduce",
        # zero_to_fp32.py reads only ZeRO's checkpoints.
        resume == "fp32 export" and stage == 0,
        resume == "fewer ranks" and (setup["ranks"] == 1 or (is_muon and stage > 0)),
        # Neither export gathers the experts, and they cannot be spread over one rank fewer.
        model == "MoE" and resume not in (None, "checkpoint"),
    ]
    return not any(refused)


def _script_run(usual: Run, setup: Levels) -> Run:
    loop = setup.get("loop", "engine")
    model = setup["model"]
    checkpointing = setup.get("checkpointing", "none")
    reduction = setup.get("reduction", "default")
    if setup["optimizer"] == "Muon" and setup["stage"] == 3:
        # This is needed in a part that does not vary the reduction, as ZeRO-3 refuses the default with Muon.
        reduction = "allreduce"

    changes = _common_keys(setup) | _zero_keys(_REDUCTIONS[reduction])
    if setup["buckets"] == "small":
        changes |= _zero_keys(_SMALL_BUCKETS)
    if loop == "unmanaged":
        changes["managed_gradient_accumulation"] = False
    return usual.with_config(
        changes,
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
        backward=loop if loop in BACKWARD_WAYS else "engine",
        resume_at=usual.steps // 2 if "resume" in setup else None,
        resume_from=setup.get("resume", "checkpoint"),
    )


def _outputs_part(scope: _Scope) -> Part:
    """The model returns its loss and the logits that it came from, and the script calls `loss.backward()`."""
    # A fault with dependent outputs needs all these levels at once, which pairs would seldom bring together.
    factors: _Factors = {
        "stage": scope.stages[-2:],
        "precision": scope.precisions[:1],
        "ranks": scope.several_ranks[:1],
        "returns": ["loss and logits"],
        "loop": ["loss"],
        "accum.": [3],
    }
    run_for = partial(_outputs_run, scope.usual)
    defining = ("returns", "loop", "accum.")
    return Part("Outputs", scope.offered(factors), _outputs_are_supported, run_for, defining=defining)


def _outputs_are_supported(setup: Levels) -> bool:
    return _script_is_supported(_PLAIN_SCRIPT | setup)


def _outputs_run(usual: Run, setup: Levels) -> Run:
    return _script_run(usual, _PLAIN_SCRIPT | setup)


# "Neutral settings" switches on, one at a time, the features that should not change what is learnt.


def _neutral_part(scope: _Scope) -> Part:
    even_ranks = [count for count in scope.rank_counts if count % 2 == 0]
    factors: _Factors = {
        "ranks": (even_ranks or scope.rank_counts)[-1:],
        # NVMe's kernel takes minutes to compile.
        "setting": ["autocast", "hpZ", "AutoTP", "Ulysses", *(["NVMe"] if scope.kernels else [])],
    }
    supported = partial(
        _neutral_is_supported,
        hpz_precision=scope.precisions[-1],
        has_autotp_at_stage_3=not any(
            file_contains(file, _REFUSES_AUTOTP_AT_STAGE_3) for file in scope.engine_files
        ),
    )
    run_for = partial(_neutral_run, scope.usual)
    return Part("Neutral settings", scope.offered(factors), supported, run_for, defining=("setting",))


def _neutral_is_supported(setup: Levels, hpz_precision: str, has_autotp_at_stage_3: bool) -> bool:
    setting = setup["setting"]
    # One precision for hpZ keeps the set-ups of stage 3 few.
    if setting == "hpZ" and setup["precision"] != hpz_precision:
        return False
    if setting == "AutoTP" and setup["stage"] == 3 and not has_autotp_at_stage_3:
        return False
    if setting == "autocast":
        return setup["precision"] != "fp32"
    # hpZ and NVMe exist only at stage 3.
    if setting in ("hpZ", "NVMe") and setup["stage"] != 3:
        return False
    # The config's part has stage 0 in 16 bits, whose own faults would hide all else.
    if setup["stage"] == 0 and setup["precision"] != "fp32":
        return False
    # hpZ, AutoTP and Ulysses each put the ranks into groups of two.
    return setting == "NVMe" or setup["ranks"] % 2 == 0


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
        hpz = {"zero_hpz_partition_size": 2, "stage3_param_persistence_threshold": 0}
        return run.with_config(_zero_keys(hpz))
    if setup["setting"] == "AutoTP":
        return with_suitable_workload(run.with_config({TENSOR_RANKS: 2}))
    if setup["setting"] == "Ulysses":
        return with_suitable_workload(run.with_config({SEQUENCE_RANKS: 2}))
    offload = {
        "zero_optimization.offload_optimizer": {"device": "nvme"},
        "zero_optimization.offload_param": {"device": "nvme", "buffer_size": _NVME_BUFFER},
    }
    return with_suitable_workload(run.with_config(offload))


# "16-bit optimizer" tries each class that DeepSpeed wraps the optimizer in when it trains in 16 bits.


def _wrapper_part(scope: _Scope) -> Part:
    factors: _Factors = {
        "ranks": scope.several_ranks[:1],
        "wrapper": list(_WRAPPERS),
        "accum.": _ACCUMULATIONS,
        "clipping": _CLIPPINGS,
        "resume": _RESUMES,
    }
    run_for = partial(_wrapper_run, scope.usual)
    return Part(
        "16-bit optimizer", scope.offered(factors), _wrapper_is_supported, run_for, is_shrinkable=True
    )


def _wrapper_is_supported(setup: Levels) -> bool:
    precision, stages = _WRAPPERS[setup["wrapper"]]
    return setup["precision"] == precision and setup["stage"] in stages


def _wrapper_run(usual: Run, setup: Levels) -> Run:
    ranks = "pipeline" if setup["wrapper"] == "bf16 pipeline" else setup["ranks"]
    keys = {"data_types.grad_accum_dtype": "fp32"} if setup["wrapper"] == "fp32 accumulation" else {}
    return _config_run(usual, _PLAIN_CONFIG | setup | {"ranks": ranks}).with_config(keys)


# "Streams" switches overlap_comm on, so that `check` has CUDA streams to find races between.


def _streams_part(scope: _Scope) -> Part:
    # ZeRO-3 overlaps by default, so the other parts follow its streams too. Only here is memory pinned.
    factors: _Factors = {
        "precision": scope.precisions[-1:],
        "ranks": scope.several_ranks[:1],
        "overlap": ["on"],
        "offload": ["none", "pinned"],
        "buckets": ["default", "small"],
        "reduction": ["default", "not contiguous"],
    }
    run_for = partial(_streams_run, scope.usual)
    return Part("Streams", scope.offered(factors), _streams_are_supported, run_for, defining=("overlap",))


def _streams_are_supported(setup: Levels) -> bool:
    """overlap_comm is a setting of ZeRO's."""
    return setup["stage"] > 0


def _streams_run(usual: Run, setup: Levels) -> Run:
    run = _script_run(usual, _PLAIN_SCRIPT | setup | {"accum.": 2})
    zero: Config = {"overlap_comm": True}
    if setup["offload"] == "pinned":
        sections = ["offload_optimizer"]
        if setup["stage"] == 3:
            sections.append("offload_param")
        zero |= {section: {"device": "cpu", "pin_memory": True} for section in sections}
    return run.with_config(_zero_keys(zero))
