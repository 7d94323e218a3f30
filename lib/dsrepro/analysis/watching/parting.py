"""Where two recordings first part. Tensors are compared only while the weights are the same."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import pandas as pd

from dsrepro.analysis.judge.assessment import assess
from dsrepro.analysis.judge.recorded import JoinedStep
from dsrepro.analysis.watching import drift
from dsrepro.contract.recording import unpack
from dsrepro.contract.units import EPS, EPS32, eps_of, ratio
from dsrepro.system.wording import rounded
from dsrepro.values.watched import Watched

# In the order in which each affects the next.
STAGES = (
    *("model", "batch", "initial state", "buffers", "forward pass", "loss"),
    *("reduced gradient", "clipping", "learning rate", "optimizer state", "update"),
)
SAME_WEIGHTS, SAME_SETTING = 1e-5, 1e-6
# A tensor with less of the gradient than this can be all rounding, as a bias before a softmax is.
SMALLEST_SHARE = 0.05


@dataclass(frozen=True)
class Limits:
    """Shares by which correct runs can differ."""

    output: float
    loss: float
    gradient: float
    norm: float


# One ReLU on the edge moves a small batch's gradient by several percent.
FP32_AT_FIRST, FP32_LATER = Limits(0.01, 0.001, 0.1, 0.02), Limits(0.01, 0.001, 0.3, 0.05)
IN_16_BITS = Limits(0.3, 0.03, 0.7, 0.2)
WITH_EQUAL_OUTPUTS = Limits(0.3, 0.03, 0.125, 0.03)


@dataclass(frozen=True)
class Parting:
    step: int
    stage: str
    what: str
    tensor: str | None = None

    @property
    def place(self) -> tuple[int, int]:
        return self.step, STAGES.index(self.stage)


class Side:
    """One recording, with its tensors in the order of `names`."""

    def __init__(self, record: Watched, names: list[str] | None = None) -> None:
        recorded = assess(record).recorded
        assert recorded
        self.record, self.judged, self.headers = record, record.recording.judged, record.recording.headers
        self.names, self.steps, self._recorded = names or recorded.names, list(recorded.steps()), recorded
        self._tensors = [recorded.grid.numbers[name] for name in self.names]
        self._picks = list(map(recorded.common_picks, self.names))

    def weights(self, step: JoinedStep) -> list[np.ndarray]:
        return [step.before["weight"][own] for own in self._picks]

    def is_unmoved(self, step: JoinedStep) -> bool:
        return np.array_equal(self.steps[0].before["weight"], step.before["weight"])

    def gradients(self, step: JoinedStep) -> list[np.ndarray]:
        return [step.given.sketch[self._recorded.grid.places[name]] for name in self.names]

    def settings(self, step: JoinedStep) -> list[dict[str, object]]:
        """Each tensor's, with the learning rate that was applied."""
        recorded = self._recorded
        applied = dict(zip(recorded.tensor_of_segment, step.given.learning_rates, strict=True))
        return [
            step.groups[recorded.group_of[each]]["settings"] | {"lr": applied[each]} for each in self._tensors
        ]

    def outputs(self) -> dict[str, tuple[np.ndarray, bool]]:
        totals: dict[str, tuple[np.ndarray, bool]] = {}
        for name, own in (each for rank in self.judged[0] for each in rank["outputs"].items()):
            total, by_sample = totals.get(name, (0, True))
            totals[name] = total + unpack(own["sums"]), by_sample and own["by_sample"]
        return totals

    def of_ranks(self, index: int, key: str) -> list[object]:
        return [own[key] for own in self.judged[index]]  # type: ignore[literal-required]


class Pair:
    def __init__(self, first: Watched, second: Watched, labels: tuple[str, str]) -> None:
        self._labels, self._records = labels, (first, second)
        self.doubts: list[str] = []
        """Why some things could not be compared."""
        self.limits: list[Limits] = []
        """For each step whose numbers were."""
        self.widest: drift.Gap | None = None
        """Between their mean losses."""
        self.steps = sorted(first.recording.steps.keys() & second.recording.steps.keys())
        skips = [record.steps.set_index("step")["skipped"] for record in self._records]
        # Loss scalers differ in when they skip. From there on the two are no longer at the same update.
        if len(alike := list(takewhile(lambda step: skips[0][step] == skips[1][step], self.steps))) < len(
            self.steps
        ):
            self.doubts.append(
                f"Only one skipped step {self.steps[len(alike)]} for overflow, so later steps were not "
                "compared."
            )
            self.steps = alike

    def partings(self) -> Iterator[Parting]:
        first, second = self._records
        ours, theirs = (record.raw[0]["recording"]["header"]["sizes"] for record in self._records)
        if ours != theirs and list(ours.values()) != list(theirs.values()):
            name = next((n for n in [*ours, *theirs] if ours.get(n) != theirs.get(n)), None)
            counts = (f"{sum(own.values()):,} weights in {len(own)} tensors" for own in (ours, theirs))
            yield Parting(1, "model", f"they train other models: {self._both(*counts)}", name)
            return
        self._one, self._other = Side(first), Side(second, list(ours) if ours == theirs else None)
        for index, (one, other) in enumerate(zip(self._one.steps, self._other.steps, strict=False)):
            if one.number in self.steps:
                yield from self._samples(index)
                if index == 0:
                    yield from self._initial_weights(one, other)
                if len(self.limits) == index and (limits := self._limits(index, one, other)):
                    self.limits.append(limits)
                    yield from self._numbers(index, one, other, limits)
                yield from self._settings(one, other)
        yield from self._later_learning_rates()
        yield from self._later_curves()

    def _both(self, one: object, other: object) -> str:
        return f"{one} in {self._labels[0]} and {other} in {self._labels[1]}"

    def _samples(self, index: int) -> Iterator[Parting]:
        sides = self._one, self._other
        counts = [sum(own["batch"] for own in side.judged[index]) for side in sides]
        types = {side.judged[index][0]["input_type"] for side in sides}
        if not all(counts):
            self._doubt("The samples could not be compared.")
            return
        samples = [sorted(each for own in side.judged[index] for each in own["samples"]) for side in sides]
        # A rank keeps its least hashes, so the least of all are known for both.
        known = min(
            [
                len(own["samples"])
                for side in sides
                for own in side.judged[index]
                if len(own["samples"]) < own["batch"]
            ]
            or counts
        )
        if counts[0] != counts[1]:
            yield Parting(index + 1, "batch", f"a step has {self._both(f'{counts[0]} samples', counts[1])}")
        elif samples[0][:known] != samples[1][:known]:
            if "derived" in types or ("float16" in types and len(types) > 1):
                self._doubt("The model's inputs differ, though perhaps only by rounding.")
            else:
                yield Parting(index + 1, "batch", "they read other samples")

    def _doubt(self, sentence: str) -> None:
        if sentence not in self.doubts:
            self.doubts.append(sentence)

    def _initial_weights(self, one: JoinedStep, other: JoinedStep) -> Iterator[Parting]:
        if not self._has_same_grid():
            self.doubts.append(
                "They were recorded at other elements, so no weights or gradients were compared."
            )
            return
        # Weights in fp32 may have passed through the run's precision, as peft's adapters do.
        eps = max(EPS[record.settings["precision"]] for record in self._records)
        errors = _errors(self._one.weights(one), self._other.weights(other))
        if errors.max() > 2 * eps:
            name = self._one.names[int(np.argmax(errors > 2 * eps))]
            yield Parting(1, "initial state", f"they start from other weights, first in {name}", name)
        elif one.counts and other.counts and max(one.counts) != max(other.counts):
            yield Parting(
                1,
                "initial state",
                f"the optimizer has taken {self._both(f'{max(one.counts)} steps', max(other.counts))}",
            )

    def _has_same_grid(self) -> bool:
        return self._one.headers[0]["detail"] == self._other.headers[0]["detail"]

    def _is_split_alike(self, index: int) -> bool:
        """Whether the ranks have the same micro-batches, padding and all. Floats may have been cast."""
        return self._one.of_ranks(index, "inputs") == self._other.of_ranks(index, "inputs")

    def _limits(self, index: int, one: JoinedStep, other: JoinedStep) -> Limits | None:
        states = [side.of_ranks(index, "random_state") for side in (self._one, self._other)]
        if any(map(any, states)) and (states[0] != states[1] or not self._is_split_alike(index)):
            if index == 0:
                self._doubt(
                    "The forward pass draws random numbers, as dropout does, and each run has its own. So "
                    "loss and gradient were not compared."
                )
            return None
        if not self._has_same_grid():
            return None
        is_fp32 = all(record.settings["precision"] == "fp32" for record in self._records)
        gap = _errors(self._one.weights(one), self._other.weights(other)).max()
        if gap and not (self._one.is_unmoved(one) and self._other.is_unmoved(other)):
            return FP32_LATER if is_fp32 and gap <= SAME_WEIGHTS else None
        if is_fp32:
            return FP32_AT_FIRST
        forward = "losses" if index else "outputs"
        ours, theirs = (side.of_ranks(index, forward) for side in (self._one, self._other))
        return (
            WITH_EQUAL_OUTPUTS if self._is_split_alike(index) and ours == theirs and any(ours) else IN_16_BITS
        )

    def _numbers(self, index: int, one: JoinedStep, other: JoinedStep, limits: Limits) -> Iterator[Parting]:
        number = index + 1
        rows = [record.steps.iloc[index] for record in self._records]
        found = []
        if _gap(rows[0]["loss"], rows[1]["loss"]) > limits.loss:
            found.append(
                Parting(
                    number, "loss", f"the loss is {self._both(*(rounded(row['loss'], 4) for row in rows))}"
                )
            )
        if not one.skipped:
            found += self._gradient(one, other, [row["grad_norm"] for row in rows], limits)
        # Where batches are split otherwise, a module's output only says where a difference comes from.
        if index == 0 and (found or self._is_split_alike(0)):
            yield from self._buffers()
            yield from self._outputs(limits)
        yield from found

    def _buffers(self) -> Iterator[Parting]:
        ours, theirs = (side.headers[0]["buffers"] for side in (self._one, self._other))
        for (name, one), other in (
            zip(ours.items(), theirs.values(), strict=False) if len(ours) == len(theirs) else ()
        ):
            if one["size"] == other["size"]:
                error = _errors(
                    [np.nan_to_num(unpack(one["picks"]))], [np.nan_to_num(unpack(other["picks"]))]
                )[0]
                if error > max(2 * eps_of(one["dtype"]), 2 * eps_of(other["dtype"]), 1000 * EPS32):
                    yield Parting(1, "buffers", f"the buffer {name} differs by about {_percent(error)}", name)
                    return

    def _outputs(self, limits: Limits) -> Iterator[Parting]:
        ours, theirs = self._one.outputs(), self._other.outputs()
        for name in [each for each in ours if each in theirs]:
            (one, by_sample), (other, also) = ours[name], theirs[name]
            if (by_sample and also) or self._is_split_alike(0):
                size = max(np.linalg.norm(one[:-1]), np.linalg.norm(other[:-1]), abs(one[-1]) ** 0.5)
                error = max(
                    ratio(float(np.linalg.norm(one[:-1] - other[:-1])), float(size)),
                    _gap(abs(one[-1]) ** 0.5, abs(other[-1]) ** 0.5),
                )
                if math.isfinite(size) and error > limits.output:
                    yield Parting(
                        1, "forward pass", f"the output of {name} differs by about {_percent(error)}", name
                    )
                    return

    def _gradient(
        self, one: JoinedStep, other: JoinedStep, norms: list[float], limits: Limits
    ) -> Iterator[Parting]:
        given = [float(np.linalg.norm(each.given.norms)) for each in (one, other)]
        ours, theirs = self._one.gradients(one), self._other.gradients(other)
        sizes = [float(np.linalg.norm(np.concatenate(own))) or 1.0 for own in (ours, theirs)]
        ours, theirs = [each / sizes[0] for each in ours], [each / sizes[1] for each in theirs]
        gaps = np.array([np.linalg.norm(a - b) for a, b in zip(ours, theirs, strict=True)])
        shares = np.array(
            [
                max(np.linalg.norm(a), np.linalg.norm(b), SMALLEST_SHARE)
                for a, b in zip(ours, theirs, strict=True)
            ]
        )
        name = self._one.names[worst := int(np.argmax(gaps / shares))]
        # In loose limits the whole is judged, as one tensor's noise has no bound.
        error = (
            float(np.linalg.norm(gaps)) if limits in (IN_16_BITS, FP32_LATER) else gaps[worst] / shares[worst]
        )
        is_unclipped = not any(record.settings["clipping"] for record in self._records)
        norms = given if is_unclipped else norms
        if _gap(*norms) > limits.norm:
            both = self._both(*(rounded(each, 3) for each in norms))
            yield Parting(
                one.number,
                "reduced gradient",
                f"the gradient's norm is {both}",
                name if error > limits.gradient else None,
            )
        elif error > limits.gradient:
            what = f"the gradient of {name} differs by about {_percent(gaps[worst] / shares[worst])}"
            yield Parting(one.number, "reduced gradient", what, name)
        elif _gap(*given) > limits.norm:
            both = self._both(*(rounded(each, 3) for each in given))
            yield Parting(one.number, "clipping", f"the gradient's norm after clipping is {both}")

    def _settings(self, one: JoinedStep, other: JoinedStep) -> Iterator[Parting]:
        if one.skipped:
            return
        limits = [record.settings["clipping"] for record in self._records]
        largest = max(np.linalg.norm(each.given.norms) for each in (one, other))
        if _gap(*limits) > SAME_SETTING and largest > min(filter(None, limits)) * (1 + IN_16_BITS.norm / 10):
            yield Parting(
                one.number,
                "clipping",
                f"clipping is {self._both(*(f'at {each:g}' if each else 'off' for each in limits))}",
            )
        pairs = list(zip(self._one.names, self._one.settings(one), self._other.settings(other), strict=True))
        for key in ("lr", "betas", "eps", "momentum", "dampening", "nesterov", "weight_decay", "decoupled"):
            unlike = [(name, a.get(key), b.get(key)) for name, a, b in pairs if _differ(key, a, b)]
            if unlike:
                name, ours, theirs = unlike[0]
                label = {"lr": "the learning rate", "decoupled": "decoupled weight decay"}.get(key, key)
                where = f" of {name}" if len(unlike) < len(pairs) else ""
                what = f"{label}{where} is {self._both(_shown(ours), _shown(theirs))}"
                yield Parting(
                    one.number, "learning rate" if key == "lr" else "update", what, name if where else None
                )
                return

    def _later_learning_rates(self) -> Iterator[Parting]:
        """Only the first group's is kept, which is the same group in both if the rates began alike."""
        ours, theirs = (record.steps.set_index("step")["lr"] for record in self._records)
        judged = min(len(self._one.steps), len(self._other.steps))
        step = next((step for step in self.steps if _gap(ours[step], theirs[step]) > SAME_SETTING), 0)
        if step > judged:
            yield Parting(
                step,
                "learning rate",
                f"the learning rate is {self._both(_shown(ours[step]), _shown(theirs[step]))}",
            )

    def _later_curves(self) -> Iterator[Parting]:
        """Labels and later samples are not recorded, so a slip in them shows only here."""
        losses = self._curves("loss")
        self.widest = drift.widest_gap(losses)
        if self.widest is None:
            self._doubt("The losses could not be compared.")
        elif self.widest.share > drift.FAR_APART:
            means = self._both(*(rounded(each, 3) for each in self.widest.values))
            self._doubt(
                f"By step {self.widest.step} the mean loss is {means}. Rounding alone can grow to that, so "
                "try several seeds."
            )
        if not self.limits:
            return  # They were not comparable from the start.
        is_fp32 = all(record.settings["precision"] == "fp32" for record in self._records)
        limits = FP32_LATER if is_fp32 else IN_16_BITS
        gap = drift.sudden_gap(losses, drift.SUDDEN_LOSS, limits.loss)
        if gap and gap.step > len(self.limits):
            yield self._sudden(gap, "loss", "the loss")
        gap = drift.sudden_gap(losses, drift.SUSPICIOUS_LOSS, limits.loss)
        if gap and gap.step > len(self.limits):
            what = self._sudden(gap, "loss", "the loss").what
            self._doubt(f"At step {gap.step} {what}. Rounding seldom does that.")
        gap = drift.sudden_gap(self._curves("grad_norm"), drift.SUDDEN_NORM, limits.norm)
        if gap and gap.step > len(self.limits):
            yield self._sudden(gap, "reduced gradient", "the gradient's norm")

    def _curves(self, column: str) -> pd.DataFrame:
        """Only the steps in which both values are known and finite."""
        curves = pd.concat([record.steps.set_index("step")[column] for record in self._records], axis=1)
        curves = curves.loc[self.steps]
        return curves[np.isfinite(curves).all(axis=1)]

    def _sudden(self, gap: drift.Gap, stage: str, name: str) -> Parting:
        values = self._both(*(rounded(each, 4) for each in gap.values))
        return Parting(gap.step, stage, f"{name} is {values}, and until then the two kept together")


def _differ(key: str, one: dict[str, object], other: dict[str, object]) -> bool:
    """A setting counts once it can act."""
    if key != "lr" and not one["lr"] > 0:  # type: ignore[operator]
        return False
    if key == "decoupled" and not one.get("weight_decay"):
        return False
    ours, theirs = (np.array(each.get(key, 0), dtype=float) for each in (one, other))
    if key == "lr" and np.isnan([ours, theirs]).any():
        return False
    return ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=SAME_SETTING, atol=0)


def _errors(ours: list[np.ndarray], theirs: list[np.ndarray]) -> np.ndarray:
    size = np.linalg.norm
    return np.array(
        [ratio(float(size(a - b)), float(max(size(a), size(b)))) for a, b in zip(ours, theirs, strict=True)]
    )


def _gap(one: float, other: float) -> float:
    """NaN, which is over no limit, if either is not known."""
    return abs(one - other) / (max(abs(one), abs(other)) or 1)


def _shown(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else "not set" if value is None else str(value)


def _percent(share: float) -> str:
    return f"{rounded(100 * share)}%"
