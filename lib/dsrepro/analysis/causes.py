"""Names the cause of a departure, after showing it both ways."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dsrepro.analysis.replay import departures, judge
from dsrepro.finding import Finding
from dsrepro.record import Record
from dsrepro.run import Run


def forget_steps_before_training(training: Any) -> None:
    """Puts the optimizer and the master weights back to where plain PyTorch starts."""
    engine = training.engine
    for state in engine.optimizer.state.values():
        for key, value in state.items():
            state[key] = value.zero_() if hasattr(value, "zero_") else 0
    in_model = engine.module_weights()
    for shard in engine.shards():
        if shard.name in in_model:
            shard.within(shard.holder).copy_(in_model[shard.name].flatten()[shard.start :][: shard.length])


def mirror_early_step(training: Any) -> None:
    """If the engine took an optimizer step on zero gradients while it started, so does the reference."""
    if not training.judged_settings["optimizer steps before training"]:
        return
    optimizer = training.engine.optimizer
    (group,) = optimizer.param_groups
    # No scheduler exists yet at that point, so the rate is the optimizer's own.
    scheduled, group["lr"] = group["lr"], training.job.recipe.optimizer_settings["lr"]
    for master in group["params"]:
        master.grad = master.new_zeros(master.shape)
    optimizer.step()
    optimizer.zero_grad()
    group["lr"] = scheduled


def explain(finding: Finding, train: Callable[[dict[str, Run]], list[Record]]) -> Finding:
    """`finding` with its cause, where the measurements suggest one. `train` runs the experiments."""
    if finding.verdict != "differs":
        return finding
    record = finding.records[0]
    causes = [_unapplied_loss_scale(record)]
    confirming: list[Record] = []
    if (
        record.settings["optimizer steps before training"] == 1
        and mirror_early_step not in record.run.reference_hooks
    ):
        run = record.run
        confirming = train(
            {
                "optimizer state cleared": run.but(hooks=[*run.hooks, forget_steps_before_training]),
                "reference steps too": run.but(reference_hooks=[*run.reference_hooks, mirror_early_step]),
            }
        )
        causes.append(_early_step(record, confirming))
    return replace(
        finding, cause=" ".join(filter(None, causes)) or None, records=[*finding.records, *confirming]
    )


def _early_step(record: Record, confirming: list[Record]) -> str | None:
    what = "the optimizer takes one step on zero gradients while the engine starts, so it counts from 2"
    if all(judge(each).verdict == "agrees" for each in confirming):
        return (
            f"{what[0].upper()}{what[1:]}. Shown both ways: clearing that step removes the difference, "
            "and a reference that takes it too agrees with the engine."
        )
    if not all(each.finished for each in confirming):
        return None
    before, *after = ({row["quantity"] for row in departures(each)} for each in [record, *confirming])
    if removed := sorted(before.difference(*after)):
        affected = " and ".join(removed)
        return f"The difference in the {affected} is consistent with this: {what}. More remains without it."
    return None


def _unapplied_loss_scale(record: Record) -> str | None:
    row = next((row for row in departures(record) if row["quantity"] == "gradient scale"), None)
    if (
        row is None
        or row["loss_scale"] == 1
        or not math.isclose(row["scale"] * row["loss_scale"], 1, rel_tol=0.02)
    ):
        return None
    return (
        f"The gradient is too small by the loss scale, {row['loss_scale']:g}: consistent with dividing by a "
        "scale that the loss was never multiplied by."
    )
