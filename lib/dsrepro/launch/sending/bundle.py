"""Gathers statements that make a function again as it now is, with all that it names.

Each statement is run in a scratch module as it is added. What it made is compared with the live object,
and assignments close the gap. A definition whose gap cannot be closed is tried in a plainer form.
"""

import ast
import builtins
import contextlib
import inspect
import io
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from dsrepro.contract.job import Code
from dsrepro.launch.sending import forms, statements, values
from dsrepro.launch.sending.forms import Form, forms_of, is_definition
from dsrepro.launch.sending.patches import Patch, Patches
from dsrepro.launch.sending.statements import ABSENT, Namespace, is_users, module_of
from dsrepro.launch.sending.values import Twins, attributes, cannot_send, same_code
from dsrepro.system.errors import BadInput

# MERGED: (was draft.py) The source written so far, its names, and the module that running it has made.


class Unfaithful(Exception):
    """Running the source does not give what this process has."""


@dataclass(frozen=True, eq=False)
class Variable:
    """A global or a closure's cell, under the name that it has in the source."""

    name: str
    value: Any
    label: str


class SourceDraft:
    def __init__(self) -> None:
        self.imports: list[str] = []
        self.parts: list[str] = []
        # Dataclasses look their module up, so it must be one that exists.
        self.namespace: dict[str, Any] = {"__name__": "__main__"}
        self._meanings: dict[str, Any] = {}

    def name(self, wanted: str, meaning: Any, skip_first: bool = False) -> str:
        """`wanted`, numbered if it already means something else."""
        numbered = (f"{wanted}_{number}" for number in itertools.count(2))
        candidates = itertools.chain([] if skip_first else [wanted], numbered)
        return next(name for name in candidates if self._meanings.setdefault(name, meaning) is meaning)

    def add_import(self, statement: str | None, name: str, value: Any) -> str:
        if name not in self.namespace:
            self.namespace[name] = value
            self.imports += [statement] if statement else []
        return name

    def run(self, text: str, node: ast.stmt | None = None, filename: str = "<sent>") -> None:
        """Adds a statement and runs it here. `node` is the same statement, with its lines in `filename`."""
        self.parts.append(text)
        try:
            tree = ast.fix_missing_locations(ast.Module([node], [])) if node else ast.parse(text)
            with contextlib.redirect_stdout(io.StringIO()):
                exec(compile(tree, filename, "exec", dont_inherit=True), self.namespace)
        except Exception as error:
            raise Unfaithful(f"{type(error).__name__}: {error}") from None

    def evaluate(self, expression: str) -> Any:
        return eval(expression, self.namespace)

    def source(self) -> str:
        return "\n\n".join(filter(None, ["\n".join(self.imports), *self.parts]))


# MERGED: (was snapshot.py) Undoes what running a definition again does to imported modules and classes.


class Snapshot:
    """Imported things as they were, since a decorator that is run again may register or patch again."""

    def __init__(self) -> None:
        self._members: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._contents: list[tuple[Any, Any]] = []

    def add(self, owner: Any) -> None:
        if id(owner) in self._members or not (module := module_of(owner)):
            return
        members = dict(vars(owner)) if isinstance(owner, type | ModuleType) else {}
        self._members[id(owner)] = owner, members
        if is_users(vars(module)):
            held = [each for name, each in members.items() if not name.startswith("__")]
            self._contents += [(each, each.copy()) for each in held if type(each) in (list, dict, set)]
            self.add(module)

    def restore(self, scratch: Namespace) -> None:
        """Takes out the functions that were made in `scratch`, and refills the user's containers."""
        for owner, members in self._members.values():
            for name, before in members.items():
                now = vars(owner).get(name)
                if type(now) is FunctionType and now.__globals__ is scratch:
                    setattr(owner, name, before)
        for container, before in self._contents:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)


# MERGED: (was bundle.py) Gathers statements that make a function again as it now is, with all that it
# MERGED: names.  Each statement is run in a scratch module as it is added. What it made is compared with
# MERGED: the live object, and assignments close the gap. A definition whose gap cannot be closed is tried
# MERGED: in a plainer form.


MOST_ROUNDS = 8
Gathered = TypeVar("Gathered")


class _NotYet(Exception):
    """It needs something that is still being defined."""

    def __init__(self, label: str, needed: Any) -> None:
        super().__init__(f"{label} holds itself")
        self.needed = needed


class _StartAgain(Exception):
    """The lessons have grown."""


@dataclass
class _Lessons:
    """What earlier attempts found out, by the id of the object."""

    failed_forms: Counter[int] = field(default_factory=Counter)
    refusals: dict[int, BadInput] = field(default_factory=dict)
    shared: dict[int, Any] = field(default_factory=dict)


def bundle(function: FunctionType) -> Code:
    home = inspect.unwrap(function).__globals__
    return _with_lessons(function.__name__, home, lambda attempt: attempt.of_function(function))


def bundle_patches(patches: list[Patch], reached: list[Any]) -> tuple[str, list[str]]:
    """Source that repeats `patches` and those on the imported things `reached`, and the name of each."""
    if not (patches or reached):
        return "", []
    home = vars(sys.modules["__main__"])
    return _with_lessons("a patch", home, lambda attempt: attempt.of_patches(patches, reached))


def _with_lessons(label: str, home: Namespace, gather: Callable[["_Bundle"], Gathered]) -> Gathered:
    lessons = _Lessons()
    while True:
        try:
            with suppress(_StartAgain):
                return gather(_Bundle(home, lessons))
        except (Unfaithful, RecursionError, _NotYet) as error:
            reason = f"names something that cannot be made again as it now is ({error})"
            raise cannot_send(label, reason) from None


class _Bundle:
    def __init__(self, home: Namespace, lessons: _Lessons) -> None:
        self._home = home
        self._lessons = lessons
        self._draft, self._twins, self._patches = SourceDraft(), Twins(), Patches(self._home)
        self._variables: dict[object, Variable] = {}
        self._places: dict[int, tuple[Any, str]] = {}
        """By id, each live object that has a twin, and an expression that gives the twin."""
        self._pending: set[int] = set()
        self._written_out: dict[int, Any] = {}
        self._waiting: list[Callable[[], None]] = []
        self._patched: set[tuple[int, str]] = set()
        self._sent_patches: list[str] = []
        self._snapshot = Snapshot()

    def of_function(self, function: FunctionType) -> Code:
        name = self._draft.name(function.__name__, function)
        self._define(function, name)
        return Code(name, self._settled_source())

    def of_patches(self, patches: list[Patch], reached: list[Any]) -> tuple[str, list[str]]:
        self._send_new(patches)
        for owner in reached:
            self._send_patches(owner)
        source = self._settled_source()
        return source, self._sent_patches

    def _settled_source(self) -> str:
        for _ in range(MOST_ROUNDS):
            length = len(self._draft.parts)
            self._settle()
            if length == len(self._draft.parts) and not self._waiting:
                return self._draft.source()
        raise Unfaithful("its values do not settle")

    def _settle(self) -> None:
        """Does what had to wait, and undoes what later statements did to earlier values."""
        while self._waiting:
            self._waiting.pop(0)()
        for variable in list(self._variables.values()):
            self._bind(variable)
        for live, place in list(self._places.values()):
            twin = self._twins.twin_of(live)
            if is_definition(live) or values.is_config(live):
                self._reconcile(place, live, twin)
            elif not self._twins.same_contents(live, twin):
                if type(live) not in (list, dict, set):
                    raise cannot_send(place, "cannot be made again as it now is")
                self._draft.run(self._refill(place, live))

    def _variable(self, name: str, slot: object, value: Any) -> Variable:
        if slot not in self._variables:
            # Two variables with one name can be one only if they stand for code, which nobody rebinds.
            meaning = value if callable(value) or isinstance(value, ModuleType) else object()
            wanted = "owner" if name == "__class__" else name
            self._variables[slot] = Variable(self._draft.name(wanted, meaning), value, name)
        return self._variables[slot]

    def _bind(self, variable: Variable) -> None:
        name, value, namespace = variable.name, variable.value, self._draft.namespace
        if name in namespace and self._twins.same(value, namespace[name]):
            return
        expression = self._express(value, variable.label, name)
        if expression != name:
            self._assign(name, expression, value)
        if not self._twins.same(value, namespace[name]):
            raise cannot_send(variable.label, "cannot be made again as it now is")

    def _assign(self, place: str, expression: str, value: Any) -> None:
        self._draft.run(f"{place} = {expression}")
        if id(value) in self._written_out and id(value) not in self._places:
            self._remember(value, place, self._draft.evaluate(place))

    def _remember(self, live: Any, place: str, twin: Any) -> None:
        self._places[id(live)] = live, place
        self._twins.pair(live, twin)

    def _express(self, value: Any, label: str, name: str | None = None) -> str:
        """An expression for `value`, after any statements that it needs. `name` is free for it to take."""
        if id(value) in self._places:
            return self._places[id(value)][1]
        if id(value) in self._pending:
            raise _NotYet(label, value)
        if expression := self._import(value, name):
            return expression
        if is_definition(value):
            return self._define(value, self._name_for(value, label, name))
        self._pending.add(id(value))
        try:
            expression = values.expression(value, partial(self._express, label=label))
        finally:
            self._pending.remove(id(value))
        if expression is None:
            return self._make_instance(value, label, name)
        if values.has_identity(value):
            return self._shared_or_inline(value, expression, name)
        return expression

    def _shared_or_inline(self, value: Any, expression: str, name: str | None) -> str:
        """A list that is in two places needs a name, so that it stays one list."""
        is_repeat = id(value) in self._written_out
        self._written_out[id(value)] = value
        if id(value) in self._lessons.shared:
            name = name or self._draft.name("shared", value)
            self._assign(name, expression, value)
            return name
        if is_repeat:
            self._lessons.shared[id(value)] = value
            raise _StartAgain
        return expression

    def _make_instance(self, value: Any, label: str, name: str | None) -> str:
        if values.instance_state(value) is None:
            kind = type(value).__name__
            raise cannot_send(label, f"is a {kind}, or holds one, which cannot be sent to the ranks")
        cls = self._express(type(value), label)
        if id(value) in self._places:
            return self._places[id(value)][1]
        name = name or self._draft.name(f"a_{type(value).__name__.lower()}", value)
        self._draft.run(f"{name} = {self._express(object, label)}.__new__({cls})")
        self._remember(value, name, self._draft.namespace[name])
        self._reconcile(name, value, self._draft.namespace[name])
        return name

    def _refill(self, place: str, value: Any) -> str:
        contents = values.expression(value, partial(self._express, label=place))
        if isinstance(value, list):
            return f"{place}[:] = {contents}"
        return f"{place}.clear()\n{place}.update({contents})"

    def _import(self, value: Any, name: str | None) -> str | None:
        draft = self._draft
        if isinstance(value, ModuleType):
            if not statements.can_import(value):
                raise cannot_send(name or value.__name__, "is a module that the ranks cannot import")
            name = name or draft.name(value.__name__.rpartition(".")[2], value)
            draft.add_import(_aliased("import", value.__name__, name), name, value)
        elif type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "memory_format"):
            own = str(value).removeprefix("torch.")
            name = name or draft.name(own, value)
            draft.add_import(_aliased("from torch import", own, name), name, value)
        elif address := statements.address_of(value):
            module, (own, *rest) = address
            if rest:
                return ".".join([self._express(getattr(module, own), own), *rest])
            name = name or draft.name(own, value)
            is_built_in = module is builtins and name == own
            statement = None if is_built_in else _aliased(f"from {module.__name__} import", own, name)
            draft.add_import(statement, name, value)
        else:
            return self._import_replaced(value)
        self._send_patches(value)
        return name

    def _import_replaced(self, value: Any) -> str | None:
        """The original behind a patch. It is put aside once, as a rank may load several patching sources."""
        if not (address := statements.claimed_address(value)):
            return None
        module, path = address
        owner = statements.follow(module, path[:-1])[-1]
        self._send_patches(owner)
        if (id(owner), path[-1]) not in self._patched or statements.is_users(vars(module)):
            return None
        holder, name = self._express(module, path[-1]), self._draft.name(f"original_{path[-1]}", value)
        key, place = f"_original_{'_'.join(path)}", ".".join([holder, *path])
        return self._draft.add_import(f"{name} = {holder}.__dict__.setdefault({key!r}, {place})", name, value)

    def _send_patches(self, owner: Any) -> None:
        self._snapshot.add(owner)
        self._send_new(self._patches.newly_reached(owner))

    def _send_new(self, patches: Iterable[Patch]) -> None:
        new = []
        for patch in patches:
            if (id(patch.owner), patch.name) not in self._patched:
                self._patched.add((id(patch.owner), patch.name))
                new.append(patch)
        for patch in new:
            try:
                self._send_patch(patch)
            except _NotYet:
                self._waiting.append(partial(self._send_patch, patch))

    def _send_patch(self, patch: Patch) -> None:
        """Written but not run, since the imported object here is the patched one."""
        value, label = patch.value, f"{patch.owner.__name__}.{patch.name}"
        if patch.is_undone:
            return
        owner = self._express(patch.owner, label)
        place = f"{owner}.{patch.name}"
        try:
            if value is ABSENT:
                statement = f"if {patch.name!r} in {owner}.__dict__:\n    del {place}"
            elif patch.in_place:
                statement = self._refill(place, value)
            else:
                statement = f"{place} = {self._express(value, label)}"
        except BadInput:
            if patch.certain:
                raise
        else:
            self._draft.parts.append(statement)
            self._sent_patches.append(label)

    def _name_for(self, value: Any, label: str, name: str | None) -> str:
        own = getattr(value, "__name__", "")
        if name and (label == own or not own.isidentifier()):
            return name
        own = own if own.isidentifier() else "function"
        # A definition that a later cell replaced leaves the plain name to the new one.
        return self._draft.name(own, value, skip_first=self._home.get(own, value) is not value)

    def _define(self, value: Any, name: str) -> str:
        key, lessons = id(value), self._lessons
        forms = forms_of(value, self._home)
        own = getattr(value, "__name__", name)
        if not forms:
            advice = f"If its file was edited, import it again. {values.USE_A_FILE}"
            raise BadInput(f"Cannot find the source of {own}. {advice}")
        if lessons.failed_forms[key] == len(forms):
            raise lessons.refusals[key]
        try:
            self._run_definition(value, name, forms[lessons.failed_forms[key]])
        except (BadInput, Unfaithful, _NotYet) as error:
            if isinstance(error, _NotYet) and error.needed is not value:
                raise
            if isinstance(error, BadInput):
                lessons.refusals[key] = error
            lessons.refusals.setdefault(key, cannot_send(own, f"cannot be made again as it now is ({error})"))
            lessons.failed_forms[key] += 1
            raise _StartAgain from None
        return name

    def _run_definition(self, value: Any, name: str, form: Form) -> None:
        self._pending.add(id(value))
        try:
            node, supplied = form.build(name, self._express)
            self._bind_names_in(node, form, supplied)
        finally:
            self._pending.remove(id(value))
        try:
            self._draft.run(form.text(node), node, form.statement.filename)
        finally:
            self._snapshot.restore(self._draft.namespace)
        twin = self._draft.namespace[name]
        self._remember(value, name, twin)
        self._reconcile(name, value, twin)

    def _bind_names_in(self, node: ast.stmt, form: Form, supplied: list[ast.expr]) -> None:
        """`supplied` are the parts of `node` that already use the bundle's names."""
        needed_at_once, variables = {}, {}
        with forms.without(supplied):
            for name, at_once in forms.outer_names(node).items():
                if found := form.look_up(name):
                    variables[name] = self._variable(name, *found)
                    needed_at_once[name] = at_once
            renamed = {name: each.name for name, each in variables.items() if each.name != name}
            for name in forms.clashes(node, renamed):
                raise BadInput(f"The name {name!r} means two things in this function's helpers. Rename one.")
            paths = [path for path in forms.dotted_names(node) if path[0] in variables]
            forms.rename(node.value if isinstance(node, ast.Assign) else node, renamed)
        self._twins.sent_cells |= {id(cell) for name, cell in form.cells.items() if name in variables}
        for name, variable in variables.items():
            if variable.value is globals:
                raise cannot_send(form.name, "calls globals(), so what it needs cannot be known")
            try:
                self._bind(variable)
            except _NotYet:
                if needed_at_once[name]:
                    raise
        reached = [each for first, *path in paths for each in statements.follow(variables[first].value, path)]
        for owner in [*reached, *statements.imported_by(node)]:
            self._send_patches(owner)

    def _reconcile(self, place: str, live: Any, twin: Any) -> None:
        """Sets and deletes the twin's attributes until they are the live object's."""
        if not (is_definition(live) and is_definition(twin)):
            self._reconcile_instance(place, live, twin)
            return
        now, made = attributes(live), attributes(twin)
        for name in [name for name in made if name not in now]:
            self._draft.run(f"del {place}.{name}")
        for name, value in now.items():
            # The rest is done once the bundle is whole.
            with suppress(_NotYet):
                if not self._adopt(f"{place}.{name}", value, attributes(twin).get(name, ABSENT)):
                    self._set(place, name, value, twin)
        if not self._twins.same_frame(live, twin):
            raise Unfaithful(f"{place} comes out with other code, bases or decorators")

    def _reconcile_instance(self, place: str, live: Any, twin: Any) -> None:
        now, made = values.instance_state(live), values.instance_state(twin)
        if now is None or made is None:
            raise Unfaithful(f"{place} comes out as a {type(twin).__name__}")
        for name, value in now.items():
            if not self._twins.same(value, made.get(name, ABSENT)):
                with suppress(_NotYet):
                    expression, base = self._express(value, f"{place}.{name}"), self._express(object, place)
                    # Not an assignment, which a frozen class refuses and a property would intercept.
                    if name in getattr(live, "__dict__", {}):
                        self._assign(f"{place}.__dict__[{name!r}]", expression, value)
                    else:
                        self._draft.run(f"{base}.__setattr__({place}, {name!r}, {expression})")
        for name in [name for name in made if name not in now]:
            self._draft.run(f"del {place}.__dict__[{name!r}]")

    def _adopt(self, place: str, live: Any, twin: Any) -> bool:
        """Keeps the member that the statement made, if it is or can be made the same as the live one."""
        if type(live) is type(twin) and isinstance(live, staticmethod | classmethod):
            inner = f"{place}.__func__" if isinstance(live, classmethod) else place
            return self._adopt(inner, live.__func__, twin.__func__)
        is_new = live is not twin and self._twins.are_free(live, twin)
        if is_new and _came_from_one_statement(live, twin):
            self._remember(live, place, twin)
            self._reconcile(place, live, twin)
            return True
        if not self._twins.same(live, twin):
            return False
        if is_new and (type(live) in (list, dict, set) or values.is_config(live)):
            self._remember(live, place, twin)
        return True

    def _set(self, owner: str, name: str, value: Any, twin: Any) -> None:
        place = f"{owner}.{name}"
        expression = self._express(value, place)
        if self._twins.same(value, attributes(twin).get(name, ABSENT)):
            return
        if name.isidentifier():
            self._assign(place, expression, value)
        else:
            self._draft.run(f"{self._express(setattr, place)}({owner}, {name!r}, {expression})")


def _came_from_one_statement(live: Any, twin: Any) -> bool:
    if isinstance(live, FunctionType) and isinstance(twin, FunctionType):
        return same_code(live, twin)
    are_classes = isinstance(live, type) and isinstance(twin, type)
    return are_classes and "." in twin.__qualname__ and live.__qualname__.endswith(twin.__qualname__)


def _aliased(start: str, own: str, name: str) -> str:
    return f"{start} {own}" if name == own else f"{start} {own} as {name}"
