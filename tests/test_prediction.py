"""Memory that is predicted, on hollow tensors."""

import json

import pytest

from dsrepro import BadInput, bisect, memory, train
from dsrepro.analysis.cards import more_on_the_last_rank
from dsrepro.experiments.real_size import hollow_run
from dsrepro.experiments.savings import savings
from predicting import LLAMA_7B, SMALL_BUCKETS, SMALL_MODELS, ZEROS, as_on_a_gpu, config_of
from support import assert_self_contained, awkward, dsrepro, result_in, stage
from test_memory_logs import BACKWARD, traceback

GIB = 2**30
# Llama-7B with four of its layers: its tensors have their real sizes, and there are few of them.
SHALLOW = LLAMA_7B | {"num_hidden_layers": 4}
PARAMETERS = 2 * 32000 * 4096 + 4 * (4 * 4096**2 + 3 * 4096 * 11008)
ZERO_2 = config_of({"stage": 2})
REAL_SIZE = {"model": SHALLOW, "ranks": 8, "tokens": 512}


@pytest.mark.slow
@pytest.mark.parametrize("zero", ["ZeRO-3", "ZeRO-2, offload"])
def test_a_prediction_is_what_a_real_run_holds(zero):
    config = config_of(ZEROS[zero] | SMALL_BUCKETS) | {"zero_force_ds_cpu_optimizer": False}
    config["optimizer"]["params"]["torch_adam"] = True
    run, _ = hollow_run(config, model=SMALL_MODELS[0], tokens=64, ranks=2)
    hollow, real = train(run).memory, train(run.but(hollow=False, hooks=[as_on_a_gpu])).memories[0]
    assert list(hollow.phases["device_peak"]) == pytest.approx(list(real.phases["device_peak"]), rel=0.02)
    assert hollow.host_peak == pytest.approx(real.host_peak, rel=0.02)


@pytest.mark.slow
def test_what_zero_2s_last_rank_adds_is_bounded():
    config = config_of({"stage": 2} | SMALL_BUCKETS, "fp32")
    config["optimizer"]["params"]["torch_adam"] = True
    run, _ = hollow_run(config, model=SMALL_MODELS[0], tokens=256, ranks=2)
    hollow, (first, last) = train(run).memory, train(run.but(hollow=False, hooks=[as_on_a_gpu])).memories
    assert 0 < last.device_peak - first.device_peak <= more_on_the_last_rank(hollow, run)


@pytest.mark.slow
def test_the_command_says_where_it_runs_out_and_what_fits(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHALLOW))
    (tmp_path / "zero.json").write_text(json.dumps(ZERO_2))
    flags = ["--model", ".", "--ranks", 8, "--tokens", 512, "--gpu-gb", 5, "--json"]
    ran = dsrepro("memory", "zero.json", *flags, cwd=tmp_path)
    result = json.loads(ran.stdout)
    assert (ran.returncode, result["verdict"], result["fits"]) == (1, "does_not_fit", False)
    assert result["phases"][result["overflows_in"]] > 5 * GIB > result["cheapest"]["device_peak"]
    assert result["cheapest"] in result["tried"]
    for kind, size in {"weights": 2, "master weights": 4 / 8, "moments": 8 / 8}.items():
        assert result["kinds"][kind] == pytest.approx(size * PARAMETERS, rel=0.001)
    assert any("NCCL" in note for note in result["notes"])


@pytest.mark.slow
def test_lora_checkpointing_and_fsdp_each_save_what_they_should():
    def kinds(phase, **settings):
        return memory(ZERO_2, **REAL_SIZE, **settings).memory.kinds(phase)

    assert kinds("step", lora=8)["moments"] < kinds("step")["moments"] / 100
    assert kinds("forward", checkpointing=True)["activations"] < kinds("forward")["activations"] / 2
    assert kinds("step", engine="fsdp")["moments"] == pytest.approx(PARAMETERS, rel=0.001)


@pytest.mark.slow
def test_collectives_are_counted_at_real_size():
    found = memory(ZERO_2, **REAL_SIZE, count=True).collectives.set_index("collective")
    assert found["bytes"]["allreduce_"] == pytest.approx(2 * PARAMETERS, rel=0.001)


def test_a_model_whose_shapes_depend_on_its_data_is_refused_by_name():
    found = memory(awkward("shaped_by_its_data", stage(2)))
    assert (found.verdict, found.device_peak) == ("cannot_test", None)
    assert "Chooser uses indexing by a mask" in found.summary


@pytest.mark.parametrize(
    ("text", "can_shrink", "is_refused"),
    [("5e8", True, True), ("2e7", False, True), ("500000000", True, False), ("auto", False, False)],
)
def test_savings_are_found_for_a_bucket_size_given_as_text(text, can_shrink, is_refused):
    run, notes = hollow_run(config_of({"stage": "2", "reduce_bucket_size": text}), **REAL_SIZE)
    words = [saving.words for saving in savings(run)]
    assert ("reduce_bucket_size 5e7" in words) == can_shrink
    assert "ZeRO stage 2" not in words
    assert any("remove the quotes" in note for note in notes) == is_refused


def test_automatic_bucket_sizes_are_trainers():
    zero = {"stage": 3, "reduce_bucket_size": "auto", "stage3_param_persistence_threshold": "auto"}
    run, notes = hollow_run(config_of(zero), **REAL_SIZE)
    sizes = run.config["zero_optimization"]
    assert (sizes["reduce_bucket_size"], sizes["stage3_param_persistence_threshold"]) == (4096**2, 40960)
    assert "for a width of 4096" in notes[0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": "./nowhere"}, "cannot be read"),
        ({"model": {"hidden_size": 8}}, "no model_type"),
        ({"model": {"model_type": "RefinedWeb"}}, "has no model_type 'RefinedWeb'"),
        ({"model": SHALLOW | {"num_hidden_layers": 10**6}}, "1000 layers"),
        ({"model": SHALLOW | {"quantization_config": {"bits": 4}}}, "quantized"),
        ({"model": SHALLOW, "tokens": 0}, "tokens must be"),
        ({"model": SHALLOW, "ranks": 5000}, "the limit is 1024"),
        ({"model": SHALLOW, "gpu_gb": float("nan")}, "gpu_gb must be"),
        ({"model": SHALLOW, "workload": "mlp"}, "not both"),
        ({"lora": 8}, "go with a model"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(BadInput, match=words):
        memory(ZERO_2, **settings)


def test_a_models_config_cannot_name_code_to_run():
    run, _ = hollow_run(ZERO_2, model=SHALLOW | {"auto_map": {"AutoModel": "a--b.C"}})
    assert run.options["config"] == SHALLOW


@pytest.mark.slow
def test_bisect_finds_the_line_behind_offloads_extra_memory():
    config = config_of(ZEROS["ZeRO-2, offload"])
    found = bisect(config, "0.17.0", "0.16.9", judge="memory", model=SHALLOW, tokens=512, ranks=1)
    assert (found.verdict, found.good, found.bad) == ("differs", "0.17.0", "0.16.9")
    assert (found.where[0].file, found.where[0].line) == ("runtime/zero/stage_1_and_2.py", 1891)
    assert "GiB" in found.summary


@pytest.mark.slow
def test_triage_sets_an_out_of_memory_message_beside_the_prediction(tmp_path, browser):
    (tmp_path / "config.json").write_text(json.dumps(SHALLOW))
    (tmp_path / "thread.md").write_text(f"```\n{json.dumps(ZERO_2)}\n```\n\n```\n{traceback(BACKWARD)}```\n")
    given = ["thread=thread.md", "model=.", "tokens=512", "steps=4", "reproducer=false"]
    ran = dsrepro("report", "triage", *(f"-p{each}" for each in given), "--device", "cpu", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    folder = tmp_path / "reports/triage"
    assert [each["title"] for each in result_in(folder)["comparisons"]][-1] == "Memory"
    text = assert_self_contained(browser, folder / "report.html")
    assert "needed at least 14.5 GiB in the backward pass. Predicted:" in text
