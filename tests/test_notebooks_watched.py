"""The notebooks that watch a script or export a checkpoint: their verdicts, advice and key numbers.

The models read Python's language reference, which changes with Python, so most numbers have a range.
"""

import re

import pytest

from dsrepro import own_release
from notebook_runs import answer, report
from support import assert_self_contained

pytestmark = pytest.mark.notebooks


def measured(result, words):
    (row,) = [row for row in result["table"]["rows"] if words in row[0]]
    return row[-1]


def numbers_in(text):
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,]*(?:\.\d+)?", text)]


def assert_told_alike(result, *numbers):
    """A number that stands in the table stands in the headline and the figure too, digit for digit."""
    for number in numbers:
        assert number in numbers_in(result["headline"])
        assert number in numbers_in(result["sketch"])


@pytest.mark.front_ends
def test_643_the_model_overflows_fp16_with_or_without_deepspeed(tmp_path):
    _, result = report(tmp_path, 643, {"model": "google/flan-t5-small", "batch": 1, "steps": 8})
    assert result["verdict"] == "reproduced", result["headline"]
    lost, steps, _ = numbers_in(measured(result, "NaN in most steps"))
    assert steps == 8
    assert lost >= 5
    assert numbers_in(measured(result, "plain PyTorch stay finite")) == [lost, 8]
    assert "Plain PyTorch fails in the same steps" in result["headline"]
    (peak,) = numbers_in(measured(result, "fit into fp16"))
    assert 100_000 < peak < 400_000
    assert_told_alike(result, lost, peak)
    assert result["findings"][0]["non_finite"]["module"].endswith("DenseReluDense.wo")
    for precision in ("bf16", "fp32"):
        assert measured(result, f"Does {precision} on") == "Yes: NaN in 0 of 8 steps"
    assert re.fullmatch(r"Train in bf16.* train in fp32\.", result["next_action"])


@pytest.mark.long
def test_8432_one_overflow_poisons_muons_momentum(tmp_path):
    _, result = report(tmp_path, 8432, {"width": 64, "steps": 24})
    assert result["verdict"] == "reproduced", result["headline"]
    # The scale is halved from 2**16 to 1 after one step of grace, and the next overflow ends the run.
    assert measured(result, "skip every step") == "Yes: 18 of 18 steps skipped"
    overflows, _ = numbers_in(measured(result, "only those steps skipped"))
    assert 1 <= overflows <= 3
    assert_told_alike(result, 18, overflows)
    assert numbers_in(measured(result, "fit into fp16"))[0] < 10
    assert numbers_in(measured(result, "NaN in the momentum")) == [18, 18, 24 - overflows, 24]
    assert answer(result, "low first loss scale") == "No"
    # 0.19.7 keeps its momentum finite, but divides Muon's update by the loss scale.
    assert answer(result, "fp16 on 0.19.7") == "No"
    assert numbers_in(measured(result, "fp16 on 0.19.7"))[-1] < 0.1
    assert numbers_in(measured(result, f"fp16 on {own_release()}"))[-1] > 1
    assert result["next_action"].startswith(f"Upgrade to 0.19.8, or to {own_release()}. To stay on 0.19.6")


@pytest.mark.front_ends
def test_4932_zero_init_spoils_the_tables_past_256_and_raises_the_loss(tmp_path):
    _, result = report(tmp_path, 4932, {"ranks": 1, "tokens": 1024, "steps": 1})
    assert result["verdict"] == "reproduced", result["headline"]
    # Up to 1,024 a position is off by at most 2, so the fastest cosine by at most 2 sin(1).
    error, plain_error = numbers_in(measured(result, "change the model"))
    assert error == pytest.approx(1.68, abs=0.01)
    assert plain_error <= 0.002
    loss, plain_loss = numbers_in(measured(result, "loss higher"))
    assert 1.5 < plain_loss < 3
    assert 1.08 < loss / plain_loss < 1.4
    assert_told_alike(result, loss, plain_loss)
    assert any("changes is at position 257" in each["summary"] for each in result["findings"])
    for remedy in ("int64", f"{own_release()} with zero.Init"):
        assert answer(result, remedy) == "Yes"
        assert numbers_in(measured(result, remedy)) == [pytest.approx(plain_loss, abs=0.011)]
    assert result["next_action"].startswith(f"Upgrade to {own_release()}.")


@pytest.mark.front_ends
def test_7718_only_the_last_micro_batch_counts(tmp_path):
    _, result = report(tmp_path, 7718, {"model": "small", "tokens": 64, "steps": 2, "later": "0.18.3"})
    assert result["verdict"] == "reproduced", result["headline"]
    after, before = numbers_in(measured(result, "a smaller gradient"))
    # One of four like gradients is left, and is still divided by four.
    assert 0.25 < after / before < 0.33
    assert_told_alike(result, after, before)
    assert "only the last micro-batch counts" in result["headline"]
    assert measured(result, "ZeRO-3") == measured(result, "Without accumulation") == f"Yes: {before:g}"
    assert [warning.split()[0] for warning in result["warnings"]] == ["0.18.3"]
    assert result["next_action"].startswith(f"Upgrade to {own_release()}.")


def test_6667_zero_stops_where_a_rank_first_skips_an_encoder(tmp_path, browser):
    folder, result = report(tmp_path, 6667, {"stages": 2, "steps": 6, "newest": "false"})
    # gloo aborts, so a CPU cannot show the waiting itself.
    assert result["verdict"] == "partly_reproduced", result["headline"]
    assert answer(result, "hang, with no error") == "Not tested"
    assert measured(result, "ZeRO-2 on 0.15.3 stop") == "Yes: 2 of 6 steps, then in the backward pass"
    assert_told_alike(result, 2, 6)
    assert answer(result, "plain PyTorch get to its end") == "Yes"
    assert measured(result, "blank picture, train as plain PyTorch") == "Yes: 6 of 6 steps"
    assert result["next_action"].startswith("Run every encoder on every rank:")
    assert result["title"] in assert_self_contained(browser, folder / "report.html")


def test_6791_the_export_is_wrong_and_the_checkpoint_is_whole(tmp_path, browser):
    folder, result = report(tmp_path, 6791, {"width": 64, "steps": 8, "newest": "false"})
    assert result["verdict"] == "reproduced", result["headline"]
    wrong, tensors, _, exported, trained = numbers_in(measured(result, "write other weights"))
    assert (wrong, tensors) == (7, 7)
    assert 15 < trained < 40
    assert exported < trained
    assert_told_alike(result, exported, trained)
    assert numbers_in(measured(result, "0.16.1's script")) == [0, 7, trained]
    assert answer(result, "a new checkpoint") == "Yes"
    assert result["next_action"].startswith("Export the same checkpoint again")
    assert result["title"] in assert_self_contained(browser, folder / "report.html")
