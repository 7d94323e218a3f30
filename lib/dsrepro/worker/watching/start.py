"""How the recorder gets into a process whose script has not been changed.

`launch/command.py` copies this file into a hidden folder as `sitecustomize.py`, and puts that folder on
PYTHONPATH. Every Python that the command starts then runs it, however old, so it must be valid in any
Python 3.
"""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys


def start(folder):  # type: ignore[no-untyped-def]
    """Arms this process, and then runs the `sitecustomize` that ours hides, if there is one."""
    # This mark lets `watch` tell a command that never trained from one that never loaded the recorder.
    with contextlib.suppress(OSError):
        os.close(os.open(folder + "/loaded", os.O_CREAT | os.O_WRONLY))

    if sys.version_info >= (3, 10):  # noqa: UP036
        from dsrepro.worker.watching.arming import arm

        arm(folder)

    other_folders = [entry for entry in sys.path if entry != folder]
    displaced = importlib.machinery.PathFinder.find_spec("sitecustomize", other_folders)
    if displaced and displaced.loader:
        module = importlib.util.module_from_spec(displaced)
        sys.modules["sitecustomize"] = module
        displaced.loader.exec_module(module)


if __name__ == "sitecustomize":
    start(__file__.rpartition("/")[0])
