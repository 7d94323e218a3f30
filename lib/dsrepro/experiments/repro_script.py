"""How is a run written as `repro.py`, a short script that needs only torch and DeepSpeed?

The script trains once with DeepSpeed and once with plain PyTorch, and exits 1 if the weights move
differently. `write_script` fills `templates/repro.py.j2` with a record's config and with its workload's own
source, cut down to what this run uses. A run that such a script cannot hold raises `NoScript`.
`reproducing.py` calls it, and offers the script only after running it.
"""

import ast
import pprint
import re
import sys
import textwrap
from dataclasses import fields
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from dsrepro.config.keys import lookup
from dsrepro.config.schedules import learning_rate
from dsrepro.contract.arithmetic import TORCH_NAMES
from dsrepro.contract.job import PLAIN_DEEPSPEED, Code, Config, Job
from dsrepro.system.privacy import scrub
from dsrepro.values.record import Record
from dsrepro.workloads import Workload

# The script fails if a tensor's update is off by more than this share of its size. A correct one is off by
# about 1e-7 in fp32 and 1e-2 in bf16.
LIMITS = {"fp32": 0.001, "bf16": 0.05, "fp16": 0.05}
_MOST_LINES = 79
_WIDTH = 116
# A script that stands alone can only print its measurement. This both writes the words and finds them.
_MEASURED = "the update is off by {} of its size"
_UNSUPPORTED_WORKLOAD_FIELDS = ("parameter_groups", "optimizer", "scheduler")
_IMPORTABLE = {"torch", "deepspeed", *sys.stdlib_module_names}
_TEMPLATE = Path(__file__).parent / "templates/repro.py.j2"


class NoScript(Exception):
    """No script can be offered. The message completes the sentence "No script is offered, as ..."."""


def write_script(record: Record, about: str) -> str:
    """Gives the text of `repro.py` for the record's run. `about` describes the fault in its header."""
    job = record.job
    assert job
    _refuse_unsupported(job)
    script = _render(job, about)
    if script.count("\n") > _MOST_LINES:
        # Blank lines are given up before the script is.
        script = "".join(line for line in script.splitlines(keepends=True) if line.strip())
    lines = script.count("\n")
    if lines > _MOST_LINES:
        raise NoScript(f"with this model and config it would take {lines} lines")
    if scrub(script) != script:
        raise NoScript("it would hold a path or a secret of this machine")
    return script


def measurement_in(output: str) -> str | None:
    """Finds what a script printed of its error, if it got that far."""
    match = re.search(_MEASURED.format(r"\S+"), output)
    return match.group() if match else None


def _refuse_unsupported(job: Job) -> None:
    if job.hooks:
        raise NoScript(f"it needs the hook {', '.join(hook.name for hook in job.hooks)}")
    if job.arguments:
        raise NoScript("it needs Trainer's arguments")
    if job.engine != PLAIN_DEEPSPEED:
        raise NoScript(f"it needs the {job.engine} engine")
    if job.backward != "engine" or job.resume_from != "checkpoint":
        raise NoScript("it needs another way of driving backward, or of resuming")
    if job.recipe.optimizer == "Lamb":
        raise NoScript("it needs LAMB, which torch does not have")
    if job.files:
        raise NoScript("it needs the workload's files")


def _render(job: Job, about: str) -> str:
    recipe = job.recipe
    imports, workload = _standalone_workload(job.workload, job.options)
    # `about` may quote an error. It stands in a comment, which a control character could end.
    printable = "".join(character if character.isprintable() else " " for character in about)
    learning_rates = None
    if recipe.scheduler:
        learning_rates = [learning_rate(recipe, updates) for updates in range(job.steps)]
    templates = Environment(trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined)
    return templates.from_string(_TEMPLATE.read_text()).render(
        about=textwrap.wrap(printable, _WIDTH, max_lines=2),
        job=job,
        recipe=recipe,
        on_cpu=job.device == "cpu",
        allow_fp16=job.device == "cpu" and recipe.precision == "fp16",
        imports=imports,
        workload=workload,
        collates="collate=" in workload,
        call=f"{job.workload.name}({_format_keywords(job.options)})",
        config=_format_config(job.config),
        dtype=TORCH_NAMES[recipe.precision],
        measured=_MEASURED.format("{error:.2%}"),
        limit=LIMITS[recipe.precision],
        optimizer_settings=_format_keywords(recipe.optimizer_settings),
        learning_rates=learning_rates,
        partitioned=lookup(job.config, "zero_optimization.stage") == 3,
    )


def _standalone_workload(code: Code, options: dict) -> tuple[str, str]:
    """Gives the workload's imports, and the rest of its source without branches that `options` rule out."""
    module = _BranchPruner(options).visit(ast.parse(code.source))
    for node in ast.walk(module):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Workload":
            _pass_fields_by_name(node)
        if isinstance(node, ast.Import | ast.ImportFrom):
            is_dropped = node in module.body and _is_needless(node)
            if not is_dropped:
                _refuse_other_packages(node)

    imports = ["import torch"]
    statements = []
    for node in module.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            if not _is_needless(node):
                imports.append(ast.unparse(node))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            statements.append("\n" + ast.unparse(node))
        elif not _is_docstring(node):
            statements.append(ast.unparse(node))
    return "\n".join(dict.fromkeys(imports)), "\n".join(statements)


class _BranchPruner(ast.NodeTransformer):
    """Replaces an `if` by the branch that this run takes, where the source alone shows which that is.

    Those are `if __name__ == "__main__"`, and a comparison of an option with a constant, as in
    `if trait == "tied"`.
    """

    def __init__(self, options: dict) -> None:
        self._options = options

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        match node.test:
            case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
                return node.orelse
            case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq() as operator], [ast.Constant(value)]):
                if name in self._options:
                    is_equal = self._options[name] == value
                    is_taken = is_equal == isinstance(operator, ast.Eq)
                    return node.body if is_taken else node.orelse
        return node


def _pass_fields_by_name(call: ast.Call) -> None:
    """The script's `Workload` is a `SimpleNamespace`, which takes its fields only as keywords."""
    named = [
        ast.keyword(field.name, value) for field, value in zip(fields(Workload), call.args, strict=False)
    ]
    call.keywords = named + call.keywords
    call.args = []
    unsupported = [keyword.arg for keyword in call.keywords if keyword.arg in _UNSUPPORTED_WORKLOAD_FIELDS]
    if unsupported:
        raise NoScript(f"it needs a workload with its own {', '.join(unsupported)}")


def _refuse_other_packages(node: ast.Import | ast.ImportFrom) -> None:
    modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [name.name for name in node.names]
    packages = {module.partition(".")[0] for module in modules}
    if others := packages - _IMPORTABLE:
        raise NoScript(f"it needs a workload that imports {', '.join(sorted(others))}")


def _is_needless(node: ast.Import | ast.ImportFrom) -> bool:
    """The template supplies `Workload`, and an import from `__future__` could only stand at the very top."""
    return [alias.name for alias in node.names] in (["Workload"], ["annotations"])


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _format_keywords(values: dict) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def _format_config(config: Config) -> str:
    """Writes the config as a literal on few lines. A section is never broken over two."""
    lines: list[str] = []
    for key, value in config.items():
        item = f"{key!r}: {pprint.pformat(value, width=10**6, sort_dicts=False)},"
        if lines and len(f"{lines[-1]} {item}") < _WIDTH - 12:
            lines[-1] += f" {item}"
        else:
            lines.append(item)
    # Later lines are aligned under the first, which follows "CONFIG = {".
    line_break = "\n" + " " * 10
    return "{" + line_break.join(lines).removesuffix(",") + "}"
