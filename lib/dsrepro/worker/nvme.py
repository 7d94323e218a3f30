"""Where does NVMe offload write, and did it write anything?

A config may come from a stranger, so its `nvme_path` is never written to. Each rank points the offload at
the run's own scratch folder before it builds the engine. Files there then show that it was really used.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from pathlib import Path

from dsrepro.contract.job import Config, Job


def with_scratch_paths(job: Job, folder: Path) -> Job:
    """Gives a copy of the job whose NVMe paths are all inside `folder`."""
    job = replace(job, config=copy.deepcopy(job.config))
    for name, section in _nvme_sections(job).items():
        # Each kind of offload has a folder of its own, which shows whether it wrote anything.
        section["nvme_path"] = str(folder / name)
    return job


def unused_offload_keys(job: Job) -> list[str]:
    """Gives the keys that ask for NVMe and have nothing there. DeepSpeed keeps small tensors in memory."""
    keys = []
    for name, section in _nvme_sections(job).items():
        if not any(Path(section["nvme_path"]).rglob("*.swp")):
            keys.append(f"zero_optimization.{name}.device")
    return keys


def _nvme_sections(job: Job) -> dict[str, Config]:
    zero = job.config.get("zero_optimization")
    sections = {}
    for name in ("offload_optimizer", "offload_param"):
        section = zero.get(name) if isinstance(zero, dict) else None
        if isinstance(section, dict) and section.get("device") == "nvme":
            sections[name] = section
    return sections
