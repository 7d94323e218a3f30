"""Does the pasted Python change a config before it is run?

A dict that later code edits is not the config that ran, so `Edits` refuses its item. Nothing is evaluated,
and pasted code is often too broken to parse, so `python_statements.py` only finds the names in each
statement.

`BlockReader` feeds in the code, with a stand-in for each config that is written out. `Edits` follows what
each name may hold through assignments and calls, and `finish` then decides:

    ds_config["fp16"] = {...}       It is changed, so the item is refused.
    cfg["zero_optimization"] = ...  An unknown dict is changed, so configs that cfg may be are refused.
    enable_stage3(ds_config)        That function was not pasted, so the item is kept with a doubt.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from dsrepro.intake.configs import is_config_key, leads_into_config
from dsrepro.intake.items import Item, ItemCollector, Problem, flattened
from dsrepro.intake.python_statements import LITERAL, MUTATORS, NameUse, PastedStatement, statements_in

# A quick test for a line that may bind or change a config: `c["lr"] = 1`, `def f(`, `c = {` or `c.update(`.
_MAY_MATTER = re.compile(
    r"\0|\][ )]*(?:[-+*/%|&^<>]{0,2}=|,.{0,200}=)|de[fl][ (]|class |load\(|\|=|= ?(?:\{|dict\()|"
    rf"\.(?:{'|'.join(MUTATORS)}) ?\("
)
_DEFINITION = re.compile(r"\s*(?:async )?def (\w+)")
_CLASS = re.compile(r"\s*class (\w+)")
# A function that returns what it is given, or a copy: `deepcopy` or `OrderedDict`.
_COPIES = re.compile(r"(?:deep)?copy|\w*[dD]ict|DictConfig|loads|dumps|create|cast|dedent|(?:literal_)?eval")
# A function whose name says that it changes its argument: `deep_update` or `setattr`.
_MERGES = re.compile(
    r"(?i)update|merge|patch(?!er)|overr?(?:id|writ)|modif|(?:set|del)(?:item|attr)|ior|chainmap"
)
# These are known to run a config as it is, or only to show, save or inspect it.
_LEAVES_ALONE = re.compile(
    r"(?:(?:deepspeed|ds)\.)?(?:initialize|init_inference)|(?:zero\.)?Init|wandb\.\w+|config\.update|"
    r"len|str|repr|bool|int|float|list|tuple|set|sorted|type|id|isinstance|enumerate|hasattr|getattr|"
    r"(?:.*\.)?(?:(?:Hf(?:Trainer)?)?DeepSpeed(?:Config|Plugin|Strategy|Engine)|Namespace|from_pretrained|"
    r"\w*(?:TrainingArguments|(?:SFT|DPO|GRPO|PPO|KTO|ORPO|Reward)Config)|"
    r"(?:safe_)?dump|to_yaml|save|write(?:_text)?|p?print\w*|rank_?0_print|pformat|pp|display|format|"
    r"log|log_dist|log_params|debug|info|warn(?:ing)?|error|\w*Error)"
)
# Such as `ds_config` or `my_deepspeed_cfg`.
_CONFIG_NAME = re.compile(r"(?i)(?:^|_)(?:ds|deepspeed)_?(?:config|cfg)")
_TYPE_NAME = re.compile(r"dict|typing|Dict|Optional|Union|Any|(?:Mutable)?Mapping|Final|ClassVar")
# These have a `config` of their own.
_OTHER_CONFIG_OWNERS = ("model", "wandb", "run", "tokenizer")
_UNFINISHED = ("(", "[", "\\", '"""', "'''")
_MOST_JOINED_LINES = 60
_MOST_NAMES_TO_SEARCH = 30
_MOST_LEVELS = 32


class _Parameter(NamedTuple):
    """A parameter of a function, by its position or its keyword."""

    function: str
    argument: int | str


_Held = set[int | _Parameter]
"""The origins of what a name may hold: the fingerprint of a config, or a parameter that it came in by."""


class Edits:
    """Follows configs through pasted Python, and refuses those that it changes or may change."""

    def __init__(self, collector: ItemCollector) -> None:
        self._collector = collector

        # The statement that is being joined from its lines, with its first line and its open brackets.
        self._lines: list[str] = []
        self._number = 0
        self._depth = 0
        self._literals: list[_Held] = []
        """These are the configs behind the stand-ins that have yet to be read, in order."""

        # Where that statement stands. The indent is that of the function's `def`.
        self._class = ""
        self._function: str | None = None
        self._indent = 0
        self._defined: set[str] = set()
        """These functions were pasted."""

        # What each name may hold: `_names` has configs, and `_locals` has the open function's parameters.
        self._names: dict[str, _Held] = {}
        self._locals: dict[str, _Held] = {}
        self._written: dict[tuple[str, ...], _Held] = {}
        """These dotted names were given a config directly."""
        self._other_dicts: set[str] = set()
        """These names were given a dict that is no config."""
        self._loaded: set[str] = set()
        """These names hold a config that code loads from a file, which may be one that was pasted."""
        self._from_files: _Held = set()
        """These configs were pasted outside any code."""
        self._plain_keys: set[str] = set()
        """These keys hold a number or a word, through which nothing can be changed."""

        # What is passed to functions.
        self._passed: dict[_Parameter, _Held] = defaultdict(set)
        self._passed_dicts: dict[_Parameter, _Held] = defaultdict(set)
        """This has only whole configs and sections, given to functions that are not known to be harmless."""
        self._called_at: dict[_Parameter, int] = {}
        self._given_a_loaded_config: set[_Parameter] = set()
        self._exposed: _Held = set()
        """Code can reach these configs by a name that we do not know."""

        # The lines on which things are changed.
        self._changed_at: dict[int | _Parameter, int] = {}
        self._changed_in_functions: dict[str, int] = {}
        """A function changes these outer names, which may be given their config only later."""
        self._unknown_changed_at = 0
        """Here a dict of unknown origin is changed, whose name or keys are those of a config."""

    @property
    def is_continued(self) -> bool:
        return bool(self._lines)

    def stand_in_for(self, configs: list[Item]) -> str:
        """Returns what to put in the place of these configs' text, in the line that is fed next."""
        self._literals.append({item.fingerprint for item in configs})
        for item in configs:
            self._plain_keys.update(
                key.rpartition(".")[2]
                for key, value in flattened(item.values).items()
                if isinstance(value, int | float | str)
            )
        return LITERAL

    def wants(self, line: str) -> bool:
        """Whether the line may matter. Most lines fail this, and are never split into tokens."""
        if self._lines or self._function or line.rstrip().endswith(_UNFINISHED) or _MAY_MATTER.search(line):
            return True
        if len(self._names) + len(self._loaded) > _MOST_NAMES_TO_SEARCH:
            return True
        return any(name in line for name in self._names) or any(name in line for name in self._loaded)

    def feed(self, number: int, line: str) -> None:
        if "```" in line:
            self._read_joined()
        if not self._lines:
            self._number = number
        self._lines.append(line)
        self._depth += line.count("(") + line.count("[") - line.count(")") - line.count("]")
        # Prose leaves brackets open too, but does not break its lines like this.
        goes_on = self._depth > 0 and (len(self._lines) > 1 or line.rstrip().endswith((*_UNFINISHED, ",")))
        if not (goes_on or line.rstrip().endswith("\\")) or len(self._lines) > _MOST_JOINED_LINES:
            self._read_joined()

    def finish(self) -> None:
        """Refuses or doubts the collected configs, now that all the code has been seen."""
        self._read_joined()
        self._spread_changes()
        self._refuse_changed_configs()
        self._doubt_configs_given_to_unseen_functions()

    def _spread_changes(self) -> None:
        """A function that changes an outer name or a parameter changes whatever that was given."""
        for path, held in self._written.items():
            if number := self._changed_in_functions.get(path[-1]):
                self._mark_changed(held, number)
        waiting = list(self._changed_at)
        while waiting:
            changed = waiting.pop()
            if isinstance(changed, _Parameter):
                passed = self._passed.pop(changed, set())
                self._mark_changed(passed, self._changed_at[changed])
                waiting += passed

    def _refuse_changed_configs(self) -> None:
        for origin, number in self._changed_at.items():
            self._refuse(origin, f"Line {number} changes")
        if self._unknown_changed_at:
            for origin in self._exposed:
                self._refuse(origin, f"Line {self._unknown_changed_at} may change")
            if not any(item.kind in ("ds_config", "engine_config_dump") for item in self._collector.items):
                sentence = f"Line {self._unknown_changed_at} sets a config in code, and nothing is evaluated."
                problem = Problem("unresolved_expression", f"{sentence} Ask for the final values.")
                self._collector.add(Item("ds_config", self._unknown_changed_at, problem=problem))

    def _doubt_configs_given_to_unseen_functions(self) -> None:
        """A function whose code we do not have may change what it is given, or what is passed on to it."""
        followed: _Held = set()
        for call, number in self._called_at.items():
            if call.function in self._defined:
                continue
            waiting: list[int | _Parameter] = [call]
            while waiting:
                origin = waiting.pop()
                if origin in followed:
                    continue
                followed.add(origin)
                if isinstance(origin, int):
                    self._doubt(origin, call.function, number)
                else:
                    waiting += self._passed_dicts.get(origin, ())
                    if origin in self._given_a_loaded_config:
                        waiting += self._from_files

    def _doubt(self, fingerprint: int, function: str, number: int) -> None:
        item = self._collector.get(fingerprint)
        if item and not item.problem:
            item.doubt = (
                f"Line {number} passes the config at line {item.line} to {function[:60]}, which is not "
                "pasted, so it may have changed. Ask for that function or for the final values."
            )
            item.notes.append(item.doubt)

    def _refuse(self, origin: int | _Parameter, cause: str) -> None:
        item = self._collector.get(origin) if isinstance(origin, int) else None
        if item and not item.problem:
            sentence = f"{cause} the config at line {item.line}, and nothing is evaluated."
            item.refuse("unresolved_expression", f"{sentence} Ask for the final values.")

    def _read_joined(self) -> None:
        """Reads the statements in the lines that have been gathered."""
        lines = self._lines
        self._lines = []
        self._depth = 0
        if not "".join(lines).strip():
            return
        indent = len(lines[0]) - len(lines[0].lstrip())
        if indent <= self._indent:
            self._function = None
            self._locals = {}
        literals = iter(self._literals)
        text = "\n".join(lines)
        started_class = _CLASS.match(text)
        if started_class:
            self._class = started_class[1]
        for statement in statements_in(text):
            if definition := _DEFINITION.match(" ".join(statement.tokens[:3])):
                self._enter_function(definition[1], indent, statement)
            held = [
                next(literals) if use.path[0] == LITERAL else self._held_by(use) for use in statement.uses
            ]
            if not (definition or started_class):
                self._note_calls(statement, held, text)
            self._read_statement(statement, held, is_conditional=indent > 0)
        self._literals = list(literals)

    def _enter_function(self, function: str, indent: int, statement: PastedStatement) -> None:
        if function == "__init__" and self._class:
            function = self._class  # Its callers know it by this name.
        self._defined.add(function)
        self._function = function
        self._indent = indent
        names = [
            use.path[0]
            for use in statement.uses
            if use.inside and not use.inside.outer and use.before in ("(", ",")
        ]
        if names[:1] in (["self"], ["cls"]):
            names = names[1:]
        # A caller may give each parameter by its keyword or by its position.
        self._locals = {
            name: {_Parameter(function, name), _Parameter(function, position)}
            for position, name in enumerate(names)
        }

    def _note_calls(self, statement: PastedStatement, holdings: list[_Held], text: str) -> None:
        """Notes which configs the statement loads or hands to functions. `holdings` has an entry for each
        use.
        """
        for use, held in zip(statement.uses, holdings, strict=True):
            if (
                use.is_target
                and _CONFIG_NAME.search(use.path[-1])
                and {"load", "safe_load"} & set(statement.tokens)
            ):
                self._loaded.add(use.path[-1])
            is_loaded = use.path[0] in self._loaded or use.path[-1] in self._loaded
            is_dict = not use.keys or (is_config_key(use.keys[-1]) and use.keys[-1] not in self._plain_keys)
            if not (is_dict and (held or is_loaded)) or use.after == "=" or use.before == "**":
                continue
            call = _receiver_of(use)
            if call and not _is_word_before_a_bracket(call.function, text):
                self._passed_dicts[call] |= held
                self._called_at.setdefault(call, self._number)
                if is_loaded:
                    self._given_a_loaded_config.add(call)

    def _held_by(self, use: NameUse) -> _Held:
        """Returns what this use of a name may hold."""
        if use.after == "=" and use.inside and use.inside.callee and not use.is_target:
            return set()  # A keyword of a call.
        held = set(self._locals.get(use.path[0], ()))
        names = use.path[:-1] if use.ends_in_subscript else use.path
        for owner, name in zip(["", *names], names, strict=False):
            # `model.config` is not the variable `config`, unless its key shows that it is DeepSpeed's.
            if owner not in _OTHER_CONFIG_OWNERS or use.keys[:1] == ["zero_optimization"] or name != "config":
                held |= self._names.get(name, set())
        return held

    def _read_statement(
        self, statement: PastedStatement, holdings: list[_Held], is_conditional: bool
    ) -> None:
        """Notes what the statement changes, and binds its targets to what its value holds."""
        # Of all that the value holds, `written` has the configs that are written out in this statement.
        assigned: _Held = set()
        written: _Held = set()
        for use, held in zip(statement.uses, holdings, strict=True):
            if self._is_change(use):
                self._note_change(use, held)
            elif held and not use.is_target and self._flows_out(use, held, statement):
                assigned |= held
                if use.path[0] == LITERAL:
                    written |= held
        targets = [use for use in statement.uses if use.is_target and not _TYPE_NAME.fullmatch(use.path[0])]
        if self._function and "return" in statement.tokens:
            self._bind(self._function, {origin for origin in assigned if isinstance(origin, int)})
        if not targets:
            self._exposed |= written
            self._from_files |= written
        first_token = statement.at(statement.tokens.index("=") + 1) if "=" in statement.tokens else ""
        for target in targets:
            is_replaced = not is_conditional and target.before == "" and not target.ends_in_subscript
            self._assign(
                target, assigned, written, first_token, is_replaced=is_replaced and target.after in ("=", ":")
            )

    def _is_change(self, use: NameUse) -> bool:
        if use.calls_mutator or use.after == "|=":
            return True
        if not (use.is_target or use.is_deleted):
            return False
        # An attribute of a config, as OmegaConf has them, but not an attribute that holds one.
        return use.ends_in_subscript or (use.path[0] in self._names and use.path[-1] not in self._names)

    def _note_change(self, use: NameUse, held: _Held) -> None:
        """Marks what the name holds as changed. If that is no known config, it may still be one."""
        self._mark_changed(held, self._number)
        if any(isinstance(origin, int) for origin in held) or use.path[0] in self._other_dicts:
            return
        names = use.path[:-1]
        if self._function and use.path[0] not in self._locals and use.path[0] not in _OTHER_CONFIG_OWNERS:
            self._changed_in_functions |= dict.fromkeys(names, self._number)
        if leads_into_config(use.keys) or LITERAL in use.keys or any(map(_CONFIG_NAME.search, use.path)):
            self._unknown_changed_at = self._unknown_changed_at or self._number

    def _flows_out(self, use: NameUse, held: _Held, statement: PastedStatement) -> bool:
        """Whether the statement's value holds it. If it is merged or passed on the way, that is noted."""
        if use.keys and use.keys[-1] in self._plain_keys:
            return False
        inside = use.inside
        argument = use.argument
        is_whole = not use.keys
        # A row of a Markdown table has bars too, which merge no dicts.
        in_table = statement.at(0) == "|"
        into_dict = inside is not None and (inside.mark == "{" or inside.callee == ["dict"])
        is_joined = "|" in (use.before, use.after) or use.before == "|="
        is_spread = into_dict and use.before in ("**", "in")
        if is_whole and ((is_joined and not in_table) or is_spread):
            self._mark_changed(held, self._number)
        # This walks outwards through the brackets around the use, as far as its value is passed along.
        for _ in range(_MOST_LEVELS):
            if inside is None:
                return True
            callee = inside.callee[-1] if inside.callee else ""
            is_logged = inside.callee and inside.callee[0] in _OTHER_CONFIG_OWNERS
            is_extended = callee == "dict" and isinstance(argument, int) and inside.commas
            is_changed = (
                is_whole or (argument == 0 and callee not in MUTATORS) or inside.callee[:1] == ["dict"]
            )
            if is_changed and (is_extended or (_MERGES.search(callee) and not is_logged)):
                self._mark_changed(held, self._number)
            if inside.is_subscript:
                return False
            if callee and not _COPIES.fullmatch(callee):
                self._passed[_Parameter(callee, argument)] |= held
                if is_whole:
                    self._exposed |= held
                return False
            argument = inside.argument
            inside = inside.outer
        return False

    def _assign(
        self, target: NameUse, assigned: _Held, written: _Held, first_token: str, is_replaced: bool
    ) -> None:
        """Binds a target. `first_token` starts the value, and `is_replaced` says that the old one is surely
        gone.
        """
        path = tuple(target.path)
        name = target.path[-1]
        if name == "json":
            return  # The engine prints its own copy so, after all changes.
        is_plain = target.before in ("", ":") and not target.inside and target.after in ("=", ":")
        # The name of a config is given something unknown, which may be what ran.
        if is_plain and not assigned and first_token not in ("{", "None", LITERAL):
            self._mark_changed(self._written.get(path, set()), self._number)
        if not assigned and first_token in ("{", "dict"):
            self._other_dicts.add(name)
        if is_replaced and first_token != "None":
            self._names.pop(name, None)
            self._written.pop(path, None)
        if written:
            self._written[path] = self._written.get(path, set()) | written
        self._bind(name, assigned)

    def _bind(self, name: str, held: _Held) -> None:
        for origin in held:
            names = self._names if isinstance(origin, int) else self._locals
            names.setdefault(name, set()).add(origin)

    def _mark_changed(self, held: _Held, number: int) -> None:
        for origin in held:
            self._changed_at.setdefault(origin, number)


def _is_word_before_a_bracket(name: str, text: str) -> bool:
    """In a sentence, a bracket has a space or another script before it, as in "my config (ds_config)"."""
    return not name.isascii() or ("_" not in name and f"{name} (" in text)


def _receiver_of(use: NameUse) -> _Parameter | None:
    """Returns the parameter that gets this value or a copy, unless its function is known to be harmless."""
    inside = use.inside
    argument = use.argument
    for _ in range(_MOST_LEVELS):
        if inside is None or inside.is_subscript:
            break
        if inside.callee and not _COPIES.fullmatch(inside.callee[-1]):
            is_harmless = _LEAVES_ALONE.fullmatch(".".join(inside.callee[-2:]))
            return None if is_harmless else _Parameter(inside.callee[-1], argument)
        if inside.callee[-1:] == ["dumps"]:
            break
        argument = inside.argument
        inside = inside.outer
    return None
