"""Makes a stranger's config safe and possible to run here, and lists every change."""

import math
import re
from dataclasses import dataclass
from typing import Any

from dsrepro.config import keys
from dsrepro.config.keys import SEQUENCE_RANKS, TENSOR_RANKS
from dsrepro.config.recipe import read_recipe, with_torch_adam
from dsrepro.intake.items import flattened, printable

# Trainer's defaults, apart from the batch, which has to suit a small workload.
_FOR_AUTO: dict[str, Any] = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 1.0,
    "bf16.enabled": False,
    "bfloat16.enabled": False,
    "fp16.enabled": False,
    "optimizer.params.lr": 5e-5,
    "optimizer.params.weight_decay": 0.0,
    "scheduler.params.warmup_num_steps": 3,
    "scheduler.params.total_num_steps": 1000,
}
_TOTAL, _MICRO, _ACCUMULATION = keys.BATCH_KEYS
_PRECISION_KEYS = ("bf16.enabled", "bfloat16.enabled", "fp16.enabled")
_POINTS_ELSEWHERE = re.compile(
    r"(?:^|[._])(?:path|dir|folder|file|url|host|token|secret|key|password|backend)$"
)
_PLAIN_KEY = re.compile(r"\w{1,80}")
# Names of tensors, which are only ever matched.
_PATTERNS = "data_types.keep_in_fp32_modules"
_PLAIN_WORD = re.compile(r"(?:torch\.)?[\w+-]{0,40}|[-+\d.e]{1,30}")
_BUCKET = "zero_optimization.reduce_bucket_size"
_CHECK_JUDGES_IT = "`dsrepro check` judges it, on a model that it acts on."
LARGEST_BATCH_FACTOR = 8
LARGEST_BUCKET = 5e8
# The mlp workload's largest matrix has 4,096 elements.
SMALL_BUCKET = 3000
SAFE_SCALE_POWER = 12


@dataclass(frozen=True)
class Change:
    setting: str
    how: str
    """`filled in`, `scaled`, `dropped`, `replaced`, `switched on and off` or `not tested`."""
    why: str

    def __str__(self) -> str:
        return printable(f"{self.setting[:80]} is {self.how}: {self.why}")


class Adapter:
    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self.changes: list[Change] = []
        self.assumed: list[str] = []
        self.guessed: list[str] = []
        """The keys whose "auto" the paste does not resolve."""
        self.left_out: list[str] = []
        """What could change the reporter's results, and is not run."""
        self._blanks: list[str] = []
        self._made_up: list[str] = []

    def make_safe(self) -> None:
        """Only settings with plain values stay, so that nothing is written, read, imported or sent."""
        for key in [key for key in self.config if key in keys.DROPPED]:
            self.change(key, None, "dropped", "it writes files or contacts services.")
        keys.read_numbers(self.config)
        self._drop_pointers(self.config, "")
        for key, value in flattened(self.config).items():
            # As DeepSpeed's own reader has it. Its schedulers refuse a count that is a float.
            if isinstance(value, float) and value.is_integer() and 1 < value < 1e10:
                keys.assign(self.config, key, int(value))
        if self.config.get("steps_per_print") == math.inf:
            self.config["steps_per_print"] = 10**9
        if isinstance(zero := self.config.get("zero_optimization"), bool):
            self.change(
                "zero_optimization", {"stage": int(zero)}, "replaced", f"{zero} means stage {int(zero)}."
            )

    def _drop_pointers(self, section: dict[str, Any], prefix: str) -> None:
        for key, value in list(section.items()):
            texts = [
                each
                for each in (value if isinstance(value, list) else [value])
                if isinstance(each, str | dict | list)
            ]
            is_plain = prefix + key == _PATTERNS or all(_PLAIN_WORD.fullmatch(str(each)) for each in texts)
            if isinstance(value, dict) and value and _PLAIN_KEY.fullmatch(key):
                self._drop_pointers(value, f"{prefix}{key}.")
                if not value and not prefix:
                    del section[key]
            elif (value and _POINTS_ELSEWHERE.search(key)) or not (
                _PLAIN_KEY.fullmatch(key) and (is_plain or value == {})
            ):
                del section[key]
                self.changes.append(
                    Change(prefix + key, "dropped", "it may name a path, a host or a module.")
                )

    def add_blanks(self, stated: dict[str, Any], defaults: dict[str, Any]) -> None:
        """Trainer's batch and precision also reach a config that does not mention them."""
        has_precision = any(keys.lookup(self.config, key) is True for key in _PRECISION_KEYS)
        wanted = [key for key in _PRECISION_KEYS if (defaults | stated).get(key) and not has_precision]
        has_total = isinstance(self.config.get(_TOTAL), int)
        wanted += [key for key in (_MICRO, _ACCUMULATION) if key in stated or not has_total]
        for key in wanted:
            if keys.lookup(self.config, key) is None:
                keys.assign(self.config, key, "auto")

    def fill_auto(
        self, resolved: dict[str, Any], defaults: dict[str, Any] | None = None, whose: str = ""
    ) -> list[str]:
        """Gives the keys that took one of the `defaults`."""
        auto = self._blanks = list(keys.auto_keys(self.config))
        defaults, taken = dict(defaults or {}), []
        if any(keys.lookup(self.config, key) is True or resolved.get(key) for key in _PRECISION_KEYS):
            resolved = {key: False for key in _PRECISION_KEYS if key in defaults} | resolved
        if precision := resolved.get("mixed_precision"):
            self.config["mixed_precision"] = precision
        has_total = isinstance(self.config.get(_TOTAL), int)
        derived = {_MICRO} if has_total else set()
        if has_total and isinstance(resolved.get(_MICRO, self.config.get(_MICRO)), int):
            derived.add(_ACCUMULATION)
        for key in auto:
            if key in resolved and key != _TOTAL:
                self.change(key, resolved[key], "filled in", f"{resolved[key]}, from the pasted settings.")
            elif key in defaults and key not in derived:
                self.change(key, defaults[key], "filled in", f"{defaults[key]}, {whose}.")
                taken.append(key)
            elif key in _FOR_AUTO and key not in derived:
                self.change(key, _FOR_AUTO[key], "filled in", f'{_FOR_AUTO[key]} is assumed for "auto".')
                self.guessed.append(key)
                self._made_up.append(key)
                if key == _ACCUMULATION or key.endswith(".enabled"):
                    self.assumed.append("accumulation" if key == _ACCUMULATION else "precision")
            elif key == _BUCKET and keys.lookup(self.config, "zero_optimization.overlap_comm") is True:
                why = "which some tensors exceed, as in every transformer they exceed Trainer's value."
                self.change(key, SMALL_BUCKET, "filled in", f"{SMALL_BUCKET}, {why}")
            elif key != "scheduler.params.warmup_max_lr":
                self.change(key, None, "filled in", '"auto" is left to DeepSpeed to derive or default.')
        if keys.lookup(self.config, "scheduler.params.warmup_max_lr") == "auto":
            lr = keys.lookup(self.config, "optimizer.params.lr") or _FOR_AUTO["optimizer.params.lr"]
            self.change("scheduler.params.warmup_max_lr", lr, "filled in", f"{lr}, the learning rate.")
        if auto and not self.config.keys() & {_TOTAL, _MICRO}:
            self.change(_MICRO, _FOR_AUTO[_MICRO], "filled in", f"{_FOR_AUTO[_MICRO]} is assumed.")
            self._made_up.append(_MICRO)
        return taken

    def leave_to_trainer(self, key: str) -> None:
        if key in self._blanks:
            keys.assign(self.config, key, "auto")
            self.changes[:] = [change for change in self.changes if change.setting != key]

    def leave_size_to_the_model(self) -> None:
        """Takes back a batch and a precision that were chosen only to suit a small workload."""
        for key in (_MICRO, *_PRECISION_KEYS):
            if key in self._made_up:
                keys.assign(self.config, key, "auto")
                self.changes[:] = [change for change in self.changes if change.setting != key]

    @property
    def follows_trainers_schedule(self) -> bool:
        """Whether Trainer's arguments decide a warm-up that DeepSpeed shapes otherwise than Trainer would."""
        is_linear = keys.lookup(self.config, "scheduler.params.warmup_type") == "linear"
        return "scheduler.params.warmup_num_steps" in self.guessed and not is_linear

    def scale_batch(self, theirs: int | None, ranks: int) -> None:
        if not self.config.keys() & {_TOTAL, _MICRO}:
            self.change(
                _MICRO,
                _FOR_AUTO[_MICRO],
                "filled in",
                f"no batch is given, so {_FOR_AUTO[_MICRO]} is assumed.",
            )
        total, micro, accumulation = (self.config.get(key) for key in (_TOTAL, _MICRO, _ACCUMULATION))
        if any(
            value is not None and (type(value) is not int or value < 1)
            for value in (total, micro, accumulation)
        ):
            return  # The run refuses these by name.
        if total:
            if micro and not accumulation and not theirs and total > micro:
                self.assumed.append("accumulation")
            share = max(1, total // (theirs or ranks) // (micro or accumulation or 1))
            micro, accumulation = micro or share, accumulation or (share if micro else 1)
            del self.config[_TOTAL]
        for key, value in ((_MICRO, micro), (_ACCUMULATION, accumulation or 1)):
            self.config[key] = value
            self._cap(key, LARGEST_BATCH_FACTOR, "to suit a small workload")
        if total:
            micro, accumulation = self.config[_MICRO], self.config[_ACCUMULATION]
            parts = f"as micro-batch {micro} x accumulation {accumulation} x ranks {ranks}"
            self.note_scaled(_TOTAL, total, self.config[_MICRO] * self.config[_ACCUMULATION] * ranks, parts)

    def scale_to(self, steps: int) -> None:
        self._cap("scheduler.params.warmup_num_steps", longest_warmup(steps), "to end within the run")
        self._cap("scheduler.params.total_num_steps", max(3, steps), "to end with the run")
        if keys.lookup(self.config, "fp16.enabled") is True:
            self._cap("fp16.initial_scale_power", SAFE_SCALE_POWER, "so that steps are not all skipped")
        for key in flattened(self.config):
            if key.endswith("bucket_size"):
                self._cap(key, int(LARGEST_BUCKET), "to fit in memory")

    def remove_untestable(self, ranks: int) -> None:
        if on_nvme := keys.nvme_keys(self.config):
            self.left_out.append("NVMe offload")
        for key in on_nvme:
            self.change(key, "cpu", "not tested", f"offload to the CPU stands in. {_CHECK_JUDGES_IT}")
        for name in read_recipe(self.config, ranks)[1].unmirrored:
            key = name.partition(" ")[0]
            self.left_out.append(printable(name))
            if key == "optimizer":
                self.change(
                    key, {"type": "AdamW"}, "not tested", "the reference lacks it, so AdamW stands in."
                )
            elif key in (TENSOR_RANKS, SEQUENCE_RANKS):
                self.change(key, None, "not tested", f"it is left out. {_CHECK_JUDGES_IT}")
            else:
                self.change(
                    key, None, "not tested", f"plain PyTorch has nothing like {name}, so it is left out."
                )
        untested = str(keys.lookup(self.config, "optimizer.type")).lower() in ("sgd", "lamb")
        stage = keys.lookup(self.config, "zero_optimization.stage")
        if untested and stage and not self.config.get("zero_allow_untested_optimizer"):
            self.change(
                "zero_allow_untested_optimizer", True, "filled in", "ZeRO needs it for this optimizer."
            )

    def choose_kernels(self, own: bool) -> None:
        if not (substituted := with_torch_adam(self.config)):
            return
        if own:
            keys.assign(self.config, "optimizer.params.torch_adam", False)
        else:
            self.config = substituted
            why = "torch's Adam stands in for DeepSpeed's kernel, which `--profile full` compiles."
            self.changes.append(Change("The optimizer's kernel", "not tested", why))

    def note_cpu_limits(self) -> None:
        if self.config.get("deterministic_mode"):
            self.change("deterministic_mode", None, "not tested", "DeepSpeed has it only on CUDA.")

    def _cap(self, key: str, largest: int, why: str) -> None:
        if isinstance(value := keys.lookup(self.config, key), int | float) and value > largest:
            self.change(key, largest, "scaled", f"from {value} to {largest}, {why}.")

    def change(self, key: str, value: Any, how: str, why: str) -> None:
        if keys.lookup(self.config, key) != value:
            self.note(key, how, why)
        keys.assign(self.config, key, value)

    def note(self, setting: str, how: str, why: str) -> None:
        self.changes.append(Change(setting, how, why))

    def note_scaled(self, setting: str, theirs: int, ours: int, why: str) -> None:
        if theirs != ours:
            self.note(setting, "scaled", f"from {theirs} to {ours}, {why}.")

    def leave_out(self, what: str, why: str) -> None:
        self.left_out.append(what)
        self.note(what[0].upper() + what[1:], "not tested", why)


def longest_warmup(steps: int) -> int:
    return max(2, steps // 4)
