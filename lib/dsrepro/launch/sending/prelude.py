"""What the caller changed in imported modules, as source that the ranks run before any workload.

A function from a cell carries the patches of the packages that it names. A built-in workload, a file's
function and the engine meet patches too, and have no cell to carry them.
"""

import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dsrepro.contract.job import Code
from dsrepro.launch.per_call import once_per_call
from dsrepro.launch.sending.bundle import bundle_patches
from dsrepro.launch.sending.imported import imported_by
from dsrepro.launch.sending.patches import package_of, patches_on
from dsrepro.launch.sending.statements import parse
from dsrepro.system.errors import BadInput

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
