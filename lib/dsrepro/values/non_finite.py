"""Where a run's numbers stop being finite."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dsrepro.contract.recording import Step, Trace
from dsrepro.contract.witness import Expected, WitnessPasses
from dsrepro.system.wording import rounded

MOST_STEPS_TOLD = 3
# An overflow within a module can come out of it as NaN, as it does from a softmax.
_IN_FP16 = {
    "infinite": "The value is infinite in fp16, whose range ends at 65,504. Try bf16 or fp32.",
    "nan": "That module computes in fp16, whose range ends at 65,504. That may be why: try bf16 or fp32.",
}

STATE = "optimizer's state"
# In the order of a step. The held-out data is scored after it.
QUANTITIES = {
    "loss": "forward",
    "gradient": "backward",
    "update": "update",
    STATE: "update",
    "buffer": "forward",
    "evaluation loss": "forward",
}


@dataclass(frozen=True)
class NonFinite:
    step: int
    quantity: str
    rank: int | None = None
    trace: Trace | None = field(default=None, repr=False, compare=False)
    loss_scale: float = 1.0

    @property
    def module(self) -> str | None:
        return self.trace and self.trace["module"]

    @property
    def pass_name(self) -> str:
        return QUANTITIES[self.trace["quantity"] if self.trace else self.quantity]

    @property
    def loss_scale_can_help(self) -> bool:
        """It acts on the backward pass alone, and can only be lowered to 1."""
        return self.pass_name == "backward" and self.loss_scale > 1

    def to_dict(self) -> dict[str, Any]:
        by_step, by_module = (self.trace["by_step"], self.trace["by_module"]) if self.trace else ([], [])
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

    def story(self, subject: str = "It") -> str:
        """Sentences on where it is born, what led up to it, and whether a loss scale can help."""
        if not (trace := self.trace):
            return ""
        module, name = self.module, self.pass_name
        if module and trace["is_given"]:
            source = "with the data, or from the script's own code" if name == "forward" else "from the loss"
            said = [f"On rank {self.rank} it comes to {module} {source}."]
        elif trace.get("is_outline") and name != "update":
            said = [_in_outline(subject, module, name, self.rank)]
        elif module:
            part = "update" if name == "update" else f"{name} pass"
            said = [f"{subject} is born in the {part} of {module}, on rank {self.rank}."]
        else:
            said = (
                [f"On rank {self.rank} every module's output is finite, so it is born in the loss."]
                if name == "forward"
                else []
            )
        if by_step := trace["by_step"][-MOST_STEPS_TOLD:]:
            values = ", ".join(f"{_size(peak)} at step {step}" for step, peak in by_step)
            said.append(f"The largest value there was {values}.")
        elif trace["by_module"]:
            before, peak = max(trace["by_module"], key=lambda each: each[1])
            said.append(f"Just before it, the largest value is {_size(peak)}, in {before}.")
        if self.loss_scale_can_help:
            return " ".join([*said, f"A loss scale below {self.loss_scale:g} may help."])
        why = (
            "the backward pass is lost under a scale of 1"
            if name == "backward"
            else "it acts only on the backward pass"
        )
        said.append(f"No loss scale can help, as {why}.")
        if "in_fp16" in trace:
            said.append(_IN_FP16[trace["in_fp16"]])
        return " ".join(said)

    def __str__(self) -> str:
        article = "a" if self.quantity == "buffer" else "the"
        return f"at step {self.step} {article} {self.quantity} is NaN or infinite"

    def beside(self, plain: "NonFinite | None") -> str:
        """With what a run of plain PyTorch does."""
        if plain is None:
            return f"{self}, while plain PyTorch stays finite"
        when = "" if plain.step == self.step else f" at step {plain.step}"
        return f"{self}, and plain PyTorch does the same{when}"


def first_in(raw: list[dict[str, Any]]) -> NonFinite | None:
    """From the results of a run's ranks. An fp16 overflow that a lower loss scale cures does not count."""
    return earliest([*_recorded(raw), *(each for rank in raw for each in _logged(rank))])


def earliest(found: list[NonFinite]) -> NonFinite | None:
    """Other ranks only catch it, through a reduction or a pipeline, so where it is born comes first."""

    def order(each: NonFinite) -> tuple[int, int, bool, bool]:
        trace = each.trace
        is_traced = bool(trace and (trace["by_module"] or trace["by_step"] or trace["is_given"]))
        return each.step, list(QUANTITIES).index(each.quantity), not each.module, not is_traced

    return min(found, key=order, default=None)


def _in_outline(subject: str, module: str | None, pass_name: str, rank: int | None) -> str:
    if pass_name == "backward":
        return f"{subject} shows in the backward pass on rank {rank}, which was not traced in that step."
    where = f"the output of {module}" if module else "the loss"
    return f"{subject} first shows in {where}, on rank {rank}. Only outer modules were traced in that step."


def _size(value: float) -> str:
    return rounded(value, 3) if 1e-3 <= value < 1e7 else f"{value:.2g}"


def first_in_reference(raw: list[dict[str, Any]]) -> NonFinite | None:
    """The same for the reference, which took each witnessed step from the engine's weights."""
    return next(
        (NonFinite(step, row["non_finite"]) for step, row in _witnessed(raw) if row["non_finite"]), None
    )


def in_steps(
    rank: int, rows: Iterable[Step], incurable: Collection[int] = (), omitted: Collection[int] = ()
) -> Iterator[NonFinite]:
    """No lower loss scale cures the `incurable` steps, and the `omitted` ones never came to an update."""
    for row in rows:
        has_overflowed = row["skipped"] and row["step"] not in omitted
        if row["non_finite"]:
            yield NonFinite(row["step"], row["non_finite"], rank, row["trace"], row["loss_scale"])
        elif has_overflowed and (row["step"] in incurable or row["loss_scale"] <= 1):
            yield NonFinite(row["step"], "gradient", rank, row["trace"])
        elif "spoilt_state" in row and not row["spoilt_state"]["is_finite"]:
            yield NonFinite(row["step"], STATE, rank)


def _recorded(raw: list[dict[str, Any]]) -> Iterator[NonFinite]:
    incurable = {step for step, backward in _witnessed(raw) if backward["gradient_is_lost"]}
    omitted = {step for each in raw for step, row in enumerate(each.get("steps", []), 1) if "omitted" in row}
    for rank, own in enumerate(raw):
        if "recording" in own:
            yield from in_steps(rank, own["recording"]["steps"], incurable, omitted)


def _witnessed(raw: list[dict[str, Any]]) -> Iterator[tuple[int, WitnessPasses]]:
    steps: list[Expected] = raw[0]["witnessed"]["steps"] if raw and "witnessed" in raw[0] else []
    return ((step, row["backward"]) for step, row in enumerate(steps, 1) if row["backward"])


def _logged(rank: dict[str, Any]) -> Iterator[NonFinite]:
    for step, row in enumerate(rank.get("steps", []), 1):
        if not all(map(math.isfinite, row["losses"])):
            yield NonFinite(step, "loss")
        elif _gradient_is_lost(row):
            yield NonFinite(step, "gradient")
    for row in rank.get("evaluations", []):
        if not math.isfinite(row["loss"]):
            yield NonFinite(row["step"], "evaluation loss")


def _gradient_is_lost(row: dict[str, Any]) -> bool:
    if row["skipped"]:
        return row.get("loss_scale", math.inf) <= 1 and "omitted" not in row
    return not math.isfinite(row["grad_norm"] or 0)
