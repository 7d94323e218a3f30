"""Turns a DeepSpeed config into the recipe that plain PyTorch follows."""

from dataclasses import dataclass, field
from typing import Any

from dsrepro.config import keys, sections
from dsrepro.config.sections import ConfigSections, TypeAndParams, parse
from dsrepro.config.traps import CLIPS_FROM, DOCUMENTED_CLIPPING, OWN_WARMUP_MAX_LR_FROM, Defaults
from dsrepro.contract.job import Recipe
from dsrepro.system.errors import BadInput, unknown

PRECISIONS = ("fp32", "bf16", "fp16")
NO_OPTIMIZER = (
    "The config has no optimizer, so every engine is given the workload's or torch's default AdamW."
)
_SPELLINGS = {"float": "fp32", "float32": "fp32", "bfloat16": "bf16", "bfp16": "bf16"}
_SPELLINGS |= {"half": "fp16", "float16": "fp16"}
# Optimizer settings that pick a kernel, or restate a default, with the values that do so.
_HARMLESS: dict[str, list[bool | None]] = {
    "amsgrad": [False],
    "bias_correction": [True],
    "foreach": [True, False, None],
    "fp32_optimizer_states": [True],
    "fused": [True, False, None],
    "per_head_muon": [False],
    "set_grad_none": [True, False],
}


@dataclass
class Remarks:
    """What a reader must be told about how a config was understood."""

    notes: list[str] = field(default_factory=list)
    unmirrored: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    """Clauses for a verdict's first sentence: where the reference follows a documented surprise."""


def with_precision(config: dict[str, Any], precision: str) -> dict[str, Any]:
    changed = {key: value for key, value in config.items() if key not in ("bf16", "bfloat16", "fp16")}
    if precision != "fp32":
        section = config.get(precision)
        changed[precision] = {**(section if isinstance(section, dict) else {}), "enabled": True}
    return changed


def with_torch_adam(config: dict[str, Any]) -> dict[str, Any] | None:
    """The same optimizer from torch, if the config asks for DeepSpeed's Adam only by saying nothing."""
    section = config.get("optimizer") or {}
    given = section.get("params", {})
    if section.get("type", "").lower() not in ("adam", "adamw", "muon") or "torch_adam" in given:
        return None
    kept = {key: value for key, value in given.items() if value not in _HARMLESS.get(key, [])}
    params = kept | {"weight_decay": given.get("weight_decay") or 0.0, "torch_adam": True}
    return config | {"optimizer": section | {"params": params}}


def read_recipe(
    values: dict[str, Any], ranks: int, defaults: Defaults | None = None
) -> tuple[Recipe, Remarks]:
    """What `values` asks for on `ranks` ranks, with those of a release's defaults that are documented."""
    defaults = defaults or Defaults()
    if auto := list(keys.auto_keys(values)):
        raise BadInput(
            f'"auto" is filled in by Trainer or accelerate, not by DeepSpeed. Give the values that were '
            f"used for: {', '.join(auto)}. A Run can also take Trainer's own, as arguments={{...}}."
        )
    config = parse(ConfigSections, values)
    remarks = Remarks(list(keys.notes(values)), keys.beyond_reference(values))
    micro_batch, accumulation = _batch(config, ranks, remarks)
    precision = _precision(config)
    optimizer, optimizer_settings = _optimizer(config.optimizer, remarks)
    recipe = Recipe(
        micro_batch=micro_batch,
        accumulation=accumulation,
        precision=precision,
        accumulation_precision=_dtype(config.data_types.grad_accum_dtype) or precision,
        communication_precision=_dtype(config.communication_data_type) or precision,
        buffer_precision=_dtype(config.data_types.buffer_dtype),
        clipping=_clipping(config, defaults, remarks),
        optimizer=optimizer,
        optimizer_settings=optimizer_settings,
        scheduler=config.scheduler.type if config.scheduler else None,
        scheduler_settings=_scheduler(config.scheduler, remarks) if config.scheduler else {},
        loss_scaling=_loss_scaling(config.fp16) if precision == "fp16" else {},
    )
    if config.scheduler and not remarks.unmirrored:
        _remark_on_schedule(config.scheduler, recipe, defaults, remarks)
    return recipe, remarks


def _batch(config: ConfigSections, ranks: int, remarks: Remarks) -> tuple[int, int]:
    total, micro = config.train_batch_size, config.train_micro_batch_size_per_gpu
    accumulation = config.gradient_accumulation_steps
    if total is None:
        if micro is None:
            raise BadInput("The config needs train_batch_size or train_micro_batch_size_per_gpu.")
        return micro, accumulation or 1
    factors = {"micro-batch": micro, "accumulation": accumulation, "ranks": ranks}
    product = " x ".join(f"{name} {value}" for name, value in factors.items() if value)
    known = (micro or 1) * (accumulation or 1) * ranks
    if micro and accumulation:
        if total != known:
            fitting, rest = divmod(total, micro * accumulation)
            other = f", or use {fitting} as the number of ranks" if not rest else ""
            raise BadInput(
                f"Impossible batch size: train_batch_size is {total}, but {product} is {known}. "
                f"Set it to {known}{other}."
            )
        return micro, accumulation
    if total % known:
        raise BadInput(
            f"Impossible batch size: {total} samples per step do not divide by {product}. "
            f"Use a multiple of {known}, such as {(total // known + 1) * known}."
        )
    if not micro:
        return total // known, accumulation or 1
    if total > known:
        remarks.notes.append(f"train_batch_size {total} implies accumulation {total // known}.")
    return micro, total // known


def _precision(config: ConfigSections) -> str:
    bf16 = config.bf16.enabled or config.bfloat16.enabled
    if bf16 and config.fp16.enabled:
        raise BadInput("The config enables both bf16 and fp16. Turn one off.")
    return "bf16" if bf16 else "fp16" if config.fp16.enabled else "fp32"


def _dtype(spelling: str | None) -> str | None:
    if spelling is None:
        return None
    name = spelling.lower().removeprefix("torch.")
    if _SPELLINGS.get(name, name) not in PRECISIONS:
        raise unknown("data type in the config", spelling, PRECISIONS)
    return _SPELLINGS.get(name, name)


def _clipping(config: ConfigSections, defaults: Defaults, remarks: Remarks) -> float:
    if config.gradient_clipping is not None:
        return max(0.0, config.gradient_clipping)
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


def _loss_scaling(section: sections.Fp16) -> dict[str, Any]:
    if not (section.loss_scale or section.loss_scale_window):
        raise BadInput("The config's fp16.loss_scale_window is 0, and a dynamic loss scale needs at least 1.")
    return _declared(section)


def _optimizer(section: TypeAndParams | None, remarks: Remarks) -> tuple[str, dict[str, Any]]:
    if section is None:
        remarks.notes.append(NO_OPTIMIZER)
        return "AdamW", {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.01}
    kind = section.type.lower()
    if kind not in sections.OPTIMIZERS:
        remarks.unmirrored.append(f"optimizer {section.type}")
        return section.type, {}
    given = parse(sections.OPTIMIZERS[kind], section.params, "optimizer.params.")
    for key, value in (given.model_extra or {}).items():
        if value not in _HARMLESS.get(key, []):
            remarks.unmirrored.append(f"optimizer.params.{key}")
    if not isinstance(given, sections.Adam):
        return "SGD" if kind == "sgd" else kind.capitalize(), _declared(given)
    name = "AdamW" if kind == "adamw" or given.adam_w_mode else "Adam"
    decay = given.weight_decay
    if decay is None and name == "AdamW" and given.torch_adam:
        decay = 0.01
        remarks.notes.append("weight_decay is omitted and torch_adam is on, so torch's 0.01 applies.")
    if decay and kind == "adam" and "adam_w_mode" not in section.params:
        remarks.notes.append('"Adam" means AdamW unless adam_w_mode is false. The reference uses AdamW too.')
        remarks.caveats.append('both run "Adam" as AdamW, as DeepSpeed documents')
    return name, {"lr": given.lr, "betas": given.betas, "eps": given.eps, "weight_decay": decay or 0.0}


def _scheduler(section: TypeAndParams, remarks: Remarks) -> dict[str, Any]:
    if section.type not in sections.SCHEDULERS:
        remarks.unmirrored.append(f"scheduler {section.type}")
        return {}
    given = parse(sections.SCHEDULERS[section.type], section.params, "scheduler.params.")
    for key, value in section.params.items():
        if value and key in (given.model_extra or {}):
            remarks.unmirrored.append(f"scheduler.params.{key}")
    return _declared(given)


def _remark_on_schedule(section: TypeAndParams, recipe: Recipe, defaults: Defaults, remarks: Remarks) -> None:
    settings, asked = recipe.scheduler_settings, recipe.optimizer_settings["lr"]
    if settings["last_batch_iteration"] >= 0:
        remarks.caveats.append(
            "both take the first step at the optimizer's own learning rate, since DeepSpeed documents "
            "last_batch_iteration as a way to resume"
        )
    if settings.get("warmup_type", "log") not in ("log", "linear"):
        remarks.caveats.append("both warm up logarithmically, as DeepSpeed does for an unknown warmup_type")
    if section.params.get("warmup_max_lr") is not None:
        return
    if section.type == "WarmupDecayLR" and asked != settings["warmup_max_lr"]:
        remarks.caveats.append(
            f"both warm up to {settings['warmup_max_lr']:g}, WarmupDecayLR's documented default, and not to "
            f"the optimizer's {asked:g}"
        )
    elif section.type == "WarmupLR" and defaults.warmup_max_lr not in (None, asked):
        remarks.notes.append(
            f"warmup_max_lr is omitted, which this release takes for {defaults.warmup_max_lr:g}. The "
            f"reference warms up to the optimizer's {asked:g}, as DeepSpeed does from "
            f"{OWN_WARMUP_MAX_LR_FROM}."
        )


def _declared(section: sections.Section) -> dict[str, Any]:
    fields = type(section).model_fields
    return {name: getattr(section, name) for name in fields if not fields[name].exclude}
