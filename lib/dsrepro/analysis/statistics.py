"""How far free runs drift apart for innocent reasons."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dsrepro.system.errors import BadInput
from dsrepro.system.tables import cell, pairs_html, table_html
from dsrepro.system.wording import decimals_for, estimate, rounded, signed
from dsrepro.values.finding import Finding, unfinished
from dsrepro.values.record import PHASES, Arms, Record

# MERGED: (was noise.py) How far free runs drift apart for innocent reasons.


@dataclass(frozen=True, eq=False)
class Noise:
    """A reference run, and reruns of it under changes that are neutral in exact arithmetic."""

    reference: Record
    reruns: list[Record]

    def band(self, gap: Callable[[Record, Record], pd.Series] | None = None) -> pd.Series:
        """By step, the largest gap so far between the reference and any rerun. The default gap is in loss."""
        finished = [rerun for rerun in self.reruns if rerun.finished and self.reference.finished]
        gaps = [(gap or loss_gap)(rerun, self.reference) for rerun in finished]
        return pd.concat(gaps, axis=1).max(axis=1).cummax() if gaps else pd.Series(dtype=float)

    def _repr_html_(self) -> str:
        return pairs_html({"reruns": len(self.reruns), "largest gap in loss": float(self.band().max())})


def loss_gap(one: Record, other: Record) -> pd.Series:
    """In the steps where both losses are finite."""
    gap = (one.steps.set_index("step")["loss"] - other.steps.set_index("step")["loss"]).abs()
    return gap[gap < math.inf]


# MERGED: (was seeds.py) Compares two arms over paired seeds.


def mean_interval(values: ArrayLike, confidence: float) -> tuple[float, float, float]:
    """The low end, mean and high end of Student's interval."""
    from scipy import stats  # It takes a second to import, which `check` should not pay.

    sample = np.asarray(values, dtype=float)
    mean = float(sample.mean())
    half = float(stats.t.ppf((1 + confidence) / 2, len(sample) - 1) * sample.std(ddof=1)) / math.sqrt(
        len(sample)
    )
    return mean - half, mean, mean + half


def compare_seeds(
    arms: Arms,
    baseline: str,
    arm: str,
    measure: Callable[[Record], float],
    *,
    name: str,
    margin: float,
    confidence: float = 0.95,
    unit: str = "",
) -> Finding:
    """Is `measure` of `arm` within `margin` of `baseline`'s? Choose the margin before looking.

    `agrees` if the whole interval of the difference is within the margin; `differs` if the interval
    excludes zero and the mean is beyond the margin; otherwise `inconclusive`.
    """
    question = f"Does {arm} reach the {name} of {baseline}?"
    pair = arms.only(baseline, arm)
    if failed := unfinished(question, pair.all):
        return failed
    values = pair.per_seed(measure)
    if len(values) < 2:
        raise BadInput("Comparing over seeds needs at least two: pass seeds=range(5) to train.")
    if lost := next((record for record in pair.all if record.non_finite), None):
        where = arm if lost in pair.records[arm] else baseline
        summary = f"In {where} with seed {lost.run.seed}, {lost.non_finite}, so no interval can be given."
        return Finding(question, "inconclusive", summary, records=pair.all, non_finite=lost.non_finite)
    if not np.isfinite(values.to_numpy()).all():
        summary = f"The {name} is not a finite number for some seeds, so no interval can be given."
        return Finding(question, "inconclusive", summary, records=pair.all)
    low, mean, high = interval = mean_interval(values[arm] - values[baseline], confidence)
    limit = rounded(margin) + unit
    if -margin <= low and high <= margin:
        verdict, reading = "agrees", f"That rules out a gap of more than {limit}."
    elif (low > 0 or high < 0) and abs(mean) > margin:
        verdict = "differs"
        reading = f"It is {'higher' if mean > 0 else 'lower'}, by more than {limit} on average."
    else:
        verdict, reading = "inconclusive", f"These seeds neither show nor rule out a gap of {limit}."
    decimals = decimals_for(interval, margin)
    summary = (
        f"Over {len(values)} paired seeds, {name} is {values[arm].mean():.{decimals}f} against "
        f"{values[baseline].mean():.{decimals}f}: a difference of {signed(mean, decimals)}{unit} "
        f"({confidence:.0%} interval {signed(low, decimals)} to {signed(high, decimals)}). {reading}"
    )
    amount = estimate(interval, unit, margin)
    return Finding(question, verdict, summary, interval=interval, records=pair.all, amount=amount)


# MERGED: (was timing.py) Compares the step times of arms that took turns.


WARM_UP = 3
# An arm that has finished tears down while the others take their last step.
COOL_DOWN = 1
CONFIDENCE = 0.99
SMALLEST_EFFECT = 0.02
TIMED_PHASES = ("forward", "backward", "allreduce", "optimizer")


@dataclass(frozen=True, eq=False)
class Timing:
    """The arms of a timed comparison, with one record for each launch."""

    arms: Arms
    together: bool = True

    @property
    def steps(self) -> pd.DataFrame:
        """The steps that count, with their arm and launch. One that was skipped made no update."""
        frames = [
            record.steps.iloc[WARM_UP:-COOL_DOWN].assign(arm=arm, launch=launch)
            for arm, records in self.arms.records.items()
            for launch, record in enumerate(records)
        ]
        steps = pd.concat(frames, ignore_index=True)
        return steps[~steps["skipped"].astype(bool)]

    def table(self) -> pd.DataFrame:
        if not all(record.finished for record in self.arms.all):
            return self.arms.table()
        medians = self.steps.groupby("arm", sort=False)[[*PHASES, "step_ms"]].median().round(2)
        return medians.rename(columns=lambda name: name.replace("_ms", " (median ms)")).reset_index()

    def phases(self) -> pd.DataFrame:
        """Each arm's median milliseconds in each phase. Here backward does not include allreduce."""
        steps = self.steps.rename(columns=lambda name: name.removesuffix("_ms"))
        steps["backward"] -= steps["allreduce"]
        return steps.groupby("arm", sort=False)[list(TIMED_PHASES)].median().rename_axis(None)

    def multiples(self, baseline: str) -> dict[str, str]:
        """Each arm's step as a multiple of the baseline's, in the very words of `compare`."""
        others = [arm for arm in self.arms.records if arm != baseline]
        return {baseline: "the baseline"} | {arm: self.compare(baseline, arm).amount for arm in others}

    def compare(self, baseline: str, arm: str) -> Finding:
        question = f"Does a step of {arm} take as long as one of {baseline}?"
        records = self.arms.only(baseline, arm).all
        if failed := unfinished(question, [*records, *self.arms.all]):
            return Finding(question, "inconclusive", f"Could not be timed. {failed.summary}", records=records)
        times = self.steps.pivot(index=["launch", "step"], columns="arm", values="step_ms")
        times = times.reindex(columns=[baseline, arm]).dropna()
        if len(times) < 2:
            return Finding(
                question, "inconclusive", "Too many steps were skipped for overflow.", records=records
            )
        pairs = "alternating pairs" if self.together else "pairs of steps, with each set-up alone,"
        verdict, (low, ratio, high) = judge_ratios(times[arm] / times[baseline])
        summary = (
            f"On {'GPUs' if records[0].run.device == 'cuda' else 'this CPU'} a step takes {ratio:.2f} times "
            f"as long (median of {len(times)} {pairs} in {len(self.arms.records[arm])} launches; "
            f"{CONFIDENCE:.0%} interval {low:.2f} to {high:.2f}). Typical steps are "
            f"{rounded(times[arm].median(), 3)} ms and {rounded(times[baseline].median(), 3)} ms."
        )
        return Finding(
            question,
            verdict,
            summary,
            interval=(low, ratio, high),
            records=records,
            amount=f"{ratio:.2f} times ({low:.2f} to {high:.2f})",
        )

    def _repr_html_(self) -> str:
        return table_html(self.table())


def judge_ratios(ratios: pd.Series) -> tuple[str, tuple[float, float, float]]:
    """The verdict and interval for paired ratios, indexed by launch.

    The interval is the median's, which assumes no distribution. It is widened to hold each launch's own
    median, because a process can be a little fast or slow for life.
    """
    from scipy import stats  # It takes a second to import, which `check` should not pay.

    interval = stats.quantile_test(ratios.to_numpy()).confidence_interval(CONFIDENCE)
    by_launch = ratios.groupby(level="launch").median()
    low = min(float(np.nan_to_num(interval.low, nan=0)), float(by_launch.min()))
    high = max(float(np.nan_to_num(interval.high, nan=np.inf)), float(by_launch.max()))
    ratio = float(ratios.median())
    if low > 1 and ratio > 1 + SMALLEST_EFFECT:
        verdict = "slower"
    elif high < 1 and ratio < 1 / (1 + SMALLEST_EFFECT):
        verdict = "faster"
    elif low >= 1 / (1 + SMALLEST_EFFECT) and high <= 1 + SMALLEST_EFFECT:
        verdict = "same"
    else:
        verdict = "inconclusive"
    return verdict, (low, ratio, high)


# MERGED: (was fairness.py) Shows whether the arms of a comparison were set up alike.


def settings_of(record: Record) -> dict[str, str]:
    """What was read back from the running engine, as text."""
    if not record.finished:
        return {"status": record.verdict}
    settings, learning_rates = dict(record.settings), record.steps["lr"]
    settings["global batch"] = settings["ranks"] * settings["micro-batch"] * settings["accumulation"]
    extremes = map(cell, [learning_rates.min(), learning_rates.max()])
    settings["applied learning rate"] = " to ".join(dict.fromkeys(extremes))
    settings["clipping"] = settings["clipping"] or "off"
    hooks = ", ".join(hook.name for hook in record.job.hooks) if record.job else ""
    shown = {
        "engine": record.run.engine,
        "DeepSpeed": record.provenance.get("deepspeed"),
        "device": record.run.device,
        **settings,
        "hooks": hooks,
    }
    return {name: cell(value) for name, value in shown.items()}


def fairness(arms: Arms) -> tuple[dict[str, str], pd.DataFrame]:
    """The settings that all the arms share, and a table of the rest, for the first seed."""
    table = pd.DataFrame({arm: settings_of(arms[arm]) for arm in arms.records}).T.fillna("")
    same = [name for name in table if table[name].nunique() == 1]
    shared = {name: table[name].iloc[0] for name in same if table[name].iloc[0]}
    return shared, table.drop(columns=same).rename_axis("arm").reset_index()
