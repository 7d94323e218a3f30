"""A watched script that raises an error is told where that was, and why if its state shows it."""

import sys

import pytest
import torch
from torch import nn

from dsrepro import compare
from dsrepro.analysis.judge.checks.raising import Reason, explain
from dsrepro.values.journal import Journal
from dsrepro.worker.watching.scene import scene_of
from dsrepro.worker.watching.statement import Statement
from forked import record_all

# The kind of cause, and words of the summary.
CAUSES = {
    "weight 3": (Reason.NOT_GATHERED, "embedding.weight is used while ZeRO-3 has it partitioned"),
    "second_model 3": (Reason.NO_ENGINE, "no engine holds its model"),
    "load 3": (Reason.EMPTY_TENSOR, "a tensor of size 0"),
    "late 3": (Reason.LATE_WEIGHT, "head.bias came into the model after"),
    "float 2": (Reason.OTHER_DTYPE, "input (float32, 4x16)"),
    "device 2": (Reason.OTHER_DEVICE, "elsewhere (float32, 4x16, on meta)"),
    "detached 2": (Reason.DETACHED_LOSS, "does not depend on any weight that trains"),
    "no_sync 2": (Reason.REFUSED, "DeepSpeedEngine.no_sync that the script makes"),
    "lacking 2": (Reason.LACKING, "asks for `train`, which DeepSpeedZeroOptimizer of deepspeed"),
    "argument 2": (Reason.LACKING, "asks for `ds_config`, which initialize of deepspeed"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    cases = [*CAUSES, "skip ddp", "shape 3", "secret 3"]
    return record_all(tmp_path_factory.mktemp("runs"), {case: f"raises.py {case}" for case in cases})


@pytest.mark.slow
@pytest.mark.xdist_group("raising")
class TestWatched:
    @pytest.mark.parametrize("case", CAUSES)
    def test_the_state_at_an_error_gives_its_cause(self, runs, case):
        reason, words = CAUSES[case]
        finding = compare(runs[case])
        assert [cause.kind for cause in finding.causes] == [reason.value], finding.summary
        assert finding.verdict == "crashed"
        assert words in finding.summary

    def test_ddps_error_names_the_weights_that_were_left_out(self, runs):
        assert "extra.weight and extra.bias got no gradient" in compare(runs["skip ddp"]).summary

    def test_a_wrong_shape_is_placed_and_is_not_put_on_zero_or_bf16(self, runs):
        finding = compare(runs["shape 3"])
        assert finding.causes == []
        assert "in the module head (Linear)" in finding.summary
        assert "input (bfloat16, 4x5)" in finding.summary

    def test_the_scripts_own_error_gets_no_cause_and_its_message_is_not_kept(self, runs):
        finding = compare(runs["secret 3"])
        assert (finding.verdict, finding.origin, finding.causes) == ("cannot_test", "your_code", [])
        assert "raises.py, line" in finding.summary
        assert "private sample" not in str(finding.to_dict())


def scene_in(function):
    with pytest.raises(Exception) as caught:
        function()
    return scene_of(caught.value, [], [])


@pytest.mark.parametrize(
    "slip",
    [
        lambda: nn.Linear(2, 2)(torch.ones(2, dtype=torch.float64)),
        lambda: torch.ones(2) + torch.ones(0),
        lambda: torch.zeros(2).no_such_method(),
        lambda: torch.no_such_function,
    ],
)
def test_a_slip_in_plain_pytorch_is_not_put_on_deepspeed_or_on_versions(slip):
    assert explain(scene_in(slip), Journal()) is None


def test_reading_a_statement_runs_none_of_the_scripts_code():
    class Holder:
        plain = torch.ones(3)

        @property
        def computed(self):
            raise AssertionError("It was run.")

    holder = Holder()
    statement = Statement(sys._getframe(), sys._getframe().f_lineno + 1)
    assert holder or holder.plain + holder.computed + holder.plain.dtype
    assert [name for name, _ in statement.tensors()] == ["plain"]
