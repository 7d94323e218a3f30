"""What a stand-in asks of the servers."""

from typing import TypedDict


class Start(TypedDict):
    """How the first server of a line is started. Libraries read variables as they are imported."""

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
    """True of a server that later ones fork for several releases."""


class ForkPlan(TypedDict):
    address: str
    start: Start
    stages: list[Stage]
    after_fork: list[str]
    """Statements for the new process, before its script."""
    marks: str | None
    """While the fork lives, there is an empty file with this path and its process id for a name."""


class ForkRequest(ForkPlan):
    arguments: list[str]
    """Python's own: `-u` if wanted, and then a script or `-m` and a module, with their arguments."""
    variables: dict[str, str]
    folder: str
