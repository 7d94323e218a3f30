"""What a verdict rests on: the checks that were made or not, and how each rank ended."""

from dataclasses import dataclass, field
from typing import Literal, get_args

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
