"""Turns a DeepSpeed config into the recipe that plain PyTorch follows."""

from dataclasses import dataclass, field
from typing import Any

from dsrepro.config import screen, sections
from dsrepro.config.defaults import Defaults
from dsrepro.config.sections import Config, Named, parse
from dsrepro.errors import BadInput, unknown
from dsrepro.job import Recipe

PRECISIONS = ("fp32", "bf16", "fp16")
_SPELLINGS = {"float": "fp32", "float32": "fp32", "bfloat16": "bf16", "bfp16": "bf16"}
_SPELLINGS |= {"half": "fp16", "float16": "fp16"}
# Optimizer settings that pick a kernel, or restate a default, with the values that do so.
_HARMLESS: dict[str, list[bool | None]] = {
    "amsgrad": [False],
    "bias_correction": [True],
    "foreach": [True, False, None],
    "fp32_optimizer_states": [True],
    "fused": [True, False, None],
    "set_grad_none": [True, False],
}


@dataclass
class Remarks:
    """What a reader must be told about how a config was understood."""

    notes: list[str] = field(default_factory=list)
    unmirrored: list[str] = field(default_factory=list)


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
    if section.get("type", "").lower() not in ("adam", "adamw") or "torch_adam" in given:
        return None
    kept = {key: value for key, value in given.items() if value not in _HARMLESS.get(key, [])}
    params = kept | {"weight_decay": given.get("weight_decay") or 0.0, "torch_adam": True}
    return config | {"optimizer": section | {"params": params}}


def read_recipe(
    values: dict[str, Any], ranks: int, defaults: Defaults | None = None
) -> tuple[Recipe, Remarks]:
    """What `values` asks for on `ranks` ranks, with one release's defaults."""
    defaults = defaults or Defaults()
    if auto := list(screen.auto_keys(values)):
        raise BadInput(
            f'"auto" is filled in by Trainer or accelerate, not by DeepSpeed. Give the values that were '
            f"used for: {', '.join(auto)}."
        )
    config = parse(Config, values)
    remarks = Remarks(list(screen.notes(values)), screen.beyond_reference(values))
    micro_batch, accumulation = _batch(config, ranks, remarks)
    precision = _precision(config)
    optimizer, optimizer_settings = _optimizer(config.optimizer, remarks)
    recipe = Recipe(
        micro_batch=micro_batch,
        accumulation=accumulation,
        precision=precision,
        accumulation_precision=_dtype(config.data_types.grad_accum_dtype) or precision,
        communication_precision=_dtype(config.communication_data_type) or precision,
        buffer_precision=precision if defaults.casts_buffers else _dtype(config.data_types.buffer_dtype),
        clipping=_clipping(config, defaults, remarks),
        optimizer=optimizer,
        optimizer_settings=optimizer_settings,
        scheduler=config.scheduler.type if config.scheduler else None,
        scheduler_settings=_scheduler(config.scheduler, defaults, remarks) if config.scheduler else {},
        loss_scaling=_declared(config.fp16) if precision == "fp16" else {},
    )
    return recipe, remarks


def _batch(config: Config, ranks: int, remarks: Remarks) -> tuple[int, int]:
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


def _precision(config: Config) -> str:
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


def _clipping(config: Config, defaults: Defaults, remarks: Remarks) -> float:
    if config.gradient_clipping is not None:
        return config.gradient_clipping
    if defaults.clipping:
        remarks.notes.append(
            f"gradient_clipping is omitted, which means {defaults.clipping} from DeepSpeed 0.19.3. "
            "The reference clips too."
        )
    return defaults.clipping


def _optimizer(section: Named | None, remarks: Remarks) -> tuple[str, dict[str, Any]]:
    if section is None:
        remarks.notes.append("The config has no optimizer, so every engine is given torch's default AdamW.")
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
        return "SGD" if kind == "sgd" else "Lamb", _declared(given)
    name = "AdamW" if kind == "adamw" or given.adam_w_mode else "Adam"
    decay = given.weight_decay
    if decay is None and name == "AdamW" and given.torch_adam:
        decay = 0.01
        remarks.notes.append("weight_decay is omitted and torch_adam is on, so torch's 0.01 applies.")
    if decay and kind == "adam" and "adam_w_mode" not in section.params:
        remarks.notes.append('"Adam" means AdamW unless adam_w_mode is false. The reference uses AdamW too.')
    return name, {"lr": given.lr, "betas": given.betas, "eps": given.eps, "weight_decay": decay or 0.0}


def _scheduler(section: Named, defaults: Defaults, remarks: Remarks) -> dict[str, Any]:
    if section.type not in sections.SCHEDULERS:
        remarks.unmirrored.append(f"scheduler {section.type}")
        return {}
    given = parse(sections.SCHEDULERS[section.type], section.params, "scheduler.params.")
    for key, value in (given.model_extra or {}).items():
        if value and (key, value) != ("last_batch_iteration", -1):
            remarks.unmirrored.append(f"scheduler.params.{key}")
    settings = _declared(given)
    if settings.get("warmup_max_lr", 0) is None:
        settings["warmup_max_lr"] = defaults.warmup_max_lr
    return settings


def _declared(section: sections.Section) -> dict[str, Any]:
    return {name: getattr(section, name) for name in type(section).model_fields}
