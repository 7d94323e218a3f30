"""Turns the runs of one comparison into jobs on one device."""

import ast
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dsrepro.config import screen
from dsrepro.config.recipe import read_recipe
from dsrepro.errors import BadInput, unknown
from dsrepro.job import Code, Job, Placement
from dsrepro.launch import devices, environment
from dsrepro.launch.environment import Environment
from dsrepro.record import Record
from dsrepro.run import Run
from dsrepro.source import find_code


@dataclass(frozen=True)
class Plan:
    label: str
    run: Run
    job: Job
    environment: Environment
    notes: list[str]
    refusal: str | None
    """Why the run cannot be tested here, if it cannot."""

    def placement(self, **more: Any) -> Placement:
        import_path = [str(Path(entry).absolute()) for entry in sys.path]
        return replace(Placement(str(Path.cwd()), import_path, self.run.time_limit), **more)

    def record(self, status: str, **more: Any) -> Record:
        patches = more["raw"][0]["notes"] if more.get("raw") else []
        return Record(self.run, status, job=self.job, notes=[*self.notes, *patches], **more)


def plan(runs: Sequence[tuple[str, Run]]) -> list[Plan]:
    for label, run in runs:
        if not isinstance(run, Run):
            raise BadInput(f"The arm {label!r} must be a Run, not {type(run).__name__}.")
    wanted = {run.device for _, run in runs} - {"auto"}
    if len(wanted) > 1:
        raise BadInput("The arms of one comparison must share a device, and these ask for cpu and cuda.")
    needed = max(1 if run.engine == "pytorch" else run.ranks for _, run in runs)
    available = 0 if wanted == {"cpu"} else len(devices.gpus())
    choice = devices.choose(wanted.pop() if wanted else "auto", needed, available)
    where = environment.current(choice.device)
    return [_plan_one(label, run.but(device=choice.device), where, choice) for label, run in runs]


def _plan_one(label: str, run: Run, where: Environment, choice: devices.Choice) -> Plan:
    config = run.full_config()
    recipe, remarks = read_recipe(config, run.ranks, where.release)
    files = {name: value.absolute() for name, value in run.options.items() if isinstance(value, Path)}
    for name, path in files.items():
        if not path.exists():
            raise BadInput(f"The option {name} names {path}, which does not exist.")
    workload = find_code(run.workload)
    _check_options(workload, list(run.options))
    job = Job(
        engine=run.engine,
        ranks=run.ranks,
        device=run.device,
        # The other engines follow the recipe alone, so one reference serves every ZeRO stage.
        config={key: value for key, value in config.items() if key not in screen.DROPPED}
        if run.engine in ("deepspeed", "accelerate")
        else {},
        recipe=recipe,
        workload=workload,
        options={name: value for name, value in run.options.items() if name not in files},
        files={name: str(path) for name, path in files.items()},
        hooks=[find_code(hook) for hook in run.hooks],
        reference_hooks=[find_code(hook) for hook in run.reference_hooks] if run.replay else [],
        steps=run.steps,
        epochs=run.epochs,
        eval_every=run.eval_every,
        seed=run.seed,
        replay=run.replay,
        noise=run.noise,
    )
    refusal = choice.refusal
    if remarks.unmirrored and (run.replay or not job.config):
        refusal = f"The reference cannot mirror {', '.join(remarks.unmirrored)}."
    elif nvme := screen.nvme_keys(job.config):
        refusal = f"NVMe offload writes where the config says, so it is not run: {', '.join(nvme)}."
    notes = [choice.note, *remarks.notes] if choice.note else remarks.notes
    return Plan(label, run, job, where, notes, refusal)


def _check_options(workload: Code, options: list[str]) -> None:
    for node in ast.parse(workload.source).body:
        if isinstance(node, ast.FunctionDef) and node.name == workload.name and not node.args.kwarg:
            accepted = [argument.arg for argument in [*node.args.args, *node.args.kwonlyargs]]
            for option in set(options) - set(accepted):
                raise unknown(f"option of the workload {workload.name}:", option, accepted)
