"""How did the reporter start the job, and what does that ask of Trainer?

1. `chosen_launch` joins each pasted command with the YAML file that it names, and picks one such `Launch`.
2. `request_of` applies the defaults of its front end, such as LLaMA-Factory or ms-swift, and gives a
   `TrainerRequest` in the words of Trainer's own arguments.
3. A launch may only name a config that its front end ships, as `--deepspeed zero2` does. Such a name is a
   preset, and `_preset_config` writes out what that file holds.

case.py calls all three.
"""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from dsrepro.config.arguments import TWINS, Arguments, Followed, count_warmup_steps
from dsrepro.config.keys import BATCH_KEYS
from dsrepro.contract.job import SIZED_BY_THE_MODEL, Config
from dsrepro.experiments.triage.adapt import ByKey
from dsrepro.intake.items import Item
from dsrepro.intake.paste import Paste
from dsrepro.intake.training_settings import (
    A_FILE,
    AXOLOTL,
    CALL,
    COMMAND,
    FRONT_ENDS,
    LLAMA_FACTORY,
    LORA_SWITCHES,
    OTHER,
    PARALLEL_SIZES,
    SWIFT,
    TRAINER,
    TRL,
    UNSUPPORTED_FEATURES,
    YAML,
    describe_item,
)

Settings = dict[str, Any]
"""These are a launch's flags and YAML keys: Trainer's arguments, and those that its front end adds."""

# Each command is paired with each YAML file that fits it, so the number of files is bounded.
_MOST_PAIRED = 20
# These values of an item describe the launcher, and are no settings of the script's.
_LAUNCHER_KEYS = ("launcher", "front_end", "world_size", "settings_file", "accelerate", "deepspeed")
_NO_ACCELERATE_SETTINGS = dict.fromkeys(
    (
        "zero_stage",
        "gradient_accumulation_steps",
        "gradient_clipping",
        "offload_optimizer",
        "offload_param",
        "precision",
    )
)
_MICRO = "per_device_train_batch_size"
_ACCUMULATION = "gradient_accumulation_steps"
_TRAINERS_DEFAULTS = {
    name: argument.default for name, argument in Followed.model_fields.items() if not argument.is_required()
}
_USUAL_LORA_RANK = 8
# With no accumulation given, ms-swift chooses one that brings a step to this many samples.
_SWIFTS_BATCH = 16


@dataclass(frozen=True)
class Launch:
    """A command, a YAML file or a call of `TrainingArguments`, or a command with its file or call."""

    items: tuple[Item, ...]
    """A later one overrides an earlier, as a flag does a key of the YAML."""
    rivals: tuple[int, ...] = ()
    """These are the lines of all the launches that differ, if nothing chose among them."""

    @property
    def item(self) -> Item:
        """This is the file or the call if there is one, and otherwise the command."""
        return self.items[0]

    def get(self, key: str) -> Any:
        for item in reversed(self.items):
            if key in item.values:
                return item.values[key]
        return None

    @property
    def front_end(self) -> str | None:
        """This is None for a script with a loop of its own. Any other front end outranks plain Trainer."""
        named = [item.values["front_end"] for item in self.items if "front_end" in item.values]
        if not named:
            return None
        return next((name for name in named if name != TRAINER), TRAINER)

    @property
    def stated(self) -> Settings:
        """These are the script's settings. Where front ends name one differently, it has its common name."""
        common_names = FRONT_ENDS[self.front_end or TRAINER].names | {"lora_r": "lora_rank"}
        settings = {}
        for item in self.items:
            for key, value in item.values.items():
                if key not in _LAUNCHER_KEYS:
                    settings[common_names.get(key, key)] = value
        return settings

    @property
    def accelerate_flags(self) -> Settings:
        return self.get("accelerate") or {}

    @property
    def problems(self) -> list[tuple[str, str]]:
        """Each is the code and the sentence for an item that could not be read whole."""
        return [item.problem for item in self.items if item.problem]

    @property
    def preset(self) -> str | None:
        """This is the name of the shipped config that the launch asks for. Any other path is `A_FILE`."""
        config = self.get("deepspeed")
        return None if config == A_FILE else config

    @property
    def lacks_its_yaml(self) -> bool:
        return bool(self.get("settings_file")) and self.item.kind != YAML

    @property
    def may_be_partial(self) -> bool:
        return self.lacks_its_yaml or self.item.seems_partial

    @property
    def is_broken_in_two(self) -> bool:
        """Whether a comment or a missing backslash would make a shell stop before the command's end."""
        return any(item.is_broken_in_two for item in self.items)

    @property
    def may_use_deepspeed(self) -> bool:
        if self.get("deepspeed") or self.get("launcher") == "deepspeed":
            return True
        # accelerate may take DeepSpeed from a file that we do not see, unless the launch names another way.
        flags = self.accelerate_flags
        uses_accelerate = bool(flags) or self.get("launcher") == "accelerate launch"
        names_another = self.stated.get("fsdp") or flags.get("distributed_type") not in (None, "DEEPSPEED")
        return uses_accelerate and not names_another

    def preset_item(self) -> Item | None:
        """Returns the shipped config that the launch names, as if it had been pasted."""
        if not (self.preset and self.front_end):
            return None
        return Item("ds_config", self.item.line, _preset_config(self.front_end, self.preset))

    def accelerate_item(self, pasted: Item | None) -> Item:
        """Returns accelerate's settings: the `pasted` ones or a shipped file's, under the command's flags."""
        flags = dict(self.accelerate_flags)
        preset = flags.pop("config", A_FILE)
        if pasted:
            return Item("accelerate_yaml", pasted.line, pasted.values | flags)
        values: Settings = dict(_NO_ACCELERATE_SETTINGS)
        if preset != A_FILE:
            values |= {"zero_stage": stage_of(preset), "precision": "bf16"}
        return Item("accelerate_yaml", self.items[-1].line, values | flags)

    def __str__(self) -> str:
        return " with ".join(map(describe_item, self.items))


def chosen_launch(paste: Paste, line: int | None = None) -> Launch | None:
    """Returns the launch on `line`, or else the first that uses DeepSpeed."""
    launches = _all_launches(paste)
    # Each test narrows the choice, unless it would leave nothing. A bare command says least, and a run
    # without DeepSpeed is what the reporter compares with.
    launches = [launch for launch in launches if line in _lines(launch)] or launches
    launches = [launch for launch in launches if launch.front_end] or launches
    launches = [launch for launch in launches if launch.may_use_deepspeed] or launches
    launches = _without_echoes(launches)
    if len(launches) < 2:
        return launches[0] if launches else None
    # A line that all of them share, as of one command that fits several files, chooses nothing.
    lines = [_lines(launch) for launch in launches]
    rivals = set.union(*lines) - set.intersection(*lines)
    return replace(launches[0], rivals=tuple(sorted(rivals)))


def _lines(launch: Launch) -> set[int]:
    return {item.line for item in launch.items}


def _all_launches(paste: Paste) -> list[Launch]:
    files = [item for item in paste.items if item.kind == YAML][:_MOST_PAIRED]
    commands = [item for item in paste.items if item.kind == COMMAND]
    # A command or a YAML file says what did run, while a call may be in code that is only quoted.
    if not files and not any("front_end" in command.values for command in commands):
        files = [item for item in paste.items if item.kind == CALL][:_MOST_PAIRED]
    launches = []
    paired_ids: set[int] = set()
    for command in commands:
        fitting = [file for file in files if _can_take(command, file)]
        launches += [Launch((file, command)) for file in fitting] or [Launch((command,))]
        paired_ids.update(map(id, fitting))
    launches += [Launch((file,)) for file in files if id(file) not in paired_ids]
    return sorted(launches, key=lambda launch: launch.item.line)


def _can_take(command: Item, file: Item) -> bool:
    """Whether the command may have taken its settings from this YAML file or call."""
    if "front_end" in command.values and not command.values.get("settings_file"):
        return False  # All its settings are in its flags.
    # Every front end takes Trainer's arguments, so plain Trainer fits any of them.
    commands_front_end = command.values.get("front_end", TRAINER)
    files_front_end = file.values["front_end"]
    return TRAINER in (commands_front_end, files_front_end) or files_front_end == commands_front_end


def _without_echoes(launches: list[Launch]) -> list[Launch]:
    """A launcher echoes its command, and the echo may not show the number of ranks."""
    groups: dict[str, dict[int | None, Launch]] = {}
    for launch in launches:
        meaning = repr((sorted(launch.stated.items()), launch.get("deepspeed"), launch.get("accelerate")))
        by_size = groups.setdefault(meaning, {})
        by_size.setdefault(launch.get("world_size"), launch)
    distinct = []
    for by_size in groups.values():
        distinct += [launch for size, launch in by_size.items() if size or len(by_size) == 1]
    return distinct


@dataclass
class TrainerRequest:
    """What a launch asks of Trainer, once its front end's defaults are applied."""

    front_end: str
    stated: Arguments
    """These are Trainer's arguments that the paste gives."""
    defaults: Arguments
    """These are the front end's defaults, or Trainer's where it has none of its own."""
    lora_rank: int = 0
    """This is 0 without LoRA."""
    bits: int | None = None
    """The weights are quantized to this many, if they are."""
    unsure: set[str] = field(default_factory=set)
    """This holds "precision" or "accumulation" if the default for that may not be what ran."""
    left_out: list[str] = field(default_factory=list)
    """These change the arithmetic, and our run does not have them."""

    @property
    def arguments(self) -> Arguments:
        return self.defaults | self.stated

    def warmup_in(self, steps: int) -> int:
        """Returns the steps of warm-up in a run of this length."""
        return count_warmup_steps(self.arguments["warmup_steps"], self.arguments["warmup_ratio"], steps)

    def by_config_key(self, stated_only: bool, steps: int | None = None) -> ByKey:
        """Returns the arguments under the config keys that they fill.

        `steps` stands in for a length that the paste gives in epochs.
        """
        arguments = dict(self.stated if stated_only else self.arguments)
        has_warmup = bool(arguments.keys() & {"warmup_steps", "warmup_ratio"})
        length = self.stated.get("max_steps", steps)
        # A ratio gives a number of steps only once the run's length is known.
        is_ratio = self.arguments["warmup_steps"] < 1 and self.warmup_in(1) != 0
        if has_warmup and (length or not is_ratio):
            # transformers fills in 1 for no warm-up.
            arguments["warmup_steps"] = max(1, self.warmup_in(length or 0))
        else:
            arguments.pop("warmup_steps", None)
        values = {key: arguments[name] for key, name in TWINS.items() if name in arguments}
        if arguments.keys() & {"adam_beta1", "adam_beta2"}:
            values["optimizer.params.betas"] = [self.arguments["adam_beta1"], self.arguments["adam_beta2"]]
        return values


def request_of(launch: Launch, world_size: int | None) -> TrainerRequest | None:
    """Returns what the launch asks of Trainer, or None if its script has a loop of its own."""
    if not launch.front_end:
        return None
    front_ends_defaults = FRONT_ENDS[launch.front_end].defaults
    stated = launch.stated
    settings = front_ends_defaults | stated
    request = TrainerRequest(
        launch.front_end,
        stated=_followed_arguments(stated),
        defaults=_TRAINERS_DEFAULTS | _followed_arguments(front_ends_defaults),
        lora_rank=_lora_rank(launch, settings),
        bits=_quantized_bits(settings),
        left_out=_features_not_run(settings),
    )
    # Trainer takes a max_steps under 1 to mean that the epochs decide.
    if request.stated.get("max_steps", 1) < 1:
        del request.stated["max_steps"]
    # A warm-up of 0 steps must not fall back on the front end's ratio.
    if "warmup_steps" in stated:
        request.defaults["warmup_ratio"] = 0
    if "disable_gradient_checkpointing" in stated:
        request.defaults["gradient_checkpointing"] = not stated["disable_gradient_checkpointing"]
    if "use_reentrant_gc" in stated:
        request.defaults["gradient_checkpointing_kwargs"] = {"use_reentrant": stated["use_reentrant_gc"]}
    if launch.front_end == SWIFT:
        request.defaults["learning_rate"] = 1e-5 if settings["method"] == "full" else 1e-4
    # The part that we did not see may have set either.
    if launch.may_be_partial or launch.problems:
        request.unsure |= {"precision", "accumulation"}
    _settle_precision(request, stated.get("dtype"))
    _settle_accumulation(request, stated.get("batch_per_rank"), world_size)
    return request


def _followed_arguments(settings: Settings) -> Arguments:
    return {name: value for name, value in settings.items() if name in Followed.model_fields}


def _lora_rank(launch: Launch, settings: Settings) -> int:
    if settings.get("method") in ("lora", "qlora") or any(map(settings.get, (*LORA_SWITCHES, "q_lora"))):
        return max(1, settings.get("lora_rank", _USUAL_LORA_RANK))
    # In a script of the reporter's own that shows no switch for LoRA, a rank is taken to switch it on.
    stated = launch.stated
    has_switch = any(switch in stated for switch in LORA_SWITCHES)
    if launch.front_end == TRAINER and stated.get("lora_rank", 0) > 0 and not has_switch:
        return stated["lora_rank"]
    return 0


def _settle_precision(request: TrainerRequest, dtype: str | None) -> None:
    stated = request.stated
    if stated.get("bf16") == "auto":
        del stated["bf16"]
    if request.front_end == SWIFT and dtype not in (None, "auto", OTHER):
        # ms-swift trains in fp16 for any dtype but bf16, even for float32.
        is_bf16 = dtype in ("bfloat16", "bf16")
        stated.setdefault("bf16", is_bf16)
        stated.setdefault("fp16", not is_bf16)
    if stated.get("bf16") and request.front_end == AXOLOTL:
        stated["fp16"] = False
    if stated.get("bf16") or stated.get("fp16"):
        # Stating one precision rules out the other, whatever the front end's default is.
        stated.setdefault("bf16", False)
        stated.setdefault("fp16", False)
    elif "bf16" not in stated and request.front_end in (SWIFT, AXOLOTL, TRL):
        # ms-swift chooses by the model, axolotl by the GPU, and TRL's default depends on its release.
        request.defaults["bf16"] = True
        request.unsure.add("precision")


def _settle_accumulation(request: TrainerRequest, batch_per_rank: int | None, world_size: int | None) -> None:
    """Sets the default accumulation, where the front end derives it from a batch size."""
    micro = max(1, request.arguments[_MICRO])
    if request.front_end == SWIFT:
        request.defaults[_ACCUMULATION] = math.ceil(_SWIFTS_BATCH / micro / (world_size or 1))
        request.unsure.add("accumulation")
    elif batch_per_rank:
        request.defaults[_ACCUMULATION] = max(1, batch_per_rank // micro)
        request.unsure.add("accumulation")


def _quantized_bits(settings: Settings) -> int | None:
    for key in ("bits", "quant_bits", "quantization_bit"):
        if 0 < settings.get(key, 0) < 16:
            return int(settings[key])
    if settings.get("load_in_8bit"):
        return 8
    switches = ("load_in_4bit", "q_lora", "use_qlora", "gptq")
    return 4 if settings.get("method") == "qlora" or any(map(settings.get, switches)) else None


def _features_not_run(settings: Settings) -> list[str]:
    features = [
        feature for feature, keys in UNSUPPORTED_FEATURES.items() if any(map(settings.get, keys.split()))
    ]
    if _quantized_bits(settings):
        quantization = next(iter(UNSUPPORTED_FEATURES))  # It is that table's first entry.
        features.insert(0, quantization)
    method = settings.get("method", "full")
    if method not in ("full", "lora", "qlora"):
        features.append("the front end's tuning method" if method == OTHER else f"{method} tuning")
    task = settings.get("task", "sft")
    if task not in ("sft", "pt"):
        features.append("the front end's own loss" if task == OTHER else f"the {task.upper()} loss")
    if any(settings.get(key, 1) > 1 for key in PARALLEL_SIZES):
        features.append("sequence or tensor parallelism")
    return list(dict.fromkeys(features))


def stage_of(preset: str) -> int:
    """Returns the ZeRO stage of a preset, which is the first digit in its name."""
    return int(re.findall(r"\d", preset)[0])


def plain_config(stage: int, offloads: bool) -> Config:
    """Returns a config for a stage that a thread only names. It turns on as little else as it can."""
    config = _preset_config(TRAINER, f"zero{stage}_offload" if offloads else f"zero{stage}")
    if stage == 3:
        # Without this ZeRO-3 saves no whole model, and nothing says that the reporter left it out.
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    return config


def _preset_config(front_end: str, preset: str) -> Config:
    """Writes out a shipped config, as far as it differs from DeepSpeed's defaults.

    None has an optimizer or a scheduler, though ms-swift's had both through 3.0.
    """
    config: Config = dict.fromkeys((*BATCH_KEYS, "gradient_clipping"), "auto")
    config["bf16"] = {"enabled": "auto"}
    config["fp16"] = {"enabled": "auto"}
    config["zero_optimization"] = _preset_zero_section(front_end, preset)
    if front_end == AXOLOTL:
        config["fp16"]["initial_scale_power"] = 32
        if "bf16" in preset:
            config["bf16"]["enabled"] = True
            del config["fp16"]
        if "offload" in preset:
            config["zero_force_ds_cpu_optimizer"] = False
    return config


def _preset_zero_section(front_end: str, preset: str) -> Config:
    stage = stage_of(preset)
    zero: Config = {"stage": stage, "overlap_comm": front_end == AXOLOTL}
    # axolotl's zero2.json offloads, though its name does not say so.
    if preset.endswith(("_offload", "_offload_config.json", "_all.json")) or preset == "zero2.json":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": preset != "zero2.json"}
    if stage == 3:
        zero |= {key.partition(".")[2]: "auto" for key in SIZED_BY_THE_MODEL}
        if "offload" in preset:
            zero["offload_param"] = {"device": "cpu", "pin_memory": True}
        if front_end == AXOLOTL:
            zero["sub_group_size"] = 0
    elif front_end == LLAMA_FACTORY:
        zero["round_robin_gradients"] = True
    elif front_end == SWIFT:
        zero |= dict.fromkeys(("allgather_bucket_size", "reduce_bucket_size"), 200_000_000)
    return zero
