"""Makes Tab list only a class's public names in a notebook, and Shift-Tab explain each of them.

A subclass of `Explained`, such as `Run`, `Record` or `Finding`, has indented lines like these in its
docstring. They are parsed, so the docstring is the one list of what is public:

    ranks: How many processes train.
    first, second: Several names may share a meaning.
"""

import inspect
import re

_ENTRY = re.compile(r"^    (\w+(?:, \w+)*): (.+)$", re.MULTILINE)


def _documented_names(cls: type) -> dict[str, str]:
    """The meaning of each name that the class's own docstring lists."""
    meanings = {}
    for names, meaning in _ENTRY.findall(inspect.cleandoc(cls.__doc__ or "")):
        for name in names.split(", "):
            meanings[name] = meaning
    return meanings


def _public_names(cls: type) -> list[str]:
    """The names that the nearest documented class lists, and all that its undocumented subclasses add."""
    names: set[str] = set()
    for base in cls.__mro__:
        if documented := _documented_names(base):
            names.update(documented)
            break
        names.update(vars(base), inspect.get_annotations(base))
    # What a documented class defines and does not list stays hidden, even if a subclass overrides it.
    for base in cls.__mro__:
        if documented := _documented_names(base):
            names -= vars(base).keys() - documented.keys()
    return sorted(name for name in names if not name.startswith("_"))


class _ListsPublicNames(type):
    """`dir` of a class itself asks its metaclass."""

    def __dir__(cls) -> list[str]:
        return _public_names(cls)


class Explained(metaclass=_ListsPublicNames):
    """A subclass lists its public names in its docstring, each on an indented line as `name: meaning`."""

    __custom_documentations__: dict[str, str] = {}  # noqa: RUF012
    """IPython shows these for attributes, which otherwise get the docstring of `int` or of a data frame."""

    def __init_subclass__(cls) -> None:
        cls.__custom_documentations__ = cls.__custom_documentations__ | _documented_names(cls)

    def __dir__(self) -> list[str]:
        return _public_names(type(self))
