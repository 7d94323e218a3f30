"""When may an earlier run stand for a new one?

What a user's code reads cannot be listed, so only runs that are wholly dsrepro's own are taken from the
store. Any run may be shared within one call, as `check` and `shrink` ask for the same run many times. The
runner asks `find` before it starts a job, and gives each finished one to `keep`. A record or finding that
rests on the store says so.
"""

import ast
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from dsrepro.launch import per_call, store
from dsrepro.launch.planning import Plan
from dsrepro.launch.sending.source import built_in_workloads
from dsrepro.launch.store import RankResults
from dsrepro.values.finding import Finding
from dsrepro.values.mirrors import Mirror
from dsrepro.values.record import PARTLY_FROM_STORE, Record

FRESH = "DSREPRO_FRESH"
# These go to `from_pretrained`, which follows a folder's files to others, as from an adapter to its base.
_PRETRAINED = {"finetune": "pretrained", "layoutlm": "weights"}
Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Earlier:
    """The results of a run, or of each arm in each launch of a timed comparison."""

    results: list[RankResults]
    stored_at: float | None = None
    """This is when they were stored, or None if the present call made them."""

    def record(self, plan: Plan, index: int = 0) -> Record:
        from_store = self.stored_at is not None
        raw = self.results[index]
        return plan.record("finished", raw=raw, from_store=from_store, stored_at=self.stored_at)


@dataclass
class _Call:
    """What one call of a verb, such as `check`, has run or reused so far."""

    # These are not read back from the store, where another process may have put a run on other inputs.
    made: dict[str, Earlier] = field(default_factory=dict)
    taken_from_store: int = 0


_present_call: ContextVar[_Call | None] = ContextVar("present_call", default=None)


def find(key: str, plans: list[Plan]) -> Earlier | None:
    """The results that may stand for these plans: this call's own, or else those in the store."""
    call = _present_call.get() or _Call()
    if key in call.made:
        return call.made[key]
    if wants_fresh_runs() or not all(map(_key_covers, plans)):
        return None
    entry = store.load(key)
    if entry is None:
        return None
    call.taken_from_store += 1
    return Earlier(entry["results"], entry["stored_at"])


def keep(key: str, plans: list[Plan], results: list[RankResults], **more: Any) -> None:
    """Stores finished results, and shares them with the rest of this call. `more` also went into `key`."""
    files = [Path(path) for plan in plans for path in plan.job.files.values()]
    if not all(map(Path.exists, files)) or store.key_of(plans, **more) != key:
        return  # A file changed meanwhile, and which version the ranks saw is unknown.
    store.save(key, plans, results)
    call = _present_call.get()
    if call:
        call.made[key] = Earlier(results)


@contextmanager
def one_call() -> Iterator[_Call]:
    """Inside this, a run that has finished is not made again. An inner one is part of the outer one."""
    call = _present_call.get() or _Call()
    token = _present_call.set(call)
    try:
        with per_call.remembering():
            yield call
    finally:
        _present_call.reset(token)


def as_one_call(verb: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """Runs `verb` inside `one_call`, and sees to it that its finding says if the store was used."""

    @wraps(verb)
    def called(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Answer:
        with one_call() as call:
            taken_before = call.taken_from_store
            answer = verb(*arguments, **keywords)
        if call.taken_from_store == taken_before or not isinstance(answer, Finding):
            return answer
        if any(record.from_store for record in answer.records):
            return answer
        # A finding does not list every run behind it, such as those that tested a cause.
        return replace(answer, remarks=[*answer.remarks, PARTLY_FROM_STORE])

    return called


def wants_fresh_runs() -> bool:
    return os.environ.get(FRESH, "").strip().lower() not in ("", "0", "false", "no")


def _key_covers(plan: Plan) -> bool:
    """Whether the key holds everything that the run reads."""
    run = plan.run
    if plan.job.script or plan.job.prelude or run.workload not in built_in_workloads():
        return False
    hooks = [*run.hooks, *run.reference_hooks] if run.replay else run.hooks
    return all(map(_is_our_hook, hooks)) and _key_covers_files(plan)


def _is_our_hook(hook: Any) -> bool:
    # `__module__` would not do, since functools.wraps copies ours onto a user's function.
    home = getattr(hook, "__globals__", {}).get("__name__", "")
    return isinstance(hook, Mirror) or home.startswith("dsrepro.worker.")


def _key_covers_files(plan: Plan) -> bool:
    """Whether each file that the workload is given is in the key by its contents."""
    job = plan.job
    pretrained_option = _PRETRAINED.get(job.workload.name, "")
    if plan.run.options.get(pretrained_option):
        return False
    # A file that is named by text is in the key by its name alone.
    if any(job.options.get(name) for name in _file_options(plan)):
        return False
    return not any(links_to_a_folder(Path(path)) for path in job.files.values())


def _file_options(plan: Plan) -> Iterator[str]:
    """The workload's arguments that are declared as a Path. Importing it to ask would import torch."""
    workload = plan.job.workload
    for node in ast.parse(workload.source).body:
        if isinstance(node, ast.FunctionDef) and node.name == workload.name:
            for argument in [*node.args.args, *node.args.kwonlyargs]:
                if argument.annotation and "Path" in ast.unparse(argument.annotation):
                    yield argument.arg


def links_to_a_folder(path: Path) -> bool:
    """Whether a link to a folder is under `path`. A hash follows none, as it could lead in a circle."""
    return any(Path(parent, name).is_symlink() for parent, folders, _ in os.walk(path) for name in folders)
