"""Blanks the comments of Python, YAML, Hjson, shells and Markdown, in text that may mix them with prose."""

import re

_MARKS = re.compile(
    r'''"""|\'\'\'|"(?:[^"\\]|\\.)*"?|(?<!\w)'(?:[^'\\]|\\.)*'?|\#|//|/\*|<!--|```'''  # Strings hide marks.
)
_ENDS = {"/*": "*/", "<!--": "-->", '"""': '"""', "'''": "'''"}
_BEFORE_A_HASH = tuple(" \t,;{}[])\"'`")


class Comments:
    def __init__(self, is_python: bool) -> None:
        self._is_python, self._in_fence = is_python, False
        self.awaited: str | None = None
        """What ends the comment or long string that is open."""
        self._hides = False

    def blanked(self, line: str, in_braces: bool, is_continued: bool) -> str:
        """Spaces stand for what is hidden, so that positions hold. A continued statement has no docstring."""
        if not self._is_python and line.lstrip().startswith("```") and self.awaited != "-->":
            self.awaited = None
        kept, position = [], 0
        while position < len(line):
            if self.awaited:
                found = line.find(self.awaited, position)
                end = len(line) if found < 0 else found + len(self.awaited)
                kept.append(" " * (end - position) if self._hides else line[position:end])
                self.awaited, position = self.awaited if found < 0 else None, end
            elif mark := _MARKS.search(line, position):
                kept.append(line[position : mark.start()])
                is_comment = self._starts_comment(mark, in_braces, is_continued)
                if is_comment and mark[0] not in _ENDS:
                    return "".join(kept).ljust(len(line))
                kept.append(" " * len(mark[0]) if is_comment else mark[0])
                position = mark.end()
                if mark[0] == "```":
                    self._in_fence = not self._in_fence
                elif is_comment or (mark[0] in ('"""', "'''") and self._in_code):
                    self.awaited, self._hides = _ENDS[mark[0]], is_comment
            else:
                break
        return "".join(kept) + line[position:]

    @property
    def is_hiding(self) -> bool:
        """Whether a comment of several lines is open."""
        return bool(self.awaited) and self._hides

    @property
    def _in_code(self) -> bool:
        return self._is_python or self._in_fence

    def _starts_comment(self, mark: re.Match[str], in_braces: bool, is_continued: bool) -> bool:
        before = mark.string[max(0, mark.start() - 80) : mark.start()]
        is_first = not before.strip(" \t\\")
        match mark[0]:
            case "#":
                is_apart = before.endswith(_BEFORE_A_HASH)
                is_issue_number = mark.string[mark.end() : mark.end() + 1].isdigit()
                return is_first or in_braces or self._is_python or (is_apart and not is_issue_number)
            case "//" | "/*" if not self._is_python:
                is_in_path = before[-1:].isalpha() or before.endswith((":", "/", ".", "*"))
                follows_value = before.rstrip().endswith((",", ";", "{", "}"))
                return is_first or follows_value or (in_braces and not is_in_path)
            case "<!--":
                return not self._in_code and not before.endswith("`")
            case '"""' | "'''":
                # Outside code, people use these as a fence.
                return self._in_code and is_first and not (in_braces or is_continued)
        return False
