"""Reproduce reported DeepSpeed training issues, and write reports fit to attach."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use: ranks import this package too, and must not pay for pandas or seaborn.
_HOMES = {
    "Arms": "record",
    "BadInput": "errors",
    "Finding": "finding",
    "Record": "record",
    "Run": "run",
    "Study": "report.study",
    "Workload": "workload",
    "bisect": "searching",
    "check": "checking",
    "check_each": "checking",
    "compare_seeds": "analysis.seeds",
    "control": "checking",
    "doctor": "machine_check",
    "make_reports": "report.build",
    "measure_noise": "experiments",
    "mirror_early_step": "analysis.causes.state",
    "new_notebook": "report.catalog",
    "read": "intake.paste",
    "releases_between": "searching",
    "reported": "report.catalog",
    "shrink": "reproducing",
    "stored": "launch.store",
    "sweep": "searching",
    "time_steps": "experiments",
    "train": "experiments",
}
__all__ = [*_HOMES, "plots"]


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("dsrepro.report.plots")
    if name not in _HOMES:
        raise AttributeError(f"module 'dsrepro' has no attribute {name!r}")
    return getattr(import_module(f"dsrepro.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
