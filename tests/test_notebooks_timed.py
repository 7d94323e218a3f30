"""The notebooks on speed, memory and streams, at reduced size."""

import json
import re

import pytest

from dsrepro import own_release
from notebook_runs import answer, report
from predicting import SMALL_MODELS
from support import assert_self_contained

pytestmark = pytest.mark.notebooks


def row(result, words):
    (found,) = [each for each in result["table"]["rows"] if words in each[0]]
    return found


def bar(result, name):
    """Gives the label that the figure writes on the bar with this name."""
    (label,) = re.findall(rf"^{re.escape(name)} +│█* +(.+)$", result["sketch"], re.MULTILINE)
    return label


def test_5175_rests_on_the_count_whatever_the_clock_says(tmp_path, browser):
    given = {"model": "small", "pipeline_stages": 2, "tokens": 4, "micro_batches": 2, "steps": 2, "pairs": 9}
    folder, result = report(tmp_path, 5175, given | {"bad": "0.12.6", "sweep_over": "the known changes"})
    assert result["verdict"] == "partly_reproduced", result["headline"]
    megabytes = bar(result, "0.12.6")
    # Each of the model's 412,000 weights has 2 bytes, and is written twice in each of 2 micro-batches.
    assert float(megabytes) == pytest.approx(0.412 * 2 * 2 * 2, abs=0.1)
    assert f"rewrites {megabytes} MB of them against 0." in result["headline"]
    assert row(result, "rewrite more")[-1] == f"Yes: {megabytes} MB against 0"
    assert bar(result, "0.12.5, made to zero") == megabytes
    assert bar(result, "0.12.6, made to drop") == "0"
    assert bar(result, f"{own_release()}, made to drop") == "0"
    assert row(result, "a step of a small Llama")[-1] in result["headline"]
    assert row(result, "Llama-7B")[-1] == "Not tested"
    assert f"absent from 0.14.2 and 0.16.4, but present in 0.16.5 and {own_release()}" in result["headline"]
    assert result["next_action"].startswith(f"To avoid the extra work, use 0.16.4, or on {own_release()}")
    assert answer(result, "the loss the same") == "Yes"
    assert answer(result, "does 0.12.6 train") == "Yes"
    assert result["title"] in assert_self_contained(browser, folder / "report.html")


@pytest.mark.long
def test_5175_is_not_reproduced_between_releases_that_drop_their_gradients(tmp_path):
    given = {"model": "small", "pipeline_stages": 2, "tokens": 4, "micro_batches": 2, "steps": 2, "pairs": 9}
    _, result = report(tmp_path, 5175, given | {"good": "0.14.2", "bad": "0.16.4", "sweep_over": "the ends"})
    assert result["verdict"] == "not_reproduced", result["headline"]
    assert "0 MB against 0" in result["headline"]
    assert result["next_action"].startswith("Please share your config")


def test_7885_finds_the_function_and_its_cost(tmp_path, browser):
    # With 21 pairs, a busy machine would have to reverse five of them to leave the slowdown unsettled.
    given = {"width": 16, "ranks": 1, "batch": 2, "tokens": 8, "steps": 3, "pairs": 21, "bad": "0.18.5"}
    folder, result = report(tmp_path, 7885, given)
    assert result["verdict"] == "reproduced", result["headline"]
    assert answer(result, "adds the work") == "0.18.5"
    assert answer(result, "do more") == "In count_used_parameters_in_backward"
    after, before = (int(each.replace(",", "")) for each in re.findall(r"\d[\d,]+", row(result, "calls")[-1]))
    # Each of 147 hooks visits 147 tensors, and a visit makes about a dozen calls.
    assert 10 < (after - before) / 147**2 < 14
    ratio = bar(result, "0.18.5")
    assert f"takes {ratio} as long" in result["headline"]
    assert row(result, "Is a step slower")[-1] == f"Yes: {ratio}"
    assert answer(result, "loss unchanged") == "Yes"
    assert result["next_action"] == f"Upgrade to 0.18.7 or {own_release()}."
    assert own_release() in result["scope"]
    assert result["title"] in assert_self_contained(browser, folder / "report.html")


# It compiles DeepSpeedCPUAdam.
@pytest.mark.kernels
@pytest.mark.xdist_group("1436")
def test_1436_finds_copying_under_the_allreduce_timer(tmp_path, browser):
    given = {
        "model": "small",
        "forms": "generated",
        "precision": "fp32",
        "tokens": 16,
        "steps": 4,
        "pairs": 9,
    }
    folder, result = report(tmp_path, 1436, given)
    assert result["verdict"] == "partly_reproduced", result["headline"]
    copied = re.fullmatch(r"Yes: (.+) MB written against (.+)", row(result, "add copying")[-1])
    # The gradients take 1.6 MB. They are written twice without ZeRO, and five times with offload.
    assert float(copied[1]) == pytest.approx(5 * 1.6, rel=0.1)
    assert float(copied[2]) == pytest.approx(2 * 1.6, rel=0.1)
    ratio = bar(result, "ZeRO-2 with offload")
    assert f"takes {ratio} as long" in result["headline"]
    assert row(result, "offload slower")[-1].endswith(ratio)
    assert answer(result, "'no DeepSpeed' take") == "Yes"
    assert answer(result, "'ZeRO-2 with offload' take") == "Yes"
    assert any("Offload steps with DeepSpeedCPUAdam" in limit for limit in result["limits"])
    for table in (each["table"] for each in result["fairness"]):
        wrappers = {each[0]: each[table["columns"].index("wrapper")] for each in table["rows"]}
        assert wrappers.pop("no DeepSpeed") == "none"
        assert set(wrappers.values()) == {"DeepSpeedEngine"}
    assert result["title"] in assert_self_contained(browser, folder / "report.html")


def test_3901_predicts_falcon_and_a_change_that_fits(tmp_path):
    _, result = report(tmp_path, 3901, {"measure": "false", "steps": 2})
    assert result["verdict"] == "partly_reproduced", result["headline"]
    zero_3 = bar(result, "ZeRO-3")
    fsdp = bar(result, "FSDP2")
    assert 19 < float(zero_3) < 21
    assert 15.5 < float(fsdp) < 17
    assert (
        f"predicted to hold {zero_3} GiB of tensors on each GPU, against {fsdp} under" in result["headline"]
    )
    rows = {each[0]: each for each in result["table"]["rows"]}
    assert zero_3 in rows["ZeRO-3"]
    assert rows["ZeRO-3"][-1] == "may fit"
    assert rows["ZeRO-2, offload"][-1] == "fits"
    assert "try `stage: 3`, which may fit" in result["next_action"]
    assert "use `stage: 2` with `offload_optimizer`, which is predicted to fit" in result["next_action"]


def test_3901_predicts_six_set_ups_and_then_really_runs_them(tmp_path, browser):
    (tmp_path / "config.json").write_text(json.dumps(SMALL_MODELS[0]))
    folder, result = report(tmp_path, 3901, {"model": tmp_path, "ranks": 2, "tokens": 16, "steps": 2})
    table = result["table"]
    predicted = table["columns"].index("predicted, GiB of tensors")
    measured = table["columns"].index("measured, GiB of tensors")
    assert len(table["rows"]) == 6
    fsdp, *deepspeed = table["rows"]
    for each in deepspeed:
        assert float(each[predicted]) == pytest.approx(float(each[measured]), rel=0.02)
    # FSDP2 is predicted about 2 MiB too high here. The notebook relies on its not being too low.
    assert 0 <= float(fsdp[predicted]) - float(fsdp[measured]) < 3 / 1024
    assert result["verdict"] == "partly_reproduced"
    assert "does not explain the reported error" in result["headline"]
    assert "Speed needs GPUs" in result["headline"]
    assert result["next_action"].startswith("Please post")
    assert result["title"] in assert_self_contained(browser, folder / "report.html")


@pytest.mark.long
@pytest.mark.parametrize(
    ("release", "verdict"), [("0.18.9", "partly_reproduced"), ("0.19.0", "not_reproduced")]
)
def test_7188_clears_a_release_only_if_neither_size_of_bucket_has_a_race(tmp_path, release, verdict):
    _, result = report(tmp_path, 7188, {"steps": 4, "others": "[]", "bad": release, "good": "0.19.0"})
    assert result["verdict"] == verdict, result["headline"]


def test_7188_finds_the_race_and_names_every_release_that_it_ran(tmp_path, browser):
    folder, result = report(tmp_path, 7188, {"steps": 4, "others": "[]"})
    assert result["verdict"] == "partly_reproduced", result["headline"]
    assert "a bucket of gradients can be refilled" in result["headline"]
    assert "As in the thread, that takes both settings" in result["headline"]
    assert answer(result, "ZeRO-3, are") == "Yes"
    assert answer(result, "have a race") == "0.17.4"
    assert answer(result, "go NaN") == "Not tested"
    assert row(result, "norm at 1.414")[-1] == "Yes: 1.414 in the 3 steps from a NaN that we put in"
    assert result["provenance"]["deepspeed"] == f"0.17.4, 0.17.5, {own_release()}"
    assert result["next_action"] == f"Upgrade to 0.17.5 or {own_release()}, or turn `overlap_comm` off."
    assert result["title"] in assert_self_contained(browser, folder / "report.html")
