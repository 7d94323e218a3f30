"""A thread that only names its stage gets a run, which can prove less than a pasted config's."""

import pytest

from dsrepro.experiments.complaints import ONLY_A_LEAD, Answer, under_assumed_config
from dsrepro.experiments.triage import advice
from dsrepro.experiments.triage.setup import prepare
from dsrepro.intake.paste import read_text
from support import dsrepro, result_in

COMMAND = "torchrun run.py --deepspeed {} --per_device_train_batch_size 2 --output_dir out --fp16"


def setup_of(text):
    return prepare(read_text(text), device="cpu", assume=True)


@pytest.mark.parametrize(
    ("text", "assumed"),
    [
        ("It hangs under ZeRO-3", "ZeRO-3"),
        ("用 DeepSpeed Zero 3 就报错", "ZeRO-3"),
        ("It is slow in stage 2 with offload", "ZeRO-2 with offload"),
        ("It hangs under ZeRO-3 without offload", "ZeRO-3"),
        ("ZeRO stage: 3\nCPU offload: disabled", "ZeRO-3"),
        ('Trainer(strategy="deepspeed_stage_3_offload")', "ZeRO-3 with offload"),
        ('Trainer(strategy="deepspeed")', "ZeRO-2"),
        ("My run with ds_z2_config.json hangs", "ZeRO-2"),
        (COMMAND.format("configs/zero_stage_1.json"), "ZeRO-1"),
        ("ZeRO-2 with offload works, but ZeRO-3 does not work", "ZeRO-3"),
        ("ZeRO-3 takes more memory than ZeRO-2\nI came from ZeRO-2.\nZeRO-2 took 9 GB.", "ZeRO-3"),
        ("It hangs\n```\n# deepspeed: zero3.json\ndeepspeed: zero1.json\n```", "ZeRO-1"),
        ("ZeRO-2 works fine", None),
        ("The loss is zero 2 steps later", None),
        ("In stage 2 of pretraining it hangs", None),
        ("DeepSpeed hangs in pipeline stage 1", None),
        ("I call is_deepspeed_zero3_enabled and set zero3_init_flag", None),
        ('ZeRO-3 hangs\n{"train_batch_size": 8,\n...\n"zero_optimization": {"stage": 3}}', None),
        ('ZeRO-3 hangs\n{"train_batch_size": 8, "zero_optimization": {"stage": 1}}', None),
    ],
)
def test_the_stage_that_goes_wrong_is_assumed(text, assumed):
    assert setup_of(text).assumed_config == assumed


@pytest.mark.parametrize(
    ("text", "precisions", "accumulation"),
    [
        ("NaN under ZeRO-2", [], 1),
        ("NaN under ZeRO-2 in bfloat16, with gradient_accumulation_steps=4", ["bf16"], 4),
        ("NaN under ZeRO-2 in fp16. bf16 is fine.\naccumulate_grad_batches > 1", ["fp16"], 2),
        ("NaN under ZeRO-2\nfp16=False", [], 1),
        (f"NaN with a model that was saved in bf16\n{COMMAND.format('zero2.json')}", ["fp16"], 1),
    ],
)
def test_the_named_precision_and_accumulation_are_run(text, precisions, accumulation):
    config = setup_of(text).run.config
    assert [name for name in ("bf16", "fp16") if config[name]["enabled"]] == precisions
    assert config["gradient_accumulation_steps"] == accumulation


def test_a_config_is_assumed_only_for_a_caller_that_says_so():
    assert prepare(read_text("It hangs under ZeRO-3"), device="cpu").run is None


def test_an_assumed_config_gives_no_lead_and_is_asked_for():
    text = "The loss is higher under ZeRO-2 in bf16"
    setup = setup_of(text)
    assert "the rest of the config" in setup.assumed
    assert advice.leads(read_text(text), setup, None) == []
    assert "paste the DeepSpeed config" in " ".join(advice.questions(read_text(text), setup))


def test_an_assumed_config_neither_clears_nor_blames():
    cleared = under_assumed_config(Answer("Does it?", False, "It matches."), "loss")
    assert (cleared.holds, cleared.text) == (None, "It matches.")
    found = Answer("Does it?", True, "It differs.", advice="Upgrade.", is_theirs=True)
    blamed = under_assumed_config(found, "checkpoint")
    assert (blamed.holds, blamed.is_theirs) == (None, False)
    assert ONLY_A_LEAD in blamed.text
    assert blamed.advice == advice.how_to_watch("checkpoint")


def test_the_pasted_error_counts_under_an_assumed_config():
    met = Answer("Does it?", True, "It raises it.", is_theirs=True, rests_on_thread=True)
    assert under_assumed_config(met, "crash") == met


@pytest.mark.slow
def test_with_nothing_to_run_the_next_step_is_to_watch(tmp_path):
    (tmp_path / "thread.md").write_text("My training hangs after one epoch\n")
    ran = dsrepro("report", "triage", "-p", "thread=thread.md", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    result = result_in(tmp_path / "reports/triage")
    assert result["verdict"] == "cannot_test"
    assert result["next_action"].startswith("Run `dsrepro watch --stall 120 -- ")
