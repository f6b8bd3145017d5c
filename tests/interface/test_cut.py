"""`--inputs` and `--outputs`."""

import numpy as np
import onnx
import pytest

import untranspose
from untranspose import BadInputError, ResultsDifferError
from untranspose.passes import Pass

from support import ops, parse, run

MODEL = """g (float[batch,6,width] x, float[batch,1,1] gain) => (float[batch,3,?] y, float[batch,3,?] z)
<float[1] w = {2}, float[1] late = {3}> {
    scaled = Mul(x, w)
    twice = Concat<axis=2>(scaled, x)
    left, right = Split<axis=1, num_outputs=2>(twice)
    bent = Sin(left)
    y = Mul(bent, gain)
    z = Add(right, late)
}"""


def signature(values):
    return {v.name: [dim.dim_param or dim.dim_value for dim in v.type.tensor_type.shape.dim] for v in values}


def test_new_outputs_are_typed_and_the_rest_goes():
    result = untranspose.optimize(parse(MODEL), outputs=["bent", "twice"])
    onnx.checker.check_model(result.model, full_check=True)
    graph = result.model.graph
    assert signature(graph.output) == {"bent": ["batch", 3, "2*width"], "twice": ["batch", 6, "2*width"]}
    assert ([value.name for value in graph.input], [weight.name for weight in graph.initializer]) == (["x"], ["w"])
    assert (result.report.before.nodes, result.report.after.nodes) == (6, 4)


def test_a_broadcast_of_namesakes_keeps_their_name():
    model = parse("g (float[N,T] x, float[N,T] mask) => (float[N,T] y) { a = Mul(x, mask) y = Sin(a) }")
    assert signature(untranspose.optimize(model, inputs="a", verify=False).model.graph.input) == {"a": ["N", "T"]}


def test_the_part_gives_the_originals_values_and_the_edge_cases():
    shown = parse(MODEL.replace("z)\n", "z, float[] left)\n", 1))
    feed = {"x": np.random.default_rng(0).random((2, 6, 5), "f"), "gain": np.full((2, 1, 1), 3, "f")}
    y, z, left = run(shown, feed)
    part = untranspose.optimize(parse(MODEL), inputs=["left", "gain", "x"]).model  # the Split stays for `right`
    np.testing.assert_array_equal(run(part, {**feed, "left": left}), [y, z])
    np.testing.assert_array_equal(run(part, {**feed, "left": 0 * left}), [0 * y, z])


def test_test_inputs_are_the_originals_values_and_the_edge_cases():
    class Unsigned(Pass):
        name = "unsigned"

        def run(self, model, context):
            for node in model.graph:
                node.op = node.op.replace("Abs", "Identity")

    text = "g (float[N,3] x) => (float[N,3] y) {{ a = {}(x) y = Abs(a) }}"
    keywords = {"inputs": "a", "passes": Unsigned, "test_input_shape": "x:7,3"}
    with pytest.raises(ResultsDifferError, match=r"new model -?[0-9.]+\nThe pass at fault is unsigned"):
        untranspose.optimize(parse(text.format("Tanh")), **keywords)
    with pytest.raises(ResultsDifferError, match="with made-up inputs"):  # whoever feeds the part may feed these
        untranspose.optimize(parse(text.format("Sigmoid")), **keywords)
    verification = untranspose.optimize(
        parse(text.format("Sigmoid")), **keywords | {"passes": None}
    ).report.verification
    assert verification.input_shapes[0] == {"a": (7, 3)}
    assert {"a": (1, 3)} in verification.input_shapes


@pytest.mark.parametrize(
    "pinned", [{"input_shape": "x:2,6,4"}, {"input_shape": "2,3,8"}, {"dim": ["batch=2", "width=4"]}]
)
def test_sizes_are_pinned_on_either_side_of_the_cut(pinned):
    graph = untranspose.optimize(parse(MODEL), inputs="left", outputs="bent", **pinned).model.graph
    assert signature([*graph.input, *graph.output]) == {"left": [2, 3, 8], "bent": [2, 3, 8]}


def test_what_is_cut_away_need_not_run():
    model = parse("""<ir_version: 9, opset_import: ["" : 18, "mine" : 1]>
        g (float[2] x) => (float[2] y) <float[2] a> { a = mine.Decode(x) b = Relu(a) y = mine.Suppress(b) }""")
    result = untranspose.optimize(model, inputs="a", outputs="b")
    assert (ops(result.model), result.report.verification.max_error) == (["Relu"], 0)
    assert "the test inputs are made up" in result.report.notes[0]
    with pytest.raises(BadInputError, match="the type of 'c' is unknown"):
        model.graph.node[0].output[0] = model.graph.node[1].input[0] = "c"
        untranspose.optimize(model, inputs="c")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"outputs": "Bnet"}, "no value named 'Bnet'; did you mean 'bent'"),
        ({"outputs": "y,z"}, "repeat the flag"),
        ({"inputs": "twice"}, "the outputs also need 'gain'"),
        ({"inputs": "scaled", "outputs": "z"}, "the outputs also need 'x'"),
    ],
)
def test_a_bad_cut_is_named(keywords, message):
    with pytest.raises(BadInputError, match=message):
        untranspose.explain(parse(MODEL), **keywords)


def test_the_summary_lists_the_operators_that_changed(workdir, cli):
    onnx.save(
        parse("g (float[2] x) => (float[2] y) { c = Constant<value_float=3.0>() a = Sin(x) y = Mul(a, c) }"), "m.onnx"
    )
    ended = cli("optimize", "m.onnx", "out.onnx", "--outputs", "a", "--no-verify")
    lines = [line.split() for line in ended.out.splitlines()]
    assert ["Mul", "1", "0", "-1"] in lines and ["Nodes", "2", "1", "-50%"] in lines
    assert "Sin" not in ended.out and "Constant" not in ended.out
