"""Text that we do not understand never hides the settings after it. The cases are model-labelled."""

# ruff: noqa: RUF001  (Full-width marks are what is tested.)

import pytest

from dsrepro.experiments.triage.setup import prepare
from dsrepro.intake.paste import read_text

YAML = (
    "model_name_or_path: m\nfinetuning_type: full\ndeepspeed: examples/deepspeed/ds_z2_config.json\n"
    "per_device_train_batch_size: 1\n"
)
ACCELERATE = [
    "compute_environment: LOCAL_MACHINE",
    "deepspeed_config:",
    "  gradient_accumulation_steps: 4",
    "  gradient_clipping: 0.5",
    "  zero_stage: 2",
    "distributed_type: DEEPSPEED",
    "mixed_precision: bf16",
    "num_processes: 8",
]
COMMAND = "deepspeed --num_gpus 4 train.py --deepspeed ds.json --per_device_train_batch_size 2"
OMISSIONS = ["...", "……", "。。。", "···", "（省略）", "此处省略", "[...]", "... (20 more lines)", "<snip>"]
STRAYS = [
    "下面是训练参数，没有改过。",
    "and then the training part",
    "it's the same (I think) as yours",
    'see the "docs',
    "a; b & c",
    "???",
    "---",
    "@@ -1,3 +1,4 @@",
    "\nThe rest of it:\n",
    "one two\nthree four\nfive six\nseven eight\nnine ten",
]


def only(text):
    (item,) = read_text(text).items
    return item


@pytest.mark.parametrize("caption", ["配置如下：", "Here is my config: ", "YAML: "])
def test_the_first_key_may_share_its_line_with_a_caption(caption):
    first = "gradient_accumulation_steps: 8\n"
    assert only(caption + first + YAML).values == only(first + YAML).values


@pytest.mark.parametrize(
    "line",
    [
        "gradient_accumulation_steps:8",
        "gradient_accumulation_steps：8",
        "gradient_accumulation_steps: 8，",
        "gradient_accumulation_steps  :  8",
        "gradient_accumulation_steps:\u30008  # 累积",
        '"gradient_accumulation_steps": 8',
        " gradient_accumulation_steps: 8",
        "dataset:alpaca\n\tgradient_accumulation_steps: 8",
        "datasets:\n  - path: a\n gradient_accumulation_steps: 8",
        "训练参数：\ngradient_accumulation_steps: 8",
        "system: |\n  fp16: true\ngradient_accumulation_steps: 8",
    ],
)
def test_a_slip_in_a_training_yaml_is_read(line):
    item = only(f"{YAML}{line}\nbf16: true")
    assert (item.values["gradient_accumulation_steps"], item.values["bf16"], item.problem) == (8, True, None)
    assert "fp16" not in item.values


@pytest.mark.parametrize("between", OMISSIONS + STRAYS)
def test_a_training_yaml_goes_on_after_other_text_with_a_problem(between):
    paste = read_text(f"{YAML}{between}\nbf16: true")
    (item,) = paste.items
    assert (item.values["bf16"], item.problem[0]) == (
        True,
        "incomplete" if between in OMISSIONS else "syntax",
    )
    assert "some of Trainer's arguments" in prepare(paste, device="cpu").assumed


@pytest.mark.parametrize(
    "last",
    [
        "bf16 true",
        "bf16=true",
        "bf16",
        "- bf16: true",
        "**bf16**: true",
        "+bf16: true",
        "\nbf16 = true",
        "dataset: a bf16: true",
        "gradient_checkpointing: false（关闭）",
        "I changed it to\nper_device_train_batch_size: 2",
        "deepspeed: zero3\nbf16: true",
    ],
)
def test_a_last_setting_that_cannot_be_read_is_a_problem(last):
    item = only(YAML + last)
    assert item.problem
    assert "gradient_checkpointing" not in item.values


@pytest.mark.parametrize(
    "text",
    [
        f"{YAML}\n训练到一半就卡住了……\n请问是什么原因？",
        f"{YAML}\nWith bf16: true it is the same...",
        f"{YAML}deepspeed==0.14.4",
        "\n".join([YAML, "And also this one.", *ACCELERATE]),
        YAML.replace("full", "full.").replace(".json", ".json。"),
        f'{YAML}\n{{\n  "gradient_accumulation_steps": "auto",\n  "bf16": {{"enabled": true}}\n}}',
        f"{YAML}\nMy config is {{\ngradient_accumulation_steps: 4\ntrain_batch_size: 8\n}}",
        f"{YAML}\nargs = TrainingArguments(\n    bf16=True,\n)",
        f"{YAML}\nMy versions are\ndeepspeed: 0.14.4",
        f"model: Qwen\nstage: 2\n\n我的配置如下：\n{YAML}",
        f"```yaml\n{YAML}```\nTry this\n```\nbf16: true\n```",
    ],
)
def test_text_around_a_training_yaml_is_no_problem(text):
    (item,) = read_text(text).of_kind("training_yaml")
    assert item.values == only(YAML).values


def test_a_caption_parts_two_training_yamls():
    items = read_text(f"修改前：\n{YAML}bf16: true\n然后改成了这样。\n{YAML}fp16: true").items
    assert [(item.values.get("bf16"), item.problem) for item in items] == [(True, None), (None, None)]


@pytest.mark.parametrize("between", OMISSIONS + STRAYS)
@pytest.mark.parametrize("at", range(1, len(ACCELERATE)))
def test_accelerates_yaml_with_other_text_in_it_is_right_or_has_a_problem(between, at):
    item = only("\n".join([*ACCELERATE[:at], between, *ACCELERATE[at:]]))
    assert item.problem or item.values == only("\n".join(ACCELERATE)).values


def test_accelerates_yaml_is_read_with_full_width_colons_and_beside_a_chinese_sentence():
    text = "\n".join(ACCELERATE)
    item = only(f"我试过 mixed_precision: fp16 也不行。\n\n配置如下：\n{text.replace(': ', '：')}")
    assert (item.values, item.problem) == (only(text).values, None)


def test_a_last_line_of_accelerates_that_lacks_its_colon_is_a_problem():
    assert "line 8 is not a setting" in only("\n".join([*ACCELERATE[:-1], "num_processes 8"])).problem[1]


@pytest.mark.parametrize(
    "form",
    [
        "{} --learning_rate 2e-5 --bf16.",
        "{} --learning_rate 2e-5 --bf16。",
        "{} --learning_rate 2e-5 --bf16, and it hangs.",
        "{} --learning_rate 2e-5 --bf16 and it hangs.",
        "{} --learning_rate 2e-5 --bf16. Any ideas?",
        "{} --learning_rate 2e-5 --bf16. It's slow.",
        "{} --learning_rate 2e-5 --bf16 True!",
        "{} --learning_rate 2e-5 --bf16=True.",
        "{} --bf16 --learning_rate 2e-5.",
        "{} --bf16 --learning_rate=2e-5？",
        "{} --bf16，--learning_rate 2e-5；",
        "{} ——bf16 －－learning_rate 2e-5",
        "{} --bf16\\--learning_rate 2e-5",
        "{} --bf16 > out.log 2>&1 --learning_rate 2e-5",
        "{} --bf16 --lora_target q k v --output_dir 输出/一 --learning_rate 2e-5",
        "我运行{} --learning_rate 2e-5 --bf16，然后就卡住了。",
        "命令：{} --learning_rate 2e-5 --bf16 然后就卡住了",
        "运行“{} --learning_rate 2e-5 --bf16”之后卡住\n请问为什么",
        "运行「{} --learning_rate 2e-5 --bf16」之后卡住",
        "**{} --learning_rate 2e-5 --bf16**",
        "<code>{} --learning_rate 2e-5 --bf16</code>",
        "{} --learning_rate 2e-5 -- bf16",
        "It hangs ({} --learning_rate 2e-5 --bf16).",
        "{} --learning_rate 2e-5 --bf16\nThen pip said\n  --no-deps is needed",
        "{} --learning_rate 2e-5 --bf16\n\n... and then it hangs",
    ],
)
def test_a_sentence_around_a_command_changes_nothing(form):
    item = only(form.format(COMMAND))
    assert (item.values, item.problem) == (only(f"{COMMAND} --learning_rate 2e-5 --bf16").values, None)


@pytest.mark.parametrize("between", ["", "……\n", "这里是脚本。\n"])
def test_the_script_may_stand_on_a_later_line_with_no_backslash(between):
    item = only(f"deepspeed --num_gpus 4\n{between}  train.py --do_train --bf16")
    assert (item.values["world_size"], item.values["bf16"], bool(item.problem)) == (4, True, bool(between))


def test_the_words_of_a_list_are_no_sentence():
    item = only(f"{COMMAND} --fsdp full_shard auto_wrap --bf16")
    assert (item.values["fsdp"], item.values["bf16"], item.problem) == (True, True, None)


def test_a_full_stop_is_no_part_of_a_files_name():
    item = only("llamafactory-cli train --do_train --deepspeed examples/deepspeed/ds_z3_config.json。")
    assert item.values["deepspeed"] == "ds_z3_config.json"
    assert only("运行 llamafactory-cli train 我的.yaml，然后报错").values["settings_file"]


@pytest.mark.parametrize("between", OMISSIONS + STRAYS)
@pytest.mark.parametrize("end", ["", " \\"])
def test_a_command_with_other_text_in_it_is_read_or_has_a_problem(between, end):
    item = only(f"{COMMAND} --do_train{end}\n{between}{end}\n  --bf16")
    assert item.problem or (item.values["bf16"] and between not in OMISSIONS)


@pytest.mark.parametrize(
    "last",
    [
        "--bf16……",
        "--bf16:true",
        "--bf16. Then I tried --fp16.",
        "--bf16，后来换成--fp16",
        "--bf16 maybe",
        "\n... --bf16",
        "\n还有 --bf16",
        "\n  learning_rate=1e-4\n  --bf16",
        "\n  $MORE\n  --bf16",
    ],
)
def test_a_flag_in_doubt_is_a_problem(last):
    assert only(f"{COMMAND} {last}").problem


def test_a_config_with_full_width_marks_is_read_and_said_to_be_repaired():
    item = only('配置：{\n“train_batch_size”：8，\n"bf16"：{"enabled"：true}\n}')
    assert item.values == {"train_batch_size": 8, "bf16": {"enabled": True}}
    assert any("Full-width" in repair for repair in item.repairs)
    assert only('配置：{\n"train_batch_size": 8, // 批量，总的\n"name": "一，二"\n}，谢谢！').repairs == []


@pytest.mark.parametrize("between", [*OMISSIONS, "注意：这里很重要", "下面是优化器。", '"stage": 二,'])
def test_a_config_with_other_text_in_it_has_a_problem(between):
    paste = read_text(f'{{\n"train_batch_size": 8,\n{between}\n"bf16": {{"enabled": true}}\n}}')
    assert paste.items == paste.problems


def test_a_comment_that_never_closes_is_a_problem():
    paste = read_text(f"deepspeed==0.14.4\n<!-- 请填写配置\n{YAML}")
    assert "Line 2 opens a comment that is never closed" in paste.problems[0].problem[1]


@pytest.mark.parametrize("sentence", ["训练时出现OOM了", "一开始就爆显存"])
def test_a_chinese_sentence_can_speak_of_memory(sentence):
    assert only(sentence).kind == "mentioned_out_of_memory"
