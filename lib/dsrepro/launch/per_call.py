"""Remembers, until a call such as `check` returns, what only the caller could change.

One call may plan a hundred runs. Looking through the packages and the user's code for each took longer than
many of those runs.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
_answers: ContextVar[dict[Hashable, Any] | None] = ContextVar("answers", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Inside this, `once_per_call` functions keep their answers. A nested use shares the outer one's."""
    outer = _answers.get()
    token = _answers.set({} if outer is None else outer)
    try:
        yield
    finally:
        _answers.reset(token)


@contextmanager
def forgetting() -> Iterator[None]:
    """Surrounds a call to a user's function, which may change anything, and drops all answers after it."""
    token = _answers.set(None)
    try:
        yield
    finally:
        _answers.reset(token)
        (_answers.get() or {}).clear()


def once_per_call(function: Function) -> Function:
    """Caches a function's answers inside `remembering`, and not at all outside it."""

    @wraps(function)
    def remembered(*arguments: Hashable) -> Any:
        answers = _answers.get()
        if answers is None:
            return function(*arguments)
        key = (function, arguments)
        if key not in answers:
            answers[key] = function(*arguments)
        return answers[key]

    return cast(Function, remembered)
