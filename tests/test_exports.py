"""What is meant to be a whole model must have all its names, and what is loaded must reach buffers too."""

import pytest
import torch
from torch import nn

from dsrepro import compare
from dsrepro.worker.watching.loads import Loads
from dsrepro.worker.watching.training import training_in_plain_pytorch
from forked import record_all

# The verdict, the kind of cause, its origin, and words of the summary.
FAULTS = {
    "converted 2 twice": ("differs", "names not saved", "deepspeed", "again.weight and again.bias"),
    "16bit 3 twice": ("differs", "names not saved", "deepspeed", "again.weight and again.bias"),
    "declined 3": ("differs", "nothing saved", "your_code", "stage3_gather_16bit_weights_on_model_save"),
    "wrapped 2": ("differs", "keys with a wrapper's name", "your_code", "the unwrapped model"),
    "halves 2": ("differs", "parts of tensors saved", "your_code", "only a part of each"),
    "lacking 2 checkpoint": ("differs", "tensors not saved", "your_code", "mixer.weight and mixer.bias"),
    "reload 3": ("crashed", "empty tensors loaded", None, "zero_to_fp32.py"),
}
DOUBTS = {
    "parameters 2": ("inconclusive", "left out norm.running_mean and norm.running_var"),
    "adapter 2": ("inconclusive", "nothing was loaded into mixer.weight and mixer.bias"),
    "untied 2": ("agrees", "wrote nothing under the names of head.weight"),
}
RIGHT = [
    *("converted 3", "converted 2 twice mended", "export 2 omit", "16bit 3", "16bit 2 omit"),
    *("declined 3 checkpoint", "safetensors 2", "pretrained 2", "renamed 2"),
]
IN_CI = [
    *("converted 2 twice", "converted 2 twice mended", "export 2 omit", "16bit 3", "declined 3"),
    *("wrapped 2", "renamed 2", "parameters 2", "reload 3"),
]


def marked(cases):
    return [pytest.param(case, marks=[] if case in IN_CI else [pytest.mark.long]) for case in cases]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory, device):
    """Only the cases that were selected are recorded."""
    selected = [item for item in request.session.items if item.cls is TestWatched]
    named = {case: f"exports.py {case}" for case in (item.callspec.params["case"] for item in selected)}
    return record_all(tmp_path_factory.mktemp("runs"), named, device=device)


def saving(finding):
    return next(check.result for check in finding.checks if check.name == "saving")


@pytest.mark.slow
@pytest.mark.xdist_group("exports")
class TestWatched:
    @pytest.mark.parametrize("case", marked(FAULTS))
    def test_a_file_that_cannot_be_loaded_has_its_cause_and_origin(self, runs, case):
        verdict, kind, origin, words = FAULTS[case]
        finding = compare(runs[case])
        assert (finding.verdict, finding.origin) == (verdict, origin), finding.summary
        assert [cause.kind for cause in finding.causes] == [kind]
        assert words in finding.summary

    @pytest.mark.parametrize("case", marked(DOUBTS))
    def test_what_may_be_meant_is_told_and_does_not_pass(self, runs, case):
        verdict, words = DOUBTS[case]
        finding = compare(runs[case])
        assert (finding.verdict, saving(finding)) == (verdict, "not_run"), finding.summary
        assert words in finding.summary

    @pytest.mark.parametrize("case", marked(RIGHT))
    def test_a_saver_that_rightly_drops_or_changes_names_passes(self, runs, case):
        finding = compare(runs[case])
        assert (finding.verdict, saving(finding)) == ("agrees", "passed"), finding.summary


@pytest.mark.slow
@pytest.mark.long
def test_an_old_export_lacks_the_other_name_of_a_tied_weight(tmp_path):
    runs = record_all(tmp_path, {"old": "exports.py converted 2"}, release="0.9.5")
    finding = compare(runs["old"])
    assert saving(finding) == "failed", finding.summary
    assert "zero_to_fp32.py left out head.weight" in finding.summary


@pytest.mark.parametrize(("is_filled", "lost"), [(False, ["1.running_mean"]), (True, [])])
def test_a_buffer_that_from_pretrained_passes_over_is_lost_unless_the_script_fills_it(is_filled, lost):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    in_file = model.state_dict() | {"1.running_mean": torch.ones(4)}
    loads = Loads()
    loads.after_pretrained(model, in_file, ignores_sizes=False)
    if is_filled:
        model[1].running_mean.fill_(1)
    training = training_in_plain_pytorch(torch.optim.SGD(model.parameters()), [model], (), {})
    assert [each["name"] for each in loads.judge(training, 1, {})["lost"]] == lost
