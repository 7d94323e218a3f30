"""Reads what the ranks of an ended job left behind."""

import json
import re
import shutil
from pathlib import Path

from dsrepro.cache import cache_root
from dsrepro.errors import BadInput, DiskFull
from dsrepro.launch import devices
from dsrepro.launch.planning import Plan
from dsrepro.privacy import scrub
from dsrepro.record import Record

MESSAGE_LIMIT = 600
FULL_BELOW = 1 << 16
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGXCPU")
_LOST_PEER = re.compile("Connection (closed|reset) by peer|remote process exited|DistNetworkError")
_AWAITS_TURN = re.compile(r'\A[^"]*"[^"]*worker/turns.py", line \d+ in turn\b')


def collect(plan: Plan, folder: Path, timed_out: bool) -> Record:
    try:
        results = [folder / f"rank{rank}.json" for rank in range(plan.job.processes)]
        # Listing the folder makes NFS look again.
        if not set(results) <= set(folder.glob("*")):
            return _failure(plan, folder, timed_out)
        raw = [json.loads(path.read_text()) for path in results]
        raw[0]["provenance"] |= {"processor": devices.processor()[0], "cores": devices.cores()}
        if nodes := len(list(folder.glob("node*.json"))):
            raw[0]["provenance"]["nodes"] = nodes
        return plan.record("finished", raw=raw)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _failure(plan: Plan, folder: Path, timed_out: bool) -> Record:
    """Names the rank that failed first: the others fail only because it has gone."""
    errors = [json.loads(path.read_text()) for path in folder.glob("error*.json")]
    if _is_full(folder) or any(error["status"] == "disk_full" for error in errors):
        raise DiskFull.under(cache_root())
    errors.sort(key=lambda error: error["time"])
    own = [error for error in errors if not _LOST_PEER.search(error["message"])]
    killed, by = json.loads((folder / "killed").read_text()) if (folder / "killed").exists() else (None, None)
    patches, ran_out = {}, False
    status, details = (
        "crashed",
        "".join(log.read_text(errors="replace")[-4000:] for log in folder.glob("log*")),
    )
    timed_out = timed_out or (folder / "timed_out").exists()
    if by and not timed_out and all(error["rank"] != killed for error in own):
        message = f"Rank {killed} was killed by {by}."
        ran_out = by in _FROM_OUTSIDE
        if by == "SIGKILL":
            message += " That usually means that the machine ran out of memory."
    elif timed_out and not own:
        stacks = [folder / f"stack{rank}" for rank in range(plan.job.processes)]
        texts = [stack.read_text(errors="replace") if stack.exists() else "" for stack in stacks]
        details = "".join(f"Rank {rank}: {text}\n" for rank, text in enumerate(texts) if text) or details
        where, ran_out = _stuck(texts), True
        if all(_AWAITS_TURN.search(text) for text in texts):
            status, where = "cannot_test", "It was waiting for another arm's step."
        message = f"Stopped at the time limit of {plan.run.time_limit:g} s. {where}"
        message += " Raise time_limit if it needs more."
    elif errors:
        first = (own or errors)[0]
        if first["status"] == "bad_input":
            raise BadInput(first["message"])
        status, details, patches, ran_out = (
            first[key] for key in ("status", "details", "patches", "ran_out")
        )
        message = f"Rank {first['rank']}: {first['message']}" if status == "crashed" else first["message"]
        if not own and any(folder.glob("node*.json")):
            status, message = "cannot_test", f"A node was lost. {message}"
    else:
        # This says nothing about the release: a launcher or a scheduler has failed, or was stopped.
        status, last = "cannot_test", " ".join(details.strip().splitlines()[-2:])
        message = f"The ranks ended without a result or an error. {last}"
    message = " ".join(scrub(message).split())
    message += "" if message.endswith((".", "!", "?")) else "."
    shortened = message if len(message) <= MESSAGE_LIMIT else message[:MESSAGE_LIMIT] + "..."
    return plan.record(status, error=shortened, traceback=scrub(details), patches=patches, ran_out=ran_out)


def _stuck(stacks: list[str]) -> str:
    """Where the first rank was that was not waiting for the others."""
    for rank, stack in enumerate(stacks):
        if not (innermost := re.search(r'File "(.*)", line (\d+) in (.*)', stack)):
            return f"Rank {rank} did not say where it was."
        file, line, function = innermost.groups()
        if not re.search("torch/distributed/|deepspeed/comm/", file):
            return f"Rank {rank} was in {function} ({Path(file).name}, line {line})."
    return "Every rank was waiting for another."


def _is_full(folder: Path) -> bool:
    """A rank that cannot write cannot say why it failed."""
    return folder.exists() and shutil.disk_usage(folder).free < FULL_BELOW
