"""Reading configs, and refusing bad runs."""

import json

import pytest

from dsrepro import BadInput, Run, train
from dsrepro.config import keys
from dsrepro.config.recipe import read_recipe
from dsrepro.experiments.triage.setup import config_to_check
from support import BASE, CONFIG

VALUE = {"train_batch_size": 8, "bf16": {"enabled": False}, "optimizer": {"params": {"betas": [0.9, 0.99]}}}
CLEAN = json.dumps(VALUE, indent=2)
SAVED = {
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows line ends": CLEAN.replace("\n", "\r\n").encode(),
    "old mac line ends": CLEAN.replace("{\n", "{ // note\n").replace("\n", "\r").encode(),
    "windows-1252 comment": CLEAN.replace("8,", "8, # caf\xe9 (don't").encode("cp1252"),
    "comments": CLEAN.replace("8,", "8, // per step\n /* {\n isn't used */")
    .replace("false", "false,")
    .encode(),
    "python": f"ds_config = {VALUE!r}".replace("[", "(").replace("]", ")").encode(),
    "python's False in json": CLEAN.replace("false", "False,").encode(),
    "curly quotes": CLEAN.replace(' "', " \u201c").replace('":', "\u201d:").encode(),
    "no-break spaces": CLEAN.replace(" ", "\u00a0").encode(),
    "quoted reply": "".join(f"> {line}\n" for line in f"Mine:\n```json\n{CLEAN}\n```".split("\n")).encode(),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "config").write_bytes(content)
    assert config_to_check(tmp_path / "config")[0] == VALUE


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("[1]", "object in braces"),
        (CLEAN[:-12], "cut off"),
        ('{"train_batch_size": 1,\n ...\n}', "line 2 is an ellipsis"),
        ('{"a": 1, "a": 2}', "'a' appears twice"),
        ('x = {"train_batch_size": 1,\n "b": args.size // 2}', "b on line 2 is an expression"),
        ('{"a": __import__("os").getpid()}', "a on line 1 is an expression"),
        ('{"a": ' + "[" * 5000, "deeper than the limit"),
        ('{"train_batch_size": 1,' + " " * 1_000_001, "larger than the limit"),
        ("PNG\0\0 and more", "not text"),
        ('{"a": ' + "9" * 5000 + "}", "not JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_by_its_cause(tmp_path, content, message):
    (tmp_path / "config").write_text(content)
    with pytest.raises(BadInput, match=message):
        config_to_check(tmp_path / "config")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        (CLEAN.encode("utf-32"), "UTF-32"),
        (SAVED["curly quotes"].decode().encode("cp1252"), "line 2 has bytes that are not UTF-8"),
        (SAVED["no-break spaces"].decode().encode("cp1252"), "line 2 has bytes that are not UTF-8"),
        (CLEAN.replace("betas", "b\xeatas").encode("cp1252"), "line 8 has bytes that are not UTF-8"),
    ],
    ids=["utf-16 with no mark", "utf-32", "1252 quotes", "1252 spaces", "1252 key"],
)
def test_an_encoding_that_is_not_read_is_named(tmp_path, content, message):
    (tmp_path / "config").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        config_to_check(tmp_path / "config")


@pytest.mark.parametrize(
    ("total", "micro", "accumulation", "expected"),
    [
        (24, None, None, (12, 1)),
        (24, 4, None, (4, 3)),
        (24, None, 2, (6, 2)),
        (None, 5, None, (5, 1)),
        (24, 3, 4, (3, 4)),
    ],
)
def test_batch_keys_resolve_as_deepspeed_resolves_them(total, micro, accumulation, expected):
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    recipe, _ = read_recipe(dict(zip(keys, (total, micro, accumulation), strict=True)), ranks=2)
    assert (recipe.micro_batch, recipe.accumulation) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_batch_size": 64}, "Set it to 32, or use 4 as the number of ranks"),
        ({"train_batch_size": 7, "train_micro_batch_size_per_gpu": None}, "multiple of 8"),
        ({"train_micro_batch_size_per_gpu": None}, "needs train_batch_size"),
        ({"train_micro_batch_size_per_gpu": 0}, "greater than 0"),
        (
            {"optimizer.params.lr": "auto", "gradient_clipping": "auto"},
            "gradient_clipping, optimizer.params.lr",
        ),
        ({"optimizer.params.lr": "1e-3"}, "optimizer.params.lr is '1e-3'"),
        ({"bf16.enabled": "False,"}, "bf16.enabled is 'False,'"),
        ({"bf16": True}, "section in braces"),
        ({"bf16.enabled": True, "fp16.enabled": True}, "both bf16 and fp16"),
        ({"zero_optimization.stage": 4}, "zero_optimization.stage is 4"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "needs scheduler.params.total_num_steps"),
    ],
)
def test_a_bad_config_names_the_fix(changes, message):
    with pytest.raises(BadInput, match=message):
        BASE.with_config(changes)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("zero_optimization.stage", "2", 2),
        ("zero_optimization.reduce_bucket_size", "500000000", 500_000_000),
        ("zero_optimization.sub_group_size", "1000.0", 1000),
        ("zero_optimization.offload_optimizer.ratio", "1.0", 1),
        ("zero_optimization.mics_shard_size", "-1", -1),
        # DeepSpeed refuses this one, and `check` must show that it does.
        ("zero_optimization.reduce_bucket_size", "5e8", "5e8"),
    ],
)
def test_text_is_a_number_where_deepspeed_takes_it_for_one(tmp_path, key, text, value):
    config = dict(BASE.config)
    keys.assign(config, key, text)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert keys.lookup(config_to_check(tmp_path / "config.json")[0], key) == value
    run = Run(config=config)
    assert keys.lookup(run.full_config(), key) == value
    assert keys.beyond_reference(run.full_config()) == []
    assert keys.lookup(config, key) == text, "the caller's config is left alone"


def test_text_that_only_some_releases_take_for_a_number_is_refused_by_name():
    with pytest.raises(BadInput, match="initial_scale_power"):
        BASE.with_config({"fp16.enabled": True, "fp16.initial_scale_power": "12"})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rnaks": 2}, "Did you mean 'ranks'"),
        ({"engine": "deepsped"}, "Did you mean 'deepspeed'"),
        ({"steps": "5"}, "whole number"),
        ({"ranks": True}, "whole number"),
        ({"hooks": print}, "list of functions"),
        ({"options": {"width": object()}}, "plain JSON value"),
        ({"options": {"widht": 3}}, "Did you mean 'width'"),
        ({"workload": "mpl"}, "Did you mean 'mlp'"),
        ({"workload": "absent.py:make"}, "Cannot read absent.py"),
    ],
)
def test_a_bad_run_names_the_fix(fields, message):
    with pytest.raises(BadInput, match=message):
        train(BASE.but(**fields))


def test_a_run_is_a_value():
    config = json.loads(json.dumps(CONFIG))
    run = Run(config=config, ranks=2, steps=4, device="cpu")
    config["optimizer"]["params"]["lr"] = 1
    run.config["optimizer"]["params"]["lr"] = 2
    run.with_config({"optimizer.params.lr": 3})
    assert len({run, BASE, BASE.but(seed=1)}) == 2
