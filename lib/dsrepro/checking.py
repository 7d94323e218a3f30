"""`check`: does an engine train as plain PyTorch would with what the config says?"""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from dsrepro.analysis.causes import explain
from dsrepro.analysis.replay import judge
from dsrepro.experiments import train
from dsrepro.finding import Finding
from dsrepro.intake.config_file import read_config
from dsrepro.run import Run

Subject = Run | Mapping[str, Any] | str | PathLike[str]
MOST_STEPS = 24


def check(subject: Subject, **fields: Any) -> Finding:
    """Replays the first steps of a run, a config or a config file. `fields` replace the run's.

    A config is run on 2 ranks with the `mlp` workload, unless `fields` say otherwise.
    """
    if isinstance(subject, Run):
        run = subject.but(**fields)
    else:
        config = subject if isinstance(subject, Mapping) else read_config(Path(subject))
        ranks = fields.pop("ranks", 2)
        run = Run(config=config, ranks=ranks).but(**fields)
    steps = run.replay or (run.steps if "steps" in fields else min(run.steps, MOST_STEPS))
    record = train(run.but(steps=steps, replay=steps, epochs=None, eval_every=None))
    return explain(judge(record), lambda runs: train(runs).all)
