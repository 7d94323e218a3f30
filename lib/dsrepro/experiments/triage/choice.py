"""Which config, release and number of ranks a paste speaks of."""

import copy
from typing import Any

from dsrepro.config.keys import assign
from dsrepro.config.recipe import PRECISIONS
from dsrepro.intake.accelerate_settings import RIVALS, is_deepspeed_setup, why_not_deepspeed
from dsrepro.intake.items import Item
from dsrepro.intake.paste import Paste
from dsrepro.intake.versions import MAYBE_DEEPSPEED, MENTIONED
from dsrepro.system.errors import BadInput
from dsrepro.values.release_name import is_version

CONFIG_KINDS = ("ds_config", "engine_config_dump", "accelerate_yaml")
_OF_TRAINER = ("transformers", "peft", "accelerate")
_VERSION_KINDS = ("ds_report", "versions", MENTIONED)


def config_items(paste: Paste, line: int | None = None) -> list[Item]:
    """The one on `line`; or the configs themselves, else the engine's dumps, else accelerate's settings."""
    if line:
        return [_item_at(paste, line)]
    for kind in CONFIG_KINDS:
        items = paste.of_kind(kind)
        if kind == "accelerate_yaml":
            items = [item for item in items if is_deepspeed_setup(item)]
        if kind == "engine_config_dump":
            items = [item for item in items if "zero_optimization.stage" in item.values]
        if items:
            return items
    return []


def _item_at(paste: Paste, line: int) -> Item:
    items = paste.of_kind(*CONFIG_KINDS)
    for item in items:
        if item.line == line:
            if item.kind == "accelerate_yaml" and (reason := why_not_deepspeed(item)):
                raise BadInput(reason)
            return item
    lines = ", ".join(str(item.line) for item in items) or "none"
    raise BadInput(f"No whole config starts on line {line}. The lines on which one does: {lines}.")


def as_config(item: Item) -> dict[str, Any]:
    """A precision that no config can express, such as fp8, is kept as the key `mixed_precision`."""
    if item.kind == "ds_config":
        return copy.deepcopy(item.values)
    config: dict[str, Any] = {}
    for key, value in by_config_key(item).items():
        assign(config, key, value)
    if item.kind == "accelerate_yaml":
        config.setdefault("bf16", {"enabled": "auto"})
        config |= {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_clipping": config.get("gradient_clipping", "auto"),
        }
    return config


def resolved_values(
    paste: Paste, kinds: tuple[str, ...] = ("accelerate_yaml", "engine_config_dump")
) -> dict[str, Any]:
    """What the engine's dump or accelerate's settings say, by config key, unless there are several."""
    values: dict[str, Any] = {}
    for kind in kinds:
        items = [item for item in paste.items if item.kind == kind and item.values]
        items = [item for item in items if item.values.get("distributed_type") in (None, "DEEPSPEED")]
        if len(items) == 1:
            values |= {key: value for key, value in by_config_key(items[0]).items() if value != "auto"}
    return values


def by_config_key(item: Item) -> dict[str, Any]:
    given = item.values
    if item.kind == "engine_config_dump":
        values = {key: value for key, value in given.items() if key != "world_size"}
    else:
        values = {key: given[key] for key in ("gradient_accumulation_steps", "gradient_clipping")}
        values["zero_optimization.stage"] = given["zero_stage"]
        values |= {
            f"zero_optimization.{k}.device": given[k] or None for k in ("offload_optimizer", "offload_param")
        }
        if precision := given["precision"]:
            # accelerate runs fp8 on top of bf16.
            engines = "bf16" if precision == "fp8" else precision
            if engines in PRECISIONS:
                values |= {f"{name}.enabled": engines == name for name in ("bf16", "fp16")}
            if precision not in PRECISIONS:
                values["mixed_precision"] = precision
    return {key: value for key, value in values.items() if value is not None}


def world_size(paste: Paste, item: Item) -> int | None:
    if implied := item.implied.get("data_parallel_size"):
        return implied
    sizes = {
        other.values.get("world_size")
        for other in paste.items
        if other.kind in CONFIG_KINDS[1:] and other.values.get("distributed_type") not in RIVALS
    } - {None}
    size = sizes.pop() if len(sizes) == 1 else None
    return size if type(size) is int and size > 0 else None


def releases_named(paste: Paste, stated_only: bool = False) -> list[str]:
    """A ds_report outranks a list of versions, which outranks what a sentence mentions."""
    for kind in _VERSION_KINDS[: 2 if stated_only else 3]:
        if versions := list(filter(is_version, _versions_of(paste, "deepspeed", kind))):
            return versions
    return []


def unpublished_releases(paste: Paste) -> list[str]:
    """These are DeepSpeed's, but name nothing that can be installed, as 0.15.0rc1 and 0.14 do."""
    return [each for each in _versions_of(paste, "deepspeed", *_VERSION_KINDS) if not is_version(each)]


def other_releases(paste: Paste) -> list[str]:
    """Those that were outranked, or may be another package's. A ds_report can be of the good one."""
    deepspeeds = filter(is_version, _versions_of(paste, "deepspeed", *_VERSION_KINDS))
    versions = dict.fromkeys([*deepspeeds, *_versions_of(paste, MAYBE_DEEPSPEED, MENTIONED)])
    named = releases_named(paste)
    # "0.18" and "0.18.x" are no other release than 0.18.2.
    series = {name.rpartition(".")[0] for name in named}
    return [version for version in versions if version not in named and version.rstrip(".xX*") not in series]


def packages_named(paste: Paste) -> dict[str, str]:
    """These are the versions of Trainer's packages that the paste lists, where it lists only one."""
    listed = {name: _versions_of(paste, name, "versions") for name in _OF_TRAINER}
    return {name: versions[0] for name, versions in listed.items() if len(versions) == 1}


def _versions_of(paste: Paste, package: str, *kinds: str) -> list[str]:
    versions: list[str] = []
    for item in paste.of_kind(*kinds):
        given = item.values.get(package) or []
        versions += [given] if isinstance(given, str) else given
    return list(dict.fromkeys(version.partition("+")[0] for version in versions))
