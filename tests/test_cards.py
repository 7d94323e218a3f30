"""Whether a predicted run fits a card."""

import json

import pytest

from dsrepro import memory
from dsrepro.analysis.cards import Card, Need
from dsrepro.experiments import pasted_memory
from dsrepro.intake.paste import read_text
from gpu_readings import DATA, OUT_OF_MEMORY, is_covered, need_in, prediction_for, roomiest_too_small
from predicting import SMALL_MODELS
from support import CONFIG, stage

GIB = 2**30
RUNS = {(source["name"], run["name"]): (source, run) for source in DATA["sources"] for run in source["runs"]}
# Each run's tensors, what its last rank adds, and its sharded weights, in GiB. Predicting them takes
# minutes, so a slow test holds these to the live figures.
NEEDS = {
    ("3901", "FSDP"): (16.12, 0, 12.89),
    ("3901", "ZeRO-2"): (29.10, 0, 0),
    ("3901", "ZeRO-2, offload"): (25.79, 0, 0),
    ("3901", "ZeRO-3"): (19.90, 0, 12.89),
    ("3901", "ZeRO-3, parameters offloaded"): (18.29, 0, 12.89),
    ("3901", "ZeRO-3, both offloaded"): (7.00, 0, 12.90),
    ("4527", "ZeRO-3, both offloaded"): (5.74, 0, 12.68),
    ("1302", "ZeRO-1"): (7.98, 0, 0),
    ("1302", "ZeRO-2"): (6.89, 0, 0),
    ("1445", "ZeRO-3"): (4.37, 0, 0.62),
    ("4158", "no ZeRO"): (49.57, 0, 0),
    ("7482", "ZeRO-2, offload"): (42.78, 0, 0),
    ("7482", "ZeRO-2, offload, checkpointing"): (37.14, 0, 0),
    ("Chat's log", "ZeRO-2"): (19.58, 0.15, 0),
    ("bf16 example", "ZeRO-3"): (31.27, 0, 12.77),
    ("bf16 example", "ZeRO-3, checkpointing"): (31.27, 0, 12.77),
}


def in_gib(*sizes):
    return Need(*(int(size * GIB) for size in sizes))


@pytest.mark.parametrize("name", RUNS, ids=", ".join)
def test_no_reading_fits_a_card_that_was_too_small_for_it(name):
    _, run = RUNS[name]
    need = in_gib(*NEEDS[name])
    for reading in run["readings"]:
        assert is_covered(need, reading)
        for gpu_gb in range(1, int(reading["gib"]) + 1):
            assert need.verdict_on(Card.from_gpu_gb(gpu_gb)) != "fits"


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS, ids=", ".join)
def test_each_reading_is_still_predicted_as_listed(name):
    source, run = RUNS[name]
    card = max(map(roomiest_too_small, run["readings"]))
    prediction = prediction_for(source, run, card)
    need = need_in(prediction)
    sizes = [size / GIB for size in (need.tensors, need.more_on_others, need.sharded_weights)]
    assert sizes == pytest.approx(NEEDS[name], abs=0.02)
    assert prediction.verdict != "fits"
    if all(reading["kind"] != OUT_OF_MEMORY for reading in run["readings"]):
        assert prediction.verdict != "does_not_fit", "it did run in that much"


@pytest.mark.parametrize(
    ("sizes", "gpu_gb", "verdict"),
    [
        ((26, 0), 40, "fits"),
        ((26, 1), 40, "may_fit"),
        ((27, 0), 40, "may_fit"),  # With the margin this is 39.8 GiB, which no A100 of 40 GB holds.
        ((39.5, 0), 40, "may_fit"),
        ((39.8, 0), 40, "does_not_fit"),
        ((14, 0), 24, "fits"),
        ((15, 0), 24, "may_fit"),  # This fits an RTX 4090, and perhaps not an L4.
        ((23.5, 0), 24, "may_fit"),
        ((24.1, 0), 24, "does_not_fit"),
        ((15, 0), 23.65, "fits"),
        ((23.7, 0), 23.65, "does_not_fit"),
        ((12, 0), 20, "may_fit"),  # No card of this name is listed, so it may hold as little as 18 GiB.
        ((19.9, 0), 20, "may_fit"),
        ((23.2, 0, 130), 80, "fits"),  # Llama-70B on 64 ranks is not charged for all its weights.
    ],
)
def test_fits_holds_for_the_smallest_card_and_does_not_fit_for_the_roomiest(sizes, gpu_gb, verdict):
    assert in_gib(*sizes).verdict_on(Card.from_gpu_gb(gpu_gb)) == verdict


def test_what_only_may_fit_is_not_promised_in_any_key():
    found = memory(stage(3), gpu_gb=2)
    result = found.to_dict()
    assert (result["verdict"], result["fits"], result["cheapest"]) == ("may_fit", None, None)
    assert {each["fits"] for each in result["tried"]} == {None}
    assert "a card of 2 GB (1.8 to 2.0 GiB)" in found.summary


def test_triage_takes_a_messages_capacity_as_it_is_and_never_says_that_the_run_fits(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL_MODELS[0]))
    message = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 24.00 GiB"
    paste = read_text(f"```\n{json.dumps(CONFIG)}\n```\n\n{message}\n")
    found = pasted_memory.predict(paste, str(tmp_path), 8, None, None).prediction
    assert (found.question, found.verdict) == ("Does one rank fit in 24 GiB?", "may_fit")
    assert "the reported run ran out" in found.summary
