"""Reads what the ranks of an ended job left behind."""

import json
import shutil
from pathlib import Path

from dsrepro.errors import BadInput
from dsrepro.launch import devices
from dsrepro.launch.planning import Plan
from dsrepro.privacy import scrub
from dsrepro.record import Record

MESSAGE_LIMIT = 600


def collect(plan: Plan, folder: Path, timed_out: bool) -> Record:
    try:
        results = [folder / f"rank{rank}.json" for rank in range(plan.job.processes)]
        if not all(path.exists() for path in results):
            return _failure(plan, folder, timed_out)
        raw = [json.loads(path.read_text()) for path in results]
        raw[0]["provenance"] |= {"processor": devices.processor()[0], "cores": devices.cores()}
        return plan.record("finished", raw=raw)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _failure(plan: Plan, folder: Path, timed_out: bool) -> Record:
    """Names the rank that failed first: the others fail only because it has gone."""
    errors = [json.loads(path.read_text()) for path in folder.glob("error*.json")]
    log = folder / "log"
    patches, ran_out = {}, False
    status, details = "crashed", log.read_text(errors="replace")[-4000:] if log.exists() else ""
    if (folder / "killed").exists():
        rank, by = json.loads((folder / "killed").read_text())
        message = f"Rank {rank} was killed by {by}."
        if ran_out := by == "SIGKILL":
            message += " That usually means that the machine ran out of memory."
    elif errors:
        first = min(errors, key=lambda error: error["time"])
        if first["status"] == "bad_input":
            raise BadInput(first["message"])
        status, details, patches, ran_out = (
            first[key] for key in ("status", "details", "patches", "ran_out")
        )
        message = f"Rank {first['rank']}: {first['message']}" if status == "crashed" else first["message"]
    elif ran_out := timed_out:
        message = (
            f"Stopped at the time limit of {plan.run.time_limit:g} s. Raise time_limit if it needs more."
        )
    else:
        message = "The ranks ended without a result or an error."
    message = " ".join(scrub(message).split())
    message += "" if message.endswith((".", "!", "?")) else "."
    shortened = message if len(message) <= MESSAGE_LIMIT else message[:MESSAGE_LIMIT] + "..."
    return plan.record(status, error=shortened, traceback=scrub(details), patches=patches, ran_out=ran_out)
