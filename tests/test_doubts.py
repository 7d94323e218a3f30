"""A run that DeepSpeed follows rightly does not agree if its script can hardly mean what it does."""

import numpy as np
import pytest
import torch

from dsrepro import compare
from dsrepro.worker.watching.passes import HashedBatch
from forked import record_all

pytestmark = pytest.mark.xdist_group("doubts")
TOKENS = torch.arange(24).view(2, 12)
CORRECT = ["shifted 1", "drawn whole", "drawn gathered", "drawn twice", "accelerated within"]
CORRECT += ["counted 1 2 1 2", "clipped norm 1", "clipped norm 1e9", "fused", "scheduled halved"]
CORRECT += ["term unused 2", "term unused 3", "term growing 2"]
# Each has its verdict, and words of its summary.
SLIPS = {
    "shifted 0": ("inconclusive", "labels are not shifted"),
    "shifted 2": ("inconclusive", "labels are shifted twice"),
    "times 0.5": ("inconclusive", "divides each loss by 2 (the ranks)"),
    "times 0": ("inconclusive", "gradient is exactly zero"),
    "checkpointed": ("differs", "never get a gradient: layers.0.weight and 3 more, of 6"),
    "drawn partitioned": ("inconclusive", "initialization of embedding.weight did nothing"),
    "init_without_config": ("inconclusive", "embedding.weight is held in fp16"),
    "uninitialized": ("inconclusive", "head.weight is not finite before the first step"),
    "overflowing": ("inconclusive", "infinite in fp16"),
    "counted 2 2 1 2": ("inconclusive", "4 backward passes and 2 calls of engine.step"),
    "counted 2 1 2 1": ("inconclusive", "1 backward pass and 2 calls of engine.step"),
    "clipped norm 0.1": ("inconclusive", "clip_grad_norm_ at 0.1 does nothing"),
    "clipped value 1e-4": ("inconclusive", "clip_grad_value_ at 0.0001 does nothing"),
    "accelerated within 0.01": ("inconclusive", "step 1's gradient reaches the optimizer with a norm"),
    "scheduled elsewhere": ("inconclusive", "it has 0.0025, while the update stays at 0.01"),
    "term zero 2": ("inconclusive", "goes into the loss with a factor of zero"),
    "accelerated outside": ("differs", "each micro-batch gets an update of its own"),
    "accelerated unheard": ("differs", "other micro-batches than those with which accelerate ends a step"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    names = [*CORRECT, *SLIPS, "unused alone", "unused beside"]
    cases = {case: f"{2 if case == 'times 0.5' else 1}:doubtful.py {case}" for case in names}
    return record_all(tmp_path_factory.mktemp("runs"), cases)


@pytest.mark.parametrize(
    ("labels", "shifts"),
    [
        (TOKENS[:, 1:], {1}),
        (TOKENS[:, 2:], {2}),
        (TOKENS, {0}),
        (torch.nn.functional.pad(TOKENS[:, 1:], (0, 1), value=-100), {1}),
        (TOKENS + 1, {1}),
        (TOKENS.flip(1), set()),
        (TOKENS[:, 0], None),
        (torch.full_like(TOKENS, -100), None),
    ],
)
def test_labels_are_found_among_the_tokens(labels, shifts):
    assert HashedBatch(((TOKENS,), {})).shifts_of(np.asarray(labels).ravel()) == shifts


@pytest.mark.slow
@pytest.mark.parametrize("case", CORRECT)
def test_a_correct_script_raises_no_doubt(runs, case):
    finding = compare(runs[case])
    assert finding.verdict == "agrees", finding.summary


@pytest.mark.slow
@pytest.mark.parametrize("case", SLIPS)
def test_a_slip_is_named(runs, case):
    verdict, words = SLIPS[case]
    finding = compare(runs[case])
    assert finding.verdict == verdict, finding.summary
    assert words in finding.summary
    assert finding.origin != "deepspeed"


@pytest.mark.slow
def test_a_doubt_about_one_run_is_the_cause_of_a_parting(runs):
    found = compare(runs["drawn whole"], runs["drawn partitioned"])
    assert (found.verdict, found.origin) == ("differs", "your_code")
    assert "initialization of embedding.weight did nothing" in found.cause


@pytest.mark.slow
def test_the_same_weights_in_other_tensors_are_no_other_model(runs):
    found = compare(runs["shifted 1"], runs["fused"])
    assert found.verdict == "inconclusive", found.summary
    assert "as many weights, but in 7 tensors" in found.summary


@pytest.mark.slow
def test_unused_weights_are_the_cause_only_of_their_own_difference(runs):
    assert [cause.kind for cause in compare(runs["unused alone"]).causes] == ["unused parameter"]
    beside = compare(runs["unused beside"])
    assert (beside.verdict, beside.divergence.tensor, beside.causes) == ("differs", "head.bias", [])
