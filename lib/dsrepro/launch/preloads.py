"""Which imports are slow, and safe to do before a fork. A user's own modules are loaded after it."""

import ast
import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from dsrepro.contract.job import Job
from dsrepro.system.files import holds

# MERGED: (was preloads.py) Which imports are slow, and safe to do before a fork. A user's own modules are
# MERGED: loaded after it.


_LIBRARIES = ("safetensors", "sklearn", "torchvision", "transformers")
_OPT = "transformers.models.opt.modeling_opt"
_COMPILER = "import torch._inductor.compile_fx"
# Optimizers import torch's tracer.
_ALWAYS = ["import torch._dynamo", "import dsrepro.launch.servers.agent"]
# Nearly every notebook comes to need all of these.
FOR_A_BUILD = [*_ALWAYS, _COMPILER, "import torch.utils.cpp_extension", f"import {_OPT}"]
_BACKENDS = {"group": "torch.distributed.backends"}


def shared(job: Job, deepspeed: Path | None) -> list[str]:
    """Statements that serve every release."""
    statements = list(_ALWAYS)
    if job.script:
        return statements
    statements.append("from dsrepro.launch.preloads import list_backends_once; list_backends_once()")
    if job.uses_deepspeed:
        statements += _compiler_for(deepspeed)
    return statements if job.device == "cuda" else statements + _libraries(job, deepspeed)


def of_release(job: Job) -> list[str]:
    """On CUDA, any of these may start the driver, as `import deepspeed` does in many releases."""
    if job.script:
        return []
    statements = []
    if job.uses_deepspeed:
        statements = [
            f"from dsrepro.worker.patches import import_deepspeed; import_deepspeed({job.device!r})",
            "import sys; sys.modules['deepspeed']; import deepspeed.runtime.zero.muon.muon_optimizer",
        ]
    return statements + _libraries(job, None) if job.device == "cuda" else statements


def by_deepspeed(deepspeed: Path | None) -> list[str]:
    """The slow imports of other libraries that importing this release leads to."""
    return _compiler_for(deepspeed) + _libraries_for(deepspeed)


def _compiler_for(deepspeed: Path | None) -> list[str]:
    compiles = deepspeed and holds(deepspeed / "runtime/zero/muon/original_muon.py", "compile")
    return [_COMPILER] if compiles else []


def _libraries_for(deepspeed: Path | None) -> list[str]:
    statements = ["import torch.utils.cpp_extension"]
    if deepspeed and holds(deepspeed / "runtime/hybrid_engine.py", f"= {_OPT}"):
        statements.append(f"import {_OPT}")
    return statements


def _libraries(job: Job, deepspeed: Path | None) -> list[str]:
    statements = _libraries_for(deepspeed) if job.uses_deepspeed else []
    statements += job.abilities.imports
    for code in [job.workload, *job.hooks]:
        for node in ast.parse(code.source).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                )
                if all(name.split(".")[0] in _LIBRARIES for name in names):
                    statements.append(ast.unparse(node))
    return statements


@cache
def list_backends_once() -> None:
    """torch reads every installed package's metadata for each process group, a sixth of a small run."""
    module: Any = metadata
    search, found = module.entry_points, module.entry_points(**_BACKENDS)
    module.entry_points = lambda **wanted: found if wanted == _BACKENDS else search(**wanted)


# MERGED: (was imports.py) Imports that a server makes before it forks.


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
