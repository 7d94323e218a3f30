"""How are finished runs kept? Each is one JSON file, `runs/KEY.json` in the cache.

`key_of` hashes the jobs, the files that they read and their environment. `reuse.py` decides when an entry may
stand for a new run, and calls `save` and `load`. `stored` opens an entry as records, whichever version of
dsrepro wrote it. `entries` and `prune`, at the end, list and clear the whole cache for `dsrepro cache`.
"""

import json
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, fields
from itertools import cycle
from pathlib import Path
from typing import Any, TypedDict, cast

from filelock import FileLock, Timeout

from dsrepro.contract.job import Code, Job, job_from_json
from dsrepro.contract.recording import Lines
from dsrepro.contract.results import RankResult
from dsrepro.launch.machine.machine_lock import machine
from dsrepro.launch.planning import Plan
from dsrepro.system import files
from dsrepro.system.cache import cache_folder, cache_root, mark_used
from dsrepro.system.errors import BadInput, unknown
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
# The cache may be a folder that holds other things too, so only names of these forms are ours.
KINDS = {
    "runs": r"[0-9a-f]{64}\.(json|[0-9a-f]{32})",
    "releases": r"\d+\.\d+\.\d+|(local|git|packages)\.[0-9a-f]{12}",
    "kernels": r".+-(cpu|cuda)-[0-9a-f]{12}",
    "downloads": r"resnet\d+\.safetensors|256_ObjectCategories\.tar|dataset\.zip",
    "images": r"[0-9a-f]{24}",
    "forms": r"(funsd|generated)-[0-9a-f]{12}",
    "scratch": r"(jobs|edit)-\w{8}",
}
_UNFINISHED = r"\.partial|\.unfinished-\w+"
DAY = 86_400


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


@dataclass(frozen=True)
class CacheEntry:
    """One file or folder in the cache. `kind` is a key of `KINDS`."""

    kind: str
    path: Path
    bytes: int
    days: float
    """This is the time since it was last used."""
    about: str
    leftover: bool
    """It is damaged, or was never finished."""


def entries(kinds: Sequence[str] = ()) -> Iterator[CacheEntry]:
    """What the cache holds of these kinds, or of all kinds if none is named."""
    for kind in kinds:
        if kind not in KINDS:
            raise unknown("kind of entry", kind, KINDS)
    for kind in dict.fromkeys(kinds or KINDS):
        for path in sorted((cache_root() / kind).glob("*")):
            if re.fullmatch(f"({KINDS[kind]})({_UNFINISHED})?", path.name):
                with suppress(FileNotFoundError):
                    yield _inspect_entry(kind, path)


def prune(kinds: Sequence[str] = (), older_than: float | None = None) -> list[CacheEntry]:
    """Removes leftovers and, given a number of days, whatever is older. Gives what it removed."""
    if older_than is not None and not older_than >= 0:
        raise BadInput(f"The age is a number of days from 0, not {older_than}.")
    removed = []
    # Having the machine to ourselves means that no run is using what is removed.
    with machine(alone=True):
        for entry in entries(kinds):
            if entry.leftover or (older_than is not None and entry.days >= older_than):
                name = entry.path.name.partition(".unfinished")[0].removesuffix(".partial")
                lock = entry.path.with_name(f"{name}.lock")
                # What another process is making is not left over.
                with suppress(Timeout), FileLock(lock, timeout=0) if lock.exists() else nullcontext():
                    _remove(entry.path, name)
                    removed.append(entry)
    return removed


def _remove(path: Path, name: str) -> None:
    if path.is_dir() and not path.is_symlink():
        # It is renamed first, so that half a folder is never taken for a whole one.
        shutil.rmtree(path.rename(path.with_name(f"{name}.unfinished-{uuid.uuid4().hex}")))
    else:
        path.unlink()


def _inspect_entry(kind: str, path: Path) -> CacheEntry:
    members = [path, *path.rglob("*")] if path.is_dir() else [path]
    leftover = ".unfinished" in path.name or path.suffix == ".partial"
    about = "unfinished" if leftover else ""
    if kind == "runs" and not leftover:
        try:
            about = "; ".join(dict.fromkeys(map(_summary, stored(path))))
        except DamagedRun:
            about = "damaged"
            leftover = True
        except BadInput:
            about = "from a later version of dsrepro"
    # A download is read for its checksum at each use. The rest are marked.
    status = path.lstat()
    used = max(status.st_mtime, status.st_atime) if kind == "downloads" else status.st_mtime
    days = max(0, time.time() - used) / DAY
    return CacheEntry(kind, path, sum(member.lstat().st_size for member in members), days, about, leftover)


def _summary(record: Record) -> str:
    run = record.run
    version = record.provenance.get("deepspeed")
    engine = f"{run.engine} {version}" if version else run.engine
    return f"{run.workload}, {engine}, {run.ranks} rank(s), {run.steps} step(s), seed {run.seed}"
