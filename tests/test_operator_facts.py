"""Facts about operators stand in `untranspose.ops`, and nowhere else."""

import ast
from pathlib import Path

import pytest

import untranspose
from untranspose.ops.schemas import standard_operators

SOURCE = Path(untranspose.__file__).parent
OPERATORS = set(standard_operators())
ALLOWED = {"ir/save.py": {"_READ_BY_INFERENCE"}}  # `ops` builds on `ir`, which so cannot import it
PATTERNS = "rewrite/idioms/kept.py"  # its lists of operators are paths through a graph


def operators_in(tree):
    """The names in literals, but for those that a pattern spells or that key a table of code."""
    if isinstance(tree, ast.Constant):
        words = set(tree.value.split()) if isinstance(tree.value, str) else set()
        return words if words <= OPERATORS else set()
    if isinstance(tree, ast.Call):
        callee = ast.unparse(tree.func)
        if callee not in ("names", "frozenset", "set", "dict.fromkeys") and not callee.endswith(".split"):
            return set()
        if callee == "dict.fromkeys" and is_code(tree.args[-1]):
            return set()
    if isinstance(tree, ast.Dict):
        kept = [
            part
            for key, value in zip(tree.keys, tree.values, strict=True)
            if not (key and is_code(value))
            for part in (key, value)
            if part
        ]
        return set().union(*map(operators_in, kept))
    return set().union(*map(operators_in, ast.iter_child_nodes(tree)))


def is_code(value):
    return isinstance(value, ast.Lambda | ast.Name | ast.Attribute | ast.Call)


def tables_in(text):
    assignments = (each for each in ast.parse(text).body if isinstance(each, ast.Assign | ast.AnnAssign) and each.value)
    return {
        ast.unparse(each.targets[0] if isinstance(each, ast.Assign) else each.target)
        for each in assignments
        if len(operators_in(each.value)) >= 3
    }


@pytest.mark.parametrize(
    ("value", "is_table"),
    [
        ('("Add", "Sub", "Mul")', True),
        ('VIEWS | names("Add Sub Mul")', True),
        ('"Add Sub Mul".split()', True),
        ('{**dict.fromkeys(["Add", "Sub"], 0), "Mul": 1}', True),
        ('{("Pad", 1), ("Tile", 1), ("Expand", 1)}', True),
        ('("Add", "Sub")', False),
        ('op("Add", "Sub", "Mul")("x", "y")', False),
        ('{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}', False),
    ],
)
def test_what_counts_as_a_table(value, is_table):
    assert bool(tables_in(f"TABLE = {value}")) == is_table


def test_no_table_of_operators_stands_outside_ops():
    paths = (path.relative_to(SOURCE) for path in SOURCE.rglob("*.py"))
    found = {path.as_posix(): tables_in((SOURCE / path).read_text()) for path in paths if path.parts[0] != "ops"}
    del found[PATTERNS]
    assert {path: tables for path, tables in found.items() if tables} == ALLOWED
