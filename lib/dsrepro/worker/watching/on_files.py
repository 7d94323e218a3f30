"""Taps on the ordinary ways to load and to save, in torch, safetensors, transformers and DeepSpeed."""

from __future__ import annotations

import inspect
import os
import sys
import zipfile
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from dsrepro.worker.probes.calls import argument, wrap
from dsrepro.worker.watching import trainee as trainees
from dsrepro.worker.watching.copies import all_tensors_in, fingerprints, is_readable
from dsrepro.worker.watching.loads import Loads, fingerprints_of_weights
from dsrepro.worker.watching.saves import OMITS_FROZEN, Saves
from dsrepro.worker.watching.trainee import Trainee
from dsrepro.worker.watching.watcher import Watcher


class FileTaps:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._has_saved = False
        self._read: set[int] | None = None
        """Within `load_checkpoint`, these are the fingerprints of what torch.load has given."""
        self._files: list[str] | None = None
        """Within `from_pretrained`, these are the files that it has found."""

    def tap_torch(self) -> None:
        wrap(torch, "save", partial(self._save, "torch.save", "obj"))
        wrap(torch, "load", self._load)
        wrap(torch.nn.Module, "load_state_dict", self._load_state_dict)
        wrap(torch.optim.Optimizer, "load_state_dict", self._load_optimizer)

    def tap_safetensors(self) -> None:
        for name in ("save_file", "save"):
            wrap(sys.modules["safetensors.torch"], name, partial(self._save, "safetensors", "tensors"))

    def tap_transformers(self) -> None:
        module = sys.modules["transformers.modeling_utils"]
        wrap(module, "_get_resolved_checkpoint_files", self._find_files)
        # Older releases of transformers lack that function, and read each file with this one.
        wrap(module, "load_state_dict", self._read_file)
        load = module.PreTrainedModel.from_pretrained.__func__

        @wraps(load)
        def from_pretrained(*given: Any, **named: Any) -> Any:
            return self._from_pretrained(load, *given, **named)

        module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)

    def tap_deepspeed(self) -> None:
        engine = import_module("deepspeed.runtime.engine").DeepSpeedEngine
        wrap(engine, "load_checkpoint", self._load_checkpoint)
        wrap(engine, "save_checkpoint", self._save_checkpoint)
        wrap(engine, "save_16bit_model", self._save_16bit_model)
        wrap(engine, "_zero3_consolidated_16bit_state_dict", self._gather)

    def tap_exporter(self) -> None:
        exporter = sys.modules["deepspeed.utils.zero_to_fp32"]
        wrap(exporter, "get_fp32_state_dict_from_zero_checkpoint", self._convert)

    @property
    def _loads(self) -> Loads:
        return self._watcher.loads

    @property
    def _saves(self) -> Saves:
        return self._watcher.saves

    @property
    def _trainee(self) -> Trainee | None:
        follower = self._watcher.follower
        return follower.trainee if follower else None

    def _aside(self, action: Callable[[], None]) -> None:
        if self._watcher.is_on:
            with self._watcher.guard():
                action()

    def _save(self, by: str, first: str, save: Callable[..., Any], *given: Any, **named: Any) -> Any:
        saved = save(*given, **named)
        content = argument(given, named, 0, first)

        def note() -> None:
            if not self._is_of_another_optimizer(content):
                self._saves.after_file(content, by, self._trainee, self._watcher.updates)

        self._aside(note)
        path = given[1] if len(given) > 1 else named.get("f", named.get("filename"))
        if self._trainee and isinstance(path, str | os.PathLike):
            self._aside(lambda: self._saves.note_path(Path(path).absolute(), self._watcher.updates))
        return saved

    def _is_of_another_optimizer(self, content: Any) -> bool:
        """Another model may have the same names as the first optimizer's, as in a GAN or a second fold."""
        if not (self._trainee and self._watcher.others.count):
            return False
        tensors = content.parameters() if isinstance(content, torch.nn.Module) else all_tensors_in(content)
        saved = {each.data_ptr() for each in tensors if is_readable(each)}
        return saved.isdisjoint(
            each.data_ptr() for each in self._trainee.weights.values() if is_readable(each)
        )

    def _save_checkpoint(self, save: Callable[..., Any], engine: Any, *given: Any, **named: Any) -> Any:
        self._has_saved = True
        written = self._saves.written = set()
        try:
            saved = save(engine, *given, **named)
        finally:
            self._saves.written = None
        trainee = self._trainee
        if trainee and trainee.engine is engine and not trainee.obstacle():
            omits_frozen = bool(argument(given, named, 4, OMITS_FROZEN))
            updates = self._watcher.updates
            self._aside(lambda: self._saves.after_checkpoint(trainee, updates, written, omits_frozen))
        return saved

    def _save_16bit_model(self, save: Callable[..., Any], engine: Any, *given: Any, **named: Any) -> Any:
        has_saved = save(engine, *given, **named)
        trainee = self._trainee
        if has_saved is False and trainee and trainee.engine is engine:
            self._aside(lambda: self._saves.after_declining(self._watcher.updates))
        return has_saved

    def _convert(self, convert: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self._saves.before_converting()
        state = convert(*given, **named)
        omits_frozen = bool(argument(given, named, 2, OMITS_FROZEN))
        self._aside(lambda: self._saves.after_converting(state, omits_frozen))
        return state

    def _gather(self, gather: Callable[..., Any], engine: Any, *given: Any, **named: Any) -> Any:
        """Only rank 0 goes on to write, but its file must hold the parts of the others too."""
        trainee = self._trainee
        if trainee and trainee.engine is engine:
            self._aside(lambda: self._saves.hold(trainee, self._watcher.updates))
        return gather(engine, *given, **named)

    def _load(self, load: Callable[..., Any], *given: Any, **named: Any) -> Any:
        content = load(*given, **named)
        read = self._read
        if read is None:
            self._aside(lambda: self._saves.after_reading(content))
        else:
            self._aside(lambda: read.update(fingerprints(all_tensors_in(content))))
        return content

    def _load_state_dict(self, load: Callable[..., Any], model: Any, *given: Any, **named: Any) -> Any:
        keys = load(model, *given, **named)

        def note() -> None:
            trainee = self._trainee
            if trainee and set(model.parameters()).isdisjoint(trainee.weights.values()):
                return  # An average or a teacher may be loaded in every step.
            if trainee:
                trainee.asked.was_loaded = True
            self._loads.after_state_dict(model, argument(given, named, 0, "state_dict"), keys.unexpected_keys)

        if self._read is None and self._files is None:
            self._aside(note)
        return keys

    def _load_optimizer(self, load: Callable[..., Any], optimizer: Any, *given: Any, **named: Any) -> Any:
        loaded = load(optimizer, *given, **named)
        if self._read is None:
            self._aside(lambda: self._loads.after_optimizer(optimizer))
        return loaded

    def _load_checkpoint(self, load: Callable[..., Any], engine: Any, *given: Any, **named: Any) -> Any:
        watcher = self._watcher
        asked = watcher.engines.get(engine)
        trainee = None
        before: list[int] = []
        if watcher.is_on and asked and asked.started:
            with watcher.guard():
                trainee = trainees.of_engine(engine, asked, ())
                # An engine that has trained may be loading what it has just saved, which changes nothing.
                before = [] if engine.global_steps or self._has_saved else fingerprints_of_weights(trainee)
        read = self._read = set()
        watcher.engine_calls += 1
        try:
            loaded = load(engine, *given, **named)
        finally:
            watcher.engine_calls -= 1
            self._read = None

        def note() -> None:
            if trainee and loaded[0] is None:
                self._loads.found_nothing()
            elif trainee:
                trainee.asked.was_loaded = True
                options = inspect.signature(load).bind(engine, *given, **named).arguments
                wants_optimizer = options.get("load_optimizer_states", True) and not options.get(
                    "load_module_only"
                )
                self._loads.after_checkpoint(trainee, before, read, bool(wants_optimizer))
                # With neither the optimizer nor the schedule, a script plainly begins a new training.
                wants_schedule = options.get("load_lr_scheduler_states", True)
                if wants_optimizer or (wants_schedule and not options.get("load_module_only")):
                    self._loads.after_resuming(trainee)

        self._aside(note)
        return loaded

    def _find_files(self, find: Callable[..., Any], *given: Any, **named: Any) -> Any:
        found = find(*given, **named)
        if self._files is not None:
            self._files += map(str, found[0] or [])
        return found

    def _read_file(self, read: Callable[..., Any], *given: Any, **named: Any) -> Any:
        file = str(argument(given, named, 0, "checkpoint_file"))
        if self._files is not None and file not in self._files:
            self._files.append(file)
        return read(*given, **named)

    def _from_pretrained(self, load: Callable[..., Any], *given: Any, **named: Any) -> Any:
        outer = self._files
        files = self._files = []
        try:
            loaded = load(*given, **named)
        finally:
            self._files = outer
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if not self._trainee:
            ignores_sizes = bool(named.get("ignore_mismatched_sizes"))
            self._aside(lambda: self._loads.after_pretrained(model, _mapped(files), ignores_sizes))
        self._aside(lambda: self._watcher.lost_draws.after_loading(model, self._loads.maybe_loaded(model)))
        return loaded


def _mapped(files: list[str]) -> dict[str, torch.Tensor]:
    """The files are mapped into memory, so that only the pages with a pick on them are read."""
    state: dict[str, torch.Tensor] = {}
    for file in files:
        if file.endswith(".safetensors"):
            state |= import_module("safetensors.torch").load_file(file)
        elif zipfile.is_zipfile(file):
            state |= torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    return state
