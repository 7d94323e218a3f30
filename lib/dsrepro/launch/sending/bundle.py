"""Which statements make a function again as it now is, with all that it names?

`bundle` starts from the function's definition and follows every name in it. What the ranks can import becomes
an import, a plain value becomes an expression, and any other function or class is defined in its turn.

The source is not trusted to be right. Each statement is run in a scratch module as it is added, the twin that
it made is compared with the live object, and assignments close the gap. If they cannot, the attempt starts
again with that definition in a plainer form. When no form is left the function is refused, so the ranks never
silently run something else.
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

MOST_ROUNDS = 8
Gathered = TypeVar("Gathered")


def bundle(function: FunctionType) -> Code:
    """Source that defines `function` with all that it needs, or BadInput if there can be none."""
    home = inspect.unwrap(function).__globals__
    return _retry_until_whole(function.__name__, home, lambda attempt: attempt.gather_function(function))


def bundle_patches(patches: list[Patch], reached: list[Any]) -> tuple[str, list[str]]:
    """Source that repeats `patches` and those on the imported things `reached`, and the name of each."""
    if not (patches or reached):
        return "", []
    home = vars(sys.modules["__main__"])
    return _retry_until_whole("a patch", home, lambda attempt: attempt.gather_patches(patches, reached))


def _retry_until_whole(label: str, home: Namespace, gather: Callable[["_Bundle"], Gathered]) -> Gathered:
    """Calls `gather` on new bundles until one needs no new start. `home` is the caller's namespace."""
    lessons = _Lessons()
    while True:
        try:
            with suppress(_StartAgain):
                return gather(_Bundle(home, lessons))
        except (Unfaithful, RecursionError, _StillPending) as error:
            reason = f"names something that cannot be made again as it now is ({error})"
            raise cannot_send(label, reason) from None


class Unfaithful(Exception):
    """Running the source does not give what this process has."""


class _StillPending(Exception):
    """An expression needs an object that is still being defined."""

    def __init__(self, label: str, needed: Any) -> None:
        super().__init__(f"{label} holds itself")
        self.needed = needed


class _StartAgain(Exception):
    """This attempt has added to the lessons, and a new one must begin with them."""


@dataclass
class _Lessons:
    """What earlier attempts found out, by the id of the object."""

    failed_forms: Counter[int] = field(default_factory=Counter)
    """This counts the forms of a definition that have failed, and so is the index of the next to try."""
    refusals: dict[int, BadInput] = field(default_factory=dict)
    """This is the error to raise once all its forms have failed."""
    shared: dict[int, Any] = field(default_factory=dict)
    """These mutable values are in more than one place, and so need a name."""


@dataclass(frozen=True, eq=False)
class Variable:
    """A global or a closure's cell, under the name that it has in the source."""

    name: str
    value: Any
    label: str


class _Bundle:
    """One attempt at writing the source.

    A *place* is an expression that gives a twin in the scratch module, such as `Model.forward`. A *label* is
    what an error calls the value. `_express` is the centre: every other step calls it for the parts of a
    value.
    """

    def __init__(self, home: Namespace, lessons: _Lessons) -> None:
        self._home = home
        self._lessons = lessons
        self._draft = SourceDraft()
        self._twins = Twins()
        self._patches = Patches(self._home)
        self._variables: dict[object, Variable] = {}
        self._places: dict[int, tuple[Any, str]] = {}
        """By id, this has each live object that has a twin, and the twin's place."""
        self._pending: set[int] = set()
        """These are the ids of the objects that are being written, to notice one that holds itself."""
        self._written_out: dict[int, Any] = {}
        """By id, this has the mutable values that were written as expressions, to notice a second use."""
        self._waiting: list[Callable[[], None]] = []
        """These send the patches that needed something which was still pending."""
        self._patched: set[tuple[int, str]] = set()
        self._sent_patches: list[str] = []
        self._snapshot = Snapshot()

    def gather_function(self, function: FunctionType) -> Code:
        name = self._draft.name(function.__name__, function)
        self._define(function, name)
        return Code(name, self._settled_source())

    def gather_patches(self, patches: list[Patch], reached: list[Any]) -> tuple[str, list[str]]:
        self._send_new(patches)
        for owner in reached:
            self._send_patches(owner)
        source = self._settled_source()
        return source, self._sent_patches

    def _settled_source(self) -> str:
        """The source, once a round of `_settle` has had nothing to add."""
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
        """The bundle's variable for the global or closure cell that `slot` identifies."""
        if slot not in self._variables:
            # Two variables with one name can be one only if they stand for code, which nobody rebinds.
            meaning = value if callable(value) or isinstance(value, ModuleType) else object()
            wanted = "owner" if name == "__class__" else name
            self._variables[slot] = Variable(self._draft.name(wanted, meaning), value, name)
        return self._variables[slot]

    def _bind(self, variable: Variable) -> None:
        """Gives a variable its live value in the scratch module, unless it has that already."""
        name = variable.name
        value = variable.value
        namespace = self._draft.namespace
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
            raise _StillPending(label, value)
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
        """Gives a mutable value that is in two places a name, so that it stays one object."""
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
        """Makes an instance without calling `__init__`, and then sets its attributes."""
        if values.instance_state(value) is None:
            kind = type(value).__name__
            raise cannot_send(label, f"is a {kind}, or holds one, which cannot be sent to the ranks")
        # Defining the class may make this very instance, if the class holds it.
        cls = self._express(type(value), label)
        if id(value) in self._places:
            return self._places[id(value)][1]
        name = name or self._draft.name(f"a_{type(value).__name__.lower()}", value)
        self._draft.run(f"{name} = {self._express(object, label)}.__new__({cls})")
        self._remember(value, name, self._draft.namespace[name])
        self._reconcile(name, value, self._draft.namespace[name])
        return name

    def _refill(self, place: str, value: Any) -> str:
        """Statements that give the list, dict or set at `place` the contents of `value`, in place."""
        contents = values.expression(value, partial(self._express, label=place))
        if isinstance(value, list):
            return f"{place}[:] = {contents}"
        return f"{place}.clear()\n{place}.update({contents})"

    def _import(self, value: Any, name: str | None) -> str | None:
        """An expression for `value` if the ranks can import it, after adding the import and any patches on
        it.
        """
        draft = self._draft
        if isinstance(value, ModuleType):
            if not statements.can_import(value):
                raise cannot_send(name or value.__name__, "is a module that the ranks cannot import")
            name = name or draft.name(value.__name__.rpartition(".")[2], value)
            draft.add_import(_aliased("import", value.__name__, name), name, value)
        elif type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "memory_format"):
            imported_name = str(value).removeprefix("torch.")
            name = name or draft.name(imported_name, value)
            draft.add_import(_aliased("from torch import", imported_name, name), name, value)
        elif address := statements.address_of(value):
            module, path = address
            imported_name, *attribute_path = path
            if attribute_path:
                return ".".join(
                    [self._express(getattr(module, imported_name), imported_name), *attribute_path]
                )
            name = name or draft.name(imported_name, value)
            is_built_in = module is builtins and name == imported_name
            statement = (
                None if is_built_in else _aliased(f"from {module.__name__} import", imported_name, name)
            )
            draft.add_import(statement, name, value)
        else:
            return self._import_replaced(value)
        self._send_patches(value)
        return name

    def _import_replaced(self, value: Any) -> str | None:
        """An expression for a library's original function, where a patch has taken its place.

        The original is put aside in its module only once, as a rank may load several sources that patch it.
        """
        address = statements.claimed_address(value)
        if not address:
            return None
        module, path = address
        owner = statements.follow(module, path[:-1])[-1]
        self._send_patches(owner)
        if (id(owner), path[-1]) not in self._patched or statements.is_users(vars(module)):
            return None
        holder = self._express(module, path[-1])
        name = self._draft.name(f"original_{path[-1]}", value)
        key = f"_original_{'_'.join(path)}"
        place = ".".join([holder, *path])
        statement = f"{name} = {holder}.__dict__.setdefault({key!r}, {place})"
        return self._draft.add_import(statement, name, value)

    def _send_patches(self, owner: Any) -> None:
        self._snapshot.add(owner)
        self._send_new(self._patches.newly_reached(owner))

    def _send_new(self, patches: Iterable[Patch]) -> None:
        # All are marked before any is sent, since sending one can lead back to the others.
        new = []
        for patch in patches:
            if (id(patch.owner), patch.name) not in self._patched:
                self._patched.add((id(patch.owner), patch.name))
                new.append(patch)
        for patch in new:
            try:
                self._send_patch(patch)
            except _StillPending:
                self._waiting.append(partial(self._send_patch, patch))

    def _send_patch(self, patch: Patch) -> None:
        """Writes a patch's statement without running it, since the object here is already patched."""
        value = patch.value
        label = f"{patch.owner.__name__}.{patch.name}"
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
        """The name under which to define a function or class that the variable `name` holds."""
        own_name = getattr(value, "__name__", "")
        if name and (label == own_name or not own_name.isidentifier()):
            return name
        own_name = own_name if own_name.isidentifier() else "function"
        # A definition that a later cell replaced leaves the plain name to the new one.
        return self._draft.name(own_name, value, skip_first=self._home.get(own_name, value) is not value)

    def _define(self, value: Any, name: str) -> str:
        """Defines a function or class in the first of its forms that has not failed yet."""
        key = id(value)
        lessons = self._lessons
        candidates = forms_of(value, self._home)
        own_name = getattr(value, "__name__", name)
        if not candidates:
            advice = f"If its file was edited, import it again. {values.USE_A_FILE}"
            raise BadInput(f"Cannot find the source of {own_name}. {advice}")
        if lessons.failed_forms[key] == len(candidates):
            raise lessons.refusals[key]
        try:
            self._run_definition(value, name, candidates[lessons.failed_forms[key]])
        except (BadInput, Unfaithful, _StillPending) as error:
            # Waiting for another object is no fault of this form.
            if isinstance(error, _StillPending) and error.needed is not value:
                raise
            if isinstance(error, BadInput):
                lessons.refusals[key] = error
            lessons.refusals.setdefault(
                key, cannot_send(own_name, f"cannot be made again as it now is ({error})")
            )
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
            # The twin is compiled with the original's file name and lines, by which `same_code` knows it.
            self._draft.run(form.text(node), node, form.statement.filename)
        finally:
            self._snapshot.restore(self._draft.namespace)
        twin = self._draft.namespace[name]
        self._remember(value, name, twin)
        self._reconcile(name, value, twin)

    def _bind_names_in(self, node: ast.stmt, form: Form, supplied: list[ast.expr]) -> None:
        """Binds the outer names that `node` uses, and renames those that the bundle knows by another name.

        `supplied` are the parts of `node` that already use the bundle's names.
        """
        needed_at_once = {}
        variables = {}
        with forms.without(supplied):
            for name, at_once in forms.outer_names(node).items():
                if slot_and_value := form.look_up(name):
                    variables[name] = self._variable(name, *slot_and_value)
                    needed_at_once[name] = at_once
            renamed = {name: variable.name for name, variable in variables.items() if variable.name != name}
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
            except _StillPending:
                # A name that is used only when the function is called can wait for `_settle`.
                if needed_at_once[name]:
                    raise

        # A dotted name such as torch.nn.Linear may pass through modules and classes that have patches.
        reached = []
        for first, *path in paths:
            reached += statements.follow(variables[first].value, path)
        for owner in [*reached, *statements.imported_by(node)]:
            self._send_patches(owner)

    def _reconcile(self, place: str, live: Any, twin: Any) -> None:
        """Sets and deletes the twin's attributes until they are the live object's."""
        if not (is_definition(live) and is_definition(twin)):
            self._reconcile_instance(place, live, twin)
            return
        live_attributes = attributes(live)
        twin_attributes = attributes(twin)
        for name in [name for name in twin_attributes if name not in live_attributes]:
            self._draft.run(f"del {place}.{name}")
        for name, value in live_attributes.items():
            # The rest is done once the bundle is whole.
            with suppress(_StillPending):
                if not self._adopt(f"{place}.{name}", value, attributes(twin).get(name, ABSENT)):
                    self._set_attribute(place, name, value, twin)
        if not self._twins.same_frame(live, twin):
            raise Unfaithful(f"{place} comes out with other code, bases or decorators")

    def _reconcile_instance(self, place: str, live: Any, twin: Any) -> None:
        live_state = values.instance_state(live)
        twin_state = values.instance_state(twin)
        if live_state is None or twin_state is None:
            raise Unfaithful(f"{place} comes out as a {type(twin).__name__}")
        for name, value in live_state.items():
            if not self._twins.same(value, twin_state.get(name, ABSENT)):
                with suppress(_StillPending):
                    expression = self._express(value, f"{place}.{name}")
                    base = self._express(object, place)
                    # A frozen class would refuse a plain assignment, and a property would intercept it.
                    if name in getattr(live, "__dict__", {}):
                        self._assign(f"{place}.__dict__[{name!r}]", expression, value)
                    else:
                        self._draft.run(f"{base}.__setattr__({place}, {name!r}, {expression})")
        for name in [name for name in twin_state if name not in live_state]:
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

    def _set_attribute(self, owner: str, name: str, value: Any, twin: Any) -> None:
        place = f"{owner}.{name}"
        expression = self._express(value, place)
        # Writing the expression may have run statements that set this attribute too.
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


def _aliased(start: str, imported_name: str, name: str) -> str:
    return f"{start} {imported_name}" if name == imported_name else f"{start} {imported_name} as {name}"


class SourceDraft:
    """The source written so far, the names that it uses, and the scratch module that running it has made."""

    def __init__(self) -> None:
        self.imports: list[str] = []
        self.parts: list[str] = []
        # Dataclasses look their module up, so it must be one that exists.
        self.namespace: dict[str, Any] = {"__name__": "__main__"}
        self._meanings: dict[str, Any] = {}

    def name(self, wanted: str, meaning: Any, skip_first: bool = False) -> str:
        """Reserves a name for `meaning`: `wanted`, or `wanted_2` and so on if that means something else."""
        numbered = (f"{wanted}_{number}" for number in itertools.count(2))
        candidates = itertools.chain([] if skip_first else [wanted], numbered)
        # A free name is claimed by `setdefault`, and one that already has this meaning is used again.
        return next(name for name in candidates if self._meanings.setdefault(name, meaning) is meaning)

    def add_import(self, statement: str | None, name: str, value: Any) -> str:
        """Binds `name` to the live value without running `statement`, which is None for a built-in."""
        if name not in self.namespace:
            self.namespace[name] = value
            if statement:
                self.imports.append(statement)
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


class Snapshot:
    """Imported things as they were, since a decorator that is run again may register or patch again."""

    def __init__(self) -> None:
        self._members: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._contents: list[tuple[Any, Any]] = []

    def add(self, owner: Any) -> None:
        if id(owner) in self._members:
            return
        module = module_of(owner)
        if not module:
            return
        members = dict(vars(owner)) if isinstance(owner, type | ModuleType) else {}
        self._members[id(owner)] = owner, members
        if is_users(vars(module)):
            held = [member for name, member in members.items() if not name.startswith("__")]
            self._contents += [
                (member, member.copy()) for member in held if type(member) in (list, dict, set)
            ]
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
            if isinstance(container, list):
                container.extend(before)
            else:
                container.update(before)
