"""Verdicts over seeds and over timed pairs, on numbers whose truth is known."""

import numpy as np
import pandas as pd
import pytest
import torch

from dsrepro import Arms, Record, compare_seeds
from dsrepro.analysis.statistics import judge_ratios
from dsrepro.worker import measures
from support import BASE


def compare(differences, status="finished"):
    values = {}
    records = {"a": [], "b": []}
    for seed, difference in enumerate(differences):
        for arm, value in (("a", 10 * seed), ("b", 10 * seed + difference)):
            records[arm].append(
                Record(BASE.but(seed=seed), status if arm == "b" else "finished", error="why")
            )
            values[records[arm][-1]] = value
    return compare_seeds(Arms(records), "a", "b", values.get, name="score", margin=1)


@pytest.mark.parametrize(
    ("differences", "verdict"),
    [
        ([0, 0, 0], "agrees"),
        ([0.1, 0.2, 0.15], "agrees"),
        ([-3, -3.5, -2.5], "differs"),
        ([3, -2, 5], "inconclusive"),
        ([0, float("nan"), 0], "inconclusive"),
    ],
)
def test_paired_seeds(differences, verdict):
    assert compare(differences).verdict == verdict


def test_the_interval_is_students():
    assert compare([1, 2, 3]).interval == pytest.approx((2 - 2.4841, 2, 2 + 2.4841), abs=1e-4)


def test_a_crashed_seed_is_not_dropped():
    assert compare([0, 0, 0], status="crashed").verdict == "crashed"


def ratios(by_launch, spread, seed=0):
    noise = np.random.default_rng(seed).lognormal(0, spread, (len(by_launch), 34))
    index = pd.Index(np.repeat(range(len(by_launch)), 34), name="launch")
    return pd.Series((noise * np.array(by_launch)[:, None]).ravel(), index)


@pytest.mark.parametrize(
    ("by_launch", "spread", "verdict"),
    [
        ([1.1] * 3, 0.05, "slower"),
        ([0.9] * 3, 0.05, "faster"),
        ([1.005] * 3, 0.005, "same"),
        ([1.0] * 3, 0.5, "inconclusive"),
        ([1.1, 1.1, 0.98], 0.01, "inconclusive"),
    ],
)
def test_timed_pairs(by_launch, spread, verdict):
    assert judge_ratios(ratios(by_launch, spread))[0] == verdict


def test_noise_alone_is_rarely_called_slower_or_faster():
    verdicts = [judge_ratios(ratios([1] * 3, 0.3, seed))[0] for seed in range(300)]
    assert verdicts.count("slower") + verdicts.count("faster") <= 6


@pytest.mark.parametrize("size", [0, 7, 3 * measures.PIECE + 5])
def test_measures_taken_in_pieces_equal_those_of_the_whole(size):
    tiny = torch.randn(size, 2).T * 1e-25
    exactly = {"rel": 1e-9, "abs": 0}
    assert measures.total_norm({"w": tiny}) == pytest.approx(float(tiny.double().norm()), **exactly)
    assert float(measures.fingerprint({"logits": tiny})) == pytest.approx(
        float(tiny.double().sum()), **exactly
    )
