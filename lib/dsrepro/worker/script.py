"""Runs a reproducer as one rank: in a new interpreter, with the variables that torchrun gives it."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path
from typing import Any

from dsrepro.contract.job import Job
from dsrepro.worker import patches
from dsrepro.worker.lifetime import end_with_parent

_PATCHED = (
    "import runpy; from dsrepro.worker.patches import import_deepspeed; import_deepspeed({device!r}); "
    "runpy.run_path({path!r}, run_name='__main__')"
)


def run(job: Job, folder: Path, rank: int) -> dict[str, Any]:
    path = folder / f"repro{rank}.py"
    path.write_text(job.script or "", encoding="utf-8")
    spec = util.find_spec("deepspeed")
    assert spec and spec.origin
    first = [str(Path(spec.origin).parents[1]), os.environ.get("PYTHONPATH")]
    patched = patches.cannot_import_unaided(job.device)
    arguments = ["-c", _PATCHED.format(device=job.device, path=str(path))] if patched else [str(path)]
    ran = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, first))},
        cwd=folder,
        capture_output=True,
        text=True,
        errors="replace",
        preexec_fn=end_with_parent,
        check=False,
    )
    if ran.returncode < 0:
        raise RuntimeError(f"The script was killed by {signal.Signals(-ran.returncode).name}.")
    said = {"exit": ran.returncode, "output": ran.stdout[-4000:], "errors": ran.stderr[-4000:]}
    return said | {
        "patched": patched,
        "provenance": {"deepspeed": metadata.version("deepspeed")},
        "patches": {},
    }
