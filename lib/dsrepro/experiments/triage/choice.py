"""Which config, release and number of ranks does a paste speak of?

A thread often gives each of them several times, in forms that deserve more or less trust. These functions
rank the forms, and take the best one that the paste has. Where that one has several values, they return all
or none, so that the caller can ask and need not guess.
"""

import copy

from dsrepro.config.keys import assign
from dsrepro.config.recipe import PRECISIONS
from dsrepro.contract.job import Config
from dsrepro.experiments.triage.adapt import ByKey
from dsrepro.intake.accelerate_settings import OTHER_ENGINES, is_deepspeed_setup, why_not_deepspeed
from dsrepro.intake.items import Item
from dsrepro.intake.paste import Paste
from dsrepro.intake.versions import MAYBE_DEEPSPEED, MENTIONED
from dsrepro.system.errors import BadInput
from dsrepro.values.release_name import is_version

# These go from the most trusted kind of item to the least.
CONFIG_KINDS = ("ds_config", "engine_config_dump", "accelerate_yaml")
_STATED_VERSION_KINDS = ("ds_report", "versions")
_VERSION_KINDS = (*_STATED_VERSION_KINDS, MENTIONED)
_TRAINERS_PACKAGES = ("transformers", "peft", "accelerate")


def config_items(paste: Paste, line: int | None = None) -> list[Item]:
    """Returns the config on `line`, or else all those of the most trusted kind that the paste has."""
    if line:
        return [_item_at(paste, line)]
    for kind in CONFIG_KINDS:
        items = paste.of_kind(kind)
        if kind == "accelerate_yaml":
            items = [item for item in items if is_deepspeed_setup(item)]
        elif kind == "engine_config_dump":
            items = [item for item in items if "zero_optimization.stage" in item.values]
        if items:
            return items
    return []


def _item_at(paste: Paste, line: int) -> Item:
    items = paste.of_kind(*CONFIG_KINDS)
    for item in items:
        if item.line != line:
            continue
        reason = why_not_deepspeed(item) if item.kind == "accelerate_yaml" else None
        if reason:
            raise BadInput(reason)
        return item
    lines = ", ".join(str(item.line) for item in items) or "none"
    raise BadInput(f"No whole config starts on line {line}. The lines on which one does: {lines}.")


def as_config(item: Item) -> Config:
    """Returns a new DeepSpeed config that says what the item does.

    A precision that no config can express, such as fp8, is kept as the key `mixed_precision`.
    """
    if item.kind == "ds_config":
        return copy.deepcopy(item.values)
    config: Config = {}
    for key, value in by_config_key(item).items():
        assign(config, key, value)
    if item.kind == "accelerate_yaml":
        # What accelerate's settings do not say is left to the script.
        config.setdefault("bf16", {"enabled": "auto"})
        config["train_micro_batch_size_per_gpu"] = "auto"
        config.setdefault("gradient_clipping", "auto")
    return config


def resolved_values(
    paste: Paste, kinds: tuple[str, ...] = ("accelerate_yaml", "engine_config_dump")
) -> ByKey:
    """Returns the values with which items of these kinds can fill an "auto". A later kind outranks."""
    values: ByKey = {}
    for kind in kinds:
        item = only_deepspeed_item(paste, kind)
        if item:
            values |= {key: value for key, value in by_config_key(item).items() if value != "auto"}
    return values


def only_deepspeed_item(paste: Paste, kind: str) -> Item | None:
    """Returns the item of this kind that may describe a DeepSpeed run, if there is exactly one."""
    items = [item for item in paste.items if item.kind == kind and item.values]
    items = [item for item in items if item.values.get("distributed_type") in (None, "DEEPSPEED")]
    return items[0] if len(items) == 1 else None


def by_config_key(item: Item) -> ByKey:
    """Returns what the engine's dump or accelerate's settings say, under the keys of a DeepSpeed config."""
    if item.kind == "engine_config_dump":
        values = {key: value for key, value in item.values.items() if key != "world_size"}
    else:
        values = _translate_accelerate_settings(item)
    return {key: value for key, value in values.items() if value is not None}


def _translate_accelerate_settings(item: Item) -> ByKey:
    settings = item.values
    values = {key: settings[key] for key in ("gradient_accumulation_steps", "gradient_clipping")}
    values["zero_optimization.stage"] = settings["zero_stage"]
    for section in ("offload_optimizer", "offload_param"):
        values[f"zero_optimization.{section}.device"] = settings[section] or None
    precision = settings["precision"]
    if precision:
        # accelerate runs fp8 on top of bf16.
        engine_precision = "bf16" if precision == "fp8" else precision
        if engine_precision in PRECISIONS:
            values |= {f"{name}.enabled": engine_precision == name for name in ("bf16", "fp16")}
        if precision not in PRECISIONS:
            values["mixed_precision"] = precision
    return values


def world_size(paste: Paste, item: Item) -> int | None:
    """Returns the number of ranks that the config implies, or else the one on which the other items agree."""
    implied = item.implied.get("data_parallel_size")
    if implied:
        return implied
    sizes = set()
    for other in paste.items:
        states_size = other.kind in ("engine_config_dump", "accelerate_yaml")
        # The settings of a run without DeepSpeed, such as one with FSDP, say nothing of this run.
        if states_size and other.values.get("distributed_type") not in OTHER_ENGINES:
            sizes.add(other.values.get("world_size"))
    sizes.discard(None)
    size = sizes.pop() if len(sizes) == 1 else None
    return size if type(size) is int and size > 0 else None


def releases_named(paste: Paste, stated_only: bool = False) -> list[str]:
    """Returns the releases of DeepSpeed in the most trusted kind of item that names any.

    A ds_report outranks a list of versions, which outranks a sentence. `stated_only` leaves sentences out.
    """
    for kind in _STATED_VERSION_KINDS if stated_only else _VERSION_KINDS:
        versions = list(filter(is_version, _listed_versions(paste, "deepspeed", kind)))
        if versions:
            return versions
    return []


def unpublished_releases(paste: Paste) -> list[str]:
    """Returns DeepSpeed's versions that name nothing which can be installed, as 0.15.0rc1 and 0.14 do."""
    versions = _listed_versions(paste, "deepspeed", *_VERSION_KINDS)
    return [version for version in versions if not is_version(version)]


def other_releases(paste: Paste) -> list[str]:
    """Returns the versions that `releases_named` has outranked, or that may be another package's.

    They matter because a reporter may paste the ds_report of the release that works.
    """
    of_deepspeed = filter(is_version, _listed_versions(paste, "deepspeed", *_VERSION_KINDS))
    of_any_package = _listed_versions(paste, MAYBE_DEEPSPEED, MENTIONED)
    versions = dict.fromkeys([*of_deepspeed, *of_any_package])
    named = releases_named(paste)
    # "0.18" and "0.18.x" are no other release than 0.18.2.
    series = {name.rpartition(".")[0] for name in named}
    return [version for version in versions if version not in named and version.rstrip(".xX*") not in series]


def packages_named(paste: Paste) -> dict[str, str]:
    """Returns the version of each of Trainer's packages for which the paste lists exactly one."""
    listed = {name: _listed_versions(paste, name, "versions") for name in _TRAINERS_PACKAGES}
    return {name: versions[0] for name, versions in listed.items() if len(versions) == 1}


def _listed_versions(paste: Paste, package: str, *kinds: str) -> list[str]:
    versions: list[str] = []
    for item in paste.of_kind(*kinds):
        given = item.values.get(package) or []
        versions += [given] if isinstance(given, str) else given
    # A local suffix, such as a commit after "+", is no part of a release's name.
    return list(dict.fromkeys(version.partition("+")[0] for version in versions))
