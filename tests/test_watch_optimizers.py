"""What `watch` makes of other optimizers than Adam and SGD, of several, and of none."""

from typing import get_args

import numpy as np
import pytest
import torch
from pydantic import TypeAdapter, ValidationError

from dsrepro import compare
from dsrepro.analysis.judge.checks import update
from dsrepro.contract.recording import Header, TorchOptimizer
from dsrepro.worker.recorder.masters import settings_of
from forked import record_all

# Each has a setting that is not its default, which the judge must take from the recording.
SETTINGS = {
    "ASGD": {"t0": 2, "lambd": 0.1},
    "Adadelta": {"rho": 0.8, "weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "Adam": {"amsgrad": True},
    "AdamW": {"maximize": True},
    "Adamax": {"betas": (0.8, 0.9), "foreach": True},
    "NAdam": {"momentum_decay": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True},
    "RAdam": {"weight_decay": 0.1},
    "RMSprop": {"centered": True, "momentum": 0.5, "alpha": 0.9},
    "Rprop": {"etas": (0.4, 1.3), "step_sizes": (1e-3, 0.03)},
    "SGD": {"maximize": True, "momentum": 0.9},
}


def word(name):
    return repr(SETTINGS[name]).replace(" ", "")


# The ranks and the case, and words of its summary.
CORRECT = {f"1:of_torch {name} {word(name)}": "each of 12 compared updates" for name in SETTINGS} | {
    f"2:under_deepspeed NAdam 3 {word('NAdam')}": "each of 6 compared updates",
    f"2:under_deepspeed ASGD 2 {word('ASGD')}": "each of 6 compared updates",
    "1:gan": "Each of the script's 2 optimizers",
    "2:gan": "Each of the script's 2 optimizers",
    "1:two_parts": "Each of the script's 2 optimizers",
    "1:folds": "Each of the script's 3 optimizers",
    "1:lbfgs": "fits descent",
    "1:lbfgs strong_wolfe": "fits descent",
    "2:by_hand": "each of 26 compared updates",
    "1:by_hand momentum": "each of 24 compared updates",
    "1:without_modules": "each of 6 compared updates",
    "1:without_modules Adam": "each of 6 compared updates",
    "1:pruned_first": "update match plain PyTorch in each of 6",
}
NO_DESCENT = ("cannot_test", "cannot be shown to be gradient descent")
OTHERS = {
    "1:of_torch Adadelta {} shrinks": ("cannot_test", "2.weight is off by"),
    "1:of_torch Adafactor": ("cannot_test", "the optimizer Adafactor. The rest shows no difference"),
    "1:gan stale": ("differs", "optimizer 2 (RMSprop"),
    "1:gan leak": ("inconclusive", "another optimizer has taken a step"),
    "1:gan no_step": ("cannot_test", "takes no step"),
    "1:second_is_cut_off": ("inconclusive", "never get a gradient"),
    "1:in_turns": ("cannot_test", "two optimizers that hold the same weights"),
    "1:lbfgs - stale": ("differs", "gradients are not cleared"),
    "1:by_hand stale": ("differs", "gradients are not cleared"),
    "1:by_hand uphill": NO_DESCENT,
    "1:by_hand turns_uphill": NO_DESCENT,
    "1:by_hand sign": NO_DESCENT,
    "1:by_hand forgetful": NO_DESCENT,
    "1:hogwild": ("cannot_test", "the same weights in shared memory"),
    "1:saliency": ("cannot_test", "no weight is changed in place"),
}
watched = [pytest.mark.slow, pytest.mark.xdist_group("watch_optimizers")]


def cases(table):
    return [pytest.param(case, marks=watched) for case in table]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    every = [*CORRECT, *OTHERS]
    named = {f"run{number}": case.replace(":", ":ordinary.py ", 1) for number, case in enumerate(every)}
    return dict(zip(every, record_all(tmp_path_factory.mktemp("runs"), named).values(), strict=True))


@pytest.mark.parametrize("case", cases(CORRECT))
def test_a_correct_program_agrees(runs, case):
    finding = compare(runs[case])
    assert finding.verdict == "agrees", finding.summary
    assert CORRECT[case] in finding.summary


@pytest.mark.parametrize("case", cases(["1:gan", "1:lbfgs", "2:by_hand"]))
def test_such_a_run_does_not_part_from_itself(runs, case):
    assert compare(runs[case], runs[case]).verdict == "agrees"


@pytest.mark.parametrize("case", cases(OTHERS))
def test_no_other_program_agrees(runs, case):
    finding = compare(runs[case])
    verdict, words = OTHERS[case]
    assert finding.verdict == verdict, finding.summary
    assert words in f"{finding.summary} {finding.cause}"


@pytest.mark.parametrize("name", get_args(TorchOptimizer))
def test_a_class_gives_on_some_elements_what_it_gave_on_the_whole(name):
    torch.manual_seed(0)
    weight = torch.randn(10, 10)
    optimizer = getattr(torch.optim, name)([weight], lr=0.01, **SETTINGS[name])
    settings = settings_of(optimizer.param_groups[0]) | {"decoupled": name == "NAdam"}

    def picked(tensor):
        return tensor.expand(10, 10).flatten()[::7].double().numpy()

    state = {"weight": picked(weight)}
    for count in range(1, 9):
        weight.grad = torch.randn(10, 10)
        optimizer.step()
        state = update.step_with_torch_class(name, settings, state, picked(weight.grad), count)
    assert state["weight"] == pytest.approx(picked(weight), rel=1e-6)


def test_a_recording_cannot_name_another_class():
    with pytest.raises(ValidationError) as raised:
        TypeAdapter(Header).validate_python({"torch_optimizer": "lr_scheduler"})
    assert any(error["loc"] == ("torch_optimizer",) for error in raised.value.errors())


def test_settings_that_the_class_refuses_give_no_reference():
    state = {"weight": np.ones(3)}
    assert np.isnan(
        update.step_with_torch_class("Rprop", {"etas": 3.0}, state, np.ones(3), 1)["weight"]
    ).all()
