"""Whether one line of a recording is within the limits, and fits its rank's header.

The judge relies on this, so an error that it raises later is its own and not the recording's.
"""

import numpy as np

from dsrepro.contract.grid import FEWEST_UNTHINNED, MOST_BLOCKS, MOST_PICKS, WIDEST_ROW, Grid
from dsrepro.contract.memory import KINDS, PHASES, Gathered, StepMemory
from dsrepro.contract.recording import (
    MOST_MICRO_BATCHES,
    MOST_PLACES,
    NO_GROUP,
    OUTPUT_SUMS,
    Detail,
    Header,
    ScriptStep,
    Settings,
    State,
    Step,
    TimeUse,
    unpack,
)
from dsrepro.contract.weights import PICKS, Picked, Saved
from dsrepro.values.run import MAX_RANKS

MOST_TENSORS = 100_000
LARGEST_NUMBER = 1 << 40
LONGEST_TEXT = 400
MOST_MOMENTS = 100_000
_ENGINES = ("deepspeed", "ddp", "fsdp", "pytorch")


def is_sound_header(header: Header, rank: int) -> bool:
    script = header["script"]
    if not script or header["loop"] or header["engine"] not in _ENGINES:
        return False
    sizes = header["sizes"]
    resolution = header["resolution"]
    texts = [
        *sizes,
        *script["provenance"].values(),
        *script["patches"].values(),
        *map(str, header["settings"].values()),
    ]
    return (
        header["rank"] == rank < header["ranks"] <= MAX_RANKS
        and all(0 <= header[key] < header["ranks"] for key in ("data_rank", "stage"))
        and 0 < len(sizes) == len(script["asked_of"]) <= MOST_TENSORS
        and list(sizes) == list(header["types"])
        and all(0 < size <= LARGEST_NUMBER for size in sizes.values())
        and 0 < resolution["blocks"] <= MOST_BLOCKS
        and 0 < resolution["picks"] <= MOST_PICKS
        and 0 < resolution["widest_row"] <= WIDEST_ROW
        and resolution.get("read", 1) > 0
        and len(header["segments"]) <= 2 * len(sizes)
        and all(
            0 <= each["start"] < each["start"] + each["length"] <= sizes.get(each["name"], 0)
            for each in header["segments"]
        )
        and all(NO_GROUP <= each < len(script["asked"]) for each in script["asked_of"])
        and all(isinstance(each, str | int) for each in header["settings"].values())
        and 0 <= script["early_steps"] < LARGEST_NUMBER
        and (not header["has_formula"] or all(map(_suits_a_formula, script["asked"])))
        and (not header.get("torch_optimizer") or all(map(_has_sound_betas, script["asked"])))
        and max(map(len, texts)) <= LONGEST_TEXT
    )


def is_sound_memory(stretch: StepMemory) -> bool:
    lines = [*(line for peak in stretch["peaks"] for line in peak["lines"]), *(stretch["change"] or [])]
    sizes = [span[key] for span in stretch["spans"] for key in ("device_peak", "host_peak")]
    gathered = stretch.get("gathered", [])
    return (
        0 < len(stretch["spans"]) <= 2 * len(PHASES)
        and max(len(lines), len(stretch["timeline"])) <= MOST_MOMENTS
        and all(len(moment["device"]) == len(KINDS) for moment in stretch["timeline"])
        and all(len(line["file"] + line["function"]) <= 2 * LONGEST_TEXT for line in lines)
        and all(abs(size) < 1 << 60 for size in [*sizes, *(line["bytes"] for line in lines)])
        and all(map(_is_sound_gathered, gathered))
    )


def _is_sound_gathered(gathered: Gathered) -> bool:
    sizes = (gathered["bytes"], gathered["model_bytes"], gathered["explained_bytes"])
    return all(0 < size < 1 << 60 for size in sizes) and len(" ".join(gathered["calls"])) <= LONGEST_TEXT


def is_sound_time(row: TimeUse) -> bool:
    return (
        0 <= row["steps"] < LARGEST_NUMBER
        and len(row["seconds"]) <= MOST_PLACES
        and all(len(place) <= LONGEST_TEXT for place in row["seconds"])
    )


def is_sound_picked(picked: Picked) -> bool:
    return 0 <= picked["first"] <= PICKS - len(unpack(picked["values"]))


def is_sound_save(row: Saved) -> bool:
    return all(is_sound_picked(each["picked"]) for each in row["tensors"].values() if each["picked"])


class StepCheck:
    """Knows from a rank's header how many numbers each part of its steps must hold."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._grid = Grid(header["sizes"], header["resolution"])
        self._segments = len(header["segments"])
        self._own_picks = sum(len(self._grid.picks_in(each)) for each in header["segments"])
        self._model_picks = sum(map(len, self._grid.picks.values()))
        self._last: Step | None = None
        self._groups = 0

    def is_sound(self, row: Step) -> bool:
        """It must be given the steps in their order."""
        last = self._last
        self._last = row
        follows = row["step"] == (last["step"] if last else 0) + 1
        detail = row["detail"]
        has_state_before = detail and (detail["before"] or (follows and last and last["detail"]))
        return bool(
            (follows or (last and FEWEST_UNTHINNED - 1 <= last["step"] < row["step"] < 2**31))
            and 0 <= (row["updates"] or 0) < row["step"]
            and row["loss_scale"] >= 0
            and row["script"]
            and _is_sound_script(row["script"])
            and (not detail or (has_state_before and self._fits(detail)))
        )

    def _fits(self, detail: Detail) -> bool:
        counts = detail["counts"]
        # A script may add a group later, but each tensor's must be there from the first step.
        self._groups = self._groups or len(detail["groups"])
        return (
            self._has_sound_terms(detail)
            and self._has_sound_gradient(detail)
            and all(self._is_sound_state(each) for each in (detail["before"], detail["after"]) if each)
            and (
                counts is None
                or (len(counts) == self._segments and all(abs(n) < LARGEST_NUMBER for n in counts))
            )
            and 0 < self._groups <= len(detail["groups"])
            and all(np.ndim(group.get("lr", 0)) == 0 for group in detail["groups"])
            and (not self._header["has_formula"] or all(map(_is_whole_group, detail["groups"])))
            and (not self._header.get("torch_optimizer") or all(map(_has_sound_betas, detail["groups"])))
        )

    def _has_sound_terms(self, detail: Detail) -> bool:
        return bool(detail["terms"]) and all(
            term["rank"] == self._header["data_rank"]
            and _holds(term["sketch"], self._grid.length)
            and _holds(term["norms"], len(self._grid.sizes))
            and term["micros"]
            and 0 <= min(term["micros"]) <= max(term["micros"]) < MOST_MICRO_BATCHES
            for term in detail["terms"]
        )

    def _has_sound_gradient(self, detail: Detail) -> bool:
        given = detail["given"]
        return not given or (
            _holds(given["sketch"], self._grid.length)
            and _holds(given["norms"], self._segments)
            and _holds(given["picks"], 0, self._own_picks)
            and _holds(given["change"], 0, 2 * self._segments)
            and len(given["groups"]) == self._segments
            and all(NO_GROUP <= each < self._groups for each in given["groups"])
        )

    def _is_sound_state(self, state: State) -> bool:
        return (
            all(_holds(picks, 0, self._own_picks) for picks in state["picks"].values())
            and _holds(state["totals"], 0, 2 * self._segments)
            and _holds(state["model_picks"], 0, self._model_picks)
            and _holds(state["model_totals"], 0, 2 * len(self._grid.sizes))
            and not any(_holds(each["sketch"], 0) for each in state["buffers"].values())
        )


def _is_sound_script(step: ScriptStep) -> bool:
    passes = step["passes"]
    return (
        0 <= step["micro_batches"] <= MOST_MICRO_BATCHES
        and 0 <= step["hits"] <= step["scored"] < LARGEST_NUMBER
        and (not passes or 0 <= passes["batch"] < 2**31)
        and (not passes or all(_holds(each["sums"], OUTPUT_SUMS + 2) for each in passes["outputs"].values()))
    )


def _holds(packed: str, *counts: int) -> bool:
    """Text that is no array raises a ValueError."""
    return len(unpack(packed)) in counts


def _has_sound_betas(group: Settings) -> bool:
    betas = group.get("betas", [0, 0])
    return isinstance(betas, list) and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)


def _suits_a_formula(group: Settings) -> bool:
    """Adam has two betas, and each other setting of Adam and SGD is one number."""
    return _has_sound_betas(group) and all(
        np.ndim(value) == 0 for key, value in group.items() if key != "betas"
    )


def _is_whole_group(group: Settings) -> bool:
    of_the_kind = {"betas", "eps"} if "betas" in group else {"momentum", "dampening", "nesterov"}
    return _suits_a_formula(group) and group.keys() >= {"lr", "weight_decay", "decoupled", *of_the_kind}
