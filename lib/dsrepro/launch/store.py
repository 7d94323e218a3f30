"""Finished runs, as one JSON file each, under a key that covers what can change the result."""

import json
import os
from dataclasses import asdict
from itertools import cycle
from pathlib import Path
from typing import Any, TypedDict

from dsrepro.contract.job import Job, job_from
from dsrepro.launch.machine.environment import PACKAGE
from dsrepro.launch.planning import Plan
from dsrepro.system import digests
from dsrepro.system.cache import cache_folder, mark_used
from dsrepro.system.errors import BadInput
from dsrepro.system.files import write_json
from dsrepro.values.record import Record
from dsrepro.values.run import Run

FORMAT = 1
RankResults = list[dict[str, Any]]


class Entry(TypedDict):
    """One file of the store."""

    format: int
    checksum: str
    """Of the results."""
    inputs: dict[str, str]
    """The signature of each file that the ranks read and the key does not cover."""
    packages: dict[str, int]
    """When each package that they imported was installed."""
    jobs: list[dict[str, Any]]
    """Left as JSON, which `job_from` reads whichever version wrote it."""
    results: list[RankResults]


class Damaged(BadInput):
    pass


def key_of(plans: list[Plan], **more: Any) -> str:
    # A file counts by what is in it, not by where it is.
    described = [
        asdict(plan.job)
        | {"files": {name: digests.of_path(Path(path)) for name, path in plan.job.files.items()}}
        | {"environment": plan.environment.identity, "ranks_on_a_gpu": plan.ranks_on_a_gpu}
        for plan in plans
    ]
    return digests.of_value({"jobs": described, **more})


def load(key: str) -> list[RankResults] | None:
    """The results under `key`, unless they are missing, damaged, or made from files that have changed."""
    try:
        entry = _read(_path(key))
        unchanged = all(_signature(path) == signature for path, signature in entry["inputs"].items()) and all(
            _installed_at(path) == time for path, time in entry["packages"].items()
        )
    except (BadInput, OSError, KeyError, AttributeError):
        return None
    mark_used(_path(key))
    return entry["results"] if unchanged else None


def stored(path: Path | str) -> list[Record]:
    """The records in a file of the store, whichever version of dsrepro wrote it."""
    entry = _read(Path(path))
    try:
        jobs = [job_from(job) for job in entry["jobs"]]
        return [
            Record(_run_of(job), "finished", from_store=True, job=job, raw=raw, patches=raw[0]["patches"])
            for job, raw in zip(cycle(jobs), entry["results"])
        ]
    except (KeyError, TypeError, IndexError):
        raise BadInput(f"{path} describes its run in a way that needs a later version of dsrepro.") from None


def _read(path: Path) -> Entry:
    try:
        entry: Entry = json.loads(path.read_bytes())
        if entry["format"] > FORMAT:
            raise BadInput(f"{path} has format {entry['format']}, which needs a later version of dsrepro.")
        if entry["checksum"] == digests.of_value(entry["results"]):
            return entry
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise Damaged(f"{path} is damaged, or is not a stored run.")


def _run_of(job: Job) -> Run:
    """Functions stand by their names. Their source is in the job."""
    same = ("engine", "pipeline_stages", "device", "steps", "epochs", "eval_every", "seed", "replay", "noise")
    return Run(
        config=job.config or job.recipe.batch_keys(),
        precision=job.recipe.precision,
        workload=job.workload.name,
        options=job.options,
        trace=job.trace,
        arguments=job.arguments and job.arguments | _batch_arguments(job),
        ranks=job.ranks * job.pipeline_stages,
        hooks=[hook.name for hook in job.hooks],
        reference_hooks=[hook.name for hook in job.reference_hooks],
        **{name: getattr(job, name) for name in (*same, "count", "resume_at", "resume_from", "backward")},
    )


def _batch_arguments(job: Job) -> dict[str, int]:
    return {
        "per_device_train_batch_size": job.recipe.micro_batch,
        "gradient_accumulation_steps": job.recipe.accumulation,
    }


def save(key: str, plans: list[Plan], results: list[RankResults], started: float) -> None:
    read = {path for ranks in results for rank in ranks for path in rank.pop("inputs")}
    named = [path for plan in plans for path in plan.job.files.values()]
    sites = {folder for plan in plans for folder in plan.environment.interpreter["sites"]}
    owners = {path: _installed_package(path, sites) for path in read}
    covered = [*named, *_covered_folders(plans)]
    inputs = {
        _stored_name(Path(path))
        for path, package in owners.items()
        if not package and Path(path).exists() and not any(map(Path(path).is_relative_to, covered))
    }
    if any(_changed_since(Path(path), started) for path in [*inputs, *named]):
        return  # Which version the ranks saw is unknown.
    entry: Entry = {
        "format": FORMAT,
        "checksum": digests.of_value(results),
        "inputs": {path: _signature(path) for path in inputs},
        "packages": {package: _installed_at(package) for package in set(owners.values()) if package},
        "jobs": [asdict(plan.job) for plan in plans],
        "results": results,
    }
    write_json(_path(key), entry)


def _path(key: str) -> Path:
    return cache_folder("runs") / f"{key}.json"


def _covered_folders(plans: list[Plan]) -> list[str]:
    """What the key already covers, what is the system's, and by-products of running."""
    folders = ["/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", str(PACKAGE)]
    folders += [str(cache_folder(name)) for name in ("kernels", "releases", "scratch")]
    for facts in (plan.environment.interpreter for plan in plans):
        folders += [facts["stdlib"], str(Path(facts["executable"]).parent)]
    return folders


def _installed_package(path: str, sites: set[str]) -> str | None:
    """An installed package stands for all its files."""
    for folder in sites:
        if path.startswith(folder + os.sep):
            return str(Path(folder, Path(path).relative_to(folder).parts[0]))
    return None


def _installed_at(package: str) -> int:
    marker = Path(package, "__init__.py") if Path(package).is_dir() else Path(package)
    return marker.stat().st_mtime_ns if marker.exists() else 0


def _stored_name(path: Path) -> str:
    """Files here are relative, as code would name them."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _signature(name: str) -> str:
    path = Path(name)
    if path.is_dir():
        return digests.of_value(sorted(each.name for each in path.iterdir() if each.name != "__pycache__"))
    return digests.of_file(path) if path.is_file() else ""


def _changed_since(path: Path, started: float) -> bool:
    return path.is_file() and path.stat().st_mtime > started
