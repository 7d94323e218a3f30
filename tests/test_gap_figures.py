"""Figures of a gap between two set-ups show the numbers that were measured."""

import pytest

from dsrepro import BadInput, Finding, Study, plots, train
from dsrepro.system.wording import point_estimate
from support import PLAIN


def test_a_figure_rounds_each_interval_as_its_finding_does():
    intervals = {"large": (6.53, 7.66, 8.79), "small": (-0.012, 0.031, 0.074)}
    findings = {
        name: Finding(
            "?", "differs", "", interval=interval, point_estimate=point_estimate(interval, "%", margin=1)
        )
        for name, interval in intervals.items()
    }
    findings["lost"] = Finding("?", "inconclusive", "")
    chart = plots.intervals(findings, "gap", "Gaps.", reported=-14.94)
    assert [row.split()[-1] for row in chart.text_figure.splitlines()] == [
        "-14.9",
        "+7.7%",
        "+0.03%",
        "(unsettled)",
    ]
    assert {"+7.7%", "+0.03%"} <= {text.get_text() for text in chart.figure.axes[0].texts}


def test_a_gap_that_was_ruled_out_gets_no_bar():
    finding = Finding("?", "agrees", "", interval=(-0.002, 0.001, 0.004), point_estimate="0.00%")
    assert plots.intervals({"fixed": finding}, "gap", "Gaps.").text_figure.split() == ["fixed", "│", "0.00%"]


def test_the_gap_in_loss_is_paired_by_seed_and_averaged_over_stretches():
    run = PLAIN.but(steps=40)
    pair = train({"fast": run, "slow": run.with_config({"optimizer.params.lr": 1e-5})}, seeds=range(2))
    chart = plots.loss_gaps(pair)
    (line,) = [each for each in chart.figure.axes[1].lines if each.get_label() == "slow against fast"]
    last_stretch = pair.steps.query("step > 38").groupby("arm")["loss"].mean()
    assert list(line.get_xdata()) == list(range(2, 41, 2))
    assert line.get_ydata()[-1] == pytest.approx(100 * (last_stretch["slow"] / last_stretch["fast"] - 1))
    assert line.get_ydata()[-1] > 5

    with pytest.raises(BadInput, match="two set-ups"):
        plots.loss_gaps(pair.only("fast"))
    with pytest.raises(BadInput, match="loss takes a chart"):
        Study(1, "Gaps").experiment("Rates", pair, loss=chart.figure)
