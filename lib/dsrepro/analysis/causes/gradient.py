"""What did the engine do to the gradient, so that it differs from the reference's?

`suspects` tries three kinds of answer in turn, and `explain.py` tests them:

1. The division by the accumulation misses a second forward pass, or hits a gradient twice.
2. The clipping is wrong. Each of a list of wrong rules is held against the engine's gradient.
3. Micro-batches or ranks count wrongly. `accounting.py` fits a weight to each, and this file says what the
   weights mean: a wrong scale, lost micro-batches, a missing reduction or a stale gradient.

A watched command cannot be run again, so `watching/causes.py` calls `clipping_suspects` and
`weighting_suspects` itself.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dsrepro.analysis.causes.accounting import USUAL, GradientAccount, GradientFit, Table
from dsrepro.analysis.causes.suspect import (
    Remedies,
    Suspect,
    Train,
    affected_steps,
    describe_factor,
    listed,
    resized,
    simplest,
    with_hook,
    with_keys,
)
from dsrepro.analysis.judge.assessment import Assessment, assess, departing, measurements
from dsrepro.analysis.judge.checks.gradient import clipping_factors, corrected_norm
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

# A model's copied outputs can change the order in which gradients are added, and so their last bits. Only
# a norm that moves by more than this share has really changed.
CLEAR_CHANGE = 0.01
MOST_WEIGHTS_SHOWN = 16
MOST_CLAUSES = 3
# These are the poolings of segments that an engine might wrongly clip apart, with the word for one pool.
_PARTS = {("stage",): "pipeline stage", ("stage", "rank"): "shard", ("name",): "tensor"}


class _ClippingRule(NamedTuple):
    what: str
    tags: frozenset[str]
    mirror: Clipped


class _Meaning(NamedTuple):
    """What fitted weights say, as the fields of a `Suspect`."""

    kind: str
    what: str
    tags: frozenset[str] = frozenset()


def suspects(record: Record, train: Train) -> Iterator[Suspect]:
    """Yields suspects for a run whose gradient departs. `train` runs the variants that some of them need."""
    yield from _second_pass_suspects(record)
    yield from _dependent_output_suspects(record, train)

    def with_limit(limit: float) -> Assessment:
        return assess(train(record.run.with_config({"gradient_clipping": limit})))

    without_clipping = unclipped(record, train)
    still_departs = departing(without_clipping) & GRADIENT
    account = GradientAccount.of(assess(record))
    # If the engine clips unasked, turning clipping off changes nothing.
    if account and (not still_departs or _looks_clipped(without_clipping)):
        yield from clipping_suspects(account, with_limit)
    if not still_departs:
        return
    for candidate in _records_to_fit(without_clipping, train):
        account = GradientAccount.of(assess(candidate))
        fit = account.fit() if account else None
        if account and fit:
            yield from weighting_suspects(account, fit)
            return


def unclipped(record: Record, train: Train) -> Record:
    """Clipping is undone by running without it, since not every release tells the factor that it used."""
    assert record.job
    if not record.job.recipe.clipping:
        return record
    return train(record.run.with_config({"gradient_clipping": 0.0}))


def _looks_clipped(record: Record) -> bool:
    """Two steps that both have the largest norm suggest that something cuts the norm off there."""
    norms = {row.step: row.engine for row in measurements(record) if row.quantity == "gradient"}
    *_, second, largest = [0, 0, *sorted(norms.values())]
    return second > 0.995 * largest


def _records_to_fit(record: Record, train: Train) -> Iterator[Record]:
    """Yields the run itself, and then the same on `mlp`, as a model can be too small or its terms too alike.

    What is fitted on `mlp` must still be confirmed on the run's own model.
    """
    yield record
    if record.run.workload != "mlp":
        on_mlp = train(record.run.but(workload="mlp", options={}))
        yield on_mlp
        # The run's hooks may work only with its own model.
        if not on_mlp.finished:
            yield train(on_mlp.run.but(hooks=[]))


# 1. The division by the accumulation


def _second_pass_suspects(record: Record) -> Iterator[Suspect]:
    """No weighting of micro-batches can show this fault, as each micro-batch holds both passes."""
    assert record.job
    recipe = record.job.recipe
    ranks = record.job.ranks
    wrong = assess(record).wrong_gradient
    loop = wrong.step.rows[0]["loop"] if wrong else None
    if loop and 1 < recipe.accumulation < loop["passes"]:
        what = "a second pass through the model, outside the engine's own, is not divided by the accumulation"
        remedies: Remedies = {
            "accumulation 1": lambda run: resized(run, recipe.micro_batch, accumulation=1, data_ranks=ranks)
        }
        yield Suspect("second pass", what, GRADIENT, leave_later_passes_undivided, remedies)


def _dependent_output_suspects(record: Record, train: Train) -> Iterator[Suspect]:
    """DeepSpeed's hook on each output divides by the accumulation, so a path through two is divided twice."""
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


def _norms_differ(record: Record, other: Record) -> bool:
    norms = record.steps["grad_norm"]
    other_norms = other.steps["grad_norm"]
    return not np.allclose(norms, other_norms, rtol=CLEAR_CHANGE, atol=0, equal_nan=True)


# 2. Clipping


def clipping_suspects(
    account: GradientAccount, with_limit: Callable[[float], Assessment] | None
) -> Iterator[Suspect]:
    """Yields each wrong rule of clipping that turns the right gradient into the engine's.

    `with_limit` repeats the run under another clipping limit. It is None where that cannot be done.
    """
    rules = _rules_that_fit(account)
    if len(rules) > 1 and not rules[0].mirror.limit:
        # No clipping at all, or clipping by a smaller norm that stayed below the limit? A lower limit tells.
        lowered = GradientAccount.of(with_limit(account.setup.recipe.clipping / 1000)) if with_limit else None
        still_fitting = _rules_that_fit(lowered) if lowered else []
        shapes = {(rule.tags, rule.mirror.only) for rule in still_fitting}
        rules = [rule for rule in rules if (rule.tags, rule.mirror.only) in shapes]
    for rule in rules:
        limit = rule.mirror.limit
        remedies: Remedies = {
            "turning clipping off": with_keys({"gradient_clipping": 0.0}),
            f"giving the config a limit of {limit:.4g}": with_keys({"gradient_clipping": limit}),
        }
        yield Suspect("clipping", rule.what, GRADIENT, rule.mirror, remedies, tags=rule.tags)


def _rules_that_fit(account: GradientAccount) -> list[_ClippingRule]:
    def fits(mirror: Clipped) -> bool:
        for segments, factor in clipping_factors(account.run, account.step.given, account.expected, mirror):
            if not all(account.explains(factor * account.right, segment, USUAL) for segment in segments):
                return False
        return True

    # The rules with no number to fit come first.
    rules = [*_fixed_rules(account), *_fitted_rules(account)]
    return [rule for rule in rules if fits(rule.mirror)]


def _fixed_rules(account: GradientAccount) -> Iterator[_ClippingRule]:
    """Yields the ways to misapply the config's own limit."""
    limit = account.setup.recipe.clipping
    if not limit:
        return
    yield _ClippingRule("the gradient is not clipped", frozenset({"none"}), Clipped(limit=0.0))
    what = "a gradient below the clipping limit is scaled up to it"
    yield _ClippingRule(what, frozenset({"upward"}), Clipped(limit, most=1e30))
    for over, part in _PARTS.items():
        pools = account.run.pools(over)
        if len(pools) <= 1:
            continue
        what = f"each {part} is clipped by its own norm, not the whole gradient's"
        yield _ClippingRule(what, frozenset({"each", *over}), Clipped(limit, over=over))
        if "name" in over:
            continue
        for pool in pools:
            what = f"the norm for clipping counts only {part} {pool[-1]}"
            yield _ClippingRule(what, frozenset({"one", *over}), Clipped(limit, over=over, only=pool))


def _fitted_rules(account: GradientAccount) -> Iterator[_ClippingRule]:
    """A gradient that was shrunk as a whole was clipped by a wrong norm, or at another limit."""
    run = account.run
    limit = run.setup.recipe.clipping
    scale = account.scale()
    if not 0 < scale < 1:
        return
    norm = corrected_norm(run, account.step.given, account.expected, list(range(len(run.layout))))
    margin = account.eps / 2 + 1e-6
    # Clipping multiplies by limit / (norm + 1e-6). That is solved here for the limit, and below for the norm.
    implied_limit = simplest(scale * (norm + 1e-6), margin * scale * norm)
    reported_norm = account.step.rows[0]["grad_norm"] or math.nan
    engine_has_limit = limit and run.header["settings"].get("clipping", limit) == limit
    if engine_has_limit and not math.isclose(reported_norm, norm, rel_tol=8 * margin):
        measured_factor = (limit / scale - 1e-6) / norm
        factor = simplest(measured_factor, margin * measured_factor, account.notable)
        # With a factor of 1 the clipping is right, and only the norm that the engine reports is off.
        if factor != 1:
            words, tags = describe_factor(factor, account.notable)
            yield _ClippingRule(f"the norm for clipping is {words}", tags, Clipped(limit, norm_factor=factor))
    # Any shrunken gradient has some norm, but people choose round limits.
    elif implied_limit == float(f"{implied_limit:.2g}"):
        asked = f"the config asks for {limit:g}" if limit else "the reference does not clip"
        what = f"the gradient is clipped at {implied_limit:g}, where {asked}"
        yield _ClippingRule(what, frozenset({"limit"}), Clipped(implied_limit))


# 3. The weights of micro-batches and ranks


def weighting_suspects(account: GradientAccount, fit: GradientFit) -> Iterator[Suspect]:
    """Yields what the fitted weights point to. `account` must be of a gradient that was not clipped."""
    steps, when = affected_steps(account.assessment, GRADIENT)
    wrong = {pool: table for pool, table in fit.weights.items() if (np.array(table) != 1).any()}
    if wrong:
        meaning = _meaning_of_fit(account, fit, wrong)
        # The mirror goes through the losses where it can, since a small weight also makes fp16 underflow.
        mirror = Weighted(fit.over, wrong, steps) if fit.over else weighing_losses(wrong[()], steps)
        ranks_disagree = any(
            not alike.get("reduced gradient", True) for alike in account.assessment.alike.values()
        )
        yield Suspect(
            meaning.kind,
            when + meaning.what,
            GRADIENT,
            mirror,
            _weighting_remedies(meaning.kind, account, fit, wrong, steps),
            leaves=frozenset({"loss", "model weights", "replicas"} if ranks_disagree else ()),
            tags=meaning.tags,
        )
    elif fit.stale:
        what = "gradients are not cleared: the previous step's is added"
        if fit.stale != 1:
            what += f", with weight {fit.stale:.4g}"
        remedies = {"clearing them before each step": with_hook(clear_gradients)}
        # What is left over may be the gradient from before clipping, or from after.
        for clipped in (False, True):
            yield Suspect("stale gradient", what, GRADIENT, Stale(fit.stale, clipped, steps), remedies)
    else:
        # Every weight is right, so look for elements that are all exact in a coarser type than was asked for.
        elements = account.step.given.picks
        for precision in ("bf16", "fp16"):
            if EPS[precision] > account.eps and np.array_equal(rounded_to(precision, elements), elements):
                what = f"the gradient is rounded to {precision}, which the config does not ask for"
                remedies = {"communication_data_type fp32": with_keys({"communication_data_type": "fp32"})}
                yield Suspect("precision", what, GRADIENT, Rounded(precision), remedies)


def _meaning_of_fit(account: GradientAccount, fit: GradientFit, wrong: dict[Pool, Table]) -> _Meaning:
    """Words the tables in `wrong`, with one clause for all the pools that are wrong in the same way."""
    if account.setup.ranks > 1 and _is_unreduced(fit, wrong):
        what = "gradients are not averaged: each rank's shard gets only that rank's own"
        return _Meaning("reduction", what, frozenset({"own_shard"}))
    pools_by_meaning: dict[_Meaning, list[Pool]] = {}
    for pool, table in wrong.items():
        pools_by_meaning.setdefault(_meaning_of_table(np.array(table), account), []).append(pool)
    clauses = [_where_clause(fit, pools) + meaning.what for meaning, pools in pools_by_meaning.items()]
    if len(clauses) > MOST_CLAUSES:
        clauses[MOST_CLAUSES:] = [f"and {len(clauses) - MOST_CLAUSES} more such groups"]
    kinds = {meaning.kind for meaning in pools_by_meaning}
    kind = kinds.pop() if len(kinds) == 1 else "weighting"
    pooling_tags = frozenset(f"by_{key}" for key in fit.over[-1:])
    tags = pooling_tags.union(*(meaning.tags for meaning in pools_by_meaning))
    return _Meaning(kind, "; ".join(clauses), tags)


def _is_unreduced(fit: GradientFit, wrong: dict[Pool, Table]) -> bool:
    """Is the rank that owns a shard the only one that counts in it, for every shard?"""
    if "rank" not in fit.over or len(wrong) != len(fit.weights):
        return False
    for (_, owner, *_), table in wrong.items():
        counted_ranks = set(np.flatnonzero(np.array(table).any(axis=1)))
        if counted_ranks != {owner}:
            return False
    return True


def _meaning_of_table(table: np.ndarray, account: GradientAccount) -> _Meaning:
    if not table.any():
        return _Meaning("missing gradient", "no gradient reaches the optimizer")
    if (table == table[0, 0]).all():
        words, tags = describe_factor(float(table[0, 0]), account.notable)
        return _Meaning("scale", f"the gradient is {words}", tags)
    meaning = _unequal_weights(table)
    if table.size > MOST_WEIGHTS_SHOWN:
        return meaning
    rows = [" ".join(f"{weight:.4g}" for weight in row) for row in table]
    return meaning._replace(what=f"{meaning.what} (weights by rank and micro-batch: {' | '.join(rows)})")


def _unequal_weights(table: np.ndarray) -> _Meaning:
    # Every rank has the same row, so the fault is in the accumulation.
    if (table == table[0]).all():
        tag, what = _unequal_micro_batches(table[0])
        return _Meaning("accumulation", what, frozenset({tag}))
    # Every micro-batch has the same column, so the fault is in the reduction.
    if (table[:, 0] == table.T).all():
        tag, what = _unequal_ranks(table[:, 0])
        return _Meaning("reduction", what, frozenset({tag}))
    if set(table.flat) == {0, 1}:
        lost = [f"micro-batch {micro + 1} of rank {rank}" for rank, micro in np.argwhere(table == 0)]
        return _Meaning("accumulation", f"the gradient lacks {listed(lost)}", frozenset({"lost"}))
    return _Meaning("weighting", "micro-batches and ranks count unequally", frozenset({"unequal"}))


def _unequal_micro_batches(weights: np.ndarray) -> tuple[str, str]:
    """Returns a tag and a clause."""
    accumulation = len(weights)
    counted = np.flatnonzero(weights).tolist()
    lost = [str(index + 1) for index in np.flatnonzero(weights == 0)]
    if len(counted) == 1:
        if end := {0: "first", accumulation - 1: "last"}.get(counted[0]):
            return end, f"only the {end} micro-batch counts"
        return "lost", f"only micro-batch {counted[0] + 1} counts"
    if lost and counted == [0, accumulation - 1]:
        return "first_and_last", f"only the first and the last of {accumulation} micro-batches count"
    if lost:
        noun = "micro-batches" if len(lost) > 1 else "micro-batch"
        return "lost", f"the gradient lacks {noun} {listed(lost)} of {accumulation}"
    return "unequal", "micro-batches count unequally"


def _unequal_ranks(weights: np.ndarray) -> tuple[str, str]:
    """Returns a tag and a clause."""
    counted = np.flatnonzero(weights)
    if len(counted) == len(weights):
        return "unequal", "ranks count unequally"
    which = f"rank {counted[0]} counts" if len(counted) == 1 else f"ranks {listed(map(str, counted))} count"
    return "lost", f"gradients are not averaged over all ranks: only {which}"


def _where_clause(fit: GradientFit, pools: list[Pool]) -> str:
    """Names the pools, as in "in rank 1's shard, ". It is empty if they are the whole model."""
    if len(pools) == len(fit.weights):
        return ""
    if "name" in fit.over:
        names = list(dict.fromkeys(name for *_, name in pools))
        are_whole_tensors = all(pool in pools for pool in fit.weights if pool[-1] in names)
        return f"for {'' if are_whole_tensors else 'parts of '}{listed(names)}, "
    is_pipeline = len({stage for stage, *_ in fit.weights}) > 1
    places = []
    for stage, *ranks in pools:
        parts = [f"rank {rank}'s shard" for rank in ranks]
        if is_pipeline:
            parts.append(f"pipeline stage {stage}")
        places.append(" of ".join(parts))
    return f"in {listed(places)}, "


def _weighting_remedies(
    kind: str, account: GradientAccount, fit: GradientFit, wrong: dict[Pool, Table], steps: list[int]
) -> Remedies:
    """Lists changes that undo the wrong weights, and then changes that give the fault nothing to act on."""
    ranks = account.setup.ranks
    recipe = account.setup.recipe
    remedies: Remedies = {}
    if not fit.over and np.all(wrong[()]):
        inverse = (1 / np.array(wrong[()])).tolist()
        remedies["scaling the losses by the inverse"] = with_hook(weighing_losses(inverse, steps))
    elif kind == "scale" and "name" in fit.over:
        inverses = {name: 1 / table[0][0] for (*_, name), table in wrong.items()}
        remedies["scaling those gradients by the inverse"] = with_hook(scaling_gradients(inverses, steps))
    if recipe.accumulation > 1 and kind != "reduction":
        remedies["accumulation 1"] = lambda run: resized(
            run, recipe.micro_batch, accumulation=1, data_ranks=ranks
        )
    if ranks > 1:
        remedies["one rank"] = lambda run: resized(run, recipe.micro_batch, recipe.accumulation, data_ranks=1)
    return remedies
