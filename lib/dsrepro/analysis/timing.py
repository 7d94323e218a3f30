"""Compares the step times of arms that took turns."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from dsrepro.system.tables import table_html
from dsrepro.system.wording import rounded
from dsrepro.values.finding import Finding, unfinished
from dsrepro.values.record import PHASES, Arms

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
