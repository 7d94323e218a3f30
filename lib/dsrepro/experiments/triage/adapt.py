"""How does a stranger's config become one that can run here, and what was changed on the way?

An `Adapter` holds the config, edits it in place, and keeps a `Change` for each edit that the reader should
know of. Every pasted config goes through the same two steps:

1. `make_safe` removes whatever could write a file, import a module or reach a host.
2. `fill_auto` gives each "auto" a value, as Trainer or accelerate would have. `Case.fill` calls it with what
   the paste says.

That is all that `check` needs. Triage goes on to scale the config down, in small_run.py.
"""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

from dsrepro.config.keys import BATCH_KEYS, DROPPED, assign, auto_keys, lookup, read_numbers
from dsrepro.contract.job import Config
from dsrepro.intake.items import flattened, printable

ByKey = dict[str, Any]
"""These are values by dotted config key, such as `{"bf16.enabled": True}`."""
How = Literal["filled in", "scaled", "dropped", "replaced", "switched on and off", "not tested"]

TOTAL, MICRO, ACCUMULATION = BATCH_KEYS
ASSUMED_MICRO_BATCH = 4
# The mlp workload's largest matrix has 4,096 elements, so it does not fit into this bucket.
SMALL_BUCKET = 3000

# These stand in for "auto" where the paste says nothing. They are Trainer's defaults, apart from the batch
# and the schedule's lengths, which have to suit a small workload.
_GUESSES: ByKey = {
    MICRO: ASSUMED_MICRO_BATCH,
    ACCUMULATION: 1,
    "gradient_clipping": 1.0,
    "bf16.enabled": False,
    "bfloat16.enabled": False,
    "fp16.enabled": False,
    "optimizer.params.lr": 5e-5,
    "optimizer.params.weight_decay": 0.0,
    "scheduler.params.warmup_num_steps": 3,
    "scheduler.params.total_num_steps": 1000,
}
_PRECISION_KEYS = ("bf16.enabled", "bfloat16.enabled", "fp16.enabled")
_BUCKET = "zero_optimization.reduce_bucket_size"
_WARMUP_MAX_LR = "scheduler.params.warmup_max_lr"

# A setting is safe if its key is a plain word that names no place or secret, and its value is plain too.
_PLAIN_KEY = re.compile(r"\w{1,80}")
_POINTS_ELSEWHERE = re.compile(
    r"(?:^|[._])(?:path|dir|folder|file|url|host|token|secret|key|password|backend)$"
)
_PLAIN_WORD = re.compile(r"(?:torch\.)?[\w+-]{0,40}|[-+\d.e]{1,30}")
# This key holds patterns for the names of tensors. They are only ever matched, so any text is safe.
_NAME_PATTERNS = "data_types.keep_in_fp32_modules"


@dataclass(frozen=True)
class Change:
    """One way in which our run differs from what was pasted. A report lists them all."""

    setting: str
    how: How
    why: str

    def __str__(self) -> str:
        return printable(f"{self.setting[:80]} is {self.how}: {self.why}")


class Adapter:
    """Edits a config in place, and keeps account of what was changed, assumed and left out."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.changes: list[Change] = []
        self.assumed: list[str] = []
        """These can decide a verdict, and the paste does not state them. One is "precision"."""
        self.guessed: list[str] = []
        """These are the keys whose "auto" the paste does not resolve."""
        self.left_out: list[str] = []
        """These could change the reporter's results, and are not run."""
        self._auto_keys: list[str] = []
        # The values of these keys are our own choice, and not the paste's or a front end's.
        self._made_up: list[str] = []

    def get(self, key: str) -> Any:
        """Returns the value of a dotted key, or None."""
        return lookup(self.config, key)

    @property
    def has_batch_size(self) -> bool:
        """DeepSpeed needs one of the two keys, and can derive the rest."""
        return TOTAL in self.config or MICRO in self.config

    # Step 1 makes the config safe.

    def make_safe(self) -> None:
        """Keeps only settings with plain values, so that nothing is written, read, imported or sent."""
        for key in list(self.config):
            if key in DROPPED:
                self.change(key, None, "dropped", "it writes files or contacts services.")
        read_numbers(self.config)
        self._drop_unsafe_settings(self.config, prefix="")
        self._make_counts_whole()
        zero = self.config.get("zero_optimization")
        if isinstance(zero, bool):
            stage = int(zero)
            self.change("zero_optimization", {"stage": stage}, "replaced", f"{zero} means stage {stage}.")

    def _drop_unsafe_settings(self, section: Config, prefix: str) -> None:
        for key, value in list(section.items()):
            if isinstance(value, dict) and value and _PLAIN_KEY.fullmatch(key):
                self._drop_unsafe_settings(value, f"{prefix}{key}.")
                is_top_level = not prefix
                if is_top_level and not value:
                    del section[key]
            elif not _is_safe(prefix, key, value):
                del section[key]
                self.note(prefix + key, "dropped", "it may name a path, a host or a module.")

    def _make_counts_whole(self) -> None:
        # DeepSpeed's own reader also takes 1e3 for 1000, and its schedulers refuse a count that is a float.
        for key, value in flattened(self.config).items():
            if isinstance(value, float) and value.is_integer() and 1 < value < 1e10:
                assign(self.config, key, int(value))
        if self.config.get("steps_per_print") == math.inf:
            self.config["steps_per_print"] = 10**9

    # Step 2 fills in "auto".

    def add_implied_auto(self, stated: ByKey, defaults: ByKey) -> None:
        """Writes "auto" for Trainer's batch and precision, which also reach a config that omits them."""
        keys = []
        if not self._enables_a_precision():
            asked = defaults | stated
            keys += [key for key in _PRECISION_KEYS if asked.get(key)]
        has_total = isinstance(self.config.get(TOTAL), int)
        keys += [key for key in (MICRO, ACCUMULATION) if key in stated or not has_total]
        for key in keys:
            if self.get(key) is None:
                assign(self.config, key, "auto")

    def fill_auto(self, stated: ByKey, defaults: ByKey | None = None, defaults_name: str = "") -> list[str]:
        """Fills each "auto" from what the paste has `stated`, else from `defaults`, else with a guess.

        Any other "auto" is removed, so that DeepSpeed derives its value or takes its own default.
        `defaults_name` is as in "TRL's default". The keys that took one of the `defaults` are returned.
        """
        self._auto_keys = list(auto_keys(self.config))
        defaults = defaults or {}
        # Once one precision is on, a front end's default must not switch on another.
        if self._enables_a_precision() or any(stated.get(key) for key in _PRECISION_KEYS):
            stated = {key: False for key in _PRECISION_KEYS if key in defaults} | stated
        if stated.get("mixed_precision"):
            self.config["mixed_precision"] = stated["mixed_precision"]

        derived = self._keys_that_follow_from_total(stated)
        took_default = []
        for key in self._auto_keys:
            # The total is left to be derived, since the reporter's holds for their number of ranks.
            if key in stated and key != TOTAL:
                self.change(key, stated[key], "filled in", f"{stated[key]}, from the pasted settings.")
            elif key in defaults and key not in derived:
                self.change(key, defaults[key], "filled in", f"{defaults[key]}, {defaults_name}.")
                took_default.append(key)
            elif key in _GUESSES and key not in derived:
                self._guess(key)
            elif key == _BUCKET and self.get("zero_optimization.overlap_comm") is True:
                why = "which some tensors exceed, as in every transformer they exceed Trainer's value."
                self.change(key, SMALL_BUCKET, "filled in", f"{SMALL_BUCKET}, {why}")
            elif key != _WARMUP_MAX_LR:
                self.change(key, None, "filled in", '"auto" is left to DeepSpeed to derive or default.')

        # This key comes last, because it copies the learning rate, which may have been "auto" too.
        if self.get(_WARMUP_MAX_LR) == "auto":
            lr = self.get("optimizer.params.lr") or _GUESSES["optimizer.params.lr"]
            self.change(_WARMUP_MAX_LR, lr, "filled in", f"{lr}, the learning rate.")
        if self._auto_keys and not self.has_batch_size:
            self.change(MICRO, ASSUMED_MICRO_BATCH, "filled in", f"{ASSUMED_MICRO_BATCH} is assumed.")
            self._made_up.append(MICRO)
        return took_default

    def _enables_a_precision(self) -> bool:
        return any(self.get(key) is True for key in _PRECISION_KEYS)

    def _keys_that_follow_from_total(self, stated: ByKey) -> set[str]:
        """Returns the batch keys for which a default or a guess could contradict `train_batch_size`."""
        if not isinstance(self.config.get(TOTAL), int):
            return set()
        micro = stated.get(MICRO, self.config.get(MICRO))
        return {MICRO, ACCUMULATION} if isinstance(micro, int) else {MICRO}

    def _guess(self, key: str) -> None:
        self.change(key, _GUESSES[key], "filled in", f'{_GUESSES[key]} is assumed for "auto".')
        self.guessed.append(key)
        self._made_up.append(key)
        if key == ACCUMULATION:
            self.assumed.append("accumulation")
        elif key in _PRECISION_KEYS:
            self.assumed.append("precision")

    @property
    def follows_trainers_schedule(self) -> bool:
        """Whether Trainer's arguments decide a warm-up that DeepSpeed shapes otherwise than Trainer would."""
        is_linear = self.get("scheduler.params.warmup_type") == "linear"
        return "scheduler.params.warmup_num_steps" in self.guessed and not is_linear

    # A caller that has Trainer or a real model can give some "auto" back.

    def leave_to_trainer(self, key: str) -> None:
        """Makes `key` "auto" again, if that is how it was pasted."""
        if key in self._auto_keys:
            self._restore_auto(key)

    def leave_size_to_the_model(self) -> None:
        """Takes back a batch and a precision that were chosen only to suit a small workload."""
        for key in (MICRO, *_PRECISION_KEYS):
            if key in self._made_up:
                self._restore_auto(key)

    def _restore_auto(self, key: str) -> None:
        assign(self.config, key, "auto")
        # The list is changed in place, because a `Setup` shares it.
        self.changes[:] = [change for change in self.changes if change.setting != key]

    # These keep the account, for the steps above and for small_run.py.

    def change(self, key: str, value: Any, how: How, why: str) -> None:
        """Sets a dotted key, or removes it for None, and notes that unless it had this value already."""
        if self.get(key) != value:
            self.note(key, how, why)
        assign(self.config, key, value)

    def note(self, setting: str, how: How, why: str) -> None:
        self.changes.append(Change(setting, how, why))

    def note_scaled(self, setting: str, theirs: int, ours: int, why: str) -> None:
        if theirs != ours:
            self.note(setting, "scaled", f"from {theirs} to {ours}, {why}.")

    def leave_out(self, what: str, why: str) -> None:
        """Notes something that could change the reporter's results, so that it holds the verdict back."""
        self.left_out.append(what)
        self.note(what[0].upper() + what[1:], "not tested", why)


def _is_safe(prefix: str, key: str, value: Any) -> bool:
    """Whether a setting can name no path, host, module or secret. `prefix` is its section's dotted path."""
    if not _PLAIN_KEY.fullmatch(key):
        return False
    if value and _POINTS_ELSEWHERE.search(key):
        return False
    if prefix + key == _NAME_PATTERNS or value == {}:
        return True
    elements = value if isinstance(value, list) else [value]
    # A list or a dict is tested as text, which its brackets make fail.
    texts = [str(element) for element in elements if isinstance(element, str | dict | list)]
    return all(_PLAIN_WORD.fullmatch(text) for text in texts)
