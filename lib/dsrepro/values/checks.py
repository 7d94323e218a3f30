"""What a verdict rests on: the checks that were made or not, and how each rank ended."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import pandas as pd

from dsrepro.contract.arithmetic import AGREES_UP_TO

# MERGED: (was checks.py) What a verdict rests on: the checks that were made or not, and how each rank
# MERGED: ended.


Name = Literal[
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
NAMES: tuple[Name, ...] = get_args(Name)
QUESTIONS: dict[Name, str] = {
    "loading": "Did the weights and optimizer state that were loaded arrive?",
    "data": "Do the ranks read different samples?",
    "forward": "Does the model compute the right loss from the current weights?",
    "gradient": "Is the gradient the mean over the batch, clipped as asked?",
    "update": "Is the update the optimizer's formula, at the right learning rate?",
    "replicas": "Do the ranks still hold the same weights?",
    "collectives": "Do the ranks issue the same collectives, in the same order?",
    "streams": "Is each use of a buffer on two CUDA streams put in order?",
    "saving": "Does what was saved hold the trained weights?",
    "ending": "Did each rank get to its end?",
}
Result = Literal["passed", "failed", "not_run"]
RESULTS: dict[Result, str] = {"passed": "passed", "failed": "failed", "not_run": "not run"}
How = Literal["finished", "stopped", "raised", "failed", "aborted", "stalled", "killed", "unknown"]


@dataclass(frozen=True)
class Check:
    name: Name
    result: Result
    scope: str
    """This says in which steps and on what share of the elements it was made, or why it was not."""


@dataclass(frozen=True)
class RankEnding:
    rank: int
    how: How
    """A rank is `stopped` by its user, has `failed` if it asked for an exit code, and `aborted` by itself."""
    step: int | None
    """This is its last whole step."""
    error: str | None = None
    """This is the class of what it raised, or the signal."""
    collective: str | None = None
    """This is the last that it issued, if it did not get to its end."""
    calls: list[str] = field(default_factory=list)
    """These are the functions that it was in as it stalled, raised or issued that, outermost first."""


def with_check(checks: list[Check], check: Check) -> list[Check]:
    """It takes the place of the one with its name."""
    return [check if each.name == check.name else each for each in checks]


# MERGED: (was divergence.py) Where a run first leaves the reference.


@dataclass(frozen=True, eq=False)
class Divergence:
    step: int
    quantity: str
    tensor: str | None
    """The one that is furthest off. None for a quantity that belongs to no tensor."""
    ranks_agree: bool | None
    """None if no two ranks hold the same thing."""
    ranks: str
    units: pd.DataFrame = field(repr=False)
    """Tensors by steps: the largest error, in units of rounding. Other quantities get rows too."""

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("step", "quantity", "tensor", "ranks_agree")}

    def shown(self, most_rows: int) -> pd.DataFrame:
        """The rows that depart first and furthest, in their order. Quiet rows in brackets are left out."""
        quiet = self.units.index.str.startswith("(") & (self.units.max(axis=1) <= AGREES_UP_TO)
        units = self.units[~quiet]
        chosen = units.sort_values(self.step, ascending=False, kind="stable").index[:most_rows]
        return units[units.index.isin(chosen)]

    def __str__(self) -> str:
        where = f", most in {self.tensor}" if self.tensor else ""
        return f"Step {self.step}, in the {self.quantity}{where}. {self.ranks}".strip()
