"""Does a config have a race between CUDA streams?

A replay on a CPU runs everything in order, so it cannot show one. Where the config uses a second stream, as
with `overlap_comm` or ZeRO-3, it is run once more on the CPU with a GPU's streams simulated
(`worker/probes/streams`). ZeRO-1 and 2 take another path for a tensor that is larger than a bucket, so a
second, *oversized* model may be run to try that path too.

`switching.run_checks` calls `with_races` last. This file chooses the runs, and `analysis/races.py` puts what
they show into the finding.
"""

from collections.abc import Mapping
from dataclasses import replace

from dsrepro.analysis import races
from dsrepro.analysis.judge.checks.streams import has_work_in_flight, overlaps, races_in, streams_seen_in
from dsrepro.config.keys import assign, lookup
from dsrepro.contract.job import PLAIN_DEEPSPEED, SIZED_BY_THE_MODEL
from dsrepro.experiments.runs import Name, attempt, attempt_each
from dsrepro.experiments.triage.adapt import SMALL_BUCKET
from dsrepro.system.errors import BadInput
from dsrepro.values.finding import Finding
from dsrepro.values.record import Record
from dsrepro.values.run import Run

# ZeRO-3 prefetches from its second pass on. From step 3, DeepSpeed's throughput timer waits for the device.
_STEPS = 3
# A model that needed GPUs may take far longer than this on a CPU, and is then not followed.
_SECONDS_BESIDE_GPUS = 300
_BUCKET = "zero_optimization.reduce_bucket_size"
# With no biases, the backward pass goes on between any two gradients.
_OVERSIZED_MODEL = {"layers": 6, "bias": False}


def with_races(
    findings: Mapping[Name, Finding], runs: Mapping[Name, Run], causes: bool
) -> dict[Name, Finding]:
    """Adds the check `streams` to `findings`, which are what the other checks made of `runs`."""
    reasons = {name: _why_not_simulated(runs[name], finding) for name, finding in findings.items()}
    simulations = {name: _simulation(runs[name], findings[name]) for name in findings if not reasons[name]}
    records = _attempt_each(simulations)
    oversized_runs = {
        name: _with_oversized_model(record.run)
        for name, record in records.items()
        if _needs_oversized_model(record)
    }
    oversized_records = _attempt_each(oversized_runs)

    judged = {}
    for name, finding in findings.items():
        if name not in records:
            judged[name] = races.not_run(finding, reasons[name])
            continue
        record = _without_misleading_notes(records[name], finding)
        oversized = None
        if name in oversized_records:
            oversized = _without_misleading_notes(oversized_records[name], finding)
        judged[name] = _judge_streams(finding, record, oversized, causes)
    return judged


def with_simulated_streams(run: Run) -> Run:
    """Returns the run as a few steps on the CPU, with streams simulated and every other probe off."""
    # A step that overflows makes no update, so the loss scale starts low.
    changes = {"fp16.initial_scale_power": 1} if lookup(run.full_config(), "fp16.enabled") else {}
    probes_off = dict.fromkeys(("count", "memory", "fingerprints", "coverage"), False)
    length = {"steps": _STEPS, "epochs": None, "eval_every": None, "resume_at": None, "replay": 0, "trace": 0}
    # Trainer's loop runs in a thread whose operators cannot be seen, so DeepSpeed is called directly.
    return run.with_config(
        changes,
        streams=True,
        engine=PLAIN_DEEPSPEED,
        device="cpu",
        reference_hooks=[],
        **probes_off,
        **length,
    )


def _why_not_simulated(run: Run, finding: Finding) -> str:
    """Returns the scope of a check that is not run, or nothing if it is to be run."""
    if not run.abilities.deepspeed:
        return "Only DeepSpeed's streams are followed."
    # DeepSpeed switches overlap_comm off in a pipeline.
    if run.pipeline_stages > 1 or not has_work_in_flight(run.full_config()):
        return "This config uses no second stream."
    if finding.verdict in ("crashed", "cannot_test"):
        return "The run itself could not be judged."
    return ""


def _simulation(run: Run, finding: Finding) -> Run:
    if races.is_from_gpus(finding):
        run = run.but(time_limit=min(run.time_limit, _SECONDS_BESIDE_GPUS))
    return with_simulated_streams(run)


def _attempt_each(runs: Mapping[Name, Run]) -> dict[Name, Record]:
    """These runs are of our making, so a workload that refuses one is no mistake of the user's."""
    try:
        return attempt_each(runs)
    except BadInput as error:
        if len(runs) == 1:
            return {name: Record(run, "cannot_test", error=str(error)) for name, run in runs.items()}
    # The error does not say which run was refused, so each is tried by itself.
    return {name: _attempt_each({name: run})[name] for name, run in runs.items()}


def _needs_oversized_model(record: Record) -> bool:
    """ZeRO-1 and 2 reduce a tensor that is larger than a bucket in its own memory, which is then freed."""
    if not record.finished or races_in(record):
        return False
    assert record.job
    is_whole_model = record.run.tensor_ranks == record.run.sequence_ranks == 1
    reduces_on_second_stream = record.job.zero_stage < 3 and overlaps(record.job.config)
    # The default workload only stands in for a model, and the order of its gradients hides that race.
    is_stand_in = record.run.workload == "mlp" and not record.run.options
    return is_whole_model and reduces_on_second_stream and (is_stand_in or not _has_oversized_tensor(record))


def _has_oversized_tensor(record: Record) -> bool:
    seen = streams_seen_in(record)
    return seen.largest_tensor > seen.bucket


def _with_oversized_model(run: Run) -> Run:
    # Trainer's arguments may need its own kind of model, so only what they put into the config stays.
    config = run.full_config()
    for key in SIZED_BY_THE_MODEL:
        assign(config, key, None)
    assign(config, _BUCKET, SMALL_BUCKET)
    return run.but(config=config, arguments={}, workload="mlp", options=_OVERSIZED_MODEL, hooks=[])


def _without_misleading_notes(simulated: Record, finding: Finding) -> Record:
    """A simulation's notes speak of the CPU and of gloo, which is not true of a finding from GPUs."""
    return replace(simulated, notes=[]) if races.is_from_gpus(finding) else simulated


def _judge_streams(finding: Finding, record: Record, oversized: Record | None, causes: bool) -> Finding:
    if not record.finished:
        # The same run has finished without streams, so this may be the simulation's doing.
        finding = replace(finding, records=[*finding.records, record])
        return races.not_run(finding, f"The run did not finish with simulated streams. {record.error}")
    # The oversized model decides the verdict only if the user's own has such tensors too. Trainer makes
    # "auto" the square of the hidden size, and every transformer has larger tensors than that.
    is_auto = lookup(dict(record.run.config), _BUCKET) == "auto"
    if oversized and (is_auto or _has_oversized_tensor(record)):
        if not oversized.finished:
            reason = f"The run with tensors larger than a bucket did not finish. {oversized.error}"
            return races.not_run(replace(finding, records=[*finding.records, record, oversized]), reason)
        if races_in(oversized):
            record = oversized
    if races_in(record):
        return races.failed(finding, record, remedy=_find_remedy(record.run) if causes else None)
    return races.passed(finding, record, oversized)


def _find_remedy(run: Run) -> str | None:
    """Tries the run without overlap_comm, and names that change if no race is left."""
    if not overlaps(run.full_config()):
        return None
    without = attempt(run.with_config({"zero_optimization.overlap_comm": False}))
    return "overlap_comm off" if without.finished and not races_in(without) else None
