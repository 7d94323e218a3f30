"""Given the engine's own gradient, what did the optimizer do to make another update than it should?

Adam and SGD act on each element alone. So `optimizer_suspects` takes the recorded elements from before and
after the update, and looks for the one change to the formula that reproduces them: another setting, another
count of steps, or state that is lost. LAMB and Muon act on whole tensors, so their suspects follow from the
set-up and from which tensors depart. `explain.py` and `watching/causes.py` test what is yielded.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from dsrepro.analysis.causes.suspect import Remedies, Suspect, affected_steps, listed, with_hook, with_keys
from dsrepro.analysis.judge.assessment import Assessment, assess, departing
from dsrepro.analysis.judge.checks.update import Elements
from dsrepro.analysis.judge.measurement import GRADIENT, SKIPPED_STATE, UPDATE
from dsrepro.analysis.judge.wording import describe
from dsrepro.contract.arithmetic import EPS32, SMALLEST_NORMAL32, update_eps
from dsrepro.values.mirrors import Mirror, Updated
from dsrepro.values.record import Record
from dsrepro.worker import hooks
from dsrepro.worker.hooks import optimize_flat_shards, restore_optimizer_settings, update_unused_parameters


class _SearchRange(NamedTuple):
    start: float
    low: float
    high: float


# A changed formula fits if it is within so many of the judge's units of what the engine did.
FITS_UP_TO = 4
# The optimizer's count of steps is suspected of being up to so far ahead, or so many times too high.
MOST_AHEAD = 16
# These settings can have any value, so each is fitted by least squares.
_FITTED = {
    "lr_factor": _SearchRange(1.0, -np.inf, np.inf),
    "weight_decay": _SearchRange(0.01, 0, np.inf),
    "beta1": _SearchRange(0.9, 0, 1 - 1e-7),
    "beta2": _SearchRange(0.99, 0, 1 - 1e-7),
    "eps": _SearchRange(1e-5, 0, np.inf),
    "momentum": _SearchRange(0.5, 1e-7, 1),
    "dampening": _SearchRange(0.5, 0, 1),
    "gradient_factor": _SearchRange(1.0, 0, np.inf),
}
# A change to any other setting is a cause of the kind "optimizer setting".
_KINDS = {
    "lr_factor": "learning rate",
    "weight_decay": "weight decay",
    "decoupled": "weight decay",
    "count_offset": "step count",
    "count_factor": "step count",
    "corrected": "step count",
    "repeats": "step count",
    "gradient_factor": "scale",
    "kept": "optimizer state",
}
Changes = dict[str, Any]
"""Settings to lay over those that `contract.arithmetic.update` is given."""


def optimizer_suspects(assessment: Assessment) -> Iterator[Suspect]:
    """Yields at most one suspect for an update that departs."""
    if not assessment.wrong_updates:
        return
    setup = assessment.joined.setup
    unused = assessment.wrong_updates[0].unreached
    if unused:
        # torch's optimizers skip a parameter whose gradient is None. In a flat buffer it has zeros.
        what = f"parameters that got no gradient ({listed(unused)}) are updated as if it were zero"
        yield Suspect("unused parameter", what, UPDATE, update_unused_parameters, _without_decay())
    elif setup.recipe.optimizer == "Lamb":
        what = "LAMB's trust ratio is taken over each rank's flat shard, not each tensor"
        fix_ratio = with_keys({"optimizer.params.min_coeff": 1.0, "optimizer.params.max_coeff": 1.0})
        yield Suspect(
            "sharded optimizer",
            what,
            UPDATE,
            optimize_flat_shards,
            {"fixing the ratio at 1": fix_ratio},
            tags=frozenset({"lamb"}),
        )
    elif setup.has_formula:
        yield from _formula_suspects(assessment)


def _without_decay() -> Remedies:
    return {"weight decay 0": with_keys({"optimizer.params.weight_decay": 0.0})}


def _formula_suspects(assessment: Assessment) -> Iterator[Suspect]:
    run = assessment.joined
    elements = [part for update in assessment.wrong_updates for part in update.elements]
    fitter = _FormulaFitter(elements, run.header["settings"])
    changes = fitter.find_changes()
    if not changes:
        return
    steps, when = affected_steps(assessment, UPDATE)
    names = _affected_tensors(assessment)
    where = f"for {listed(names)}, " if len(names) < len(run.names) else ""
    what = " and ".join(
        _describe_change(name, value, fitter.asked.get(name)) for name, value in changes.items()
    )
    kind = _KINDS.get(next(iter(changes)), "optimizer setting")
    remedies = {"giving the optimizer the config's settings and count": with_hook(restore_optimizer_settings)}
    if "decoupled" in changes:
        remedies |= _without_decay()
    mirror = Updated(changes, names, steps)
    yield Suspect(kind, when + where + what, UPDATE, mirror, remedies, tags=frozenset(changes))


class _FormulaFitter:
    """Finds the change to the optimizer's formula that gives the engine's update of some elements."""

    def __init__(self, elements: list[Elements], read_back: dict[str, Any]) -> None:
        """`read_back` has the settings that were read from the running optimizer."""
        self.asked = elements[0].settings
        self._elements = elements
        self._read_back = read_back

    def find_changes(self) -> Changes | None:
        """Returns the one change that fits. A setting is fitted only if no discrete change will do."""
        with np.errstate(all="ignore"):
            if not np.isfinite(self._errors({})).all():
                return None
            for changes in self._discrete_changes():
                if self._fits(changes):
                    return changes
            attempts = [self._fit_setting(name) for name in _FITTED if name in self.asked]
        fitted = [changes for changes in attempts if changes]
        # Plain SGD cannot tell a larger rate from a larger gradient, and the gradient was measured.
        fitted = [changes for changes in fitted if "gradient_factor" not in changes] or fitted
        return fitted[0] if len(fitted) == 1 else None

    def _discrete_changes(self) -> Iterator[Changes]:
        """Yields the changes that have no number to fit."""
        asked = self.asked
        # The optimizer may itself say that it has other settings than were asked for.
        betas = dict(zip(("beta1", "beta2"), self._read_back.get("betas", ()), strict=False))
        actual = self._read_back | betas
        unlike = {
            name: actual[name] for name in _FITTED if name in actual and actual[name] != asked.get(name)
        }
        if unlike:
            yield unlike
        for name in asked:
            if name in ("decoupled", "nesterov"):
                yield {name: not asked[name]}
        yield {"kept": False}
        yield {"repeats": 2, "count_factor": 2}

        # The rest are faults in Adam's bias correction, which goes by the count of steps.
        if "beta1" not in asked:
            return
        yield {"corrected": False}
        first_count = min(part.count for part in self._elements)
        for offset in range(1 - first_count, MOST_AHEAD + 1):
            if offset:
                yield {"count_offset": offset}
        for factor in range(2, MOST_AHEAD + 1):
            yield {"count_factor": factor}
        # This count is stuck where it was in the first update that departs.
        yield {"count_factor": 0, "count_offset": first_count}

    def _fit_setting(self, name: str) -> Changes | None:
        def residuals(values: np.ndarray) -> np.ndarray:
            return np.nan_to_num(self._errors({name: values[0]}), nan=1e12, posinf=1e12, neginf=-1e12)

        search = _FITTED[name]
        solution = least_squares(
            residuals,
            [search.start],
            bounds=[search.low, search.high],
            x_scale=search.start,
            xtol=1e-12,
            max_nfev=60,
        )
        # People choose round values, so the fewest digits that still fit are taken.
        roundings = [float(f"{solution.x[0]:.{digits}g}") for digits in range(1, 9)]
        for value in [0.0, *roundings]:
            if self._fits({name: value}):
                return {name: value}
        return None

    def _fits(self, changes: Changes) -> bool:
        return all(np.linalg.norm(errors) <= FITS_UP_TO for errors in self._errors_by_array(changes))

    def _errors(self, changes: Changes) -> np.ndarray:
        return np.concatenate(list(self._errors_by_array(changes)))

    def _errors_by_array(self, changes: Changes) -> Iterator[np.ndarray]:
        """Yields how far the changed formula is from the engine's weights and moments, in units."""
        norm = np.linalg.norm
        for part in self._elements:
            before = part.before
            after = part.after
            expected = part.expected(changes)
            eps = update_eps({"betas": [part.settings.get(beta, 0) for beta in ("beta1", "beta2")]})
            for key in expected.keys() & after.keys():
                if key == "weight":
                    unit = EPS32 * norm(before[key]) + eps * norm(after[key] - before[key])
                else:
                    unit = eps * (norm(after[key]) + norm(before.get(key, 0))) + SMALLEST_NORMAL32
                yield (expected[key] - after[key]) / unit


def _affected_tensors(assessment: Assessment) -> list[str]:
    """Names the tensors that depart, and those that are on their way to it."""
    worst = np.max([row.by_tensor or [] for row in assessment.rows if row.quantity in UPDATE], axis=0)
    return [name for name, units in zip(assessment.names, worst, strict=True) if units > FITS_UP_TO / 2]


def _describe_change(name: str, value: Any, asked: Any) -> str:
    if name == "count_offset":
        return f"the optimizer's count of steps is {abs(value)} too {'high' if value > 0 else 'low'}"
    clauses = {
        "count_factor": f"its count advances by {value} in each step",
        "lr_factor": f"the update is {value:.4g} times what its learning rate gives",
        "gradient_factor": f"the optimizer scales the gradient by {value:.4g}",
        "decoupled": f"weight decay is {'decoupled, not added to' if value else 'added to'} the gradient",
        "corrected": "Adam's bias correction is left out",
        "kept": "the optimizer forgets its state between steps",
        "repeats": "the optimizer steps twice on each gradient",
    }
    return clauses.get(name, f"the optimizer's {name} is {value}, where {asked} was asked for")


def muon_suspects(record: Record) -> Iterator[Suspect]:
    """Yields what an engine may do to Muon's matrices, whose update is no function of single elements."""
    run = assess(record).run
    quantities = departing(record)
    if not run or not run.setup.muon_matrices:
        return
    tags = frozenset({"muon"})
    limit = run.setup.recipe.clipping
    norm = record.steps["grad_norm"].max()
    # ZeRO orthogonalizes first, and then treats the result as the gradient.
    if run.setup.is_given_updates and limit and quantities & (GRADIENT | UPDATE):
        what = (
            f"clipping at {limit:g} acts on Muon's orthogonalized update, whose norm is up to "
            f"{norm:.3g}, and not on the gradient"
        )
        yield Suspect(
            "clipping",
            what,
            GRADIENT if quantities & GRADIENT else UPDATE,
            hooks.clip_after_orthogonalizing,
            {"gradient_clipping 0": with_keys({"gradient_clipping": 0.0})},
            tags=tags,
        )
    if not quantities & UPDATE:
        return
    segment_counts = Counter(segment["name"] for segment in run.layout)
    if split := [name for name in run.setup.muon_matrices if segment_counts[name] > 1]:
        what = (
            f"matrices that cross a shard's edge ({listed(split)}) are orthogonalized by each rank with only "
            "its own part of their gradient averaged"
        )
        yield Suspect(
            "sharded optimizer",
            what,
            UPDATE,
            hooks.orthogonalize_partly_averaged,
            {"reduce_scatter false": with_keys({"zero_optimization.reduce_scatter": False})},
            tags=tags,
        )
    if not run.setup.is_given_updates:
        yield Suspect(
            "optimizer setting",
            "Muon's matrices take plain steps down the gradient, with no momentum or orthogonalization",
            UPDATE,
            hooks.leave_out_muon,
            {"ZeRO stage 1": with_keys({"zero_optimization": {"stage": 1, "reduce_scatter": False}})},
            tags=tags,
        )


def skip_suspects(assessment: Assessment) -> Iterator[Suspect]:
    """Yields what skipped steps did to the optimizer's state. That was seen, so nothing needs a test."""
    for row in assessment.departures:
        if row.quantity == SKIPPED_STATE:
            tags = frozenset([str(row.fault), row.tensor])
            yield Suspect("skipped step", describe(row), quantities=frozenset(), mirror=Mirror(), tags=tags)
