"""The hollow run that stands for a config and a model at their real size."""

import dataclasses
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dsrepro.analysis.cards import Card, Need, need_of, zero_stage
from dsrepro.config import keys
from dsrepro.config.recipe import read_recipe
from dsrepro.contract.job import SIZED_BY_THE_MODEL
from dsrepro.contract.memory import Assumption
from dsrepro.downloads import Model, model_config
from dsrepro.experiments import unstated
from dsrepro.experiments.runs import train
from dsrepro.experiments.subject import Subject
from dsrepro.experiments.triage.adapt import Adapter
from dsrepro.experiments.triage.setup import USUAL_RANKS, config_to_check
from dsrepro.experiments.unstated import Assumptions, ModelSettings
from dsrepro.system.errors import BadInput
from dsrepro.values.memory import Memory
from dsrepro.values.record import Record
from dsrepro.values.run import Run

# MERGED: (was real_size.py) The hollow run that stands for a config and a model at their real size.


ARCHITECTURE = "architecture"
# The first step makes the moments, and ZeRO-3 prefetches from the second.
STEPS = 2
_TOTAL, _MICRO, _ACCUMULATION = keys.BATCH_KEYS
_OF_THE_MODEL = [each.name for each in dataclasses.fields(ModelSettings)]


@dataclass(frozen=True)
class RealSize:
    run: Run
    card: Card | None
    told: Assumptions


def real_size(
    subject: Subject,
    *,
    model: Model | None = None,
    gpu: Card | str | float | None = None,
    optimizer: str | None = None,
    micro_batch: int | None = None,
    line: int | None = None,
    **fields: Any,
) -> RealSize:
    """`fields` are those of `ModelSettings` and of the run."""
    settings = ModelSettings(**{name: fields.pop(name) for name in _OF_THE_MODEL if name in fields})
    if model is not None and "workload" in fields:
        raise BadInput("Give a model or a workload, not both.")
    if model is None and settings != ModelSettings():
        raise BadInput(f"{', '.join(_OF_THE_MODEL)} go with a model. A workload has its own.")
    if gpu is not None and fields.get("gpu_gb") is not None:
        raise BadInput("Give gpu or gpu_gb, not both.")
    card = gpu if gpu is None or isinstance(gpu, Card) else Card.named(gpu)
    described = None if model is None else model_config(model)
    told = Assumptions()
    config = _config_of(subject, line, micro_batch, fields.get("precision"), described is not None, told)
    # A Run that says "auto" has Trainer's arguments, and they decide.
    if described is not None and not isinstance(subject, Run):
        config = unstated.with_batch_and_precision(config, described, card, told)
    config = unstated.with_bucket_sizes(config, described, told)
    config = unstated.with_sizes_unquoted(config, told)
    run = _run_of(subject, config, micro_batch, fields)
    if card:
        run = run.but(gpu_gb=card.least_gib)
    elif run.gpu_gb is not None:
        card = Card.from_gpu_gb(run.gpu_gb)
    if described is not None:
        run = run.but(workload=ARCHITECTURE, options=settings.options_for(described, told))
    run = _with_kernels(run, card, settings.attention, told)
    run = unstated.with_optimizer(run, optimizer, described is not None, told)
    changes: dict[str, Any] = dict.fromkeys(keys.nvme_keys(run.full_config()), "cpu")
    if changes:
        told.notes.append("What would go to NVMe is counted as the host's.")
    if keys.lookup(run.full_config(), "fp16.enabled"):
        changes["fp16.loss_scale"] = 1  # A step that overflows makes no moments.
    length = {"steps": STEPS, "epochs": None, "eval_every": None}
    return RealSize(in_step(run.with_config(changes, memory=True, **length)), card, told)


def hollow_run(subject: Subject, **settings: Any) -> tuple[Run, list[str]]:
    """The run, and notes on it, for a caller that has no summary to open with what was assumed."""
    found = real_size(subject, **settings)
    assumed = [f"Assumed: {'; '.join(found.told.assumed)}."] if found.told.assumed else []
    return found.run, [*assumed, *found.told.notes]


def in_step(run: Run) -> Run:
    """With the model built as its config has it: in its precision, and under zero.Init for ZeRO-3."""
    if run.workload != ARCHITECTURE:
        return run
    config = run.full_config()
    recipe = read_recipe(config, run.ranks)[0]
    is_partitioned = run.abilities.deepspeed and keys.lookup(config, "zero_optimization.stage") == 3
    options = {
        "precision": recipe.precision,
        "zero_init": config if is_partitioned else None,
        "samples": run.ranks * recipe.micro_batch * recipe.accumulation,
    }
    return run.but(options=dict(run.options) | options)


def with_batch(run: Run, micro_batch: int, accumulation: int) -> Run:
    return in_step(run.with_config({_TOTAL: None, _MICRO: micro_batch, _ACCUMULATION: accumulation}))


def _config_of(
    subject: Subject,
    line: int | None,
    micro_batch: int | None,
    precision: str | None,
    has_model: bool,
    told: Assumptions,
) -> dict[str, Any]:
    """With a model, the only "auto" that are left are those that the model decides."""
    if isinstance(subject, Run):
        return dict(subject.config)
    if isinstance(subject, Mapping):
        config = _filled(subject, has_model)
    elif isinstance(subject, str | Path):
        unused = ["scheduler", "optimizer.params", "gradient_clipping", *([_MICRO] if micro_batch else [])]
        unused += ["bf16", "fp16"] if precision else []
        config, notes = config_to_check(Path(subject), line, SIZED_BY_THE_MODEL, tuple(unused), has_model)
        told.notes += notes
    else:
        raise BadInput(f"Give a Run, a config or a config file's path, not {type(subject).__name__}.")
    config.pop("scheduler", None)
    if micro_batch is not None and config.get(_MICRO) == "auto":
        config[_MICRO] = micro_batch
    for section in ("bf16", "bfloat16", "fp16"):
        if precision and keys.lookup(config, f"{section}.enabled") == "auto":
            config[section]["enabled"] = False
    return config


def _filled(config: Mapping[str, Any], has_model: bool) -> dict[str, Any]:
    adapter = Adapter(deepcopy(dict(config)))
    adapter.fill_auto({})
    for key in SIZED_BY_THE_MODEL:
        adapter.leave_to_trainer(key)
    if has_model:
        adapter.leave_size_to_the_model()
    return adapter.config


def _run_of(subject: Subject, config: dict[str, Any], micro_batch: int | None, fields: dict[str, Any]) -> Run:
    hollow: dict[str, Any] = {"hollow": True, "device": "cpu", "replay": 0, "resume_at": None, "trace": 0}
    ranks = fields.pop("ranks", None)
    if ranks is None:
        ranks = subject.ranks if isinstance(subject, Run) else _implied_ranks(config)
    if micro_batch is not None:
        config = {key: value for key, value in config.items() if key != _TOTAL} | {_MICRO: micro_batch}
    if isinstance(subject, Run):
        return subject.but(config=config, ranks=ranks, **hollow).but(**fields)
    return Run(config=config, ranks=ranks, **hollow).but(**fields)


def _with_kernels(run: Run, card: Card | None, attention: str | None, told: Assumptions) -> Run:
    is_bf16 = read_recipe(run.full_config(), run.ranks)[0].precision == "bf16"
    if card and card.has_flash is False and is_bf16:
        told.notes.append("This card is older than Ampere and has no bf16, so Trainer refuses it. Use fp16.")
    if attention in ("flash", "math"):
        return run.but(kernels="fused" if attention == "flash" else "math")
    # Of the cards that share a size, the older is the worse case. Whoever trains in bf16 has a newer one.
    may_be_older = card is not None and card.has_flash is None and not is_bf16
    if may_be_older or (card and card.has_flash is False):
        return run.but(kernels="volta")
    return run


def _implied_ranks(config: Mapping[str, Any]) -> int:
    total, micro, accumulation = (config.get(key) for key in keys.BATCH_KEYS)
    if type(total) is type(micro) is type(accumulation) is int and total >= micro * accumulation > 0:
        return total // (micro * accumulation)
    return USUAL_RANKS


# MERGED: (was weighing.py) Runs a hollow run as each rank that can be the highest, and gives what it needs
# MERGED: of a card.


# The first micro-batch, one in the middle and the last each have a path of their own.
MOST_MICRO_BATCHES = 3


@dataclass(frozen=True)
class Weighed:
    record: Record
    """This is the highest rank's, or that of a rank that failed."""
    by_rank: dict[int, Memory]
    """It is empty if a rank failed."""
    need: Need | None = None

    @property
    def memory(self) -> Memory | None:
        return self.by_rank.get(self.record.run.hollow_rank)

    @property
    def assumptions(self) -> list[Assumption]:
        outlook = self.memory.outlook if self.memory else None
        return outlook["assumptions"] if outlook else []


def weigh(run: Run, card: Card | None) -> Weighed:
    return weigh_each({"run": (run, card)})["run"]


def weigh_each(runs: Mapping[str, tuple[Run, Card | None]]) -> dict[str, Weighed]:
    """All that is known to be needed runs side by side."""
    arms = {
        f"{name}, rank {rank}": (name, _shortened(run).but(hollow_rank=rank))
        for name, (run, _) in runs.items()
        for rank in _ranks_to_run(run)
    }
    trained = train({arm: run for arm, (_, run) in arms.items()})
    records: dict[str, list[Record]] = {name: [] for name in runs}
    for arm, (name, _) in arms.items():
        records[name].append(trained[arm])
    return {name: _weighed(records[name], card) for name, (_, card) in runs.items()}


def measured(run: Run) -> Record:
    return train(_shortened(run))


def memory_of(record: Record) -> Memory | None:
    return record.memory if record.finished and not record.steps["skipped"].any() else None


def why_not_measured(record: Record) -> str:
    return record.problem or "A step was skipped as an overflow, so the optimizer's memory is missing."


def _ranks_to_run(run: Run) -> list[int]:
    """Under ZeRO-1 and 2 the last rank's gradients come first, while the activations are at their highest."""
    owns_other_tensors = zero_stage(run) in (1, 2) and run.ranks > 1
    return [0, run.ranks - 1] if owns_other_tensors else [0]


def _weighed(records: list[Record], card: Card | None) -> Weighed:
    first = memory_of(records[0])
    owner = first.outlook["rank_of_largest_piece"] if first and first.outlook else None
    if owner is not None and owner not in [record.run.hollow_rank for record in records]:
        records = [*records, train(records[0].run.but(hollow_rank=owner))]
    by_rank = {}
    for record in records:
        memory = memory_of(record)
        if memory is None:
            return Weighed(record, {})
        by_rank[record.run.hollow_rank] = memory
    highest = max(records, key=lambda record: by_rank[record.run.hollow_rank].device_peak)
    need = need_of(list(by_rank.values()), highest.run)
    weighed = Weighed(highest, by_rank, need)
    is_over = card is not None and need.verdict_on(card) == "does_not_fit"
    if is_over and "math for grouped queries" in weighed.assumptions:
        # The fallback depends on their releases, so it must not be all that rules the card out.
        fused = memory_of(train(highest.run.but(kernels="fused")))
        doubtful = max(0, need.tensors - fused.device_peak) if fused else 0
        return replace(weighed, need=replace(need, doubtful=doubtful))
    return weighed


def _shortened(run: Run) -> Run:
    recipe = read_recipe(run.full_config(), run.ranks)[0]
    if recipe.accumulation > MOST_MICRO_BATCHES and not run.count:
        return with_batch(run, recipe.micro_batch, MOST_MICRO_BATCHES)
    return run
