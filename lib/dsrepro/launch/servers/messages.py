"""What passes between the caller, the fork server and a release server."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class JobRequest:
    """Asks for the job whose order is in `folder` to be started."""

    folder: str
    release: str | None
    """This is a folder to put first on the import path, or None for the interpreter's own DeepSpeed."""
    branch: str
    """Requests that share this go to one release server."""
    shared_preload: list[str]
    """These statements serve every release."""
    preload: list[str]
    """These are for the release server alone."""
    device: str
    time_limit: float
    variables: dict[str, str]
    unset: list[str]
    """The servers may hold these variables from an earlier request, and the caller no longer has them."""

    def set_variables(self) -> None:
        """The environment is not cleared first, as it also holds what imported libraries have set."""
        for name in self.unset:
            os.environ.pop(name, None)
        os.environ.update(self.variables)


@dataclass(frozen=True)
class JobEnded:
    """Says that the job in `folder` has ended, in whatever way."""

    folder: str
    timed_out: bool
