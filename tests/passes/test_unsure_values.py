"""What may be concluded about the numbers in a value, where a type is unknown or a NaN may be lost."""

import numpy as np
import pytest
from onnx import numpy_helper

import untranspose
from untranspose.analysis import Range, range_of, rounding_of, spoils_all_outputs
from untranspose.ir import load
from untranspose.rewrite.examples import example_model
from untranspose.shapes import infer_shapes

from support import assert_same
from versions import needs_newest

UNTYPED = "q = SequenceConstruct(x, x)  u = SequenceAt(q, i)"  # inference does not follow a sequence


def values_of(text):
    infer_shapes(model := load(example_model(text)))
    return {node.output.name: node.output for node in model.graph}


@pytest.mark.parametrize("last", ["Where(c, u, 2.0)", "Min(2.0, u)", "Concat<axis=0>([2.0], u)", "Add(2.0, u)"])
def test_an_operand_of_unknown_type_may_hold_anything(last):
    held = range_of(values_of(f"float[3] x, bool[3] c, int64[] i: {UNTYPED}  y = {last}")["y"])
    assert (held.low, held.is_finite) == (-np.inf, False)


def test_a_cast_to_a_tiny_float_may_overflow():
    text = "opset 19; float[3] x: b = Less(x, 0.0)  w = Where(b, 1.0, 1e9)  t = Cast<to=19, saturate=0>(w)"
    assert range_of(values_of(f"{text}  y = Cast<to=1>(t)")["y"]) == Range()


@pytest.mark.parametrize(("between", "spoils"), [("t = Tanh(a)", True), ("g = Less(a, 0.0)  t = Cast<to=1>(g)", False)])
def test_a_comparison_stops_a_nan(between, spoils):
    values = values_of(f"float[1,2,3,4] x: a = Neg(x)  {between}  y = GlobalAveragePool(t)")
    assert spoils_all_outputs(values["a"]) == spoils


def test_a_table_that_would_overflow_takes_no_scale():
    before = example_model("float[2,3] x, weight[2,3] t: a = Mul(x, t)  y = Mul(a, 2.0)")
    table = next(tensor for tensor in before.graph.initializer if tensor.name == "t")
    table.CopyFrom(numpy_helper.from_array(np.full((2, 3), -3e38, "f"), "t"))
    after = untranspose.optimize(before, verify=False, passes="fold-into-weights").model
    assert_same(before, after, {"x": np.zeros((2, 3), "f")})


@needs_newest
def test_rounding_shows_at_the_pole_of_log1p():
    shifted = values_of("opset 29; float[3] x: a = Sub(x, 1.0)  y = Log1p(a)")["a"]
    assert rounding_of(shifted.graph.model).shows(shifted.producer)
