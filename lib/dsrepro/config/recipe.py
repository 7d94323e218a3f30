"""What does a DeepSpeed config ask for, in plain PyTorch's terms?

`read_recipe` checks the config against sections.py, and works out the batch, the precision, the clipping, the
optimizer and the scheduler. The reference trains by the `Recipe` that comes out, and the judge holds a run
against it. Beside it come `Remarks`: what the reference cannot follow, and where it follows a default of
DeepSpeed's that may surprise the config's author.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dsrepro.config import keys, sections
from dsrepro.config.keys import Unmirrored
from dsrepro.config.sections import ConfigSections, TypeAndParams, parse
from dsrepro.config.traps import CLIPS_FROM, DOCUMENTED_CLIPPING, OWN_WARMUP_MAX_LR_FROM, Defaults
from dsrepro.contract.job import Config, Recipe
from dsrepro.system.errors import BadInput, unknown

PRECISIONS = ("fp32", "bf16", "fp16")
_NO_OPTIMIZER = (
    "The config has no optimizer, so every engine is given the workload's or torch's default AdamW."
)
_DTYPE_SPELLINGS = {
    "float": "fp32",
    "float32": "fp32",
    "bfloat16": "bf16",
    "bfp16": "bf16",
    "half": "fp16",
    "float16": "fp16",
}
# With one of the values that are listed, each of these optimizer params picks a kernel or restates a default.
_HARMLESS: dict[str, list[bool | None]] = {
    "amsgrad": [False],
    "bias_correction": [True],
    "foreach": [True, False, None],
    "fp32_optimizer_states": [True],
    "fused": [True, False, None],
    "per_head_muon": [False],
    "set_grad_none": [True, False],
}


class AboutOptimizer(str):
    """A note or caveat that rests on the recipe's optimizer. It is void for a script that brings its own."""


@dataclass
class Remarks:
    """What a reader must be told about how a config was understood."""

    notes: list[str] = field(default_factory=list)
    unmirrored: list[Unmirrored] = field(default_factory=list)
    """The reference cannot follow these settings."""
    caveats: list[str] = field(default_factory=list)
    """These clauses join a verdict's first sentence, where the reference follows a documented surprise."""


class RecipeAndRemarks(NamedTuple):
    recipe: Recipe
    remarks: Remarks


def read_recipe(values: Config, ranks: int, defaults: Defaults | None = None) -> RecipeAndRemarks:
    """Returns what the config asks for on `ranks` ranks.

    Of a release's own `defaults`, only those that DeepSpeed documents are followed.
    """
    defaults = defaults or Defaults()
    auto = list(keys.auto_keys(values))
    if auto:
        raise BadInput(
            f'"auto" is filled in by Trainer or accelerate, not by DeepSpeed. Give the values that were '
            f"used for: {', '.join(auto)}. A Run can also take Trainer's own, as arguments={{...}}."
        )
    config = parse(ConfigSections, values)
    remarks = Remarks(
        notes=list(keys.notes_on_dropped_and_unknown(values)), unmirrored=keys.beyond_reference(values)
    )
    micro_batch, accumulation = _micro_batch_and_accumulation(config, ranks, remarks)
    precision = _read_precision(config)
    optimizer, optimizer_settings = _read_optimizer(config.optimizer, remarks)
    recipe = Recipe(
        micro_batch=micro_batch,
        accumulation=accumulation,
        precision=precision,
        accumulation_precision=_read_dtype(config.data_types.grad_accum_dtype) or precision,
        communication_precision=_read_dtype(config.communication_data_type) or precision,
        buffer_precision=_read_dtype(config.data_types.buffer_dtype),
        clipping=_read_clipping(config, defaults, remarks),
        optimizer=optimizer,
        optimizer_settings=optimizer_settings,
        scheduler=config.scheduler.type if config.scheduler else None,
        scheduler_settings=_read_scheduler(config.scheduler, remarks) if config.scheduler else {},
        loss_scaling=_read_loss_scaling(config.fp16) if precision == "fp16" else {},
    )
    if config.scheduler and not remarks.unmirrored:
        _remark_on_schedule(config.scheduler, recipe, defaults, remarks)
    return RecipeAndRemarks(recipe, remarks)


def _micro_batch_and_accumulation(config: ConfigSections, ranks: int, remarks: Remarks) -> tuple[int, int]:
    """Solves total = micro-batch x accumulation x ranks for what the config omits, as DeepSpeed does."""
    total = config.train_batch_size
    micro = config.train_micro_batch_size_per_gpu
    accumulation = config.gradient_accumulation_steps
    if total is None:
        if micro is None:
            raise BadInput("The config needs train_batch_size or train_micro_batch_size_per_gpu.")
        return micro, accumulation or 1
    factors = {"micro-batch": micro, "accumulation": accumulation, "ranks": ranks}
    product = " x ".join(f"{name} {value}" for name, value in factors.items() if value)
    known_product = (micro or 1) * (accumulation or 1) * ranks
    if micro and accumulation:
        if total != known_product:
            fitting_ranks, rest = divmod(total, micro * accumulation)
            other_remedy = f", or use {fitting_ranks} as the number of ranks" if not rest else ""
            raise BadInput(
                f"Impossible batch size: train_batch_size is {total}, but {product} is {known_product}. "
                f"Set it to {known_product}{other_remedy}."
            )
        return micro, accumulation
    if total % known_product:
        raise BadInput(
            f"Impossible batch size: {total} samples per step do not divide by {product}. "
            f"Use a multiple of {known_product}, such as {(total // known_product + 1) * known_product}."
        )
    if not micro:
        return total // known_product, accumulation or 1
    if total > known_product:
        remarks.notes.append(f"train_batch_size {total} implies accumulation {total // known_product}.")
    return micro, total // known_product


def _read_precision(config: ConfigSections) -> str:
    bf16 = config.bf16.enabled or config.bfloat16.enabled
    if bf16 and config.fp16.enabled:
        raise BadInput("The config enables both bf16 and fp16. Turn one off.")
    if bf16:
        return "bf16"
    return "fp16" if config.fp16.enabled else "fp32"


def _read_dtype(spelling: str | None) -> str | None:
    if spelling is None:
        return None
    name = spelling.lower().removeprefix("torch.")
    precision = _DTYPE_SPELLINGS.get(name, name)
    if precision not in PRECISIONS:
        raise unknown("data type in the config", spelling, PRECISIONS)
    return precision


def _read_clipping(config: ConfigSections, defaults: Defaults, remarks: Remarks) -> float:
    """Returns the largest gradient norm, or 0 for no clipping."""
    if config.gradient_clipping is not None:
        return max(0.0, config.gradient_clipping)
    # A release that clips at an undocumented default should differ from the reference.
    if defaults.clipping != DOCUMENTED_CLIPPING:
        return 0.0
    remarks.notes.append(
        f"gradient_clipping is omitted, which means {DOCUMENTED_CLIPPING} from DeepSpeed {CLIPS_FROM}. "
        "The reference clips too."
    )
    remarks.caveats.append(
        "both clip at 1, this release's documented default for an omitted gradient_clipping"
    )
    return DOCUMENTED_CLIPPING


def _read_loss_scaling(section: sections.Fp16) -> dict[str, Any]:
    if not (section.loss_scale or section.loss_scale_window):
        raise BadInput("The config's fp16.loss_scale_window is 0, and a dynamic loss scale needs at least 1.")
    return _declared_values(section)


def _read_optimizer(section: TypeAndParams | None, remarks: Remarks) -> tuple[str, dict[str, Any]]:
    """Returns the name of the reference's optimizer, and its keyword arguments."""
    if section is None:
        remarks.notes.append(AboutOptimizer(_NO_OPTIMIZER))
        return "AdamW", {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.01}
    kind = section.type.lower()
    if kind not in sections.OPTIMIZERS:
        remarks.unmirrored.append(Unmirrored("optimizer", section.type))
        return section.type, {}
    given = parse(sections.OPTIMIZERS[kind], section.params, "optimizer.params.")
    for key, value in (given.model_extra or {}).items():
        if value not in _HARMLESS.get(key, []):
            remarks.unmirrored.append(Unmirrored(f"optimizer.params.{key}"))
    if isinstance(given, sections.Adam):
        return _read_adam(section, given, remarks)
    name = "SGD" if kind == "sgd" else kind.capitalize()
    return name, _declared_values(given)


def _read_adam(section: TypeAndParams, given: sections.Adam, remarks: Remarks) -> tuple[str, dict[str, Any]]:
    kind = section.type.lower()
    name = "AdamW" if kind == "adamw" or given.adam_w_mode else "Adam"
    # DeepSpeed's own kernels default to no weight decay, but with `torch_adam` torch's default applies.
    decay = given.weight_decay
    if decay is None and name == "AdamW" and given.torch_adam:
        decay = 0.01
        remarks.notes.append("weight_decay is omitted and torch_adam is on, so torch's 0.01 applies.")
    if decay and kind == "adam" and "adam_w_mode" not in section.params:
        remarks.notes.append('"Adam" means AdamW unless adam_w_mode is false. The reference uses AdamW too.')
        remarks.caveats.append('both run "Adam" as AdamW, as DeepSpeed documents')
    return name, {"lr": given.lr, "betas": given.betas, "eps": given.eps, "weight_decay": decay or 0.0}


def _read_scheduler(section: TypeAndParams, remarks: Remarks) -> dict[str, Any]:
    if section.type not in sections.SCHEDULERS:
        remarks.unmirrored.append(Unmirrored("scheduler", section.type))
        return {}
    given = parse(sections.SCHEDULERS[section.type], section.params, "scheduler.params.")
    for key, value in section.params.items():
        if value and key in (given.model_extra or {}):
            remarks.unmirrored.append(Unmirrored(f"scheduler.params.{key}"))
    return _declared_values(given)


def _remark_on_schedule(section: TypeAndParams, recipe: Recipe, defaults: Defaults, remarks: Remarks) -> None:
    """Says where the learning rate is not what the config seems to ask for."""
    settings = recipe.scheduler_settings
    optimizer_lr = recipe.optimizer_settings["lr"]
    if settings["last_batch_iteration"] >= 0:
        remarks.caveats.append(
            "both take the first step at the optimizer's own learning rate, since DeepSpeed documents "
            "last_batch_iteration as a way to resume"
        )
    if settings.get("warmup_type", "log") not in ("log", "linear"):
        remarks.caveats.append("both warm up logarithmically, as DeepSpeed does for an unknown warmup_type")
    if section.params.get("warmup_max_lr") is not None:
        return
    if section.type == "WarmupDecayLR" and optimizer_lr != settings["warmup_max_lr"]:
        caveat = AboutOptimizer(
            f"both warm up to {settings['warmup_max_lr']:g}, WarmupDecayLR's documented default, and not to "
            f"the optimizer's {optimizer_lr:g}"
        )
        remarks.caveats.append(caveat)
    elif section.type == "WarmupLR" and defaults.warmup_max_lr not in (None, optimizer_lr):
        remarks.notes.append(
            f"warmup_max_lr is omitted, which this release takes for {defaults.warmup_max_lr:g}. The "
            f"reference warms up to the optimizer's {optimizer_lr:g}, as DeepSpeed does from "
            f"{OWN_WARMUP_MAX_LR_FROM}."
        )


def _declared_values(section: sections.Section) -> dict[str, Any]:
    """Returns the values of the fields that the section's class declares, without the config's extra keys."""
    fields = type(section).model_fields
    return {name: getattr(section, name) for name in fields if not fields[name].exclude}


def with_precision(config: Config, precision: str) -> Config:
    """Returns the config with only this precision on. That precision's other settings are kept."""
    changed = {key: value for key, value in config.items() if key not in ("bf16", "bfloat16", "fp16")}
    if precision != "fp32":
        section = config.get(precision)
        settings = section if isinstance(section, dict) else {}
        changed[precision] = {**settings, "enabled": True}
    return changed


def with_torch_adam(config: Config) -> Config | None:
    """Returns the config with torch's Adam in place of DeepSpeed's kernel, which has to be compiled.

    The result is None if the optimizer uses no Adam, or if the config makes that choice itself.
    """
    section = config.get("optimizer") or {}
    given = section.get("params", {})
    if section.get("type", "").lower() not in ("adam", "adamw", "muon") or "torch_adam" in given:
        return None
    kept = {key: value for key, value in given.items() if value not in _HARMLESS.get(key, [])}
    # The decay is written out, because torch's AdamW has another default than DeepSpeed's.
    params = kept | {"weight_decay": given.get("weight_decay") or 0.0, "torch_adam": True}
    return config | {"optimizer": section | {"params": params}}
