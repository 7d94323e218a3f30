"""Tells from a traceback's frames in which phase of training it was raised."""

import re
from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["start", "load", "save", "evaluation", "step", "backward", "forward"]
_FRAME = re.compile(r'(\.py)(?:", line \d{1,7},|:\d{1,7},?) in (?:\w{1,60}\.)?(\w{1,60})')
_RANK = re.compile(r"\[(?:rank|default)(\d{1,6})\]")
_OTHER_ERROR = re.compile(r"\w(?<!OutOfMemory)(?<!Runtime)(?<!Accelerator)(?:Error|Exception): ")
# The first that any frame matches decides, because phases nest: old releases take a step while they start,
# accelerate steps inside its `backward`, and checkpointing runs `forward` inside the backward pass.
_SIGNS: dict[Phase, re.Pattern[str]] = {
    "start": re.compile(
        r"deepspeed/__init__\.py initialize$| (?:from_pretrained|_configure_optimizer|_prepare_deepspeed"
        r"|_configure_distributed_model|initialize_optimizer_states|_setup_for_real_optimizer)$"
    ),
    "load": re.compile(r" (?:deepspeed_)?load_checkpoint$"),
    "save": re.compile(r" _?save_(?:checkpoint|model|16bit_model|pretrained)$"),
    "evaluation": re.compile(
        r" (?:_?evaluate|evaluation(?:_loop)?|prediction_step|validation_step|generate)$"
    ),
    "step": re.compile(r"(?:deepspeed/runtime|torch/optim)/\S+ step$| _take_model_step$"),
    "backward": re.compile(r" (?:backward|_engine_run_backward)$"),
    "forward": re.compile(r" (?:forward|compute_loss)$"),
}
# Without its top, a traceback of these two may lie inside another phase, unless it reaches this far out.
_OUTERMOST = re.compile(r"runtime/engine\.py (?:forward|step)$| (?:compute_loss|_take_model_step)$")
_IN_A_LIBRARY = re.compile(r"-packages[/\\]|[/\\]deepspeed[/\\]")
_FURTHEST, _MOST_RANKS = 40, 4096


@dataclass
class _Traceback:
    is_whole: bool
    last_line: int
    phases: set[Phase] = field(default_factory=set)
    function: str | None = None
    """This is the last frame's, if that is a library's."""


class Tracebacks:
    """Ranks print at once, so each prefix has its own."""

    def __init__(self) -> None:
        self.open: dict[str, _Traceback] = {}

    def feed(self, number: int, line: str) -> None:
        if "Traceback" in line:
            if len(self.open) > _MOST_RANKS:
                self.open.clear()
            self.open[_rank(line)] = _Traceback(is_whole=True, last_line=number)
        elif " in " in line and (frame := _FRAME.search(line, 0, 1000)):
            traceback = self._near(number, line) or _Traceback(is_whole=False, last_line=number)
            place = f"{line[: frame.end(1)][-60:]} {frame[2]}".replace("\\", "/")
            traceback.phases.update(phase for phase, sign in _SIGNS.items() if sign.search(place))
            traceback.is_whole |= bool(_OUTERMOST.search(place))
            traceback.last_line = number
            traceback.function = frame[2] if _IN_A_LIBRARY.search(line) else None
            self.open[_rank(line)] = traceback
        elif self.open and _is_another_error(line):
            self.open.pop(_rank(line), None)

    def last_function(self, number: int, line: str) -> str | None:
        traceback = self._near(number, line)
        return traceback.function if traceback else None

    def take_phase(self, number: int, line: str) -> Phase | None:
        """Of the traceback that ends on this line."""
        traceback = self._near(number, line)
        self.open.pop(_rank(line), None)
        if not traceback:
            return None
        phase = next((phase for phase in _SIGNS if phase in traceback.phases), None)
        return None if phase in ("forward", "step") and not traceback.is_whole else phase

    def _near(self, number: int, line: str) -> _Traceback | None:
        traceback = self.open.get(_rank(line))
        return traceback if traceback and number - traceback.last_line <= _FURTHEST else None


def _is_another_error(line: str) -> bool:
    return bool(_OTHER_ERROR.search(line, 0, 200)) or ("RuntimeError: " in line and " out" not in line)


def _rank(line: str) -> str:
    found = _RANK.search(line, 0, 100)
    return found[1] if found else ""
