"""Imports that a server makes before it forks."""

import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def preload(statements: Iterable[str]) -> None:
    gc.disable()  # Imports make next to no garbage, and looking for it is a fifth of their time.
    for statement in statements:
        # The rank repeats the import, and reports the error as the job's.
        with suppress(Exception):
            exec(statement, {})
    gc.freeze()
    gc.enable()


class _Refusal:
    """Lets a library see that DeepSpeed exists, and stops it from importing one release for all of them."""

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "deepspeed" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        raise RuntimeError("DeepSpeed is imported by the release servers.")

    exec_module = create_module


@contextmanager
def without_deepspeed() -> Iterator[None]:
    sys.meta_path.insert(0, refusal := _Refusal())
    try:
        yield
    finally:
        sys.meta_path.remove(refusal)
