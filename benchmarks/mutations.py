"""Every one-line mutation of a Python file, by the usual operators of mutation testing."""

import ast
import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass

SWAPS: dict[type, type] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mult,
    ast.Mod: ast.FloorDiv,
    ast.Pow: ast.Mult,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
}
# These cannot move a weight, so trying them would only take time.
_ONLY_TALKS = re.compile(r"\s*(assert\b|raise\b|logger\.|log_dist|print|see_memory_usage|self\.\w*timers?\b)")


@dataclass(frozen=True)
class Mutation:
    line: int
    before: str
    after: str

    def applied_to(self, source: str) -> str:
        lines = source.split("\n")
        lines[self.line - 1] = self.after
        return "\n".join(lines)


def mutations_of(source: str) -> dict[int, list[Mutation]]:
    """By line, inside functions."""
    lines, found = source.split("\n"), dict[int, dict[Mutation, None]]()
    functions = [each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.FunctionDef)]
    for node in (node for function in functions for part in function.body for node in ast.walk(part)):
        if not isinstance(node, ast.stmt | ast.expr):
            continue
        for target, text in _replacements(node):
            before = lines[target.lineno - 1]
            if target.end_lineno != target.lineno or _ONLY_TALKS.match(before):
                continue
            raw = before.encode()  # Columns count bytes.
            after = (raw[: target.col_offset] + text.encode() + raw[target.end_col_offset :]).decode()
            found.setdefault(target.lineno, {})[Mutation(target.lineno, before, after)] = None
    return {line: list(each) for line, each in sorted(found.items())}


def _replacements(node: ast.stmt | ast.expr) -> Iterator[tuple[ast.stmt | ast.expr, str]]:
    if isinstance(node, ast.If | ast.IfExp):
        yield node.test, f"not ({ast.unparse(node.test)})"
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.AugAssign) and type(node.op) in SWAPS:
        swapped = copy.copy(node)
        swapped.op = SWAPS[type(node.op)]()
        yield node, ast.unparse(swapped) if isinstance(node, ast.stmt) else f"({ast.unparse(swapped)})"
    if isinstance(node, ast.Compare) and type(node.ops[0]) in SWAPS:
        operators = [SWAPS[type(node.ops[0])](), *node.ops[1:]]
        yield node, ast.unparse(ast.Compare(node.left, operators, node.comparators))
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        yield node, repr(not node.value if isinstance(node.value, bool) else node.value + 1)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in ("min", "max"):
        yield node.func, "max" if node.func.id == "min" else "min"
    is_a_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    stores = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)
    if is_a_call or stores or isinstance(node, ast.AugAssign):
        yield node, "pass"
