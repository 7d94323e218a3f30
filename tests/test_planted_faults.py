"""Faults planted in real DeepSpeed runs must be caught, at the step where they start."""

import sys

import pytest

from cases import (
    doubled_gradients,
    dropped_micro_batch,
    identical_data,
    slightly_scaled_from_step_3,
    wrong_beta,
    wrong_learning_rate,
)
from dsrepro import check
from dsrepro.analysis.judge.assessment import departures
from support import BASE


def first_quantities(finding):
    return {row.quantity for row in departures(finding.records[0]) if row.step == finding.first_step}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("fault", "step", "quantities"),
    [
        (wrong_learning_rate, 1, {"learning rate", "update"}),
        (dropped_micro_batch, 1, {"gradient"}),
        (doubled_gradients, 1, {"gradient", "gradient scale"}),
        (identical_data, 1, {"batch", "gradient"}),
        (slightly_scaled_from_step_3, 3, {"gradient scale"}),
        (wrong_beta, 1, {"optimizer state"}),
    ],
)
def test_fault_is_caught(fault, step, quantities, precision):
    finding = check(BASE.but(hooks=[fault], precision=precision), causes=False)
    assert (finding.verdict, finding.first_step) == ("differs", step), finding.summary
    assert quantities <= first_quantities(finding)
    assert finding.cause is None


@pytest.mark.parametrize("number", [0, 2])
def test_clipping_does_not_hide_a_wrong_scale(number):
    changes = {"gradient_clipping": 0.01, "zero_optimization.stage": number}
    finding = check(BASE.with_config(changes, hooks=[doubled_gradients]), causes=False)
    assert finding.verdict == "differs"
    assert first_quantities(finding) == {"norm before clipping"}


def test_a_difference_under_an_unknown_setting_is_not_called_a_defect():
    finding = check(BASE.with_config({"some_new_feature": True}, hooks=[doubled_gradients]))
    assert finding.verdict == "inconclusive"
    assert "some_new_feature" in finding.summary


def between_steps(change):
    def hook(training):
        training.watch = lambda: change(training) or {}

    return hook


def clear_the_state(training):
    training.engine.optimizer.state.clear()


def zero_the_mean(training):
    for state in training.engine.optimizer.state.values():
        state["exp_avg"].zero_()


def halve_a_weight(training):
    training.model[2].weight.data.mul_(0.5)


def clear_the_state_in_each_step(training):
    engine, step = training.engine.module, training.engine.module.step
    engine.step = lambda: step() or clear_the_state(training)


MOMENTUM = BASE.with_config({"optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}})


@pytest.mark.parametrize(
    ("run", "fault", "quantity"),
    [
        (MOMENTUM, between_steps(clear_the_state), "update"),
        (MOMENTUM, clear_the_state_in_each_step, "update"),
        (BASE, between_steps(zero_the_mean), "optimizer state"),
        (
            BASE.with_config({"zero_optimization.stage": 0}),
            between_steps(halve_a_weight),
            "weights between steps",
        ),
    ],
)
@pytest.mark.slow
def test_state_that_does_not_reach_the_next_step_is_caught(run, fault, quantity):
    finding = check(run.but(hooks=[fault]), causes=False)
    assert (finding.verdict, finding.first_step) == ("differs", 2), finding.summary
    assert quantity in first_quantities(finding)


@pytest.mark.slow
def test_lost_momentum_is_named():
    finding = check(MOMENTUM.but(hooks=[between_steps(clear_the_state)]))
    assert "forgets its state between steps" in finding.cause


def never_see_overflow(training):
    wrapper = training.engine.module.optimizer
    wrapper.has_overflow = lambda *arguments, **named: False
    sys.modules[type(wrapper).__module__].is_invalid_grad_norm = lambda norm: False


def test_a_missed_overflow_is_caught():
    run = BASE.with_config({"fp16": {"enabled": True, "initial_scale_power": 24}}, hooks=[never_see_overflow])
    finding = check(run)
    assert (finding.verdict, finding.first_step) == ("differs", 1)
    assert "no longer finite" in finding.summary
