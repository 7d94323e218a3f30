"""What command runs a script in `data/scripts`, and how does it start without importing torch again?

`script_command` gives a plain torchrun command. When `command.record` is asked to start one warm, `script_in`
recognises it and `warm_command` rewrites it, so that torchrun and each rank are stand-ins for forks. torchrun
is not changed: it starts whatever `PYTHON_EXEC` names. The recorder is armed before the servers import
anything, so it wraps the same functions as it would in a new Python.
"""

import ast
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from dsrepro.contract.folder import FORKED_PREFIX
from dsrepro.launch import preloads
from dsrepro.launch.machine import devices, environment
from dsrepro.launch.warm import link
from dsrepro.launch.warm.messages import ForkPlan, Stage
from dsrepro.system.errors import BadInput
from dsrepro.system.files import write_json
from dsrepro.system.folders import folders_named

# As in our own loop, each rank has one core, so that its rounding does not depend on the machine's size.
_ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
_ON_CPU |= environment.KEEPING_MEMORY
_WITHOUT_GPUS = ["env", *(f"{name}={value}" for name, value in _ON_CPU.items())]
_TORCHRUN = ["-m", "torch.distributed.run", "--standalone"]
_RANKS = "--nproc-per-node="
_LIBRARIES = {"torch", "transformers", "accelerate", "peft", "safetensors", "deepspeed"}
_ARMING = "from dsrepro.worker.watching import arming; arming."


def script_command(name: str, ranks: int, device: str = "auto") -> list[str]:
    """The command that runs `data/scripts/NAME` under torchrun. Its last word is the script's path."""
    path = _script_named(name)
    if path is None:
        raise BadInput(f"There is no data/scripts/{name}.")
    on_cpu = device == "cpu" or (device == "auto" and len(devices.gpus()) * devices.ranks_per_gpu() < ranks)
    return [*(_WITHOUT_GPUS if on_cpu else []), sys.executable, *_TORCHRUN, f"{_RANKS}{ranks}", str(path)]


@dataclass(frozen=True)
class ScriptCommand:
    """A command that `script_command` has made, with the script's own arguments after it."""

    is_on_cpu: bool
    python_arguments: list[str]
    """These are the words after `python`."""
    path: Path
    arguments: list[str]


def script_in(command: list[str]) -> ScriptCommand | None:
    """Takes apart a command that `script_command` made, and gives None for any other."""
    is_on_cpu = command[: len(_WITHOUT_GPUS)] == _WITHOUT_GPUS
    words = command[len(_WITHOUT_GPUS) :] if is_on_cpu else command
    launcher = [sys.executable, *_TORCHRUN]
    rest = words[len(launcher) :]
    if words[: len(launcher)] != launcher or len(rest) < 2 or not rest[0].startswith(_RANKS):
        return None
    _, script, *arguments = rest
    path = Path(script)
    if path != _script_named(path.name):
        return None
    return ScriptCommand(is_on_cpu, python_arguments=words[1:], path=path, arguments=arguments)


def warm_command(
    script: ScriptCommand, start: Path, release: Path | None, variables: dict[str, str]
) -> list[str] | None:
    """What runs in the command's place, or None if only a new Python will do.

    `variables` are the command's, with the folder `start` first in their PYTHONPATH.
    """
    # A process that has started CUDA cannot fork, and many releases start it as they are imported.
    if not (script.is_on_cpu and link.IS_POSSIBLE) or "PYTHON_EXEC" in variables:
        return None
    imports = _leading_imports(script.path)
    if imports is None:
        return None
    torchrun_plan, rank_plan = _fork_plans(script, imports, start, release, variables)
    write_json(start / "torchrun.json", torchrun_plan)
    write_json(start / "rank.json", rank_plan)
    # PYTHON_EXEC names one program with no arguments, so a shell script supplies the stand-in's.
    program = start / "warm-python"
    words = shlex.join(link.python_for(start / "rank.json"))
    program.write_bytes(os.fsencode(f'#!/bin/sh\nexec {words} "$@"\n'))
    program.chmod(0o700)
    # The file system may forbid running programs.
    if not os.access(program, os.X_OK):
        return None
    python = link.python_for(start / "torchrun.json")
    return [*_WITHOUT_GPUS, f"PYTHON_EXEC={program}", *python, *script.python_arguments]


def _fork_plans(
    script: ScriptCommand,
    imports: dict[str, set[str]],
    start: Path,
    release: Path | None,
    variables: dict[str, str],
) -> tuple[ForkPlan, ForkPlan]:
    """The plans for torchrun and for each rank. A rank's branch of servers continues torchrun's."""
    where = environment.find("cpu", release=release)
    for_servers = os.environ | _ON_CPU | {"PATH": variables["PATH"]}
    state = where.identity | {"deepspeed": None, "variables": environment.inputs_among(for_servers)}
    # Optimizers import torch's tracer.
    torch_stage = link.stage(
        [f"{_ARMING}arm_ahead()", "import torch._dynamo, torch.distributed.launcher.api"]
    )
    torchrun_plan: ForkPlan = {
        "address": link.address(),
        "start": link.start_with(for_servers, ["watched", state]),
        "stages": [torch_stage],
        "after_fork": [f"{_ARMING}move_to({str(start)!r})"],
        "marks": str(start / FORKED_PREFIX),
    }
    rank_plan = torchrun_plan.copy()
    rank_plan["stages"] = [torch_stage, *_rank_stages(script, imports, where)]
    rank_plan["after_fork"] = [
        *torchrun_plan["after_fork"],
        "import os; del os.environ['PYTHON_EXEC']",
        "from dsrepro.worker.lifetime import use_batch_scheduling; use_batch_scheduling()",
    ]
    return torchrun_plan, rank_plan


def _script_named(name: str) -> Path | None:
    paths = [folder / "scripts" / name for folder in folders_named("data")]
    return next((path for path in paths if path.is_file()), None)


def _leading_imports(path: Path) -> dict[str, set[str]] | None:
    """Each import of a training library, with the libraries that it names.

    It is None if the script does something before one of them, such as setting a variable.
    """
    try:
        body = ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError):
        return None
    imports = {}
    has_begun = False
    for node in body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            packages = preloads.packages_in(node)
            if packages & _LIBRARIES and has_begun:
                return None
            if packages <= _LIBRARIES:
                imports[ast.unparse(node)] = packages
            # Importing any other module may run code of the script's own.
            has_begun |= not packages <= _LIBRARIES | sys.stdlib_module_names | {"numpy"}
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            has_begun = True
    return imports or None


def _rank_stages(
    script: ScriptCommand, imports: dict[str, set[str]], where: environment.Environment
) -> list[Stage]:
    """The servers between torch's and a rank, from the one that most scripts share to the release's own.

    Only what the script would import is imported for it, since a recording lists that.
    """
    packages_named = set().union(*imports.values())
    has_flag = any(word.partition("=")[0] == "--deepspeed" for word in script.arguments)
    uses_deepspeed = "deepspeed" in packages_named or has_flag
    libraries = [statement for statement, packages in imports.items() if "deepspeed" not in packages]
    by_deepspeed = preloads.by_deepspeed(where.deepspeed) if uses_deepspeed else []
    stages = []
    if "transformers" in packages_named or any("transformers" in statement for statement in by_deepspeed):
        stages.append(link.stage(["import transformers.modeling_utils"]))
    stages.append(link.stage([*libraries, *by_deepspeed]))
    if uses_deepspeed:
        release_first = [f"import sys; sys.path.insert(0, {str(where.release)!r})"] if where.release else []
        statements = [*release_first, "import deepspeed", *imports]
        stages.append(link.stage(statements, hides_deepspeed=False, state=where.identity["deepspeed"]))
    return stages
