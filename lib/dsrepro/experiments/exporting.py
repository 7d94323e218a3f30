"""Which weights does a user get who exports a ZeRO checkpoint with `zero_to_fp32.py`?

DeepSpeed copies that script into each ZeRO checkpoint, to join the ranks' shards into one state dict.
`export_checkpoint` runs it in a new process, as its user would, and loads what it wrote. Notebooks call it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import Any

from dsrepro.launch.releases.install import install
from dsrepro.system.errors import BadInput
from dsrepro.values.release_name import normal_release, own_release

_SCRIPT = "zero_to_fp32.py"
_SCRIPT_IN_PACKAGE = f"deepspeed/utils/{_SCRIPT}"


def export_checkpoint(checkpoint: str | PathLike[str], script_of: str | None = None) -> dict[str, Any]:
    """Gives the state dict that is written by the checkpoint's own copy of the script, or by a release's.

    Whichever script it is, it imports the DeepSpeed in this Python. The checkpoint is left as it is.
    """
    import torch

    script = Path(checkpoint, _SCRIPT) if script_of is None else _script_in(normal_release(script_of))
    if not script.is_file():
        raise BadInput(f"There is no {_SCRIPT} in {checkpoint if script_of is None else script_of}.")
    with tempfile.TemporaryDirectory(prefix="dsrepro-") as folder:
        # Run from the package, the script would import its neighbours in place of some of Python's modules.
        copy = shutil.copy(script, folder)
        out = Path(folder, "exported")
        command = [sys.executable, str(copy), os.fspath(checkpoint), str(out)]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if process.returncode:
            _, _, last_line = process.stderr.strip().rpartition("\n")
            raise BadInput(f"{_SCRIPT} cannot export {checkpoint}. {last_line}")
        # Older scripts write one file. Later ones write a folder, with several files for a large model.
        files = [out] if out.is_file() else sorted(out.glob("*.bin"))
        weights: dict[str, Any] = {}
        for file in files:
            weights |= torch.load(file, map_location="cpu", weights_only=True)
    return weights


def _script_in(release: str) -> Path:
    if release == own_release():
        return Path(str(metadata.distribution("deepspeed").locate_file(_SCRIPT_IN_PACKAGE)))
    return install(release) / _SCRIPT_IN_PACKAGE
