"""Which releases a paste names, in any language. The cases are model-labelled."""

# ruff: noqa: RUF001  (Full-width marks are what is tested.)

from types import SimpleNamespace

import pytest

from dsrepro.experiments.triage import advice, choice, reading
from dsrepro.experiments.triage.setup import prepare
from dsrepro.intake.paste import read_text

CONFIG = '{"train_batch_size": 8, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": 2}}'
REPORT = "deepspeed info ........ 0.17.1, unknown, unknown"


def doubts_about(text, checked=()):
    paste = read_text(f"{text}\n\n{CONFIG}")
    ran_theirs = len(choice.releases_named(paste)) == 1
    return reading.doubts(paste, prepare(paste, device="cpu"), ran_theirs, False, checked)


@pytest.mark.parametrize(
    ("engine", "python", "installed", "is_doubted"),
    [
        ("deepspeed", None, "4.46.2", True),
        ("trainer_deepspeed", None, "5.0.0", True),
        ("trainer_deepspeed", None, "4.46.2", False),
        ("trainer_deepspeed", "theirs/bin/python", "4.46.2", False),
    ],
)
def test_agreement_is_doubted_unless_the_pasted_front_end_ran(engine, python, installed, is_doubted):
    run = SimpleNamespace(abilities=SimpleNamespace(trainer="trainer" in engine), python=python)
    record = SimpleNamespace(run=run, provenance={"transformers": installed})
    agreeing = SimpleNamespace(departs=False, records=[record])
    said = doubts_about(f"{REPORT}\ntransformers version: 4.46.2", [agreeing])
    assert ("transformers 4.46.2 did not run" in said) == is_doubted


@pytest.mark.parametrize(
    "text",
    [
        "DeepSpeed版本：0.14.4",
        "DeepSpeed 版本： 0.14.4",
        "- **DeepSpeed版本**：v0.14.4",
        "deepspeed的版本号为0.14.4。",
        "deepspeed：０．１４．４",
        "DeepSpeed（0.14.4）",
        "DeepSpeed0.14.4",
        "环境：torch==2.1.2，deepspeed==0.14.4、peft==0.11.1",
        "DeepSpeedのバージョン：0.14.4",
        "DeepSpeed 버전: 0.14.4",
        "**DeepSpeed:** 0.14.4",
        "【DeepSpeed版本】0.14.4",
        "deepspeed\t0.14.4",
        "deepspeed==0.14.4\nFutureWarning: This is deprecated and will be removed in version 0.32.0.",
        "### DeepSpeed Version\n\n0.14.4",
        "DeepSpeed版本：\n0.14.4",
        "torch 2.1.2\n……（省略）\nnumba 0.19.1\ndeepspeed 0.14.4\nsome-lib 0.18.2",
        "Name: deepspeed\nVersion: 0.14.4\n---\nName: peft\nVersion: 0.11.1",
        "deepspeed==0.14.4\nRequirement already satisfied: annotated-types in ./x (from deepspeed) (0.6.0)",
        "deepspeed==0.14.4\nIt says that it needs deepspeed>=0.9.3, at 10.0.0.1 and 0.0.0.0.",
        "deepspeed==0.14.4\nSee the file at /opt/tools/0.3.1/x.py for more.",
        "deepspeed==0.14.4\n我把peft从0.10.0升级到0.11.1了，用的是0.9.6版本的trl。",
        "deepspeed==0.14.4\nOn 0.14.4 the loss goes to 0.18, as on any 0.14.x.",
    ],
)
def test_one_stated_release_leaves_no_doubt(text):
    assert choice.releases_named(read_text(text), stated_only=True) == ["0.14.4"]
    assert doubts_about(text) == ""


@pytest.mark.parametrize(
    "text",
    [
        "我用的是deepspeed 0.14.4，训练很慢。",
        "deepspeed用的是0.14.4",
        "使用0.14.4版本的DeepSpeed",
        "deepspeed 0.14.4 正常",
        "deepspeed==0.14.4 works",
        "I upgraded DeepSpeed to 0.14.4.",
    ],
)
def test_a_release_in_a_sentence_is_only_assumed(text):
    assert choice.releases_named(read_text(text)) == ["0.14.4"]
    assert doubts_about(text).startswith("0.14.4 is named only in a sentence")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("It is slow.", "none was found in the paste"),
        ("deepspeed==0.15.0rc1", "the paste names 0.15.0rc1, which is not a published release"),
        ("DeepSpeed version: 0.14", "the paste names 0.14, which is not a published release"),
    ],
)
def test_a_release_that_is_not_run_gets_the_true_reason(text, reason):
    assert doubts_about(text) == f"The reporter's own release was not run: {reason}."


@pytest.mark.parametrize(
    "text",
    [
        "deepspeed 0.17.1 是正常的，升级到 0.18.2 之后 grad_norm 变小了。",
        "deepspeed0.17.1没问题，0.18.2有问题",
        "从deepspeed==0.17.1升级到0.18.2后loss不降",
        "把 DeepSpeed 从 0.17.1 升到 v0.18.2。",
        "deepspeed 0.17.1 的 loss 正常。0.18.2 不正常。",
        "deepspeed 0.17.1 + torch 2.1.0 正常，换成 0.18.2 就不行",
        "deepspeed 0.17.1 是正常的。\n\n升级到 0.18.2 之后就不对了。",
        "DeepSpeed 0.17.1では正常ですが、0.18.2では損失が下がりません。",
        "deepspeed 0.17.1에서는 정상인데 0.18.2에서는 이상합니다",
        "На deepspeed 0.17.1 всё работает, а на 0.18.2 нет.",
        "Mit deepspeed 0.17.1 geht es, aber mit 0.18.2 nicht.",
        "Con deepspeed 0.17.1 funciona, pero con la 0.18.2 no.",
        "deepspeed 0.17.1 -> 0.18.2",
        "deepspeed 0.17.1→0.18.2",
        "deepspeed: 0.17.1/0.18.2",
        "I upgraded DeepSpeed from 0.17.1 to 0.18.2.",
        "deepspeed==0.17.1 works\nAfter upgrading to 0.18.2 the norm is small.",
        "DeepSpeed 0.17.1 gives the right norm. 0.18.2 halves it.",
    ],
)
def test_two_releases_are_both_read_and_neither_is_chosen(text):
    paste = read_text(text)
    assert sorted(choice.releases_named(paste)) == ["0.17.1", "0.18.2"]
    assert reading.their_release(paste) == (None, "")
    assert "choose one with -p release=" in doubts_about(text)


@pytest.mark.parametrize(
    "text",
    [
        f"0.18.2 有问题，所以我回退了：\n{REPORT}",
        f"DeepSpeed 0.18.2 halves the norm, so I went back.\n{REPORT}",
        "DeepSpeed版本：0.17.1\n升级到0.18.2之后就不对了",
        "deepspeed==0.17.1\nBroken: 0.18.2",
        "deepspeed==0.17.1\n| 0.18.2 | NaN |",
        "deepspeed==0.17.1\nPo aktualizacji do 0.18.2 norma jest mniejsza.",
        "deepspeed==0.17.1\nWith peft 0.11.1 it is right, but 0.18.2 is not.",
    ],
)
def test_agreement_on_the_stated_release_settles_nothing_if_another_is_named(text):
    paste = read_text(text)
    assert choice.releases_named(paste) == ["0.17.1"]
    assert "also names 0.18.2" in doubts_about(text, [SimpleNamespace(departs=False)])
    assert doubts_about(text, [SimpleNamespace(departs=True)]) == ""
    assert any("0.17.1 or 0.18.2" in question for question in advice.questions(paste, prepare(paste)))


@pytest.mark.parametrize(
    "sentence", ["升级到0.18之后不行", "I upgraded to 0.18 and it hangs", "On v0.18 it hangs"]
)
def test_a_release_without_its_last_number_is_another_too(sentence):
    assert "also names 0.18," in doubts_about(f"deepspeed==0.17.1\n{sentence}")
