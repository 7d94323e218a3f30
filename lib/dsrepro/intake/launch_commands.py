"""What a launch command's words say: the launcher, the number of ranks, and Trainer's flags."""

import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from dsrepro.intake import accelerate_settings, lines, training_settings
from dsrepro.intake import training_settings as settings
from dsrepro.intake.items import Item

_TOOLS = "(?:llamafactory-cli|lmf|axolotl) train|swift (?:sft|pt|rlhf)|trl (?:sft|dpo|grpo|kto|reward|rloo)"
LAUNCHER = rf"deepspeed|torchrun|accelerate[ -]launch|{_TOOLS}|python[\d.]{{0,5}}"
SHELL_STOPS = (
    "A comment or a missing backslash breaks the command, so a shell would stop there. The flags after it "
    "were read all the same."
)
CUT = "\0"
"""Stands where words were left out. No pasted text has this character."""
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate launch",
    "deepspeed.launcher.runner": "deepspeed",
}
_SCRIPT = re.compile(r"[^-].*\.(?:py|sh)")
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL | re.ASCII)
# A sentence's next mark can touch a word of the command, and so can the rest of a Chinese sentence.
_TAIL = r"(?P<tail>[.,:!?)*\]]*(?:(?:[^\x00-\x7f]|</).*)?)"
_FILE_AND_TAIL = re.compile(rf"(?P<word>.*\.(?:py|sh|json|ya?ml)){_TAIL}")
_WORD_AND_TAIL = re.compile(rf"(?P<word>[\w.,:@+=-]*[A-Za-z0-9])(?![百千万亿]){_TAIL}", re.ASCII)
_SWITCHES = (
    *("bf16", "fp16", "average_tokens_across_devices", "use_reentrant_gc"),
    *settings.LORA_SWITCHES,
)
_TAKE_A_LIST = ("fsdp", "freeze_parameters", "unfrozen_parameters", "optim_args")
_OVERRIDE = re.compile(r"(\w+)=(.*)", re.DOTALL)
_SETTINGS_FILE = re.compile(r".*\.(?:ya?ml|json)")
_TASK = re.compile(r"(?:\b|_)(dpo|grpo|kto|orpo|ppo|rloo|gkd|reward|rlhf)(?:\b|_)")
_ACCELERATES_FLAGS = {
    "zero_stage": "zero_stage",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
    "offload_optimizer_device": "offload_optimizer",
    "offload_param_device": "offload_param",
    "mixed_precision": "precision",
}
_KEPT_FLAGS = {*settings.KEYS, *_ACCELERATES_FLAGS}
_ACCELERATES_WORDS = ("auto", "cpu", "nvme", "fp32", "fp16", "bf16", "fp8")


class Flags:
    """As argparse reads them: dashes are underscores, a bare flag is true, and the last of a name wins."""

    def __init__(self, words: list[str]) -> None:
        self.given: dict[str, str] = {}
        self.loose: list[str] = []
        self.repeated: list[str] = []
        self.after_prose = _first_after_prose(words)
        for index, word in enumerate(words):
            if flag := _FLAG.fullmatch(word):
                after = words[index + 1 : index + 2]
                value = after[0] if after and _is_value(after[0]) else "True"
                self._set(flag[1].replace("-", "_"), value if flag[2] is None else flag[2])
            elif not (index and _is_value(word) and re.fullmatch(r"--?[A-Za-z][\w.-]*", words[index - 1])):
                self.loose.append(word)
                if override := _OVERRIDE.fullmatch(word):
                    self._set(override[1], override[2])

    def _set(self, name: str, value: str) -> None:
        if name.startswith("no_") and name[3:] in settings.KEYS:
            name, value = name[3:], "False"
        if self.given.get(name, value) != value and name in settings.KEYS:
            self.repeated.append(name)
        self.given[name] = value


def _is_value(word: str) -> bool:
    return not (word == CUT or _FLAG.fullmatch(word) or re.match(r"<(?!.*>)", word))


def _first_after_prose(words: list[str]) -> str | None:
    """The flag that may belong to a sentence and not to the command, as in "--bf16. Then I tried --fp16"."""
    is_prose = False
    for index, word in enumerate(words):
        flag = _FLAG.fullmatch(word)
        if not (flag and is_known_flag(word)):
            continue
        if is_prose:
            return flag[1]
        if flag[1].replace("-", "_") in _TAKE_A_LIST:
            continue
        # The other flags that we keep take one value at most, so a further word is the sentence's.
        own = list(takewhile(lambda each: not _FLAG.fullmatch(each), words[index + 1 : index + 4]))
        is_prose = any(each[:1].isalpha() and "=" not in each for each in own[1:])
    return None


def is_known_flag(word: str) -> bool:
    """Whether it starts as a flag that we keep does, whatever follows the name."""
    flag = re.match(r"--([\w-]+)", word, re.ASCII)
    return flag is not None and flag[1].replace("-", "_") in _KEPT_FLAGS


def _apart_from_prose(words: list[str]) -> list[str]:
    """Parts each word from the sentence that goes on after it, as in "--bf16." and "--bf16,然后报错"."""
    parted: list[str] = []
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        found = _FILE_AND_TAIL.fullmatch(word) or _WORD_AND_TAIL.fullmatch(word)
        # Only a switch's own words are its value. Here "and" is the sentence's: "--bf16 and it hangs".
        follows_switch = bool(parted) and parted[-1].removeprefix("--") in _SWITCHES
        is_remark = not word.isascii() or (word.isalpha() and not following.startswith("-"))
        if follows_switch and is_remark and not settings.is_switch_word(found["word"] if found else word):
            parted.append("True")
        if not (found and found["tail"]):
            parted.append(word)
            continue
        parted.append(found["word"])
        if re.search(lines.DOTS, found["tail"]):
            parted.append(CUT)
            continue
        if _FLAG.fullmatch(found["word"]) and "=" not in word and not found["tail"].startswith(":"):
            parted.append("True")  # The next word is the sentence's, and not this flag's value.
        parted += re.findall(r"\w.*", found["tail"])
    return parted


def command_item(words: list[str], variables: Mapping[str, str], line: int, is_broken: bool) -> Item | None:
    """None if the words launch nothing, or say nothing that is of use."""
    if not (parts := _split(_apart_from_prose(words))):
        return None
    before, launcher, options, program, rest = parts
    environment = dict(variables) | {each[1]: each[2] for each in map(_OVERRIDE.fullmatch, before) if each}
    flags = Flags(rest)
    own = Flags(options) if program != launcher else flags
    front_end = _front_end(flags, program)
    item = Item(settings.COMMAND, line, {"launcher": launcher})
    if size := _world_size(item, launcher, own, environment, before):
        item.values["world_size"] = size
    if launcher.startswith(("accelerate", "trl")):
        _keep_accelerates(item, own.given)
    if front_end:
        item.values["front_end"] = front_end
        _keep_trainers(item, flags, front_end, program)
    # Of a script with a loop of its own, only the launcher's options matter.
    read = [*own.loose, *flags.loose] if front_end or any(map(is_known_flag, rest)) else own.loose
    if any(word == CUT or re.fullmatch(lines.DOTS, word) for word in read):
        settings.fault(item, "incomplete", "some flags are cut off or left out. Ask for all of it.")
    if _names_settings_file(flags):
        item.values["settings_file"] = True
    elif front_end and not flags.given.keys() & settings.WHOLE_SIGNS:
        item.notes.append(settings.SEEMS_PARTIAL)
    if is_broken:
        item.notes.append(SHELL_STOPS)
    if launcher == "python":
        return item if front_end or size else None
    says_more = item.values.keys() - {"launcher", "front_end", "task"}
    return item if says_more or item.problem else None


def _split(words: list[str]) -> tuple[list[str], str, list[str], str, list[str]] | None:
    """What comes before the launcher, the launcher, its options, the program, and the program's words."""
    for index, word in enumerate(words):
        name = word.rpartition("/")[2]
        pair = " ".join([name, *words[index + 1 : index + 2]])
        if re.fullmatch(_TOOLS, pair):
            return words[:index], pair, [], pair, words[index + 2 :]
        if pair == "accelerate launch":
            launcher, rest = pair, words[index + 2 :]
        elif re.fullmatch(LAUNCHER, name) and " " not in name:
            launcher, rest = "python" if "python" in name else name.replace("-", " "), words[index + 1 :]
        else:
            continue
        at = _program_at(rest)
        if at is not None and launcher == "python" and rest[at] in _MODULES:
            launcher, rest = _MODULES[rest[at]], rest[at + 1 :]
            at = _program_at(rest)
        if at is not None:
            return words[:index], launcher, rest[:at], rest[at], rest[at + 1 :]
    return None


def _program_at(words: list[str]) -> int | None:
    if not words or not (words[0].startswith(("-", "$")) or _SCRIPT.fullmatch(words[0])):
        return None  # A sentence.
    for index, word in enumerate(words):
        is_module = index > 0 and words[index - 1] in ("-m", "--module") and not word.startswith("-")
        if is_module or _SCRIPT.fullmatch(word):
            return index
    return next((words.index(word) for word in Flags(words).loose if "$" in word), None)


def _front_end(flags: Flags, program: str) -> str | None:
    found = training_settings.front_end_of(flags.given, program)
    # Only Trainer's --deepspeed takes a value. DeepSpeed's own is a switch.
    config = flags.given.get("deepspeed")
    if config == "True" and found == training_settings.TRAINER:
        return None
    return found or (training_settings.TRAINER if config and config.endswith(".json") else None)


def _names_settings_file(flags: Flags) -> bool:
    named = [*flags.loose[:1], flags.given.get("config", "")]
    is_first = not flags.loose or "config" in flags.given or not flags.given.keys() & settings.WHOLE_SIGNS
    return is_first and any(_SETTINGS_FILE.fullmatch(word) for word in named)


def _keep_trainers(item: Item, flags: Flags, front_end: str, program: str) -> None:
    if task := _TASK.search(program.rpartition("/")[2]):
        item.values["task"] = task[1]
    settings.keep_known(item, flags.given, front_end)
    for word in flags.loose:
        if is_known_flag(word):
            settings.fault(item, "syntax", "a flag is joined to other text. Ask for the command that ran.")
        elif re.fullmatch(r"\$[^/]+", word) and (name := settings.placeholder_in(word)):
            settings.fault(item, "unresolved_expression", f"{name} may hold more flags. Ask for its value.")
    if flags.after_prose:
        fault = f"{flags.after_prose} follows words that are no flags. Ask for the command that ran."
        settings.fault(item, "syntax", fault)
    item.notes += [f"{name} is given twice, and the last counts." for name in dict.fromkeys(flags.repeated)]


def _keep_accelerates(item: Item, given: dict[str, str]) -> None:
    kept: dict[str, Any] = {}
    for flag, name in _ACCELERATES_FLAGS.items():
        # TRL's command hands Trainer the flags that both have.
        is_trainers = item.values["launcher"].startswith("trl") and flag in settings.KEYS
        if flag in given and not is_trainers:
            value = settings.converted(item, flag, given[flag], accelerate_settings.KEYS[flag])
            if value is not None:
                is_known = not isinstance(value, str) or value in _ACCELERATES_WORDS
                kept[name] = value if is_known else settings.OTHER
    if "use_deepspeed" in given:
        kept["distributed_type"] = "DEEPSPEED"
    elif given.keys() & {"use_fsdp", "multi_gpu"}:
        kept["distributed_type"] = "FSDP" if "use_fsdp" in given else "MULTI_GPU"
    if "deepspeed_config_file" in given:
        item.values["deepspeed"] = settings.A_FILE
    if file := given.get("accelerate_config") or given.get("config_file"):
        kept["config"] = training_settings.preset_named(file, training_settings.TRL) or settings.A_FILE
    if kept:
        item.values["accelerate"] = kept


def _world_size(
    item: Item, launcher: str, own: Flags, environment: dict[str, str], before: list[str]
) -> int | None:
    def stated(source: Mapping[str, str], *names: str, default: int | None = None) -> int | None:
        name = next((name for name in names if name in source), None)
        if name is None:
            return default
        if re.fullmatch(r"auto|gpu|-1|\d+:\d+", source[name]):
            return None if "nodes" in name else visible
        return settings.converted(item, name, source[name], settings.count)

    options, visible = own.given, _devices(environment.get("CUDA_VISIBLE_DEVICES", ""))
    nodes: int | None = 1
    if launcher == "torchrun":
        if unknown := next(filter(None, map(settings.placeholder_in, own.loose)), None):
            settings.fault(item, "unresolved_expression", f"{unknown} holds options. Ask for its value.")
            return None
        each, nodes = (
            stated(options, "nproc_per_node", "nproc", default=1),
            stated(options, "nnodes", default=1),
        )
    elif launcher == "deepspeed":
        if hosts := options.get("include") or options.get("i"):
            if "$" in hosts.rpartition(":")[2]:
                settings.converted(item, "include", hosts.rpartition(":")[2], str)
            counts = [_devices(host.partition(":")[2]) for host in hosts.split("@")]
            return sum(filter(None, counts)) if all(counts) else None
        has_hosts = options.keys() & {"hostfile", "H", "exclude", "e"} or "srun" in before
        each = stated(options, "num_gpus", "num_accelerators", default=visible)
        nodes = stated(options, "num_nodes", default=None if has_hosts else 1)
    elif launcher == "python":
        each = stated(Flags(before).given, "ntasks", "n") if "srun" in before else None
    elif launcher.startswith(("llamafactory", "lmf", "swift")):
        each = stated(environment, "NPROC_PER_NODE", default=None if "swift" in launcher else visible)
        nodes = stated(environment, "NNODES", default=1)
    else:
        each = stated(options, "num_processes")
    return each * nodes if each and nodes and each > 0 and nodes > 0 else None


def _devices(listed: str) -> int | None:
    return listed.count(",") + 1 if re.fullmatch(r"\d+(?:, ?\d+)*", listed) else None
