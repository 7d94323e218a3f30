"""How are finished runs kept? Each is one JSON file, `runs/KEY.json` in the cache.

`key_of` hashes the jobs, the files that they read and their environment. `reuse.py` decides when an entry may
stand for a new run, and calls `save` and `load`. `stored` opens an entry as records, whichever version of
dsrepro wrote it. `pruning.py` lists and clears the whole cache.
"""

import json
import time
from dataclasses import asdict, fields
from itertools import cycle
from pathlib import Path
from typing import Any, TypedDict, cast

from dsrepro.contract.job import Code, Job, job_from_json
from dsrepro.contract.recording import Lines
from dsrepro.contract.results import RankResult
from dsrepro.launch.planning import Plan
from dsrepro.system import files
from dsrepro.system.cache import cache_folder, mark_used
from dsrepro.system.errors import BadInput
from dsrepro.system.files import write_json
from dsrepro.values import format_1
from dsrepro.values.record import Record
from dsrepro.values.run import Run

FORMAT = 2
RankResults = list[RankResult]
# A job has these fields of its run under the same names.
_KEPT_BY_THE_JOB = (
    *("engine", "pipeline_stages", "device", "steps", "epochs", "eval_every", "seed", "replay", "noise"),
    *("count", "trace", "memory", "hollow", "gpu_gb", "coverage", "resume_at", "resume_from", "backward"),
    *("hollow_rank", "kernels"),
)
# JSON cannot hold these as they are, so they are always made from the job.
_NOT_PLAIN = ("workload", "options", "hooks", "reference_hooks")


class StoredRuns(TypedDict):
    """One file of the store."""

    format: int
    checksum: str
    """This is of the results."""
    stored_at: float
    inputs: dict[str, str]
    packages: dict[str, int]
    """These two are empty. They stay because a format never loses a key."""
    jobs: list[dict[str, Any]]
    """These are left as JSON, which `job_from_json` reads whichever version wrote it."""
    runs: list[dict[str, Any]]
    """For each job, this has the plain fields of its run as they were asked for. Old files lack it."""
    results: list[RankResults]


class DamagedRun(BadInput):
    """A file of the store is not whole, or fails its checksum."""

    pass


def key_of(plans: list[Plan], **more: Any) -> str:
    """A hash of what decides these plans' results. `more` adds the conditions of a timed comparison."""
    jobs = []
    for plan in plans:
        job = asdict(plan.job)
        # A file counts by what is in it, not by where it is.
        job["files"] = {name: files.hash_of_path(Path(path)) for name, path in plan.job.files.items()}
        job["environment"] = plan.environment.identity
        job["ranks_on_a_gpu"] = plan.ranks_on_a_gpu
        jobs.append(job)
    return files.hash_of_value({"jobs": jobs, **more})


def save(key: str, plans: list[Plan], results: list[RankResults]) -> None:
    entry: StoredRuns = {
        "format": FORMAT,
        "checksum": files.hash_of_value(results),
        "stored_at": time.time(),
        "inputs": {},
        "packages": {},
        "jobs": [asdict(plan.job) for plan in plans],
        "runs": [_plain_fields(plan.run) for plan in plans],
        "results": results,
    }
    write_json(_path(key), entry)


def load(key: str) -> StoredRuns | None:
    """The entry under `key`, unless it is missing or damaged."""
    try:
        entry = _read(_path(key))
    except BadInput:
        return None
    if entry["format"] != FORMAT:
        return None
    mark_used(_path(key))
    return entry


def stored(path: Path | str) -> list[Record]:
    """The records in a file of the store, whichever version of dsrepro wrote it."""
    entry = _read(Path(path))
    try:
        jobs = [job_from_json(job) for job in entry["jobs"]]
        asked = entry.get("runs") or [_fields_from_job(job) for job in jobs]
        arms = [(_rebuild_run(job, plain), job) for job, plain in zip(jobs, asked, strict=False)]
        records = []
        # A timed comparison has results for every arm in each of its launches, so the arms repeat.
        for (run, job), raw in zip(cycle(arms), entry["results"]):
            record = Record(
                run,
                "finished",
                job=job,
                raw=_migrated(raw, job, entry["format"]),
                patches=raw[0]["patches"],
                from_store=True,
                stored_at=entry.get("stored_at"),
            )
            records.append(record)
        return records
    except (KeyError, TypeError, IndexError):
        raise BadInput(f"{path} describes its run in a way that needs a later version of dsrepro.") from None


def _migrated(raw: RankResults, job: Job, format_number: int) -> RankResults:
    """The ranks' results in the present format."""
    # Older files hold the witness's result under another key.
    if "testimony" in raw[0]:
        raw[0]["witnessed"] = raw[0].pop("testimony")
    if format_number == FORMAT or "recording" not in raw[0]:
        return raw
    for rank, result in enumerate(raw):
        # In a file of format 1 this JSON is not yet what `Lines` describes.
        old_lines = dict(result["recording"])
        result["recording"] = cast(Lines, format_1.of_stored_run(job, rank, old_lines))
    return raw


def _path(key: str) -> Path:
    return cache_folder("runs") / f"{key}.json"


def _read(path: Path) -> StoredRuns:
    try:
        entry: StoredRuns = json.loads(path.read_bytes())
        if entry["format"] > FORMAT:
            raise BadInput(f"{path} has format {entry['format']}, which needs a later version of dsrepro.")
        if entry["checksum"] == files.hash_of_value(entry["results"]):
            return entry
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise DamagedRun(f"{path} is damaged, or is not a stored run.")


def _plain_fields(run: Run) -> dict[str, Any]:
    """The fields of a run that JSON can hold."""
    plain = {field.name: getattr(run, field.name) for field in fields(run) if field.name not in _NOT_PLAIN}
    return plain | {"config": dict(run.config), "arguments": dict(run.arguments)}


def _fields_from_job(job: Job) -> dict[str, Any]:
    """The plain fields of a run as far as its job tells them, for old files that lack `runs`."""
    batch = {
        "per_device_train_batch_size": job.recipe.micro_batch,
        "gradient_accumulation_steps": job.recipe.accumulation,
    }
    return {name: getattr(job, name) for name in _KEPT_BY_THE_JOB} | {
        "config": job.config or job.recipe.batch_keys(),
        "precision": job.recipe.precision,
        "arguments": job.arguments and job.arguments | batch,
        "ranks": job.ranks * job.pipeline_stages,
    }


def _rebuild_run(job: Job, plain: dict[str, Any]) -> Run:
    """Makes the `Run` of a stored job. Functions are given by name, and their source is in the job."""
    places = {name: plain.get(name) for name in ("release", "python")}
    run = Run(
        **{name: value for name, value in plain.items() if name not in places},
        workload=_function_name(job.workload),
        options=job.options | {name: Path(path) for name, path in job.files.items()},
        hooks=[_function_name(hook) for hook in job.hooks],
        reference_hooks=[_function_name(hook) for hook in job.reference_hooks],
    )
    # Run would refuse a checkout or an interpreter that has since been removed.
    for name, place in places.items():
        object.__setattr__(run, name, place)
    return run


def _function_name(code: Code) -> str:
    return f"{code.path}:{code.name}" if code.path else code.name
