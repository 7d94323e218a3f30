"""Which imports are slow, and safe to do before a fork. A user's own modules are loaded after it."""

import ast

from dsrepro.job import Job

_LIBRARIES = ("safetensors", "sklearn", "torchvision", "transformers")


def shared(job: Job) -> list[str]:
    """Statements that serve every release."""
    # Optimizers import torch's tracer, and `deepspeed.initialize` imports its whole compiler.
    statements = ["import torch._dynamo", "import dsrepro.launch.agent"]
    if job.script:
        return statements
    if job.uses_deepspeed:
        statements += ["import torch._inductor.compile_fx"]
    if job.device == "cuda":
        return statements
    if job.uses_deepspeed:
        statements.append("import torch.utils.cpp_extension")
    if job.engine == "accelerate":
        statements += ["import accelerate", "import transformers.integrations.deepspeed"]
    if job.engine.startswith("trainer"):
        statements.append("from transformers import Trainer")
    for code in [job.workload, *job.hooks]:
        for node in ast.parse(code.source).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                )
                if all(name.split(".")[0] in _LIBRARIES for name in names):
                    statements.append(ast.unparse(node))
    return statements


def of_release(job: Job) -> list[str]:
    # Some releases start CUDA in `import deepspeed`, and a process that has started it cannot fork.
    if job.device == "cuda" or job.script or not job.uses_deepspeed:
        return []
    return [
        "from dsrepro.worker.patches import import_deepspeed; import_deepspeed('cpu')",
        "import sys; sys.modules['deepspeed']; import deepspeed.runtime.zero.muon.muon_optimizer",
    ]
