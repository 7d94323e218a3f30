"""What do a launch command's words say?

`Shell` gives `command_item` the words of one command. They are parted from any sentence that touches them,
and split around the launcher and the program:

    NCCL_DEBUG=INFO   torchrun   --nproc_per_node 8   train.py   --bf16 --learning_rate 1e-5
    before            launcher   options              program    arguments

The options and the environment give the number of ranks. The arguments give Trainer's settings, if the
program is Trainer or a front end that wraps it.
"""

import re
from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

from dsrepro.intake import accelerate_settings, lines
from dsrepro.intake import training_settings as settings
from dsrepro.intake.items import Item

_FRONT_END_COMMANDS = (
    "(?:llamafactory-cli|lmf|axolotl) train|swift (?:sft|pt|rlhf)|trl (?:sft|dpo|grpo|kto|reward|rloo)"
)
LAUNCHER = rf"deepspeed|torchrun|accelerate[ -]launch|{_FRONT_END_COMMANDS}|python[\d.]{{0,5}}"
SHELL_STOPS = (
    "A comment or a missing backslash breaks the command, so a shell would stop there. The flags after it "
    "were read all the same."
)
CUT = "\0"
"""This stands where words were left out. No pasted text has this character."""
_LAUNCHER_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate launch",
    "deepspeed.launcher.runner": "deepspeed",
}
_SCRIPT = re.compile(r"[^-].*\.(?:py|sh)")
# A flag, with its value if an equals sign joins them: `--bf16` or `--seed=1`.
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL | re.ASCII)
# A sentence's next mark can touch a word of the command, and so can the rest of a Chinese sentence.
_TAIL = r"(?P<tail>[.,:!?)*\]]*(?:(?:[^\x00-\x7f]|</).*)?)"
# Such as `ds.json.` or `train.py),`.
_FILE_AND_TAIL = re.compile(rf"(?P<word>.*\.(?:py|sh|json|ya?ml)){_TAIL}")
# Such as `--bf16,`. A Chinese numeral after a number is part of that number, and no tail.
_WORD_AND_TAIL = re.compile(rf"(?P<word>[\w.,:@+=-]*[A-Za-z0-9])(?![百千万亿]){_TAIL}", re.ASCII)
_SWITCHES = ("bf16", "fp16", "average_tokens_across_devices", "use_reentrant_gc", *settings.LORA_SWITCHES)
_TAKE_A_LIST = ("fsdp", "freeze_parameters", "unfrozen_parameters", "optim_args")
# A variable before the launcher, or a setting without dashes after it: `learning_rate=1e-5`.
_OVERRIDE = re.compile(r"(\w+)=(.*)", re.DOTALL)
_SETTINGS_FILE = re.compile(r".*\.(?:ya?ml|json)")
# A script's name often says what it trains: `run_dpo.py`.
_TASK = re.compile(r"(?:\b|_)(dpo|grpo|kto|orpo|ppo|rloo|gkd|reward|rlhf)(?:\b|_)")
# Each option of accelerate's launcher has the name that an item of its YAML uses.
_ACCELERATE_FLAGS = {
    "zero_stage": "zero_stage",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
    "offload_optimizer_device": "offload_optimizer",
    "offload_param_device": "offload_param",
    "mixed_precision": "precision",
}
_KEPT_FLAGS = {*settings.KEYS, *_ACCELERATE_FLAGS}
_ACCELERATE_WORDS = ("auto", "cpu", "nvme", "fp32", "fp16", "bf16", "fp8")


class _Command(NamedTuple):
    """The module's docstring shows these parts. A front end's own command is its program too."""

    before: list[str]
    launcher: str
    options: list[str]
    program: str
    arguments: list[str]


class _Flags:
    """Reads flags as argparse does: dashes are underscores, a bare flag is true, and the last one wins."""

    def __init__(self, words: list[str]) -> None:
        self.given: dict[str, str] = {}
        self.loose: list[str] = []
        """These words are neither a flag nor a flag's value."""
        self.repeated: list[str] = []
        self.after_prose = _first_flag_after_prose(words)
        for index, word in enumerate(words):
            if flag := _FLAG.fullmatch(word):
                after = words[index + 1 : index + 2]
                value = after[0] if after and _is_value(after[0]) else "True"
                name, value_after_equals = flag.groups()
                self._set(name.replace("-", "_"), value if value_after_equals is None else value_after_equals)
            elif not (index and _is_value(word) and re.fullmatch(r"--?[A-Za-z][\w.-]*", words[index - 1])):
                self.loose.append(word)
                if override := _OVERRIDE.fullmatch(word):
                    self._set(override[1], override[2])

    def _set(self, name: str, value: str) -> None:
        if name.startswith("no_") and name[3:] in settings.KEYS:
            name = name[3:]
            value = "False"
        if self.given.get(name, value) != value and name in settings.KEYS:
            self.repeated.append(name)
        self.given[name] = value


def command_item(words: list[str], variables: Mapping[str, str], line: int, is_broken: bool) -> Item | None:
    """Returns None if the words launch nothing, or say nothing that is of use.

    `variables` are those that the script has set. `is_broken` says that a shell would have stopped early.
    """
    command = _split_command(_apart_from_prose(words))
    if not command:
        return None
    launcher = command.launcher
    flags = _Flags(command.arguments)
    launcher_flags = _Flags(command.options) if command.program != launcher else flags
    front_end = _front_end(flags, command.program)

    item = Item(settings.COMMAND, line, {"launcher": launcher})
    size = _world_size(item, command, launcher_flags, variables)
    if size:
        item.values["world_size"] = size
    if launcher.startswith(("accelerate", "trl")):
        _keep_accelerate_flags(item, launcher_flags.given)
    if front_end:
        item.values["front_end"] = front_end
        _keep_trainer_flags(item, flags, front_end, command.program)

    # Of a script with a loop of its own, only the launcher's options matter.
    arguments_matter = front_end or any(map(is_known_flag, command.arguments))
    loose_words = [*launcher_flags.loose, *flags.loose] if arguments_matter else launcher_flags.loose
    if any(word == CUT or re.fullmatch(lines.DOTS, word) for word in loose_words):
        settings.add_problem(item, "incomplete", "some flags are cut off or left out. Ask for all of it.")
    if _names_settings_file(flags):
        item.values["settings_file"] = True
    elif front_end and not flags.given.keys() & settings.MODEL_AND_OUTPUT_KEYS:
        item.seems_partial = True
        item.notes.append(settings.SEEMS_PARTIAL)
    if is_broken:
        item.is_broken_in_two = True
        item.notes.append(SHELL_STOPS)

    if launcher == "python":
        return item if front_end or size else None
    says_more = item.values.keys() - {"launcher", "front_end", "task"}
    return item if says_more or item.problem else None


def is_known_flag(word: str) -> bool:
    """Whether it starts as a flag that we keep does, whatever follows the name."""
    flag = re.match(r"--([\w-]+)", word, re.ASCII)
    return flag is not None and flag[1].replace("-", "_") in _KEPT_FLAGS


def _apart_from_prose(words: list[str]) -> list[str]:
    """Parts each word from the sentence that goes on after it, as in "--bf16." and "--bf16,然后报错"."""
    parted: list[str] = []
    for word, following in zip(words, [*words[1:], "--"], strict=True):
        match = _FILE_AND_TAIL.fullmatch(word) or _WORD_AND_TAIL.fullmatch(word)
        # Only a switch's own words are its value. Here "and" is the sentence's: "--bf16 and it hangs".
        follows_switch = bool(parted) and parted[-1].removeprefix("--") in _SWITCHES
        is_remark = not word.isascii() or (word.isalpha() and not following.startswith("-"))
        if follows_switch and is_remark and not settings.is_switch_word(match["word"] if match else word):
            parted.append("True")
        if not (match and match["tail"]):
            parted.append(word)
            continue
        parted.append(match["word"])
        if re.search(lines.DOTS, match["tail"]):
            parted.append(CUT)
            continue
        if _FLAG.fullmatch(match["word"]) and "=" not in word and not match["tail"].startswith(":"):
            parted.append("True")  # The next word is the sentence's, and not this flag's value.
        parted += re.findall(r"\w.*", match["tail"])
    return parted


def _split_command(words: list[str]) -> _Command | None:
    """Splits the words around the first launcher that has a program."""
    for index, word in enumerate(words):
        name = word.rpartition("/")[2]
        pair = " ".join([name, *words[index + 1 : index + 2]])
        if re.fullmatch(_FRONT_END_COMMANDS, pair):
            return _Command(
                words[:index], launcher=pair, options=[], program=pair, arguments=words[index + 2 :]
            )
        if pair == "accelerate launch":
            launcher = pair
            rest = words[index + 2 :]
        elif re.fullmatch(LAUNCHER, name) and " " not in name:
            launcher = "python" if "python" in name else name.replace("-", " ")
            rest = words[index + 1 :]
        else:
            continue
        program_at = _program_at(rest)
        # `python -m torch.distributed.run` is torchrun by another name.
        if program_at is not None and launcher == "python" and rest[program_at] in _LAUNCHER_MODULES:
            launcher = _LAUNCHER_MODULES[rest[program_at]]
            rest = rest[program_at + 1 :]
            program_at = _program_at(rest)
        if program_at is not None:
            return _Command(
                words[:index], launcher, rest[:program_at], rest[program_at], rest[program_at + 1 :]
            )
    return None


def _program_at(words: list[str]) -> int | None:
    """Returns the index of the script or module among a launcher's words, or of a variable for it."""
    if not words or not (words[0].startswith(("-", "$")) or _SCRIPT.fullmatch(words[0])):
        return None  # The launcher's name stands in a sentence.
    for index, word in enumerate(words):
        is_module = index > 0 and words[index - 1] in ("-m", "--module") and not word.startswith("-")
        if is_module or _SCRIPT.fullmatch(word):
            return index
    return next((words.index(word) for word in _Flags(words).loose if "$" in word), None)


def _front_end(flags: _Flags, program: str) -> str | None:
    front_end = settings.front_end_of(flags.given, program)
    # Only Trainer's --deepspeed takes a value. DeepSpeed's own is a switch.
    config = flags.given.get("deepspeed")
    if config == "True" and front_end == settings.TRAINER:
        return None
    return front_end or (settings.TRAINER if config and config.endswith(".json") else None)


def _world_size(item: Item, command: _Command, flags: _Flags, variables: Mapping[str, str]) -> int | None:
    """Returns the number of ranks, if the launcher's `flags` and the environment make it certain."""
    launcher = command.launcher
    options = flags.given
    assignments = filter(None, map(_OVERRIDE.fullmatch, command.before))
    environment = dict(variables) | {assignment[1]: assignment[2] for assignment in assignments}
    visible = _count_devices(environment.get("CUDA_VISIBLE_DEVICES", ""))

    def stated(source: Mapping[str, str], *names: str, default: int | None = None) -> int | None:
        name = next((name for name in names if name in source), None)
        if name is None:
            return default
        # These mean every GPU, or an elastic range of nodes.
        if re.fullmatch(r"auto|gpu|-1|\d+:\d+", source[name]):
            return None if "nodes" in name else visible
        return settings.converted(item, name, source[name], settings.count)

    nodes: int | None = 1
    if launcher == "torchrun":
        if unknown := next(filter(None, map(settings.placeholder_in, flags.loose)), None):
            settings.add_problem(
                item, "unresolved_expression", f"{unknown} holds options. Ask for its value."
            )
            return None
        per_node = stated(options, "nproc_per_node", "nproc", default=1)
        nodes = stated(options, "nnodes", default=1)
    elif launcher == "deepspeed":
        if hosts := options.get("include") or options.get("i"):
            return _count_included(item, hosts)
        has_hosts = options.keys() & {"hostfile", "H", "exclude", "e"} or "srun" in command.before
        per_node = stated(options, "num_gpus", "num_accelerators", default=visible)
        nodes = stated(options, "num_nodes", default=None if has_hosts else 1)
    elif launcher == "python":
        # srun's tasks, like accelerate's processes below, are already the total over all nodes.
        per_node = stated(_Flags(command.before).given, "ntasks", "n") if "srun" in command.before else None
    elif launcher.startswith(("llamafactory", "lmf", "swift")):
        per_node = stated(environment, "NPROC_PER_NODE", default=None if "swift" in launcher else visible)
        nodes = stated(environment, "NNODES", default=1)
    else:
        per_node = stated(options, "num_processes")
    return per_node * nodes if per_node and nodes and per_node > 0 and nodes > 0 else None


def _count_included(item: Item, hosts: str) -> int | None:
    """Counts the GPUs in deepspeed's `--include`, such as `node1:0,1@node2:0,1`."""
    last_devices = hosts.rpartition(":")[2]
    if "$" in last_devices:
        # This is called only for the problem that it gives the item, which names the variable.
        settings.converted(item, "include", last_devices, str)
    counts = [_count_devices(host.partition(":")[2]) for host in hosts.split("@")]
    return sum(filter(None, counts)) if all(counts) else None


def _count_devices(listed: str) -> int | None:
    return listed.count(",") + 1 if re.fullmatch(r"\d+(?:, ?\d+)*", listed) else None


def _keep_accelerate_flags(item: Item, given: dict[str, str]) -> None:
    kept: dict[str, str | float] = {}
    for flag, name in _ACCELERATE_FLAGS.items():
        # TRL's command hands Trainer the flags that both have.
        is_trainers = item.values["launcher"].startswith("trl") and flag in settings.KEYS
        if flag in given and not is_trainers:
            value = settings.converted(item, flag, given[flag], accelerate_settings.KEYS[flag])
            if value is not None:
                is_known = not isinstance(value, str) or value in _ACCELERATE_WORDS
                kept[name] = value if is_known else settings.OTHER
    if "use_deepspeed" in given:
        kept["distributed_type"] = "DEEPSPEED"
    elif given.keys() & {"use_fsdp", "multi_gpu"}:
        kept["distributed_type"] = "FSDP" if "use_fsdp" in given else "MULTI_GPU"
    if "deepspeed_config_file" in given:
        item.values["deepspeed"] = settings.A_FILE
    if file := given.get("accelerate_config") or given.get("config_file"):
        kept["config"] = settings.preset_named(file, settings.TRL) or settings.A_FILE
    if kept:
        item.values["accelerate"] = kept


def _keep_trainer_flags(item: Item, flags: _Flags, front_end: str, program: str) -> None:
    if task := _TASK.search(program.rpartition("/")[2]):
        item.values["task"] = task[1]
    settings.keep_known(item, flags.given, front_end)
    for word in flags.loose:
        if is_known_flag(word):
            settings.add_problem(
                item, "syntax", "a flag is joined to other text. Ask for the command that ran."
            )
            continue
        name = settings.placeholder_in(word) if re.fullmatch(r"\$[^/]+", word) else None
        if name:
            settings.add_problem(
                item, "unresolved_expression", f"{name} may hold more flags. Ask for its value."
            )
    if flags.after_prose:
        add_problem = f"{flags.after_prose} follows words that are no flags. Ask for the command that ran."
        settings.add_problem(item, "syntax", add_problem)
    item.notes += [f"{name} is given twice, and the last counts." for name in dict.fromkeys(flags.repeated)]


def _names_settings_file(flags: _Flags) -> bool:
    """Whether the program takes its settings from a file, as in `llamafactory-cli train sft.yaml`."""
    named = [*flags.loose[:1], flags.given.get("config", "")]
    is_first = (
        not flags.loose or "config" in flags.given or not flags.given.keys() & settings.MODEL_AND_OUTPUT_KEYS
    )
    return is_first and any(_SETTINGS_FILE.fullmatch(word) for word in named)


def _is_value(word: str) -> bool:
    return not (word == CUT or _FLAG.fullmatch(word) or re.match(r"<(?!.*>)", word))


def _first_flag_after_prose(words: list[str]) -> str | None:
    """Returns a flag that may be a sentence's and not the command's: "--bf16. Then I tried --fp16"."""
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
        following = list(takewhile(lambda later: not _FLAG.fullmatch(later), words[index + 1 : index + 4]))
        is_prose = any(extra[:1].isalpha() and "=" not in extra for extra in following[1:])
    return None
