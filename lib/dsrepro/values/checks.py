"""What does a verdict rest on?

A `Finding` on one run lists every check as a `Check`, including those that were not made, so that an
agreement cannot claim more than was looked at. It also holds how each rank ended and, if the run differs,
where it first leaves the reference. `analysis/judge/verdict.py` fills these in.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

import pandas as pd

from dsrepro.contract.arithmetic import AGREES_UP_TO

# A finding lists its checks in this order.
CheckName = Literal[
    "loading",
    "data",
    "forward",
    "gradient",
    "update",
    "replicas",
    "collectives",
    "streams",
    "saving",
    "ending",
]
CHECK_NAMES: tuple[CheckName, ...] = get_args(CheckName)


class CheckWords(NamedTuple):
    looks_at: str
    """A report's first screen says this in place of the name, which its reader does not know."""
    question: str


CHECK_WORDS: dict[CheckName, CheckWords] = {
    "loading": CheckWords("loading", "Did the weights and optimizer state that were loaded arrive?"),
    "data": CheckWords("data sharding", "Do the ranks read different samples?"),
    "forward": CheckWords(
        "the forward pass", "Does the model compute the right loss from the current weights?"
    ),
    "gradient": CheckWords("gradients", "Is the gradient the mean over the batch, clipped as asked?"),
    "update": CheckWords("updates", "Is the update the optimizer's formula, at the right learning rate?"),
    "replicas": CheckWords("weights across ranks", "Do the ranks still hold the same weights?"),
    "collectives": CheckWords("collectives", "Do the ranks issue the same collectives, in the same order?"),
    "streams": CheckWords("CUDA streams", "Is each use of a buffer on two CUDA streams put in order?"),
    "saving": CheckWords("saving", "Does what was saved hold the trained weights?"),
    "ending": CheckWords("shutdown", "Did each rank get to its end?"),
}
CheckResult = Literal["passed", "failed", "not_run"]
# Each result as a table shows it.
RESULTS: dict[CheckResult, str] = {"passed": "passed", "failed": "failed", "not_run": "not run"}
HowRankEnded = Literal["finished", "stopped", "raised", "failed", "aborted", "stalled", "killed", "unknown"]
GRADIENT_OR_CLIPPING = "reduced gradient or clipping"
"""The quantity of a `Divergence` in a clipped gradient, until it is known which of the two is wrong."""


@dataclass(frozen=True)
class Check:
    """What came of one of the checks for one run."""

    name: CheckName
    result: CheckResult
    scope: str
    """This says in which steps and on what share of the elements it was made, or why it was not."""


def with_check(checks: list[Check], check: Check) -> list[Check]:
    """Returns `checks` with `check` in place of the one that has its name. It never adds one."""
    return [check if listed.name == check.name else listed for listed in checks]


@dataclass(frozen=True)
class RankEnding:
    """How one rank's process ended, and where it was if it did not get to its end."""

    rank: int
    how: HowRankEnded
    """A rank is `stopped` by its user, has `failed` if it asked for an exit code, and `aborted` by itself."""
    step: int | None
    """This is its last whole step."""
    error: str | None = None
    """This is the class of what it raised, or the signal."""
    collective: str | None = None
    """This is the last collective that it issued, if it did not get to its end."""
    calls: list[str] = field(default_factory=list)
    """These are the functions that it was in as it stalled, raised or issued that, outermost first."""
    collective_kind: str | None = field(default=None, repr=False)
    """This is the kind of `collective` alone, such as "all_reduce". Older recordings lack it."""

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("rank", "how", "step", "error", "collective", "calls")}


@dataclass(frozen=True, eq=False)
class Divergence:
    """The step, quantity and tensor in which a run first leaves the reference."""

    step: int
    quantity: str
    tensor: str | None
    """This is the tensor that is furthest off, or None for a quantity that belongs to no tensor."""
    ranks_agree: bool | None
    """Whether the ranks agree with each other in that step. It is None if no two hold the same thing."""
    ranks: str
    """This says the same in a sentence."""
    units: pd.DataFrame = field(repr=False)
    """The largest error in units of rounding, with a row for each tensor and a column for each step.

    A quantity that belongs to no tensor has a row of its own, with its name in brackets, as in "(loss)".
    """

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("step", "quantity", "tensor", "ranks_agree")}

    def shown(self, most_rows: int) -> pd.DataFrame:
        """Returns the rows of `units` that are furthest off in the first wrong step, in their order.

        A quantity's own row is left out if it stays within rounding in every step.
        """
        is_quantity = self.units.index.str.startswith("(")
        is_within_rounding = self.units.max(axis=1) <= AGREES_UP_TO
        units = self.units[~(is_quantity & is_within_rounding)]
        worst_first = units.sort_values(self.step, ascending=False, kind="stable")
        return units[units.index.isin(worst_first.index[:most_rows])]

    def __str__(self) -> str:
        where = f", most in {self.tensor}" if self.tensor else ""
        return f"Step {self.step}, in the {self.quantity}{where}. {self.ranks}".strip()
