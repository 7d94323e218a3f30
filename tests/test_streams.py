"""The check `streams`: races that a GPU could have, found on a CPU with real DeepSpeed."""

import json

import pytest

from dsrepro import BadInput, Run, bisect, check, check_each, read, shrink, train
from dsrepro.analysis.judge.checks.streams import has_work_in_flight, races_in
from dsrepro.experiments.audit.groups import draft, group
from dsrepro.experiments.streams import with_simulated_streams
from dsrepro.experiments.triage import logs
from dsrepro.experiments.triage.complaint import complaint_in
from dsrepro.launch.releases.install import edited_copy, install
from support import dsrepro, result_in

REFILL = "reduce_independent_p_g_buckets_and_remove_grads"
PINNED = {"device": "cpu", "pin_memory": True}


def zero(stage=2, **keys):
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage} | keys}
    return Run(config=config, precision="bf16", ranks=2, steps=3, device="cpu")


OVERLAPPING = zero(overlap_comm=True)


def streams(finding):
    return next(each for each in finding.checks if each.name == "streams")


@pytest.mark.parametrize(
    ("keys", "is_followed"),
    [
        ({"stage": 0, "overlap_comm": True}, False),
        ({"stage": 2}, False),
        ({"stage": 2, "offload_optimizer": {"device": "cpu"}}, False),
        ({"stage": 1, "overlap_comm": True}, True),
        ({"stage": 2, "offload_optimizer": PINNED}, True),
        ({"stage": 3, "overlap_comm": False}, True),
    ],
)
def test_which_configs_have_work_in_flight(keys, is_followed):
    assert has_work_in_flight({"zero_optimization": keys}) is is_followed


def test_a_race_is_named_with_its_buffer_and_both_lines():
    found = check(OVERLAPPING, release="0.17.4")
    assert (found.verdict, found.origin, streams(found).result) == ("differs", "deepspeed", "failed")
    for words in ("ipg_buckets.buffer", "stage_1_and_2.py:1190", "stage_1_and_2.py:1014"):
        assert words in found.summary
    (cause,) = found.causes
    assert (cause.remedy, cause.upstream[-4:]) == ("overlap_comm off", "7188")
    first = json.loads(json.dumps(found.to_dict()))["races"][0]
    assert (first["first"]["function"], first["second"]["function"]) == ("average_tensor", REFILL)
    assert shrink(found).script is None
    (failures,) = group([({"stage": 2, "precision": "bf16"}, found)])
    assert "stage_1_and_2.py:1014" in draft(failures, "It takes overlap_comm.").replace("\\", "")


def test_gradients_that_are_not_contiguous_are_reduced_as_on_a_gpu_and_do_not_race():
    found = check(zero(overlap_comm=True, contiguous_gradients=False), release="0.17.4")
    assert (found.verdict, streams(found).result) == ("agrees", "passed"), found.summary


@pytest.mark.slow
def test_a_tensor_larger_than_a_bucket_warns_and_with_auto_decides(tmp_path):
    unknown = check(OVERLAPPING, release="0.18.9")
    assert unknown.verdict == "agrees"
    assert "But if your model has a tensor of over 500,000,000 elements" in unknown.summary
    assert unknown.summary.endswith("Not checked: loading, saving.")
    config = OVERLAPPING.full_config()
    config["zero_optimization"]["reduce_bucket_size"] = "auto"
    (tmp_path / "ds.json").write_text(json.dumps(config))
    auto = check(tmp_path / "ds.json", release="0.18.9", steps=3, device="cpu", causes=False)
    assert (auto.verdict, auto.races[0].was_freed) == ("differs", True)
    assert auto.causes[0].upstream.endswith("7965")


@pytest.mark.parametrize("run", [OVERLAPPING, zero(3, offload_optimizer=PINNED, offload_param=PINNED)])
def test_simulated_streams_find_nothing_here_and_change_no_number(run):
    plain, followed = train({"plain": run, "followed": with_simulated_streams(run)}).all
    assert races_in(followed) == []
    assert len(followed.raw[0]["steps"][-1]["streams"]["uses"]) > 1
    assert list(followed.steps["loss"]) == list(plain.steps["loss"])


def forgetful(waits):
    """It makes its hidden layer on a stream of its own."""
    from dataclasses import replace

    import deepspeed
    from torch import nn

    from dsrepro.workloads.mlp import mlp

    class Aside(nn.Sequential):
        def forward(self, inputs):
            accelerator = deepspeed.get_accelerator()
            if accelerator.is_synchronized_device():
                return super().forward(inputs)
            accelerator.synchronize()
            with accelerator.stream(side := accelerator.Stream()):
                hidden = self[0](inputs)
            if waits:
                side.synchronize()
                hidden.record_stream(accelerator.current_stream())
            return self[1](hidden)

    return replace(mlp(), model=Aside(nn.Linear(32, 8), nn.Linear(8, 10)))


def test_a_wait_that_the_model_forgets_is_not_put_on_deepspeed():
    run = zero(3).but(workload=forgetful)
    found = check(run, options={"waits": False}, causes=False)
    assert (found.verdict, found.origin) == ("differs", "your_code")
    assert races_in(train(with_simulated_streams(run.but(options={"waits": True})))) == []


def breaks_with_streams(training):
    from dsrepro import BadInput

    if training.job.streams:
        raise BadInput("only with streams")


def test_a_run_that_fails_only_with_streams_raises_no_alarm_and_says_so():
    found = check(OVERLAPPING, hooks=[breaks_with_streams])
    assert (found.verdict, streams(found).result) == ("agrees", "not_run")
    assert "only with streams" in streams(found).scope
    assert "streams" in found.summary.partition("Not checked:")[2]


def test_a_second_model_that_would_decide_and_does_not_finish_leaves_streams_not_run(monkeypatch):
    monkeypatch.setattr("dsrepro.experiments.streams._OVERSIZED_MODEL", {"no_such_option": 1})
    found = check(zero(overlap_comm=True, reduce_bucket_size=100))
    assert (found.verdict, streams(found).result) == ("agrees", "not_run")
    assert "larger than a bucket did not finish" in streams(found).scope


def test_streams_go_with_no_other_way_of_looking():
    with pytest.raises(BadInput, match="cannot also have replay"):
        OVERLAPPING.but(streams=True, replay=2)
    with pytest.raises(BadInput, match="device='cpu'"):
        OVERLAPPING.but(streams=True, device="auto")


def logged(loss, norm):
    return f"{{'loss': {loss}, 'grad_norm': {norm}, 'learning_rate': 1e-05, 'epoch': 0.01}}"


@pytest.mark.parametrize(
    ("text", "is_hidden_nan"),
    [
        (f"The loss drops\n{logged(1.3, 4.2)}\n{logged(0.0, 1.4142135381698608)}", True),
        (f"The loss drops\n{logged(1.3, 4.2)}\n{logged(0.0, 1.732)}", True),
        ("From step 3 the loss is 0 with a grad_norm of 1.414", True),
        (f"The loss drops\n{logged(1.3, 1.4142)}\n{logged(0.0, 0.37)}", False),
    ],
)
def test_triage_knows_how_a_nan_is_logged(tmp_path, text, is_hidden_nan):
    (tmp_path / "thread.md").write_text(text)
    paste = read(tmp_path / "thread.md")
    assert complaint_in(paste) == ("nan" if is_hidden_nan else "loss")
    assert any("how a NaN is logged" in remark for remark in logs.remarks(paste)) is is_hidden_nan


@pytest.mark.slow
def test_the_gate_finds_a_deleted_wait_and_names_its_line():
    package = install("0.17.5") / "deepspeed"
    file = "runtime/zero/stage3.py"
    wait = "self.reduce_and_partition_stream.wait_stream(get_accelerator().default_stream())"
    source = (package / file).read_text()
    with edited_copy(package) as copy:
        head = copy.with_files({file: source.replace(wait, "pass")})
        found = check(zero(3), release=head, base="0.17.5")
    assert (found.verdict, found.summary[:16]) == ("differs", "New since 0.17.5")
    assert (found.where[0].file, found.where[0].line) == (file, source[: source.index(wait)].count("\n") + 1)


@pytest.mark.slow
@pytest.mark.long
def test_a_shared_race_passes_the_gate_and_a_search_finds_its_fix():
    shared = check(OVERLAPPING, release="0.17.4", base="0.17.4", causes=False)
    assert (shared.verdict, "share a fault" in shared.summary) == ("agrees", True)
    found = bisect(OVERLAPPING, "0.17.5", "0.17.4")
    assert (found.verdict, found.where[0].function) == ("differs", REFILL)


@pytest.mark.slow
def test_a_race_with_a_larger_tensor_fails_the_gate_if_it_is_new():
    (found,) = check_each({"": OVERLAPPING.but(release="0.18.9")}, causes=False, base="0.19.0").values()
    assert (found.verdict, found.races[0].was_freed) == ("differs", True)
    assert found.summary.startswith("New since 0.19.0, for a tensor larger than a bucket.")


@pytest.mark.slow
def test_a_race_that_the_base_has_only_with_a_larger_tensor_is_not_new(tmp_path):
    config = OVERLAPPING.full_config()
    config["zero_optimization"]["reduce_bucket_size"] = "auto"
    (tmp_path / "ds.json").write_text(json.dumps(config))
    # 0.17.4's own check stops at its other race, and never runs the second model.
    found = check(tmp_path / "ds.json", release="0.18.9", base="0.17.4", steps=3, device="cpu", causes=False)
    assert (found.verdict, "share a fault" in found.summary) == ("agrees", True), found.summary


@pytest.mark.slow
def test_triage_answers_a_hidden_nan_with_the_race(tmp_path):
    config = OVERLAPPING.full_config() | {"gradient_accumulation_steps": 1}
    log = f"{logged(1.3, 4.2)}\n{logged(0.0, 1.414)}"
    thread = f"My loss becomes 0\n\n```\n{json.dumps(config)}\n```\n\n```\ndeepspeed==0.17.4\n{log}\n```"
    (tmp_path / "thread.md").write_text(thread)
    ran = dsrepro("report", "triage", "-p", "thread=thread.md", "-p", "steps=4", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    result = result_in(next((tmp_path / "reports").glob("triage*")))
    assert result["verdict"] == "partly_reproduced"
    assert "stream race on DeepSpeed 0.17.4" in result["headline"]
    assert "overlap_comm off" in result["next_action"]
