"""Where one arm's extra time goes."""

import math

import pytest

from dsrepro import BadInput, attribute_time, bisect, count_work
from support import BASE, awkward, stage

MANY_TENSORS = stage(2, workload="traits").with_config({"gradient_accumulation_steps": 1})


def second_rank_dawdles(training):
    import time

    def slowly(loss, batch):
        time.sleep(0.1 * batch.rank)
        return loss

    training.before_backward = slowly


def give_up(training):
    raise RuntimeError("This run is meant to fail.")


def test_small_buckets_show_as_collectives_in_deepspeeds_function():
    found = attribute_time(
        {
            "large": MANY_TENSORS,
            "small": MANY_TENSORS.with_config({"zero_optimization.reduce_bucket_size": 1}),
        }
    )
    assert found.verdict == "differs"
    calls = found.collectives.set_index(["collective", "arm"])["calls"]["allreduce_"]
    assert f"{calls['small']:.0f} calls of allreduce_ against {calls['large']:.0f}" in found.summary
    assert (found.phase, found.where[0].file) == ("backward", "runtime/zero/stage_1_and_2.py")


def test_counts_alone_find_small_buckets_and_leave_a_failed_run_blank():
    small = MANY_TENSORS.with_config({"zero_optimization.reduce_bucket_size": 1})
    work = count_work({"large": MANY_TENSORS, "small": small, "failed": MANY_TENSORS.but(hooks=[give_up])})
    calls = work.table()["collective calls"]
    assert calls["small"] > 2 * calls["large"]
    assert work.table().loc["failed"].isna().all()
    assert work.table("forward").loc["small", "collective calls"] == 0
    found = work.compare("large", "small")
    assert (found.verdict, found.phase) == ("differs", "backward")
    assert "clock" not in found.summary
    with pytest.raises(BadInput, match="two different names"):
        work.compare("small", "small")
    assert work.compare("large", "failed").verdict == "cannot_test"
    with pytest.raises(BadInput, match="backward"):
        work.table("backwards")
    assert math.isnan(work.arms.largest_loss_gap())
    assert work.arms.only("large", "small").largest_loss_gap() < 1e-5


@pytest.mark.slow
def test_an_arm_does_no_more_work_than_itself():
    found = attribute_time({"one": MANY_TENSORS, "other": MANY_TENSORS.but(seed=1)})
    assert found.totals["one"].equals(found.totals["other"])
    assert found.summary.startswith("Counts show nothing")


@pytest.mark.slow
def test_a_slow_rank_is_waiting_and_not_communication():
    found = attribute_time({"even": MANY_TENSORS, "uneven": MANY_TENSORS.but(hooks=[second_rank_dawdles])})
    extra = found.split.loc["uneven"] - found.split.loc["even"]
    assert extra["waiting"] > extra["communication"]


@pytest.mark.slow
def test_bisect_names_7885s_function_with_units():
    run = MANY_TENSORS.but(workload="llama", options={"width": 16, "layers": 8, "heads": 2}, ranks=1)
    found = bisect(run, "0.18.4", "0.18.5", judge="count")
    assert found.where[0].function == "count_used_parameters_in_backward"
    assert "calls a step" in found.summary


@pytest.mark.slow
def test_an_arm_that_fails_by_itself_gets_no_attribution():
    found = attribute_time({"good": BASE, "wrong": awkward("wrong_shape")})
    assert (found.verdict, found.origin, found.where) == ("cannot_test", "your_code", [])


@pytest.mark.parametrize("arms", [{"one": BASE}, [BASE, BASE], {"one": BASE, "other": "0.18.5"}])
def test_it_takes_two_named_runs(arms):
    with pytest.raises(BadInput, match="two named Runs"):
        attribute_time(arms)
