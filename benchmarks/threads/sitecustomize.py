"""Spares a plain run the minutes in which DeepSpeed compiles its shared-memory op for inference.

`thread_scorecard.py --truth` puts this folder on the import path. Nothing is imported ahead of the script.
"""

import sys


class WithoutSharedMemoryOp:
    def find_spec(self, name, path=None, target=None):
        # DeepSpeed imports its engine after it has listed its ops, and before any of them is built.
        if name == "deepspeed.runtime.engine":
            ops = getattr(sys.modules["deepspeed.ops"], "__compatible_ops__", {})
            ops["deepspeed_shm_comm"] = False
        return None


sys.meta_path.insert(0, WithoutSharedMemoryOp())
