"""How the reporter started Trainer: each command, joined with the YAML that it names."""

from dataclasses import dataclass, replace
from typing import Any

from dsrepro.experiments.triage.presets import preset_config, stage_of
from dsrepro.intake.front_ends import FRONT_ENDS, TRAINER
from dsrepro.intake.items import Item
from dsrepro.intake.launch_commands import SHELL_STOPS
from dsrepro.intake.paste import Paste
from dsrepro.intake.training_settings import A_FILE, CALL, COMMAND, SEEMS_PARTIAL, YAML, described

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
