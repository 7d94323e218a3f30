"""The folder of a watched command: what its ranks are told, and the names of what is left there."""

from typing import Final, Literal

from typing_extensions import NotRequired, TypedDict

from dsrepro.contract.journal import Stall

FORMAT: Final = 2
MANIFEST = "recording.json"
RESULTS = "results.json.gz"
PRIVATE = "private-do-not-attach"
"""The ranks write into this folder. It holds single elements, and is deleted once it has been judged."""
ANOTHER = "another_training"
"""A process leaves this empty file if it trains and finds that its rank is taken."""
BROKEN = "recorder_could_not_write"
"""A rank leaves this empty file if the disk is too full for a line."""
EXPORT_PREFIX = "export"
"""A process that runs zero_to_fp32 leaves a file with this name for each that it writes."""
START_PREFIX = ".start-"
"""Each `watch` that writes to a folder keeps a hidden one in it while it runs, under a random name."""
TRAINING_PREFIX = "training-"
"""In there, a rank leaves an empty file that is named after its process."""
FORKED_PREFIX = "forked-"
"""So does each process that was forked from a server, for as long as it lives."""


class WatchOrder(TypedDict):
    """What the ranks are told. It lies beside their `sitecustomize`, and is deleted with it."""

    steps: int | None
    release: str | None
    """The name of the folder that DeepSpeed must come from."""
    ends_with: int | None
    """A process on the ranks' own machine, for a notebook's command."""
    records: bool
    """Otherwise only the patches are made, for a baseline."""
    memory: bool
    stall: float
    """After so many seconds without progress, `watch` says where each rank is."""
    shared_gpus: list[str]
    """The GPU of each rank, for a command with more ranks than GPUs. Empty unless that was asked for."""


class Manifest(TypedDict):
    format: Literal[1, 2]
    ending: Literal["unknown", "exited", "stopped", "interrupted", "stalled"]
    exit_code: int | None
    was_loaded: bool
    """Whether any process of the command loaded the recorder."""
    sizes: dict[str, int]
    """These are of the ranks' files at the end, by which one that has gone since is known."""
    watch: NotRequired[str]
    """The name of the hidden folder of the `watch` that wrote this."""
    signals: NotRequired[list[int]]
    """Those that were sent to the command through dsrepro, or to both."""
    stall: NotRequired[Stall]
    """This is the one that the command was in as it ended, or is in now."""
    pauses: NotRequired[list[Stall]]
    """These are the first stalls after which it went on."""


def rank_file(rank: int) -> str:
    """Each line is JSON in a gzip member of its own, so a killed rank's file is whole up to its last line."""
    return f"rank{rank}.jsonl.gz"


def fault_file(rank: int) -> str:
    """Python's fault handler writes here if the rank aborts or crashes."""
    return f"fault{rank}"
