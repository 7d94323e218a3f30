"""What is the smallest run that still shows a fault?

`smallest_run` tries each of `simplifications` in turn, such as one rank, no scheduler or plain SGD, and keeps
it if the fault stays. The caller, `experiments/reproducing.py`, makes the runs and recognizes the fault.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial

from dsrepro.analysis.causes.suspect import resized
from dsrepro.config.keys import DROPPED, lookup
from dsrepro.config.recipe import read_recipe
from dsrepro.contract.job import Config
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import counted
from dsrepro.values.run import Run

Simplification = tuple[str, Callable[[Run], Run]]
"""A change to a run, after the words that name it."""
MICRO_BATCH = 4
# These take large steps, so that a fault stands out from the rounding of 16-bit weights. SGD comes first,
# as Adam hides a wrong scale.
OPTIMIZERS: dict[str, Config] = {
    "plain SGD": {"type": "SGD", "params": {"lr": 0.5}},
    "torch's AdamW": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.0, "torch_adam": True}},
}
# These keys are never removed, as their defaults depend on the release, or bring in a compiler or overflows.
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


def smallest_run(run: Run, clipping: float, stays: Callable[[Run], bool]) -> Run:
    """Simplifies the run for as long as `stays` finds the fault in it.

    `clipping` is the limit that the run's release makes of its config.
    """
    run = _with_explicit_config(run, clipping)
    tried = set()
    for _ in range(2):  # One removal can make another possible.
        for _name, simplify in simplifications(run):
            # A change that gives no valid run is passed over.
            with suppress(BadInput):
                smaller = simplify(run)
                if smaller == run or smaller in tried:
                    continue
                tried.add(smaller)
                if stays(smaller):
                    run = smaller
    return run


def simplifications(run: Run) -> Iterator[Simplification]:
    """Yields the changes to try, with those that save most time first.

    `run` only says which hooks and keys there are. Each change applies to the run as it is by then.
    """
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
    yield "2 pipeline stages", _with_at_most_two_stages
    for most in (1, 2):
        yield counted(most, "data-parallel rank"), partial(_at_most, ranks=most)
        yield f"accumulation {most}", partial(_at_most, accumulation=most)
    yield f"micro-batch {MICRO_BATCH}", partial(_at_most, micro_batch=MICRO_BATCH)

    yield "no clipping", lambda run: run.with_config({"gradient_clipping": 0.0})
    for key in ("scheduler", "zero_optimization.offload_optimizer", "zero_optimization.offload_param"):
        yield f"no {key}", partial(_without_key, key)
    yield "fp32", lambda run: run.with_config(dict.fromkeys(("bf16", "bfloat16", "fp16")))
    yield "bf16", lambda run: _change_if_fp16(run, {"fp16": None, "bf16": {"enabled": True}})
    yield (
        "a static loss scale",
        lambda run: _change_if_fp16(run, {"fp16": {"enabled": True, "loss_scale": 128}}),
    )
    for name, optimizer in OPTIMIZERS.items():
        yield name, partial(_with_optimizer, optimizer)
    for key in _dotted_keys(run.config):
        if key not in _STATED and not key.endswith(".enabled"):
            yield f"no {key}", partial(_without_key, key)


def _with_explicit_config(run: Run, clipping: float) -> Run:
    """Writes the optimizer, precision, clipping and batch into the config, so that each can be changed."""
    config = {key: value for key, value in run.full_config().items() if key not in DROPPED}
    recipe, _ = read_recipe(config, run.data_ranks)
    default_optimizer = {"type": "AdamW", "params": recipe.optimizer_settings | {"torch_adam": True}}
    # Without these, ZeRO can refuse the optimizers that are tried later.
    allow_any_optimizer = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    config = {"optimizer": default_optimizer} | config | allow_any_optimizer
    config.pop("steps_per_print", None)
    if run.pipeline_stages > 1:
        config["steps_per_print"] = 1000  # Some releases' pipelines crash without it.
    run = run.but(config=config, precision=None).with_config({"gradient_clipping": clipping})
    return resized(run, recipe.micro_batch, recipe.accumulation, run.data_ranks)


def _with_at_most_two_stages(run: Run) -> Run:
    stages = min(2, run.pipeline_stages)
    return run.but(ranks=run.data_ranks * stages, pipeline_stages=stages)


def _at_most(run: Run, micro_batch: int = 2**31, accumulation: int = 2**31, ranks: int = 2**31) -> Run:
    return resized(
        run,
        min(micro_batch, run.config["train_micro_batch_size_per_gpu"]),
        min(accumulation, run.config["gradient_accumulation_steps"]),
        min(ranks, run.data_ranks),
    )


def _without_hook(hook: object, run: Run) -> Run:
    return run.but(hooks=[other for other in run.hooks if other is not hook])


def _without_key(key: str, run: Run) -> Run:
    return run if lookup(dict(run.config), key) is None else run.with_config({key: None})


def _change_if_fp16(run: Run, keys: Config) -> Run:
    return run.with_config(keys) if lookup(dict(run.config), "fp16.enabled") else run


def _with_optimizer(optimizer: Config, run: Run) -> Run:
    # Once one of the simple optimizers shows the fault, the other is no simpler.
    if run.config["optimizer"] in OPTIMIZERS.values():
        return run
    return run.with_config({"optimizer": optimizer})


def _dotted_keys(section: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    """Yields each section before its own keys, so that removing it whole is tried first."""
    for key, value in section.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _dotted_keys(value, f"{prefix}{key}.")
