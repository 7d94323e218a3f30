"""Reads accelerate's YAML, and the same settings as `accelerate env` lists them."""

import re
from typing import Any

import yaml

from dsrepro.intake.items import Found, Item

_STARTS = re.compile(
    r"(?<![\w\"'])(?:compute_environment|deepspeed_config|distributed_type|num_processes|"
    r"mixed_precision): ?(?=[\w'\"{]|$)"
)
_TOP_KEYS = ("compute_environment", "distributed_type", "mixed_precision", "num_machines", "num_processes")
_DEEPSPEED_KEYS = (
    *("zero_stage", "gradient_accumulation_steps", "gradient_clipping", "deepspeed_config_file"),
    *("offload_optimizer_device", "offload_param_device"),
)
_ENTRY = re.compile(r"[\s*-]*(\w+):(?:\s+(.*?))?[\s`]*$")
_INLINE = re.compile(r"""['"]?(\w+)['"]?: ?([^,{}]+)""")
_LONGEST_LINE = 2000


class AccelerateYaml:
    """The keys are distinct across sections, so indentation, which pasting often loses, is not needed."""

    def __init__(self, found: Found) -> None:
        self._found = found
        self._settings: dict[str, Any] = {}
        self.is_open, self._line, self._prefix = False, 0, ""

    def feed(self, number: int, line: str) -> None:
        line = line[:_LONGEST_LINE]
        entry = _ENTRY.match(line.removeprefix(self._prefix)) if self.is_open else None
        if self.is_open and not entry and line.strip()[:1] not in ("", "#", "-"):
            self.close()
        if not self.is_open and (start := _STARTS.search(line)):
            self.is_open, self._line, self._prefix = True, number, line[: start.start()].rstrip("` ")
            entry = _ENTRY.match(line[start.start() :])
        if entry and entry[2]:
            inline = entry[1] == "deepspeed_config"
            for key, text in _INLINE.findall(entry[2]) if inline else [(entry[1], entry[2])]:
                self._set(number, key, text)

    def close(self) -> None:
        settings, self._settings, self.is_open = self._settings, {}, False
        if len(settings) > 1 and settings.keys() & {"compute_environment", "distributed_type", "zero_stage"}:
            self._found.add(_item(settings, self._line))

    def _set(self, number: int, key: str, text: str) -> None:
        if key in self._settings:
            self.close()
            self.is_open, self._line = True, number
        if key in _TOP_KEYS or key in _DEEPSPEED_KEYS:
            self._settings[key] = _scalar(text)


def _scalar(text: str) -> Any:
    try:
        value = yaml.safe_load(text) if len(text) < 300 and text[0] not in "[{&*!" else None
    except (yaml.YAMLError, ValueError, RecursionError):
        return None
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", value):
        return float(value) if "." in value else int(value)  # accelerate converts a quoted number too.
    return value if isinstance(value, str | int | float) else None


def _item(settings: dict[str, Any], line: int) -> Item:
    precision = settings.get("mixed_precision")
    values = {
        key: settings.get(key) for key in ("compute_environment", "distributed_type", *_DEEPSPEED_KEYS[:3])
    }
    for part in ("offload_optimizer", "offload_param"):
        device = settings.get(f"{part}_device")
        values[part] = False if str(device).lower() == "none" and device else device
    values["precision"] = "fp32" if precision in ("no", False) else precision
    values |= {"world_size": settings.get("num_processes"), "num_machines": settings.get("num_machines")}
    item = Item("accelerate_yaml", line, values)
    if values["num_machines"] not in (None, 1):
        item.notes.append("num_processes is the total over all machines.")
    if file := settings.get("deepspeed_config_file"):
        # Only a short relative path is shown whole: others can name a host or a user.
        name = file if re.fullmatch(r"[\w-]+/[\w.-]+", str(file)) else re.split(r"[/\\:]", str(file))[-1]
        sentence = (
            f"The accelerate config at line {line} points to {name}, which is not opened. Ask for that file."
        )
        item.problem = ("missing_referenced_file", sentence)
    elif values["zero_stage"] is not None and values["gradient_clipping"] is None:
        item.notes.append(
            "gradient_clipping is omitted: accelerate fills in 1.0, and Trainer its max_grad_norm."
        )
    return item
