"""`export_checkpoint`: runs a release's `zero_to_fp32.py` on a ZeRO checkpoint, as its user would."""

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

SCRIPT = "zero_to_fp32.py"
IN_PACKAGE = f"deepspeed/utils/{SCRIPT}"


def export_checkpoint(checkpoint: str | PathLike[str], script_of: str | None = None) -> dict[str, Any]:
    """Gives the state dict that is written by the checkpoint's own copy of the script, or by a release's.

    Whichever script it is, it imports the DeepSpeed in this Python. The checkpoint is left as it is.
    """
    import torch

    script = Path(checkpoint, SCRIPT) if script_of is None else _script_in(normal_release(script_of))
    if not script.is_file():
        raise BadInput(f"There is no {SCRIPT} in {checkpoint if script_of is None else script_of}.")
    with tempfile.TemporaryDirectory(prefix="dsrepro-") as folder:
        # Where it lies in the package, the modules beside it would hide some of Python's own.
        copy = shutil.copy(script, folder)
        out = Path(folder, "exported")
        command = [sys.executable, str(copy), os.fspath(checkpoint), str(out)]
        ran = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if ran.returncode:
            last_line = ran.stderr.strip().rpartition("\n")[2]
            raise BadInput(f"{SCRIPT} cannot export {checkpoint}. {last_line}")
        # Older scripts write one file. Later ones write a folder, with several files for a large model.
        files = [out] if out.is_file() else sorted(out.glob("*.bin"))
        weights: dict[str, Any] = {}
        for file in files:
            weights |= torch.load(file, map_location="cpu", weights_only=True)
    return weights


def _script_in(release: str) -> Path:
    if release == own_release():
        return Path(str(metadata.distribution("deepspeed").locate_file(IN_PACKAGE)))
    return install(release) / IN_PACKAGE
