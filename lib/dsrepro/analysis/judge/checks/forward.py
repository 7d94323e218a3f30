"""The check `forward`: does the model compute with the current weights, and give what the witness gives?"""

from collections.abc import Iterator

import numpy as np

from dsrepro.analysis.judge.joined import JoinedRun, JoinedState, JoinedStep, Share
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

FP16_SMALLEST_NORMAL = 2.0**-14
FP16_LARGEST = 65504
# Two ranks add the same elements in other orders, which moves a sum by about one eps of its size.
SUMMING = 4 * EPS32
_STALE = {
    "master": "weights unlike masters",
    "gathered": "stale copy",
    "secondary": "stale copy",
    "model": "stale copy",
}


def against_witness(run: JoinedRun, step: JoinedStep) -> Iterator[Measurement]:
    if not step.backward:
        return
    if not step.same_forward:
        yield from _buffers(step, step.backward)
    ours = np.array([each["loss"] for each in step.backward["forwards"]])
    theirs = np.array([each["loss"] for each in step.forwards])
    if np.isfinite(ours).all() and len(ours) == len(theirs):
        relative = ratio(float(np.linalg.norm(theirs - ours)), float(np.linalg.norm(ours)))
        yield Measurement(
            step.number,
            "loss",
            relative / coarsest_eps(run.setup.recipe),
            relative,
            engine=float(theirs.mean()),
            reference=float(ours.mean()),
            training=all(row["loop"] and row["loop"]["in_training_mode"] for row in step.rows),
        )


def over_the_run(recording: Recording) -> Iterator[Measurement]:
    for number, rows in recording.steps.items():
        read = [row["script"].get("stale") for row in rows if row["script"]]
        stale = [each for own in read for each in own or []]
        if stale:
            yield exact(
                number, _STALE[stale[0]["copy"]], True, tensor=stale[0]["name"], fault=stale[0]["copy"]
            )
            break
        if None not in read:
            yield exact(number, "stale copy", False)
    for number in recording.steps_with("evaluation_mode")[:1]:
        yield exact(number, "evaluation mode", True)


def model_weights(run: JoinedRun, number: int, state: JoinedState) -> Iterator[Measurement]:
    """A rank's model must be the master weights, rounded. A rank with masters of its own is a replica."""
    found = [
        _against_masters(run, number, share, own, state)
        for share, own in zip(run.shares, state.ranks, strict=True)
        if own["model_picks"] and (run.header["partitioned"] or share is run.shares[0])
    ]
    if found:
        yield max(found, key=lambda row: row.units)


def set_behind_masters(run: JoinedRun, step: JoinedStep, last: JoinedStep | None) -> Iterator[Measurement]:
    """The next update overwrites whatever a script put into the model alone. `last` is the step before."""
    if not np.isfinite(step.before.picks["weight"]).all():
        return
    if any(row.units >= DIFFERS_FROM for row in model_weights(run, step.number, step.after)):
        return  # The engine itself leaves them unlike.
    # Older releases take a step on zero gradients as they start, which decays only the master weights.
    script = run.recording.script
    is_before_any_update = step.number == 1 or run.recording.steps[step.number][0]["updates"] == 0
    least = EPS["bf16"] if is_before_any_update and script and script["early_steps"] else 0
    before = model_weights(run, step.number, step.before)
    unlike = [row.tensor for row in before if row.units >= DIFFERS_FROM and row.relative > least]
    masters_left = last.after.totals if last else None
    masters = step.before.totals
    if last and masters is not None and masters_left is not None and np.array_equal(masters, masters_left):
        for share, left, found in zip(run.shares, last.after.ranks, step.before.ranks, strict=True):
            if left["model_totals"] and found["model_totals"]:
                moved = abs(unpack(left["model_totals"]) - unpack(found["model_totals"]))[::2] > 0
                unlike += [run.names[tensor] for tensor in share.used[moved]]
    if unlike:
        yield exact(step.number, "weights unlike masters", True, tensor=unlike[0])


def _against_masters(
    run: JoinedRun, number: int, share: Share, own: lines.State, state: JoinedState
) -> Measurement:
    types = np.array(list(share.header["types"].values()))
    eps = np.zeros(len(run.names))
    eps[share.used] = [eps_of(name) for name in types]
    smallest = np.zeros(len(run.names))
    smallest[share.used] = np.where(types == "float16", FP16_SMALLEST_NORMAL, SMALLEST_NORMAL32)

    tensors = run.tensor_of_common_pick[share.used_picks]
    weights = unpack(own["model_picks"])
    masters = state.picks["weight"][run.common_picks[share.used_picks]]
    errors = np.abs(weights - masters) / (np.abs(masters) + smallest[tensors])
    # A master weight beyond fp16's range is rightly infinite in the model.
    errors[np.isinf(weights) & (np.abs(masters) > FP16_LARGEST)] = 0
    units = eps[tensors]

    if own["model_totals"] and state.totals is not None:
        sums, sizes = unpack(own["model_totals"]).reshape(-1, 2).T
        sizes = sizes + (smallest * np.sqrt(run.sizes))[share.used]
        gaps = np.abs(sums - run.segment_sums(state.totals[:, 0])[share.used]) / sizes
        tensors = np.concatenate([tensors, share.used])
        errors = np.concatenate([errors, np.where(np.isfinite(sums), gaps, 0)])
        units = np.concatenate([units, eps[share.used] / 2 + SUMMING])

    errors = np.nan_to_num(errors, nan=0)
    in_units = ratios(errors, units)
    worst = int(np.argmax(in_units))
    name = run.names[tensors[worst]]
    return Measurement(number, "model weights", float(in_units[worst]), float(errors[worst]), tensor=name)


def _buffers(step: JoinedStep, backward: WitnessPasses) -> Iterator[Measurement]:
    """A buffer counts once the model's output changes. After the first step, only its type is judged."""
    theirs = {name: buffer for own in reversed(step.before.ranks) for name, buffer in own["buffers"].items()}
    worst: dict[str, Measurement] = {}
    for name, buffer in backward["buffers"].items():
        own = theirs.get(name, buffer)
        ours = unpack(buffer["sketch"])
        held = unpack(own["sketch"])
        if ours.shape != held.shape or not np.isfinite(ours).all():
            continue
        error = ratio(float(np.linalg.norm(held - ours)), float(np.linalg.norm(ours)))
        could_be_rounding = step.number > 1 or error <= 4 * eps_of(own["dtype"])
        is_rounded = own["dtype"] != buffer["dtype"] and could_be_rounding
        quantity = "buffer precision" if is_rounded else "initial buffers"
        largest = worst[quantity].relative if quantity in worst else 0
        if (is_rounded or step.number == 1) and error > largest:
            worst[quantity] = Measurement(
                step.number, quantity, error / EPS32, error, tensor=name, dtype=own["dtype"]
            )
    yield from worst.values()
