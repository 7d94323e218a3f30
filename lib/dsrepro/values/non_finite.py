"""Says where a run's numbers first stop being finite, and puts that into words.

Such a run never agrees. A NaN spreads to the other ranks within a step, so each rank's results give
candidates, and `earliest` picks the one nearest to the source. An fp16 overflow that the loss scaler cures by
skipping the step is ordinary, and is no candidate.

`first_in_results` searches the results of our own loop, and `non_finite_steps` one rank's recorded steps.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dsrepro.contract.recording import Step, Trace
from dsrepro.contract.results import RankResult, StepRow
from dsrepro.contract.witness import WitnessPasses
from dsrepro.system.wording import rounded

_MOST_STEPS_SHOWN = 3
# An overflow within a module can come out of it as NaN, as it does from a softmax.
_IN_FP16 = {
    "infinite": "The value is infinite in fp16, whose range ends at 65,504. Try bf16 or fp32.",
    "nan": "That module computes in fp16, whose range ends at 65,504. That may be why: try bf16 or fp32.",
}

OPTIMIZER_STATE = "optimizer's state"
# Each quantity that can stop being finite, with the pass that makes it. They are in the order of a step, and
# the held-out data is scored after it.
QUANTITIES = {
    "loss": "forward",
    "gradient": "backward",
    "update": "update",
    OPTIMIZER_STATE: "update",
    "buffer": "forward",
    "evaluation loss": "forward",
}


@dataclass(frozen=True)
class NonFinite:
    """A NaN or an infinity in a run."""

    step: int
    quantity: str
    """One of `TRACED_QUANTITIES`."""
    rank: int | None = None
    trace: Trace | None = field(default=None, repr=False, compare=False)
    """Where the recorder saw it appear among the modules, if it did."""
    loss_scale: float = 1.0

    @property
    def module(self) -> str | None:
        return self.trace["module"] if self.trace else None

    @property
    def pass_name(self) -> str:
        """The pass in which it appears. A trace may put that earlier than the quantity that showed it."""
        return QUANTITIES[self.trace["quantity"] if self.trace else self.quantity]

    @property
    def loss_scale_can_help(self) -> bool:
        """A loss scale acts on the backward pass alone, and can only be lowered to 1."""
        return self.pass_name == "backward" and self.loss_scale > 1

    def to_dict(self) -> dict[str, Any]:
        by_step = self.trace["by_step"] if self.trace else []
        by_module = self.trace["by_module"] if self.trace else []
        return {
            "step": self.step,
            "module": self.module,
            "pass": self.pass_name,
            "rank": self.rank,
            "growth": [{"step": step, "largest": peak} for step, peak in by_step if math.isfinite(peak)],
            "upstream": [
                {"module": name, "largest": peak} for name, peak in by_module if math.isfinite(peak)
            ],
            "loss_scale_can_help": self.loss_scale_can_help,
        }

    def explanation(self, subject: str = "It") -> str:
        """Says where it appears, what led up to it, and whether a loss scale can help. That needs a trace."""
        if not self.trace:
            return ""
        sentences = [
            self._where_it_appears(self.trace, subject),
            _what_led_up_to_it(self.trace),
            *self._advice(self.trace),
        ]
        return " ".join(sentence for sentence in sentences if sentence)

    def _where_it_appears(self, trace: Trace, subject: str) -> str | None:
        module = self.module
        rank = self.rank
        is_forward = self.pass_name == "forward"
        if module and trace["is_given"]:
            source = "with the data, or from the script's own code" if is_forward else "from the loss"
            return f"On rank {rank} it comes to {module} {source}."

        # To keep a fast step fast, `watch` may have traced only the forward pass of the outer modules.
        if trace.get("is_outline") and self.pass_name == "backward":
            return f"{subject} shows in the backward pass on rank {rank}, which was not traced in that step."
        if trace.get("is_outline") and is_forward:
            where = f"the output of {module}" if module else "the loss"
            return (
                f"{subject} first shows in {where}, on rank {rank}. "
                "Only outer modules were traced in that step."
            )

        if module:
            part = "update" if self.pass_name == "update" else f"{self.pass_name} pass"
            return f"{subject} arises in the {part} of {module}, on rank {rank}."
        if is_forward:
            return f"On rank {rank} every module's output is finite, so it arises in the loss."
        return None

    def _advice(self, trace: Trace) -> list[str]:
        if self.loss_scale_can_help:
            return [f"A loss scale below {self.loss_scale:g} may help."]
        if self.pass_name == "backward":
            reason = "the backward pass is lost under a scale of 1"
        else:
            reason = "it acts only on the backward pass"
        sentences = [f"No loss scale can help, as {reason}."]
        if "in_fp16" in trace:
            sentences.append(_IN_FP16[trace["in_fp16"]])
        return sentences

    def __str__(self) -> str:
        article = "a" if self.quantity == "buffer" else "the"
        return f"at step {self.step} {article} {self.quantity} is NaN or infinite"

    def beside(self, plain: "NonFinite | None") -> str:
        """Words it together with what a run of plain PyTorch does."""
        if plain is None:
            return f"{self}, while plain PyTorch stays finite"
        when = "" if plain.step == self.step else f" at step {plain.step}"
        return f"{self}, and plain PyTorch does the same{when}"


def _what_led_up_to_it(trace: Trace) -> str | None:
    """Gives the module's largest values in the steps before, or else the largest in the modules before it."""
    if by_step := trace["by_step"][-_MOST_STEPS_SHOWN:]:
        values = ", ".join(f"{_format_magnitude(peak)} at step {step}" for step, peak in by_step)
        return f"The largest value there was {values}."
    if trace["by_module"]:
        module, peak = max(trace["by_module"], key=lambda name_and_peak: name_and_peak[1])
        return f"Just before it, the largest value is {_format_magnitude(peak)}, in {module}."
    return None


def _format_magnitude(value: float) -> str:
    return rounded(value, 3) if 1e-3 <= value < 1e7 else f"{value:.2g}"


def first_in_results(raw: list[RankResult]) -> NonFinite | None:
    """Finds the first NaN or infinity in the results of a run's ranks."""
    candidates = list(_in_recordings(raw))
    for result in raw:
        candidates.extend(_in_logged_values(result))
    return earliest(candidates)


def first_in_reference(raw: list[RankResult]) -> NonFinite | None:
    """Does the same for the reference, which took each witnessed step from the engine's weights."""
    for step, passes in _witnessed_passes(raw):
        if passes["non_finite"]:
            return NonFinite(step, passes["non_finite"])
    return None


def earliest(found: list[NonFinite]) -> NonFinite | None:
    """Picks the first by step and then by quantity.

    Within those, a rank that can name a module and what led up to it comes first. The other ranks have only
    caught it from that one, through a reduction or a pipeline.
    """

    def order(candidate: NonFinite) -> tuple[int, int, bool, bool]:
        trace = candidate.trace
        is_traced = bool(trace and (trace["by_module"] or trace["by_step"] or trace["is_given"]))
        place_in_step = list(QUANTITIES).index(candidate.quantity)
        return candidate.step, place_in_step, not candidate.module, not is_traced

    return min(found, key=order, default=None)


def non_finite_steps(
    rank: int, rows: Iterable[Step], incurable: Collection[int] = (), omitted: Collection[int] = ()
) -> Iterator[NonFinite]:
    """Yields each of one rank's recorded steps that was not finite.

    A skipped step counts only if no lower loss scale could cure it: the scale is already 1, or the step is
    among the `incurable`. The `omitted` steps never came to an update, so their skip is no overflow.
    """
    for row in rows:
        step = row["step"]
        has_overflowed = row["skipped"] and step not in omitted
        if row["non_finite"]:
            yield NonFinite(step, row["non_finite"], rank, row["trace"], row["loss_scale"])
        elif has_overflowed and (step in incurable or row["loss_scale"] <= 1):
            yield NonFinite(step, "gradient", rank, row["trace"])
        elif "spoilt_state" in row and not row["spoilt_state"]["is_finite"]:
            yield NonFinite(step, OPTIMIZER_STATE, rank)


def _in_recordings(raw: list[RankResult]) -> Iterator[NonFinite]:
    """Searches the ranks' recordings, which only a replayed run has."""
    incurable = {step for step, passes in _witnessed_passes(raw) if passes["gradient_is_lost"]}
    omitted = set()
    for result in raw:
        for step, row in enumerate(result.get("steps", []), 1):
            if "omitted" in row:
                omitted.add(step)
    for rank, result in enumerate(raw):
        if "recording" in result:
            yield from non_finite_steps(rank, result["recording"]["steps"], incurable, omitted)


def _witnessed_passes(raw: list[RankResult]) -> Iterator[tuple[int, WitnessPasses]]:
    """Yields each step whose passes the witness repeated, with what came of them."""
    if not raw or "witnessed" not in raw[0]:
        return
    for step, row in enumerate(raw[0]["witnessed"]["steps"], 1):
        if row["backward"]:
            yield step, row["backward"]


def _in_logged_values(result: RankResult) -> Iterator[NonFinite]:
    """Searches the losses and norms that a rank logs in every run, recorded or not."""
    for step, row in enumerate(result.get("steps", []), 1):
        if not all(map(math.isfinite, row["losses"])):
            yield NonFinite(step, "loss")
        elif _has_non_finite_gradient(row):
            yield NonFinite(step, "gradient")
    for evaluation in result.get("evaluations", []):
        if not math.isfinite(evaluation["loss"]):
            yield NonFinite(evaluation["step"], "evaluation loss")


def _has_non_finite_gradient(row: StepRow) -> bool:
    if row["skipped"]:
        # Above a loss scale of 1 this is an ordinary overflow.
        return row.get("loss_scale", math.inf) <= 1 and "omitted" not in row
    return not math.isfinite(row["grad_norm"] or 0)
