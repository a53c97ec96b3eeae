"""Wrong answers by the hundred: a solution with one small change."""

import ast
import copy
from pathlib import Path

OPERATORS = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult, ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv, ast.BitAnd: ast.BitOr, ast.BitOr: ast.BitAnd,
}  # fmt: skip
COMPARISONS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq}
NAMES = {"min": "max", "max": "min", "amax": "amin", "ceil": "floor", "round": "int", "int": "round"}


def changed(node, **fields):
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def without(items, index):
    return items[:index] + items[index + 1 :]


def variants(node):
    """What a slip could put in this node's place."""
    match node:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            yield ast.Constant(value + 1)
            if value > 0:
                yield ast.Constant(value - 1)
        case ast.Constant(value="max"):
            yield ast.Constant("sum")
        case ast.BinOp(op=op) if type(op) in OPERATORS:
            yield changed(node, op=OPERATORS[type(op)]())
            yield node.left
        case ast.Compare(ops=[op]) if type(op) in COMPARISONS:
            yield changed(node, ops=[COMPARISONS[type(op)]()])
        case ast.Name(id=name) if name in NAMES:
            yield changed(node, id=NAMES[name])
        case ast.Attribute(attr=name) if name in NAMES:
            yield changed(node, attr=NAMES[name])
        case ast.Call(func=ast.Attribute(value=ast.Name(id="comm" | "patterns"))):  # a forgotten message
            yield node.args[0]
        case ast.Call(func=ast.Attribute(value=tensor), args=[], keywords=[]):  # a forgotten .sqrt()
            yield tensor
        case ast.Dict(keys=keys, values=values):
            for index in range(len(keys)):
                yield changed(node, keys=without(keys, index), values=without(values, index))
        case ast.AugAssign(op=op):
            yield changed(node, op=OPERATORS[type(op)]())
            yield ast.Pass()
        case ast.If(body=body):
            yield changed(node, test=ast.Constant(True), body=body)
            yield ast.Pass()
        case ast.Assign() | ast.Expr() | ast.For():
            yield ast.Pass()


class Replace(ast.NodeTransformer):
    """In a copy, since the tree serves every mutant."""

    def __init__(self, old, new):
        self.old = old
        self.new = new

    def visit(self, node):
        if node is self.old:
            return self.new
        lists = {name: list(value) for name, value in ast.iter_fields(node) if isinstance(value, list)}
        return self.generic_visit(changed(node, **lists))


def mutants(path, name, names):
    """Of the function `name` in the file, whose globals are `names`. Yields each change in words, and the mutant."""
    (function,) = [
        node for node in ast.parse(Path(path).read_text()).body if getattr(node, "name", "") == name
    ]
    for parent in ast.walk(function):
        for node in ast.iter_child_nodes(parent):
            for variant in variants(node):
                replace = Replace(node, variant)
                is_small = isinstance(node, ast.Constant | ast.Name | ast.Attribute)
                shown = parent if is_small else node
                before, after = (ast.unparse(x).partition("\n")[0] for x in (shown, replace.visit(shown)))
                scope = dict(names)
                exec(compile(ast.unparse(replace.visit(function)), "<mutant>", "exec"), scope)
                yield f"{before} -> {after}", scope[name]
