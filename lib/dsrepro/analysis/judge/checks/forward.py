"""The check `forward`: does the model compute with the current weights, and give what the witness gives?

Only the witness, a second model in plain PyTorch, can say what a forward pass should give, and
`against_witness` compares the losses. The other functions need no witness. They make sure that each copy of
the weights that a forward pass uses is the master weights, rounded. `assessment.py` calls them all.
"""

from collections.abc import Iterator

import numpy as np

from dsrepro.analysis.judge.joined import (
    SIZE,
    SUM,
    JoinedRun,
    JoinedState,
    JoinedStep,
    RankPlacement,
    unpack_totals,
)
from dsrepro.analysis.judge.measurement import Measurement, exact, ratios
from dsrepro.contract import recording as lines
from dsrepro.contract.arithmetic import (
    DIFFERS_FROM,
    EPS,
    EPS32,
    SMALLEST_NORMAL32,
    coarsest_eps,
    eps_of,
    ratio,
)
from dsrepro.contract.recording import unpack
from dsrepro.contract.witness import WitnessPasses
from dsrepro.values.recording import Recording

_FP16_SMALLEST_NORMAL = 2.0**-14
_FP16_LARGEST = 65504
# Two ranks add the same elements in other orders, which moves a sum by about one eps of its size.
_SUMMING_ERROR = 4 * EPS32
# The keys are the copies of a weight that a rank can have under ZeRO-3. See `contract/weights.py`.
_QUANTITY_OF_STALE_COPY = {
    "master": "weights unlike masters",
    "gathered": "stale copy",
    "secondary": "stale copy",
    "model": "stale copy",
}


def against_witness(run: JoinedRun, step: JoinedStep) -> Iterator[Measurement]:
    """Measures the micro-batches' losses against the witness's. A unit is eps times the loss."""
    if not step.witness_passes:
        return
    # A buffer that differs is no fault until it changes the model's output.
    if not step.same_forward:
        yield from _measure_buffers(step, step.witness_passes)

    witness_losses = np.array([forward["loss"] for forward in step.witness_passes["forwards"]])
    engine_losses = np.array([forward["loss"] for forward in step.forwards])
    if not np.isfinite(witness_losses).all() or len(witness_losses) != len(engine_losses):
        return
    relative = _relative_error(engine_losses, witness_losses)
    yield Measurement(
        step.number,
        "loss",
        units=relative / coarsest_eps(run.setup.recipe),
        relative=relative,
        engine=float(engine_losses.mean()),
        reference=float(witness_losses.mean()),
        training=all(row["loop"] and row["loop"]["in_training_mode"] for row in step.rows),
    )


def _measure_buffers(step: JoinedStep, witness: WitnessPasses) -> Iterator[Measurement]:
    """Measures the worst buffer that the engine has rounded, and the worst that starts with other values."""
    # Where several ranks have a buffer, the first rank's counts.
    engine_buffers: dict[str, lines.Buffer] = {}
    for state in reversed(step.before.ranks):
        engine_buffers |= state["buffers"]

    worst: dict[str, Measurement] = {}
    for name, witness_buffer in witness["buffers"].items():
        engine_buffer = engine_buffers.get(name, witness_buffer)
        expected = unpack(witness_buffer["sketch"])
        actual = unpack(engine_buffer["sketch"])
        if expected.shape != actual.shape or not np.isfinite(expected).all():
            continue
        error = _relative_error(actual, expected)
        dtype = engine_buffer["dtype"]
        could_be_rounding = step.number > 1 or error <= 4 * eps_of(dtype)
        is_rounded = dtype != witness_buffer["dtype"] and could_be_rounding
        quantity = "buffer precision" if is_rounded else "initial buffers"
        # After the first step, only a buffer's type is judged.
        is_judged = is_rounded or step.number == 1
        largest_error = worst[quantity].relative if quantity in worst else 0
        if is_judged and error > largest_error:
            worst[quantity] = Measurement(
                step.number, quantity, error / EPS32, error, tensor=name, dtype=dtype
            )
    yield from worst.values()


def _relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return ratio(float(np.linalg.norm(actual - expected)), float(np.linalg.norm(expected)))


def model_weights(run: JoinedRun, number: int, state: JoinedState) -> Iterator[Measurement]:
    """Measures the rank whose model is furthest from the master weights. A unit is one rounding of them."""
    rows = []
    for placement, rank_state in zip(run.placements, state.ranks, strict=True):
        # Without partitioning, each later rank has masters of its own, and `replicas.py` judges it.
        uses_joined_masters = run.header["partitioned"] or placement is run.placements[0]
        if rank_state["model_picks"] and uses_joined_masters:
            rows.append(_measure_against_masters(run, number, placement, rank_state, state))
    if rows:
        yield max(rows, key=lambda row: row.units)


def _measure_against_masters(
    run: JoinedRun, number: int, placement: RankPlacement, rank_state: lines.State, state: JoinedState
) -> Measurement:
    """Measures one rank's model by its worst pick or total, each as a relative error."""
    used = placement.model_tensors
    dtypes = np.array(list(placement.header["types"].values()))
    eps = np.zeros(len(run.names))
    eps[used] = [eps_of(dtype) for dtype in dtypes]
    # Below a type's normal range its rounding is no longer relative, so this is added to each divisor.
    smallest = np.zeros(len(run.names))
    smallest[used] = np.where(dtypes == "float16", _FP16_SMALLEST_NORMAL, SMALLEST_NORMAL32)

    tensors = run.tensor_of_common_pick[placement.model_picks]
    weights = unpack(rank_state["model_picks"])
    masters = state.picks["weight"][run.common_picks[placement.model_picks]]
    errors = np.abs(weights - masters) / (np.abs(masters) + smallest[tensors])
    # A master weight beyond fp16's range is rightly infinite in the model.
    errors[np.isinf(weights) & (np.abs(masters) > _FP16_LARGEST)] = 0
    units = eps[tensors]

    # The totals cover the elements that were not picked. Each tensor's is appended as one more entry.
    if rank_state["model_totals"] and state.totals is not None:
        totals = unpack_totals(rank_state["model_totals"])
        sizes = totals[:, SIZE] + (smallest * np.sqrt(run.sizes))[used]
        gaps = np.abs(totals[:, SUM] - run.segment_sums(state.totals[:, SUM])[used]) / sizes
        tensors = np.concatenate([tensors, used])
        errors = np.concatenate([errors, np.where(np.isfinite(totals[:, SUM]), gaps, 0)])
        units = np.concatenate([units, eps[used] / 2 + _SUMMING_ERROR])

    errors = np.nan_to_num(errors, nan=0)
    in_units = ratios(errors, units)
    worst = int(np.argmax(in_units))
    name = run.names[tensors[worst]]
    return Measurement(number, "model weights", float(in_units[worst]), float(errors[worst]), tensor=name)


def weights_unlike_masters(
    run: JoinedRun, step: JoinedStep, previous: JoinedStep | None
) -> Iterator[Measurement]:
    """Reports a weight that a script has changed in the model, but not in DeepSpeed's master weights.

    The next update overwrites such a change. `previous` is the step just before, if that can be compared.
    """
    if not np.isfinite(step.before.picks["weight"]).all():
        return
    if any(row.units >= DIFFERS_FROM for row in model_weights(run, step.number, step.after)):
        return  # The engine itself leaves them unlike, and that is reported as "model weights".

    # Older releases take a step on zero gradients as they start, which decays only the master weights.
    script = run.recording.script
    is_before_any_update = step.number == 1 or run.recording.steps[step.number][0]["updates"] == 0
    excused = EPS["bf16"] if is_before_any_update and script and script["early_steps"] else 0

    at_start = model_weights(run, step.number, step.before)
    unlike = [row.tensor for row in at_start if row.units >= DIFFERS_FROM and row.relative > excused]
    if previous:
        unlike += _changed_in_model_alone(run, previous.after, step.before)
    if unlike:
        yield exact(step.number, "weights unlike masters", is_wrong=True, tensor=unlike[0])


def _changed_in_model_alone(run: JoinedRun, earlier: JoinedState, later: JoinedState) -> list[str]:
    """Returns the tensors whose totals changed in some rank's model while the master weights stood still.

    This needs no tolerance, and so sees a change that is too small to tell from rounding the masters.
    """
    if earlier.totals is None or later.totals is None or not np.array_equal(later.totals, earlier.totals):
        return []
    changed = []
    for placement, before, after in zip(run.placements, earlier.ranks, later.ranks, strict=True):
        if before["model_totals"] and after["model_totals"]:
            sums_before = unpack_totals(before["model_totals"])[:, SUM]
            sums_after = unpack_totals(after["model_totals"])[:, SUM]
            has_moved = abs(sums_before - sums_after) > 0  # Unlike `!=`, this is false for a NaN.
            changed += [run.names[tensor] for tensor in placement.model_tensors[has_moved]]
    return changed


def over_the_run(recording: Recording) -> Iterator[Measurement]:
    """Reports what a watched script's ranks saw themselves: stale copies, and training in evaluation mode."""
    for number, rows in recording.steps.items():
        # Under ZeRO-3 a rank compares its copies of each weight as a step begins. None means that it did not.
        stale_by_rank = [row["script"].get("stale") for row in rows if row["script"]]
        stale = [copy for copies in stale_by_rank for copy in copies or []]
        if stale:
            first = stale[0]
            quantity = _QUANTITY_OF_STALE_COPY[first["copy"]]
            yield exact(number, quantity, is_wrong=True, tensor=first["name"], fault=first["copy"])
            break
        if None not in stale_by_rank:
            yield exact(number, "stale copy", is_wrong=False)

    in_evaluation_mode = recording.steps_with("evaluation_mode")
    if in_evaluation_mode:
        yield exact(in_evaluation_mode[0], "evaluation mode", is_wrong=True)
