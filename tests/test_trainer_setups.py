"""From a command or a front end's YAML to a run through Trainer."""

import json
from pathlib import Path

import pytest

from dsrepro import BadInput, check, train
from dsrepro.experiments.triage import advice
from dsrepro.experiments.triage.setup import config_to_check, prepare
from dsrepro.intake.paste import read_text

PASTES = Path(__file__).parent / "pastes"
BLANKS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
AUTO = dict.fromkeys(BLANKS, "auto") | {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 2}}
COMMAND = "torchrun --nproc_per_node 2 train.py --output_dir out --per_device_train_batch_size 2"
WITH_DEEPSPEED = f"{COMMAND} --deepspeed ds.json"


def thread(*parts):
    return "\n\n".join(json.dumps(part) if isinstance(part, dict) else part for part in parts)


def setup_of(*parts, **fields):
    return prepare(read_text(thread(*parts)), **{"device": "cpu", "steps": 40} | fields)


def sample(name, **fields):
    return setup_of((PASTES / name).read_text(), **fields)


def changes_of(setup):
    return {change.setting: change.how for change in setup.changes}


@pytest.mark.parametrize(
    ("name", "stage", "lora", "numbers", "schedule", "assumed"),
    [
        ("command_deepspeed.md", 2, 8, (2, 8, 2e-5, 0, 4, True), "cosine", []),
        ("command_accelerate.txt", 1, None, (4, 2, 5e-5, 0, 10, True), "linear", ["rest of the config"]),
        ("command_swift.sh", 2, 4, (1, 4, 1e-4, 0.1, 2, True), "cosine", ["accumulation", "zero2"]),
        ("swift.yaml", 3, None, (2, 2, 1e-5, 0.1, 0, False), "cosine", ["zero3_offload"]),
        ("llama_factory.md", 3, 8, (1, 2, 3e-4, 0, 4, True), "cosine", ["ds_z3_config.json"]),
        ("axolotl.yaml", 2, 8, (2, 4, 5e-5, 0, 10, True), "cosine", ["precision", "zero2.json"]),
        ("trl.md", 3, 8, (2, 2, 2e-5, 0, 0, True), "cosine_with_min_lr", ["zero3.yaml"]),
    ],
)
def test_each_front_end_gives_its_run(name, stage, lora, numbers, schedule, assumed):
    setup = sample(name)
    run, arguments = setup.run, setup.run.arguments
    names = ("per_device_train_batch_size", "gradient_accumulation_steps", "learning_rate", "weight_decay")
    assert tuple(arguments[each] for each in (*names, "warmup_steps", "bf16")) == numbers
    assert (run.engine, run.workload, run.options.get("lora")) == ("trainer_deepspeed", "causal_lm", lora)
    assert (run.config["zero_optimization"]["stage"], arguments["lr_scheduler_type"]) == (stage, schedule)
    assert all(said.endswith(end) for said, end in zip(setup.assumed, assumed, strict=True))
    assert changes_of(setup)["The workload"] == "replaced"


@pytest.mark.parametrize(
    ("flags", "left_out"),
    [
        ("--load_in_4bit --use_peft", ["quantization (QLoRA)"]),
        ("--bits 16 --q_lora False --tf32 True", []),
        ("--finetuning_type freeze --stage dpo", ["freeze tuning", "the DPO loss"]),
        ("--lr_scheduler_type polynomial", ["the polynomial schedule"]),
        ("--optim adafactor", ["the adafactor optimizer"]),
    ],
)
def test_what_changes_the_arithmetic_and_is_not_run_is_listed(flags, left_out):
    setup = setup_of(f"{WITH_DEEPSPEED} {flags}", AUTO)
    assert (setup.left_out, setup.run.joined().remarks.unmirrored) == (left_out, [])


def test_check_takes_only_the_config_and_says_what_it_lacks():
    config, notes = config_to_check(PASTES / "command_deepspeed.md")
    assert config["optimizer"]["params"]["lr"] == 2e-5
    assert "Only the config is checked, without Trainer itself, LoRA." in notes


def test_another_workload_is_respected():
    setup = sample("llama_factory.md", workload="resnet")
    assert (setup.run.workload, setup.left_out) == ("resnet", ["LoRA"])
    assert not setup.run.arguments["gradient_checkpointing"]


def test_a_release_that_trainer_refuses_runs_in_a_plain_loop():
    setup = sample("command_swift.sh")
    assert (setup.run_on("0.12.6").engine, setup.left_out) == ("trainer_deepspeed", [])
    old = setup.run_on("0.8.0")
    assert (old.engine, old.release, old.arguments) == ("deepspeed", "0.8.0", setup.run.arguments)
    assert (setup.run_on("0.8.0"), setup.left_out) == (old, ["Trainer itself on 0.8.0"])


def test_a_config_that_was_not_pasted_is_asked_for():
    assert "Ask for that file" in setup_of(WITH_DEEPSPEED).obstacle
    assert "Ask for that file" in setup_of("llamafactory-cli train mine.yaml").obstacle
    assert (
        "ellipsis"
        in setup_of("swift sft --deepspeed zero2", (PASTES / "truncated.json").read_text()).obstacle
    )


def test_several_commands_are_never_chosen_from_silently(tmp_path):
    parts = (COMMAND, f"{WITH_DEEPSPEED} --fp16", f"{WITH_DEEPSPEED} --bf16", AUTO)
    setup = setup_of(*parts)
    assert (setup.assumed, setup.run.arguments["fp16"]) == (["which command or YAML ran"], True)
    assert any("lines 3, 5 differ" in asked for asked in advice.questions(read_text(thread(*parts)), setup))
    chosen = setup_of(*parts, line=5)
    assert (chosen.assumed, chosen.run.arguments["bf16"]) == ([], True)
    (path := tmp_path / "thread.md").write_text(thread(*parts))
    with pytest.raises(BadInput, match="lines 3, 5 differ"):
        config_to_check(path)
    assert config_to_check(path, line=5)[0]["bf16"] == {"enabled": True}


@pytest.mark.parametrize(
    ("command", "assumed"),
    [
        (COMMAND, ["that this config ran with these arguments"]),
        (
            f"{WITH_DEEPSPEED} --bf16 --gradient_accumulation_steps $N",
            ["accumulation", "some of Trainer's arguments"],
        ),
        ("deepspeed t.py --deepspeed ds.json --gradient_accumulation_steps 2", ["precision"]),
    ],
)
def test_what_the_command_leaves_open_is_assumed(command, assumed):
    assert setup_of(command, AUTO).assumed == assumed


def test_check_fills_auto_and_scales_nothing():
    config, notes = config_to_check(PASTES / "command_deepspeed.md")
    assert (config["gradient_accumulation_steps"], config["optimizer"]["params"]["lr"]) == (16, 2e-5)
    assert any("silently replaces Trainer's cosine" in note for note in notes)


@pytest.mark.parametrize(
    ("kind", "warmup_type", "flags", "words"),
    [
        (
            "WarmupLR",
            "log",
            "--lr_scheduler_type cosine",
            "cosine schedule. WarmupLR runs instead, which stays",
        ),
        ("WarmupDecayLR", "log", "--warmup_ratio 0.1", "warms up logarithmically, then decays linearly"),
        ("WarmupCosineLR", "linear", "--warmup_steps 9", "linear schedule and its linear warm-up"),
        ("WarmupDecayLR", "linear", "--warmup_ratio 0.1", None),
        ("WarmupDecayLR", "log", "", None),
        ("WarmupLR", "log", "--lr_scheduler_type constant", None),
        ("WarmupLR", "log", None, "If you use Trainer"),
    ],
)
def test_a_replaced_schedule_is_warned_of_only_if_it_differs(kind, warmup_type, flags, words):
    params = {"warmup_num_steps": "auto", "warmup_type": warmup_type}
    params |= {} if kind == "WarmupLR" else {"total_num_steps": "auto"}
    command = "" if flags is None else f"{WITH_DEEPSPEED} {flags}"
    setup = setup_of(command, AUTO | {"scheduler": {"type": kind, "params": params}})
    assert setup.run
    assert [words in each and len(each.split()) <= 35 for each in setup.warnings] == ([True] if words else [])


def test_other_overruled_arguments_are_warned_of():
    config = {"train_micro_batch_size_per_gpu": 4, "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    setup = setup_of(f"{WITH_DEEPSPEED} --optim adafactor", config)
    clipping, optimizer, batch = setup.warnings
    assert "max_grad_norm of 1 is ignored" in clipping
    assert "replaces Trainer's adafactor" in optimizer
    assert "is 4, but Trainer's per_device_train_batch_size is 2" in batch
    assert setup.assumed == ["that this config ran with these arguments"]


@pytest.mark.parametrize(("total", "warnings"), [(16, 0), (32, 1)])
def test_a_total_batch_does_not_hide_trainers_accumulation(total, warnings):
    config = {"train_batch_size": total, "gradient_clipping": "auto"}
    setup = setup_of(f"{WITH_DEEPSPEED} --gradient_accumulation_steps 4", config)
    assert (setup.run.config["gradient_accumulation_steps"], len(setup.warnings)) == (4, warnings)


@pytest.mark.parametrize(("total", "scaled"), [(16, []), (64, ["train_batch_size"])])
def test_the_batch_is_said_to_be_scaled_only_if_it_was(total, scaled):
    config = {
        "train_batch_size": total,
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
    }
    changes = changes_of(setup_of(config))
    assert [name for name in changes if name != "The number of ranks"] == scaled


@pytest.mark.slow
def test_lora_through_trainer_agrees_and_the_configs_scheduler_is_the_one_that_runs():
    run = sample("command_deepspeed.md", steps=8).run
    assert check(run, steps=3).verdict == "agrees"
    arms = train({"pasted": run, "removed": run.with_config({"scheduler": None})})
    last = arms.steps.groupby("arm")["lr"].last()
    assert last["pasted"] == pytest.approx(2e-5)
    assert last["removed"] < 2e-6


CALL = """args = TrainingArguments(
    "out",
    gradient_accumulation_steps=4,  # It was (1) before.
    learning_rate=1e-3,
    # fp16=True,
    bf16=True,
    deepspeed=config,
)"""
CONFIG_FOR_CALL = '{"train_batch_size": "auto", "zero_optimization": {"stage": 2}}'


def test_arguments_in_pasted_python_run_through_trainer():
    setup = setup_of(CONFIG_FOR_CALL, CALL)
    run = setup.run
    assert (run.engine, run.arguments["learning_rate"]) == ("trainer_deepspeed", 1e-3)
    assert (run.config["gradient_accumulation_steps"], run.config["bf16"]["enabled"]) == (4, True)
    assert setup.assumed == ["the rest of the script"]


def test_an_expression_among_those_arguments_is_not_guessed():
    setup = setup_of(CONFIG_FOR_CALL, CALL.replace("=4", "=total // 2"))
    assert "gradient_accumulation_steps is an expression" in setup.launch.item.problem[1]
    assert "accumulation" in setup.assumed


def test_a_command_outranks_arguments_in_pasted_python():
    launch = setup_of(CONFIG_FOR_CALL, CALL, WITH_DEEPSPEED).launch
    assert (launch.item.kind, launch.rivals) == ("launch_command", ())
