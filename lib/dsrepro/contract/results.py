"""What does a rank of our own loop hand in?

Each rank writes one `RankResult` to `rankN.json` as it ends. `launch/outcome.py` reads those, adds the
recordings and the witness's result, and keeps them in order of rank as `Record.raw`. The store saves the same
list, so a key is never renamed.

    raw[rank]                     RankResult
    raw[rank]["steps"][index]     StepRow, for step `index + 1`
    raw[rank]["evaluations"][n]   Evaluation

Python 3.10 has no `NotRequired`, so the keys that are always there stand in base classes.
"""

from typing import Any, Literal, TypedDict

from dsrepro.contract.memory import StepMemory
from dsrepro.contract.probes import Fingerprint, Traced
from dsrepro.contract.recording import Lines
from dsrepro.contract.witness import WitnessResult

PhaseKey = Literal["forward_ms", "backward_ms", "optimizer_ms"]
"""The keys of the three times that add up to a step's."""
ProbeKey = Literal["counts", "fingerprint", "trace", "streams"]
"""The keys of a step's row that a probe fills."""


class _PhaseTimes(TypedDict):
    """The milliseconds that one rank spent in each phase of a step, over all its micro-batches."""

    forward_ms: float
    """This is the time of the forward passes."""
    backward_ms: float
    """This is the time of the backward passes, and includes `allreduce_ms`."""
    allreduce_ms: float
    """This is the time of reducing the gradient, where the engine does that in a call of its own."""
    optimizer_ms: float
    """This is the time of the optimizer's step."""


class _Probed(TypedDict, total=False):
    """What the probes saw of a step. A key is there only if the job asks for its probe."""

    fingerprint: Fingerprint
    """This sums up the step, so that it can be held against another run's."""
    trace: Traced | None
    """This says what DeepSpeed's functions cost. It is None in the steps before tracing begins."""
    streams: dict[str, Any]
    """This is a `StreamsSeen` of all steps so far, as JSON."""


class _EveryStep(_PhaseTimes):
    losses: list[float]
    """These are the losses of this rank's micro-batches."""
    grad_norm: float | None
    """This is the gradient's norm as the engine reports it, or None if it reports none."""
    lr: float
    """This is the step's learning rate."""
    skipped: bool
    """Whether the step made no update, as after an overflow in fp16."""
    loss_scale: float
    """This is the loss scale as the step began."""
    watched: dict[str, float]
    """This is what a hook's `training.watch` returned after the step."""
    counts: list[list[Any]]
    """If operators were counted, these are rows of phase, operator, is_collective, dtype, calls and bytes."""


class StepRow(_EveryStep, _Probed, total=False):
    """What one rank logged of one optimizer step."""

    omitted: bool
    """This is there only if the step never came to an update, so that its skip is no overflow."""


class Evaluation(TypedDict):
    """One rank's sums over its share of a split. The caller adds those of all ranks before it divides."""

    step: int
    """The split was scored after this step."""
    split: str
    """This is "evaluation" or "test"."""
    count: int
    """The rank scored so many samples."""
    loss: float
    """This is the sum of their losses."""
    score: float
    """This is the numerator of the accuracy."""
    out_of: float
    """This is its denominator, or 0 if the workload has no accuracy."""


class _Training(TypedDict, total=False):
    """These come from the loop, in every run that trains."""

    steps: list[StepRow]
    """There is a row for each step, in order."""
    evaluations: list[Evaluation]
    """There is one for each time that a split was scored."""
    settings: dict[str, Any]
    """This is what the running engine was set to, under the labels that tables show."""
    peak_memory: int
    """This is in bytes: the most that tensors took on a GPU, or else the most that the process held."""
    memory: list[StepMemory]
    """These are the memory probe's rows. It is empty unless the job asks for them."""
    coverage: list[tuple[str, int, list[int]]]
    """If the job asks, these are the files and lines of DeepSpeed that ran, each with its steps."""


class _Replayed(TypedDict, total=False):
    """These are there only in a run with `replay`, and are what the judge reads."""

    recording: Lines
    """These are the lines that this rank's recorder wrote."""
    collectives: dict[str, tuple[int, int]]
    """For each process group, this is how many collectives the rank issued, and the hash of them all."""
    witnessed: WitnessResult
    """This is what the witness made of the recorded steps. Only rank 0 has it."""
    known_keys: list[str] | None
    """These are the top-level config keys that the release reads, if it can tell. Only rank 0 has them."""


class _Reproducer(TypedDict, total=False):
    """A job that runs a `repro.py` has these in place of the loop's."""

    exit: int
    """This is the script's exit code."""
    output: str
    """This is the end of its standard output."""
    errors: str
    """This is the end of its standard error."""
    patched: bool
    """Whether DeepSpeed could only be imported through our patches."""


class _OlderFiles(TypedDict, total=False):
    """Only runs that an earlier version of dsrepro stored have anything under these."""

    replay: list[dict[str, Any]]
    """These are the fields of each `Measurement`, from when the ranks made them. The loop leaves it empty."""
    replicas: list[dict[str, Any]]
    """For each `step` of such a run, `alike` says whether the ranks agreed with each other."""
    tensors: list[str]
    """These are the names of the tensors that such a run measured."""
    testimony: WitnessResult
    """The store renames this to `witnessed` as it opens the file."""


class RankResult(_Training, _Replayed, _Reproducer, _OlderFiles, total=False):
    """All that one rank hands in. The kind of job decides which of the groups above it has."""

    provenance: dict[str, Any]
    """These are the versions and the hardware. Rank 0's also names the processor and counts the cores."""
    patches: dict[str, str]
    """This has each compatibility patch that was made, by name, with what it does."""
