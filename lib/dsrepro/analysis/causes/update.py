"""Given the engine's own gradient, which setting of the optimizer explains its update?"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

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

# MERGED: (was optimizer.py) Given the engine's own gradient, which setting of the optimizer explains its
# MERGED: update?


FITS_UP_TO = 4
MOST_AHEAD = 16
# Where the search for each setting starts, and its bounds.
_FITTED = {
    "lr_factor": (1.0, -np.inf, np.inf),
    "weight_decay": (0.01, 0, np.inf),
    "beta1": (0.9, 0, 1 - 1e-7),
    "beta2": (0.99, 0, 1 - 1e-7),
    "eps": (1e-5, 0, np.inf),
    "momentum": (0.5, 1e-7, 1),
    "dampening": (0.5, 0, 1),
    "gradient_factor": (1.0, 0, np.inf),
}
_KINDS = {"lr_factor": "learning rate", "weight_decay": "weight decay", "decoupled": "weight decay"}
_KINDS |= dict.fromkeys(("count_offset", "count_factor", "corrected", "repeats"), "step count")
_KINDS |= {"gradient_factor": "scale", "kept": "optimizer state"}
Changes = dict[str, Any]


def optimizer_suspects(assessment: Assessment) -> Iterator[Suspect]:
    if not assessment.wrong_updates:
        return
    run = assessment.joined
    unused = assessment.wrong_updates[0].unreached
    samples = [elements for update in assessment.wrong_updates for elements in update.elements]
    no_decay: Remedies = {"weight decay 0": with_keys({"optimizer.params.weight_decay": 0.0})}
    if unused:
        what = f"parameters that got no gradient ({listed(unused)}) are updated as if it were zero"
        yield Suspect("unused parameter", what, UPDATE, update_unused_parameters, no_decay)
    elif run.setup.recipe.optimizer == "Lamb":
        what = "LAMB's trust ratio is taken over each rank's flat shard, not each tensor"
        fixed = with_keys({"optimizer.params.min_coeff": 1.0, "optimizer.params.max_coeff": 1.0})
        yield Suspect(
            "sharded optimizer",
            what,
            UPDATE,
            optimize_flat_shards,
            {"fixing the ratio at 1": fixed},
            tags=frozenset({"lamb"}),
        )
    elif run.setup.has_formula and (changes := _Samples(samples, run.header["settings"]).explanation()):
        steps, when = affected_steps(assessment, UPDATE)
        names = _affected_tensors(assessment)
        where = f"for {listed(names)}, " if len(names) < len(run.names) else ""
        asked = samples[0].settings
        what = " and ".join(_words(name, value, asked.get(name)) for name, value in changes.items())
        (kind, *_) = (_KINDS.get(name, "optimizer setting") for name in changes)
        remedies = {
            "giving the optimizer the config's settings and count": with_hook(restore_optimizer_settings)
        }
        remedies |= no_decay if "decoupled" in changes else {}
        yield Suspect(
            kind,
            when + where + what,
            UPDATE,
            Updated(changes, names, steps),
            remedies,
            tags=frozenset(changes),
        )


class _Samples:
    """Elements of the tensors that departed, before and after the engine's update."""

    def __init__(self, samples: list[Elements], read_back: dict[str, Any]) -> None:
        self.samples, self.settings, self.read_back = samples, samples[0].settings, read_back

    def explanation(self) -> Changes | None:
        """The one change that fits. A setting is fitted only if no change with nothing to fit will do."""
        with np.errstate(all="ignore"):
            if not np.isfinite(self._errors({})).all():
                return None
            if discrete := next(filter(self._fits, self._discrete()), None):
                return discrete
            fitted = [each for name in _FITTED if name in self.settings and (each := self._fit(name))]
        # Plain SGD cannot tell a larger rate from a larger gradient, and the gradient was measured.
        fitted = [each for each in fitted if "gradient_factor" not in each] or fitted
        return fitted[0] if len(fitted) == 1 else None

    def _discrete(self) -> Iterator[Changes]:
        settings = self.settings
        read = self.read_back | dict(zip(("beta1", "beta2"), self.read_back.get("betas", ()), strict=False))
        if unlike := {
            name: read[name] for name in _FITTED if read.get(name, settings.get(name)) != settings.get(name)
        }:
            yield unlike
        yield from ({name: not settings[name]} for name in settings if name in ("decoupled", "nesterov"))
        yield from ({"kept": False}, {"repeats": 2, "count_factor": 2})
        if "beta1" in settings:
            yield {"corrected": False}
            first = min(sample.count for sample in self.samples)
            yield from ({"count_offset": offset} for offset in range(1 - first, MOST_AHEAD + 1) if offset)
            yield from ({"count_factor": factor} for factor in range(2, MOST_AHEAD + 1))
            yield {"count_factor": 0, "count_offset": first}

    def _fit(self, name: str) -> Changes | None:
        start, *bounds = _FITTED[name]
        solved = least_squares(
            lambda value: np.nan_to_num(self._errors({name: value[0]}), nan=1e12, posinf=1e12, neginf=-1e12),
            [start],
            bounds=bounds,
            x_scale=start,
            xtol=1e-12,
            max_nfev=60,
        )
        rounded = [0.0, *(float(f"{solved.x[0]:.{digits}g}") for digits in range(1, 9))]
        return next(filter(self._fits, ({name: value} for value in rounded)), None)

    def _fits(self, changes: Changes) -> bool:
        return all(np.linalg.norm(each) <= FITS_UP_TO for each in self._block_errors(changes))

    def _errors(self, changes: Changes) -> np.ndarray:
        return np.concatenate(list(self._block_errors(changes)))

    def _block_errors(self, changes: Changes) -> Iterator[np.ndarray]:
        """In the judge's units."""
        size = np.linalg.norm
        for sample in self.samples:
            before, after, expected = sample.before, sample.after, sample.expected(changes)
            eps = update_eps({"betas": [sample.settings.get(beta, 0) for beta in ("beta1", "beta2")]})
            for key in expected.keys() & after.keys():
                unit = eps * (size(after[key]) + size(before.get(key, 0))) + SMALLEST_NORMAL32
                if key == "weight":
                    unit = EPS32 * size(before[key]) + eps * size(after[key] - before[key])
                yield (expected[key] - after[key]) / unit


def _affected_tensors(assessment: Assessment) -> list[str]:
    """Those that depart, and those that are on their way to it."""
    names = assessment.names
    units = np.max([row.by_tensor or [] for row in assessment.rows if row.quantity in UPDATE], axis=0)
    return [name for name, each in zip(names, units, strict=True) if each > FITS_UP_TO / 2]


def _words(name: str, value: Any, asked: Any) -> str:
    if name == "count_offset":
        return f"the optimizer's count of steps is {abs(value)} too {'high' if value > 0 else 'low'}"
    if name == "count_factor":
        return f"its count advances by {value} in each step"
    return {
        "lr_factor": f"the update is {value:.4g} times what its learning rate gives",
        "gradient_factor": f"the optimizer scales the gradient by {value:.4g}",
        "decoupled": "weight decay is "
        + ("decoupled, not added to" if value else "added to")
        + " the gradient",
        "corrected": "Adam's bias correction is left out",
        "kept": "the optimizer forgets its state between steps",
        "repeats": "the optimizer steps twice on each gradient",
    }.get(name, f"the optimizer's {name} is {value}, where {asked} was asked for")


# MERGED: (was muon.py) What an engine does to Muon's matrices, whose update is no function of single
# MERGED: elements.


def muon_suspects(record: Record) -> Iterator[Suspect]:
    run = assess(record).run
    found = departing(record)
    if not run or not run.setup.muon_matrices:
        return
    limit = run.setup.recipe.clipping
    norm = record.steps["grad_norm"].max()
    if run.setup.is_given_updates and limit and found & (GRADIENT | UPDATE):
        what = (
            f"clipping at {limit:g} acts on Muon's orthogonalized update, whose norm is up to "
            f"{norm:.3g}, and not on the gradient"
        )
        yield Suspect(
            "clipping",
            what,
            GRADIENT if found & GRADIENT else UPDATE,
            hooks.clip_after_orthogonalizing,
            {"gradient_clipping 0": with_keys({"gradient_clipping": 0.0})},
            tags=frozenset({"muon"}),
        )
    if not found & UPDATE:
        return
    segments = Counter(segment["name"] for segment in run.layout)
    if split := [name for name in run.setup.muon_matrices if segments[name] > 1]:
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
            tags=frozenset({"muon"}),
        )
    if not run.setup.is_given_updates:
        yield Suspect(
            "optimizer setting",
            "Muon's matrices take plain steps down the gradient, with no momentum or orthogonalization",
            UPDATE,
            hooks.leave_out_muon,
            {"ZeRO stage 1": with_keys({"zero_optimization": {"stage": 1, "reduce_scatter": False}})},
            tags=frozenset({"muon"}),
        )


# MERGED: (was skips.py) What a skipped step does to the optimizer's state. It is seen, so nothing is
# MERGED: fitted.


def skip_suspects(assessment: Assessment) -> Iterator[Suspect]:
    for row in assessment.departures:
        if row.quantity == SKIPPED_STATE:
            tags = frozenset([str(row.fault), row.tensor])
            yield Suspect("skipped step", describe(row), frozenset(), Mirror(), tags=tags)
