"""The check `saving`: does what was written hold the trained weights?"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from dsrepro.contract.recording import unpack
from dsrepro.contract.weights import Checkpointed, Held, HeldTensor, Names, Picked, Saved, are_close
from dsrepro.values.recording import Recording

# An average or an earlier copy is about as near to both ends of a training as they are to each other.
NEAR_THE_WAY = 1.5


class Outcome(Enum):
    """Each value is the kind of a cause. The first seven fail the check."""

    EMPTY = "empty tensors"
    WRONG = "wrong export"
    BLANK = "blank tensors"
    UNTRAINED = "untrained weights saved"
    INCOMPLETE = "tensors not saved"
    NO_OPTIMIZER = "optimizer not saved"
    REMOVED = "shards removed"
    OTHER = "other weights saved"
    EARLIER = "earlier weights saved"
    PARTIAL = "part of the model saved"
    RIGHT = "right"


FAULTS = tuple(Outcome)[:7]


@dataclass(frozen=True)
class Save:
    """This is what one call of a saving function came to."""

    updates: int
    by: str
    is_deepspeeds: bool
    outcome: Outcome
    tensors: list[str] = field(default_factory=list)
    """These are the ones that the outcome is about."""
    compared: int = 0
    """So many tensors were."""


def saves_in(recording: Recording) -> list[Save]:
    ranks = recording.ranks.values()
    held = [row for own in ranks for row in own.held]
    checkpoints = [row for own in ranks for row in own.checkpointed]
    files = [row for own in ranks for row in own.saved]
    files += _exports(recording.exports, checkpoints)
    initial = _Model([row for row in held if not row["updates"]])
    saves = []
    for updates in sorted({row["updates"] for row in [*files, *checkpoints]}):
        model = _Model([row for row in held if row["updates"] == updates])
        own = [row for row in files if row["updates"] == updates]
        of_step = [_of_file(row, model, initial) for row in own]
        of_step += _of_checkpoint([row for row in checkpoints if row["updates"] == updates])
        has_checkpoint = any(save.by == "save_checkpoint" for save in of_step)
        saves += [save for save in of_step if save.compared or save.outcome != Outcome.RIGHT]
        saves += _left_out(own, model, has_checkpoint)
    for removed in filter(None, (own.removed for own in ranks)):
        saves.append(Save(removed["updates"], "save_pretrained", False, Outcome.REMOVED))
    return saves


def deciding(saves: list[Save]) -> Save | None:
    """This is the worst. Other weights are no concern where the trained ones were saved as late."""
    latest_right = max((save.updates for save in saves if save.outcome == Outcome.RIGHT), default=-1)
    excusable = (Outcome.UNTRAINED, Outcome.OTHER, Outcome.EARLIER)
    counted = [save for save in saves if save.outcome not in excusable or save.updates > latest_right]
    return min(counted, key=lambda save: list(Outcome).index(save.outcome), default=None)


class _Model:
    """These are the weights that the ranks held after one step."""

    def __init__(self, rows: list[Held]) -> None:
        self.tensors: dict[str, HeldTensor] = {}
        self.copies: dict[str, list[Picked]] = {}
        for name, tensor in (each for row in rows for each in row["tensors"].items()):
            self.tensors[name] = tensor
            self.copies.setdefault(name, []).extend(tensor["copies"])
        self._first_name = {
            alias: name for name, own in self.tensors.items() for alias in (name, *own["aliases"])
        }
        self._names = Names(self._first_name)

    def paired(self, row: Saved) -> dict[str, str]:
        """This gives each key's parameter, where both have the same size or the saved tensor has none."""
        found = {key: self._first_name[name] for key in row["tensors"] if (name := self._names.of(key))}
        return {
            key: name
            for key, name in found.items()
            if row["tensors"][key]["size"] in (0, self.tensors[name]["size"])
        }

    def beside(self, name: str, picked: Picked) -> tuple[np.ndarray, np.ndarray]:
        """For each saved value, this has the model's or NaN, and whether any copy equals it."""
        saved = unpack(picked["values"])
        values = np.full(len(saved), np.nan)
        is_equal = np.zeros(len(saved), bool)
        for copy in self.copies.get(name, []):
            own = unpack(copy["values"])[: max(0, len(saved) - copy["first"])]
            places = slice(copy["first"], copy["first"] + len(own))
            values[places] = own
            is_equal[places] |= are_close(saved[places], own, picked["dtype"], copy["dtype"])
        return values, is_equal


def _exports(exports: list[Saved], checkpoints: list[Checkpointed]) -> Iterator[Saved]:
    """An export is of the checkpoint whose master weights it has read. One of another run's is left out."""
    for export in exports:
        read = set(export["read"])
        alike = [row["updates"] for row in checkpoints if any(row["masters"]) and set(row["masters"]) <= read]
        if alike:
            yield export | {"updates": alike[-1]}


def _of_file(row: Saved, model: _Model, initial: _Model) -> Save:
    paired = model.paired(row)
    empty = [
        name
        for key, name in paired.items()
        if not row["tensors"][key]["size"] and model.tensors[name]["size"]
    ]
    if empty:
        return Save(row["updates"], row["by"], row["is_deepspeeds"], Outcome.EMPTY, empty, len(paired))

    unlike: dict[str, Picked] = {}
    compared = 0
    for key, name in paired.items():
        picked = row["tensors"][key]["picked"]
        # A script may change frozen weights as it saves, as when it merges LoRA into them.
        if picked and (row["is_deepspeeds"] or model.tensors[name]["is_trained"]):
            values, is_equal = model.beside(name, picked)
            compared += bool((~np.isnan(values)).any())
            if not (is_equal | np.isnan(values)).all():
                unlike[name] = picked
    outcome = Outcome.RIGHT
    if unlike:
        outcome = Outcome.WRONG if row["is_deepspeeds"] else _what_else(unlike, model, initial)
    return Save(row["updates"], row["by"], row["is_deepspeeds"], outcome, list(unlike), compared)


def _what_else(unlike: dict[str, Picked], model: _Model, initial: _Model) -> Outcome:
    """A script may save an average, its best model so far or another one, all under the same names."""
    saved = np.concatenate([unpack(picked["values"]) for picked in unlike.values()])
    trained = np.concatenate([model.beside(name, picked)[0] for name, picked in unlike.items()])
    at_first = [initial.beside(name, picked) for name, picked in unlike.items()]
    first, is_first = (np.concatenate(part) for part in zip(*at_first, strict=True))
    if not saved.any() or not np.isfinite(saved).all():
        return Outcome.BLANK
    is_known = ~np.isnan(first + trained)
    if is_known.any() and is_first[is_known].all():
        return Outcome.UNTRAINED
    way, *distances = (
        np.linalg.norm(each[is_known]) for each in (trained - first, saved - first, saved - trained)
    )
    return Outcome.EARLIER if max(distances) < NEAR_THE_WAY * way else Outcome.OTHER


def _left_out(rows: list[Saved], model: _Model, has_checkpoint: bool) -> Iterator[Save]:
    """A model may be cut into several files, so this takes all of one step's together."""
    for by in dict.fromkeys(row["by"] for row in rows):
        own = [row for row in rows if row["by"] == by]
        first = own[0]
        # Beside a checkpoint, Trainer writes a file with no tensors on purpose.
        together = own if first["is_deepspeeds"] else rows
        pairs = [model.paired(row) for row in together]
        saved = {name for paired in pairs for name in paired.values()}
        is_export = bool(first["read"]) and first["is_meant_whole"]
        lacking = [
            name
            for name, each in model.tensors.items()
            if name not in saved and each["size"] and (each["is_trained"] or is_export)
        ]
        has_strange_keys = any(
            len(paired) < _floats_in(row) for row, paired in zip(together, pairs, strict=True)
        )
        if not lacking or (has_checkpoint and not first["is_deepspeeds"]):
            continue
        is_fault = first["is_meant_whole"] and (first["is_deepspeeds"] or not has_strange_keys)
        yield Save(
            first["updates"],
            by,
            first["is_deepspeeds"],
            Outcome.INCOMPLETE if is_fault else Outcome.PARTIAL,
            lacking,
            len(saved),
        )


def _floats_in(row: Saved) -> int:
    return sum(each["picked"] is not None for each in row["tensors"].values())


def _of_checkpoint(rows: list[Checkpointed]) -> Iterator[Save]:
    """Whichever rank holds a tensor, some rank must have written it. Zeros tell nothing."""
    written = {0}.union(*(row["written"] for row in rows))
    if len(written) == 1:
        return  # Another process or library does the writing.
    weights = {each for row in rows for each in row["weights"] + row["masters"]}
    moments = {each for row in rows for each in row["moments"]}
    outcome = Outcome.RIGHT
    if not weights <= written:
        outcome = Outcome.WRONG
    elif not moments <= written:
        outcome = Outcome.NO_OPTIMIZER
    yield Save(rows[0]["updates"], "save_checkpoint", True, outcome, [], len(weights))
