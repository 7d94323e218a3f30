"""Memory that is predicted, on hollow tensors."""

import json

import pytest

from dsrepro import BadInput, bisect, memory, train
from dsrepro.config.keys import BATCH_KEYS
from dsrepro.experiments.predicting import savings
from dsrepro.experiments.real_size import hollow_run, real_size, weigh
from predicting import LLAMA_7B, SMALL_BUCKETS, SMALL_MODELS, ZEROS, as_on_a_gpu, config_of
from support import assert_self_contained, awkward, dsrepro, result_in, stage
from test_memory_logs import BACKWARD, traceback

GIB = 2**30
# Llama-7B with four of its layers: its tensors have their real sizes, and there are few of them.
SHALLOW = LLAMA_7B | {"num_hidden_layers": 4}
PARAMETERS = 2 * 32000 * 4096 + 4 * (4 * 4096**2 + 3 * 4096 * 11008)
ZERO_2 = config_of({"stage": 2})
REAL_SIZE = {"model": SHALLOW, "ranks": 8, "tokens": 512}
ONE_LAYER = SMALL_MODELS[0] | {"num_hidden_layers": 1}
TOWER = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
TOWER |= {"model_type": "clip_vision_model", "image_size": 56, "patch_size": 14}
LLAVA = {"model_type": "llava", "text_config": ONE_LAYER, "vision_config": TOWER}
LLAVA |= {"image_token_index": 5, "image_seq_length": 16}
QWEN_VL = ONE_LAYER | {
    "model_type": "qwen2_5_vl",
    "num_key_value_heads": 2,
    "image_token_id": 5,
    "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
    "vision_config": {"depth": 2, "hidden_size": 128, "num_heads": 4, "out_hidden_size": 256},
}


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
def test_zero_2s_last_rank_is_the_highest_as_in_a_real_run():
    config = config_of({"stage": 2} | SMALL_BUCKETS, "fp32")
    config["optimizer"]["params"]["torch_adam"] = True
    run, _ = hollow_run(config, model=SMALL_MODELS[0], tokens=256, ranks=2)
    weighed = weigh(run, None)
    first, last = train(run.but(hollow=False, hooks=[as_on_a_gpu])).memories
    assert last.device_peak > 1.02 * first.device_peak
    assert weighed.record.run.hollow_rank == 1
    assert weighed.memory.device_peak == pytest.approx(last.device_peak, rel=0.01)


@pytest.mark.slow
def test_with_offload_the_rank_that_owns_the_largest_tensor_is_run():
    # Its head is tied to its embedding, and the vision tower before that fills rank 0.
    text = SMALL_MODELS[0] | {"vocab_size": 12000, "num_hidden_layers": 8}
    model = LLAVA | {"text_config": text, "vision_config": TOWER | {"num_hidden_layers": 8}}
    config = config_of(ZEROS["ZeRO-2, offload"] | SMALL_BUCKETS)
    found = memory(config, model=model | {"tie_word_embeddings": True}, ranks=3, tokens=32)
    assert sorted(found.by_rank) == [0, 1, 2]


def test_grouped_queries_keep_every_score_on_a_card_without_flash_attention():
    model = ONE_LAYER | {"num_key_value_heads": 2}
    config = config_of({"stage": 0}, "fp16")
    size = {"model": model, "tokens": 20000, "search": False}
    new, old = (memory(config, gpu=gpu, **size) for gpu in ("L4", "V100-16GB"))
    scores = 4 * 20000**2 * 4
    assert (new.verdict, new.assumed) == ("fits", [])
    assert old.memory.kinds("forward")["activations"] > new.memory.kinds("forward")["activations"] + scores
    # Other releases of torch would not fall back, so this alone does not rule the card out.
    assert old.device_peak > 16 * GIB - old.need.least_outside
    assert (old.verdict, old.assumed) == ("may_fit", ["attention's math kernel"])


def test_routed_experts_are_predicted_with_balanced_routing_said_first():
    model = ONE_LAYER | {"model_type": "mixtral", "num_key_value_heads": 4, "num_local_experts": 8}
    found = memory(config_of({"stage": 0}, "fp32"), model=model, tokens=4096)
    assert found.summary.startswith("Assuming balanced routing, rank 0")
    experts = 8 * 3 * 256 * 688 * 4
    assert found.memory.kinds("step")["weights"] == pytest.approx(experts + 4 * 12 * 256**2, rel=0.01)
    # Each token goes to two experts, which keep the two halves of a gate, its activation and the product.
    assert found.memory.kinds("forward")["activations"] > 4096 * 2 * 4 * 688 * 4


def test_qlora_holds_half_a_byte_for_each_weight_of_a_linear_layer():
    model = LLAMA_7B | {"num_hidden_layers": 1, "quantization_config": {"load_in_4bit": True}}
    found = memory(config_of({"stage": 0}), model=model, tokens=16, lora=1)
    linear = 4 * 4096**2 + 3 * 4096 * 11008
    assert found.memory.kinds("step")["weights"] == pytest.approx(4 * 32000 * 4096 + linear / 2, rel=0.001)
    # bitsandbytes keeps an fp32 scale for each 64 weights.
    assert found.memory.kinds("step")["other"] == pytest.approx(4 * linear / 64, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_a_vision_language_model_runs_its_tower_on_the_images(family):
    model = {"qwen2_5_vl": QWEN_VL, "llava": LLAVA}[family]

    def predicted(**settings):
        return memory(config_of({"stage": 0}), model=model, tokens=512, micro_batch=2, **settings)

    trained, frozen = predicted(), predicted(freeze_vision=True)
    assert trained.assumed == ["about 256 tokens of images in each sample"]
    for phase, kind in (("forward", "activations"), ("step", "moments")):
        assert frozen.memory.kinds(phase)[kind] < 0.9 * trained.memory.kinds(phase)[kind]


@pytest.mark.parametrize(
    ("dtype", "settings", "precision", "assumed"),
    [
        ("bfloat16", {}, "bf16", ["a micro-batch of 1", "bf16 (the model's dtype)"]),
        ("float16", {"micro_batch": 2}, "fp16", ["fp16 (the model's dtype)"]),
        ("float32", {"micro_batch": 2}, "fp32", ["fp32 (the model's dtype)"]),
        ("bfloat16", {"gpu": "T4", "micro_batch": 2}, "fp16", ["fp16"]),
        (None, {"micro_batch": 2}, "bf16", ["bf16"]),
        ("bfloat16", {"precision": "fp16", "micro_batch": 2}, "fp16", []),
    ],
)
@pytest.mark.parametrize("is_a_file", [True, False])
def test_auto_takes_the_models_dtype_and_one_sample(tmp_path, is_a_file, dtype, settings, precision, assumed):
    config = ZERO_2 | dict.fromkeys(BATCH_KEYS, "auto")
    config |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}
    (tmp_path / "auto.json").write_text(json.dumps(config))
    subject = tmp_path / "auto.json" if is_a_file else config
    asked = real_size(subject, model=SHALLOW | {"torch_dtype": dtype}, tokens=8, **settings)
    assert asked.run.options["precision"] == precision
    assert asked.run.config["train_micro_batch_size_per_gpu"] == settings.get("micro_batch", 1)
    assert asked.assumptions.assumed == assumed


@pytest.mark.slow
def test_an_unfused_optimizer_makes_two_copies_of_its_shard_and_foreach_one():
    config = {key: value for key, value in ZERO_2.items() if key != "optimizer"}
    size = {"model": SHALLOW, "ranks": 1, "tokens": 16}
    found = {name: memory(config, optimizer=name, **size) for name in (None, "foreach")}
    # The weights take 2 bytes each, and the master weights, the gradient and the two moments 4 each.
    assert found[None].device_peak == pytest.approx((18 + 8) * PARAMETERS, rel=0.001)
    assert found["foreach"].device_peak == pytest.approx((18 + 4) * PARAMETERS, rel=0.001)
    assert next(savings(found[None].records[0].run)).words == "a fused optimizer"


@pytest.mark.slow
def test_the_command_says_where_it_runs_out_and_what_fits(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHALLOW))
    (tmp_path / "zero.json").write_text(json.dumps(ZERO_2))
    flags = ["--model", ".", "--ranks", 8, "--tokens", 512, "--gpu", "5GB", "--json"]
    ran = dsrepro("memory", "zero.json", *flags, cwd=tmp_path)
    result = json.loads(ran.stdout)
    assert (ran.returncode, result["verdict"], result["fits"]) == (1, "does_not_fit", False)
    assert result["phases"][result["overflows_in"]] > 5 * GIB > result["cheapest"]["device_peak"]
    assert result["cheapest"] in result["tried"]
    for kind, size in {"weights": 2, "master weights": 4 / 8, "moments": 8 / 8}.items():
        assert result["kinds"][kind] == pytest.approx(size * PARAMETERS, rel=0.001)
    assert result["at_least"] > result["device_peak"] < result["reserved"] < result["with_margin"]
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
        ({"model": SHALLOW, "bits": 4}, "Give the adapters' rank"),
        ({"model": SHALLOW, "bits": 8, "lora": 8}, "only those of 4 bits"),
        ({"model": SHALLOW, "image_tokens": 8}, "vision_config"),
        ({"model": LLAVA, "tokens": 8, "image_tokens": 8}, "must be fewer"),
        ({"model": SHALLOW, "gpu": "A100", "gpu_gb": 40}, "not both"),
        ({"model": SHALLOW, "optimizer": "lion"}, "Unknown optimizer"),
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
