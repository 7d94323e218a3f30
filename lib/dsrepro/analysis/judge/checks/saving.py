"""The check `saving`: does what a watched script wrote hold the trained weights?

The ranks record three kinds of rows (`contract/weights.py`), each with the number of updates made so far:

    Held          About 32 elements of each tensor in the model, as training begins and at each save.
    Saved         The same elements of each tensor that was handed to torch.save or safetensors.
    Checkpointed  Fingerprints of what a rank held and wrote in `save_checkpoint`, where tensors lack names.

`saves_in` pairs each file's keys with the model's tensors, compares their values, and looks for tensors that
no file has. `deciding_save` then picks the outcome that the verdict goes by. DeepSpeed's own functions are
held to their promise. A script is given more room, as it may mean to save an average, an adapter or a part.
`analysis/watching` calls both, and docs/checkpoints.md lists the outcomes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dsrepro.contract.recording import unpack
from dsrepro.contract.weights import Checkpointed, Held, HeldTensor, KeyMatcher, Picked, Saved, are_close
from dsrepro.values.recording import Recording

# An average or an earlier copy is about as near to both ends of a training as they are to each other.
_NEAR_THE_WAY = 1.5


class SaveOutcome(Enum):
    """What came of a save, from the worst to the best. Each value is the `kind` of a finding's cause."""

    # These fail the check.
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
    # These may be meant, and leave the verdict in doubt.
    OTHER = "other weights saved"
    NO_BUFFERS = "buffers not saved"
    # These do not stand in the way of an `agrees`.
    EARLIER = "earlier weights saved"
    PARTIAL = "part of the model saved"
    RIGHT = "right"


FAULTS = tuple(SaveOutcome)[: list(SaveOutcome).index(SaveOutcome.OTHER)]
DOUBTS = (SaveOutcome.OTHER, SaveOutcome.NO_BUFFERS)


@dataclass(frozen=True)
class Save:
    """What one call of a saving function came to."""

    updates: int
    """It was called after so many updates."""
    by: str
    """The name of the function."""
    is_deepspeeds: bool
    outcome: SaveOutcome
    tensors: list[str] = field(default_factory=list)
    """The tensors that the outcome is about."""
    compared: int = 0
    """So many tensors were compared."""


class _ModelValues(NamedTuple):
    """What the model held at the places that were picked from a saved tensor."""

    values: np.ndarray
    """These are NaN where no rank recorded that place."""
    is_equal: np.ndarray
    """Whether any copy in the model equals the saved value, up to one rounding."""


def saves_in(recording: Recording) -> list[Save]:
    """Judges every save that was recorded. One call can have several outcomes."""
    ranks = recording.ranks.values()
    held = [row for recorded in ranks for row in recorded.held]
    checkpoints = [row for recorded in ranks for row in recorded.checkpointed]
    calls = [row for recorded in ranks for row in recorded.saved]
    files = [row for row in calls if not row.get("is_declined")]
    files += _dated_exports(recording.exports, checkpoints)
    save_points = sorted({row["updates"] for row in [*files, *checkpoints]})
    last_point = max(save_points, default=-1)

    # A call that wrote nothing counts only if no save follows. A script may fall back on another way to
    # save, as Trainer does.
    saves = [
        Save(row["updates"], row["by"], is_deepspeeds=False, outcome=SaveOutcome.DECLINED)
        for row in calls
        if row.get("is_declined") and row["updates"] > last_point
    ]

    initial = _HeldModel([row for row in held if not row["updates"]])
    for updates in save_points:
        saves += _judge_save_point(
            files=[row for row in files if row["updates"] == updates],
            checkpoints=[row for row in checkpoints if row["updates"] == updates],
            model=_HeldModel([row for row in held if row["updates"] == updates]),
            initial=initial,
            is_last=updates == last_point,
        )

    for recorded in ranks:
        if recorded.removed:
            updates = recorded.removed["updates"]
            saves.append(Save(updates, "save_pretrained", is_deepspeeds=False, outcome=SaveOutcome.REMOVED))
    return saves


def deciding_save(saves: list[Save]) -> Save | None:
    """Returns the worst save that counts, which the verdict goes by."""
    # A script may save other weights, as long as it also saves the trained ones, then or later.
    latest_right = max((save.updates for save in saves if save.outcome == SaveOutcome.RIGHT), default=-1)
    excusable = (SaveOutcome.UNTRAINED, SaveOutcome.OTHER, SaveOutcome.EARLIER)
    counted = [save for save in saves if save.outcome not in excusable or save.updates > latest_right]
    return min(counted, key=lambda save: list(SaveOutcome).index(save.outcome), default=None)


class _HeldModel:
    """The weights that the ranks held between them after one step, and how a file's keys fit them.

    A *key* names a tensor in a file, and a *name* one in the model. A tied weight goes by its first name.
    """

    def __init__(self, rows: list[Held]) -> None:
        self.tensors: dict[str, HeldTensor] = {}
        self.copies: dict[str, list[Picked]] = {}
        """The picks from every copy of each tensor that any rank has. A shard has only some of the places."""
        for row in rows:
            for name, tensor in row["tensors"].items():
                self.tensors[name] = tensor
                self.copies.setdefault(name, []).extend(tensor["copies"])
        self.is_state_dict = all(row.get("is_state_dict") for row in rows)
        """Whether the model's state dict has all these names, since nothing overrides it or hooks into it."""

        self._first_name = {}
        for name, tensor in self.tensors.items():
            for alias in (name, *tensor["aliases"]):
                self._first_name[alias] = name
        self._names = KeyMatcher(self._first_name)

    def names_by_key(self, file: Saved) -> dict[str, str]:
        """Returns the tensor that each key stands for, leaving out the keys that fit none."""
        names = {}
        for key in file["tensors"]:
            alias = self._names.of(key)
            if alias:
                names[key] = self._first_name[alias]
        # A script's saver may have keys of its own, as peft has for a trained prompt.
        if not file["is_deepspeeds"]:
            names |= self._pair_by_value(file, names)
        return names

    def comparable_names(self, file: Saved) -> dict[str, str]:
        """Returns `names_by_key` for the keys whose tensor has the model's size, or is empty."""
        return {
            key: name
            for key, name in self.names_by_key(file).items()
            if file["tensors"][key]["size"] in (0, self.tensors[name]["size"])
        }

    def values_beside(self, name: str, picked: Picked) -> _ModelValues:
        """Holds the picks of a saved tensor against every copy of the model's tensor."""
        saved = unpack(picked["values"])
        values = np.full(len(saved), np.nan)
        is_equal = np.zeros(len(saved), bool)
        for copy in self.copies.get(name, []):
            room = max(0, len(saved) - copy["first"])
            copy_values = unpack(copy["values"])[:room]
            places = slice(copy["first"], copy["first"] + len(copy_values))
            values[places] = copy_values
            is_equal[places] |= are_close(saved[places], copy_values, picked["dtype"], copy["dtype"])
        return _ModelValues(values, is_equal)

    def unsaved_names(self, files: list[Saved], tensors: list[str]) -> list[str]:
        """Returns every name of these tensors, tied ones too, that no key in the files stands for."""
        saved = {self._names.of(key) for file in files for key in file["tensors"]}
        aliases = [alias for name in tensors for alias in (name, *self.tensors[name]["aliases"])]
        return [alias for alias in aliases if self._names.of(alias) not in saved]

    def buffers_changed_since(self, initial: "_HeldModel") -> list[str]:
        """Returns the buffers that training has changed, such as the running statistics of a batch norm."""
        changed = []
        for name, tensor in self.tensors.items():
            is_known_buffer = tensor.get("is_buffer") and name in initial.copies
            if is_known_buffer and any(copy not in initial.copies[name] for copy in self.copies[name]):
                changed.append(name)
        return changed

    def _pair_by_value(self, file: Saved, paired: dict[str, str]) -> dict[str, str]:
        """Pairs the keys that fit no name with trained tensors that are left over and have their values."""
        taken = set(paired.values())
        unpaired = [
            name for name, tensor in self.tensors.items() if tensor["is_trained"] and name not in taken
        ]
        pairs = {}
        for key, saved in file["tensors"].items():
            picked = saved["picked"]
            if key in paired or not picked:
                continue
            values = unpack(picked["values"])
            candidates = (
                name
                for name in unpaired
                if self.tensors[name]["size"] == saved["size"] and self._begins_like(name, values)
            )
            match = next((name for name in candidates if self._has_values(name, picked)), None)
            if match:
                pairs[key] = match
                unpaired.remove(match)
        return pairs

    def _begins_like(self, name: str, saved: np.ndarray) -> bool:
        """Takes a quick look at one pick, since a saver may rename each of a thousand tensors of one size."""
        if name not in self._one_pick:
            return False
        place, value = self._one_pick[name]
        return place < len(saved) and math.isclose(saved[place], value, rel_tol=0.02, abs_tol=1e-6)

    @cached_property
    def _one_pick(self) -> dict[str, tuple[int, float]]:
        """For each tensor, this has the place and the value of the first pick of one of its copies."""
        picks = {}
        for name, copies in self.copies.items():
            for copy in copies:
                values = unpack(copy["values"])
                if len(values):
                    picks[name] = (copy["first"], float(values[0]))
        return picks

    def _has_values(self, name: str, picked: Picked) -> bool:
        """Whether the tensor equals these picks wherever it is known. Zeros alone would fit too many."""
        values, is_equal = self.values_beside(name, picked)
        is_known = ~np.isnan(values)
        return bool(values[is_known].any() and is_equal[is_known].all())


def _dated_exports(exports: list[Saved], checkpoints: list[Checkpointed]) -> Iterator[Saved]:
    """Dates each export by the checkpoint whose master weights it read. One of another run's is left out."""
    for export in exports:
        read = set(export["read"])
        sources = [row for row in checkpoints if any(row["masters"]) and set(row["masters"]) <= read]
        if sources:
            source = sources[-1]
            omits_frozen = bool(export.get("omits_frozen") or source.get("omits_frozen"))
            yield export | {"updates": source["updates"], "omits_frozen": omits_frozen}


def _judge_save_point(
    files: list[Saved], checkpoints: list[Checkpointed], model: _HeldModel, initial: _HeldModel, is_last: bool
) -> list[Save]:
    """Judges all that was written after the same number of updates."""
    # Is what was written right? A file in which nothing could be compared has not shown that.
    written = [_judge_file(file, model, initial) for file in files]
    written += _judge_checkpoint(checkpoints)
    has_checkpoint = any(save.by == "save_checkpoint" for save in written)
    saves = [save for save in written if save.compared or save.outcome != SaveOutcome.RIGHT]

    # Is anything left out? A model may be cut into several files, so this is asked once for each function.
    for saver in dict.fromkeys(file["by"] for file in files):
        saver_files = [file for file in files if file["by"] == saver]
        if saver_files[0]["is_deepspeeds"]:
            saves += _left_out_by_deepspeed(saver_files, model)
        # Beside a checkpoint, only the final model must be whole.
        elif not has_checkpoint or (is_last and _is_meant_as_model(saver_files, model)):
            # Snapshots of the weights alone are common, so only the last save needs the buffers.
            changed_buffers = model.buffers_changed_since(initial) if is_last else []
            saves += _left_out_by_script(saver_files[0], files, model, changed_buffers)
    return saves


def _judge_file(file: Saved, model: _HeldModel, initial: _HeldModel) -> Save:
    """Judges the tensors that are in one file: first their sizes and keys, and then their values."""
    names = model.comparable_names(file)
    # Under ZeRO-3, one rank's `state_dict` has an empty tensor for each partitioned weight.
    empty = [
        name
        for key, name in names.items()
        if not file["tensors"][key]["size"] and model.tensors[name]["size"]
    ]
    if empty:
        return _save_of(file, SaveOutcome.EMPTY, empty, compared=len(names))

    # Whoever loads what a function such as `save_pretrained` wrote has no say in its sizes and keys.
    if file["is_meant_whole"] and not file["is_deepspeeds"]:
        cut = _cut_tensors(file, model)
        if cut:
            return _save_of(file, SaveOutcome.CUT, cut, compared=len(file["tensors"]))
        wrapped = _keys_with_wrapper(names)
        if wrapped:
            return _save_of(file, SaveOutcome.MISNAMED, wrapped, compared=len(file["tensors"]))

    unequal: dict[str, Picked] = {}
    compared = 0
    for key, name in names.items():
        picked = file["tensors"][key]["picked"]
        # A script may change frozen weights as it saves, as when it merges LoRA into them.
        if picked and (file["is_deepspeeds"] or model.tensors[name]["is_trained"]):
            values, is_equal = model.values_beside(name, picked)
            is_known = ~np.isnan(values)
            if is_known.any():
                compared += 1
            if not is_equal[is_known].all():
                unequal[name] = picked

    if not unequal:
        outcome = SaveOutcome.RIGHT
    elif file["is_deepspeeds"]:
        outcome = SaveOutcome.WRONG
    else:
        outcome = _classify_other_weights(unequal, model, initial)
    return _save_of(file, outcome, list(unequal), compared)


def _save_of(file: Saved, outcome: SaveOutcome, tensors: list[str], compared: int) -> Save:
    return Save(file["updates"], file["by"], file["is_deepspeeds"], outcome, tensors, compared)


def _cut_tensors(file: Saved, model: _HeldModel) -> list[str]:
    """Returns the trained tensors that are smaller in the file, if most of them are."""
    trained = {
        key: name for key, name in model.names_by_key(file).items() if model.tensors[name]["is_trained"]
    }
    smaller = [
        name
        for key, name in trained.items()
        if file["tensors"][key]["picked"] and file["tensors"][key]["size"] < model.tensors[name]["size"]
    ]
    # A script may trim the padding of a vocabulary, but hardly most tensors.
    return smaller if len(smaller) > max(2, len(trained) / 2) else []


def _keys_with_wrapper(names: dict[str, str]) -> list[str]:
    """Returns the keys with torch.compile's or DDP's prefix, which the model that loads them will lack."""
    return [
        key
        for key, name in names.items()
        if "_orig_mod" in key.split(".") or (key.startswith("module.") and not name.startswith("module."))
    ]


def _classify_other_weights(
    unequal: dict[str, Picked], model: _HeldModel, initial: _HeldModel
) -> SaveOutcome:
    """Tells what a script saved in place of the trained weights. It may be an average, or its best so far."""
    saved = np.concatenate([unpack(picked["values"]) for picked in unequal.values()])
    if not saved.any() or not np.isfinite(saved).all():
        return SaveOutcome.BLANK

    trained = np.concatenate([model.values_beside(name, picked).values for name, picked in unequal.items()])
    at_start = [initial.values_beside(name, picked) for name, picked in unequal.items()]
    untrained = np.concatenate([part.values for part in at_start])
    equals_untrained = np.concatenate([part.is_equal for part in at_start])
    is_known = ~np.isnan(untrained + trained)
    if is_known.any() and equals_untrained[is_known].all():
        return SaveOutcome.UNTRAINED

    whole_way = np.linalg.norm((trained - untrained)[is_known])
    from_start = np.linalg.norm((saved - untrained)[is_known])
    from_end = np.linalg.norm((saved - trained)[is_known])
    is_near_the_way = max(from_start, from_end) < _NEAR_THE_WAY * whole_way
    return SaveOutcome.EARLIER if is_near_the_way else SaveOutcome.OTHER


def _judge_checkpoint(rows: list[Checkpointed]) -> Iterator[Save]:
    """Judges one `save_checkpoint`: whichever rank holds a tensor, some rank must have written it."""
    # Zeros tell nothing, so the fingerprint 0 always counts as written.
    written = {0}.union(*(row["written"] for row in rows))
    if len(written) == 1:
        return  # There is no checkpoint, or another process or library does the writing.
    weights = {fingerprint for row in rows for fingerprint in row["weights"] + row["masters"]}
    moments = {fingerprint for row in rows for fingerprint in row["moments"]}
    outcome = SaveOutcome.RIGHT
    if not weights <= written:
        outcome = SaveOutcome.WRONG
    elif not moments <= written:
        outcome = SaveOutcome.NO_OPTIMIZER
    yield Save(
        rows[0]["updates"], "save_checkpoint", is_deepspeeds=True, outcome=outcome, compared=len(weights)
    )


def _left_out_by_deepspeed(files: list[Saved], model: _HeldModel) -> Iterator[Save]:
    """Reports what an export lacks. DeepSpeed's exports promise a state dict that loads strictly."""
    first = files[0]
    saved = {name for file in files for name in model.comparable_names(file).values()}
    saved_in_any_size = {name for file in files for name in model.names_by_key(file).values()}
    omits_frozen = not first["is_meant_whole"] or all(file.get("omits_frozen") for file in files)
    # An export from a checkpoint has the model's frozen weights, whatever its state dict has.
    needs_frozen = not omits_frozen and (bool(first["read"]) or model.is_state_dict)
    due = [
        name
        for name, tensor in model.tensors.items()
        if tensor["size"] and (tensor["is_trained"] or tensor.get("is_buffer") or needs_frozen)
    ]

    missing = []
    for name in due:
        tensor = model.tensors[name]
        is_there = name in (saved if tensor["is_trained"] else saved_in_any_size)
        if not is_there and not tensor.get("is_buffer"):
            missing.append(name)
    if missing:
        yield _save_of(first, SaveOutcome.INCOMPLETE, missing, compared=len(saved))
    elif model.is_state_dict:
        # Every weight is there, but a strict load also wants the buffers, and each name of a tied weight.
        unsaved = model.unsaved_names(files, due)
        if unsaved:
            yield _save_of(first, SaveOutcome.NAMES_LACKING, unsaved, compared=len(saved))


def _is_meant_as_model(files: list[Saved], model: _HeldModel) -> bool:
    """Whether the files promise the whole model and have some of it. Trainer writes one with no tensors."""
    return any(file["is_meant_whole"] and model.comparable_names(file) for file in files)


def _left_out_by_script(
    first: Saved, files: list[Saved], model: _HeldModel, changed_buffers: list[str]
) -> Iterator[Save]:
    """Reports what no file of a save point has, as an outcome of the call that wrote `first`."""
    names_by_file = [model.comparable_names(file) for file in files]
    saved = {name for names in names_by_file for name in names.values()}
    # A key that fits no tensor may hold one that seems to be missing.
    has_unknown_keys = any(
        len(names) < _count_picked(file) for file, names in zip(files, names_by_file, strict=True)
    )
    tensors = [name for name, tensor in model.tensors.items() if tensor["size"]]
    weights = [name for name in tensors if not model.tensors[name].get("is_buffer")]

    missing = [name for name in weights if name not in saved and model.tensors[name]["is_trained"]]
    if missing:
        is_fault = first["is_meant_whole"] and not has_unknown_keys
        outcome = SaveOutcome.INCOMPLETE if is_fault else SaveOutcome.PARTIAL
        yield _save_of(first, outcome, missing, compared=len(saved))
        return
    if not model.is_state_dict or has_unknown_keys:
        return

    has_every_weight = saved.issuperset(weights)
    missing_buffers = [name for name in changed_buffers if name not in saved]
    if missing_buffers:
        outcome = SaveOutcome.NO_BUFFERS if has_every_weight else SaveOutcome.PARTIAL
        yield _save_of(first, outcome, missing_buffers, compared=len(saved))
    # Other savers than torch.save drop the names of tied weights, and their loaders tie them again.
    elif has_every_weight and all(file["by"] == "torch.save" for file in files):
        unsaved = model.unsaved_names(files, tensors)
        if unsaved:
            yield _save_of(first, SaveOutcome.PARTIAL, unsaved, compared=len(saved))


def _count_picked(file: Saved) -> int:
    """Counts the file's tensors that have picks. Integers, and quantized or sharded tensors, have none."""
    return sum(tensor["picked"] is not None for tensor in file["tensors"].values())
