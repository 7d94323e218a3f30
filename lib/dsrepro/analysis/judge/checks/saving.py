"""The check `saving`: does what was written hold the trained weights?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property

import numpy as np

from dsrepro.contract.recording import unpack
from dsrepro.contract.weights import Checkpointed, Held, HeldTensor, Names, Picked, Saved, are_close
from dsrepro.values.recording import Recording

# An average or an earlier copy is about as near to both ends of a training as they are to each other.
NEAR_THE_WAY = 1.5


class SaveOutcome(Enum):
    """Each value is the kind of a cause. Those before `OTHER` fail the check."""

    EMPTY = "empty tensors"
    CUT = "parts of tensors saved"
    WRONG = "wrong export"
    BLANK = "blank tensors"
    UNTRAINED = "untrained weights saved"
    INCOMPLETE = "tensors not saved"
    NAMES_LACKING = "names not saved"
    MISNAMED = "keys with a wrapper's name"
    DECLINED = "nothing saved"
    NO_OPTIMIZER = "optimizer not saved"
    REMOVED = "shards removed"
    OTHER = "other weights saved"
    NO_BUFFERS = "buffers not saved"
    EARLIER = "earlier weights saved"
    PARTIAL = "part of the model saved"
    RIGHT = "right"


FAULTS = tuple(SaveOutcome)[: list(SaveOutcome).index(SaveOutcome.OTHER)]
DOUBTS = (SaveOutcome.OTHER, SaveOutcome.NO_BUFFERS)


@dataclass(frozen=True)
class Save:
    """This is what one call of a saving function came to."""

    updates: int
    by: str
    is_deepspeeds: bool
    outcome: SaveOutcome
    tensors: list[str] = field(default_factory=list)
    """These are the ones that the outcome is about."""
    compared: int = 0
    """So many tensors were."""


def saves_in(recording: Recording) -> list[Save]:
    ranks = recording.ranks.values()
    held = [row for own in ranks for row in own.held]
    checkpoints = [row for own in ranks for row in own.checkpointed]
    calls = [row for own in ranks for row in own.saved]
    files = [row for row in calls if not row.get("is_declined")]
    files += _exports(recording.exports, checkpoints)
    initial = _Model([row for row in held if not row["updates"]])
    steps = sorted({row["updates"] for row in [*files, *checkpoints]})
    # A script may fall back on another way to save, as Trainer does.
    saves = [
        Save(row["updates"], row["by"], False, SaveOutcome.DECLINED)
        for row in calls
        if row.get("is_declined") and row["updates"] > max(steps, default=-1)
    ]
    for updates in steps:
        model = _Model([row for row in held if row["updates"] == updates])
        own = [row for row in files if row["updates"] == updates]
        of_step = [_of_file(row, model, initial) for row in own]
        of_step += _of_checkpoint([row for row in checkpoints if row["updates"] == updates])
        is_last = updates == steps[-1]
        has_checkpoint = any(save.by == "save_checkpoint" for save in of_step)
        saves += [save for save in of_step if save.compared or save.outcome != SaveOutcome.RIGHT]
        for by in dict.fromkeys(row["by"] for row in own):
            of_saver = [row for row in own if row["by"] == by]
            if of_saver[0]["is_deepspeeds"]:
                saves += _left_out_by_deepspeed(of_saver, model)
            elif not (has_checkpoint and _is_mere_extra(of_saver, model, is_last)):
                # Snapshots of the weights alone are common, so only the last save needs the buffers.
                moved = model.buffers_moved_since(initial) if is_last else []
                saves += _left_out_by_script(of_saver[0], own, model, moved)
    for removed in filter(None, (own.removed for own in ranks)):
        saves.append(Save(removed["updates"], "save_pretrained", False, SaveOutcome.REMOVED))
    return saves


def deciding(saves: list[Save]) -> Save | None:
    """This is the worst. Other weights are no concern where the trained ones were saved as late."""
    latest_right = max((save.updates for save in saves if save.outcome == SaveOutcome.RIGHT), default=-1)
    excusable = (SaveOutcome.UNTRAINED, SaveOutcome.OTHER, SaveOutcome.EARLIER)
    counted = [save for save in saves if save.outcome not in excusable or save.updates > latest_right]
    return min(counted, key=lambda save: list(SaveOutcome).index(save.outcome), default=None)


class _Model:
    """These are the weights that the ranks held after one step."""

    def __init__(self, rows: list[Held]) -> None:
        self.tensors: dict[str, HeldTensor] = {}
        self.copies: dict[str, list[Picked]] = {}
        for name, tensor in (each for row in rows for each in row["tensors"].items()):
            self.tensors[name] = tensor
            self.copies.setdefault(name, []).extend(tensor["copies"])
        self.is_state_dict = all(row.get("is_state_dict") for row in rows)
        self._first_name = {
            alias: name for name, own in self.tensors.items() for alias in (name, *own["aliases"])
        }
        self._names = Names(self._first_name)

    def paired(self, row: Saved) -> dict[str, str]:
        """This gives each key's tensor, where both have the same size or the saved one has none."""
        return {
            key: name
            for key, name in self.named(row).items()
            if row["tensors"][key]["size"] in (0, self.tensors[name]["size"])
        }

    def named(self, row: Saved) -> dict[str, str]:
        """This gives the tensor that each key stands for, under its first name."""
        found = {key: self._first_name[name] for key in row["tensors"] if (name := self._names.of(key))}
        # A script's saver may have names of its own, as peft has for a trained prompt.
        if not row["is_deepspeeds"]:
            found |= self._by_value(row, found)
        return found

    def lacking_names(self, rows: list[Saved], tensors: list[str]) -> list[str]:
        """These are the names of those tensors, tied ones too, that no key stands for."""
        saved = {self._names.of(key) for row in rows for key in row["tensors"]}
        names = [each for name in tensors for each in (name, *self.tensors[name]["aliases"])]
        return [name for name in names if self._names.of(name) not in saved]

    def buffers_moved_since(self, initial: "_Model") -> list[str]:
        """Such a buffer is learned too, as the running statistics of a batch norm are."""
        return [
            name
            for name, tensor in self.tensors.items()
            if tensor.get("is_buffer")
            and name in initial.copies
            and any(copy not in initial.copies[name] for copy in self.copies[name])
        ]

    def _by_value(self, row: Saved, found: dict[str, str]) -> dict[str, str]:
        taken = set(found.values())
        left = [name for name, each in self.tensors.items() if each["is_trained"] and name not in taken]
        pairs = {}
        for key, saved in row["tensors"].items():
            picked = saved["picked"]
            if key in found or not picked:
                continue
            values = unpack(picked["values"])
            alike = (
                name
                for name in left
                if self.tensors[name]["size"] == saved["size"] and self._begins_like(name, values)
            )
            name = next((name for name in alike if self._has_values(name, picked)), None)
            if name:
                pairs[key] = name
                left.remove(name)
        return pairs

    def _begins_like(self, name: str, saved: np.ndarray) -> bool:
        """This is a quick first look, since a saver may rename each of a thousand tensors of one size."""
        place, value = self._first_picks.get(name, (len(saved), 0.0))
        return place < len(saved) and math.isclose(saved[place], value, rel_tol=0.02, abs_tol=1e-6)

    @cached_property
    def _first_picks(self) -> dict[str, tuple[int, float]]:
        return {
            name: (copy["first"], float(value))
            for name, copies in self.copies.items()
            for copy in copies
            for value in unpack(copy["values"])[:1]
        }

    def _has_values(self, name: str, picked: Picked) -> bool:
        values, is_equal = self.beside(name, picked)
        is_known = ~np.isnan(values)
        return bool(values[is_known].any() and is_equal[is_known].all())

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
        alike = [row for row in checkpoints if any(row["masters"]) and set(row["masters"]) <= read]
        if alike:
            omits_frozen = any(row.get("omits_frozen") for row in (export, alike[-1]))
            yield export | {"updates": alike[-1]["updates"], "omits_frozen": omits_frozen}


def _of_file(row: Saved, model: _Model, initial: _Model) -> Save:
    paired = model.paired(row)
    empty = [
        name
        for key, name in paired.items()
        if not row["tensors"][key]["size"] and model.tensors[name]["size"]
    ]
    if empty:
        return Save(row["updates"], row["by"], row["is_deepspeeds"], SaveOutcome.EMPTY, empty, len(paired))

    # Whoever loads what such a function wrote has no say in its sizes and keys.
    if row["is_meant_whole"] and not row["is_deepspeeds"]:
        for outcome, wrong in ((SaveOutcome.CUT, _cut(row, model)), (SaveOutcome.MISNAMED, _wrapped(paired))):
            if wrong:
                return Save(row["updates"], row["by"], False, outcome, wrong, len(row["tensors"]))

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
    outcome = SaveOutcome.RIGHT
    if unlike:
        outcome = SaveOutcome.WRONG if row["is_deepspeeds"] else _what_else(unlike, model, initial)
    return Save(row["updates"], row["by"], row["is_deepspeeds"], outcome, list(unlike), compared)


def _cut(row: Saved, model: _Model) -> list[str]:
    """A script may trim the padding of a vocabulary, but hardly most tensors."""
    trained = {key: name for key, name in model.named(row).items() if model.tensors[name]["is_trained"]}
    smaller = [
        name
        for key, name in trained.items()
        if row["tensors"][key]["picked"] and row["tensors"][key]["size"] < model.tensors[name]["size"]
    ]
    return smaller if len(smaller) > max(2, len(trained) / 2) else []


def _wrapped(paired: dict[str, str]) -> list[str]:
    """These keys tell of torch.compile or DDP, which the model that is to load them will be without."""
    return [
        key
        for key, name in paired.items()
        if "_orig_mod" in key.split(".") or (key.startswith("module.") and not name.startswith("module."))
    ]


def _what_else(unlike: dict[str, Picked], model: _Model, initial: _Model) -> SaveOutcome:
    """A script may save an average, its best model so far or another one, all under the same names."""
    saved = np.concatenate([unpack(picked["values"]) for picked in unlike.values()])
    trained = np.concatenate([model.beside(name, picked)[0] for name, picked in unlike.items()])
    at_first = [initial.beside(name, picked) for name, picked in unlike.items()]
    first, is_first = (np.concatenate(part) for part in zip(*at_first, strict=True))
    if not saved.any() or not np.isfinite(saved).all():
        return SaveOutcome.BLANK
    is_known = ~np.isnan(first + trained)
    if is_known.any() and is_first[is_known].all():
        return SaveOutcome.UNTRAINED
    way, *distances = (
        np.linalg.norm(each[is_known]) for each in (trained - first, saved - first, saved - trained)
    )
    return SaveOutcome.EARLIER if max(distances) < NEAR_THE_WAY * way else SaveOutcome.OTHER


def _left_out_by_deepspeed(rows: list[Saved], model: _Model) -> Iterator[Save]:
    """Its exports promise a state dict that loads strictly. One may be cut into several files."""
    first = rows[0]
    saved = {name for row in rows for name in model.paired(row).values()}
    named = {name for row in rows for name in model.named(row).values()}
    omits_frozen = not first["is_meant_whole"] or all(row.get("omits_frozen") for row in rows)
    # The exporter takes frozen weights from the model itself, whatever its state dict has.
    has_frozen = not omits_frozen and (bool(first["read"]) or model.is_state_dict)
    due = [
        name
        for name, each in model.tensors.items()
        if each["size"] and (each["is_trained"] or each.get("is_buffer") or has_frozen)
    ]
    weights = [name for name in due if not model.tensors[name].get("is_buffer")]
    lacking = [
        name for name in weights if name not in (saved if model.tensors[name]["is_trained"] else named)
    ]
    outcome = SaveOutcome.INCOMPLETE
    if not lacking and model.is_state_dict:
        lacking = model.lacking_names(rows, due)
        outcome = SaveOutcome.NAMES_LACKING
    if lacking:
        yield Save(first["updates"], first["by"], True, outcome, lacking, len(saved))


def _is_mere_extra(rows: list[Saved], model: _Model, is_last: bool) -> bool:
    """Beside a checkpoint only the final model must be whole. Trainer writes one with no tensors at all."""
    return not (is_last and any(row["is_meant_whole"] and model.paired(row) for row in rows))


def _left_out_by_script(first: Saved, rows: list[Saved], model: _Model, moved: list[str]) -> Iterator[Save]:
    """A model may be cut into several files, so `rows` are all of the step that `first` is of."""
    pairs = [model.paired(row) for row in rows]
    saved = {name for paired in pairs for name in paired.values()}
    weights = [name for name, each in model.tensors.items() if each["size"] and not each.get("is_buffer")]
    lacking = [name for name in weights if name not in saved and model.tensors[name]["is_trained"]]
    has_strange_keys = any(len(paired) < _floats_in(row) for row, paired in zip(rows, pairs, strict=True))
    outcome = SaveOutcome.PARTIAL
    if lacking and first["is_meant_whole"] and not has_strange_keys:
        outcome = SaveOutcome.INCOMPLETE
    elif not lacking and model.is_state_dict and not has_strange_keys:
        has_every_weight = saved.issuperset(weights)
        lacking = [name for name in moved if name not in saved]
        if lacking and has_every_weight:
            outcome = SaveOutcome.NO_BUFFERS
        elif has_every_weight and all(row["by"] == "torch.save" for row in rows):
            # Other savers drop the names of tied weights, and their loaders tie them again.
            lacking = model.lacking_names(
                rows, [name for name, each in model.tensors.items() if each["size"]]
            )
    if lacking:
        yield Save(first["updates"], first["by"], False, outcome, lacking, len(saved))


def _floats_in(row: Saved) -> int:
    return sum(each["picked"] is not None for each in row["tensors"].values())


def _of_checkpoint(rows: list[Checkpointed]) -> Iterator[Save]:
    """Whichever rank holds a tensor, some rank must have written it. Zeros tell nothing."""
    written = {0}.union(*(row["written"] for row in rows))
    if len(written) == 1:
        return  # Another process or library does the writing.
    weights = {each for row in rows for each in row["weights"] + row["masters"]}
    moments = {each for row in rows for each in row["moments"]}
    outcome = SaveOutcome.RIGHT
    if not weights <= written:
        outcome = SaveOutcome.WRONG
    elif not moments <= written:
        outcome = SaveOutcome.NO_OPTIMIZER
    yield Save(rows[0]["updates"], "save_checkpoint", True, outcome, [], len(weights))
