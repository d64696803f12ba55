"""Makes one random change to a function's syntax tree. The result is still Python."""

import ast
import copy

import pypto_ops.language as pl

ODD_VALUES = [
    *("0", "-1", "1", "3", "17", "4096", "2**31", "2**63", "-(2**70)", "0.5", "1e40", "True"),
    *("None", "'text'", "[]", "[1]", "[-1, -1]", "[1, 2, 3]", "()", "{}", "...", "[[0]]"),
    *("pl.DT_FP16", "pl.DT_INT8", "pl.DT_BOOL", "pl.NZ", "pl.MemorySpace.Acc", "pl.PipeType.M"),
    *("pl.get_block_idx()", "pl.get_block_idx() / 3", "pl.get_block_idx() > 0", "pl", "pl.add"),
    *("pl.range(2)", "[pl.get_block_idx(), 1]", "float('nan')", "lambda: 0"),
]
WRAPPERS = ["-_", "not _", "_[0]", "_[0, 0]", "_[1:]", "_()", "[_]", "_.shape", "_ + 1", "len(_)"]
OPERATORS = [ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.LShift]
CALLS = [name for name in dir(pl) if name[0].islower() and callable(getattr(pl, name))]


def parse(text):
    return ast.parse(text, mode="eval").body


def other_expression(node, others, rng):
    kind = rng.randrange(5)
    if kind == 0:
        return copy.deepcopy(rng.choice(others))
    if kind == 1:
        return parse(rng.choice(WRAPPERS).replace("_", f"({ast.unparse(node)})"))
    if kind == 2 and isinstance(node, ast.BinOp):
        return ast.BinOp(node.left, rng.choice(OPERATORS)(), node.right)
    if kind in (2, 3) and isinstance(node, ast.Call):
        args = rng.sample(node.args, len(node.args))[: rng.choice([None, -1])]
        if rng.random() < 0.5:
            return ast.Call(node.func, args, node.keywords)
        return ast.Call(parse(f"pl.{rng.choice(CALLS)}"), node.args, [])
    return parse(rng.choice(ODD_VALUES))


def other_statement(node, others, rng):
    text = rng.choice(["pass", "return", "return 1", "break", "continue", "", "if"])
    if text == "if":
        return ast.If(parse("pl.get_block_idx() > 0"), [node], [])
    return ast.parse(text).body[0] if text else copy.deepcopy(rng.choice(others))


def mutated(function, rng):
    """A changed copy of a FunctionDef, and the change in words."""
    while True:
        tree = copy.deepcopy(function)
        nodes = [node for statement in tree.body for node in ast.walk(statement)]
        statements = [node for node in nodes if isinstance(node, ast.stmt)]
        values = [node for node in nodes if is_value(node)]
        if values and rng.random() < 0.85:
            new = other_expression(old := rng.choice(values), values, rng)
        else:
            new = other_statement(old := rng.choice(statements), statements, rng)
        change = f"line {old.lineno - 1}: {ast.unparse(old)} -> {ast.unparse(new)}"
        new = copy.deepcopy(new)
        for node in ast.walk(new):
            ast.copy_location(node, old)
        Replacer(old, new).visit(tree)
        try:
            compile(ast.unparse(tree), "mutant", "exec")
        except (SyntaxError, ValueError):
            continue
        return tree, f"{function.name}, {change}"


def is_value(node):
    is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
    is_part = isinstance(node, ast.Slice | ast.Starred | ast.FormattedValue)
    return isinstance(node, ast.expr) and is_read and not is_part and ast.unparse(node) != "pl"


class Replacer(ast.NodeTransformer):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def visit(self, node):
        return self.new if node is self.old else self.generic_visit(node)
