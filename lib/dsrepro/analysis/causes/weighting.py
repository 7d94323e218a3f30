"""Says what fitted weights mean: a wrong scale, lost micro-batches, a missing reduction, a stale gradient."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dsrepro.analysis.causes.accounting import Account, Fit
from dsrepro.analysis.causes.suspect import (
    Remedies,
    Suspect,
    affected_steps,
    by_factor,
    listed,
    resized,
    with_hook,
    with_keys,
)
from dsrepro.analysis.judge.measurement import GRADIENT
from dsrepro.contract.units import EPS, rounded_to
from dsrepro.values.mirrors import Pool, Rounded, Stale, Weighted
from dsrepro.worker.mirrors import weighing_losses
from dsrepro.worker.remedies import clear_gradients, scaling_gradients

MOST_WEIGHTS_SHOWN = 16
MOST_CLAUSES = 3


class Meaning(NamedTuple):
    kind: str
    what: str
    tags: frozenset[str] = frozenset()


def suspects(account: Account, fit: Fit) -> Iterator[Suspect]:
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


def _meaning(account: Account, fit: Fit, wrong: dict[Pool, list[list[float]]]) -> Meaning:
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


def _where(fit: Fit, keys: list[Pool]) -> str:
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
    kind: str, account: Account, fit: Fit, wrong: dict[Pool, list[list[float]]], steps: list[int]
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
