"""Two real recordings are held against each other to their ends, and their files are not mixed."""

import shutil

import pytest

from dsrepro import BadInput, compare
from forked import record_all

CASES = ["right", "split", "labels", "labels split", "gradient", "slowly split"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return record_all(tmp_path_factory.mktemp("runs"), {case: f"1:later_slips.py {case}" for case in CASES})


@pytest.mark.parametrize(
    ("case", "quantity"), [("labels", "loss"), ("labels split", "loss"), ("gradient", "reduced gradient")]
)
def test_a_slip_between_the_detailed_steps_is_placed(runs, case, quantity):
    found = compare(runs["right"], runs[case])
    assert (found.verdict, found.first_step, found.divergence.quantity) == ("differs", 25, quantity)


def test_losses_that_end_apart_by_degrees_do_not_agree(runs):
    found = compare(runs["right"], runs["slowly split"])
    assert found.verdict == "inconclusive"
    assert "the mean loss is" in found.summary


def test_runs_that_differ_by_rounding_agree_to_their_ends(runs):
    found = compare(runs["right"], runs["split"])
    assert found.verdict == "agrees"
    assert "mean losses stay within 0.0%" in found.summary


def test_a_file_of_another_run_is_refused(runs, tmp_path):
    compare(runs["right"], runs["split"])
    mixed = shutil.copytree(runs["right"], tmp_path / "mixed")
    shutil.copy(runs["split"] / "results.json.gz", mixed)
    with pytest.raises(BadInput, match=r"not written with results\.json\.gz"):
        compare(mixed)
