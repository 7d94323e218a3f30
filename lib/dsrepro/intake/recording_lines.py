"""Is one line of a recording within the limits, and does it fit its rank's header?

`recordings.py` asks this of each line, after pydantic has checked its types. The tests here are of what types
cannot say: that sizes are bounded, that indices are in range, and that each packed array is as long as the
header implies. The judge relies on them, so an error that it raises later is its own and not the recording's.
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
    Resolution,
    Script,
    ScriptStep,
    Settings,
    State,
    Step,
    TimeUse,
    unpack,
)
from dsrepro.contract.weights import SAVED_PICKS, Picked, Saved
from dsrepro.values.run import MAX_RANKS

_MOST_TENSORS = 100_000
_LARGEST_NUMBER = 1 << 40
LONGEST_TEXT = 400
_MOST_MOMENTS = 100_000
_ENGINES = ("deepspeed", "ddp", "fsdp", "pytorch")


def is_sound_header(header: Header, rank: int) -> bool:
    """Whether this is the header of a watched script, written by `rank`, and agrees with itself."""
    script = header["script"]
    if not script or header["loop"] or header["engine"] not in _ENGINES:
        return False
    texts = [
        *header["sizes"],
        *script["provenance"].values(),
        *script["patches"].values(),
        *map(str, header["settings"].values()),
    ]
    return (
        header["rank"] == rank < header["ranks"] <= MAX_RANKS
        and all(0 <= header[key] < header["ranks"] for key in ("data_rank", "stage"))
        and _has_sound_tensors(header, script)
        and _is_sound_resolution(header["resolution"])
        and all(isinstance(value, str | int) for value in header["settings"].values())
        and 0 <= script["early_steps"] < _LARGEST_NUMBER
        and (not header["has_formula"] or all(map(_suits_a_formula, script["asked"])))
        and (not header.get("torch_optimizer") or all(map(_has_sound_betas, script["asked"])))
        and max(map(len, texts)) <= LONGEST_TEXT
    )


def _has_sound_tensors(header: Header, script: Script) -> bool:
    """Each tensor needs a size, a type and a parameter group, and each segment must lie inside its tensor."""
    sizes = header["sizes"]
    return (
        0 < len(sizes) == len(script["asked_of"]) <= _MOST_TENSORS
        and list(sizes) == list(header["types"])
        and all(0 < size <= _LARGEST_NUMBER for size in sizes.values())
        and len(header["segments"]) <= 2 * len(sizes)
        and all(
            0 <= segment["start"] < segment["start"] + segment["length"] <= sizes.get(segment["name"], 0)
            for segment in header["segments"]
        )
        and all(NO_GROUP <= group < len(script["asked"]) for group in script["asked_of"])
    )


def _is_sound_resolution(resolution: Resolution) -> bool:
    return (
        0 < resolution["blocks"] <= MOST_BLOCKS
        and 0 < resolution["picks"] <= MOST_PICKS
        and 0 < resolution["widest_row"] <= WIDEST_ROW
        and resolution.get("read", 1) > 0
    )


def is_sound_memory(memory: StepMemory) -> bool:
    # These are lines of source, each with the bytes that are charged to it.
    lines = [line for peak in memory["peaks"] for line in peak["lines"]]
    lines += memory["change"] or []
    sizes = [span[key] for span in memory["spans"] for key in ("device_peak", "host_peak")]
    gathered = memory.get("gathered", [])
    return (
        0 < len(memory["spans"]) <= 2 * len(PHASES)
        and max(len(lines), len(memory["timeline"])) <= _MOST_MOMENTS
        and all(len(moment["device"]) == len(KINDS) for moment in memory["timeline"])
        and all(len(line["file"] + line["function"]) <= 2 * LONGEST_TEXT for line in lines)
        and all(abs(size) < 1 << 60 for size in [*sizes, *(line["bytes"] for line in lines)])
        and all(map(_is_sound_gathered, gathered))
    )


def _is_sound_gathered(gathered: Gathered) -> bool:
    sizes = (gathered["bytes"], gathered["model_bytes"], gathered["explained_bytes"])
    return all(0 < size < 1 << 60 for size in sizes) and len(" ".join(gathered["calls"])) <= LONGEST_TEXT


def is_sound_time(row: TimeUse) -> bool:
    return (
        0 <= row["steps"] < _LARGEST_NUMBER
        and len(row["seconds"]) <= MOST_PLACES
        and all(len(place) <= LONGEST_TEXT for place in row["seconds"])
    )


def is_sound_picked(picked: Picked) -> bool:
    """Whether the values, counted from `first`, stay within a tensor's picks."""
    return 0 <= picked["first"] <= SAVED_PICKS - len(unpack(picked["values"]))


def is_sound_save(row: Saved) -> bool:
    return all(is_sound_picked(tensor["picked"]) for tensor in row["tensors"].values() if tensor["picked"])


class StepCheck:
    """Knows from a rank's header how many numbers each part of its steps must hold."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._grid = Grid(header["sizes"], header["resolution"])
        self._segments = len(header["segments"])
        self._rank_picks = sum(len(self._grid.picks_in(segment)) for segment in header["segments"])
        self._model_picks = sum(map(len, self._grid.picks.values()))
        self._last: Step | None = None
        self._groups = 0

    def is_sound(self, row: Step) -> bool:
        """Call this with the steps in their order."""
        last = self._last
        self._last = row
        follows = row["step"] == (last["step"] if last else 0) + 1
        # A long run keeps only some of its later steps.
        is_after_gap = last and FEWEST_UNTHINNED - 1 <= last["step"] < row["step"] < 2**31
        # A detailed step starts from a state of its own, or from that after the step before.
        detail = row["detail"]
        has_state_before = detail and (detail["before"] or (follows and last and last["detail"]))
        return bool(
            (follows or is_after_gap)
            and 0 <= (row["updates"] or 0) < row["step"]
            and row["loss_scale"] >= 0
            and row["script"]
            and _is_sound_script(row["script"])
            and (not detail or (has_state_before and self._is_sound_detail(detail)))
        )

    def _is_sound_detail(self, detail: Detail) -> bool:
        counts = detail["counts"]
        # A script may add a group later, but each tensor's must be there from the first step.
        self._groups = self._groups or len(detail["groups"])
        return (
            self._has_sound_terms(detail)
            and self._has_sound_gradient(detail)
            and all(self._is_sound_state(state) for state in (detail["before"], detail["after"]) if state)
            and (
                counts is None
                or (len(counts) == self._segments and all(abs(count) < _LARGEST_NUMBER for count in counts))
            )
            and 0 < self._groups <= len(detail["groups"])
            and all(np.ndim(group.get("lr", 0)) == 0 for group in detail["groups"])
            and (not self._header["has_formula"] or all(map(_is_whole_group, detail["groups"])))
            and (not self._header.get("torch_optimizer") or all(map(_has_sound_betas, detail["groups"])))
        )

    def _has_sound_terms(self, detail: Detail) -> bool:
        return bool(detail["terms"]) and all(
            term["rank"] == self._header["data_rank"]
            and _has_length(term["sketch"], self._grid.length)
            and _has_length(term["norms"], len(self._grid.sizes))
            and term["micros"]
            and 0 <= min(term["micros"]) <= max(term["micros"]) < MOST_MICRO_BATCHES
            for term in detail["terms"]
        )

    def _has_sound_gradient(self, detail: Detail) -> bool:
        given = detail["given"]
        return not given or (
            _has_length(given["sketch"], self._grid.length)
            and _has_length(given["norms"], self._segments)
            and _has_length(given["picks"], 0, self._rank_picks)
            and _has_length(given["change"], 0, 2 * self._segments)
            and len(given["groups"]) == self._segments
            and all(NO_GROUP <= group < self._groups for group in given["groups"])
        )

    def _is_sound_state(self, state: State) -> bool:
        return (
            all(_has_length(picks, 0, self._rank_picks) for picks in state["picks"].values())
            and _has_length(state["totals"], 0, 2 * self._segments)
            and _has_length(state["model_picks"], 0, self._model_picks)
            and _has_length(state["model_totals"], 0, 2 * len(self._grid.sizes))
            and not any(_has_length(buffer["sketch"], 0) for buffer in state["buffers"].values())
        )


def _is_sound_script(step: ScriptStep) -> bool:
    passes = step["passes"]
    return (
        0 <= step["micro_batches"] <= MOST_MICRO_BATCHES
        and 0 <= step["hits"] <= step["scored"] < _LARGEST_NUMBER
        and (not passes or 0 <= passes["batch"] < 2**31)
        and (
            not passes
            or all(_has_length(output["sums"], OUTPUT_SUMS + 2) for output in passes["outputs"].values())
        )
    )


def _has_length(packed: str, *counts: int) -> bool:
    """Whether the packed array has one of these lengths. Text that is no array raises a ValueError."""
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
    """Whether the group has every setting that the formula of Adam or of SGD reads."""
    optimizer_keys = {"betas", "eps"} if "betas" in group else {"momentum", "dampening", "nesterov"}
    return _suits_a_formula(group) and group.keys() >= {"lr", "weight_decay", "decoupled", *optimizer_keys}
