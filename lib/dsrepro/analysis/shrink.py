"""Makes a run smaller while a fault stays. How the fault is recognized is up to the caller."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from dsrepro.analysis.causes.suspect import resized
from dsrepro.config.keys import DROPPED, lookup
from dsrepro.config.recipe import read_recipe
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import counted
from dsrepro.values.run import Run

Simplification = tuple[str, Callable[[Run], Run]]
MICRO_BATCH = 4
# Large steps, so that a fault stands out from the rounding of 16-bit weights. Adam hides a wrong scale.
OPTIMIZERS = {
    "plain SGD": {"type": "SGD", "params": {"lr": 0.5}},
    "torch's AdamW": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.0, "torch_adam": True}},
}
# Their defaults depend on the release, or bring in a compiler or overflows.
_STATED = {
    "gradient_clipping",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "steps_per_print",
    "optimizer",
    "optimizer.type",
    "optimizer.params",
    "optimizer.params.lr",
    "optimizer.params.torch_adam",
    "optimizer.params.weight_decay",
    "scheduler.type",
    "scheduler.params",
    "fp16.loss_scale",
}


def smallest(run: Run, clipping: float, stays: Callable[[Run], bool]) -> Run:
    """`clipping` is what the run's release makes of its config."""
    run, tried = _spelt_out(run, clipping), set()
    for _ in range(2):  # One removal can make another possible.
        for _name, simplify in simplifications(run):
            with suppress(BadInput):
                smaller = simplify(run)
                if smaller != run and smaller not in tried:
                    tried.add(smaller)
                    run = smaller if stays(smaller) else run
    return run


def simplifications(run: Run) -> Iterator[Simplification]:
    """Each applies to the run as it is by then. Those that save most time come first."""
    yield "no hooks", lambda run: run.but(hooks=[])
    for hook in run.hooks:
        yield "one hook fewer", partial(_without_hook, hook)
    yield "no arguments for Trainer", lambda run: run.but(arguments={})
    yield "DeepSpeed's own interface", lambda run: run.but(engine="deepspeed")
    yield "the mlp workload", lambda run: run.but(workload="mlp", options={})
    yield "engine.backward", lambda run: run.but(backward="engine")
    yield "a plain checkpoint", lambda run: run.but(resume_from="checkpoint")
    yield "no resuming", lambda run: run.but(resume_at=None)
    yield "no pipeline", lambda run: run.but(ranks=run.data_ranks, pipeline_stages=1)
    yield (
        "2 pipeline stages",
        lambda run: run.but(
            ranks=run.data_ranks * min(2, run.pipeline_stages), pipeline_stages=min(2, run.pipeline_stages)
        ),
    )
    for most in (1, 2):
        yield counted(most, "data-parallel rank"), partial(_at_most, ranks=most)
        yield f"accumulation {most}", partial(_at_most, accumulation=most)
    yield f"micro-batch {MICRO_BATCH}", partial(_at_most, micro_batch=MICRO_BATCH)
    yield "no clipping", lambda run: run.with_config({"gradient_clipping": 0.0})
    for key in ("scheduler", "zero_optimization.offload_optimizer", "zero_optimization.offload_param"):
        yield f"no {key}", partial(_without, key)
    yield "fp32", lambda run: run.with_config(dict.fromkeys(("bf16", "bfloat16", "fp16")))
    yield "bf16", lambda run: _if_fp16(run, {"fp16": None, "bf16": {"enabled": True}})
    yield "a static loss scale", lambda run: _if_fp16(run, {"fp16": {"enabled": True, "loss_scale": 128}})
    for name, optimizer in OPTIMIZERS.items():
        yield name, partial(_with_optimizer, optimizer)
    for key in _keys(run.config):
        if key not in _STATED and not key.endswith(".enabled"):
            yield f"no {key}", partial(_without, key)


def _spelt_out(run: Run, clipping: float) -> Run:
    config = {key: value for key, value in run.full_config().items() if key not in DROPPED}
    recipe = read_recipe(config, run.data_ranks)[0]
    adam = {"type": "AdamW", "params": recipe.optimizer_settings | {"torch_adam": True}}
    allowed = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    config = {"optimizer": adam} | config | allowed
    # Some releases' pipelines crash without it.
    config.pop("steps_per_print", None)
    config |= {"steps_per_print": 1000} if run.pipeline_stages > 1 else {}
    run = run.but(config=config, precision=None).with_config({"gradient_clipping": clipping})
    return resized(run, recipe.micro_batch, recipe.accumulation, run.data_ranks)


def _at_most(run: Run, micro_batch: int = 2**31, accumulation: int = 2**31, ranks: int = 2**31) -> Run:
    return resized(
        run,
        min(micro_batch, run.config["train_micro_batch_size_per_gpu"]),
        min(accumulation, run.config["gradient_accumulation_steps"]),
        min(ranks, run.data_ranks),
    )


def _without_hook(hook: Any, run: Run) -> Run:
    return run.but(hooks=[each for each in run.hooks if each is not hook])


def _without(key: str, run: Run) -> Run:
    return run if lookup(dict(run.config), key) is None else run.with_config({key: None})


def _if_fp16(run: Run, keys: dict[str, Any]) -> Run:
    return run.with_config(keys) if lookup(dict(run.config), "fp16.enabled") else run


def _with_optimizer(optimizer: dict[str, Any], run: Run) -> Run:
    return (
        run if run.config["optimizer"] in OPTIMIZERS.values() else run.with_config({"optimizer": optimizer})
    )


def _keys(section: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")
