"""A run that DeepSpeed follows rightly does not agree if its script can hardly mean what it does."""

import numpy as np
import pytest
import torch

from dsrepro import compare
from dsrepro.worker.watching.batches import Batch
from forked import record_all

pytestmark = pytest.mark.xdist_group("doubts")
TOKENS = torch.arange(24).view(2, 12)
CORRECT = ["shifted 1", "drawn whole", "drawn gathered", "drawn twice", "accelerated within"]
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
    "accelerated outside": ("differs", "each micro-batch gets an update of its own"),
    "accelerated unheard": ("differs", "other micro-batches than those with which accelerate ends a step"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    cases = {case: f"{2 if case == 'times 0.5' else 1}:doubtful.py {case}" for case in [*CORRECT, *SLIPS]}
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
    assert Batch(((TOKENS,), {})).shifts_of(np.asarray(labels).ravel()) == shifts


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
