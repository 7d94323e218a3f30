"""What does a config do that its author may not expect?

Most surprises are defaults, and two of those have changed between releases. Each kind of reader gets its own
account of them:

    read_defaults   gives a release's own defaults, for the recipe of a run on that release.
    facts           words them for `dsrepro read`, which does not know the release.
    leads           words them for triage, as possible causes of what a reporter saw.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

Flat = dict[str, Any]
"""This is a config by dotted key. It may come from a paste, so any value may have any type."""

# DeepSpeed documents this default for `gradient_clipping`. A release that clips at another departs from that.
DOCUMENTED_CLIPPING = 1.0
LAST_UNCLIPPED = Version("0.19.2")
CLIPS_FROM = Version("0.19.3")
# With no `warmup_max_lr`, older releases warm up to this, and newer ones to the optimizer's own rate.
OLD_WARMUP_MAX_LR = 0.001
LAST_OLD_WARMUP = Version("0.17.1")
OWN_WARMUP_MAX_LR_FROM = Version("0.17.2")


@dataclass(frozen=True)
class Defaults:
    """What one release takes for an omitted `gradient_clipping`, and for WarmupLR's `warmup_max_lr`."""

    clipping: float = 0.0
    warmup_max_lr: float | None = None
    """None means the optimizer's own learning rate."""


def read_defaults(package: Path) -> Defaults:
    """Reads the defaults from the source in a release's `deepspeed` folder.

    A version number would not do: a commit has the next release's number before it has its defaults.
    """
    constants = _source_or_empty(package / "runtime/constants.py")
    schedules = _source_or_empty(package / "runtime/lr_schedules.py")
    clipping = re.search(r"^GRADIENT_CLIPPING_DEFAULT = (\d+\.?\d*)", constants, re.MULTILINE)
    # The number is optional, so that a default of None does not let the search run on into the next class.
    warmup = re.search(r"^class WarmupLR\b.*?warmup_max_lr: [^=]*= (\d+\.?\d*)?", schedules, re.M | re.DOTALL)
    return Defaults(
        clipping=float(clipping[1]) if clipping else 0.0,
        warmup_max_lr=float(warmup[1]) if warmup and warmup[1] else None,
    )


def _source_or_empty(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def facts(flat: Flat) -> Iterator[str]:
    """Yields notes on a config that was only read, and whose release is not known."""
    if _omits_clipping(flat):
        yield (
            f"gradient_clipping is omitted: off through {LAST_UNCLIPPED}, and {DOCUMENTED_CLIPPING} from "
            f"{CLIPS_FROM}."
        )
    if _adam_is_adamw(flat):
        yield '"Adam" runs as AdamW unless adam_w_mode is false.'
    if _omits_warmup_max_lr(flat):
        yield (
            f"With no warmup_max_lr, the learning rate becomes {OLD_WARMUP_MAX_LR} through "
            f"{LAST_OLD_WARMUP}, whatever the optimizer says."
        )


def leads(flat: Flat, version: Version | None, ranks: int | None) -> Iterator[str]:
    """Yields possible causes for a reporter whose run learns worse or more slowly than a baseline."""
    yield from _learning_leads(flat, version)
    yield from _batch_leads(flat, ranks)
    yield from _speed_leads(flat)


def _learning_leads(flat: Flat, version: Version | None) -> Iterator[str]:
    if _omits_clipping(flat) and not (version and version < CLIPS_FROM):
        when = f"on {version}" if version else f"from {CLIPS_FROM}"
        yield (
            f"gradient_clipping is omitted, which {when} means {DOCUMENTED_CLIPPING}. If the baseline does "
            "not clip, that may slow learning."
        )
    if _adam_is_adamw(flat):
        has_decay = flat.get("optimizer.params.weight_decay")
        effect = "may matter, as weight_decay is set" if has_decay else "matters only with weight decay"
        yield f'"Adam" runs as AdamW. Against torch.optim.Adam that {effect}.'
    if _optimizer_type(flat) == "adamw" and "optimizer.params.weight_decay" not in flat:
        yield (
            "weight_decay is omitted: DeepSpeed's default is 0 and torch's AdamW has 0.01, so a "
            "baseline may differ."
        )
    if _omits_warmup_max_lr(flat) and not (version and version >= OWN_WARMUP_MAX_LR_FROM):
        yield (
            f"WarmupLR has no warmup_max_lr. Before {OWN_WARMUP_MAX_LR_FROM} the learning rate then goes to "
            f"{OLD_WARMUP_MAX_LR}, which may not be meant."
        )
    if "lamb" in _optimizer_type(flat) and flat.get("zero_optimization.stage"):
        yield (
            "Under ZeRO, LAMB takes its trust ratio over shards and not layers, so results may "
            "change with the stage."
        )


def _batch_leads(flat: Flat, ranks: int | None) -> Iterator[str]:
    # DeepSpeed derives an omitted accumulation from the other two batch keys.
    total = flat.get("train_batch_size")
    micro = flat.get("train_micro_batch_size_per_gpu")
    if type(total) is not int or type(micro) is not int or "gradient_accumulation_steps" in flat:
        return
    if total > micro * (ranks or 1) > 0:
        factor = total // (micro * ranks) if ranks else f"{total // micro} divided by the number of GPUs"
        yield f"train_batch_size implies accumulation of {factor}. That may mean fewer updates than meant."


def _speed_leads(flat: Flat) -> Iterator[str]:
    offload_keys = [key for key in flat if "offload" in key and key.endswith(("device", "cpu_offload"))]
    if any(flat[key] in ("cpu", "nvme", True) for key in offload_keys):
        yield (
            "Offload is on. It trades time for memory, so on a model that fits on the GPU it may be "
            "the whole slowdown."
        )
    if flat.get("zero_optimization.stage") == 3:
        yield (
            "ZeRO-3 gathers weights in every pass. On a model that fits without it, that may only cost time."
        )


def _optimizer_type(flat: Flat) -> str:
    return str(flat.get("optimizer.type")).lower()


def _omits_clipping(flat: Flat) -> bool:
    return "gradient_clipping" not in flat


def _adam_is_adamw(flat: Flat) -> bool:
    return _optimizer_type(flat) == "adam" and flat.get("optimizer.params.adam_w_mode") is not False


def _omits_warmup_max_lr(flat: Flat) -> bool:
    return flat.get("scheduler.type") == "WarmupLR" and "scheduler.params.warmup_max_lr" not in flat
