import numpy as np
import onnx
import pytest

from untranspose.ir import check, load, to_proto
from untranspose.passes.base import Context
from untranspose.passes.canonicalize.inline_functions import InlineFunctions
from untranspose.shapes import infer_shapes

from support import assert_same, ops, parse

HEADER = '<ir_version: 10, opset_import: ["" : 18, "lab" : 1]>'


def function(text, opset=18):
    return f'<domain: "lab", opset_import: ["" : {opset}, "lab" : 1]> {text}'


GATE = function("Gate (u) => (v) { [squash] s = Sigmoid(u) v = Mul(u, s) }")
TURN = function("Turn (u) => (v) { v = Transpose(u) }")


def build(body, *functions, outputs="float[?,?] y"):
    return parse(f"{HEADER} g (bool c, float[2,3] x) => ({outputs}) {{ {body} }} {' '.join(functions)}")


def inline(original):
    model = load(original)
    infer_shapes(model)
    InlineFunctions().run(model, Context())
    check(model)
    return to_proto(model)


def inline_and_compare(original):
    result = inline(original)
    onnx.checker.check_model(result)
    assert_same(original, result)
    assert result.graph.output == original.graph.output
    assert inline(result) == result
    return result


def test_calls_that_a_transpose_reaches_are_inlined_and_the_rest_stay():
    body = """far = lab.Gate(x)  d = lab.Opaque(far)
              a = lab.Gate(d)  t = Transpose(a)  r = Relu(t)  b = lab.Gate(r)  y = lab.Gate(b)"""
    result = inline(build(body, GATE))
    assert ops(result) == ["Gate", "Opaque", "Sigmoid", "Mul", "Transpose", "Relu", *["Sigmoid", "Mul"] * 2]
    assert [each.name for each in result.functions] == ["Gate"]
    assert [each.output[0] for each in result.graph.node if each.op_type == "Mul"] == ["a", "b", "y"]


def test_without_transposes_calls_are_inlined_only_if_that_adds_no_nodes():
    original = build("a = lab.Gate(x)  b = lab.Gate(a)  y = lab.Gate(b)", GATE)
    assert inline(original) == original
    assert ops(inline_and_compare(build("y = lab.Gate(x)", GATE))) == ["Sigmoid", "Mul"]


def test_nested_calls_and_the_functions_that_are_dropped():
    outer = function("Outer (u) => (v) { a = lab.Turn(u) b = lab.Gate(a) v = lab.Gate(b) }")
    never_called = function("Spare (u) => (v) { v = lab.Gate(u) }")
    result = inline_and_compare(build("y = lab.Outer(x)", GATE, TURN, outer, never_called))
    assert ops(result) == ["Transpose", *["Sigmoid", "Mul"] * 2]
    assert [each.name for each in result.functions] == ["Gate", "Spare"]


@pytest.mark.parametrize("given", ["", "<order = [0, 1]>", "<slope = 0.75, by = float {3}>"])
def test_attribute_references_and_defaults(given):
    text = """F <order, slope: float = 0.25, by: tensor = float {2}> (u) => (v) {
        t = Transpose <perm: ints = @order> (u)
        k = Constant <value: tensor = @by> ()
        m = Mul(t, k)
        v = LeakyRelu <alpha: float = @slope> (m)
    }"""
    assert "F" not in ops(inline_and_compare(build(f"y = lab.F {given} (x)", function(text))))


def test_inputs_and_outputs_left_out():
    text = "F (u, low, high) => (v, w) { v = Transpose(u) w = Clip(v, low, high) }"
    body = "k = Constant <value_float = 0.1> ()  a, spare = lab.F(x)  unread, y = lab.F(a, , k)"
    assert "F" not in ops(inline_and_compare(build(body, function(text))))


def test_overloads():
    one, two = (
        f'<domain: "lab", overload: "{name}", opset_import: ["" : 18]> F (u) => (v) {{ t = Transpose(u) v = {op}(t) }}'
        for name, op in (("one", "Neg"), ("two", "Abs"))
    )
    result = inline_and_compare(build("a = lab.F:two(x) y = lab.F:one(a)", one, two))
    assert ops(result) == ["Transpose", "Abs", "Transpose", "Neg"]


def test_subgraphs_in_the_body_and_around_the_call():
    pick = """Pick <slope> (c, u) => (v) {
        v = If(c) <then_branch = t () => (float[?,?] x) { x = lab.Turn(u) },
                   else_branch = e () => (float[?,?] x) { y = Transpose(u) x = Elu <alpha: float = @slope> (y) }>
    }"""
    body = """a = lab.Pick <slope = 0.5> (c, x)
              y = If(c) <then_branch = t () => (float[?,?] r) { r = Neg(a) },
                         else_branch = e () => (float[?,?] r) { r = lab.Pick <slope = 2.0> (c, a) }>"""
    result = inline_and_compare(build(body, function(pick), TURN))
    assert not result.functions and ops(result).count("Transpose") == 4


@pytest.mark.parametrize(("opset", "is_inlined"), [(13, True), (11, False)])
def test_another_opset_is_inlined_only_where_the_operators_mean_the_same(opset, is_inlined):
    original = build("t = Transpose(x) y = lab.F(t)", function("F (u) => (v) { v = Softmax(u) }", opset))
    assert ops(inline(original)) == ["Transpose", "Softmax" if is_inlined else "F"]


def test_a_function_named_like_a_standard_operator_is_left_to_the_runtime():
    original = build("y = Neg(x)", '<domain: "", opset_import: ["" : 18]> Neg (u) => (v) { v = Transpose(u) }')
    assert inline(original) == original


def test_large_constants_are_not_copied():
    text = "F (u) => (v) { k = Constant <value = float {0}> () v = Transpose(u) }"
    original = build("a = lab.F(x) y = lab.F(a)", function(text))
    original.functions[0].node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.zeros(1 << 15, np.float32)))
    assert inline(original) == original
