"""How the reporter started Trainer: each command, joined with the YAML that it names."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from dsrepro.config.arguments import TWINS, Followed
from dsrepro.config.keys import BATCH_KEYS
from dsrepro.contract.job import SIZED_BY_THE_MODEL
from dsrepro.intake.items import Item
from dsrepro.intake.launch_commands import SHELL_STOPS
from dsrepro.intake.paste import Paste
from dsrepro.intake.training_settings import (
    A_FILE,
    AXOLOTL,
    CALL,
    COMMAND,
    FRONT_ENDS,
    LLAMA_FACTORY,
    LORA_SWITCHES,
    NOT_RUN,
    OTHER,
    PARALLEL_SIZES,
    SEEMS_PARTIAL,
    SWIFT,
    TRAINER,
    TRL,
    YAML,
    described,
)

# MERGED: (was presets.py) The configs that stand in for one that is only named, as far as they differ from
# MERGED: DeepSpeed's defaults.


def stage_of(preset: str) -> int:
    return int(re.findall(r"\d", preset)[0])


def plain_config(stage: int, offloads: bool) -> dict[str, Any]:
    """This is for a stage that a thread only names. It turns on as little else as it can."""
    config = preset_config(TRAINER, f"zero{stage}_offload" if offloads else f"zero{stage}")
    if stage == 3:
        # Without this ZeRO-3 saves no whole model, and nothing says that the reporter left it out.
        config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    return config


def preset_config(front_end: str, preset: str) -> dict[str, Any]:
    """None has an optimizer or a scheduler, though ms-swift's had both through 3.0."""
    stage = stage_of(preset)
    zero: dict[str, Any] = {"stage": stage, "overlap_comm": front_end == AXOLOTL}
    config: dict[str, Any] = dict.fromkeys((*BATCH_KEYS, "gradient_clipping"), "auto")
    config |= {"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}, "zero_optimization": zero}
    # axolotl's zero2.json offloads, though its name does not say so.
    if preset.endswith(("_offload", "_offload_config.json", "_all.json")) or preset == "zero2.json":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": preset != "zero2.json"}
    if stage == 3:
        zero |= {key.partition(".")[2]: "auto" for key in SIZED_BY_THE_MODEL}
        if "offload" in preset:
            zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    elif front_end == LLAMA_FACTORY:
        zero["round_robin_gradients"] = True
    elif front_end == SWIFT:
        zero |= dict.fromkeys(("allgather_bucket_size", "reduce_bucket_size"), 200_000_000)
    if front_end == AXOLOTL:
        config["fp16"]["initial_scale_power"] = 32
        if stage == 3:
            zero["sub_group_size"] = 0
        if "bf16" in preset:
            config["bf16"]["enabled"] = True
            del config["fp16"]
        if "offload" in preset:
            config["zero_force_ds_cpu_optimizer"] = False
    return config


# MERGED: (was launches.py) How the reporter started Trainer: each command, joined with the YAML that it
# MERGED: names.


_MOST_PAIRED = 20
_OF_THE_LAUNCHER = ("launcher", "front_end", "world_size", "settings_file", "accelerate", "deepspeed")
_NO_ACCELERATE_SETTINGS = dict.fromkeys(
    ("zero_stage", "gradient_accumulation_steps", "gradient_clipping", "offload_optimizer", "offload_param")
) | {"precision": None}


@dataclass(frozen=True)
class Launch:
    items: tuple[Item, ...]
    """A later one overrides an earlier, as a flag does a key of the YAML."""
    rivals: tuple[int, ...] = ()
    """The lines of all the launches that differ, if nothing chose among them."""

    @property
    def item(self) -> Item:
        return self.items[0]

    def get(self, key: str) -> Any:
        return next((item.values[key] for item in reversed(self.items) if key in item.values), None)

    @property
    def front_end(self) -> str | None:
        """None for a script with a loop of its own."""
        named = [item.values["front_end"] for item in self.items if "front_end" in item.values]
        return next((name for name in named if name != TRAINER), TRAINER if named else None)

    @property
    def stated(self) -> dict[str, Any]:
        """By common name."""
        names = FRONT_ENDS[self.front_end or TRAINER].names | {"lora_r": "lora_rank"}
        return {
            names.get(key, key): value
            for item in self.items
            for key, value in item.values.items()
            if key not in _OF_THE_LAUNCHER
        }

    @property
    def preset(self) -> str | None:
        return None if self.get("deepspeed") == A_FILE else self.get("deepspeed")

    @property
    def lacks_its_yaml(self) -> bool:
        return bool(self.get("settings_file")) and self.item.kind != YAML

    @property
    def may_be_partial(self) -> bool:
        return self.lacks_its_yaml or SEEMS_PARTIAL in self.item.notes

    @property
    def is_broken_in_two(self) -> bool:
        return any(SHELL_STOPS in item.notes for item in self.items)

    @property
    def may_use_deepspeed(self) -> bool:
        if self.get("deepspeed") or self.get("launcher") == "deepspeed":
            return True
        accelerate = self.get("accelerate") or {}
        is_rival = self.stated.get("fsdp") or accelerate.get("distributed_type") not in (None, "DEEPSPEED")
        return bool(accelerate or self.get("launcher") == "accelerate launch") and not is_rival

    def preset_item(self) -> Item | None:
        if not (self.preset and self.front_end):
            return None
        return Item("ds_config", self.item.line, preset_config(self.front_end, self.preset))

    def accelerate_item(self, pasted: Item | None) -> Item:
        """accelerate's settings as the command's flags leave them."""
        flags = dict(self.get("accelerate") or {})
        values: dict[str, Any] = dict(pasted.values if pasted else _NO_ACCELERATE_SETTINGS)
        if (preset := flags.pop("config", A_FILE)) != A_FILE and not pasted:
            values |= {"zero_stage": stage_of(preset), "precision": "bf16"}
        line = pasted.line if pasted else self.items[-1].line
        return Item("accelerate_yaml", line, values | flags)

    def __str__(self) -> str:
        return " with ".join(map(described, self.items))


def chosen_launch(paste: Paste, line: int | None = None) -> Launch | None:
    """The one on `line`, or else the first that uses DeepSpeed."""
    launches = _all_launches(paste)
    if named := [launch for launch in launches if any(item.line == line for item in launch.items)]:
        launches = named
    # A run without DeepSpeed is what the reporter compares with, and a bare command says least.
    launches = [launch for launch in launches if launch.front_end] or launches
    launches = [launch for launch in launches if launch.may_use_deepspeed] or launches
    launches = _distinct(launches)
    if len(launches) < 2:
        return launches[0] if launches else None
    own_lines = [{item.line for item in launch.items} for launch in launches]
    return replace(launches[0], rivals=tuple(sorted(set.union(*own_lines) - set.intersection(*own_lines))))


def _all_launches(paste: Paste) -> list[Launch]:
    files = [item for item in paste.items if item.kind == YAML][:_MOST_PAIRED]
    commands = [item for item in paste.items if item.kind == COMMAND]
    # A command or a YAML file says what did run, while a call may be in code that is only quoted.
    if not files and not any("front_end" in command.values for command in commands):
        files = [item for item in paste.items if item.kind == CALL][:_MOST_PAIRED]
    launches, paired = [], set()
    for command in commands:
        front_end = command.values.get("front_end", TRAINER)
        takes_file = command.values.get("settings_file") or "front_end" not in command.values
        fitting = [
            file
            for file in files
            if takes_file
            and (TRAINER in (front_end, file.values["front_end"]) or file.values["front_end"] == front_end)
        ]
        launches += [Launch((file, command)) for file in fitting] or [Launch((command,))]
        paired |= set(map(id, fitting))
    launches += [Launch((file,)) for file in files if id(file) not in paired]
    return sorted(launches, key=lambda launch: launch.item.line)


def _distinct(launches: list[Launch]) -> list[Launch]:
    """A launcher echoes its command, and the echo may not show the number of ranks."""
    sizes: dict[str, dict[int | None, Launch]] = {}
    for launch in launches:
        meaning = repr((sorted(launch.stated.items()), launch.get("deepspeed"), launch.get("accelerate")))
        sizes.setdefault(meaning, {}).setdefault(launch.get("world_size"), launch)
    return [launch for alike in sizes.values() for size, launch in alike.items() if size or len(alike) == 1]


# MERGED: (was request.py) What a launch asks of Trainer, once its front end's defaults are applied.


_MICRO, _ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
_TRAINERS_DEFAULTS = {
    name: each.default for name, each in Followed.model_fields.items() if not each.is_required()
}
USUAL_LORA_RANK = 8
_SWIFTS_BATCH = 16


@dataclass
class TrainerRequest:
    front_end: str
    stated: dict[str, Any]
    """Trainer's arguments that the paste gives."""
    defaults: dict[str, Any]
    lora_rank: int = 0
    bits: int | None = None
    """The weights are quantized to this many, if they are."""
    unsure: set[str] = field(default_factory=set)
    """Of `precision` and `accumulation`, those whose default may not be what ran."""
    left_out: list[str] = field(default_factory=list)

    @property
    def arguments(self) -> dict[str, Any]:
        return self.defaults | self.stated

    def warmup_in(self, steps: int) -> int:
        warmup = self.arguments["warmup_steps"] or self.arguments["warmup_ratio"]
        return int(warmup) if self.arguments["warmup_steps"] >= 1 else math.ceil(warmup * steps)

    def by_config_key(self, stated_only: bool, steps: int | None = None) -> dict[str, Any]:
        """`steps` stands in for a length that the paste gives in epochs."""
        arguments = dict(self.stated if stated_only else self.arguments)
        has_warmup = bool(arguments.keys() & {"warmup_steps", "warmup_ratio"})
        length = self.stated.get("max_steps", steps)
        if has_warmup and (length or not self.warmup_in(1) or self.arguments["warmup_steps"] >= 1):
            arguments["warmup_steps"] = max(1, self.warmup_in(length or 0))  # As transformers fills it in.
        else:
            arguments.pop("warmup_steps", None)
        values = {key: arguments[name] for key, name in TWINS.items() if name in arguments}
        if arguments.keys() & {"adam_beta1", "adam_beta2"}:
            values["optimizer.params.betas"] = [self.arguments["adam_beta1"], self.arguments["adam_beta2"]]
        return values


def request_of(launch: Launch, world_size: int | None) -> TrainerRequest | None:
    if not launch.front_end:
        return None
    own_defaults, said = FRONT_ENDS[launch.front_end].defaults, launch.stated
    settings = own_defaults | said
    request = TrainerRequest(
        launch.front_end,
        stated={name: value for name, value in said.items() if name in Followed.model_fields},
        defaults=_TRAINERS_DEFAULTS | {k: v for k, v in own_defaults.items() if k in Followed.model_fields},
        bits=_bits(settings),
        left_out=_left_out(settings),
    )
    if settings.get("method") in ("lora", "qlora") or any(map(settings.get, (*LORA_SWITCHES, "q_lora"))):
        request.lora_rank = max(1, settings.get("lora_rank", USUAL_LORA_RANK))
    elif (
        launch.front_end == TRAINER and said.get("lora_rank", 0) > 0 and not said.keys() & set(LORA_SWITCHES)
    ):
        request.lora_rank = said["lora_rank"]
    if request.stated.get("max_steps", 1) < 1:
        del request.stated["max_steps"]
    if "warmup_steps" in said:
        request.defaults["warmup_ratio"] = 0
    if "disable_gradient_checkpointing" in said:
        request.defaults["gradient_checkpointing"] = not said["disable_gradient_checkpointing"]
    if "use_reentrant_gc" in said:
        request.defaults["gradient_checkpointing_kwargs"] = {"use_reentrant": said["use_reentrant_gc"]}
    if launch.front_end == SWIFT:
        request.defaults["learning_rate"] = 1e-5 if settings["method"] == "full" else 1e-4
    if launch.may_be_partial or any(item.problem for item in launch.items):
        request.unsure |= {"precision", "accumulation"}
    _settle_precision(request, said.get("dtype"))
    _settle_accumulation(request, said.get("batch_per_rank"), world_size)
    return request


def _settle_precision(request: TrainerRequest, dtype: str | None) -> None:
    stated = request.stated
    if stated.get("bf16") == "auto":
        del stated["bf16"]
    if request.front_end == SWIFT and dtype not in (None, "auto", OTHER):
        stated.setdefault("bf16", dtype in ("bfloat16", "bf16"))
        stated.setdefault("fp16", dtype not in ("bfloat16", "bf16"))  # Also for float32.
    if stated.get("bf16") and request.front_end == AXOLOTL:
        stated["fp16"] = False
    if stated.get("bf16") or stated.get("fp16"):
        stated.update({name: stated.get(name, False) for name in ("bf16", "fp16")})
    elif "bf16" not in stated and request.front_end in (SWIFT, AXOLOTL, TRL):
        # This depends on the model, the GPU and the front end's release, in that order.
        request.defaults["bf16"] = True
        request.unsure.add("precision")


def _settle_accumulation(request: TrainerRequest, batch_per_rank: int | None, world_size: int | None) -> None:
    micro = max(1, request.arguments[_MICRO])
    if request.front_end == SWIFT:
        request.defaults[_ACCUMULATION] = math.ceil(_SWIFTS_BATCH / micro / (world_size or 1))
        request.unsure.add("accumulation")
    elif batch_per_rank:
        request.defaults[_ACCUMULATION] = max(1, batch_per_rank // micro)
        request.unsure.add("accumulation")


def _bits(settings: dict[str, Any]) -> int | None:
    for key in ("bits", "quant_bits", "quantization_bit"):
        if 0 < settings.get(key, 0) < 16:
            return int(settings[key])
    if settings.get("load_in_8bit"):
        return 8
    switches = ("load_in_4bit", "q_lora", "use_qlora", "gptq")
    return 4 if settings.get("method") == "qlora" or any(map(settings.get, switches)) else None


def _left_out(settings: dict[str, Any]) -> list[str]:
    found = [what for what, keys in NOT_RUN.items() if any(map(settings.get, keys.split()))]
    method, task = settings.get("method", "full"), settings.get("task", "sft")
    if _bits(settings):
        found.insert(0, next(iter(NOT_RUN)))
    if method not in ("full", "lora", "qlora"):
        found.append("the front end's tuning method" if method == OTHER else f"{method} tuning")
    if task not in ("sft", "pt"):
        found.append("the front end's own loss" if task == OTHER else f"the {task.upper()} loss")
    if any(settings.get(key, 1) > 1 for key in PARALLEL_SIZES):
        found.append("sequence or tensor parallelism")
    return list(dict.fromkeys(found))
