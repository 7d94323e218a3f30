"""The conditions under which a study's runs were made: settings, hooks, versions and devices."""

import re
from datetime import datetime, timezone
from typing import Any

import pandas as pd

import dsrepro
from dsrepro.analysis.fairness import fairness
from dsrepro.analysis.judge.verdict import judge
from dsrepro.display.markdown import TextTable
from dsrepro.publish.result import Fairness
from dsrepro.system.tables import cell
from dsrepro.values.checks import NAMES
from dsrepro.values.finding import Finding
from dsrepro.values.notes import SHARED_GPUS
from dsrepro.values.record import Arms, Record, notes_of, provenance_of
from dsrepro.values.watched import Watched

MOST_NAMED_RELEASES = 3
# A reader of the first screen does not know the checks' names.
_LOOKS_AT = {
    "loading": "loading",
    "data": "data sharding",
    "forward": "the forward pass",
    "gradient": "gradients",
    "update": "updates",
    "replicas": "weights across ranks",
    "collectives": "collectives",
    "streams": "CUDA streams",
    "saving": "saving",
    "ending": "shutdown",
}


def as_text(table: pd.DataFrame) -> TextTable:
    if not isinstance(table.index, pd.RangeIndex):
        table = table.rename_axis(table.index.name or "").reset_index()
    rows = [[cell(value) for value in row] for row in table.astype(object).to_numpy()]
    # The API calls a set-up an arm, which a report's reader has never heard.
    columns = ["set-up" if name == "arm" else str(name) for name in table.columns]
    return {"columns": columns, "rows": rows}


def hooks_of(records: list[Record]) -> dict[str, str]:
    """Hooks that differ under one name, as those fitted to a cause do, are numbered."""
    sources: dict[str, dict[str, None]] = {}
    for job in (record.job for record in records if record.job):
        for hook in [*job.hooks, *job.reference_hooks]:
            sources.setdefault(hook.name, {})[hook.source] = None
    return {
        name if number == 1 else f"{name} ({number})": source
        for name, each in sources.items()
        for number, source in enumerate(each, 1)
    }


def fairness_of(title: str, arms: Arms) -> Fairness:
    shared, rest = fairness(arms)
    return {"experiment": title, "shared": shared, "table": as_text(rest)}


def provenance_for(records: list[Record], devices: list[str]) -> dict[str, Any]:
    return {
        "dsrepro": dsrepro.__version__,
        **provenance_of(records),
        "device": " and ".join(devices) or "none",
        "date": datetime.now(timezone.utc).date().isoformat(),
    }


def unchecked(findings: list[Finding], records: list[Record]) -> list[str]:
    """These are the checks that no run of a study was put through. A search lists only some."""
    checks = [check for finding in findings for check in finding.checks]
    for record in records:
        if isinstance(record, Watched):
            checks += record.results.checks
        elif record.finished and record.run.replay:
            checks += judge(record).checks
    made = {check.name for check in checks if check.result != "not_run"}
    return [name for name in NAMES if name not in made]


def unchecked_sentence(names: list[str]) -> str:
    if len(names) == len(NAMES):
        return "Not checked: whether the training is correct."
    return f"Not checked: {', '.join(_LOOKS_AT[name] for name in names)}." if names else ""


def scope_of(records: list[Record], devices: list[str]) -> str:
    facts = provenance_for(records, devices)
    if len(releases := facts.get("deepspeed", "").split(", ")) > MOST_NAMED_RELEASES:
        facts["deepspeed"] = f"{releases[0]} to {releases[-1]}"
    if "torch" in facts:
        # A suffix such as +cu130 would suggest a GPU. The list of versions keeps it.
        facts["torch"] = re.sub(r"\+[\w.]+", "", facts["torch"])
    versions = " and ".join(
        f"{name} {facts[name.lower()]}" for name in ("DeepSpeed", "torch") if name.lower() in facts
    )
    if not versions:
        return "No run finished."
    predicted = [record.run.hollow for record in records]
    if all(predicted):
        return f"Predicted on a CPU with {versions}; not confirmed on CUDA."
    how = "Memory is predicted; smaller runs were measured" if any(predicted) else "Measured"
    if devices == ["cpu"]:
        return f"{how} on a CPU with {versions}; not confirmed on CUDA."
    partly = " Experiments that needed more GPUs ran on the CPU, and say so." if "cpu" in devices else ""
    shared = f" {SHARED_GPUS}" if SHARED_GPUS in notes_of(records) else ""
    return f"{how} on {facts.get('gpu', 'a GPU')} with {versions}.{shared}{partly}"
