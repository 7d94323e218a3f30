"""Which names does a pasted Python statement use, and how?

Pasted code is often too broken for `ast`, so `statements_in` splits it into tokens and matches its brackets.
Each name then becomes a `NameUse`, with the attributes and subscripts that follow it and the call around it.
`edits.py` follows configs through these uses.

    self.config["fp16"] = load(path)    The uses are self.config["fp16"], which is a target, load, and path.
"""

import keyword
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

LITERAL = "\0"
"""This stands for a config that was written out. No pasted text has this character."""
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
    """One pair of brackets in a statement."""

    mark: str
    outer: "Bracket | None"
    end: int
    """This is the index of the token that closes it."""
    callee: list[str] = field(default_factory=list)
    """This is the end of the dotted name that it calls, if it is a call."""
    is_subscript: bool = False
    commas: int = 0
    argument: int | str = 0
    """This is its own position or keyword in `outer`."""


@dataclass
class NameUse:
    """A name with the attributes, subscripts and calls that follow it."""

    path: list[str]
    """For `self.config["fp16"]`, this is self, config and fp16."""
    keys: list[str]
    """These are the subscripts in `path`, and then the words given to a method that changes it."""
    before: str
    after: str
    """`before` and `after` are the tokens on either side, or "" at the statement's ends."""
    inside: Bracket | None
    argument: int | str
    """This is its position or keyword in the bracket that it is inside."""
    ends_in_subscript: bool = False
    calls_mutator: bool = False
    is_target: bool = False
    is_deleted: bool = False


class _Place(NamedTuple):
    """The innermost bracket around a token, and the position or keyword that the token has in it."""

    inside: Bracket | None
    argument: int | str


class _Span(NamedTuple):
    """A use with the index of its first token, and of the token after its last."""

    start: int
    end: int
    use: NameUse


class PastedStatement:
    """The tokens of one statement, and each use of a name in it."""

    def __init__(self, tokens: list[str]) -> None:
        self.tokens = tokens
        self._opened: dict[int, Bracket] = {}
        self._places: list[_Place] = []
        self._match_brackets()
        spans = [self._span_at(index) for index in range(len(tokens)) if self._starts_use(index)]
        self._mark_targets(spans)
        self.uses = [span.use for span in spans]

    def at(self, index: int) -> str:
        """Returns the token at this index, or "" beyond either end."""
        return self.tokens[index] if 0 <= index < len(self.tokens) else ""

    def _match_brackets(self) -> None:
        inside: Bracket | None = None
        arguments: list[int | str] = [0]
        for index, token in enumerate(self.tokens):
            self._places.append(_Place(inside, arguments[-1]))
            if token in ("(", "[", "{"):
                inside = self._opened[index] = Bracket(
                    token, inside, len(self.tokens), argument=arguments[-1]
                )
                arguments.append(0)
            elif inside and token in (")", "]", "}"):
                inside.end = index
                inside = inside.outer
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

    def _span_at(self, start: int) -> _Span:
        inside, argument = self._places[start]
        use = NameUse(
            path=[self.tokens[start]],
            keys=[],
            before=self.at(start - 1),
            after="",
            inside=inside,
            argument=argument,
        )
        index = start + 1
        while True:
            token = self.at(index)
            following = self.at(index + 1)
            if token == "." and following.isidentifier():
                use.path.append(following)
                use.ends_in_subscript = False
                index += 2
            elif token in ("[", "("):
                self._extend_by_bracket(use, index)
                index = self._opened[index].end + 1
            else:
                use.after = token
                return _Span(start, index, use)

    def _extend_by_bracket(self, use: NameUse, index: int) -> None:
        bracket = self._opened[index]
        key = self.at(index + 1).strip("\"'")
        use.ends_in_subscript = bracket.is_subscript = bracket.mark == "["
        if bracket.mark == "(":
            bracket.callee = use.path[-3:]
        if bracket.is_subscript or use.path[-1] == "get":
            use.path.append(key)
            use.keys.append(key)
        elif len(use.path) > 1 and use.path[-1] in MUTATORS:
            use.calls_mutator = True
            use.keys += [word.strip("\"'") for word in self.tokens[index + 1 : min(bracket.end, index + 200)]]

    def _mark_targets(self, spans: list[_Span]) -> None:
        """Marks the uses that are assigned to, by `=`, by unpacking or by a loop, and those after `del`."""
        outermost = [index for index, place in enumerate(self._places) if place.inside is None]
        last_equals = max((index for index in outermost if self.tokens[index] == "="), default=-1)
        first_del = min(
            (index for index in outermost if self.tokens[index] == "del"), default=len(self.tokens)
        )
        loops = (
            [index for index in outermost if self.tokens[index] in ("for", "in")][:2]
            if self.at(0) == "for"
            else []
        )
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
    """Splits the text at its semicolons. Empty strings and backslashes are dropped."""
    tokens: list[str] = []
    for token in [*_TOKEN.findall(text), ";"]:
        if token == ";":
            yield PastedStatement(tokens)
            tokens = []
        elif LITERAL in token:
            tokens += LITERAL * token.count(LITERAL)  # As in json.loads('{...}').
        elif token not in ("\\", '""', "''"):
            tokens.append(token)
