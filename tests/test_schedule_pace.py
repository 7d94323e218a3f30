"""What `compare` makes of the learning rates of two runs."""

from types import SimpleNamespace

import pytest

from dsrepro.analysis.watching.comparison import describe_schedule_pace


def run_with(rates):
    points = [SimpleNamespace(step=step, lr=rate) for step, rate in enumerate(rates, 1)]
    return SimpleNamespace(points=points, ranks=2, accumulation=3)


@pytest.mark.parametrize(
    ("rates", "words"),
    [
        (range(1, 13, 2), "in other moves 2 times as fast as in usual, which equals the number of ranks"),
        (range(1, 13, 3), "in other moves 3 times as fast as in usual, which equals the accumulation"),
        (range(2, 14), "in other is one step ahead"),
        (range(12), "in usual is one step ahead"),
    ],
)
def test_the_same_schedule_at_another_pace_is_told(rates, words):
    assert words in describe_schedule_pace({"usual": run_with(range(1, 13)), "other": run_with(rates)})


@pytest.mark.parametrize("rates", [range(2, 26, 2), range(1, 13, 5), [1] * 12, [1, 3]])
def test_another_schedule_or_too_little_of_one_is_not(rates):
    assert describe_schedule_pace({"usual": run_with(range(1, 13)), "other": run_with(rates)}) == ""
