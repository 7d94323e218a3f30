"""Finds a run in which the gradient can be accounted for, and asks what its weights mean."""

from collections.abc import Iterator

from dsrepro.analysis.causes import clipping, outputs, weighting
from dsrepro.analysis.causes.accounting import Account
from dsrepro.analysis.causes.suspect import Remedies, Suspect, Train, resized
from dsrepro.analysis.judge.assessment import assess, departing, measurements
from dsrepro.analysis.judge.measurement import GRADIENT
from dsrepro.values.record import Record
from dsrepro.worker.mirrors import leave_later_passes_undivided


def unclipped(record: Record, train: Train) -> Record:
    """Clipping is undone by running without it, since not every release tells the factor that it used."""
    assert record.job
    return train(record.run.with_config({"gradient_clipping": 0.0})) if record.job.recipe.clipping else record


def suspects(record: Record, train: Train) -> Iterator[Suspect]:
    yield from _later_passes(record)
    yield from outputs.suspects(record, train)
    probe = unclipped(record, train)
    # If the engine clips unasked, turning clipping off changes nothing.
    if (account := Account.of(assess(record))) and (
        not departing(probe) & GRADIENT or _same_norm_twice(probe)
    ):
        yield from clipping.suspects(
            account, lambda limit: assess(train(record.run.with_config({"gradient_clipping": limit})))
        )
    if departing(probe) & GRADIENT:
        for each in _probes(probe, train):
            if (account := Account.of(assess(each))) and (fit := account.fit()):
                yield from weighting.suspects(account, fit)
                return


def _later_passes(record: Record) -> Iterator[Suspect]:
    """No weighting of micro-batches shows this, as each holds both passes."""
    assert record.job
    recipe, ranks, wrong = record.job.recipe, record.job.ranks, assess(record).wrong_gradient
    loop = wrong and wrong.step.rows[0]["loop"]
    if loop and 1 < recipe.accumulation < loop["passes"]:
        what = "a second pass through the model, outside the engine's own, is not divided by the accumulation"
        remedies: Remedies = {"accumulation 1": lambda run: resized(run, recipe.micro_batch, 1, ranks)}
        yield Suspect("second pass", what, GRADIENT, leave_later_passes_undivided, remedies)


def _probes(record: Record, train: Train) -> Iterator[Record]:
    """A model can be too small to fit, or its terms too alike. A fit on another is still confirmed on it."""
    yield record
    if record.run.workload != "mlp":
        yield (larger := train(record.run.but(workload="mlp", options={})))
        if not larger.finished:
            yield train(larger.run.but(hooks=[]))


def _same_norm_twice(record: Record) -> bool:
    norms = {row.step: row.engine for row in measurements(record) if row.quantity == "gradient"}
    *_, second, largest = [0, 0, *sorted(norms.values())]
    return second > 0.995 * largest
