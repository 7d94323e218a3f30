"""What is kept of a recording, so that its user can attach it to a public thread?

The ranks' own files hold single elements of weights and gradients, from which a sample can be worked out. So
once the command has ended, `results_of` judges them and keeps only the verdict, the curves, and what
`compare` needs to hold two runs against each other. For that, each tensor is folded into a few signed sums,
far too few to solve for its elements, and each batch into a 16-bit hash.

`experiments/watching.py` calls it, and `values/watched.py` explains each field of the result.
"""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dsrepro.analysis.judge.checks import ending, gradient
from dsrepro.analysis.judge.joined import JoinedRun, JoinedStep
from dsrepro.analysis.judge.setup import precision_of
from dsrepro.analysis.watching.doubts import ignores_label_count
from dsrepro.analysis.watching.verdict import judge_recording
from dsrepro.contract.failure import SetUp
from dsrepro.contract.memory import StepMemory
from dsrepro.contract.recording import MOST_PLACES, MOST_SAMPLES, Output, Passes, Settings, Step, pack, unpack
from dsrepro.values.checks import Divergence
from dsrepro.values.memory import Memory
from dsrepro.values.recording import Recording
from dsrepro.values.watched import (
    GRADIENT_SUMS,
    WEIGHT_SUMS,
    CoarseStep,
    FirstDivergence,
    Measured,
    NamedCause,
    Point,
    Results,
    Table,
)

# A tensor gets one sum for so many of its elements, so that its sums are far too few to solve for them.
_ELEMENTS_IN_A_SUM = 32
_SMALLEST_PART = 2 * _ELEMENTS_IN_A_SUM
_SMALLEST_OUTPUT = 4 * _ELEMENTS_IN_A_SUM
# These keep the file well under the 25 MB that GitHub takes.
_MOST_SUMS = 1_500_000
_MOST_MEMORY_BYTES = 40_000_000
_MOST_TENSORS_DRAWN = 64
# The keys of a parameter group that are shown among the settings, each with its name there.
_GROUP_SETTINGS = {
    "betas": "Adam's betas",
    "eps": "Adam's eps",
    "momentum": "SGD's momentum",
    "weight_decay": "weight decay",
}


def results_of(recording: Recording) -> Results:
    """Judges a recording, and returns all that is kept of it."""
    assert recording.manifest
    # A run that stops being finite is judged like any other, so numpy is not to warn of it.
    with np.errstate(all="ignore"):
        run = JoinedRun(recording) if 1 in recording.steps else None
        finding = judge_recording(recording, run)
        measured = _measured(run) if run else None
    table = finding.table
    return Results(
        watches=_watch_names(recording),
        verdict=finding.verdict,  # type: ignore[arg-type]
        summary=str(finding.summary),
        origin=finding.origin,  # type: ignore[arg-type]
        remarks=finding.remarks,
        causes=[
            NamedCause(cause.kind, cause.what, cause.sentence, cause.upstream) for cause in finding.causes
        ],
        divergence=_first_divergence(finding.divergence) if finding.divergence else None,
        table=None if table is None else Table(list(table.columns), table.to_numpy().tolist()),
        non_finite=finding.non_finite,
        checks=finding.checks,
        ending=finding.ending,
        memory=_memory(recording),
        measured=measured,
        first_step=finding.first_step,
        raised_with=_set_up_at_error(recording),
    )


def _watch_names(recording: Recording) -> list[str | None]:
    """Returns the random name of the `watch` on each node. They tie the results to the folder's manifest."""
    assert recording.manifest
    names = [recording.manifest.get("watch")]
    for rank in recording.ranks.values():
        if rank.header and rank.header["script"]:
            names += rank.header["script"].get("watches", [])
    return list(dict.fromkeys(names))


def _set_up_at_error(recording: Recording) -> SetUp | None:
    for rank in recording.ranks.values():
        for error in rank.raised:
            # A rank whose collective fails has only lost another.
            if error["raised_in"] != "collective" and "set_up" in error:
                return error["set_up"]
    return None


def _first_divergence(divergence: Divergence) -> FirstDivergence:
    shown = divergence.shown(_MOST_TENSORS_DRAWN)
    return FirstDivergence(
        step=divergence.step,
        quantity=divergence.quantity,
        tensor=divergence.tensor,
        ranks_agree=divergence.ranks_agree,
        ranks=divergence.ranks,
        steps=shown.columns.tolist(),
        units=dict(zip(shown.index, shown.to_numpy().tolist(), strict=True)),
    )


def _memory(recording: Recording) -> dict[int, list[StepMemory]]:
    """Where there is no room for all ranks, those with the highest peaks are kept."""
    by_rank = {number: rank.memory for number, rank in recording.ranks.items() if rank.memory}
    if not by_rank:
        return {}
    fullest_first = sorted(by_rank, key=lambda rank: -Memory(by_rank[rank]).device_peak)
    bytes_per_rank = len(json.dumps(by_rank[fullest_first[0]]))
    most_ranks = max(1, _MOST_MEMORY_BYTES // bytes_per_rank)
    return {rank: by_rank[rank] for rank in sorted(fullest_first[:most_ranks])}


# The set-up and the curves.


def _measured(run: JoinedRun) -> Measured:
    recording = run.recording
    header = run.header
    script = recording.script
    first_script_step = recording.steps[1][0]["script"]
    assert script and first_script_step
    accumulation = first_script_step["micro_batches"]
    # This has an entry for each rank, or none if the passes could not be read.
    first_passes = recording.passes.get(1, [])
    # This is None if the ranks' shards cannot be joined, and then nothing is kept of the tensors.
    first_step = next(run.steps(), None)
    sums = _CoarseSums(run) if first_step else None
    output_types = [output["dtype"] for passes in first_passes for output in passes["outputs"].values()]
    resolution = header["resolution"]
    return Measured(
        engine=header["engine"],  # type: ignore[arg-type]
        device="cpu" if header["device"] == "cpu" else "cuda",
        processes=header["ranks"],
        ranks=run.setup.ranks,
        micro_batch=first_passes[0]["batch"] // max(1, accumulation) if first_passes else 0,
        accumulation=accumulation,
        clipping=first_passes[0]["clipping"] if first_passes else 0.0,
        precision=precision_of(*output_types, *header["types"].values()),  # type: ignore[arg-type]
        scheduler=run.setup.recipe.scheduler,
        settings=_settings(run, first_step),
        config=script["config"],
        provenance=script["provenance"],
        patches=script["patches"],
        notes=list(run.setup.remarks.notes),
        has_ended_well=ending.command_ending(recording).verdict is None,
        points=[_point(number, rows) for number, rows in recording.steps.items()],
        sizes=run.grid.sizes if first_step else {},
        group_of=run.group_of.tolist() if first_step else [],
        parts=sums.part_names if sums else [],
        picks_id=str(resolution["picks"]),
        sketch_id=str([resolution.get(key) for key in ("blocks", "widest_row", "read")]),
        split=_short_hash([passes["inputs"] for passes in first_passes]),
        optimizer_steps=_earlier_optimizer_steps(run, first_step),
        loss_factor=gradient.loss_factor(recording),
        steps=list(_coarse_steps(run, sums)),
        outputs=_outputs(first_passes) if first_step else {},
        experts_per_token=_experts_per_token(first_passes),
        buffers=first_step.before.ranks[0]["buffers"] if first_step else {},
        resumed_after=script.get("resumed_after", 0),
        was_loaded=any(load["step"] == 1 for rank in recording.ranks.values() for load in rank.loaded),
        ignores_label_count=ignores_label_count(recording),
        ms_by_place=_ms_by_place(recording),
    )


def _settings(run: JoinedRun, first_step: JoinedStep | None) -> dict[str, str | int | float]:
    """Returns the settings that a table shows, in its order."""
    header = run.header
    assert header["script"]
    settings: dict[str, str | int | float] = {}
    stages = len({rank_header["stage"] for rank_header in run.recording.headers})
    if stages > 1:
        settings["pipeline stages"] = stages
    settings |= header["settings"]
    settings["weights"] = precision_of(*header["types"].values())
    settings["master weights"] = precision_of(header["master_type"])

    buffers = first_step.before.ranks[0]["buffers"] if first_step else {}
    if buffers:
        settings["buffers"] = ", ".join(sorted({buffer["dtype"] for buffer in buffers.values()}))
    if header["born_partitioned"]:
        settings["zero.Init"] = "on"

    groups = first_step.details[0]["groups"] if first_step else []
    for key, name in _GROUP_SETTINGS.items():
        values = {str(group[key]) for group in groups if key in group}
        if values:
            settings[name] = ", ".join(sorted(values))
    settings["optimizer steps before training"] = header["script"]["early_steps"]
    return settings


def _earlier_optimizer_steps(run: JoinedRun, first_step: JoinedStep | None) -> int | None:
    """Returns the optimizer's count of steps as training began, if it keeps one."""
    if not first_step or first_step.counts is None or not run.recording.script:
        return None
    # Steps that the engine took as it started are a fault of that run's own, and are left out.
    early_steps = 0 if first_step.was_loaded else run.recording.script["early_steps"]
    return max(0, int(first_step.counts.max()) - early_steps)


def _point(number: int, rows: list[Step]) -> Point:
    """Makes one point of the curves from each rank's row for a step."""
    losses = [row["loss"] for row in rows if row["loss"] is not None] or [math.nan]
    script_steps = [row["script"] for row in rows if row["script"]]
    # The slowest rank is the one with the longest three phases. The last time also holds what lies between.
    times = [step["ms"] for step in script_steps]
    forward_ms, backward_ms, optimizer_ms, step_ms = max(times, key=lambda ms: sum(ms[:-1]))
    scored = sum(step["scored"] for step in script_steps)
    hits = sum(step["hits"] for step in script_steps)
    rank0 = rows[0]
    return Point(
        step=number,
        loss=sum(losses) / len(losses),
        rank0_loss=losses[0],
        grad_norm=math.nan if rank0["grad_norm"] is None else rank0["grad_norm"],
        lr=rank0["lr"],
        loss_scale=rank0["loss_scale"],
        skipped=rank0["skipped"],
        forward_ms=forward_ms,
        backward_ms=backward_ms,
        optimizer_ms=optimizer_ms,
        step_ms=step_ms,
        accuracy=hits / scored if scored else math.nan,
    )


def _ms_by_place(recording: Recording) -> dict[str, float]:
    """Returns the functions in which a step spends most time, with their means over the ranks."""
    profiles = [rank.time for rank in recording.ranks.values() if rank.time and rank.time["steps"]]
    means: dict[str, float] = defaultdict(float)
    for profile in profiles:
        for place, seconds in profile["seconds"].items():
            means[place] += 1000 * seconds / profile["steps"] / len(profiles)
    slowest_first = sorted(means, key=lambda place: -means[place])
    return {place: round(means[place], 2) for place in slowest_first[:MOST_PLACES]}


# What `compare` needs of the tensors and the samples, made too coarse to undo.


class _CoarseSums:
    """Folds the picked weights and the gradient's sketch into a few sums for each *part* of the model.

    Each tensor is a part, except for the small ones. Those make one last part together, with an empty name.
    """

    def __init__(self, run: JoinedRun) -> None:
        self._run = run
        is_small = run.sizes < _SMALLEST_PART
        large_names = [name for name, small in zip(run.names, is_small, strict=True) if not small]
        self.part_names = [*large_names, ""]
        self._part_of_tensor = np.where(is_small, len(large_names), np.cumsum(~is_small) - 1)
        self._part_sizes = np.bincount(self._part_of_tensor, run.sizes, len(self.part_names)).astype(int)
        # Tensors are taken by name, since ranks with experts of their own list them in another order.
        self._place_by_name = np.argsort(np.argsort(run.names))

    def of_weights(self, step: JoinedStep) -> np.ndarray:
        picks = step.before.picks["weight"][self._run.common_picks]
        tensors = self._run.tensor_of_common_pick
        squares = np.bincount(self._part_of_tensor[tensors], picks**2, len(self.part_names))
        return self._fold(picks, tensors, WEIGHT_SUMS, squares)

    def of_gradient(self, step: JoinedStep) -> np.ndarray:
        part_of_segment = self._part_of_tensor[self._run.tensor_of_segment]
        squares = np.bincount(part_of_segment, step.given.norms**2, len(self.part_names))
        return self._fold(step.given.sketch, self._run.tensor_of_block, GRADIENT_SUMS, squares)

    def _fold(
        self, values: np.ndarray, tensors: np.ndarray, most_sums: int, squares: np.ndarray
    ) -> np.ndarray:
        """Returns a row for each part, with `most_sums` sums and then its norm, the root of `squares`.

        `tensors` says to which tensor each value belongs. A part's values are dealt out to its sums in turn,
        and each round has the other sign. With two sums, they are v0 - v2 + v4 ... and v1 - v3 + v5 ...
        """
        order = np.lexsort([self._place_by_name[tensors], self._part_of_tensor[tensors]])
        parts = self._part_of_tensor[tensors][order]
        place_in_part = np.arange(len(parts)) - np.searchsorted(parts, parts)
        sums_of_part = np.minimum(self._part_sizes // _ELEMENTS_IN_A_SUM, most_sums)
        rounds, columns = np.divmod(place_in_part, sums_of_part[parts].clip(1))
        sums = np.zeros((len(self.part_names), most_sums + 1))
        np.add.at(sums, (parts, columns), values[order] * (-1) ** rounds)
        sums[:, -1] = np.sqrt(squares)
        # A part that is too small for even one sum gives nothing away, not even its norm.
        return np.where(sums_of_part[:, None] > 0, sums, 0)


def _coarse_steps(run: JoinedRun, sums: _CoarseSums | None) -> Iterator[CoarseStep]:
    """Yields an entry for each step whose passes were read. It has sums if its tensors were read too."""
    # Steps are joined as they are asked for, so this walks through them once, beside the passes.
    joined_steps = run.steps()
    first_step = next(joined_steps, None)
    next_step = first_step
    room = _MOST_SUMS
    for number, by_rank in run.recording.passes.items():
        while next_step and next_step.number < number:
            next_step = next(joined_steps, None)
        step = next_step if next_step and next_step.number == number else None

        weight_sums = np.zeros(0)
        gradient_sums = np.zeros(0)
        # Under settings that the judge cannot follow, the optimizer may not be given the gradient.
        knows_gradient = not run.setup.unjudgeable
        if step and sums and room > 0:
            weight_sums = sums.of_weights(step)
            if knows_gradient:
                gradient_sums = sums.of_gradient(step)
            room -= weight_sums.size + gradient_sums.size

        is_unmoved = False
        if step and first_step:
            is_unmoved = np.array_equal(first_step.before.picks["weight"], step.before.picks["weight"])
        random_states = [passes["random_state"] for passes in by_rank]
        # A rank keeps its least hashes, so only the least of all are known however they were dealt out.
        samples = sorted(sample for passes in by_rank for sample in passes["samples"])[:MOST_SAMPLES]
        yield CoarseStep(
            step=number,
            # Ranks that each hold a slice of every layer all read the same samples.
            batch=sum(passes["batch"] for passes in by_rank) if run.is_whole else 0,
            samples=_short_hash(samples),
            input_type=by_rank[0]["input_type"],
            random_state=_short_hash(random_states) if any(random_states) else None,
            groups=_groups_as_applied(run, step) if step else [],
            given_norm=float(np.linalg.norm(step.given.norms)) if step and knows_gradient else math.nan,
            is_unmoved=is_unmoved,
            weights=pack(weight_sums),
            gradient=pack(gradient_sums),
            labels=_hash_of_labels(by_rank),
        )


def _hash_of_labels(by_rank: list[Passes]) -> str:
    """Returns where all ranks saw the labels, "given" to the model or "scored" by the loss, and a hash."""
    hashes = [passes.get("labels", {}) for passes in by_rank]
    for where in hashes[0]:
        if all(where in of_rank for of_rank in hashes):
            # A sum does not depend on which rank had which sample.
            return f"{where}:{_short_hash(sum(of_rank[where] for of_rank in hashes))}"
    return ""


def _groups_as_applied(run: JoinedRun, step: JoinedStep) -> list[Settings]:
    """Returns each parameter group's settings, with the highest learning rate applied in it."""
    rates = np.full(len(step.groups), math.nan)
    if step.groups:
        np.fmax.at(rates, run.group_of[run.tensor_of_segment], step.given.learning_rates)
    return [group["settings"] | {"lr": float(rate)} for group, rate in zip(step.groups, rates, strict=True)]


def _outputs(by_rank: list[Passes]) -> dict[str, Output]:
    """Adds up the sums of each module's output over the ranks."""
    totals: dict[str, Output] = {}
    for passes in by_rank:
        for name, output in passes["outputs"].items():
            if name not in totals:
                totals[name] = output
                continue
            totals[name] = {
                "sums": pack(unpack(totals[name]["sums"]) + unpack(output["sums"])),
                "dtype": output["dtype"],
                "by_sample": output["by_sample"] and totals[name]["by_sample"],
            }
    # The last number counts the elements. The sums of only a few would give those away, and the first
    # module's output may be the sample itself.
    return {name: total for name, total in totals.items() if unpack(total["sums"])[-1] >= _SMALLEST_OUTPUT}


def _experts_per_token(by_rank: list[Passes]) -> dict[str, float]:
    """Returns, for each MoE gate, how many experts it gave a token in the mean."""
    totals: dict[str, np.ndarray] = {}
    for passes in by_rank:
        for gate, counts in passes["routing"].items():
            totals[gate] = totals.get(gate, 0) + np.array(counts)
    return {gate: float(places / tokens) for gate, (places, tokens) in totals.items() if tokens}


def _short_hash(value: object) -> str:
    """With 16 bits it tells two runs apart, and cannot single out one sample among many guesses."""
    return f"{zlib.crc32(json.dumps(value).encode()) & 0xFFFF:04x}"
