"""The caller's end of a fork server. There is one server for each environment."""

import ast
import atexit
import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from dsrepro import digests
from dsrepro.cache import cache_folder
from dsrepro.job import Job, Placement, write_order
from dsrepro.launch.environment import Environment

# Slow to import, and safe to import before a fork. A user's own modules are loaded after it.
_PRELOADABLE = ("safetensors", "sklearn", "torchvision", "transformers")


class ServerLink:
    def __init__(self, environment: Environment) -> None:
        self.scratch = Path(tempfile.mkdtemp(dir=cache_folder("scratch")))
        self._unread = b""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "dsrepro.launch.fork_server", str(self.scratch)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment.variables,
            cwd=self.scratch,
            start_new_session=True,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None and self.scratch.exists()

    def submit(self, job: Job, placement: Placement, environment: Environment) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        write_order(folder, job, placement)
        request = {
            "folder": str(folder),
            "preload": preload_for(job),
            "time_limit": placement.time_limit,
            "variables": environment.variables,
        }
        assert self._process.stdin
        self._process.stdin.write(json.dumps(request).encode() + b"\n")
        self._process.stdin.flush()
        return folder

    def ended(self, timeout: float) -> list[dict[str, Any]]:
        """Waits up to `timeout` seconds, and gives an answer for each job that has ended."""
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], timeout)[0]:
            return []
        if not (received := os.read(self._process.stdout.fileno(), 1 << 16)):
            self._log.seek(0)
            said = self._log.read()[-2000:].decode(errors="replace")
            raise RuntimeError(f"The process that starts ranks has died.\n{said}")
        *lines, self._unread = (self._unread + received).split(b"\n")
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        """Kills whatever is still running."""
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(3)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()
        self._log.close()
        shutil.rmtree(self.scratch, ignore_errors=True)


_links: dict[str, tuple[str, ServerLink]] = {}


def link_to(environment: Environment) -> ServerLink:
    """A server keeps the code that it started with, so it is replaced when that changes."""
    state = digests.of_value([environment.identity, environment.variables["TORCH_EXTENSIONS_DIR"]])
    known_state, link = _links.get(environment.device, (None, None))
    if link is None or known_state != state or not link.alive:
        if link:
            link.close()
        link = ServerLink(environment)
        _links[environment.device] = (state, link)
    return link


@atexit.register
def close_all() -> None:
    while _links:
        _links.popitem()[1][1].close()


def preload_for(job: Job) -> list[str]:
    # Optimizers import torch's tracer, and `deepspeed.initialize` imports its whole compiler.
    statements = ["import torch._dynamo"]
    uses_deepspeed = job.engine in ("deepspeed", "accelerate")
    if uses_deepspeed:
        statements.append("import torch._inductor.compile_fx")
    if job.device == "cuda":
        return statements  # Some releases start CUDA in `import deepspeed`, and transformers imports that.
    if uses_deepspeed:
        statements.append(f"import dsrepro.worker.engines.{job.engine}")
        statements.append("import deepspeed.runtime.zero.muon.muon_optimizer")
    if job.engine == "accelerate":
        statements.append("import transformers.integrations.deepspeed")
    for code in [job.workload, *job.hooks]:
        for node in ast.parse(code.source).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = (
                    [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                )
                if all(module.split(".")[0] in _PRELOADABLE for module in modules):
                    statements.append(ast.unparse(node))
    return statements
