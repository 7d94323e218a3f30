"""Whether one line of a recording is within the limits, and fits its rank's header.

The judge relies on this, so an error that it raises later is its own and not the recording's.
"""

import numpy as np

from dsrepro.contract.grid import MOST_BLOCKS, MOST_PICKS, Grid
from dsrepro.contract.memory import KINDS, PHASES, Stretch
from dsrepro.contract.watched import (
    JUDGED_STEPS,
    MOST_MICRO_BATCHES,
    OUTPUT_SUMS,
    Header,
    Judged,
    Settings,
    Step,
)
from dsrepro.values.run import MAX_RANKS

MOST_TENSORS = 20_000
LARGEST_NUMBER = 1 << 40
LONGEST_TEXT = 400
MOST_MOMENTS = 100_000


def is_sound_header(header: Header, rank: int) -> bool:
    sizes, detail, ranks = header["sizes"], header["detail"], header["ranks"]
    texts = [
        *sizes,
        *header["provenance"].values(),
        *header["patches"].values(),
        *map(str, header["settings"].values()),
    ]
    return (
        header["rank"] == rank < ranks <= MAX_RANKS
        and all(0 <= header[key] < ranks for key in ("data_rank", "stage"))
        and 0 < len(sizes) == len(header["asked_of"]) <= MOST_TENSORS
        and sizes.keys() == header["types"].keys()
        and all(0 < size <= LARGEST_NUMBER for size in sizes.values())
        and 0 < detail["blocks"] <= MOST_BLOCKS
        and 0 < detail["picks"] <= MOST_PICKS
        and len(header["stretches"]) <= 2 * len(sizes)
        and all(
            0 <= each["start"] < each["start"] + each["length"] <= sizes.get(each["name"], 0)
            for each in header["stretches"]
        )
        and all(-1 <= each < len(header["asked"]) for each in header["asked_of"])
        and (not header["has_formula"] or all(map(_suits_a_formula, header["asked"])))
        and max(map(len, texts)) <= LONGEST_TEXT
    )


def is_sound_memory(stretch: Stretch) -> bool:
    lines = [*(line for peak in stretch["peaks"] for line in peak["lines"]), *(stretch["change"] or [])]
    sizes = [span[key] for span in stretch["spans"] for key in ("device_peak", "host_peak")]
    return (
        0 < len(stretch["spans"]) <= 2 * len(PHASES)
        and max(len(lines), len(stretch["timeline"])) <= MOST_MOMENTS
        and all(len(moment["device"]) == len(KINDS) for moment in stretch["timeline"])
        and all(len(line["file"] + line["function"]) <= 2 * LONGEST_TEXT for line in lines)
        and all(abs(size) < 1 << 60 for size in [*sizes, *(line["bytes"] for line in lines)])
    )


class StepCheck:
    """Knows from a rank's header how many numbers each part of its steps must hold."""

    def __init__(self, header: Header) -> None:
        self._has_formula = header["has_formula"]
        self._grid = Grid(header["sizes"], header["detail"])
        self._stretches = len(header["stretches"])
        self._own_picks = sum(len(self._grid.picks_in(each)) for each in header["stretches"])
        self._model_picks = sum(map(len, self._grid.picks.values()))

    def is_sound(self, row: Step) -> bool:
        return (
            0 < row["step"] < LARGEST_NUMBER
            and 0 <= row["micro_batches"] <= MOST_MICRO_BATCHES
            and 0 <= row["hits"] <= row["scored"] < LARGEST_NUMBER
            and (not row["judged"] or (row["step"] <= JUDGED_STEPS and self._fits(row["judged"])))
        )

    def _fits(self, judged: Judged) -> bool:
        return (
            self._has_sound_terms(judged)
            and self._has_sound_gradient(judged)
            and self._has_sound_state(judged)
            and all(_holds(each["sums"], OUTPUT_SUMS + 1) for each in judged["outputs"].values())
            and (not self._has_formula or all(map(_is_whole_group, judged["groups"])))
        )

    def _has_sound_terms(self, judged: Judged) -> bool:
        return bool(judged["terms"]) and all(
            _holds(term["sketch"], self._grid.length)
            and _holds(term["norms"], len(self._grid.sizes))
            and term["micros"]
            and 0 <= min(term["micros"]) <= max(term["micros"]) < MOST_MICRO_BATCHES
            for term in judged["terms"]
        )

    def _has_sound_gradient(self, judged: Judged) -> bool:
        given = judged["given"]
        return not given or (
            _holds(given["sketch"], self._grid.length)
            and _holds(given["norms"], self._stretches)
            and (not given["picks"] or _holds(given["picks"], self._own_picks))
            and len(given["groups"]) == self._stretches
            and all(-1 <= each < len(judged["groups"]) for each in given["groups"])
        )

    def _has_sound_state(self, judged: Judged) -> bool:
        """Picks are empty where another rank holds them."""
        states = list(judged["after"].values())
        models = [judged["model"]]
        opening = judged["opening"]
        if opening:
            counts = opening["counts"]
            if len(counts) != self._stretches or not all(abs(each) < LARGEST_NUMBER for each in counts):
                return False
            states += opening["state"].values()
            models.append(opening["model"])
        has_sound_states = all(_holds(picks, self._own_picks) for picks in states if picks)
        return has_sound_states and all(_holds(picks, self._model_picks) for picks in models if picks)


def _holds(packed: str, count: int) -> bool:
    """Each number is four bytes, and base64 writes three bytes as four characters."""
    return len(packed) == 4 * -(-4 * count // 3)


def _suits_a_formula(group: Settings) -> bool:
    """Adam has two betas, and each other setting of Adam and SGD is one number."""
    betas = group.get("betas", [0, 0])
    if not isinstance(betas, list) or len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        return False
    return all(np.ndim(value) == 0 for key, value in group.items() if key != "betas")


def _is_whole_group(group: Settings) -> bool:
    of_the_kind = {"betas", "eps"} if "betas" in group else {"momentum", "dampening", "nesterov"}
    return _suits_a_formula(group) and group.keys() >= {"lr", "weight_decay", "decoupled", *of_the_kind}
