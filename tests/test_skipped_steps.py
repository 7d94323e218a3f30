"""Whatever the optimizer, a step that is skipped must leave its state finite and as it was."""

import math

import pytest
import torch

from dsrepro import check, compare
from dsrepro.worker.recorder.recorder import SkipGuard
from forked import record_all
from support import BASE

POISONED = "the update is skipped for overflow, and yet the optimizer's momentum_buffer is no longer finite"


@pytest.fixture
def state():
    return {
        "step": 3,
        "mean": torch.ones(1000),
        "factors": [torch.ones(4, 4)],
        "best": torch.tensor(math.inf),
    }


@pytest.fixture
def guard(state):
    weight = torch.zeros(1000, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    optimizer.state[weight] = state
    return SkipGuard(optimizer)


def step(guard, change, skipped=True, is_whole=True, is_finite=True):
    guard.begin_step(is_whole)
    change()
    return guard.end_step(skipped, is_finite)


def test_one_element_counts_in_any_tensor_of_the_state(guard, state):
    assert step(guard, lambda: state["mean"][777].add_(0.01)) == {"name": "mean", "is_finite": True}
    assert step(guard, lambda: state["factors"][0][1, 2].fill_(math.inf)) == {
        "name": "factors",
        "is_finite": False,
    }


def test_a_state_that_is_born_in_the_step_must_be_finite_and_its_name_is_no_free_text(guard, state):
    assert step(guard, lambda: state.update(fresh=torch.zeros(3))) is None
    spoilt = step(guard, lambda: state.update({"/home/ada": torch.tensor([math.nan])}))
    assert spoilt == {"name": "state", "is_finite": False}


def test_a_state_that_is_kept_converted_or_cleared_is_no_fault(guard, state):
    assert step(guard, lambda: state["mean"].add_(0.1), skipped=False) is None
    assert step(guard, lambda: None) is None
    assert step(guard, lambda: state.update(mean=state["mean"].half())) is None
    assert step(guard, state["mean"].zero_) is None
    assert step(guard, state.clear) is None


@pytest.mark.parametrize("was_finite", [True, False])
def test_a_late_overflow_is_blamed_only_if_the_updates_before_it_were_finite(guard, state, was_finite):
    step(guard, lambda: None, skipped=False)
    step(guard, lambda: state["mean"].add_(1), skipped=False, is_whole=False, is_finite=was_finite)
    spoilt = step(guard, lambda: state["mean"].fill_(math.nan), is_whole=False)
    assert spoilt == ({"name": "mean", "is_finite": False} if was_finite else None)


def test_an_old_reading_is_not_held_against_the_updates_since(guard, state):
    step(guard, lambda: None, skipped=False)
    step(guard, lambda: state["mean"].add_(1), skipped=False, is_whole=False)
    assert step(guard, lambda: None, is_whole=False) is None


@pytest.mark.slow
def test_watch_finds_it_in_a_late_step_of_an_optimizer_that_it_has_no_formula_for(tmp_path):
    cases = {when: f"1:ordinary.py overflowing {when}" for when in ("early", "in_time")}
    runs = record_all(tmp_path, cases)
    found = compare(runs["early"])
    assert (found.verdict, found.first_step, found.origin) == ("differs", 29, None), found.summary
    assert "the optimizer's average is no longer finite" in found.summary
    assert found.has_failed("update")
    right = compare(runs["in_time"])
    assert right.records[0].steps["skipped"].sum() == 1
    assert "The rest shows no difference" in right.summary


def uncompiled(training):
    import torch

    torch.compiler.set_stance("force_eager")


MUON = BASE.with_config(
    {
        "optimizer": {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}},
        "gradient_clipping": 0,
        "fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1},
        "zero_optimization.stage": 2,
        "zero_optimization.reduce_scatter": False,
    },
    hooks=[uncompiled],
)


@pytest.mark.slow
@pytest.mark.long
def test_check_names_the_momentum_that_an_overflow_poisons():
    found = check(MUON.with_config({"fp16.initial_scale_power": 24}), release="0.19.6", steps=28)
    assert (found.verdict, found.first_step, found.origin) == ("differs", 1, "deepspeed"), found.summary
    assert found.summary.startswith(f"At step 1, {POISONED}.")
    assert "No loss scale can help" not in found.summary
    assert found.causes[0].upstream.endswith("/8432")


@pytest.mark.slow
@pytest.mark.long
def test_check_sees_a_momentum_that_moves_while_only_other_tensors_overflow():
    found = check(MUON, release="0.19.6", steps=3, causes=False)
    assert (found.verdict, found.first_step) == ("differs", 2), found.summary
    assert "the optimizer's momentum_buffer has changed" in found.summary


@pytest.mark.slow
@pytest.mark.long
def test_muon_that_skips_steps_rightly_raises_no_alarm():
    found = check(MUON, steps=8)
    assert found.records[0].steps["skipped"].any()
    assert found.verdict == "agrees", found.summary
