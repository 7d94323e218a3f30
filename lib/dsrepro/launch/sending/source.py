"""Finds the source of a workload or hook, so that it can be hashed and sent to the ranks."""

import inspect
import symtable
import sys
import tokenize
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsrepro.contract.job import Code
from dsrepro.launch.per_call import once_per_call
from dsrepro.launch.sending.bundle import bundle, bundle_patches
from dsrepro.launch.sending.patches import package_of, patches_on
from dsrepro.launch.sending.statements import imported_by, parse
from dsrepro.system.errors import BadInput, unknown

# MERGED: (was source.py) Finds the source of a workload or hook, so that it can be hashed and sent to the
# MERGED: ranks.


WORKLOADS = Path(__file__).parents[2] / "workloads"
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


# MERGED: (was prelude.py) What the caller changed in imported modules, as source that the ranks run before
# MERGED: any workload.  A function from a cell carries the patches of the packages that it names. A built-
# MERGED: in workload, a file's function and the engine meet patches too, and have no cell to carry them.


# Every run may reach these. A patch on another library, such as matplotlib, is no business of the ranks.
LIBRARIES = ("torch", "torchvision", "transformers", "accelerate", "peft", "safetensors", "deepspeed")


@dataclass(frozen=True)
class Prelude:
    source: str
    changes: list[str]
    """These name what the source changes, for the reader of a verdict."""


@once_per_call
def prelude_for(files: tuple[Code, ...], uses_deepspeed: bool) -> Prelude:
    """`files` are those of the run's workload and hooks that were given as `FILE.py:FUNCTION`."""
    libraries = [name for name in LIBRARIES if uses_deepspeed or name != "deepspeed"]
    source, patched = bundle_patches(patches_on(libraries), _imported_by(files))
    calls = _torch_settings()
    statements = ["import torch", *calls, source] if calls else [source]
    return Prelude("\n\n".join(filter(None, statements)), [*calls, *patched])


def _imported_by(files: tuple[Code, ...]) -> list[Any]:
    """What they import besides those libraries, such as the user's helpers."""
    statements = [node for code in files for node in parse(code.source).body]
    imported = [each for node in statements for each in imported_by(node)]
    return [each for each in imported if package_of(each) not in (None, *LIBRARIES)]


def _torch_settings() -> list[str]:
    """The calls that repeat those of torch's settings that change arithmetic."""
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    if torch.get_default_dtype() != torch.float32:
        # It cannot be repeated, since the reference and the recorder make their own tensors in fp32.
        raise BadInput(
            f"torch's default dtype is {torch.get_default_dtype()} here, and the ranks' is always float32. "
            "Call torch.set_default_dtype(torch.float32) first, and choose the run's dtype with `precision` "
            "or in its config."
        )
    # From 2.9, torch raises here once each backend has been given a precision of its own.
    with suppress(RuntimeError):
        precision = torch.get_float32_matmul_precision()
        if precision != "highest":
            return [f"torch.set_float32_matmul_precision({precision!r})"]
    return []
