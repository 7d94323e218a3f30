"""Which run stands for a config and a model at their real size, and how much memory does it take?

The run is hollow: its large tensors have a size but no values, and one process plays one rank of all. So real
DeepSpeed can train a model that this machine could never hold, and the bytes can be counted.

`real_size` builds that run from the caller's config, model and card, with `unstated.py` filling in what they
leave out. `weigh` then trains it as each rank that can be the highest, and gives what that rank needs of a
card. `predicting.py` turns this into a verdict. `bisect` and the gate compare releases through `hollow_run`
and `train_for_memory`.
"""

import dataclasses
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dsrepro.analysis.cards import Card, Need, need_of, zero_stage
from dsrepro.config import keys
from dsrepro.config.recipe import read_recipe
from dsrepro.contract.job import SIZED_BY_THE_MODEL, Config
from dsrepro.contract.memory import Assumption
from dsrepro.experiments import unstated
from dsrepro.experiments.model_configs import Model, model_config
from dsrepro.experiments.runs import train
from dsrepro.experiments.subject import Subject
from dsrepro.experiments.triage.adapt import Adapter
from dsrepro.experiments.triage.setup import USUAL_RANKS, config_to_check
from dsrepro.experiments.unstated import Assumptions, ModelSettings
from dsrepro.system.errors import BadInput
from dsrepro.values.memory import Memory
from dsrepro.values.record import Record
from dsrepro.values.run import Run

# This workload builds a model from a Hugging Face config.json.
ARCHITECTURE = "architecture"
# The first step makes the optimizer's moments, and ZeRO-3 prefetches from the second.
_STEPS = 2
# The first micro-batch, one in the middle and the last each have a path of their own.
_MOST_MICRO_BATCHES = 3
_TOTAL, _MICRO, _ACCUMULATION = keys.BATCH_KEYS
_MODEL_SETTINGS = [field.name for field in dataclasses.fields(ModelSettings)]


@dataclass(frozen=True)
class RealSize:
    """A hollow run, with the card that it should fit and what had to be assumed to build it."""

    run: Run
    card: Card | None
    assumptions: Assumptions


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
    """Builds the hollow run for what `memory` was asked. `fields` are those of `ModelSettings` and `Run`."""
    settings = ModelSettings(**{name: fields.pop(name) for name in _MODEL_SETTINGS if name in fields})
    if model is not None and "workload" in fields:
        raise BadInput("Give a model or a workload, not both.")
    if model is None and settings != ModelSettings():
        raise BadInput(f"{', '.join(_MODEL_SETTINGS)} go with a model. A workload has its own.")
    if gpu is not None and fields.get("gpu_gb") is not None:
        raise BadInput("Give gpu or gpu_gb, not both.")
    card = gpu if gpu is None or isinstance(gpu, Card) else Card.named(gpu)
    architecture = None if model is None else model_config(model)
    has_model = architecture is not None
    assumptions = Assumptions()

    config = _read_config(subject, line, micro_batch, fields.get("precision"), has_model, assumptions)
    # A Run that says "auto" has Trainer's arguments, and they decide.
    if architecture is not None and not isinstance(subject, Run):
        config = unstated.with_batch_and_precision(config, architecture, card, assumptions)
    config = unstated.with_bucket_sizes(config, architecture, assumptions)
    config = unstated.with_sizes_unquoted(config, assumptions)

    run = _build_run(subject, config, micro_batch, fields)
    if card:
        run = run.but(gpu_gb=card.least_gib)
    elif run.gpu_gb is not None:
        card = Card.from_gpu_gb(run.gpu_gb)
    if architecture is not None:
        run = run.but(workload=ARCHITECTURE, options=settings.options_for(architecture, assumptions))
    run = _choose_attention_kernels(run, card, settings.attention, assumptions)
    run = unstated.with_optimizer(run, optimizer, has_model, assumptions)
    run = _prepare_to_measure(run, assumptions)
    return RealSize(with_model_matching_config(run), card, assumptions)


def hollow_run(subject: Subject, **settings: Any) -> tuple[Run, list[str]]:
    """Gives the run of `real_size`, and all that was assumed as notes, for a caller with no summary."""
    asked = real_size(subject, **settings)
    notes = list(asked.assumptions.notes)
    if asked.assumptions.assumed:
        notes.insert(0, f"Assumed: {'; '.join(asked.assumptions.assumed)}.")
    return asked.run, notes


def with_model_matching_config(run: Run) -> Run:
    """Makes the model's options match the run's config, which is needed after each change to that.

    The model is built in the config's precision and, for ZeRO-3, under `zero.Init`, as Trainer does.
    """
    if run.workload != ARCHITECTURE:
        return run
    config = run.full_config()
    recipe, _ = read_recipe(config, run.ranks)
    is_partitioned = run.abilities.deepspeed and keys.lookup(config, "zero_optimization.stage") == 3
    options = {
        "precision": recipe.precision,
        "zero_init": config if is_partitioned else None,
        "samples": run.ranks * recipe.micro_batch * recipe.accumulation,
    }
    return run.but(options=dict(run.options) | options)


def with_batch(run: Run, micro_batch: int, accumulation: int) -> Run:
    """Sets both numbers, and removes `train_batch_size`, which DeepSpeed then works out from them."""
    return with_model_matching_config(
        run.with_config({_TOTAL: None, _MICRO: micro_batch, _ACCUMULATION: accumulation})
    )


def _read_config(
    subject: Subject,
    line: int | None,
    micro_batch: int | None,
    precision: str | None,
    has_model: bool,
    assumptions: Assumptions,
) -> Config:
    """Gives the subject's config. With a model, the only "auto" left are those that the model decides."""
    if isinstance(subject, Run):
        return dict(subject.config)
    if isinstance(subject, Mapping):
        config = _fill_auto(subject, has_model)
    elif isinstance(subject, str | Path):
        # Notes on these keys are left out, as they do not bear on memory or the caller has set them.
        unused = ["scheduler", "optimizer.params", "gradient_clipping"]
        if micro_batch:
            unused.append(_MICRO)
        if precision:
            unused += ["bf16", "fp16"]
        config, notes = config_to_check(Path(subject), line, SIZED_BY_THE_MODEL, tuple(unused), has_model)
        assumptions.notes += notes
    else:
        raise BadInput(f"Give a Run, a config or a config file's path, not {type(subject).__name__}.")
    config.pop("scheduler", None)
    if micro_batch is not None and config.get(_MICRO) == "auto":
        config[_MICRO] = micro_batch
    # The caller's precision is a field of the run, which enables the right section by itself.
    for section in ("bf16", "bfloat16", "fp16"):
        if precision and keys.lookup(config, f"{section}.enabled") == "auto":
            config[section]["enabled"] = False
    return config


def _fill_auto(config: Mapping[str, Any], has_model: bool) -> Config:
    """Fills in each "auto" as triage does, but for those that `unstated.py` will work out."""
    adapter = Adapter(deepcopy(dict(config)))
    adapter.fill_auto({})
    for key in SIZED_BY_THE_MODEL:
        adapter.leave_to_trainer(key)
    if has_model:
        adapter.leave_size_to_the_model()
    return adapter.config


def _build_run(subject: Subject, config: Config, micro_batch: int | None, fields: dict[str, Any]) -> Run:
    hollow: dict[str, Any] = {"hollow": True, "device": "cpu", "replay": 0, "resume_at": None, "trace": 0}
    ranks = fields.pop("ranks", None)
    if ranks is None:
        ranks = subject.ranks if isinstance(subject, Run) else _implied_ranks(config)
    if micro_batch is not None:
        # The config's total would no longer be the product of its parts, which DeepSpeed refuses.
        config = {key: value for key, value in config.items() if key != _TOTAL}
        config[_MICRO] = micro_batch
    if isinstance(subject, Run):
        run = subject.but(config=config, ranks=ranks, **hollow)
    else:
        run = Run(config=config, ranks=ranks, **hollow)
    # The caller's fields come last, so that `hollow=False` measures a real run.
    return run.but(**fields)


def _implied_ranks(config: Config) -> int:
    """DeepSpeed requires that the total batch be the micro-batch times the accumulation times the ranks."""
    total, micro, accumulation = (config.get(key) for key in keys.BATCH_KEYS)
    if type(total) is type(micro) is type(accumulation) is int and total >= micro * accumulation > 0:
        return total // (micro * accumulation)
    return USUAL_RANKS


def _choose_attention_kernels(
    run: Run, card: Card | None, attention: str | None, assumptions: Assumptions
) -> Run:
    """A fused kernel keeps no attention scores and the math kernel keeps all, so the card's choice counts."""
    recipe, _ = read_recipe(run.full_config(), run.ranks)
    is_bf16 = recipe.precision == "bf16"
    is_before_ampere = card is not None and card.has_flash is False
    if is_before_ampere and is_bf16:
        assumptions.notes.append(
            "This card is older than Ampere and has no bf16, so Trainer refuses it. Use fp16."
        )
    if attention in ("flash", "math"):
        return run.but(kernels="fused" if attention == "flash" else "math")
    # Of the cards that share a size, the older is the worse case. Whoever trains in bf16 has a newer one.
    may_be_before_ampere = card is not None and card.has_flash is None and not is_bf16
    if is_before_ampere or may_be_before_ampere:
        return run.but(kernels="volta")
    return run


def _prepare_to_measure(run: Run, assumptions: Assumptions) -> Run:
    """Has the run follow its memory for a few steps, none of which writes to NVMe or is skipped."""
    changes: Config = dict.fromkeys(keys.nvme_keys(run.full_config()), "cpu")
    if changes:
        assumptions.notes.append("What would go to NVMe is counted as the host's.")
    if keys.lookup(run.full_config(), "fp16.enabled"):
        # DeepSpeed skips a step that overflows, and the optimizer then makes no moments.
        changes["fp16.loss_scale"] = 1
    return run.with_config(changes, memory=True, steps=_STEPS, epochs=None, eval_every=None)


@dataclass(frozen=True)
class Weighed:
    """The memory of a hollow run, on each rank that can be the highest."""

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
        """These are what the rank itself assumed as it ran, such as that routing is balanced."""
        outlook = self.memory.outlook if self.memory else None
        return outlook["assumptions"] if outlook else []


def weigh(run: Run, card: Card | None) -> Weighed:
    """Trains a hollow run as each rank that can be the highest."""
    return weigh_each({"run": (run, card)})["run"]


def weigh_each(runs: Mapping[str, tuple[Run, Card | None]]) -> dict[str, Weighed]:
    """Weighs several runs. All the ranks that are known to be needed train side by side."""
    arms: dict[str, Run] = {}
    arms_by_name: dict[str, list[str]] = {name: [] for name in runs}
    for name, (run, _) in runs.items():
        for rank in _ranks_to_run(run):
            arm = f"{name}, rank {rank}"
            arms[arm] = _with_few_micro_batches(run).but(hollow_rank=rank)
            arms_by_name[name].append(arm)
    trained = train(arms)

    weighed = {}
    for name, (_, card) in runs.items():
        records = [trained[arm] for arm in arms_by_name[name]]
        weighed[name] = _weigh_ranks(records, card)
    return weighed


def train_for_memory(run: Run) -> Record:
    """Trains a run from `hollow_run` once, with no search for the highest rank."""
    return train(_with_few_micro_batches(run))


def memory_of(record: Record) -> Memory | None:
    """Gives the record's memory, unless the run failed or skipped a step, which leaves its peak too low."""
    if not record.finished or record.steps["skipped"].any():
        return None
    return record.memory


def why_not_measured(record: Record) -> str:
    """Says why `memory_of` gave None."""
    return record.problem or "A step was skipped as an overflow, so the optimizer's memory is missing."


def _ranks_to_run(run: Run) -> list[int]:
    """Under ZeRO-1 and 2 the last rank's gradients come first, while the activations are at their highest."""
    ranks_own_different_tensors = zero_stage(run) in (1, 2) and run.ranks > 1
    return [0, run.ranks - 1] if ranks_own_different_tensors else [0]


def _with_few_micro_batches(run: Run) -> Run:
    """More accumulation takes longer and needs no more memory. A run that counts its collectives keeps it."""
    recipe, _ = read_recipe(run.full_config(), run.ranks)
    if recipe.accumulation > _MOST_MICRO_BATCHES and not run.count:
        return with_batch(run, recipe.micro_batch, _MOST_MICRO_BATCHES)
    return run


def _weigh_ranks(records: list[Record], card: Card | None) -> Weighed:
    """Finds the highest rank, after any further runs that these records show to be needed."""
    records = _add_owner_of_largest_piece(records)
    by_rank = {}
    for record in records:
        memory = memory_of(record)
        if memory is None:
            return Weighed(record, by_rank={})
        by_rank[record.run.hollow_rank] = memory
    highest = max(records, key=lambda record: by_rank[record.run.hollow_rank].device_peak)
    need = need_of(list(by_rank.values()), highest.run)
    weighed = Weighed(highest, by_rank, need)

    is_too_large = card is not None and need.verdict_on(card) == "does_not_fit"
    if is_too_large and "math for grouped queries" in weighed.assumptions:
        # Whether attention falls back to the math kernel depends on the user's torch and transformers. That
        # must not be all that rules the card out, so the bytes that it adds are set apart as doubtful.
        fused = memory_of(train(highest.run.but(kernels="fused")))
        doubtful = max(0, need.tensors - fused.device_peak) if fused else 0
        return replace(weighed, need=replace(need, doubtful=doubtful))
    return weighed


def _add_owner_of_largest_piece(records: list[Record]) -> list[Record]:
    """The rank that owns the largest piece of a tensor can be the highest too. Only a run shows which."""
    first = records[0]
    memory = memory_of(first)
    if not (memory and memory.outlook):
        return records
    owner = memory.outlook["rank_of_largest_piece"]
    if owner is None or owner in [record.run.hollow_rank for record in records]:
        return records
    return [*records, train(first.run.but(hollow_rank=owner))]
