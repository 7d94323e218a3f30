"""Reproduce reported DeepSpeed training issues, and write reports fit to attach.

The main calls are these:

    Run, train    Describe a small training run, and train it beside others.
    check         Compare each step of a run with plain PyTorch, and give a `Finding` with a verdict.
    watch         Judge a training command of your own in the same way.
    Study         Gather a notebook's findings and claims into a report.

docs/api.md describes all the public names, and docs/architecture.md says how the package is laid out.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Each public name is imported from its module on first use. Ranks import this package too, and must not pay
# for pandas or seaborn.
_MODULE_BY_NAME = {
    "Arms": "values.record",
    "BadInput": "system.errors",
    "Finding": "values.finding",
    "Record": "values.record",
    "Run": "values.run",
    "Study": "studies.study",
    "WatchedScript": "experiments.watched_script",
    "Words": "studies.words",
    "Workload": "workloads",
    "attribute_time": "experiments.runs",
    "bisect": "experiments.searching",
    "changed_lines": "experiments.locating",
    "check": "experiments.checking",
    "check_each": "experiments.checking",
    "check_parameters": "studies.cells",
    "compare": "experiments.watching",
    "compare_seeds": "analysis.statistics",
    "control": "experiments.replaying",
    "count_work": "experiments.runs",
    "doctor": "launch.machine.machine_check",
    "export_checkpoint": "experiments.exporting",
    "make_reports": "publish.build",
    "measure_noise": "experiments.runs",
    "memory": "experiments.predicting",
    "memory_of_each": "experiments.predicting",
    "mirror_early_step": "worker.hooks",
    "model_loss": "workloads",
    "new_notebook": "publish.catalog",
    "own_release": "values.release_name",
    "read": "intake.paste",
    "releases_between": "experiments.searching",
    "reported": "publish.catalog",
    "script_command": "launch.warm.scripts",
    "shrink": "experiments.reproducing",
    "stored": "launch.store",
    "sweep": "experiments.searching",
    "time_steps": "experiments.runs",
    "train": "experiments.runs",
    "watch": "experiments.watching",
}
__all__ = [*_MODULE_BY_NAME, "plots"]


def __getattr__(name: str) -> Any:
    if name in ("downloads", "forms", "images", "plots"):
        return import_module(f"dsrepro.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'dsrepro' has no attribute {name!r}")
    return getattr(import_module(f"dsrepro.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
