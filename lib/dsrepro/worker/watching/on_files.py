"""Which ways of loading and saving are tapped, in torch, safetensors, transformers and DeepSpeed.

`arming.py` calls a `tap_` method as each library is imported. A tap lets the original run, and then shows its
arguments and its result to `loads.py` or `saves.py`. The functions call each other, as `load_checkpoint`
calls `torch.load` and `load_state_dict`. Only the outermost counts as a load, and the inner ones tell it what
they have read.
"""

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
from dsrepro.worker.watching.copies import all_tensors_in, fingerprints, is_readable
from dsrepro.worker.watching.loads import Loads, fingerprints_of_weights
from dsrepro.worker.watching.saves import OMITS_FROZEN, Saves
from dsrepro.worker.watching.training import WatchedTraining, training_of_engine
from dsrepro.worker.watching.watcher import Watcher


class FileTaps:
    """The taps of one process. Each is called with the original function, and then with its arguments."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._has_saved_checkpoint = False
        self._read_in_checkpoint: set[int] | None = None
        """While `load_checkpoint` runs, the fingerprints of all that `torch.load` has returned."""
        self._pretrained_files: list[str] | None = None
        """While `from_pretrained` runs, the files that it has found."""

    def tap_torch(self) -> None:
        wrap(torch, "save", partial(self._save_file, "torch.save", "obj"))
        wrap(torch, "load", self._load_file)
        wrap(torch.nn.Module, "load_state_dict", self._load_state_dict)
        wrap(torch.optim.Optimizer, "load_state_dict", self._load_optimizer)

    def tap_safetensors(self) -> None:
        for name in ("save_file", "save"):
            wrap(sys.modules["safetensors.torch"], name, partial(self._save_file, "safetensors", "tensors"))

    def tap_transformers(self) -> None:
        module = sys.modules["transformers.modeling_utils"]
        wrap(module, "_get_resolved_checkpoint_files", self._find_pretrained_files)
        # Older releases of transformers lack that function, and read each file with this one.
        wrap(module, "load_state_dict", self._read_pretrained_file)

        # `wrap` would bind a class method to the base class, so this one is wrapped by hand.
        load = module.PreTrainedModel.from_pretrained.__func__

        @wraps(load)
        def from_pretrained(*args: Any, **kwargs: Any) -> Any:
            return self._from_pretrained(load, *args, **kwargs)

        module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)

    def tap_deepspeed(self) -> None:
        engine = import_module("deepspeed.runtime.engine").DeepSpeedEngine
        wrap(engine, "load_checkpoint", self._load_checkpoint)
        wrap(engine, "save_checkpoint", self._save_checkpoint)
        wrap(engine, "save_16bit_model", self._save_16bit_model)
        wrap(engine, "_zero3_consolidated_16bit_state_dict", self._gather_state_dict)

    def tap_exporter(self) -> None:
        exporter = sys.modules["deepspeed.utils.zero_to_fp32"]
        wrap(exporter, "get_fp32_state_dict_from_zero_checkpoint", self._convert_checkpoint)

    @property
    def _loads(self) -> Loads:
        return self._watcher.loads

    @property
    def _saves(self) -> Saves:
        return self._watcher.saves

    @property
    def _training(self) -> WatchedTraining | None:
        """It is None until the first backward pass."""
        follower = self._watcher.follower
        return follower.training if follower else None

    def _run_guarded(self, action: Callable[[], None]) -> None:
        """Runs our own part of a tap, if the recording is on, and keeps its errors from the script."""
        if self._watcher.is_on:
            with self._watcher.guard():
                action()

    # Saving.

    def _save_file(
        self, by: str, content_keyword: str, save: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        result = save(*args, **kwargs)
        content = argument(args, kwargs, 0, content_keyword)

        def note() -> None:
            if not self._belongs_to_another_optimizer(content):
                self._saves.after_file(content, by, self._training, self._watcher.updates)

        self._run_guarded(note)
        path = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        if self._training and isinstance(path, str | os.PathLike):
            self._run_guarded(lambda: self._saves.note_path(Path(path).absolute(), self._watcher.updates))
        return result

    def _belongs_to_another_optimizer(self, content: Any) -> bool:
        """Another model may have the first one's names, as in a second fold, so this goes by address."""
        if not (self._training and self._watcher.others.count):
            return False
        tensors = content.parameters() if isinstance(content, torch.nn.Module) else all_tensors_in(content)
        saved = {tensor.data_ptr() for tensor in tensors if is_readable(tensor)}
        trained = (weight.data_ptr() for weight in self._training.weights.values() if is_readable(weight))
        return saved.isdisjoint(trained)

    def _save_checkpoint(self, save: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        self._has_saved_checkpoint = True
        written: set[int] = set()
        self._saves.written_in_checkpoint = written
        try:
            result = save(engine, *args, **kwargs)
        finally:
            self._saves.written_in_checkpoint = None

        def note() -> None:
            training = self._training
            if training and training.engine is engine and not training.obstacle():
                omits_frozen = bool(argument(args, kwargs, 4, OMITS_FROZEN))
                self._saves.after_checkpoint(training, self._watcher.updates, written, omits_frozen)

        self._run_guarded(note)
        return result

    def _save_16bit_model(self, save: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        """A file that it writes is seen by `_save_file`. This tap is for when it writes none."""
        has_saved = save(engine, *args, **kwargs)
        training = self._training
        if has_saved is False and training and training.engine is engine:
            self._run_guarded(lambda: self._saves.after_declining(self._watcher.updates))
        return has_saved

    def _gather_state_dict(self, gather: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        """Only rank 0 goes on to write, but its file must hold every rank's shards. So each notes its own."""
        training = self._training
        if training and training.engine is engine:
            self._run_guarded(lambda: self._saves.snapshot(training, self._watcher.updates))
        return gather(engine, *args, **kwargs)

    def _convert_checkpoint(self, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._saves.before_converting()
        state = convert(*args, **kwargs)
        omits_frozen = bool(argument(args, kwargs, 2, OMITS_FROZEN))
        self._run_guarded(lambda: self._saves.after_converting(state, omits_frozen))
        return state

    # Loading.

    def _load_file(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        content = load(*args, **kwargs)
        read = self._read_in_checkpoint
        if read is None:
            self._run_guarded(lambda: self._saves.after_reading(content))
        else:
            self._run_guarded(lambda: read.update(fingerprints(all_tensors_in(content))))
        return content

    def _load_state_dict(self, load: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(model, *args, **kwargs)

        def note() -> None:
            training = self._training
            if training:
                if set(model.parameters()).isdisjoint(training.weights.values()):
                    return  # An average or a teacher may be loaded in every step.
                training.setup.was_loaded = True
            state = argument(args, kwargs, 0, "state_dict")
            self._loads.after_state_dict(model, state, result.unexpected_keys)

        if self._read_in_checkpoint is None and self._pretrained_files is None:
            self._run_guarded(note)
        return result

    def _load_optimizer(self, load: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(optimizer, *args, **kwargs)
        if self._read_in_checkpoint is None:
            self._run_guarded(lambda: self._loads.after_optimizer(optimizer))
        return result

    def _load_checkpoint(self, load: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        watcher = self._watcher
        setup = watcher.engines.get(engine)
        training = None
        before: list[int] = []
        if watcher.is_on and setup and setup.started_groups:
            with watcher.guard():
                # The engine has no follower before its first backward pass, so it is described afresh.
                training = training_of_engine(engine, setup, optimizers=())
                # An engine that has trained may be loading what it has just saved, which changes nothing.
                if not (engine.global_steps or self._has_saved_checkpoint):
                    before = fingerprints_of_weights(training)

        read: set[int] = set()
        self._read_in_checkpoint = read
        watcher.engine_calls += 1
        try:
            result = load(engine, *args, **kwargs)
        finally:
            watcher.engine_calls -= 1
            self._read_in_checkpoint = None

        def note() -> None:
            if not training:
                return
            load_path = result[0]
            if load_path is None:
                self._loads.after_finding_no_checkpoint()
                return
            training.setup.was_loaded = True
            options = inspect.signature(load).bind(engine, *args, **kwargs).arguments
            wants_more_than_weights = not options.get("load_module_only")
            wants_optimizer = wants_more_than_weights and bool(options.get("load_optimizer_states", True))
            wants_schedule = wants_more_than_weights and bool(options.get("load_lr_scheduler_states", True))
            self._loads.after_checkpoint(training, before, read, wants_optimizer)
            # With neither the optimizer nor the schedule, a script plainly begins a new training.
            if wants_optimizer or wants_schedule:
                self._loads.after_resuming(training)

        self._run_guarded(note)
        return result

    def _from_pretrained(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A model may load its parts with calls of their own.
        outer_files = self._pretrained_files
        files: list[str] = []
        self._pretrained_files = files
        try:
            result = load(*args, **kwargs)
        finally:
            self._pretrained_files = outer_files
        # With `output_loading_info`, the model comes in a tuple.
        model = result[0] if isinstance(result, tuple) else result
        if not self._training:
            ignores_sizes = bool(kwargs.get("ignore_mismatched_sizes"))
            self._run_guarded(lambda: self._loads.after_pretrained(model, _map_files(files), ignores_sizes))
        self._run_guarded(
            lambda: self._watcher.lost_draws.after_loading(model, self._loads.maybe_loaded(model))
        )
        return result

    def _find_pretrained_files(self, find: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = find(*args, **kwargs)
        if self._pretrained_files is not None:
            files = result[0] or []
            self._pretrained_files += map(str, files)
        return result

    def _read_pretrained_file(self, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        file = str(argument(args, kwargs, 0, "checkpoint_file"))
        if self._pretrained_files is not None and file not in self._pretrained_files:
            self._pretrained_files.append(file)
        return read(*args, **kwargs)


def _map_files(files: list[str]) -> dict[str, torch.Tensor]:
    """Maps the files into memory, so that only the pages with a pick on them are read."""
    state: dict[str, torch.Tensor] = {}
    for file in files:
        if file.endswith(".safetensors"):
            state |= import_module("safetensors.torch").load_file(file)
        elif zipfile.is_zipfile(file):  # torch cannot map a file in its older format.
            state |= torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    return state
