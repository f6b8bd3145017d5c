"""Every entry of the rule table between moves, at each opset where its schema changes.

Each example is tried in a few layouts and sizes. `UNTRANSPOSE_TRIALS=100 pytest` tries that many more of each.
"""

import os
import zlib

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import untranspose
from untranspose.errors import BadInputError
from untranspose.layout.rules import GROUP_RULES, NEWEST_OPSET, RULES
from untranspose.ops.axes import PINNED
from untranspose.ops.traits import ELEMENTWISE, MEASURES, VIEWS

from rule_examples import EXAMPLES
from rule_models import REFUSALS, SIZES, Instance, applies, letters_of, splittable
from support import assert_same, ops, parse, run
from versions import IS_NEWEST, needs_newest, runs_opset
from wrapping import moves_in

FIRST_OPSET = 9
MORE_TRIALS = int(os.environ.get("UNTRANSPOSE_TRIALS", "0"))
SCHEMAS = [schema for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain]
CONTROL_FLOW = {"If", "Loop", "Scan"}  # in test_rules_forms.py
# Schemas that onnxruntime has no kernel for, so that nothing can be checked.
NO_KERNEL = {("GlobalLpPool", 22), *((op, 28) for op in ("DequantizeLinear", "QuantizeLinear", "SwiGLU"))}


def opsets_of(op):
    """From the first opset on, those in which the operator's schema is a new one."""
    if "::" in op:
        return [18]
    versions = sorted({max(schema.since_version, FIRST_OPSET) for schema in SCHEMAS if schema.name == op})
    known = [opset for opset in versions if opset <= NEWEST_OPSET and (IS_NEWEST or runs_opset(opset))]
    if not known and not IS_NEWEST:
        pytest.skip(f"needs an onnx and an onnxruntime that have {op}")
    return [opset for opset in known if not onnx.defs.get_schema(op, opset).deprecated]


@needs_newest
def test_every_standard_operator_has_a_rule_or_is_pinned():
    assert onnx.__version__.startswith("1.24.")
    standard = {schema.name for schema in SCHEMAS if schema.since_version <= NEWEST_OPSET}
    handled = {op for op in (*RULES, *GROUP_RULES, *VIEWS, *MEASURES) if "::" not in op}
    assert standard - handled == set(PINNED)
    assert handled <= standard


@needs_newest
def test_the_newest_opset_is_the_newest_that_onnxruntime_runs():
    text, feed = "g (float[1] x) => (float[1] y) { y = Neg(x) }", {"x": np.ones(1, np.float32)}
    assert run(parse(text, NEWEST_OPSET), feed)[0] == -1
    with pytest.raises(REFUSALS):
        run(parse(text, NEWEST_OPSET + 1), feed)


def between_transposes(line, opset):
    body = f"t = Transpose<perm=[0,2,3,1]>(x)  u = {line}  y = Transpose<perm=[0,3,1,2]>(u)"
    return parse(f"g (float[2,3,4,5] x) => (float[2,3,4,5] y) {{ {body} }}", opset)


@pytest.mark.parametrize(
    ("line", "opset", "transposes"),
    [
        ("MeanVarianceNormalization(t)", NEWEST_OPSET, 0),
        ("MeanVarianceNormalization(t)", NEWEST_OPSET + 1, 2),  # it changes there
        ("Relu(t)", NEWEST_OPSET + 1, 0),  # it does not
        ("Relu(t)", onnx.defs.onnx_opset_version() + 1, 2),  # nobody knows
        ("Gelu(t)", 19, 2),  # it does not exist yet
    ],
)
@needs_newest
def test_a_schema_newer_than_its_rule_is_pinned(line, opset, transposes):
    assert moves_in(untranspose.optimize(between_transposes(line, opset), verify=False).model) == transposes


def some_layout(example, rng, is_split, may_split=None):
    letters = list(letters_of(example))
    if is_split and (choices := letters if may_split is None else may_split):
        letters.append(rng.choice(choices).upper())
    return "".join(rng.permutation(letters))


def trials(op, example, rng):
    """Layouts with whether they are free, sizes, and whether the parameters are computed."""
    count = (1 if op in ELEMENTWISE else 2) + MORE_TRIALS
    free = example.free * -(-count // max(len(example.free), 1))
    start = rng.integers(len(SIZES))
    for index, layout in enumerate(free):
        if layout.startswith("*"):
            layout = some_layout(example, rng, layout == "**" and rng.random() < 0.5, splittable(example))
        is_computed = rng.random() < 0.25
        yield layout, example.computed or not is_computed, SIZES[(start + index) % len(SIZES)], is_computed
    for _ in range(count - 1):
        yield some_layout(example, rng, rng.random() < 0.4), False, rng.choice(SIZES), rng.random() < 0.3


def runs(model, feed, optimized=False):
    try:
        run(model, feed, optimized)
    except REFUSALS:
        return False
    return True


def check(op, example, opset, rng):
    for layout, is_free, sizes, is_computed in trials(op, example, rng):
        model, feed = Instance(op, example, opset, layout, sizes, is_computed, rng).wrapped()
        is_free &= (example.becomes, sizes) != ("Conv", "symbols")  # a Conv would refuse a side of 0
        try:
            shapes = {name: data.shape for name, data in feed.items() if data.ndim}  # too small for time to count
            scalars = {name: () for name in feed if name not in shapes}
            options = {"target": example.target, "test_input_shape": shapes, "input_shape": scalars}
            result = untranspose.optimize(model, verify=False, **options).model
            assert_same(model, result, feed)
            assert runs(result, feed, optimized=True) or not runs(model, feed, optimized=True)
            assert not (is_free and moves_in(result))
            assert not (is_free and example.becomes and sizes != "units") or example.becomes in ops(result)
        except Exception:
            print(f"in layout {layout}:\n{onnx.printer.to_text(model)}")
            raise


@pytest.mark.parametrize("op", sorted({*RULES, *GROUP_RULES} - CONTROL_FLOW))
def test_moves_pass_through(op):
    rng = np.random.default_rng(zlib.crc32(op.encode()))
    assert opsets_of(op)
    for opset in opsets_of(op):
        examples = [example for example in EXAMPLES[op] if applies(op, example, opset)]
        assert examples, f"{op} has no example for opset {opset}"
        for example in examples if (op, opset) not in NO_KERNEL else ():
            check(op, example, opset, rng)


@pytest.mark.parametrize(("op", "opset"), sorted(NO_KERNEL))
@needs_newest
def test_what_is_left_unchecked_has_no_kernel(op, opset):
    example, rng = EXAMPLES[op][0], np.random.default_rng(0)
    with pytest.raises(REFUSALS, match="NOT_IMPLEMENTED"):
        Instance(op, example, opset, letters_of(example), "distinct", False, rng).wrapped()


def damage(model, node, rng):
    """Make one mistake in a node: an input, an output or an attribute gone, or in the wrong shape."""
    mistake, position = rng.integers(6), rng.integers(len(node.input))
    if mistake == 0:
        del node.input[position:]
    elif mistake == 1:
        node.input[position] = ""
    elif mistake == 2:
        node.output.append(rng.choice(["", "extra"]))
    elif mistake == 3 or not node.attribute:
        node.input[position] = "odd"
        data = rng.integers(-5, 6, rng.integers(0, 4, rng.integers(3)))
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(data), "odd"))
    else:
        attribute = node.attribute[rng.integers(len(node.attribute))]
        if mistake == 4:
            node.attribute.remove(attribute)
        elif attribute.type == attribute.INT:
            attribute.i = rng.integers(-9, 10)
        elif attribute.type == attribute.INTS:
            attribute.ints[:] = rng.integers(-5, 6, rng.integers(6)).tolist()
        elif attribute.type == attribute.FLOATS:
            del attribute.floats[rng.integers(4) :]


@pytest.mark.parametrize("op", sorted({*RULES, *GROUP_RULES} - CONTROL_FLOW - ELEMENTWISE | {"Add", "Relu"}))
def test_a_damaged_node_crashes_no_rule(op):
    """Nothing is run, since such a node can crash onnxruntime itself."""
    rng = np.random.default_rng(zlib.crc32(op.encode()))
    pairs = [(each, opset) for opset in opsets_of(op) for each in EXAMPLES[op] if applies(op, each, opset)]
    for index in rng.integers(len(pairs), size=3 + MORE_TRIALS):
        example, opset = pairs[index]
        if (op, opset) in NO_KERNEL:
            continue
        model, _ = Instance(op, example, opset, some_layout(example, rng, False), "cube", False, rng).wrapped()
        damage(model, next(node for node in model.graph.node if "out0" in node.output), rng)
        try:
            result = untranspose.optimize(model, verify=False).model
        except BadInputError:
            continue
        assert [value.name for value in result.graph.output] == [value.name for value in model.graph.output]


@needs_newest
def test_every_example_is_used():
    for op, examples in EXAMPLES.items():
        assert all(any(applies(op, example, opset) for opset in opsets_of(op)) for example in examples), op
