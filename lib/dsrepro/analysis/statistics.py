"""Is a gap between free runs larger than their noise?

Runs that train on by themselves drift apart through rounding and seeds, and their times vary. So this file
compares them by statistics, where the judge compares single steps:

    Noise           How far reruns of the reference drift apart for innocent reasons. It gives no verdict.
    compare_seeds   Whether two arms reach the same loss or accuracy, over paired seeds.
    Timing          Whether two arms that took turns have the same step time.
    fairness        Whether the arms were set up alike in the first place.

docs/method.md explains the choices, under "Free runs" and "Timing".
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from dsrepro.system.errors import BadInput
from dsrepro.system.tables import cell, pairs_html, table_html
from dsrepro.system.wording import decimals_for, estimate, point_estimate, rounded, signed
from dsrepro.values.finding import Finding, unfinished
from dsrepro.values.record import PHASES, Arms, Record

# The first steps of each launch are not timed.
WARM_UP = 3
# Nor is the last, since an arm that has finished tears down while the others take their last step.
COOL_DOWN = 1
CONFIDENCE = 0.99
# A ratio of times or counts that is closer to 1 than this is no difference.
SMALLEST_EFFECT = 0.02
TIMED_PHASES = ("forward", "backward", "allreduce", "optimizer")


@dataclass(frozen=True, eq=False)
class Noise:
    """A reference run, and reruns of it under changes that are neutral in exact arithmetic."""

    reference: Record
    reruns: list[Record]

    def band(self, gap: Callable[[Record, Record], pd.Series] | None = None) -> pd.Series:
        """By step, the largest gap so far between the reference and any rerun. The default gap is in loss."""
        measure = gap or loss_gap
        finished = [rerun for rerun in self.reruns if rerun.finished and self.reference.finished]
        gaps = [measure(rerun, self.reference) for rerun in finished]
        if not gaps:
            return pd.Series(dtype=float)
        return pd.concat(gaps, axis=1).max(axis=1).cummax()

    def _repr_html_(self) -> str:
        return pairs_html({"reruns": len(self.reruns), "largest gap in loss": float(self.band().max())})


def loss_gap(one: Record, other: Record) -> pd.Series:
    """Returns the absolute gap in loss, for the steps in which both losses are finite."""
    gap = (one.steps.set_index("step")["loss"] - other.steps.set_index("step")["loss"]).abs()
    return gap[gap < math.inf]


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
    for record in pair.all:
        if record.non_finite:
            where = arm if record in pair.records[arm] else baseline
            summary = (
                f"In {where} with seed {record.run.seed}, {record.non_finite}, so no interval can be given."
            )
            return Finding(question, "inconclusive", summary, records=pair.all, non_finite=record.non_finite)
    if not np.isfinite(values.to_numpy()).all():
        summary = f"The {name} is not a finite number for some seeds, so no interval can be given."
        return Finding(question, "inconclusive", summary, records=pair.all)

    interval = _mean_interval(values[arm] - values[baseline], confidence)
    low, mean, high = interval
    limit = rounded(margin) + unit
    if -margin <= low and high <= margin:
        verdict = "agrees"
        conclusion = f"That rules out a gap of more than {limit}."
    elif (low > 0 or high < 0) and abs(mean) > margin:
        verdict = "differs"
        conclusion = f"It is {'higher' if mean > 0 else 'lower'}, by more than {limit} on average."
    else:
        verdict = "inconclusive"
        conclusion = f"These seeds neither show nor rule out a gap of {limit}."
    decimals = decimals_for(interval, margin)
    summary = (
        f"Over {len(values)} paired seeds, {name} is {values[arm].mean():.{decimals}f} against "
        f"{values[baseline].mean():.{decimals}f}: a difference of {signed(mean, decimals)}{unit} "
        f"({confidence:.0%} interval {signed(low, decimals)} to {signed(high, decimals)}). {conclusion}"
    )
    return Finding(
        question,
        verdict,
        summary,
        interval=interval,
        records=pair.all,
        amount=estimate(interval, unit, margin),
        point_estimate=point_estimate(interval, unit, margin),
    )


def _mean_interval(values: ArrayLike, confidence: float) -> tuple[float, float, float]:
    """Returns the low end, the mean and the high end of Student's interval."""
    from scipy import stats  # It takes a second to import, which `check` should not pay.

    sample = np.asarray(values, dtype=float)
    mean = float(sample.mean())
    quantile = stats.t.ppf((1 + confidence) / 2, len(sample) - 1)
    half_width = float(quantile * sample.std(ddof=1)) / math.sqrt(len(sample))
    return mean - half_width, mean, mean + half_width


@dataclass(frozen=True, eq=False)
class Timing:
    """The arms of a timed comparison, with one record for each launch."""

    arms: Arms
    together: bool = True
    """Whether the arms were alive at once and took turns by step. Otherwise they took turns by launch."""

    @property
    def steps(self) -> pd.DataFrame:
        """The steps that count, with their arm and launch. A skipped step made no update, so it does not."""
        frames = [
            record.steps.iloc[WARM_UP:-COOL_DOWN].assign(arm=arm, launch=launch)
            for arm, records in self.arms.records.items()
            for launch, record in enumerate(records)
        ]
        steps = pd.concat(frames, ignore_index=True)
        return steps[~steps["skipped"].astype(bool)]

    def table(self) -> pd.DataFrame:
        """Each arm's median milliseconds, or the arms' own table if some run did not finish."""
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
        """Is a step of `arm` `slower` or `faster` than one of `baseline`, or the `same`?"""
        question = f"Does a step of {arm} take as long as one of {baseline}?"
        records = self.arms.only(baseline, arm).all
        if failed := unfinished(question, [*records, *self.arms.all]):
            return Finding(question, "inconclusive", f"Could not be timed. {failed.summary}", records=records)
        # Each step is paired with the other arm's in the same launch, so that slow drifts cancel.
        times = self.steps.pivot(index=["launch", "step"], columns="arm", values="step_ms")
        times = times.reindex(columns=[baseline, arm]).dropna()
        if len(times) < 2:
            summary = "Too many steps were skipped for overflow."
            return Finding(question, "inconclusive", summary, records=records)

        verdict, interval = judge_ratios(times[arm] / times[baseline])
        low, ratio, high = interval
        device = "GPUs" if records[0].run.device == "cuda" else "this CPU"
        pairs = "alternating pairs" if self.together else "pairs of steps, with each set-up alone,"
        summary = (
            f"On {device} a step takes {ratio:.2f} times "
            f"as long (median of {len(times)} {pairs} in {len(self.arms.records[arm])} launches; "
            f"{CONFIDENCE:.0%} interval {low:.2f} to {high:.2f}). Typical steps are "
            f"{rounded(times[arm].median(), 3)} ms and {rounded(times[baseline].median(), 3)} ms."
        )
        multiple = f"{ratio:.2f} times"
        return Finding(
            question,
            verdict,
            summary,
            interval=interval,
            records=records,
            amount=f"{multiple} ({low:.2f} to {high:.2f})",
            point_estimate=multiple,
        )

    def _repr_html_(self) -> str:
        return table_html(self.table())


def judge_ratios(ratios: pd.Series) -> tuple[str, tuple[float, float, float]]:
    """Judges paired ratios that are indexed by launch. Also returns their low end, median and high end.

    The interval is the median's, which assumes no distribution. It is widened to hold each launch's own
    median, because a process can be a little fast or slow for life.
    """
    from scipy import stats  # It takes a second to import, which `check` should not pay.

    interval = stats.quantile_test(ratios.to_numpy()).confidence_interval(CONFIDENCE)
    by_launch = ratios.groupby(level="launch").median()
    # With too few pairs, scipy gives NaN for an end that it cannot bound.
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


def fairness(arms: Arms) -> tuple[dict[str, str], pd.DataFrame]:
    """Returns the settings that all the arms share, and a table of the rest, for the first seed."""
    table = pd.DataFrame({arm: settings_of(arms[arm]) for arm in arms.records}).T.fillna("")
    same = [name for name in table if table[name].nunique() == 1]
    shared = {name: table[name].iloc[0] for name in same if table[name].iloc[0]}
    return shared, table.drop(columns=same).rename_axis("arm").reset_index()


def settings_of(record: Record) -> dict[str, str]:
    """Returns as text what was read back from the running engine, which may not be what was asked for."""
    if not record.finished:
        return {"status": record.verdict}
    settings = dict(record.settings)
    settings["global batch"] = settings["ranks"] * settings["micro-batch"] * settings["accumulation"]
    lowest = cell(record.steps["lr"].min())
    highest = cell(record.steps["lr"].max())
    settings["applied learning rate"] = lowest if lowest == highest else f"{lowest} to {highest}"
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
