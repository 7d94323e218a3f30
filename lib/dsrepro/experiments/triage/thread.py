"""`read_thread`: takes a file's path or the pasted text itself."""

import os
import re
from pathlib import Path

from dsrepro.intake.paste import Paste, can_be_path, read, read_text
from dsrepro.intake.text import STANDARD_INPUT
from dsrepro.system.errors import BadInput

_ONLY_IN_TEXT = re.compile(r"[{}]|: |==|\s--\w")
_LIKE_A_PATH = re.compile(r"\S+|(?:[/~]|\.\.?/).*|.*\.[A-Za-z]\w{0,4}")


def read_thread(thread: str) -> Paste:
    """What looks like a path is taken for one, so that a mistyped name is not read as a thread."""
    name = thread.strip()
    if name in ("", STANDARD_INPUT):
        raise BadInput("Give the thread's text, or the path of a file that holds it.")
    refuse_link(name)
    if can_be_path(name):
        exists = os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111  (Path's can raise.)
        if exists or (_LIKE_A_PATH.fullmatch(name) and not _ONLY_IN_TEXT.search(name)):
            return read(Path(name))
    return read_text(thread)


def refuse_link(text: str) -> None:
    if re.fullmatch(r"https?://\S+", text.strip()):
        raise BadInput("A link is not fetched. Give the thread's text, or a file that holds it.")
