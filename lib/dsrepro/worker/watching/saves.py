"""What a script saved, and what its weights were at that moment.

`on_files.py` calls `Saves` after each save. Under ZeRO no rank can tell alone whether a file is right, since
it holds only its shards. So nothing is concluded here. These lines are written, and the judge compares them:

    held            a snapshot: a few elements of each weight in this rank, before training and at each save
    saved           the same elements of each tensor that was handed to `torch.save` or safetensors
    checkpointed    for `save_checkpoint`, the fingerprints of this rank's tensors and of all that it wrote
    removed         shards that are gone when the rank ends, though their index lists them

`zero_to_fp32.py` may run in a process that is no rank, so what it exports goes into a file of its own.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from types import FrameType
from typing import Any

from torch import Tensor, nn

from dsrepro.contract.folder import EXPORT_PREFIX
from dsrepro.contract.recording import Row, unpack
from dsrepro.contract.weights import Held, HeldTensor, KeyMatcher, Saved, SavedTensor, are_close
from dsrepro.system.files import write_json
from dsrepro.worker.models import shape_of
from dsrepro.worker.recorder.stack import frames_from
from dsrepro.worker.transfers import Later
from dsrepro.worker.watching.copies import (
    Copies,
    all_tensors_in,
    fingerprints,
    is_readable,
    masters_and_moments,
    persistent_buffers,
    picks_of,
    read_copies,
)
from dsrepro.worker.watching.training import WatchedTraining, unwrapped
from dsrepro.worker.watching.writer import plain_names

# DeepSpeed's functions that save or export have an argument of this name.
OMITS_FROZEN = "exclude_frozen_parameters"
# The saves of so many steps are written at once. Later ones replace each other, and the last is written.
_FIRST_STEPS_KEPT = 8
_MOST_LINES_IN_A_STEP = 200
_DEEPEST_STATE_DICT = 2
_EXPORTER = "zero_to_fp32.py"
# These functions promise to save a whole model. They are looked for on the stack of each save.
_MODEL_SAVERS = ("save_pretrained", "save_16bit_model")


class Saves:
    """Writes the lines about saving. Each has the number of `updates` that had been made by then."""

    def __init__(self, folder: Path, write: Callable[[Row], None]) -> None:
        self.written_in_checkpoint: set[int] | None = None
        """While `save_checkpoint` runs, the fingerprints of all that `torch.save` has been given."""
        self._folder = folder
        self._write = write
        self._steps_with_saves: set[int] = set()
        self._latest_lines: list[Row] = []

        self._last_snapshot: Held | None = None
        self._open_snapshot: tuple[Held, Later[Copies]] | None = None

        self._read_by_exporter: set[int] = set()
        self._exports = 0
        self._converted: Saved | None = None
        """The latest export that the script was handed, and may go on to save."""

        self._latest_paths: set[Path] = set()
        self._updates_at_latest_paths = 0

    # Snapshots of the weights.

    def snapshot(self, training: WatchedTraining, updates: int) -> None:
        self.begin_snapshot(training, updates)
        self.finish_snapshot()

    def begin_snapshot(self, training: WatchedTraining, updates: int) -> None:
        """Captures the weights as they are, without waiting. `finish_snapshot` writes their line."""
        self.finish_snapshot()
        names_of: dict[Tensor, list[str]] = {}
        buffers: set[Tensor] = set()
        for prefix, root in training.roots.items():
            for name, weight in root.named_parameters(remove_duplicate=False):
                names_of.setdefault(training.stored(weight), []).append(prefix + name)
            for name, module, attribute in persistent_buffers(root):
                buffer = getattr(module, attribute)
                buffers.add(buffer)
                names_of.setdefault(buffer, []).append(prefix + name)

        # A tied weight goes by its first name, and the others are its aliases.
        first_names = plain_names(names[0] for names in names_of.values())
        weights = dict(zip(first_names, names_of, strict=True))
        trained = set(training.weights.values())
        copies = read_copies(weights, training.readable_shards())
        tensors: dict[str, HeldTensor] = {
            name: {
                "size": shape_of(weight).numel(),
                "aliases": names_of[weight][1:],
                "is_trained": weight in trained,
                "copies": [],
                "is_buffer": weight in buffers,
            }
            for name, weight in weights.items()
        }
        held: Held = {"row": "held", "updates": updates, "tensors": tensors}
        held["is_state_dict"] = all(map(_has_plain_state_dict, training.roots.values()))
        self._open_snapshot = (held, copies)

    def finish_snapshot(self) -> None:
        """This may wait for the device."""
        if self._open_snapshot is None:
            return
        held, copies = self._open_snapshot
        self._open_snapshot = None
        for name, picks_by_copy in copies().items():
            held["tensors"][name]["copies"] = [
                picks_by_copy[copy].packed() for copy in ("model", "master") if copy in picks_by_copy
            ]
        # One save may write many files, and each asks for a snapshot.
        if held != self._last_snapshot:
            self._last_snapshot = held
            self._add_line(held, held["updates"])

    # Files and checkpoints.

    def after_file(self, content: Any, by: str, training: WatchedTraining | None, updates: int) -> None:
        """The function `by` has written `content`. What that was meant to be is told by who called it."""
        # With this frame in it, the list would be a cycle that keeps `content` alive until a collection.
        frames = frames_from(sys._getframe(1))
        exporter_frames = [frame for frame in frames if _is_in_exporter(frame)]
        saver = next((frame for frame in reversed(frames) if frame.f_code.co_name in _MODEL_SAVERS), None)
        if self.written_in_checkpoint is not None:
            self.written_in_checkpoint.update(fingerprints(all_tensors_in(content)))
        elif exporter_frames:
            omits_frozen = any(frame.f_locals.get(OMITS_FROZEN) for frame in exporter_frames)
            self._write_export(self._export_line(content, omits_frozen))
        else:
            # Only torch.save keeps an export as it is. The others drop the second names of tied weights.
            if by == "torch.save" and not saver:
                self._note_if_converted(content)
            if training:
                self._note_state_dicts(content, by, saver, training, updates)

    def _note_state_dicts(
        self, content: Any, by: str, saver: FrameType | None, training: WatchedTraining, updates: int
    ) -> None:
        """Writes a line for each state dict in `content` that is the trained model's, or is meant to be."""
        saver_locals = saver.f_locals if saver else {}
        owner = saver_locals.get("self")
        is_by_engine = owner is not None and owner is training.engine
        is_by_model = isinstance(owner, nn.Module) and unwrapped(owner) in training.roots.values()
        is_meant_whole = is_by_engine or is_by_model
        names = KeyMatcher(
            prefix + name
            for prefix, root in training.roots.items()
            for name, _ in chain(root.named_parameters(), root.named_buffers())
        )
        for state in _state_dicts_in(content):
            if is_meant_whole or any(map(names.of, state)):
                self.snapshot(training, updates)
                row = _saved_line(state, saver.f_code.co_name if saver else by, updates)
                row["is_deepspeeds"] = is_by_engine
                row["is_meant_whole"] = is_meant_whole
                row["omits_frozen"] = bool(saver_locals.get(OMITS_FROZEN))
                self._add_line(row, updates)

    def after_declining(self, updates: int) -> None:
        """Under ZeRO-3, `save_16bit_model` writes nothing unless the config lets it gather the weights."""
        row = _saved_line({}, "save_16bit_model", updates)
        row["is_declined"] = True
        self._add_line(row, updates)

    def after_checkpoint(
        self, training: WatchedTraining, updates: int, written: set[int], omits_frozen: bool
    ) -> None:
        masters, moments = masters_and_moments(training)
        # Of the weights that it has partitioned, ZeRO-3 writes only the master weights.
        whole = [weight for weight in training.weights.values() if not hasattr(weight, "ds_tensor")]
        self.snapshot(training, updates)
        row: Row = {
            "row": "checkpointed",
            "updates": updates,
            "weights": fingerprints(whole),
            "masters": fingerprints(masters.values()),
            "moments": fingerprints(moments),
            "written": sorted(written),
            "omits_frozen": omits_frozen,
        }
        self._add_line(row, updates)

    def note_path(self, path: Path, updates: int) -> None:
        """Remembers the files of the latest step that saved any, so that `finish` can look for them."""
        if updates != self._updates_at_latest_paths:
            self._latest_paths = set()
            self._updates_at_latest_paths = updates
        self._latest_paths.add(path)

    def finish(self) -> None:
        """Writes what has been kept back until the rank's end."""
        gone = {path for path in self._latest_paths if not os.path.lexists(path)}
        # A script may rename or delete what it has saved, but hardly the shards without their index.
        listed: set[Path] = set()
        for folder in {path.parent for path in gone}:
            listed.update(_shards_listed_in(folder))
        if removed := gone & listed:
            self._write({"row": "removed", "updates": self._updates_at_latest_paths, "shards": len(removed)})
        for row in self._latest_lines:
            self._write(row)
        self._latest_lines = []

    def _add_line(self, row: Row, updates: int) -> None:
        if updates not in self._steps_with_saves:
            self._steps_with_saves.add(updates)
            self._latest_lines = []
        if len(self._steps_with_saves) <= _FIRST_STEPS_KEPT:
            self._write(row)
        elif len(self._latest_lines) < _MOST_LINES_IN_A_STEP:
            self._latest_lines.append(row)

    # Exports by zero_to_fp32.py.

    def before_converting(self) -> None:
        self._read_by_exporter = set()

    def after_reading(self, content: Any) -> None:
        """Notes what the exporter reads, by which the judge pairs an export with its checkpoint."""
        if any(map(_is_in_exporter, frames_from(sys._getframe()))):
            if self._exports:
                # Reading again after it has written begins another export.
                self._read_by_exporter = set()
                self._exports = 0
            self._read_by_exporter.update(fingerprints(all_tensors_in(content)))

    def after_converting(self, state: Mapping[str, Any], omits_frozen: bool) -> None:
        """A lazy export has no values yet. It is judged if the exporter goes on to write it."""
        is_lazy = not all(isinstance(value, Tensor) for value in state.values())
        self._converted = None if is_lazy else self._export_line(state, omits_frozen)

    def _note_if_converted(self, content: Any) -> None:
        """What a script saves as the exporter gave it, or only renamed or cast, is the exporter's work."""
        converted = self._converted
        if converted and any(_is_copy_of(converted, state) for state in _state_dicts_in(content)):
            self._write_export(converted)
            self._converted = None

    def _export_line(self, state: Mapping[str, Tensor], omits_frozen: bool) -> Saved:
        return _saved_line(state, _EXPORTER, updates=0) | {
            "is_deepspeeds": True,
            "is_meant_whole": True,
            "read": sorted(self._read_by_exporter),
            "omits_frozen": omits_frozen,
        }

    def _write_export(self, row: Saved) -> None:
        self._exports += 1
        number = len(list(self._folder.glob(f"{EXPORT_PREFIX}*")))
        write_json(self._folder / f"{EXPORT_PREFIX}{number}-{os.getpid()}.json", row)


def _is_in_exporter(frame: FrameType) -> bool:
    """DeepSpeed copies the exporter into each checkpoint, so it is known by its file's name."""
    return frame.f_code.co_filename.endswith(_EXPORTER)


def _state_dicts_in(content: Any, depth: int = 0) -> Iterator[dict[str, Tensor]]:
    """A script may save the model's tensors by themselves, beside others, or as the model itself."""
    if isinstance(content, nn.Module):
        buffers = {key: getattr(module, attribute) for key, module, attribute in persistent_buffers(content)}
        yield dict(content.named_parameters(remove_duplicate=False)) | buffers
    elif isinstance(content, Mapping):
        state = {
            key: value for key, value in content.items() if isinstance(key, str) and isinstance(value, Tensor)
        }
        is_empty_file = not content and depth == 0
        if state or is_empty_file:
            yield state
    if isinstance(content, Mapping | list | tuple) and depth < _DEEPEST_STATE_DICT:
        for part in content.values() if isinstance(content, Mapping) else content:
            if isinstance(part, Mapping | nn.Module):
                yield from _state_dicts_in(part, depth + 1)


def _saved_line(state: Mapping[str, Tensor], by: str, updates: int) -> Saved:
    return {
        "row": "saved",
        "updates": updates,
        "by": by,
        "is_deepspeeds": False,
        "is_meant_whole": False,
        "tensors": _describe_tensors(state),
        "read": [],
    }


def _describe_tensors(state: Mapping[str, Tensor]) -> dict[str, SavedTensor]:
    tensors: dict[str, SavedTensor] = {
        key: {"size": tensor.numel(), "picked": None} for key, tensor in state.items()
    }
    readable = {key: tensor for key, tensor in state.items() if is_readable(tensor)}
    for key, picks in zip(readable, picks_of(readable.values()), strict=True):
        tensors[key]["picked"] = picks.packed()
    return tensors


def _is_copy_of(export: Saved, state: Mapping[str, Tensor]) -> bool:
    """The tensors are paired by their order, since the script may have renamed them."""
    if len(state) != len(export["tensors"]):
        return False
    return all(map(_may_hold_same_values, export["tensors"].values(), _describe_tensors(state).values()))


def _may_hold_same_values(exported: SavedTensor, saved: SavedTensor) -> bool:
    if exported["size"] != saved["size"]:
        return False
    first = exported["picked"]
    second = saved["picked"]
    if not (first and second):
        return True
    is_close = are_close(unpack(first["values"]), unpack(second["values"]), first["dtype"], second["dtype"])
    return bool(is_close.all())


def _has_plain_state_dict(model: nn.Module) -> bool:
    """Whether nothing overrides or hooks `state_dict`. Calling it to see might issue collectives."""
    for module in model.modules():
        if module._state_dict_hooks:
            return False
        for method in ("state_dict", "_save_to_state_dict"):
            if getattr(getattr(module, method), "__func__", None) is not getattr(nn.Module, method):
                return False
    return True


def _shards_listed_in(folder: Path) -> list[Path]:
    """The files that the indexes of sharded models in this folder name. An index may hold anything."""
    shards: list[Path] = []
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        for index in folder.glob("*.index.json"):
            shards += [folder / name for name in json.loads(index.read_bytes())["weight_map"].values()]
    return shards
