"""A watched script that raises an error is told where that was, and why if its state shows it."""

import json
import sys
from types import ModuleType

import pytest
import torch
from torch import nn

from dsrepro import compare
from dsrepro.analysis.judge.checks.raising import ErrorReason, ExplainedError, explain
from dsrepro.analysis.judge.wording_raising import cause_of
from dsrepro.values.journals import Journal
from dsrepro.worker.recorder.stack import frames_from, site_of
from dsrepro.worker.watching import errors
from dsrepro.worker.watching.errors import scene_of
from dsrepro.worker.watching.frames import FailingStatement
from dsrepro.worker.watching.on_torch import _uncaught
from forked import record_all

# The kind of cause, and words of the summary.
CAUSES = {
    "weight 3": (ErrorReason.NOT_GATHERED, "embedding.weight is used while ZeRO-3 has it partitioned"),
    "second_model 3": (ErrorReason.NO_ENGINE, "no engine holds its model"),
    "load 3": (ErrorReason.EMPTY_TENSOR, "a tensor of size 0"),
    "late 3": (ErrorReason.LATE_WEIGHT, "head.bias came into the model after"),
    "float 2": (ErrorReason.OTHER_DTYPE, "input (float32, 4x16)"),
    "device 2": (ErrorReason.OTHER_DEVICE, "elsewhere (float32, 4x16, on the meta device)"),
    "inference 3": (ErrorReason.ODD_TENSOR, "ZeRO-3 gathered it in an earlier pass under inference mode"),
    "meta 3": (ErrorReason.ODD_TENSOR, 'built under both torch.device("meta") and zero.Init'),
    "detached 2": (ErrorReason.DETACHED_LOSS, "does not depend on any weight that trains"),
    "no_sync 2": (ErrorReason.REFUSED, "DeepSpeedEngine.no_sync that the script makes"),
    "lacking 2": (ErrorReason.LACKING, "asks for `train`, which DeepSpeedZeroOptimizer of deepspeed"),
    "bare 2": (ErrorReason.WRONG_OBJECT, "on a bare module, and only DeepSpeed's engine has that"),
    "config 2": (ErrorReason.WRONG_OBJECT, "which is DeepSpeed's and hides the model's"),
    "config ddp": (ErrorReason.WRONG_OBJECT, "looks for `config` on DDP's wrapper"),
    "argument 2": (ErrorReason.LACKING, "asks for `ds_config`, which initialize of deepspeed"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    cases = [*CAUSES, "skip ddp", "shape 3", "secret 3", "state 2", "meta 2", "groups 2"]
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

    def test_an_error_in_a_scheduler_has_the_lengths_that_it_zips(self, runs):
        summary = compare(runs["groups 2"]).summary
        assert "It failed in torch's LambdaLR.step" in summary
        assert "param_groups (a list of 2) and values (a list of 1)" in summary

    def test_the_scripts_own_error_gets_no_cause_and_its_message_is_not_kept(self, runs):
        finding = compare(runs["secret 3"])
        assert (finding.verdict, finding.origin, finding.causes) == ("cannot_test", "your_code", [])
        assert "raises.py, line" in finding.summary
        assert "private sample" not in str(finding.to_dict())

    def test_deepspeeds_error_in_a_call_of_the_scripts_is_a_crash(self, runs):
        finding = compare(runs["state 2"])
        assert (finding.verdict, finding.origin) == ("crashed", None)
        assert "state_dict_list (a dict of" in finding.summary
        assert "which the script gave to DeepSpeedZeroOptimizer.load_state_dict" in finding.summary

    @pytest.mark.parametrize("order", [("meta 2", "meta 3"), ("meta 3", "meta 2")])
    def test_a_run_that_raised_before_its_engine_is_held_against_one_that_did_not(self, runs, order):
        found = compare(*(runs[name] for name in order))
        assert "they differ in zero_optimization.stage (3 in meta 3, 2 in meta 2)." in found.summary
        assert found.to_dict()["settings"] == {"zero_optimization.stage": [name[-1] for name in order]}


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


@pytest.mark.parametrize(("stage", "may_be_left_out"), [(None, False), (2, True)])
def test_a_refused_call_may_be_left_out_only_once_there_is_an_engine(stage, may_be_left_out):
    scene = scene_in(lambda: 1 / 0) | {"stage": stage}
    _, advice = cause_of(ExplainedError(ErrorReason.REFUSED, scene))
    assert ("Leave that call out" in advice) is may_be_left_out


def test_reading_a_statement_runs_none_of_the_scripts_code():
    class Holder:
        plain = torch.ones(3)

        @property
        def computed(self):
            raise AssertionError("It was run.")

    holder = Holder()
    statement = FailingStatement(sys._getframe(), sys._getframe().f_lineno + 1)
    assert holder or holder.plain + holder.computed + holder.plain.dtype
    assert [name for name, _ in statement.tensors()] == ["plain"]


def test_the_contexts_that_were_open_are_named_and_no_others():
    @torch.no_grad()
    def slip():
        with torch.enable_grad():
            pass
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.device("meta"):
            torch.ones(2).tolist()

    contexts = scene_in(slip)["contexts"]
    assert [each["name"] for each in contexts] == ["torch.no_grad", 'torch.device("meta")']
    assert contexts[1]["opened_in"].startswith("slip (test_raising.py, line")


def test_an_unusual_tensor_is_a_cause_only_if_the_error_is_about_that():
    with torch.inference_mode():
        kept = torch.ones(2)
    weight = torch.ones(2, requires_grad=True)
    assert explain(scene_in(lambda: weight * kept), Journal()).reason == ErrorReason.ODD_TENSOR
    scene = scene_in(lambda: kept + torch.ones(3))
    assert scene["operands"][0]["oddities"] == ["inference"]
    assert explain(scene, Journal()) is None


def test_describing_an_error_runs_none_of_the_scripts_code(monkeypatch):
    ran = []

    def note(*given, **named):
        ran.append(sys._getframe(1).f_code.co_name)
        return NotImplemented

    class Loud(TypeError):
        __str__ = note

    class Traced(torch.Tensor):
        __torch_function__ = classmethod(note)

    class Lazy(ModuleType):
        __getattribute__ = note

    class Proxy:
        __class__ = property(note)

    class Model(nn.Module):
        named_modules = named_parameters = parameters = __eq__ = note
        __hash__ = nn.Module.__hash__

        def forward(self, traced, proxy):
            if traced is not proxy:
                raise Loud("f() got an unexpected keyword argument 'size'")

    def slip():
        Model()(torch.ones(2).as_subclass(Traced), Proxy())

    with pytest.raises(Loud) as caught:
        slip()
    with monkeypatch.context() as patched:
        patched.setitem(sys.modules, "not_yet_loaded", Lazy("not_yet_loaded"))
        ran.clear()
        scene = errors.describe(caught.value, [], [], None)["scene"]
        assert ran == []
    assert [each["name"] for each in scene["operands"]] == ["traced"]


def test_a_tensor_without_a_shape_does_not_cost_the_scene():
    lazy = nn.UninitializedParameter()
    plain = torch.ones(2)
    assert [each["name"] for each in scene_in(lambda: plain + lazy)["operands"]] == ["plain"]


def test_a_name_that_was_made_of_data_is_not_kept():
    word = "".join(["Jane", "Doe"])
    module = ModuleType("/home/somebody/code.py")
    assert word not in json.dumps(scene_in(lambda: getattr(torch, word)))
    assert "somebody" not in json.dumps(scene_in(lambda: module.absent))


def test_the_traceback_is_shown_though_its_report_is_interrupted():
    class Interrupted:
        def report(self, error):
            raise KeyboardInterrupt

    shown = []
    error = ValueError()
    with pytest.raises(KeyboardInterrupt):
        _uncaught(Interrupted(), lambda *given: shown.append(given[1]), ValueError, error, None)
    assert shown == [error]


@pytest.mark.parametrize(
    ("function", "place"), [("copy_", "transformers.layers.copy_"), ("Norm().forward", "forward")]
)
def test_a_librarys_place_is_its_innermost_function_and_no_decorators(function, place):
    library = """
def decorated(function):
    def any_name(*given, **named):
        return function(*given, **named)
    return any_name

@decorated
def copy_(look):
    return look()

class Norm:
    @decorated
    def forward(self, look):
        return look()
"""
    names = {"__name__": "transformers.layers"}
    exec(library, names)
    frames = eval(function, names)(lambda: frames_from(sys._getframe(1)))
    calls = site_of(frames).calls
    assert calls[-1].endswith(place)
    assert "test_raising.py" in calls[-2]
