"""Which run does the user mean?

`check`, `bisect` and the other verbs take a `Run`, a DeepSpeed config, or the path of a file that holds one.
A config names neither a model nor a number of ranks, so `as_run` chooses ranks that fit its batch keys and a
built-in workload on which its settings have an effect. A note tells of each choice that is not the usual one.
"""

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
# So many steps are replayed unless the user asks for another number.
MOST_STEPS = 24
_MOST_IMPLIED_RANKS = 8


def as_run(subject: Subject, line: int | None = None, **fields: Any) -> tuple[Run, list[str]]:
    """Returns the run, and notes on how a file was read.

    `line` chooses among the configs in a file. `fields` replace the run's, and `steps` are all replayed.
    """
    run, notes = _read(subject, line, fields)
    has_default_workload = run.workload == "mlp" and not run.options
    if has_default_workload and not isinstance(subject, Run):
        suited = with_suitable_workload(run)
        if suited != run:
            options = " and ".join(f"{name} {value}" for name, value in suited.options.items())
            notes.append(f"The workload is {suited.workload} with {options}, for the config to act on.")
        run = suited
    if "steps" in fields and not run.replay:
        run = run.but(replay=run.steps, count=False, trace=0)
    return run, notes


def with_suitable_workload(run: Run) -> Run:
    """Replaces the default workload if the config could not act on it."""
    # AutoTP and Ulysses need a transformer whose heads the ranks can share evenly.
    if run.tensor_ranks > 1:
        heads = math.lcm(4, run.tensor_ranks)
        return run.but(workload="causal_lm", options={"heads": heads, "width": 8 * heads})
    if run.sequence_ranks > 1:
        heads = math.lcm(4, run.sequence_ranks)
        return run.but(
            workload="causal_lm", options={"heads": heads, "width": 8 * heads, "length": 4 * heads}
        )
    if nvme_keys(run.full_config()):
        # A partition under 1 MiB never goes to NVMe, so the weights grow in proportion to the ranks.
        width = 768 * math.ceil(math.sqrt(run.ranks))
        return run.but(workload="mlp", options={"width": width})
    return run


def _read(subject: Subject, line: int | None, fields: dict[str, Any]) -> tuple[Run, list[str]]:
    if isinstance(subject, Run):
        return subject.but(**fields), []
    notes: list[str] = []
    if isinstance(subject, Mapping):
        config = subject
    elif isinstance(subject, str | PathLike):
        config, notes = config_to_check(Path(subject), line)
    else:
        raise BadInput(f"Give a Run, a config or a config file's path, not {type(subject).__name__}.")

    # A `Run` checks its batch keys against these as it is made, so they cannot wait for `but`.
    sizes = {"pipeline_stages": fields.pop("pipeline_stages", 1)}
    resume_at = fields.get("resume_at")
    # A value of any other type, even a bool, is left for `Run` to refuse.
    if type(resume_at) is int:
        sizes["steps"] = max(MOST_STEPS, resume_at + 2)
    if "ranks" in fields:
        ranks = fields.pop("ranks")
        return Run(config=config, ranks=ranks, **sizes).but(**fields), notes

    run = _run_on_fitting_ranks(config, sizes)
    if run.ranks != USUAL_RANKS:
        notes.append(f"The batch keys do not fit {USUAL_RANKS} ranks, so it ran on {run.ranks}.")
    return run.but(**fields), notes


def _run_on_fitting_ranks(config: Mapping[str, Any], sizes: dict[str, Any]) -> Run:
    """DeepSpeed needs train_batch_size to be the micro-batch times the accumulation times the ranks.

    If no number of ranks fits, the error is the one for the usual number.
    """
    refusals = []
    for ranks in (USUAL_RANKS, *range(1, _MOST_IMPLIED_RANKS + 1)):
        try:
            return Run(config=config, ranks=ranks, **sizes)
        except BadInput as error:
            refusals.append(error)
    raise refusals[0]
