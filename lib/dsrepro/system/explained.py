"""Makes Tab list only a class's public names, and Shift-Tab explain each of them."""

import inspect
import re

_ENTRY = re.compile(r"^    (\w+(?:, \w+)*): (.+)$", re.MULTILINE)


def _listed_in(cls: type) -> dict[str, str]:
    entries = _ENTRY.findall(inspect.cleandoc(cls.__doc__ or ""))
    return {name: meaning for names, meaning in entries for name in names.split(", ")}


def _public_names(cls: type) -> list[str]:
    """A subclass whose docstring lists no names shows all that it adds."""
    names: list[str] = []
    for each in cls.__mro__:
        names += _listed_in(each) or [*vars(each), *inspect.get_annotations(each)]
        if _listed_in(each):
            break
    hidden = {
        name for each in cls.__mro__ if _listed_in(each) for name in vars(each).keys() - _listed_in(each)
    }
    return sorted({name for name in names if not name.startswith("_")} - hidden)


class _ListsPublicNames(type):
    def __dir__(cls) -> list[str]:
        return _public_names(cls)


class Explained(metaclass=_ListsPublicNames):
    """A subclass lists its public names in its docstring, each on an indented line as `name: meaning`."""

    __custom_documentations__: dict[str, str] = {}  # noqa: RUF012
    """IPython shows these for attributes, which otherwise get the docstring of `int` or of a data frame."""

    def __init_subclass__(cls) -> None:
        cls.__custom_documentations__ = cls.__custom_documentations__ | _listed_in(cls)

    def __dir__(self) -> list[str]:
        return _public_names(type(self))
