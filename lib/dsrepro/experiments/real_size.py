"""The hollow run that stands for a config and a model at their real size."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from dsrepro.config import keys
from dsrepro.config.recipe import read_recipe
from dsrepro.contract.job import SIZED_BY_THE_MODEL, sized_by_width
from dsrepro.datasets.architectures import Model, model_config, width_of
from dsrepro.experiments.subject import Subject
from dsrepro.experiments.triage.setup import USUAL_RANKS, config_to_check
from dsrepro.system.errors import BadInput, unknown
from dsrepro.values.run import Run

ARCHITECTURE = "architecture"
ATTENTIONS = ("sdpa", "eager")
USUAL_TOKENS, MOST_TOKENS, LARGEST_LORA = 2048, 1 << 20, 4096
# The first step makes the moments, and ZeRO-3 prefetches from the second.
STEPS = 2
_TOTAL, _MICRO, _ACCUMULATION = keys.BATCH_KEYS
FUSED_ADAM = (
    "The config has no optimizer, so a fused AdamW is assumed. torch's unfused one needs 4 bytes more for "
    "each parameter that the rank updates, during the step."
)


def hollow_run(
    subject: Subject,
    *,
    model: Model | None = None,
    tokens: int | None = None,
    checkpointing: bool = False,
    lora: int = 0,
    attention: str | None = None,
    micro_batch: int | None = None,
    line: int | None = None,
    **fields: Any,
) -> tuple[Run, list[str]]:
    """The run, and notes on what was assumed. `fields` are the run's."""
    if model is not None and "workload" in fields:
        raise BadInput("Give a model or a workload, not both.")
    if model is None and (tokens is not None or checkpointing or lora or attention):
        raise BadInput("tokens, checkpointing, lora and attention go with a model. A workload has its own.")
    described = None if model is None else model_config(model)
    run, notes = _read(subject, line, micro_batch, described, fields)
    if described is not None:
        options = _options(described, tokens, checkpointing, lora, attention, notes)
        run = run.but(workload=ARCHITECTURE, options=options)
    changes: dict[str, Any] = dict.fromkeys(nvme := keys.nvme_keys(run.full_config()), "cpu")
    if nvme:
        notes.append("What would go to NVMe is counted as the host's.")
    if "optimizer" not in run.config and model is not None and run.abilities.deepspeed:
        changes["optimizer"] = {"type": "AdamW"}
        notes.append(FUSED_ADAM)
    if keys.lookup(run.full_config(), "fp16.enabled"):
        changes["fp16.loss_scale"] = 1  # A step that overflows makes no moments.
    length = {"steps": STEPS, "epochs": None, "eval_every": None}
    return in_step(run.with_config(changes, memory=True, **length)), notes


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


def _read(
    subject: Subject,
    line: int | None,
    micro_batch: int | None,
    model: Mapping[str, Any] | None,
    fields: dict[str, Any],
) -> tuple[Run, list[str]]:
    hollow = {"hollow": True, "device": "cpu", "replay": 0, "resume_at": None, "trace": 0}
    notes: list[str] = []
    if isinstance(subject, Run):
        config = dict(subject.config)
    elif isinstance(subject, Mapping):
        config = dict(subject)
    elif isinstance(subject, str | Path):
        unused = ["scheduler", "optimizer.params", "gradient_clipping", *([_MICRO] if micro_batch else [])]
        unused += ["bf16", "fp16"] if fields.get("precision") else []
        config, notes = config_to_check(Path(subject), line, SIZED_BY_THE_MODEL, tuple(unused))
    else:
        raise BadInput(f"Give a Run, a config or a config file's path, not {type(subject).__name__}.")
    config = _sized(config, model, notes)
    config = _with_sizes_unquoted(config, notes)
    ranks = fields.pop("ranks", None)
    if ranks is None:
        ranks = subject.ranks if isinstance(subject, Run) else _implied_ranks(config)
    if micro_batch is not None:
        config = {key: value for key, value in config.items() if key != _TOTAL} | {_MICRO: micro_batch}
    if isinstance(subject, Run):
        return subject.but(config=config, ranks=ranks, **hollow).but(**fields), notes
    config.pop("scheduler", None)
    return Run(config=config, ranks=ranks, **hollow).but(**fields), notes  # type: ignore[arg-type]


def _sized(config: dict[str, Any], model: Mapping[str, Any] | None, notes: list[str]) -> dict[str, Any]:
    """Fills in the "auto" that Trainer works out from the model's width."""
    left = [key for key in SIZED_BY_THE_MODEL if keys.lookup(config, key) == "auto"]
    if not left:
        return config
    width = width_of(model) if model else None
    sizes = sized_by_width(width) if width else {}
    config = deepcopy(config)
    for key in left:
        keys.assign(config, key, sizes.get(key))
    how = f"as Trainer does, for a width of {width}" if width else "with DeepSpeed's defaults"
    notes.append(f'The bucket sizes that say "auto" are filled in {how}.')
    return config


def _with_sizes_unquoted(config: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """DeepSpeed refuses a size such as "5e8". What it means is plain, so its memory can still be told."""
    config = deepcopy(config)
    keys.read_numbers(config)
    zero = config.get("zero_optimization")
    if not isinstance(zero, dict):
        return config
    for key, text in zero.items():
        if not isinstance(text, str):
            continue
        with suppress(ValueError, OverflowError):
            zero[key] = int(float(text))
            notes.append(
                f'zero_optimization.{key:.80} is the text "{text:.40}", which is taken for {zero[key]:,} '
                "here. DeepSpeed refuses it, so remove the quotes."
            )
    return config


def _implied_ranks(config: Mapping[str, Any]) -> int:
    total, micro, accumulation = (config.get(key) for key in keys.BATCH_KEYS)
    if type(total) is type(micro) is type(accumulation) is int and total >= micro * accumulation > 0:
        return total // (micro * accumulation)
    return USUAL_RANKS


def _options(
    config: dict[str, Any], tokens: Any, checkpointing: Any, lora: Any, attention: Any, notes: list[str]
) -> dict[str, Any]:
    if config.get("quantization_config"):
        raise BadInput("This model is quantized, which needs a GPU's kernels. Give the unquantized one.")
    if tokens is None:
        longest = config.get("max_position_embeddings") or config.get("n_positions")
        tokens = min(longest, USUAL_TOKENS) if type(longest) is int and longest > 0 else USUAL_TOKENS
        notes += [] if "image_size" in config else [f"No length was given, so {tokens} tokens are assumed."]
    for name, value, least, most in (("tokens", tokens, 1, MOST_TOKENS), ("lora", lora, 0, LARGEST_LORA)):
        if type(value) is not int or not least <= value <= most:
            raise BadInput(f"{name} must be a whole number from {least} to {most}, not {value!r}.")
    if type(checkpointing) is not bool:
        raise BadInput(f"checkpointing is True or False, not {checkpointing!r}.")
    if attention not in (None, *ATTENTIONS):
        raise unknown("attention", attention, ATTENTIONS)
    return dict(config=config, tokens=tokens, checkpointing=checkpointing, lora=lora, attention=attention)  # noqa: C408
