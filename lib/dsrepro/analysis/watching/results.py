"""Makes what may be attached out of a recording: the verdict, the curves, and sums too coarse to undo."""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dsrepro.analysis.judge.checks import ending, gradient
from dsrepro.analysis.judge.joined import JoinedRun, JoinedStep
from dsrepro.analysis.judge.setup import precision_of
from dsrepro.analysis.judge.wording import ignores_label_count
from dsrepro.analysis.watching.verdict import judge_recording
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
ELEMENTS_IN_A_SUM = 32
SMALLEST_PART = 2 * ELEMENTS_IN_A_SUM
SMALLEST_OUTPUT = 4 * ELEMENTS_IN_A_SUM
# These keep the file well under the 25 MB that GitHub takes.
MOST_SUMS = 1_500_000
MOST_MEMORY_BYTES = 40_000_000
MOST_TENSORS_DRAWN = 64
_SHOWN = {
    "betas": "Adam's betas",
    "eps": "Adam's eps",
    "momentum": "SGD's momentum",
    "weight_decay": "weight decay",
}


def results_of(recording: Recording) -> Results:
    assert recording.manifest
    # A run that stops being finite is judged like any other.
    with np.errstate(all="ignore"):
        run = JoinedRun(recording) if 1 in recording.steps else None
        finding = judge_recording(recording, run)
        measured = _measured(run) if run else None
    table = finding.table
    scripts = [own.header["script"] for own in recording.ranks.values() if own.header]
    watches = [name for script in scripts if script for name in script.get("watches", [])]
    rows = [each for own in recording.ranks.values() for each in own.raised]
    # A rank whose collective fails has only lost another.
    raised = [each for each in rows if each["raised_in"] != "collective"]
    return Results(
        watches=[*dict.fromkeys([recording.manifest.get("watch"), *watches])],
        verdict=finding.verdict,  # type: ignore[arg-type]
        summary=finding.summary,
        origin=finding.origin,  # type: ignore[arg-type]
        remarks=finding.remarks,
        causes=[NamedCause(each.kind, each.what, each.sentence, each.upstream) for each in finding.causes],
        divergence=_first_divergence(finding.divergence) if finding.divergence else None,
        table=None if table is None else Table(list(table.columns), table.to_numpy().tolist()),
        non_finite=finding.non_finite,
        checks=finding.checks,
        ending=finding.ending,
        memory=_memory(recording),
        measured=measured,
        first_step=finding.first_step,
        raised_with=next((each["set_up"] for each in raised if "set_up" in each), None),
    )


def _first_divergence(divergence: Divergence) -> FirstDivergence:
    shown = divergence.shown(MOST_TENSORS_DRAWN)
    units = dict(zip(shown.index, shown.to_numpy().tolist(), strict=True))
    place = divergence.step, divergence.quantity, divergence.tensor
    return FirstDivergence(*place, divergence.ranks_agree, divergence.ranks, shown.columns.tolist(), units)


def _memory(recording: Recording) -> dict[int, list[StepMemory]]:
    """Where there is no room for all ranks, those with the highest peaks are kept."""
    followed = {rank: own.memory for rank, own in recording.ranks.items() if own.memory}
    if not followed:
        return {}
    by_peak = sorted(followed, key=lambda rank: -Memory(followed[rank]).device_peak)
    room = max(1, MOST_MEMORY_BYTES // len(json.dumps(followed[by_peak[0]])))
    return {rank: followed[rank] for rank in sorted(by_peak[:room])}


def _measured(run: JoinedRun) -> Measured:
    recording = run.recording
    header = run.header
    script = recording.script
    first_step = recording.steps[1][0]["script"]
    assert script and first_step
    first = recording.passes.get(1, [])
    joined = next(run.steps(), None)
    parts = _Parts(run) if joined else None
    outputs = [each["dtype"] for own in first for each in own["outputs"].values()]
    resolution = header["resolution"]
    return Measured(
        engine=header["engine"],  # type: ignore[arg-type]
        device="cpu" if header["device"] == "cpu" else "cuda",
        processes=header["ranks"],
        ranks=run.setup.ranks,
        micro_batch=first[0]["batch"] // max(1, first_step["micro_batches"]) if first else 0,
        accumulation=first_step["micro_batches"],
        clipping=first[0]["clipping"] if first else 0.0,
        precision=precision_of(*outputs, *header["types"].values()),  # type: ignore[arg-type]
        scheduler=run.setup.recipe.scheduler,
        settings=_settings(run, joined),
        config=script["config"],
        provenance=script["provenance"],
        patches=script["patches"],
        notes=list(run.setup.remarks.notes),
        has_ended_well=ending.of_command(recording).verdict is None,
        points=[_point(number, rows) for number, rows in recording.steps.items()],
        sizes=run.grid.sizes if joined else {},
        group_of=run.group_of.tolist() if joined else [],
        parts=parts.names if parts else [],
        picks_id=str(resolution["picks"]),
        sketch_id=str([resolution.get(key) for key in ("blocks", "widest_row", "read")]),
        split=_short_hash([own["inputs"] for own in first]),
        optimizer_steps=_optimizer_steps(run, joined),
        loss_factor=gradient.loss_factor(recording),
        steps=list(_coarse_steps(run, parts)),
        outputs=_outputs(first) if joined else {},
        experts_per_token=_experts_per_token(first),
        buffers=joined.before.ranks[0]["buffers"] if joined else {},
        resumed_after=script.get("resumed_after", 0),
        was_loaded=any(row["step"] == 1 for own in recording.ranks.values() for row in own.loaded),
        ignores_label_count=ignores_label_count(recording),
        ms_by_place=_ms_by_place(recording),
    )


def _ms_by_place(recording: Recording) -> dict[str, float]:
    rows = [own.time for own in recording.ranks.values() if own.time and own.time["steps"]]
    means: dict[str, float] = defaultdict(float)
    for row in rows:
        for place, seconds in row["seconds"].items():
            means[place] += 1000 * seconds / row["steps"] / len(rows)
    return {
        place: round(means[place], 2) for place in sorted(means, key=lambda each: -means[each])[:MOST_PLACES]
    }


def _settings(run: JoinedRun, first: JoinedStep | None) -> dict[str, str | int | float]:
    header = run.header
    assert header["script"]
    stages = len({each["stage"] for each in run.recording.headers})
    buffers = sorted({each["dtype"] for each in first.before.ranks[0]["buffers"].values()}) if first else []
    groups = first.details[0]["groups"] if first else []
    shown = {name: {str(own[key]) for own in groups if key in own} for key, name in _SHOWN.items()}
    return {
        **({"pipeline stages": stages} if stages > 1 else {}),
        **header["settings"],
        "weights": precision_of(*header["types"].values()),
        "master weights": precision_of(header["master_type"]),
        **({"buffers": ", ".join(buffers)} if buffers else {}),
        **({"zero.Init": "on"} if header["born_partitioned"] else {}),
        **{key: ", ".join(sorted(values)) for key, values in shown.items() if values},
        "optimizer steps before training": header["script"]["early_steps"],
    }


def _optimizer_steps(run: JoinedRun, first: JoinedStep | None) -> int | None:
    """Steps that the engine took as it started are a fault of that run's own, and are left out."""
    if not first or first.counts is None or not run.recording.script:
        return None
    early_steps = 0 if first.was_loaded else run.recording.script["early_steps"]
    return max(0, int(first.counts.max()) - early_steps)


def _point(number: int, rows: list[Step]) -> Point:
    losses = [row["loss"] for row in rows if row["loss"] is not None] or [math.nan]
    scripts = [row["script"] for row in rows if row["script"]]
    times = max((each["ms"] for each in scripts), key=lambda ms: sum(ms[:-1]))
    scored = sum(each["scored"] for each in scripts)
    accuracy = sum(each["hits"] for each in scripts) / scored if scored else math.nan
    first = rows[0]
    norm = math.nan if first["grad_norm"] is None else first["grad_norm"]
    loss = sum(losses) / len(losses)
    return Point(
        number, loss, losses[0], norm, first["lr"], first["loss_scale"], first["skipped"], *times, accuracy
    )


class _Parts:
    """Folds picks and sketches into a few sums for each tensor. Small tensors are folded together."""

    def __init__(self, run: JoinedRun) -> None:
        is_small = run.sizes < SMALLEST_PART
        self.names = [name for name, small in zip(run.names, is_small, strict=True) if not small]
        self._part_of = np.where(is_small, len(self.names), np.cumsum(~is_small) - 1)
        self.names.append("")
        self._sizes = np.bincount(self._part_of, run.sizes, len(self.names)).astype(int)
        self._run = run
        # Tensors are taken by name, since ranks with experts of their own list them in another order.
        self._rank_by_name = np.argsort(np.argsort(run.names))

    def weights(self, step: JoinedStep) -> np.ndarray:
        picks = step.before.picks["weight"][self._run.common_picks]
        tensors = self._run.tensor_of_common_pick
        squares = np.bincount(self._part_of[tensors], picks**2, len(self.names))
        return self._folded(picks, tensors, WEIGHT_SUMS, squares)

    def gradient(self, step: JoinedStep) -> np.ndarray:
        squares = np.bincount(
            self._part_of[self._run.tensor_of_segment], step.given.norms**2, len(self.names)
        )
        return self._folded(step.given.sketch, self._run.tensor_of_block, GRADIENT_SUMS, squares)

    def _folded(self, values: np.ndarray, tensors: np.ndarray, most: int, squares: np.ndarray) -> np.ndarray:
        order = np.lexsort([self._rank_by_name[tensors], self._part_of[tensors]])
        parts = self._part_of[tensors][order]
        places = np.arange(len(parts)) - np.searchsorted(parts, parts)
        counts = np.minimum(self._sizes // ELEMENTS_IN_A_SUM, most)
        turns, columns = np.divmod(places, counts[parts].clip(1))
        sums = np.zeros((len(self.names), most + 1))
        np.add.at(sums, (parts, columns), values[order] * (-1) ** turns)
        sums[:, -1] = np.sqrt(squares)
        return np.where(counts[:, None] > 0, sums, 0)


def _coarse_steps(run: JoinedRun, parts: _Parts | None) -> Iterator[CoarseStep]:
    detailed = run.steps()
    step = first = next(detailed, None)
    room = MOST_SUMS
    for number, passes in run.recording.passes.items():
        while step and step.number < number:
            step = next(detailed, None)
        own = step if step and step.number == number else None
        weights = gradient_sums = np.zeros(0)
        if own and parts and room > 0:
            weights = parts.weights(own)
            # Under such settings the optimizer may be given something else than the gradient.
            gradient_sums = np.zeros(0) if run.setup.beyond else parts.gradient(own)
            room -= weights.size + gradient_sums.size
        states = [each["random_state"] for each in passes]
        # A rank keeps its least hashes, so only the least of all are known however they were dealt out.
        samples = sorted(sample for each in passes for sample in each["samples"])[:MOST_SAMPLES]
        yield CoarseStep(
            step=number,
            # Ranks that each hold a slice of every layer all read the same samples.
            batch=sum(each["batch"] for each in passes) if run.is_whole else 0,
            samples=_short_hash(samples),
            input_type=passes[0]["input_type"],
            random_state=_short_hash(states) if any(states) else None,
            groups=_applied_groups(run, own) if own else [],
            given_norm=float(np.linalg.norm(own.given.norms)) if own and not run.setup.beyond else math.nan,
            is_unmoved=bool(
                own and first and np.array_equal(first.before.picks["weight"], own.before.picks["weight"])
            ),
            weights=pack(weights),
            gradient=pack(gradient_sums),
            labels=_labels(passes),
        )


def _labels(ranks: list[Passes]) -> str:
    hashes = [own.get("labels", {}) for own in ranks]
    seen = [where for where in hashes[0] if all(where in own for own in hashes)]
    return f"{seen[0]}:{_short_hash(sum(own[seen[0]] for own in hashes))}" if seen else ""


def _applied_groups(run: JoinedRun, step: JoinedStep) -> list[Settings]:
    rates = np.full(len(step.groups), math.nan)
    if step.groups:
        np.fmax.at(rates, run.group_of[run.tensor_of_segment], step.given.learning_rates)
    return [group["settings"] | {"lr": float(rate)} for group, rate in zip(step.groups, rates, strict=True)]


def _outputs(ranks: list[Passes]) -> dict[str, Output]:
    """The sums of an output with few elements would give those away, and the first may be the sample."""
    outputs: dict[str, Output] = {}
    for name, own in (each for passes in ranks for each in passes["outputs"].items()):
        if name in outputs:
            sums = pack(unpack(outputs[name]["sums"]) + unpack(own["sums"]))
            own = {
                "sums": sums,
                "dtype": own["dtype"],
                "by_sample": own["by_sample"] and outputs[name]["by_sample"],
            }
        outputs[name] = own
    return {name: own for name, own in outputs.items() if unpack(own["sums"])[-1] >= SMALLEST_OUTPUT}


def _experts_per_token(ranks: list[Passes]) -> dict[str, float]:
    totals: dict[str, np.ndarray] = {}
    for name, counts in (each for passes in ranks for each in passes["routing"].items()):
        totals[name] = totals.get(name, 0) + np.array(counts)
    return {name: float(places / tokens) for name, (places, tokens) in totals.items() if tokens}


def _short_hash(value: object) -> str:
    """With 16 bits it tells two runs apart, and cannot single out one sample among many guesses."""
    return f"{zlib.crc32(json.dumps(value).encode()) & 0xFFFF:04x}"
