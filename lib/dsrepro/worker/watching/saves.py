"""Keeps a few elements of all that a script saves, and of the weights that it has trained by then."""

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
from dsrepro.contract.weights import Held, HeldTensor, Names, Saved, SavedTensor, are_close
from dsrepro.system.files import write_json
from dsrepro.worker.models import shape_of
from dsrepro.worker.recorder.stack import frames_from
from dsrepro.worker.transfers import Later
from dsrepro.worker.watching.copies import (
    Copies,
    HeldRange,
    all_tensors_in,
    fingerprints,
    is_readable,
    optimizer_tensors,
    persistent_buffers,
    picks_of,
    read_copies,
)
from dsrepro.worker.watching.trainee import Trainee, unwrapped
from dsrepro.worker.watching.writer import plain_names

# The saves of later steps take each other's place, so that the last is always judged.
FIRST_STEPS_KEPT = 8
MOST_IN_A_STEP = 200
DEEPEST = 2
OMITS_FROZEN = "exclude_frozen_parameters"
_EXPORTER = "zero_to_fp32.py"
_SAVERS = ("save_pretrained", "save_16bit_model")


class Saves:
    def __init__(self, folder: Path, write: Callable[[Row], None]) -> None:
        self.written: set[int] | None = None
        """Within `save_checkpoint`, these are the fingerprints of what torch.save has been given."""
        self._folder = folder
        self._write = write
        self._steps: set[int] = set()
        self._latest: list[Row] = []
        self._last_held: Held | None = None
        self._unwritten: tuple[Held, Later[Copies]] | None = None
        self._exported_from: set[int] = set()
        self._exports = 0
        self._converted: Saved | None = None
        """This is the latest export that the script was handed, and may go on to save."""
        self._paths: set[Path] = set()
        self._paths_after = 0
        """The paths are those of the latest save, which came after so many updates."""

    def hold(self, trainee: Trainee, updates: int) -> None:
        self.begin_holding(trainee, updates)
        self.end_holding()

    def begin_holding(self, trainee: Trainee, updates: int) -> None:
        """Reads the weights as they are now. Their line is written by `end_holding`, which may wait."""
        self.end_holding()
        aliases: dict[Tensor, list[str]] = {}
        buffers: set[Tensor] = set()
        for prefix, root in trainee.roots.items():
            for name, weight in root.named_parameters(remove_duplicate=False):
                aliases.setdefault(trainee.stored(weight), []).append(prefix + name)
            for name, module, attribute in persistent_buffers(root):
                buffer = getattr(module, attribute)
                buffers.add(buffer)
                aliases.setdefault(buffer, []).append(prefix + name)
        names = plain_names(own[0] for own in aliases.values())
        weights = dict(zip(names, aliases, strict=True))
        trained = set(trainee.weights.values())
        copies = read_copies(weights, [] if trainee.obstacle() else trainee.shards())
        tensors: dict[str, HeldTensor] = {
            name: {
                "size": shape_of(weight).numel(),
                "aliases": aliases[weight][1:],
                "is_trained": weight in trained,
                "copies": [],
                "is_buffer": weight in buffers,
            }
            for name, weight in weights.items()
        }
        held: Held = {"row": "held", "updates": updates, "tensors": tensors}
        held["is_state_dict"] = all(map(_has_plain_state_dict, trainee.roots.values()))
        self._unwritten = held, copies

    def end_holding(self) -> None:
        if self._unwritten is None:
            return
        held, copies = self._unwritten
        self._unwritten = None
        for name, own in copies().items():
            held["tensors"][name]["copies"] = [
                own[copy].packed() for copy in ("model", "master") if copy in own
            ]
        if held != self._last_held:
            self._last_held = held
            self._add(held, held["updates"])

    def after_file(self, content: Any, by: str, trainee: Trainee | None, updates: int) -> None:
        """`content` has been written by the function `by`."""
        frames = frames_from(sys._getframe())
        exporting = [frame for frame in frames if frame.f_code.co_filename.endswith(_EXPORTER)]
        saver = next((frame for frame in reversed(frames) if frame.f_code.co_name in _SAVERS), None)
        if self.written is not None:
            self.written.update(fingerprints(all_tensors_in(content)))
        elif exporting:
            omits_frozen = any(frame.f_locals.get(OMITS_FROZEN) for frame in exporting)
            self._write_export(self._export_of(content, omits_frozen))
        else:
            # The other savers drop the names of tied weights, whatever they are given.
            if by == "torch.save" and not saver:
                self._note_if_converted(content)
            if trainee:
                self._note_models_tensors(content, by, saver, trainee, updates)

    def after_declining(self, updates: int) -> None:
        row = _saved({}, "save_16bit_model", updates)
        row["is_declined"] = True
        self._add(row, updates)

    def before_converting(self) -> None:
        self._exported_from = set()

    def after_converting(self, state: Mapping[str, Any], omits_frozen: bool) -> None:
        """A lazy export has no values yet. It is judged if the exporter goes on to write it."""
        is_lazy = not all(isinstance(each, Tensor) for each in state.values())
        self._converted = None if is_lazy else self._export_of(state, omits_frozen)

    def after_checkpoint(self, trainee: Trainee, updates: int, written: set[int], omits_frozen: bool) -> None:
        masters, moments = optimizer_tensors(trainee)
        # ZeRO-3 writes only the master weights.
        whole = [each for each in trainee.weights.values() if not hasattr(each, "ds_tensor")]
        self.hold(trainee, updates)
        row: Row = {
            "row": "checkpointed",
            "updates": updates,
            "weights": fingerprints(whole),
            "masters": fingerprints(masters.values()),
            "moments": fingerprints(moments),
            "written": sorted(written),
            "omits_frozen": omits_frozen,
        }
        self._add(row, updates)

    def after_reading(self, content: Any) -> None:
        """The exporter may run in a process of its own, so the judge pairs an export with its checkpoint."""
        if any(frame.f_code.co_filename.endswith(_EXPORTER) for frame in frames_from(sys._getframe())):
            if self._exports:
                self._exported_from = set()
                self._exports = 0
            self._exported_from.update(fingerprints(all_tensors_in(content)))

    def note_path(self, path: Path, updates: int) -> None:
        if updates != self._paths_after:
            self._paths = set()
            self._paths_after = updates
        self._paths.add(path)

    def finish(self) -> None:
        gone = {path for path in self._paths if not os.path.lexists(path)}
        listed = {shard for folder in {path.parent for path in gone} for shard in _shards_listed_in(folder)}
        if gone & listed:
            self._write({"row": "removed", "updates": self._paths_after, "shards": len(gone & listed)})
        for row in self._latest:
            self._write(row)
        self._latest = []

    def _add(self, row: Row, updates: int) -> None:
        if updates not in self._steps:
            self._steps.add(updates)
            self._latest = []
        if len(self._steps) <= FIRST_STEPS_KEPT:
            self._write(row)
        elif len(self._latest) < MOST_IN_A_STEP:
            self._latest.append(row)

    def _note_models_tensors(
        self, content: Any, by: str, saver: FrameType | None, trainee: Trainee, updates: int
    ) -> None:
        given = saver.f_locals if saver else {}
        owner = given.get("self")
        is_deepspeeds = owner is not None and owner is trainee.engine
        is_meant_whole = is_deepspeeds or (
            isinstance(owner, nn.Module) and unwrapped(owner) in trainee.roots.values()
        )
        names = Names(
            prefix + name
            for prefix, root in trainee.roots.items()
            for name, _ in chain(root.named_parameters(), root.named_buffers())
        )
        for state in _state_dicts_in(content):
            if is_meant_whole or any(map(names.of, state)):
                self.hold(trainee, updates)
                row = _saved(state, saver.f_code.co_name if saver else by, updates)
                row["is_deepspeeds"] = is_deepspeeds
                row["is_meant_whole"] = is_meant_whole
                row["omits_frozen"] = bool(given.get(OMITS_FROZEN))
                self._add(row, updates)

    def _note_if_converted(self, content: Any) -> None:
        """What a script saves as the exporter gave it, or only renamed or cast, is the exporter's work."""
        converted = self._converted
        if converted and any(_is_copy_of(converted, state) for state in _state_dicts_in(content)):
            self._write_export(converted)
            self._converted = None

    def _export_of(self, state: Mapping[str, Tensor], omits_frozen: bool) -> Saved:
        return _saved(state, _EXPORTER, 0) | {
            "is_deepspeeds": True,
            "is_meant_whole": True,
            "read": sorted(self._exported_from),
            "omits_frozen": omits_frozen,
        }

    def _write_export(self, row: Saved) -> None:
        self._exports += 1
        number = len(list(self._folder.glob(f"{EXPORT_PREFIX}*")))
        write_json(self._folder / f"{EXPORT_PREFIX}{number}-{os.getpid()}.json", row)


def _has_plain_state_dict(model: nn.Module) -> bool:
    """We cannot call `state_dict` to see, since it may issue collectives."""
    return not any(
        module._state_dict_hooks or getattr(getattr(module, name), "__func__", None) is not plain
        for module in model.modules()
        for name, plain in (
            ("state_dict", nn.Module.state_dict),
            ("_save_to_state_dict", nn.Module._save_to_state_dict),
        )
    )


def _is_copy_of(export: Saved, state: Mapping[str, Tensor]) -> bool:
    if len(state) != len(export["tensors"]):
        return False
    saved = _saved(state, "", 0)["tensors"]
    return all(map(_are_alike, export["tensors"].values(), saved.values()))


def _are_alike(one: SavedTensor, other: SavedTensor) -> bool:
    if one["size"] != other["size"]:
        return False
    if not (one["picked"] and other["picked"]):
        return True
    values = unpack(one["picked"]["values"]), unpack(other["picked"]["values"])
    return bool(are_close(*values, one["picked"]["dtype"], other["picked"]["dtype"]).all())


def _shards_listed_in(folder: Path) -> list[Path]:
    """A script may rename or delete what it has saved, but hardly the shards without their index."""
    shards: list[Path] = []
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        for index in folder.glob("*.index.json"):
            shards += [folder / name for name in json.loads(index.read_bytes())["weight_map"].values()]
    return shards


def _saved(state: Mapping[str, Tensor], by: str, updates: int) -> Saved:
    readable = {key: each for key, each in state.items() if is_readable(each)}
    picks = picks_of(list(map(HeldRange.whole, readable.values())))
    tensors: dict[str, SavedTensor] = {
        key: {"size": each.numel(), "picked": None} for key, each in state.items()
    }
    for key, own in zip(readable, picks, strict=True):
        tensors[key]["picked"] = own.packed()
    return {
        "row": "saved",
        "updates": updates,
        "by": by,
        "is_deepspeeds": False,
        "is_meant_whole": False,
        "tensors": tensors,
        "read": [],
    }


def _state_dicts_in(content: Any, depth: int = 0) -> Iterator[dict[str, Tensor]]:
    """A script may save the model's tensors by themselves, beside others, or as the model itself."""
    if isinstance(content, nn.Module):
        buffers = {key: getattr(module, attribute) for key, module, attribute in persistent_buffers(content)}
        yield dict(content.named_parameters(remove_duplicate=False)) | buffers
    elif isinstance(content, Mapping):
        state = {
            key: each for key, each in content.items() if isinstance(key, str) and isinstance(each, Tensor)
        }
        if state or not (content or depth):
            yield state
    if isinstance(content, Mapping | list | tuple) and depth < DEEPEST:
        for part in content.values() if isinstance(content, Mapping) else content:
            if isinstance(part, Mapping | nn.Module):
                yield from _state_dicts_in(part, depth + 1)
