"""What the verbs take: a run, a config, or a file that holds one."""

import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from dsrepro.config.keys import nvme_keys
from dsrepro.experiments.triage.setup import USUAL_RANKS, config_to_check
from dsrepro.system.errors import BadInput
from dsrepro.values.run import Run

Subject = Run | Mapping[str, Any] | str | PathLike[str]
MOST_STEPS = 24
MOST_IMPLIED_RANKS = 8


def as_run(subject: Subject, line: int | None = None, **fields: Any) -> tuple[Run, list[str]]:
    """The run, and notes on how a file was read. `fields` replace the run's, and `steps` are all replayed."""
    run, notes = _read(subject, line, fields)
    if not isinstance(subject, Run) and run.workload == "mlp" and not run.options:
        suited = with_suitable_workload(run)
        if suited != run:
            options = " and ".join(f"{name} {value}" for name, value in suited.options.items())
            notes.append(f"The workload is {suited.workload} with {options}, for the config to act on.")
        run = suited
    if "steps" in fields and not run.replay:
        run = run.but(replay=run.steps, count=False, trace=0)
    return run, notes


def with_suitable_workload(run: Run) -> Run:
    """AutoTP and Ulysses need a transformer, and a partition under 1 MiB never goes to NVMe."""
    if run.tensor_ranks > 1:
        heads = math.lcm(4, run.tensor_ranks)
        return run.but(workload="causal_lm", options={"heads": heads, "width": 8 * heads})
    if run.sequence_ranks > 1:
        heads = math.lcm(4, run.sequence_ranks)
        return run.but(
            workload="causal_lm", options={"heads": heads, "width": 8 * heads, "length": 4 * heads}
        )
    if nvme_keys(run.full_config()):
        width = 768 * math.ceil(math.sqrt(run.ranks))
        return run.but(workload="mlp", options={"width": width})
    return run


def _read(subject: Subject, line: int | None, fields: dict[str, Any]) -> tuple[Run, list[str]]:
    if isinstance(subject, Run):
        return subject.but(**fields), []
    if not isinstance(subject, Mapping | str | PathLike):
        raise BadInput(f"Give a Run, a config or a config file's path, not {type(subject).__name__}.")
    config, notes = (subject, []) if isinstance(subject, Mapping) else config_to_check(Path(subject), line)
    # The batch keys are checked against these, so they cannot wait for `but`.
    sizes = {"pipeline_stages": fields.pop("pipeline_stages", 1)}
    if type(resume_at := fields.get("resume_at")) is int:
        sizes["steps"] = max(MOST_STEPS, resume_at + 2)
    if "ranks" in fields:
        return Run(config=config, ranks=fields.pop("ranks"), **sizes).but(**fields), notes
    run = _on_fitting_ranks(config, sizes)
    if run.ranks != USUAL_RANKS:
        notes.append(f"The batch keys do not fit {USUAL_RANKS} ranks, so it ran on {run.ranks}.")
    return run.but(**fields), notes


def _on_fitting_ranks(config: Mapping[str, Any], sizes: dict[str, Any]) -> Run:
    refusals = []
    for ranks in (USUAL_RANKS, *range(1, MOST_IMPLIED_RANKS + 1)):
        try:
            return Run(config=config, ranks=ranks, **sizes)
        except BadInput as error:
            refusals.append(error)
    raise refusals[0]
