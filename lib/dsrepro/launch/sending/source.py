"""What source do the ranks get for a workload or hook?

`find_code` reads a built-in workload or a `FILE.py:FUNCTION` from its file, and has `bundle` write out a
function object. `prelude_for` writes what the caller changed in imported libraries, as source that the ranks
run before any workload. A function from a cell carries the patches on the packages that it names. A built-in
workload, a file's function and the engine meet patches too, and have no cell to carry them.
"""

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

WORKLOADS = Path(__file__).parents[2] / "workloads"
_bundle_once = once_per_call(bundle)


def built_in_workloads() -> list[str]:
    """The names that a `Run` can give as its workload."""
    return sorted(path.stem for path in WORKLOADS.glob("[!_]*.py"))


def find_code(function: str | Callable[..., Any]) -> Code:
    """The current source of a built-in name, a `FILE.py:FUNCTION`, or a function object."""
    if isinstance(function, str):
        return _read_named(function)
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        raise BadInput(f"A workload or hook must be a function made with def, not {function!r:.80}.")
    # Our own hooks are fitted to each run, so what they close over may change within a call.
    is_ours = function.__globals__.get("__name__", "").startswith("dsrepro.")
    latest = _latest_definition(function)
    return bundle(latest) if is_ours else _bundle_once(latest)


def _read_named(name: str) -> Code:
    if name in built_in_workloads():
        return Code(name, (WORKLOADS / f"{name}.py").read_text())
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        raise unknown("workload", name, [*built_in_workloads(), "FILE.py:FUNCTION"])
    path = Path(file).expanduser().resolve()
    try:
        with tokenize.open(path) as stream:
            source = stream.read()
        # The file is checked without being run, since it would import torch.
        table = symtable.symtable(source, file, "exec")
    except OSError as error:
        raise BadInput(f"Cannot read {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise BadInput(f"{file} is not valid Python saved as UTF-8: {error}.") from None
    if function not in table.get_identifiers():
        defined = [symbol.get_name() for symbol in table.get_symbols() if symbol.is_namespace()]
        raise unknown(f"function in {file}:", function, defined)
    return Code(function, source, str(path))


def _latest_definition(function: Any) -> Any:
    """A cell that was edited and run again has replaced the function of that name."""
    newest = function.__globals__.get(function.__qualname__)
    return newest if function.__module__ == "__main__" and inspect.isfunction(newest) else function


# Every run may reach these. A patch on another library, such as matplotlib, is no business of the ranks.
LIBRARIES = ("torch", "torchvision", "transformers", "accelerate", "peft", "safetensors", "deepspeed")


@dataclass(frozen=True)
class Prelude:
    """The source that each rank runs before it loads the workload."""

    source: str
    changes: list[str]
    """These name what the source changes, for the reader of a verdict."""


@once_per_call
def prelude_for(files: tuple[Code, ...], uses_deepspeed: bool) -> Prelude:
    """Repeats the caller's patches and torch settings.

    `files` are those of the run's workload and hooks that were given as `FILE.py:FUNCTION`.
    """
    libraries = [name for name in LIBRARIES if uses_deepspeed or name != "deepspeed"]
    source, patched = bundle_patches(patches_on(libraries), _other_imports(files))
    calls = _torch_settings()
    statements = ["import torch", *calls, source] if calls else [source]
    return Prelude("\n\n".join(filter(None, statements)), [*calls, *patched])


def _other_imports(files: tuple[Code, ...]) -> list[Any]:
    """What the files import besides `LIBRARIES`, such as the user's helpers."""
    statements = [node for code in files for node in parse(code.source).body]
    imported = [value for node in statements for value in imported_by(node)]
    return [value for value in imported if package_of(value) not in (None, *LIBRARIES)]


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
