"""Finds the source of a workload or hook, so that it can be hashed and sent to the ranks."""

import inspect
import symtable
import tokenize
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dsrepro.contract.job import Code
from dsrepro.launch.per_call import once_per_call
from dsrepro.launch.sending.bundle import bundle
from dsrepro.system.errors import BadInput, unknown

WORKLOADS = Path(__file__).parents[1] / "workloads"
_bundle_of_users = once_per_call(bundle)


def built_in_workloads() -> list[str]:
    return sorted(path.stem for path in WORKLOADS.glob("[!_]*.py"))


def find_code(function: str | Callable[..., Any]) -> Code:
    """The current source of a built-in name, a `FILE.py:FUNCTION`, or a function object."""
    if isinstance(function, str):
        return _from_name(function)
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise BadInput(f"A workload or hook must be a function made with def, not {function!r:.80}.")
    # Our own hooks are fitted to each run, so what they close over may change within a call.
    is_ours = function.__globals__.get("__name__", "").startswith("dsrepro.")
    return (bundle if is_ours else _bundle_of_users)(_latest(function))


def _from_name(name: str) -> Code:
    if name in built_in_workloads():
        return Code(name, (WORKLOADS / f"{name}.py").read_text())
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        raise unknown("workload", name, [*built_in_workloads(), "FILE.py:FUNCTION"])
    path = Path(file).expanduser().resolve()
    try:
        with tokenize.open(path) as stream:
            source = stream.read()
        table = symtable.symtable(source, file, "exec")
    except OSError as error:
        raise BadInput(f"Cannot read {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise BadInput(f"{file} is not valid Python saved as UTF-8: {error}.") from None
    if function not in table.get_identifiers():
        defined = [symbol.get_name() for symbol in table.get_symbols() if symbol.is_namespace()]
        raise unknown(f"function in {file}:", function, defined)
    return Code(function, source, str(path))


def _latest(function: Any) -> Any:
    """A cell that was edited and run again has replaced the function of that name."""
    newest = function.__globals__.get(function.__qualname__)
    return newest if function.__module__ == "__main__" and inspect.isfunction(newest) else function
