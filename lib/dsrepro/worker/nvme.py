"""Points NVMe offload at the run's own scratch folder. A path from the config is never written to."""

from __future__ import annotations

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from dsrepro.contract.job import Job


def in_scratch(job: Job, folder: Path) -> Job:
    job = replace(job, config=copy.deepcopy(job.config))
    for name, section in _nvme_sections(job).items():
        # Each kind of offload has a folder of its own, which shows whether it wrote anything.
        section["nvme_path"] = str(folder / name)
    return job


def unswapped(job: Job) -> list[str]:
    """Gives the keys that ask for NVMe and have nothing there. DeepSpeed keeps small tensors in memory."""
    keys = []
    for name, section in _nvme_sections(job).items():
        if not any(Path(section["nvme_path"]).rglob("*.swp")):
            keys.append(f"zero_optimization.{name}.device")
    return keys


def _nvme_sections(job: Job) -> dict[str, dict[str, Any]]:
    zero = job.config.get("zero_optimization")
    sections = {}
    for name in ("offload_optimizer", "offload_param"):
        section = zero.get(name) if isinstance(zero, dict) else None
        if isinstance(section, dict) and section.get("device") == "nvme":
            sections[name] = section
    return sections
