"""Which imports are slow, and safe to do before a fork?

Importing torch and DeepSpeed takes longer than a small run, so the servers do it once and fork. The caller
uses `shared` and `of_release` to list a job's imports as Python statements, and a server runs them with
`preload`. Only libraries are listed: a user's own modules are loaded after the fork, so that an edit to them
is always seen.
"""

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
from dsrepro.system.files import file_contains

_LIBRARIES = ("safetensors", "sklearn", "torchvision", "transformers")
_OPT_MODEL = "transformers.models.opt.modeling_opt"
_COMPILER = "import torch._inductor.compile_fx"
# Optimizers import torch's tracer.
_ALWAYS = ["import torch._dynamo", "import dsrepro.launch.servers.agent"]
# Nearly every notebook comes to need all of these.
FOR_A_BUILD = [*_ALWAYS, _COMPILER, "import torch.utils.cpp_extension", f"import {_OPT_MODEL}"]
_BACKENDS = {"group": "torch.distributed.backends"}


def shared(job: Job, deepspeed: Path | None) -> list[str]:
    """The statements that the fork server runs, which serve every release."""
    statements = list(_ALWAYS)
    if job.script:
        return statements
    statements.append("from dsrepro.launch.preloads import list_backends_once; list_backends_once()")
    if job.uses_deepspeed:
        statements += _compiler_imports(deepspeed)
    # A library may start CUDA's driver, so for a GPU they wait for `of_release`, whose statements are tried
    # first.
    return statements if job.device == "cuda" else statements + _library_imports(job, deepspeed)


def of_release(job: Job) -> list[str]:
    """The statements that a release's own server runs.

    On CUDA any of these may start the driver, as `import deepspeed` does in many releases. The server then
    leaves that statement and the later ones to the ranks.
    """
    if job.script:
        return []
    statements = []
    if job.uses_deepspeed:
        statements = [
            f"from dsrepro.worker.patches import import_deepspeed; import_deepspeed({job.device!r})",
            # The look-up raises if the import above failed, so that DeepSpeed is never imported without its
            # patches.
            "import sys; sys.modules['deepspeed']; import deepspeed.runtime.zero.muon.muon_optimizer",
        ]
    return statements + _library_imports(job, None) if job.device == "cuda" else statements


def by_deepspeed(deepspeed: Path | None) -> list[str]:
    """The slow imports of other libraries that importing this release leads to."""
    return _compiler_imports(deepspeed) + _deepspeed_dependencies(deepspeed)


def _compiler_imports(deepspeed: Path | None) -> list[str]:
    """In some releases, Muon's functions are decorated with torch.compile, which imports the compiler."""
    compiles = deepspeed and file_contains(deepspeed / "runtime/zero/muon/original_muon.py", "compile")
    return [_COMPILER] if compiles else []


def _deepspeed_dependencies(deepspeed: Path | None) -> list[str]:
    statements = ["import torch.utils.cpp_extension"]
    if deepspeed and file_contains(deepspeed / "runtime/hybrid_engine.py", f"= {_OPT_MODEL}"):
        statements.append(f"import {_OPT_MODEL}")
    return statements


def _library_imports(job: Job, deepspeed: Path | None) -> list[str]:
    """What the engine needs, and the imports of known libraries at the top of the workload and hooks."""
    statements = _deepspeed_dependencies(deepspeed) if job.uses_deepspeed else []
    statements += job.abilities.imports
    for code in [job.workload, *job.hooks]:
        for node in ast.parse(code.source).body:
            if isinstance(node, ast.Import | ast.ImportFrom) and packages_in(node) <= set(_LIBRARIES):
                statements.append(ast.unparse(node))
    return statements


def packages_in(node: ast.Import | ast.ImportFrom) -> set[str]:
    """The top-level packages that an import statement names."""
    modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [name.name for name in node.names]
    return {module.partition(".")[0] for module in modules}


@cache
def list_backends_once() -> None:
    """Caches torch's search for backends, which reads every package's metadata for each process group.

    That search would take a sixth of a small run.
    """
    module: Any = metadata
    search = module.entry_points
    backends = module.entry_points(**_BACKENDS)
    module.entry_points = lambda **wanted: backends if wanted == _BACKENDS else search(**wanted)


def preload(statements: Iterable[str]) -> None:
    """Runs the statements in a server that is going to fork, and ignores their errors."""
    gc.disable()  # Imports make next to no garbage, and looking for it is a fifth of their time.
    for statement in statements:
        # The rank repeats the import, and reports the error as the job's.
        with suppress(Exception):
            exec(statement, {})
    # Collections in a fork then skip these objects, and so do not copy the pages that hold them.
    gc.freeze()
    gc.enable()


class _DeepSpeedBlocker:
    """Lets a library see that DeepSpeed exists, and stops it from importing one release for all of them."""

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "deepspeed" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        raise RuntimeError("DeepSpeed is imported by the release servers.")

    exec_module = create_module


@contextmanager
def without_deepspeed() -> Iterator[None]:
    """Inside this, `import deepspeed` fails, so that each fork can still choose its own release."""
    blocker = _DeepSpeedBlocker()
    sys.meta_path.insert(0, blocker)
    try:
        yield
    finally:
        sys.meta_path.remove(blocker)
