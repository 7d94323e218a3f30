"""Finds the names in a Python statement and how each is used. Pasted code is often too broken to parse."""

import keyword
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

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
class Use:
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


class Statement:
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

    def _use_at(self, start: int) -> tuple[int, Use]:
        use, index = Use([self.tokens[start]], [], self.at(start - 1), "", *self._places[start]), start + 1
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

    def _follow(self, use: Use, index: int) -> None:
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

    def _mark_targets(self, spans: list[tuple[int, int, Use]]) -> None:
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


def statements_in(text: str) -> Iterator[Statement]:
    tokens: list[str] = []
    for token in [*_TOKEN.findall(text), ";"]:
        if token == ";":
            yield Statement(tokens)
            tokens = []
        elif LITERAL in token:
            tokens += LITERAL * token.count(LITERAL)  # As in json.loads('{...}').
        elif token not in ("\\", '""', "''"):
            tokens.append(token)
