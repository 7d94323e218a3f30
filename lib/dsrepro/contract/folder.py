"""The folder of a watched command: what its ranks are told, and the names of what is left there.

The ranks may be on other machines, so `watch` and they talk only through files. `launch/command.py` gives
them a `WatchOrder` and keeps the `Manifest`. They write their lines under `PRIVATE`. Once the command has
ended and been judged, only these are left:

    recording.json    the `Manifest`, which says how the command ended
    results.json.gz   the verdict, the curves and coarse sums, as `values/watched.py` describes them
"""

from typing import Final, Literal

from typing_extensions import NotRequired, TypedDict

from dsrepro.contract.journal import Stall

FORMAT: Final = 2
"""The format that is written. `values/format_1.py` migrates the one before."""
MANIFEST = "recording.json"
RESULTS = "results.json.gz"
PRIVATE = "private-do-not-attach"
"""The ranks write into this folder. It holds single elements, and is deleted once it has been judged."""
ANOTHER = "another_training"
"""A process leaves this empty file if it trains and finds that its rank is taken."""
BROKEN = "recorder_could_not_write"
"""A rank leaves this empty file if the disk is too full for a line."""
EXPORT_PREFIX = "export"
"""A process that runs zero_to_fp32 leaves a file with this prefix for each export that it writes."""
START_PREFIX = ".start-"
"""While it runs, each `watch` keeps a hidden folder with this prefix and a random name in the recording's."""
TRAINING_PREFIX = "training-"
"""In that hidden folder, a rank leaves an empty file with this prefix, which is named after its process."""
FORKED_PREFIX = "forked-"
"""Each process that was forked from a server does the same under this prefix, for as long as it lives."""


class WatchOrder(TypedDict):
    """What the ranks are told. It lies beside their `sitecustomize`, and is deleted with it."""

    steps: int | None
    """The command is stopped after this many steps, as `--steps` asks."""
    release: str | None
    """The name of the folder that DeepSpeed must come from."""
    ends_with: int | None
    """For a notebook's command, the id of a process on the ranks' own machine. They end when it does."""
    records: bool
    """Whether to record. Otherwise only the patches are made, for a baseline."""
    memory: bool
    """Whether to follow every tensor, as `--memory` asks."""
    stall: float
    """After this many seconds without progress, `watch` says where each rank is."""
    shared_gpus: list[str]
    """The GPU of each rank, for a command with more ranks than GPUs. Empty unless that was asked for."""


class Manifest(TypedDict):
    """What `watch` itself saw of the command, from outside its ranks."""

    format: Literal[1, 2]
    ending: Literal["unknown", "exited", "stopped", "interrupted", "stalled"]
    """How the command ended. It is `unknown` while it runs, and stays so if `watch` is killed.

    It is `stopped` by `--steps`, `interrupted` by Ctrl-C, and `stalled` if `--end-on-stall` ended it.
    """
    exit_code: int | None
    was_loaded: bool
    """Whether any process of the command loaded the recorder."""
    sizes: dict[str, int]
    """The size of each of the ranks' files at the end, which shows if one has gone missing since."""
    watch: NotRequired[str]
    """The name of the hidden folder of the `watch` that wrote this."""
    signals: NotRequired[list[int]]
    """The signals that were sent to the command through dsrepro, or to both."""
    stall: NotRequired[Stall]
    """The stall that the command was in as it ended, or is in now."""
    pauses: NotRequired[list[Stall]]
    """The first few stalls after which it went on."""


def rank_file(rank: int) -> str:
    """Names the file of a rank's lines.

    Each line is JSON in a gzip member of its own, so a killed rank's file is whole up to its last line.
    """
    return f"rank{rank}.jsonl.gz"


def fault_file(rank: int) -> str:
    """Names the file that Python's fault handler writes if the rank aborts or crashes."""
    return f"fault{rank}"
