"""Writes a run as `repro.py`, which needs only torch and DeepSpeed."""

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
from dsrepro.contract.job import PLAIN_DEEPSPEED, Code, Job
from dsrepro.system.privacy import scrub
from dsrepro.values.record import Record
from dsrepro.workloads import Workload

MOST_LINES = 79
WIDTH = 116
# A correct update is off by about 1e-7 in fp32 and 1e-2 in bf16.
LIMITS = {"fp32": 0.001, "bf16": 0.05, "fp16": 0.05}
# A script that stands alone can only print its measurement. This both writes the words and finds them.
_MEASURED = "the update is off by {} of its size"
_NOT_IN_A_SCRIPT = ("parameter_groups", "optimizer", "scheduler")
_TEMPLATE = Path(__file__).parent / "templates/repro.py.j2"


class NoScript(Exception):
    """The message says what a script of this kind cannot hold."""


def write_script(record: Record, about: str) -> str:
    job = record.job
    assert job
    _refuse_what_needs_more(job)
    imports, workload = _standalone(job.workload, job.options)
    recipe = job.recipe
    printable = "".join(character if character.isprintable() else " " for character in about)
    templates = Environment(trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined)
    script = templates.from_string(_TEMPLATE.read_text()).render(
        about=textwrap.wrap(printable, WIDTH, max_lines=2),
        job=job,
        recipe=recipe,
        on_cpu=job.device == "cpu",
        allow_fp16=job.device == "cpu" and recipe.precision == "fp16",
        imports=imports,
        workload=workload,
        collates="collate=" in workload,
        call=f"{job.workload.name}({_arguments(job.options)})",
        config=_config(job.config),
        dtype=TORCH_NAMES[recipe.precision],
        measured=_MEASURED.format("{error:.2%}"),
        limit=LIMITS[recipe.precision],
        optimizer_settings=_arguments(recipe.optimizer_settings),
        learning_rates=recipe.scheduler and [learning_rate(recipe, updates) for updates in range(job.steps)],
        partitioned=lookup(job.config, "zero_optimization.stage") == 3,
    )
    if script.count("\n") > MOST_LINES:
        script = "".join(line for line in script.splitlines(keepends=True) if line.strip())
    if (lines := script.count("\n")) > MOST_LINES:
        raise NoScript(f"with this model and config it would take {lines} lines")
    if scrub(script) != script:
        raise NoScript("it would hold a path or a secret of this machine")
    return script


def measurement_in(output: str) -> str | None:
    """What a script printed of its error, if it got that far."""
    found = re.search(_MEASURED.format(r"\S+"), output)
    return found[0] if found else None


def _refuse_what_needs_more(job: Job) -> None:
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


def _standalone(code: Code, options: dict) -> tuple[str, str]:
    """The workload's imports, and the rest of its source without branches that `options` rule out."""
    imports, rest = {"import torch": None}, []
    tree = _Specialized(options).visit(ast.parse(code.source))
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Workload":
            _name_the_fields(node)
        if isinstance(node, ast.Import | ast.ImportFrom) and not (node in tree.body and _is_supplied(node)):
            modules = (
                [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
            )
            if others := {name.partition(".")[0] for name in modules} - {
                "torch",
                "deepspeed",
                *sys.stdlib_module_names,
            }:
                raise NoScript(f"it needs a workload that imports {', '.join(sorted(others))}")
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            imports |= {} if _is_supplied(node) else {ast.unparse(node): None}
        elif not isinstance(node, ast.Expr) or not isinstance(node.value, ast.Constant):
            gap = "\n" if isinstance(node, ast.FunctionDef | ast.ClassDef) else ""
            rest.append(gap + ast.unparse(node))
    return "\n".join(imports), "\n".join(rest)


def _name_the_fields(call: ast.Call) -> None:
    """The script's Workload is a plain namespace."""
    named = [
        ast.keyword(field.name, value) for field, value in zip(fields(Workload), call.args, strict=False)
    ]
    call.args, call.keywords = [], named + call.keywords
    if own := [each.arg for each in call.keywords if each.arg in _NOT_IN_A_SCRIPT]:
        raise NoScript(f"it needs a workload with its own {', '.join(own)}")


def _is_supplied(node: ast.Import | ast.ImportFrom) -> bool:
    return [alias.name for alias in node.names] in (["Workload"], ["annotations"])


class _Specialized(ast.NodeTransformer):
    def __init__(self, options: dict) -> None:
        self._options = options

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        match node.test:
            case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
                return node.orelse
            case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq() as test], [ast.Constant(value)]):
                if name in self._options:
                    return (
                        node.body
                        if (self._options[name] == value) == isinstance(test, ast.Eq)
                        else node.orelse
                    )
        return node


def _arguments(values: dict) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def _config(config: dict) -> str:
    lines = [""]
    for key, value in config.items():
        item = f"{key!r}: {pprint.pformat(value, width=10**6, sort_dicts=False)},"
        lines[-1:] = (
            [f"{lines[-1]} {item}"] if len(lines[-1] + item) < WIDTH - 12 else [lines[-1], f" {item}"]
        )
    return "{" + ("\n" + " " * 10).join(line[1:] for line in lines if line)[:-1] + "}"
