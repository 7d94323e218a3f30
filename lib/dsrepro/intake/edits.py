"""Follows configs through pasted Python, and finds those that it changes or may. Nothing is evaluated."""

import keyword
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from dsrepro.intake.configs import is_config_key, leads_into_config
from dsrepro.intake.items import Found, Item, flattened

# MERGED: (was statements.py) Finds the names in a Python statement and how each is used. Pasted code is
# MERGED: often too broken to parse.


LITERAL = "\0"
"""Stands for a config that was written out. No pasted text has this character."""
# Chinese puts no space before a name, so letters of another script are a token of their own.
_TOKEN = re.compile(
    r""""(?:[^"\\\n]|\\.)*"?|(?<!\w)'(?:[^'\\\n]|\\.)*'?|(?a:\w+)|[^\W\x00-\x7f]+"""
    r"|(?:\*\*|//|<<|>>|[-+*/%|&^:=!<>])=|\*\*|\S"
)
_ASSIGNS = re.compile(r"(?:\*\*|//|<<|>>|[-+*/%|&^:])?=")
MUTATORS = (
    *("update", "pop", "popitem", "setdefault", "clear", "__setitem__", "__delitem__", "__ior__"),
    *("append", "extend", "insert", "remove", "sort", "reverse", "merge_with"),
)
_BEFORE_A_STATEMENT = ("", "`", ">", "+", "-", "*", ":")


@dataclass
class Bracket:
    mark: str
    outer: "Bracket | None"
    end: int
    """The index of the token that closes it."""
    callee: list[str] = field(default_factory=list)
    """The dotted name that it calls."""
    is_subscript: bool = False
    commas: int = 0
    argument: int | str = 0
    """Its own position or keyword in `outer`."""


@dataclass
class NameUse:
    """A name with the attributes, subscripts and calls that follow it."""

    path: list[str]
    keys: list[str]
    """Those of `path` that are subscripts, and then the words given to a method that changes it."""
    before: str
    after: str
    inside: Bracket | None
    argument: int | str
    ends_in_subscript: bool = False
    calls_mutator: bool = False
    is_target: bool = False
    is_deleted: bool = False


class PastedStatement:
    def __init__(self, tokens: list[str]) -> None:
        self.tokens = tokens
        self._opened: dict[int, Bracket] = {}
        self._places: list[tuple[Bracket | None, int | str]] = []
        self._match_brackets()
        spans = [(index, *self._use_at(index)) for index in range(len(tokens)) if self._starts_use(index)]
        self._mark_targets(spans)
        self.uses = [use for _, _, use in spans]

    def at(self, index: int) -> str:
        return self.tokens[index] if 0 <= index < len(self.tokens) else ""

    def _match_brackets(self) -> None:
        inside: Bracket | None = None
        arguments: list[int | str] = [0]
        for index, token in enumerate(self.tokens):
            self._places.append((inside, arguments[-1]))
            if token in ("(", "[", "{"):
                inside = self._opened[index] = Bracket(
                    token, inside, len(self.tokens), argument=arguments[-1]
                )
                arguments.append(0)
            elif inside and token in (")", "]", "}"):
                inside.end, inside = index, inside.outer
                arguments.pop()
            elif inside and token == "," and self.at(index + 1) != ")":
                inside.commas += 1
                arguments[-1] = inside.commas
            elif inside and token == "=":
                arguments[-1] = self.at(index - 1)

    def _starts_use(self, index: int) -> bool:
        token = self.tokens[index]
        is_name = token.isidentifier() and not keyword.iskeyword(token)
        # A full stop with no name or bracket before it ends a sentence or an ellipsis.
        is_attribute = self.at(index - 1) == "." and re.match(r"[\w)\]]", self.at(index - 2))
        return token == LITERAL or (is_name and not is_attribute)

    def _use_at(self, start: int) -> tuple[int, NameUse]:
        use, index = (
            NameUse([self.tokens[start]], [], self.at(start - 1), "", *self._places[start]),
            start + 1,
        )
        while True:
            token, following = self.at(index), self.at(index + 1)
            if token == "." and following.isidentifier():
                use.path.append(following)
                use.ends_in_subscript, index = False, index + 2
            elif token in ("[", "("):
                self._follow(use, index)
                index = self._opened[index].end + 1
            else:
                use.after = token
                return index, use

    def _follow(self, use: NameUse, index: int) -> None:
        bracket, key = self._opened[index], self.at(index + 1).strip("\"'")
        use.ends_in_subscript = bracket.is_subscript = bracket.mark == "["
        if bracket.mark == "(":
            bracket.callee = use.path[-3:]
        if bracket.is_subscript or use.path[-1] == "get":
            use.path.append(key)
            use.keys.append(key)
        elif len(use.path) > 1 and use.path[-1] in MUTATORS:
            use.calls_mutator = True
            use.keys += [word.strip("\"'") for word in self.tokens[index + 1 : min(bracket.end, index + 200)]]

    def _mark_targets(self, spans: list[tuple[int, int, NameUse]]) -> None:
        outermost = [i for i, (inside, _) in enumerate(self._places) if inside is None]
        last_equals = max((i for i in outermost if self.tokens[i] == "="), default=-1)
        first_del = min((i for i in outermost if self.tokens[i] == "del"), default=len(self.tokens))
        loops = [i for i in outermost if self.tokens[i] in ("for", "in")][:2] if self.at(0) == "for" else []
        for start, end, use in spans:
            is_listed = use.inside is None or not (use.inside.callee or use.inside.is_subscript)
            is_keyword = not is_listed and use.after == "=" and len(use.path) == 1
            is_unpacked = is_listed and use.after in (",", ")", "]") and end < last_equals
            is_annotated = use.after == ":" and use.before in _BEFORE_A_STATEMENT and end < last_equals
            is_looped = len(loops) == 2 and start < loops[1]
            is_assigned = bool(_ASSIGNS.fullmatch(use.after)) and not is_keyword
            use.is_target = is_assigned or is_unpacked or (is_annotated and not use.inside) or is_looped
            use.is_deleted = is_listed and start > first_del


def statements_in(text: str) -> Iterator[PastedStatement]:
    tokens: list[str] = []
    for token in [*_TOKEN.findall(text), ";"]:
        if token == ";":
            yield PastedStatement(tokens)
            tokens = []
        elif LITERAL in token:
            tokens += LITERAL * token.count(LITERAL)  # As in json.loads('{...}').
        elif token not in ("\\", '""', "''"):
            tokens.append(token)


# MERGED: (was edits.py) Follows configs through pasted Python, and finds those that it changes or may.
# MERGED: Nothing is evaluated.


Parameter = tuple[str, int | str]
"""A function's name, and a position or a keyword."""
Held = set[int | Parameter]
"""What a name may stand for: the fingerprints of configs, and whatever is passed as a parameter."""

_MAY_MATTER = re.compile(
    r"\0|\][ )]*(?:[-+*/%|&^<>]{0,2}=|,.{0,200}=)|de[fl][ (]|class |load\(|\|=|= ?(?:\{|dict\()|"
    rf"\.(?:{'|'.join(MUTATORS)}) ?\("
)
_DEFINITION = re.compile(r"\s*(?:async )?def (\w+)")
_CLASS = re.compile(r"\s*class (\w+)")
_COPIES = re.compile(r"(?:deep)?copy|\w*[dD]ict|DictConfig|loads|dumps|create|cast|dedent|(?:literal_)?eval")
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
_CONFIG_NAME = re.compile(r"(?i)(?:^|_)(?:ds|deepspeed)_?(?:config|cfg)")
_TYPE_NAME = re.compile(r"dict|typing|Dict|Optional|Union|Any|(?:Mutable)?Mapping|Final|ClassVar")
# These have a `config` of their own.
_OTHER_OWNERS = ("model", "wandb", "run", "tokenizer")
_UNFINISHED = ("(", "[", "\\", '"""', "'''")
_MOST_JOINED_LINES, _MOST_NAMES_TO_SEARCH, _MOST_LEVELS = 60, 30, 32


class Edits:
    def __init__(self, found: Found) -> None:
        self._found = found
        self._literals: list[Held] = []
        self._lines: list[str] = []
        self._number = self._depth = self._indent = 0
        self._function: str | None = None
        self._names: dict[str, Held] = {}
        self._locals: dict[str, Held] = {}
        self._written: dict[tuple[str, ...], Held] = {}
        """The names that were given a config directly."""
        self._other_dicts: set[str] = set()
        self._plain_keys: set[str] = set()
        """Those with a number or a word, through which nothing can be changed."""
        self._passed: dict[Parameter, Held] = defaultdict(set)
        self._exposed: Held = set()
        """Configs that code can reach by a name that we do not know."""
        self._changed_at: dict[int | Parameter, int] = {}
        self._changed_in_functions: dict[str, int] = {}
        self._unknown_changed_at = 0
        self._class = ""
        self._defined: set[str] = set()
        self._loaded: set[str] = set()
        """The names of configs that code loads from a file, which may be one that was pasted."""
        self._handed: dict[Parameter, Held] = defaultdict(set)
        """Of what is passed, the configs and sections themselves, as a function can change only those."""
        self._called_at: dict[Parameter, int] = {}
        self._given_a_loaded: set[Parameter] = set()
        self._from_files: Held = set()
        """Configs that were pasted outside any code."""

    @property
    def is_continued(self) -> bool:
        return bool(self._lines)

    def stand_in_for(self, configs: list[Item]) -> str:
        """What to put in the place of these configs' text, in the line that is fed next."""
        self._literals.append({item.fingerprint for item in configs})
        for item in configs:
            self._plain_keys.update(
                key.rpartition(".")[2]
                for key, value in flattened(item.values).items()
                if isinstance(value, int | float | str)
            )
        return LITERAL

    def wants(self, line: str) -> bool:
        if self._lines or self._function or line.rstrip().endswith(_UNFINISHED) or _MAY_MATTER.search(line):
            return True
        if len(self._names) + len(self._loaded) > _MOST_NAMES_TO_SEARCH:
            return True
        return any(name in line for name in self._names) or any(name in line for name in self._loaded)

    def feed(self, number: int, line: str) -> None:
        if "```" in line:
            self._read_joined()
        self._number = self._number if self._lines else number
        self._lines.append(line)
        self._depth += line.count("(") + line.count("[") - line.count(")") - line.count("]")
        # Prose leaves brackets open too, but does not break its lines like this.
        goes_on = self._depth > 0 and (len(self._lines) > 1 or line.rstrip().endswith((*_UNFINISHED, ",")))
        if not (goes_on or line.rstrip().endswith("\\")) or len(self._lines) > _MOST_JOINED_LINES:
            self._read_joined()

    def finish(self) -> None:
        self._read_joined()
        for path, held in self._written.items():
            if number := self._changed_in_functions.get(path[-1]):
                self._change(held, number)
        waiting = list(self._changed_at)
        while waiting:
            changed = waiting.pop()
            if isinstance(changed, tuple):
                passed = self._passed.pop(changed, set())
                self._change(passed, self._changed_at[changed])
                waiting += passed
        for fingerprint, number in self._changed_at.items():
            self._refuse(fingerprint, f"Line {number} changes")
        if self._unknown_changed_at:
            for fingerprint in self._exposed:
                self._refuse(fingerprint, f"Line {self._unknown_changed_at} may change")
            if not any(item.kind in ("ds_config", "engine_config_dump") for item in self._found.items):
                sentence = f"Line {self._unknown_changed_at} sets a config in code, and nothing is evaluated."
                problem = ("unresolved_expression", f"{sentence} Ask for the final values.")
                self._found.add(Item("ds_config", self._unknown_changed_at, problem=problem))
        self._doubt_what_left_the_paste()

    def _doubt_what_left_the_paste(self) -> None:
        """A function whose code we do not have may change what it is given, or what is passed on to it."""
        followed: Held = set()
        for call, number in self._called_at.items():
            function = call[0]
            if function in self._defined:
                continue
            waiting: list[int | Parameter] = [call]
            while waiting:
                each = waiting.pop()
                if each in followed:
                    continue
                followed.add(each)
                if isinstance(each, int):
                    self._doubt(each, function, number)
                else:
                    waiting += self._handed.get(each, ())
                    waiting += self._from_files if each in self._given_a_loaded else ()

    def _doubt(self, fingerprint: int, function: str, number: int) -> None:
        item = self._found.get(fingerprint)
        if item and not item.problem:
            item.doubt = (
                f"Line {number} passes the config at line {item.line} to {function[:60]}, which is not "
                "pasted, so it may have changed. Ask for that function or for the final values."
            )
            item.notes.append(item.doubt)

    def _refuse(self, fingerprint: int | Parameter, cause: str) -> None:
        if isinstance(fingerprint, int) and (item := self._found.get(fingerprint)) and not item.problem:
            sentence = f"{cause} the config at line {item.line}, and nothing is evaluated."
            item.refuse("unresolved_expression", f"{sentence} Ask for the final values.")

    def _read_joined(self) -> None:
        lines, self._lines, self._depth = self._lines, [], 0
        if not "".join(lines).strip():
            return
        indent = len(lines[0]) - len(lines[0].lstrip())
        if indent <= self._indent:
            self._function, self._locals = None, {}
        literals = iter(self._literals)
        text = "\n".join(lines)
        started_class = _CLASS.match(text)
        self._class = started_class[1] if started_class else self._class
        for statement in statements_in(text):
            if definition := _DEFINITION.match(" ".join(statement.tokens[:3])):
                self._enter(definition[1], indent, statement)
            held = [next(literals) if use.path[0] == LITERAL else self._held(use) for use in statement.uses]
            if not (definition or started_class):
                self._note_calls(statement, held, text)
            self._read(statement, held, is_conditional=indent > 0)
        self._literals = list(literals)

    def _enter(self, function: str, indent: int, statement: PastedStatement) -> None:
        if function == "__init__" and self._class:
            function = self._class  # Its callers know it by this name.
        self._defined.add(function)
        self._function, self._indent = function, indent
        names = [
            use.path[0]
            for use in statement.uses
            if use.inside and not use.inside.outer and use.before in ("(", ",")
        ]
        names = names[1:] if names[:1] in (["self"], ["cls"]) else names
        self._locals = {name: {(function, name), (function, position)} for position, name in enumerate(names)}

    def _note_calls(self, statement: PastedStatement, holdings: list[Held], text: str) -> None:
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
            if call and not _is_word_before_a_bracket(call[0], text):
                self._handed[call] |= held
                self._called_at.setdefault(call, self._number)
                if is_loaded:
                    self._given_a_loaded.add(call)

    def _held(self, use: NameUse) -> Held:
        if use.after == "=" and use.inside and use.inside.callee and not use.is_target:
            return set()  # A keyword of a call.
        held = set(self._locals.get(use.path[0], ()))
        names = use.path[:-1] if use.ends_in_subscript else use.path
        for owner, name in zip(["", *names], names, strict=False):
            if owner not in _OTHER_OWNERS or use.keys[:1] == ["zero_optimization"] or name != "config":
                held |= self._names.get(name, set())
        return held

    def _read(self, statement: PastedStatement, holdings: list[Held], is_conditional: bool) -> None:
        assigned: Held = set()
        written: Held = set()
        for use, held in zip(statement.uses, holdings, strict=True):
            if self._changes(use, held):
                self._note_change(use, held)
            elif held and not use.is_target and self._flows_out(use, held, statement):
                assigned |= held
                written |= held if use.path[0] == LITERAL else set()
        targets = [use for use in statement.uses if use.is_target and not _TYPE_NAME.fullmatch(use.path[0])]
        if self._function and "return" in statement.tokens:
            self._bind(self._function, {each for each in assigned if isinstance(each, int)})
        if not targets:
            self._exposed |= written
            self._from_files |= written
        value = statement.at(statement.tokens.index("=") + 1) if "=" in statement.tokens else ""
        for target in targets:
            is_replaced = not is_conditional and target.before == "" and not target.ends_in_subscript
            self._assign(target, assigned, written, value, is_replaced and target.after in ("=", ":"))

    def _changes(self, use: NameUse, held: Held) -> bool:
        if use.calls_mutator or use.after == "|=":
            return True
        if not (use.is_target or use.is_deleted):
            return False
        # An attribute of a config, as OmegaConf has them, but not an attribute that holds one.
        return use.ends_in_subscript or (use.path[0] in self._names and use.path[-1] not in self._names)

    def _note_change(self, use: NameUse, held: Held) -> None:
        self._change(held, self._number)
        if any(isinstance(each, int) for each in held) or use.path[0] in self._other_dicts:
            return
        names = use.path[:-1]
        if self._function and use.path[0] not in self._locals and use.path[0] not in _OTHER_OWNERS:
            self._changed_in_functions |= dict.fromkeys(names, self._number)
        if leads_into_config(use.keys) or LITERAL in use.keys or any(map(_CONFIG_NAME.search, use.path)):
            self._unknown_changed_at = self._unknown_changed_at or self._number

    def _flows_out(self, use: NameUse, held: Held, statement: PastedStatement) -> bool:
        """Whether the statement's value holds it. If it is merged or passed on the way, that is noted."""
        if use.keys and use.keys[-1] in self._plain_keys:
            return False
        inside, argument, is_whole = use.inside, use.argument, not use.keys
        in_table = statement.at(0) == "|"
        into_dict = inside is not None and (inside.mark == "{" or inside.callee == ["dict"])
        is_joined = "|" in (use.before, use.after) or use.before == "|="
        is_spread = into_dict and use.before in ("**", "in")
        if is_whole and ((is_joined and not in_table) or is_spread):
            self._change(held, self._number)
        for _ in range(_MOST_LEVELS):
            if inside is None:
                return True
            callee = inside.callee[-1] if inside.callee else ""
            is_logged = inside.callee and inside.callee[0] in _OTHER_OWNERS
            is_extended = callee == "dict" and isinstance(argument, int) and inside.commas
            is_changed = (
                is_whole or (argument == 0 and callee not in MUTATORS) or inside.callee[:1] == ["dict"]
            )
            if is_changed and (is_extended or (_MERGES.search(callee) and not is_logged)):
                self._change(held, self._number)
            if inside.is_subscript:
                return False
            if callee and not _COPIES.fullmatch(callee):
                self._passed[callee, argument] |= held
                self._exposed |= held if is_whole else set()
                return False
            argument = inside.argument
            inside = inside.outer
        return False

    def _assign(self, target: NameUse, assigned: Held, written: Held, value: str, is_replaced: bool) -> None:
        path, name = tuple(target.path), target.path[-1]
        if name == "json":
            return  # The engine prints its own copy so, after all changes.
        is_plain = target.before in ("", ":") and not target.inside and target.after in ("=", ":")
        if is_plain and not assigned and value not in ("{", "None", LITERAL):
            self._change(self._written.get(path, set()), self._number)
        if not assigned and value in ("{", "dict"):
            self._other_dicts.add(name)
        if is_replaced and value != "None":
            self._names.pop(name, None)
            self._written.pop(path, None)
        if written:
            self._written[path] = self._written.get(path, set()) | written
        self._bind(name, assigned)

    def _bind(self, name: str, held: Held) -> None:
        for each in held:
            names = self._names if isinstance(each, int) else self._locals
            names.setdefault(name, set()).add(each)

    def _change(self, held: Held, number: int) -> None:
        for each in held:
            self._changed_at.setdefault(each, number)


def _is_word_before_a_bracket(name: str, text: str) -> bool:
    """In a sentence, a bracket has a space or another script before it, as in "my config (ds_config)"."""
    return not name.isascii() or ("_" not in name and f"{name} (" in text)


def _receiver_of(use: NameUse) -> Parameter | None:
    """The parameter that gets this value or a copy of it, unless its function is known to be harmless."""
    inside = use.inside
    argument = use.argument
    for _ in range(_MOST_LEVELS):
        if inside is None or inside.is_subscript:
            break
        if inside.callee and not _COPIES.fullmatch(inside.callee[-1]):
            is_harmless = _LEAVES_ALONE.fullmatch(".".join(inside.callee[-2:]))
            return None if is_harmless else (inside.callee[-1], argument)
        if inside.callee[-1:] == ["dumps"]:
            break
        argument = inside.argument
        inside = inside.outer
    return None
