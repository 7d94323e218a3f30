"""What exactly will be run, and where? This file turns the runs of one comparison into jobs on one device.

`plan` chooses the device that all the arms share, and installs the releases that they name. For each `Run` it
then reads the config into a recipe, which is what the reference follows, and turns the workload and hooks
into source. The resulting `Plan` holds the `Job` for the ranks, with the notes and caveats that its record
will carry. A run that cannot be tested here gets a plan with a `refusal`, and is never started.
"""

import ast
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from dsrepro.config import keys
from dsrepro.config.keys import SEQUENCE_RANKS, TENSOR_RANKS, ranks_for
from dsrepro.config.recipe import read_recipe, with_torch_adam
from dsrepro.config.traps import read_defaults
from dsrepro.contract.job import Code, Config, Job, Placement, Recipe
from dsrepro.launch import setbacks
from dsrepro.launch.machine import cluster, devices, environment
from dsrepro.launch.machine.environment import Environment
from dsrepro.launch.releases.install import install_all
from dsrepro.launch.sending.source import Prelude, find_code, prelude_for
from dsrepro.system.errors import BadInput, unknown
from dsrepro.values.mirrors import Mirror
from dsrepro.values.record import CpuNote, PatchNote, Record
from dsrepro.values.run import Run

_TORCH_ADAM_NOTE = (
    "On a CPU, a named release runs torch's Adam with the same settings in place of its own kernel, which "
    'takes minutes to compile for each release. "torch_adam": false keeps the kernel.'
)
# These patches change a run's numbers or spare it a crash, so a record that had one carries a caveat.
_CAVEATS = {
    "cast_batch_norm_buffers": (
        "BatchNorm's statistics are cast for it, as this release crashes without data_types.buffer_dtype"
    ),
    "cast_for_the_model": "the reference too rounds the buffers that the model cannot use in fp32",
}


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start: what was asked for, what the ranks are given, and what they run on."""

    label: str
    run: Run
    job: Job
    environment: Environment
    notes: list[str]
    refusal: str | None
    """This says why the run cannot be tested here, if it cannot."""
    ranks_on_a_gpu: int = 1
    caveats: list[str] = field(default_factory=list)

    def placement(self, **more: Any) -> Placement:
        """Where and how the job is started. Unlike the job, this is no part of the store's key."""
        if self.environment.is_own_python:
            folders = [Path(entry).absolute() for entry in sys.path]
        else:
            # Another interpreter must not see the packages that are installed for this one.
            folders = [Path.cwd()]
        import_path = list(map(str, folders))
        placement = Placement(str(Path.cwd()), import_path, self.run.time_limit, **more)
        nodes = cluster.chosen()
        if not nodes:
            return placement
        node_count = min(nodes.nodes, self.job.processes)
        commands = nodes.commands(self._node_program(), node_count, alone=placement.turns is not None)
        gpus = placement.gpus if nodes.is_this_machine else []
        return replace(placement, nodes=commands, node_count=node_count, gpus=gpus)

    def _node_program(self) -> list[str]:
        """The command for each node. A node has no release server, so the release goes on its PYTHONPATH."""
        where = self.environment
        imports = os.pathsep.join(filter(None, [str(where.release or ""), where.set_here["PYTHONPATH"]]))
        variables = [f"{name}={value}" for name, value in (where.set_here | {"PYTHONPATH": imports}).items()]
        return ["env", *variables, where.interpreter["executable"], "-m", "dsrepro.launch.servers.node"]

    def record(self, status: str, **more: Any) -> Record:
        """Makes this run's record, and notes a setback if the machine decided the outcome."""
        if more.get("raw"):
            more["patches"] = more["raw"][0]["patches"]
        patches = [PatchNote(f"Patch {name}: {effect}") for name, effect in more.get("patches", {}).items()]
        notes = [*self.notes, *patches]
        caveats = self.caveats + [_CAVEATS[name] for name in more.get("patches", {}) if name in _CAVEATS]
        record = Record(self.run, status, job=self.job, notes=notes, caveats=caveats, **more)
        # A deadlock in DeepSpeed also runs out of time, but it would on any machine.
        ran_out = record.ran_out and record.raised_in != "deepspeed"
        # If a rank gave the reason, such as something that an old release lacks, that will not change either.
        is_unexplained = status == "cannot_test" and record.origin is None and record.failed_rank is None
        if ran_out or record.origin == "machine" or is_unexplained:
            setbacks.note()
        return record

    def refused(self, other: "Plan") -> Record:
        """The record of a run that is not started because of `other`, which is this plan or another arm's."""
        origin = "dsrepro" if _unsupported(other.run) else "machine"
        return self.record("cannot_test", error=other.refusal, origin=origin)


def plan(runs: Sequence[tuple[str, Run]], timed: bool = False) -> list[Plan]:
    """A plan for each labelled run of one comparison."""
    for label, run in runs:
        if not isinstance(run, Run):
            raise BadInput(f"The arm {label!r} must be a Run, not {type(run).__name__}.")
    choice, gpu_count = _choose_device([run for _, run in runs], timed)
    on_gpus = choice.device == "cuda" and not choice.refusal
    wanted_releases = [run.release for _, run in runs if run.release and not _unsupported(run)]
    installed = install_all([] if choice.refusal else wanted_releases)

    # Both of these read many files, and most arms get the same answers.
    find_environment = cache(environment.find)
    find_prelude = cache(prelude_for)
    plans = []
    for label, run in runs:
        folder_or_error = installed.get(run.release or "")
        release_folder = folder_or_error if isinstance(folder_or_error, Path) else None
        install_error = str(folder_or_error) if isinstance(folder_or_error, Exception) else None
        where = find_environment(choice.device, run.python, release_folder)
        arm = _plan_one(label, run.but(device=choice.device), where, choice)

        codes = (arm.job.workload, *arm.job.hooks, *arm.job.reference_hooks)
        files = tuple(code for code in codes if code.path)
        arm = _add_prelude(arm, find_prelude(files, arm.job.uses_deepspeed))
        if not arm.job.uses_deepspeed:
            # Plain PyTorch takes only its defaults from a release, so its runs serve for other releases too.
            where = find_environment(choice.device, run.python, None)
        ranks_on_a_gpu = math.ceil(gpus_needed(run) / gpu_count) if on_gpus else 1
        refusal = arm.refusal or install_error
        plans.append(replace(arm, environment=where, refusal=refusal, ranks_on_a_gpu=ranks_on_a_gpu))
    return plans


def _choose_device(runs: list[Run], timed: bool) -> tuple[devices.Choice, int]:
    """The one device for all the runs, and the number of GPUs that they may use."""
    if all(run.hollow for run in runs):
        # Nobody chose the CPU here, so the note must not say "as asked".
        return devices.Choice("cpu", CpuNote("This is a prediction, made on the CPU.")), 0
    wanted = {"cpu" if run.hollow else run.device for run in runs} - {"auto"}
    if len(wanted) > 1:
        raise BadInput("The arms of one comparison must share a device, and these ask for cpu and cuda.")
    needed = max(gpus_needed(run) for run in runs)
    device = wanted.pop() if wanted else "auto"
    available = 0 if device == "cpu" else len(devices.gpus())
    # Ranks that share a GPU wait for each other, so their times would mean nothing.
    ranks_per_gpu = 1 if timed else devices.ranks_per_gpu()
    choice = devices.choose(device, needed, available, ranks_per_gpu)
    on_gpus = choice.device == "cuda" and not choice.refusal
    if on_gpus and not all(devices.has_cuda(run.python) for run in runs if run.python):
        choice = devices.without_cuda(asked=device == "cuda")
    return choice, available


def gpus_needed(run: Run) -> int:
    """One for each rank, or just one for an engine that runs in a single process."""
    return run.ranks if run.abilities.distributed else 1


def _plan_one(label: str, run: Run, where: Environment, choice: devices.Choice) -> Plan:
    joined = run.joined()
    uses_deepspeed = run.abilities.deepspeed
    if uses_deepspeed and not (where.deepspeed or run.release):
        raise BadInput(f"{run.python} has no DeepSpeed. Install it there, or name a release as well.")
    # A release that is not installed must not be given the defaults of the one that is.
    deepspeed = where.deepspeed if where.release or not run.release else None
    defaults = read_defaults(deepspeed) if deepspeed else None
    recipe, remarks = read_recipe(joined.config, run.batch_ranks, defaults)
    remarks.notes += joined.remarks.notes
    remarks.caveats += joined.remarks.caveats
    if recipe.scheduler and (run.arguments or run.abilities.trainer):
        remarks.caveats.insert(0, _scheduler_caveat(recipe))

    config = joined.for_deepspeed(run.abilities.trainer)
    builds_kernels = uses_deepspeed and run.release and run.device == "cpu" and not run.hollow
    substituted = with_torch_adam(config) if builds_kernels else None
    if substituted:
        config = substituted
        remarks.notes.append(_TORCH_ADAM_NOTE)
    for key in keys.nvme_keys(config):
        # The ranks fill in a folder of their own.
        keys.assign(config, key.replace(".device", ".nvme_path"), None)
    job = _make_job(run, config, recipe, joined.arguments)
    refusal = _unsupported(run) or choice.refusal
    notes = [choice.note, *remarks.notes] if choice.note else remarks.notes
    return Plan(label, run, job, where, notes, refusal, caveats=remarks.caveats)


def _make_job(run: Run, config: Config, recipe: Recipe, arguments: dict[str, Any]) -> Job:
    """Settings that this engine ignores are left at their defaults, so that equal runs get equal keys."""
    uses_deepspeed = run.abilities.deepspeed
    files = {name: value.absolute() for name, value in run.options.items() if isinstance(value, Path)}
    for name, path in files.items():
        if not path.exists():
            raise BadInput(f"The option {name} names {path}, which does not exist.")
    workload = find_code(run.workload)
    _check_options(workload, list(run.options))
    if uses_deepspeed:
        config = {key: value for key, value in config.items() if key not in keys.DROPPED}
    else:
        # The other engines follow the recipe alone, so one reference serves every ZeRO stage.
        config = {}
    return Job(
        engine=run.engine,
        ranks=run.data_ranks,
        pipeline_stages=run.pipeline_stages,
        device=run.device,
        config=config,
        recipe=recipe,
        workload=workload,
        options={name: value for name, value in run.options.items() if name not in files},
        files={name: str(path) for name, path in files.items()},
        hooks=[find_code(hook) for hook in run.hooks],
        reference_hooks=[
            find_code(hook) for hook in run.reference_hooks if run.replay and not isinstance(hook, Mirror)
        ],
        steps=run.steps,
        epochs=run.epochs,
        eval_every=run.eval_every,
        seed=run.seed,
        replay=run.replay,
        trace=run.trace,
        noise=run.noise,
        count=run.count,
        arguments=arguments,
        memory=run.memory,
        hollow=run.hollow,
        gpu_gb=run.gpu_gb,
        hollow_rank=run.hollow_rank,
        kernels=run.kernels,
        coverage=run.coverage and uses_deepspeed,
        fingerprints=run.fingerprints,
        streams=run.streams,
        tensor_ranks=run.tensor_ranks,
        sequence_ranks=run.sequence_ranks,
        # The reference stands for the run that was never interrupted.
        resume_at=run.resume_at if uses_deepspeed else None,
        resume_from=run.resume_from if uses_deepspeed and run.resume_at else "checkpoint",
        backward=run.backward if uses_deepspeed else "engine",
    )


def _add_prelude(arm: Plan, prelude: Prelude) -> Plan:
    """Has the ranks repeat the caller's patches on libraries, and notes that they do."""
    if not prelude.changes:
        return arm
    note = f"The ranks repeat what the calling process changed: {', '.join(prelude.changes)}."
    return replace(arm, job=replace(arm.job, prelude=prelude.source), notes=[*arm.notes, note])


def _scheduler_caveat(recipe: Recipe) -> str:
    replaced = f"the config's scheduler, {recipe.scheduler}, replaces Trainer's own"
    if recipe.scheduler_settings.get("warmup_type", "linear") == "linear":
        return replaced
    return f"{replaced} and warms up logarithmically where Trainer's does so linearly"


def _unsupported(run: Run) -> str | None:
    """Why dsrepro cannot test this run on any machine, as far as that shows before a release is installed."""
    config = run.full_config()
    uses_deepspeed = run.abilities.deepspeed
    recipe, remarks = read_recipe(config, run.batch_ranks)
    if not_followed := ", ".join(map(str, run.joined().remarks.unmirrored)):
        return f"These of Trainer's arguments cannot be followed here: {not_followed}."
    if remarks.unmirrored and (run.replay or not uses_deepspeed):
        return f"The reference cannot mirror {', '.join(map(str, remarks.unmirrored))}."
    if run.abilities.trainer and not uses_deepspeed and run.replay and recipe.precision != "fp32":
        return "Without DeepSpeed, Trainer uses autocast, which the reference cannot mirror."
    warmup_max_lr = keys.lookup(config, "scheduler.params.warmup_max_lr")
    if (
        run.abilities.trainer
        and uses_deepspeed
        and warmup_max_lr not in (None, recipe.optimizer_settings.get("lr"))
    ):
        return "Trainer refuses a warmup_max_lr that is not the optimizer's lr. The deepspeed engine runs it."
    if uses_deepspeed and run.resume_at and run.resume_from == "fewer ranks" and cluster.chosen():
        return "A run on a cluster cannot resume from fewer ranks."
    if uses_deepspeed and keys.nvme_keys(config) and (run.replay or run.hollow):
        return "A run that offloads to NVMe cannot be replayed or made hollow."
    for key, size in ((TENSOR_RANKS, run.tensor_ranks), (SEQUENCE_RANKS, run.sequence_ranks)):
        if uses_deepspeed and not run.hollow and ranks_for(config, key) != size:
            return f"{key} is run only by the deepspeed engine, without a pipeline."
        if size > 1 and run.resume_at and run.resume_from != "checkpoint":
            return f"With {key}, a run resumes here only from a checkpoint."
    return None


def _check_options(workload: Code, options: list[str]) -> None:
    """Refuses an option that the workload does not take. Running its source to ask would import torch."""
    for node in ast.parse(workload.source).body:
        if isinstance(node, ast.FunctionDef) and node.name == workload.name and not node.args.kwarg:
            accepted = [argument.arg for argument in [*node.args.args, *node.args.kwonlyargs]]
            for option in set(options) - set(accepted):
                raise unknown(f"option of the workload {workload.name}:", option, accepted)
