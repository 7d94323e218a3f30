"""Finds a run in which the gradient can be accounted for, and asks what its weights mean."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dsrepro.analysis.causes.accounting import TOLERANCES, Account, GradientFit
from dsrepro.analysis.causes.suspect import (
    Remedies,
    Suspect,
    Train,
    affected_steps,
    by_factor,
    listed,
    resized,
    simplest,
    with_hook,
    with_keys,
)
from dsrepro.analysis.judge.assessment import Assessment, assess, departing, measurements
from dsrepro.analysis.judge.checks.gradient import clipping_factors, true_norm
from dsrepro.analysis.judge.measurement import GRADIENT
from dsrepro.contract.arithmetic import EPS, rounded_to
from dsrepro.values.mirrors import Clipped, Pool, Rounded, Stale, Weighted
from dsrepro.values.record import Record
from dsrepro.worker.hooks import (
    clear_gradients,
    divide_at_each_output,
    leave_later_passes_undivided,
    return_copies,
    scaling_gradients,
    weighing_losses,
)

# MERGED: (was weighting.py) Says what fitted weights mean: a wrong scale, lost micro-batches, a missing
# MERGED: reduction, a stale gradient.


MOST_WEIGHTS_SHOWN = 16
MOST_CLAUSES = 3


class Meaning(NamedTuple):
    kind: str
    what: str
    tags: frozenset[str] = frozenset()


def weighting_suspects(account: Account, fit: GradientFit) -> Iterator[Suspect]:
    """`account` is of a run without clipping."""
    steps, when = affected_steps(account.assessment, GRADIENT)
    wrong = {key: table for key, table in fit.weights.items() if (np.array(table) != 1).any()}
    if wrong:
        kind, what, tags = _meaning(account, fit, wrong)
        apart = any(not alike.get("reduced gradient", True) for alike in account.assessment.alike.values())
        yield Suspect(
            kind,
            when + what,
            GRADIENT,
            # Through the losses where that is possible, since a small weight also makes fp16 underflow.
            Weighted(fit.over, wrong, steps) if fit.over else weighing_losses(wrong[()], steps),
            _remedies(kind, account, fit, wrong, steps),
            leaves=frozenset({"loss", "model weights", "replicas"} if apart else ()),
            tags=tags,
        )
    elif fit.stale:
        what = "gradients are not cleared: the previous step's is added"
        what += "" if fit.stale == 1 else f", with weight {fit.stale:.4g}"
        remedies = {"clearing them before each step": with_hook(clear_gradients)}
        for clipped in (False, True):
            yield Suspect("stale gradient", what, GRADIENT, Stale(fit.stale, clipped, steps), remedies)
    else:
        given = account.step.given.picks
        for precision in ("bf16", "fp16"):
            if EPS[precision] > account.eps and np.array_equal(rounded_to(precision, given), given):
                what = f"the gradient is rounded to {precision}, which the config does not ask for"
                remedy = {"communication_data_type fp32": with_keys({"communication_data_type": "fp32"})}
                yield Suspect("precision", what, GRADIENT, Rounded(precision), remedy)


def _meaning(account: Account, fit: GradientFit, wrong: dict[Pool, list[list[float]]]) -> Meaning:
    if "rank" in fit.over and len(wrong) == len(fit.weights):
        counted = {key: set(np.flatnonzero(np.array(table).any(1))) for key, table in wrong.items()}
        if account.setup.ranks > 1 and all(ranks == {key[1]} for key, ranks in counted.items()):
            what = "gradients are not averaged: each rank's shard gets only that rank's own"
            return Meaning("reduction", what, frozenset({"own_shard"}))
    places: dict[Meaning, list[Pool]] = {}
    for key, table in wrong.items():
        places.setdefault(_pattern(np.array(table), account), []).append(key)
    clauses = [_where(fit, keys) + meaning.what for meaning, keys in places.items()]
    if len(clauses) > MOST_CLAUSES:
        clauses[MOST_CLAUSES:] = [f"and {len(clauses) - MOST_CLAUSES} more such groups"]
    kinds = {meaning.kind for meaning in places}
    tags = frozenset(f"by_{key}" for key in fit.over[-1:]).union(*(meaning.tags for meaning in places))
    return Meaning(kinds.pop() if len(kinds) == 1 else "weighting", "; ".join(clauses), tags)


def _pattern(table: np.ndarray, account: Account) -> Meaning:
    if not table.any():
        return Meaning("missing gradient", "no gradient reaches the optimizer")
    if (table == table[0, 0]).all():
        words, tags = by_factor(float(table[0, 0]), account.notable)
        return Meaning("scale", f"the gradient is {words}", tags)
    kind, tag, what = _unequal(table)
    if table.size <= MOST_WEIGHTS_SHOWN:
        shown = " | ".join(" ".join(f"{weight:.4g}" for weight in row) for row in table)
        what += f" (weights by rank and micro-batch: {shown})"
    return Meaning(kind, what, frozenset({tag}))


def _unequal(table: np.ndarray) -> tuple[str, str, str]:
    """The kind, a tag, and words."""
    ranks, accumulation = table.shape
    if (table == table[0]).all():
        counted, lost = np.flatnonzero(table[0]), [str(index + 1) for index in np.flatnonzero(table[0] == 0)]
        if len(counted) == 1 and (end := {0: "first", accumulation - 1: "last"}.get(counted[0])):
            return "accumulation", end, f"only the {end} micro-batch counts"
        if len(counted) == 1:
            return "accumulation", "lost", f"only micro-batch {counted[0] + 1} counts"
        if lost and list(counted) == [0, accumulation - 1]:
            return (
                "accumulation",
                "first_and_last",
                f"only the first and the last of {accumulation} micro-batches count",
            )
        if lost:
            noun = "micro-batches" if len(lost) > 1 else "micro-batch"
            return "accumulation", "lost", f"the gradient lacks {noun} {listed(lost)} of {accumulation}"
        return "accumulation", "unequal", "micro-batches count unequally"
    if (table[:, 0] == table.T).all():
        if len(counted := np.flatnonzero(table[:, 0])) == ranks:
            return "reduction", "unequal", "ranks count unequally"
        which = (
            f"rank {counted[0]} counts" if len(counted) == 1 else f"ranks {listed(map(str, counted))} count"
        )
        return "reduction", "lost", f"gradients are not averaged over all ranks: only {which}"
    if set(table.flat) == {0, 1}:
        lost = [f"micro-batch {micro + 1} of rank {rank}" for rank, micro in np.argwhere(table == 0)]
        return "accumulation", "lost", f"the gradient lacks {listed(lost)}"
    return "weighting", "unequal", "micro-batches and ranks count unequally"


def _where(fit: GradientFit, keys: list[Pool]) -> str:
    if len(keys) == len(fit.weights):
        return ""
    if "name" in fit.over:
        names = list(dict.fromkeys(key[-1] for key in keys))
        whole = all(key in keys for key in fit.weights if key[-1] in names)
        return f"for {'' if whole else 'parts of '}{listed(names)}, "
    staged = len({key[0] for key in fit.weights}) > 1
    places = []
    for stage, *ranks in keys:
        parts = [f"rank {rank}'s shard" for rank in ranks]
        places.append(" of ".join([*parts, f"pipeline stage {stage}"] if staged else parts))
    return f"in {listed(places)}, "


def _remedies(
    kind: str, account: Account, fit: GradientFit, wrong: dict[Pool, list[list[float]]], steps: list[int]
) -> Remedies:
    ranks, recipe = account.setup.ranks, account.setup.recipe
    remedies: Remedies = {}
    if not fit.over and np.all(wrong[()]):
        inverse = (1 / np.array(wrong[()])).tolist()
        remedies["scaling the losses by the inverse"] = with_hook(weighing_losses(inverse, steps))
    elif kind == "scale" and "name" in fit.over:
        inverses = {key[-1]: 1 / table[0][0] for key, table in wrong.items()}
        remedies["scaling those gradients by the inverse"] = with_hook(scaling_gradients(inverses, steps))
    if recipe.accumulation > 1 and kind != "reduction":
        remedies["accumulation 1"] = lambda run: resized(run, recipe.micro_batch, 1, ranks)
    if ranks > 1:
        remedies["one rank"] = lambda run: resized(run, recipe.micro_batch, recipe.accumulation, 1)
    return remedies


# MERGED: (was clipping.py) Which way of clipping turns the right gradient into the one that the engine
# MERGED: used?


_PARTS = {("stage",): "pipeline stage", ("stage", "rank"): "shard", ("name",): "tensor"}


class ClippingRule(NamedTuple):
    what: str
    tags: frozenset[str]
    rule: Clipped


def clipping_suspects(
    account: Account, with_limit: Callable[[float], Assessment] | None
) -> Iterator[Suspect]:
    """`with_limit` runs the same under another clipping limit, where that can be done."""
    fitting = _fitting(account)
    if len(fitting) > 1 and not fitting[0].rule.limit:
        # No clipping at all, or clipping by a smaller norm that stayed below the limit? A lower limit tells.
        probed = with_limit and Account.of(with_limit(account.setup.recipe.clipping / 1000))
        still = _fitting(probed) if probed else []
        shapes = {(each.tags, each.rule.only) for each in still}
        fitting = [each for each in fitting if (each.tags, each.rule.only) in shapes]
    for what, tags, rule in fitting:
        remedies: Remedies = {
            "turning clipping off": with_keys({"gradient_clipping": 0.0}),
            f"giving the config a limit of {rule.limit:.4g}": with_keys({"gradient_clipping": rule.limit}),
        }
        yield Suspect("clipping", what, GRADIENT, rule, remedies, tags=tags)


def _fitting(account: Account) -> list[ClippingRule]:
    def fits(rule: Clipped) -> bool:
        return all(
            account.explains(factor * account.right, index, TOLERANCES[1])
            for segments, factor in clipping_factors(account.run, account.step.given, account.expected, rule)
            for index in segments
        )

    return [candidate for candidate in _candidates(account) if fits(candidate.rule)]


def _candidates(account: Account) -> Iterator[ClippingRule]:
    """Those with nothing to fit come first."""
    run, scale = account.run, account.scale()
    if limit := run.setup.recipe.clipping:
        yield ClippingRule("the gradient is not clipped", frozenset({"none"}), Clipped(0.0))
        what = "a gradient below the clipping limit is scaled up to it"
        yield ClippingRule(what, frozenset({"upward"}), Clipped(limit, most=1e30))
        for over, part in _PARTS.items():
            if len(pools := run.pools(over)) > 1:
                what = f"each {part} is clipped by its own norm, not the whole gradient's"
                yield ClippingRule(what, frozenset({"each", *over}), Clipped(limit, over=over))
                for pool in pools if "name" not in over else []:
                    what = f"the norm for clipping counts only {part} {pool[-1]}"
                    yield ClippingRule(what, frozenset({"one", *over}), Clipped(limit, over=over, only=pool))
    if not 0 < scale < 1:
        return
    size = true_norm(run, account.step.given, account.expected, list(range(len(run.layout))))
    margin = account.eps / 2 + 1e-6
    used = simplest(scale * (size + 1e-6), margin * scale * size)
    told = account.step.rows[0]["grad_norm"] or math.nan
    if (
        limit
        and run.header["settings"].get("clipping", limit) == limit
        and not math.isclose(told, size, rel_tol=8 * margin)
    ):
        factor = simplest(value := (limit / scale - 1e-6) / size, margin * value, account.notable)
        # With a factor of 1 the clipping is right, and only the norm that the engine tells is off.
        if factor != 1:
            words, tags = by_factor(factor, account.notable)
            yield ClippingRule(f"the norm for clipping is {words}", tags, Clipped(limit, factor))
    # Any shrunken gradient has some norm, but people choose round limits.
    elif used == float(f"{used:.2g}"):
        asked = f"the config asks for {limit:g}" if limit else "the reference does not clip"
        yield ClippingRule(
            f"the gradient is clipped at {used:g}, where {asked}", frozenset({"limit"}), Clipped(used)
        )


# MERGED: (was outputs.py) Asks whether the gradient is wrong because one of the model's outputs was
# MERGED: computed from another.


# Copies of the outputs can change the order in which gradients are added, and so their last bits.
CLEAR_CHANGE = 0.01


def output_suspects(record: Record, train: Train) -> Iterator[Suspect]:
    """A hook on each output divides by the accumulation, so a path through two is divided twice."""
    assert record.job
    job = record.job
    if job.recipe.accumulation == 1 or job.pipeline_stages > 1 or not job.uses_deepspeed:
        return
    # Any other fault that divides twice fits the mirror too, but only this one minds what is returned.
    remedy = with_hook(return_copies)
    copied = train(remedy(record.run))
    if not copied.finished or not _norms_differ(record, copied):
        return
    what = (
        "a gradient that passes through two of the model's outputs, such as its loss and the prediction "
        "that it came from, is divided by the accumulation twice"
    )
    remedies: Remedies = {"returning a copy of each output": remedy}
    yield Suspect("dependent outputs", what, GRADIENT, divide_at_each_output, remedies)


def _norms_differ(one: Record, other: Record) -> bool:
    norms = one.steps["grad_norm"]
    other_norms = other.steps["grad_norm"]
    return not np.allclose(norms, other_norms, rtol=CLEAR_CHANGE, atol=0, equal_nan=True)


# MERGED: (was gradient.py) Finds a run in which the gradient can be accounted for, and asks what its
# MERGED: weights mean.


def unclipped(record: Record, train: Train) -> Record:
    """Clipping is undone by running without it, since not every release tells the factor that it used."""
    assert record.job
    return train(record.run.with_config({"gradient_clipping": 0.0})) if record.job.recipe.clipping else record


def suspects(record: Record, train: Train) -> Iterator[Suspect]:
    yield from _later_passes(record)
    yield from output_suspects(record, train)
    probe = unclipped(record, train)
    # If the engine clips unasked, turning clipping off changes nothing.
    if (account := Account.of(assess(record))) and (
        not departing(probe) & GRADIENT or _same_norm_twice(probe)
    ):
        yield from clipping_suspects(
            account, lambda limit: assess(train(record.run.with_config({"gradient_clipping": limit})))
        )
    if departing(probe) & GRADIENT:
        for each in _probes(probe, train):
            if (account := Account.of(assess(each))) and (fit := account.fit()):
                yield from weighting_suspects(account, fit)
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
