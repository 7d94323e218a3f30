"""The notebooks that compare whole training runs (966, 2724, 4550 and 7967), at reduced size."""

import re

import pytest

from caltech_sample import write_archive
from dsrepro import own_release
from notebook_runs import answer, report
from support import assert_self_contained

pytestmark = pytest.mark.notebooks
SMALL_4550 = {"seeds": 2, "steps": 12, "fused_adam": "false", "find_fix": "false", "reproducer": "false"}
SMALL_4550 |= {"rank_counts": 2, "transformer_steps": 2, "transformer_seeds": 2, "transformer_width": 8}


def finding(result, words):
    (found,) = [each for each in result["findings"] if words in each["question"]]
    return found


def answers(result, *questions):
    return [answer(result, words) for words in questions]


def assert_one_number(result, pattern):
    """The first number in the headline that fits is also in the table and the figure. Gives its value."""
    number = re.search(pattern, result["headline"])[1]
    assert number in result["sketch"].split()
    assert any(number in row[-1].split() for row in result["table"]["rows"])
    return float(number.rstrip("%"))


@pytest.mark.xdist_group("4550")
def test_4550_ends_worse_on_two_gpus_until_0_13_3(tmp_path, browser):
    folder, result = report(tmp_path, 4550, SMALL_4550 | {"steps": 500, "seeds": 3, "find_fix": "true"})
    assert result["verdict"] == "reproduced", result["headline"]
    assert 5 < assert_one_number(result, r"higher loss than one: (\S+%)") < 11
    assert "does not average the gradients over the GPUs" in result["headline"]
    assert result["next_action"].startswith("Upgrade to 0.13.3 or later.")
    assert answers(result, "0.12.6, are the steps", "0.16.2, are the steps") == ["No", "Yes"]
    assert answers(result, "0.16.2, do two GPUs end as well", "averaging the fp32 buffer") == ["Yes", "Yes"]
    assert answers(result, "SGD, do two GPUs end as well", "SGD, is each step") == ["Yes", "No"]
    (excerpt,) = result["excerpts"]
    assert "from 0.13.2 to 0.13.3" in excerpt["title"]
    assert re.search(r"^\+ .*get_grads_for_reduction", excerpt["diff"], re.MULTILINE)
    assert result["headline"] in assert_self_contained(browser, folder / "report.html")


@pytest.mark.xdist_group("4550")
def test_4550_on_a_fixed_release_is_not_reproduced(tmp_path):
    _, result = report(tmp_path, 4550, SMALL_4550 | {"release": "0.16.2"})
    assert result["verdict"] == "not_reproduced", result["headline"]
    assert abs(assert_one_number(result, r"the loss changes by (\S+%)")) < 0.5
    assert "differ only by rounding" in result["headline"]
    assert "Upgrade" not in result["next_action"]


@pytest.mark.xdist_group("2724")
def test_2724_finds_a_faithful_port_as_accurate_as_plain_pytorch(tmp_path, browser):
    given = {"model": "resnet18", "stages": 1, "size": 16, "batch": 4, "epochs": 1, "train_images": 16}
    given |= {"pairs": 9, "seeds": 2, "images": write_archive(tmp_path)}
    folder, result = report(tmp_path, 2724, given)
    assert result["verdict"] == "not_reproduced", result["headline"]
    assert abs(assert_one_number(result, r"loss of accuracy: (\S+) points")) < 1
    assert "against -14.9 reported" in result["headline"]
    assert "-14.9" in result["sketch"].split()
    assert answers(result, "steps of 0.8.0", f"steps of {own_release()}") == ["Yes", "Yes"]
    assert answer(result, "on two GPUs slower") == "Not tested"
    assert finding(result, "Which slip alone")["summary"].endswith("epoch: 0.8.0, 2 ranks, no sampler.")
    assert result["headline"] in assert_self_contained(browser, folder / "report.html")


@pytest.mark.long
@pytest.mark.xdist_group("966")
def test_966_tells_four_faults_apart_and_names_the_ranks_of_each(tmp_path, browser):
    given = {
        "rank_counts": "2,4",
        "steps": 2,
        "fused_adam": "false",
        "reproducer": "false",
        "survey": "false",
    }
    folder, result = report(tmp_path, 966, given)
    assert result["verdict"] == "reproduced", result["headline"]
    assert [row[-1] for row in result["table"]["rows"]] == [
        "Yes: fixed later, in 0.3.15",
        "Yes: fixed later, in 0.4.0",
        "Yes: fixed later, in 0.3.16",
        f"Yes: still there in {own_release()}",
    ]
    assert re.findall(r"(\d) ranks", result["sketch"]) == ["2", "2", "4", "2"]
    cause = finding(result, "with 4 ranks, is ZeRO-3 wrong")["cause"]
    assert "Shown both ways" in cause
    factor = float(re.search(r"too large by a factor of ([0-9.]+[0-9]|[0-9])", cause)[1])
    assert factor == pytest.approx(4**0.5, rel=0.02)
    assert result["next_action"].startswith("Upgrade to 0.4.0 or later, which fixes 3 of")
    assert "Use Adam, which is right in stages 1, 2 and 3" in result["next_action"]
    assert result["headline"] in assert_self_contained(browser, folder / "report.html")


@pytest.mark.xdist_group("7967")
def test_7967_loses_all_but_the_first_and_the_last_micro_batch(tmp_path, browser):
    given = {"width": 16, "ranks": 1, "steps": 4, "seeds": 2, "pairs": 9, "other_setups": "false"}
    folder, result = report(tmp_path, 7967, given)
    assert result["verdict"] == "reproduced", result["headline"]
    assert "only the first and the last of each step's 8 micro-batches" in result["headline"]
    wrong = assert_one_number(result, r"gradient norm is (\S+),")
    right = assert_one_number(result, r"against (\S+) in plain PyTorch")
    # Two of eight terms leave a quarter of the norm if all point one way, and a half if none do.
    assert 0.25 < wrong / right < 0.5
    assert answers(result, "0.19.0 with offload have the right", "without offload have") == ["Yes", "Yes"]
    assert result["next_action"].startswith("Upgrade to 0.19.0 or later.")
    assert "[DeepSpeed pull request 7967]" in (folder / "summary.md").read_text()
    page = assert_self_contained(browser, folder / "report.html")
    assert result["headline"] in page
    assert "issue 7967" not in page.lower()
