"""Follow the blocks through a module's forward method, by reading its source. It runs nothing, and needs no inputs.

It reports only what it is sure of. Whatever it cannot follow is left for `verify`.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from ...transport.torch_internals import child_dict
from ...transport.transformers_internals import RECOMPUTE

_ABOUT_A_TENSOR = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "requires_grad", "is_cuda"}
_ONLY_LOOK = {"isinstance", "hasattr", "len", "type", "print", "sqrt", "float", "finfo"}
_TAKE_A_FORM = ("to", "type_as", "view_as", "reshape_as", "expand_as")
_CALL_THEIR_FIRST = ("map", "checkpoint", RECOMPUTE)
_DEEPEST = 4  # methods that call methods


@dataclass(frozen=True)
class Value:
    """What an expression is known to be, or to be made from. Everything goes by its name within the model."""

    thing: Any = None  # a module, its config, a method or an inner function
    path: str = ""
    columns: frozenset[str] = frozenset()  # it is a block of these layers' outputs
    numbers: frozenset[tuple[str, int]] = frozenset()  # whole-number attributes
    weights: frozenset[str] = frozenset()  # parameters that were read, or that have acted on blocks
    from_the_input: bool = False


def join(values: Iterable[Value]) -> Value:
    values = list(values)
    joined = Value(
        columns=frozenset().union(*(value.columns for value in values)),
        numbers=frozenset().union(*(value.numbers for value in values)),
        weights=frozenset().union(*(value.weights for value in values)),
        from_the_input=any(value.from_the_input for value in values),
    )
    # Weights that have acted on a whole activation are ordinary ones.
    return replace(joined, weights=frozenset()) if joined.from_the_input and not joined.columns else joined


@dataclass
class Reading:
    """One reading of one module's code. Subclasses say what its children do, and what to make of each operation."""

    unreadable: list[str] = field(default_factory=list)
    _depth: int = 0

    def call_child(self, child: Value, given: Value) -> Value:
        raise NotImplementedError

    def operate(self, name: str, operands: Sequence[Value]) -> None:
        raise NotImplementedError

    def scale_by(self, number: Value, divided: Value | None = None) -> None:
        """`number` is raised to a power; or it divides `divided`."""
        raise NotImplementedError

    def index(self, value: Value) -> None:
        """`value` is indexed or sliced."""

    def call_method(self, owner: Value, name: str, given: Mapping[int | str, Value], skip: int = 0) -> Value:
        """skip: how many of the method's definitions `super()` has passed."""
        definitions = [vars(cls)[name] for cls in type(owner.thing).__mro__ if name in vars(cls)]
        function = inspect.unwrap(definitions[skip]) if skip < len(definitions) else None
        if not inspect.isfunction(function) or self._depth >= _DEEPEST:
            return Value()
        tree = parse(function)
        if tree is None:
            self.unreadable.append(function.__qualname__)
            return Value()
        own, *parameters = (argument.arg for argument in (*tree.args.posonlyargs, *tree.args.args))
        names = {own: owner}
        for position, parameter in enumerate(parameters):
            by_name = given.get(parameter, given.get("*", Value()))
            names[parameter] = given.get(position, by_name)
        self._depth += 1
        frame = _Frame(self, names, functools.partial(self.call_method, owner, name, skip=skip + 1))
        frame.run(tree.body)
        self._depth -= 1
        return frame.returned[0] if len(frame.returned) == 1 else join(frame.returned)


@functools.lru_cache(maxsize=512)
def parse(function: Callable[..., Any]) -> ast.FunctionDef | None:
    try:
        # Under a line of its own, a method parses however it is indented.
        tree = ast.parse("if True:\n" + textwrap.indent(inspect.getsource(function), " "))
    except (OSError, SyntaxError):
        return None
    found = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return next((node for node in found if node.args.args or node.args.posonlyargs), None)


class _Frame:
    """The local names of one call."""

    def __init__(self, reading: Reading, names: dict[str, Value], call_super: Callable[..., Value]) -> None:
        self.reading = reading
        self.names = names
        self.call_super = call_super
        self.returned: list[Value] = []

    def run(self, statements: Iterable[ast.AST]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets, value):
                    for target in targets:
                        self.assign(target, value)
                case ast.AnnAssign(target, _, value) if value:
                    self.assign(target, value)
                case ast.AugAssign(target, operator, value):
                    self.assign(target, ast.BinOp(target, operator, value))
                case ast.Return(value) if value:
                    self.returned.append(self.value(value))
                case ast.FunctionDef(name):
                    self.names[name] = Value(statement)
                case ast.Expr(value):
                    self.value(value)
                case ast.If(test, body, orelse):
                    self.branch(test, body, orelse)
                case ast.For(target, iterable, body):
                    for item in self.items(iterable):
                        self.bind(target, item)
                        self.run(body)
                case ast.With(body=body) | ast.While(body=body) | ast.Try(body=body):
                    self.run(body)

    def branch(self, test: ast.expr, body: list[ast.stmt], orelse: list[ast.stmt]) -> None:
        outcome = self.settled(test)
        if outcome is not None:
            self.run(body if outcome else orelse)
            return
        before = dict(self.names)
        self.run(body)
        taken = self.names
        self.names = before
        self.run(orelse)
        for name, value in taken.items():
            other = self.names.get(name, value)
            self.names[name] = value if other is value or value.thing is not None else join([value, other])

    def settled(self, test: ast.expr) -> bool | None:
        """The outcome of a test of the module's settings alone, such as `self.config.slow_but_exact`."""
        for node in ast.walk(test):
            if isinstance(node, ast.Call) or getattr(node, "attr", "") == "training":
                return None
        things = {name: value.thing for name, value in self.names.items() if value.thing is not None}
        try:
            return bool(eval(compile(ast.Expression(test), "<test>", "eval"), {"__builtins__": {}}, things))
        except Exception:  # it depends on an input
            return None

    def assign(self, target: ast.expr, value: ast.expr) -> None:
        if (
            isinstance(target, ast.Tuple)
            and isinstance(value, ast.Tuple)
            and len(target.elts) == len(value.elts)
        ):
            for one, result in zip(target.elts, [self.value(each) for each in value.elts]):
                self.bind(one, result)
        else:
            self.bind(target, self.value(value))

    def bind(self, target: ast.expr, value: Value | list[Value]) -> None:
        if isinstance(target, ast.Tuple):
            for i, part in enumerate(target.elts):
                self.bind(part, value[min(i, len(value) - 1)] if isinstance(value, list) else value)
        elif isinstance(target, ast.Name):
            self.names[target.id] = join(value) if isinstance(value, list) else value

    def items(self, iterable: ast.expr) -> Sequence[Value | list[Value]]:
        match iterable:
            case ast.Tuple(items) | ast.List(items):
                return [self.value(item) for item in items]
            case ast.Call(ast.Name("enumerate"), [inner]):
                return self.items(inner)
            case ast.Call(ast.Name("zip"), columns):
                return [[_one(item) for item in row] for row in zip(*map(self.items, columns))]
        whole = self.value(iterable)
        if isinstance(whole.thing, nn.Sequential | nn.ModuleList):
            return [_member(whole, name) for name in child_dict(whole.thing)]
        return [whole]

    def value(self, node: ast.AST) -> Value:
        match node:
            case ast.Name(name):
                return self.names.get(name, Value())
            case ast.Attribute(base, name):
                return _member(self.value(base), name)
            case ast.Subscript(base, index):
                indexed = self.value(base)
                self.reading.index(indexed)
                return _item(indexed, index)
            case ast.Call():
                return self.call(node)
            case ast.BinOp(left, operator, right):
                return self.arithmetic(self.value(left), operator, self.value(right))
            case ast.IfExp(test, body, orelse):
                outcome = self.settled(test)
                if outcome is None:
                    return join([self.value(body), self.value(orelse)])
                return self.value(body if outcome else orelse)
            case ast.ListComp(element, [loop]) | ast.GeneratorExp(element, [loop]):
                results = []
                for item in self.items(loop.iter):
                    self.bind(loop.target, item)
                    results.append(self.value(element))
                return join(results)
            case ast.Lambda():
                return Value(node)
            case ast.Tuple() | ast.List() | ast.Dict() | ast.Starred() | ast.UnaryOp():
                return join(map(self.value, ast.iter_child_nodes(node)))
        return Value()

    def arithmetic(self, left: Value, operator: ast.operator, right: Value) -> Value:
        if isinstance(operator, ast.Pow):
            self.reading.scale_by(left)
        if isinstance(operator, ast.Div | ast.FloorDiv):
            self.reading.scale_by(right, left)
        if isinstance(operator, ast.Div | ast.Pow) or (isinstance(operator, ast.FloorDiv) and right.numbers):
            # A scale, or the size of one head: these are the same for a block.
            left = replace(left, numbers=frozenset())
            right = replace(right, numbers=frozenset())
        return self.operation("", [left, right])

    def operation(self, name: str, operands: Sequence[Value]) -> Value:
        self.reading.operate(name, operands)
        result = join(operands)
        return replace(result, numbers=frozenset()) if result.columns or result.from_the_input else result

    def call(self, node: ast.Call) -> Value:
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        given: dict[int | str, Value] = dict(enumerate(map(self.value, node.args)))
        given |= {keyword.arg or "**": self.value(keyword.value) for keyword in node.keywords}
        match node.func:
            case ast.Attribute(ast.Call(ast.Name("super")), "forward"):
                return self.call_super(given)
        callee = self.value(node.func)
        if name in _CALL_THEIR_FIRST and node.args:
            callee = given.pop(0)
            given = {key - 1 if isinstance(key, int) else key: value for key, value in given.items()}
        if isinstance(callee.thing, nn.Module):
            return self.reading.call_child(callee, join(given.values()))
        if inspect.ismethod(callee.thing):
            return self.reading.call_method(
                Value(callee.thing.__self__, callee.path), callee.thing.__name__, given
            )
        if isinstance(callee.thing, ast.Lambda | ast.FunctionDef):
            return self.call_inner(callee.thing, given)
        if name == "sqrt":
            self.reading.scale_by(join(given.values()))
        if name in _ONLY_LOOK | _ABOUT_A_TENSOR or name.endswith("_like") or "_fwd_" in name:
            return Value()  # after one of lablib's patterns, the code knows what it is doing
        if name in _TAKE_A_FORM:
            return callee
        return self.operation(
            name, list(given.values()) if name.startswith("new_") else [callee, *given.values()]
        )

    def call_inner(self, function: ast.Lambda | ast.FunctionDef, given: Mapping[int | str, Value]) -> Value:
        names = {name: value for name, value in self.names.items() if value.thing is not function}
        for position, argument in enumerate(function.args.args):
            names[argument.arg] = given.get(position, given.get(argument.arg, Value()))
        frame = _Frame(self.reading, names, self.call_super)
        frame.run([ast.Return(function.body)] if isinstance(function, ast.Lambda) else function.body)
        return join(frame.returned)


def _one(item: Value | list[Value]) -> Value:
    return join(item) if isinstance(item, list) else item


def _member(base: Value, name: str) -> Value:
    if base.thing is None:
        return Value() if name in _ABOUT_A_TENSOR else base
    member = base.thing.get(name) if isinstance(base.thing, dict) else getattr(base.thing, name, None)
    path = f"{base.path}.{name}".removeprefix(".")
    if inspect.ismethod(member) and isinstance(member.__self__, nn.Module):
        return base if name == "forward" else Value(member, base.path)
    if isinstance(member, Tensor):
        own = isinstance(member, nn.Parameter) and isinstance(base.thing, nn.Module)
        return Value(weights=frozenset([path] if own else []))
    if type(member) is int:
        return Value(path=path, numbers=frozenset([(path, member)]))
    holds_settings = isinstance(member, dict) or (hasattr(member, "__dict__") and not callable(member))
    return Value(member, path) if isinstance(member, nn.Module) or holds_settings else Value()


def _item(base: Value, index: ast.expr) -> Value:
    if isinstance(base.thing, dict):
        return _member(base, str(getattr(index, "value", "")))
    if not isinstance(base.thing, nn.Module) or isinstance(index, ast.Slice):
        return base
    children = list(child_dict(base.thing))
    try:
        key = ast.literal_eval(index)
        return _member(base, children[key] if isinstance(key, int) else key)
    except (ValueError, IndexError):  # any of them
        return _member(base, children[0]) if children else Value()
