"""What a stand-in asks of the servers."""

from typing import TypedDict


class Start(TypedDict):
    """How the first server of a branch is started. Libraries read variables as they are imported."""

    key: str
    """Requests that share this go to one server."""
    python: str
    variables: dict[str, str]
    folder: str


class Stage(TypedDict):
    """What a server does after it has been forked from the one before it."""

    key: str
    statements: list[str]
    hides_deepspeed: bool
    """This is true of a server that later ones fork for several releases."""


class ForkPlan(TypedDict):
    """Which branch of servers to fork from. The owner writes it to a file, which the stand-in reads."""

    address: str
    start: Start
    stages: list[Stage]
    after_fork: list[str]
    """The new process runs these statements before its script."""
    marks: str | None
    """While the fork lives, there is an empty file with this path and its process id for a name."""


class ForkRequest(ForkPlan):
    """A plan, with what the stand-in was started with."""

    arguments: list[str]
    """These are Python's: `-u` if wanted, and then a script or `-m` and a module, with their arguments."""
    variables: dict[str, str]
    folder: str
