"""What a run with `fingerprints` keeps of each step, so that it can be held against another run."""

from typing import TypedDict


class Fingerprint(TypedDict):
    """It is of one rank's copy of the model, with each tensor put together from its shards."""

    before: list[float]
    after: list[float]
    """These sum the weights under random signs, which keeps the distance between two runs' weights."""
    weights_norm: float
    update_length: float
    draws: str
    """This is a digest of the random generator's state after the step."""
    has_drawn: bool
    """The step's last micro-batch drew random numbers."""
    unswapped: list[str]
    """These keys of the config ask for NVMe, and DeepSpeed has written nothing there for them."""
