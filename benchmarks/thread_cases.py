"""The format of a case in benchmarks/threads: a public thread, a stand-in for it, and their truth.

A case's folder holds `case.toml`, `paste.md` and, if a script is meaningful, `train.py`. The paste is the
opening post in our own words. The truths, the grades and the patterns are model-labelled.
"""

import re
from pathlib import Path
from typing import Any, Literal

import tomllib
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from dsrepro.system.errors import BadInput, unknown

THREADS = Path(__file__).resolve().parent / "threads"
SETS = ("first", "fresh", "third")
Grade = Literal["cause", "right", "refused", "wrong"]


class Variant(BaseModel):
    """One way to run `train.py`."""

    model_config = ConfigDict(extra="forbid")

    release: str | None = None
    """DeepSpeed's, if it is not the installed one."""
    packages: list[str] = []
    """These are installed over ours, without their dependencies."""
    arguments: list[str] = []


class Thread(BaseModel):
    """What `case.toml` holds."""

    model_config = ConfigDict(extra="forbid")

    name: str
    """This is the folder's name, and no key of the file."""
    link: str = Field(pattern=r"^https://github\.com/[\w.-]+/[\w.-]+/(issues|pull|discussions)/\d+$")
    set: Literal["first", "fresh", "third"]
    complaint: Literal["loss", "nan", "hang", "crash", "checkpoint", "memory", "speed"]
    cause: str
    origin: Literal["deepspeed", "front_end", "script", "config"]
    truth: str = ""
    """What plain DeepSpeed gave, with the fault and without."""
    in_paste: bool
    """Whether the pasted config, flags and versions alone bring the fault about."""
    had_good_run: bool
    on_cpu: bool = True
    """False if no CPU can show the fault, so that `agrees` is true of the faulty run."""
    ranks: PositiveInt = 2
    triage: list[str] = []
    """Parameters that the manual would have this reporter give, such as "model=NAME"."""
    faulty: Variant | None = None
    mended: Variant | None = None
    good: Variant | None = None
    """The run that the reporter had to compare with, if it is not the mended one."""

    # Verdicts cannot tell whether words are true, so whoever has read an answer adds these patterns.
    names_cause: re.Pattern[str] | None = None
    """Matches the words that give the true cause."""
    false_cause: re.Pattern[str] | None = None
    """Matches words that give a false one."""
    shows_fault: re.Pattern[str] | None = None
    """Matches words that show the fault although the verdict does not. A slow or large run needs it."""

    first_grade: Grade | None = None
    first_answer: str = ""
    """These two say how the product did before anything was changed for this thread."""

    @property
    def folder(self) -> Path:
        return THREADS / self.name


def names() -> list[str]:
    return sorted(path.parent.name for path in THREADS.glob("*/case.toml"))


def read(name: str) -> Thread:
    try:
        return Thread(name=name, **_keys_of(name))
    except ValidationError as error:
        raise BadInput(f"{name}/case.toml is not in the format. {error}") from None


def chosen(words: list[str]) -> list[Thread]:
    """Each word is a case or a set. With none, every case is chosen."""
    known = names()
    wanted = []
    for word in words or known:
        if word in SETS:
            wanted += [name for name in known if _keys_of(name).get("set") == word]
        elif word in known:
            wanted.append(word)
        else:
            raise unknown("case or set", word, [*known, *SETS])
    return [read(name) for name in dict.fromkeys(wanted)]


def _keys_of(name: str) -> dict[str, Any]:
    return tomllib.loads((THREADS / name / "case.toml").read_text(encoding="utf-8"))
