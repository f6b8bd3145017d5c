"""The edges that are tried and the time budget."""

import numpy as np
import onnx
import pytest

from untranspose import ir
from untranspose.errors import ResultsDifferError
from untranspose.report import wording
from untranspose.verify import VerifyOptions, verify_models
from untranspose.verify.inputs.edges import Edges
from untranspose.verify.interface import Interface

from support import parse

DECODER = """g (float[B,S,4] x, float[B,P,4] past, float[B,T] mask) => (float[] y) <int64[1] one = {1}> {
    all = Concat<axis=1>(past, x)  t = Transpose<perm=[0,2,1]>(all)  s = MatMul(x, t)
    m = Unsqueeze(mask, one)  y = Add(s, m) }"""
BRANCHES = """g (float[N,T] x) => (float[N,T] y) <int64[1] k = {LIMIT}> {
    n = Shape<start=1>(x)  c = TEST(n, k)
    y = If(c) <then_branch = a () => (float[N,T] p) { p = THEN(x) },
        else_branch = b () => (float[N,T] q) { q = Relu(x) }> }"""


def shapes_run(text, **options):
    return verify_models(parse(text), parse(text), VerifyOptions(**options)).input_shapes


def branches(test, limit, then="Neg"):
    return parse(BRANCHES.replace("TEST", test).replace("LIMIT", str(limit)).replace("THEN", then))


@pytest.mark.parametrize(
    "options",
    [{}, {"test_input_shapes": {"x": (2, 3, 4), "past": (2, 5, 4), "mask": (2, 8)}}],
)
def test_a_cache_may_be_empty_and_its_mask_shrinks_with_it(options):
    runs = shapes_run(DECODER, **options)
    assert any(run["past"][1] == 0 and run["mask"][1] == run["x"][1] for run in runs)


@pytest.mark.parametrize("size", [1, 5])
def test_sizes_that_are_equal_by_chance_do_not_hide_an_empty_cache(size):
    shapes = {"x": (size, size, 4), "past": (size, size, 4), "mask": (size, 2 * size)}
    assert any(run["past"][1] == 0 < run["x"][1] for run in shapes_run(DECODER, test_input_shapes=shapes))


def test_sizes_of_1_on_other_axes_do_not_follow():
    ports = Interface.of_graph(ir.load(parse(DECODER))).inputs
    edges = Edges(ports, {"x": (1, 1, 4), "past": (1, 5, 4), "mask": (1, 6)})
    assert next(edges.resized(edges.groups["S"], 0)) == {"x": (1, 0, 4), "past": (1, 5, 4), "mask": (1, 5)}


def test_one_of_several_dims_with_a_name_may_be_empty_alone():
    text = """g (float[N,3] a, float[N,3] b) => (float[N,3] y) <int64[1] z = {0}> {
        s = ReduceSum(b, z)  y = Add(a, s) }"""
    assert any(run["b"][0] == 0 < run["a"][0] for run in shapes_run(text))


def test_a_name_on_two_sizes_that_must_differ():
    text = DECODER.replace("float[B,T] mask", "float[B,S] mask")
    runs = verify_models(parse(text), parse(text)).input_shapes
    assert any(run["mask"][1] == run["x"][1] + run["past"][1] > run["x"][1] > 1 for run in runs)


def test_a_refused_batch_of_0_is_a_fault():
    head = "g (float[N,2,3] x) => (float[N,6] y) <int64[2] s = {SHAPE}> { y = Reshape(x, s) }"
    original, new = (parse(head.replace("SHAPE", shape)) for shape in ("0, 6", "0, -1"))
    with pytest.raises(ResultsDifferError, match=r"does not run \(with N=0\)"):
        verify_models(original, new)


@pytest.mark.parametrize(("test", "limit"), [("Equal", 0), ("Equal", 1), ("Equal", 23), ("Greater", 2000), ("Less", 3)])
def test_each_branch_that_sizes_decide_is_taken(test, limit):
    assert not verify_models(branches(test, limit), branches(test, limit)).warnings
    if limit:
        with pytest.raises(ResultsDifferError):
            verify_models(branches(test, limit), branches(test, limit, "Abs"))


def test_a_branch_that_no_run_took_is_named():
    (warning,) = verify_models(branches("Less", 0), branches("Less", 0)).warnings
    assert "no run took the then_branch of the If that gives 'y'" in warning


def test_what_the_budget_leaves_out_is_said():
    model = parse("g (float[N,3] x) => (float[N,3] y) { y = Neg(x) }")
    verification = verify_models(model, model, VerifyOptions(budget=0))
    assert {"x": (1, 3)} in verification.input_shapes
    assert verification.untried == ("a long N",)
    assert wording.verdict(verification).startswith("Partly verified")
    assert wording.verdict(verify_models(model, model)).startswith("Verified")
    assert "--verify-budget" in verification.warnings[-1]


@pytest.mark.parametrize(("strides", "sides"), [(1, (8, 12)), (32, (64, 96))])
def test_image_sides_are_as_small_as_the_strides_allow(strides, sides):
    text = (
        f"g (float[1,1,H,W] x) => (float[] y) {{ y = MaxPool<kernel_shape=[1,1], strides=[{strides},{strides}]>(x) }}"
    )
    assert verify_models(parse(text), parse(text)).input_shapes[0]["x"][2:] == sides


def test_errors_that_add_up():
    def net(gain):
        body = " ".join(f"h{index + 1} = MatMul(h{index}, w{index})" for index in range(8))
        model, rng = parse(f"g (float16[N,32] h0) => (float16[N,32] h8) {{ {body} }}"), np.random.default_rng(0)
        for index in range(8):
            weight = np.linalg.qr(rng.standard_normal((32, 32)))[0] * gain
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype("e"), f"w{index}"))
        return model

    assert verify_models(net(1), net(1.0002)).max_error
    with pytest.raises(ResultsDifferError):
        verify_models(net(1), net(1.008))


def test_pieces_that_agree_do_not_excuse_more_than_the_noise():
    text = "g (float[9,99] x) => (float[9,99] y) <float big = {{1e5}}, float by = {{{}}}> {{ {} }}"
    body = "m = Mul(x, big)  p = Add(m, by)  y = Sin(p)"
    with pytest.raises(ResultsDifferError):
        verify_models(parse(text.format(0, body)), parse(text.format(1, body)))


def test_noise_that_one_draw_misses_is_found_by_the_next():
    def cancelling(weight):
        # The two weights cancel, and so do their rounding steps in the first draw.
        return parse(f"""g (bool[40] x) => (float[40] y) <float[2,1] w = {{{weight}, -1.5}}, float gain = {{4096}}> {{
            s = ReduceSum<keepdims=0>(w)  e = Mul(s, gain)  f = Cast<to=1>(x)  p = Exp(f)  y = Add(p, e) }}""")

    assert verify_models(cancelling(1.5), cancelling(1.5000001)).max_error > 4e-4
    with pytest.raises(ResultsDifferError):
        verify_models(cancelling(1.5), cancelling(1.50001))


def test_an_excused_difference_is_not_called_identical():
    head = "g (float[9,9] x) => (float[9,9] y) <int64[1] a = {1}>"
    spelled = parse(head + "{ e = Exp(x)  s = ReduceSum(e, a)  y = Div(e, s) }")
    verification = verify_models(spelled, parse(head + "{ y = Softmax(x) }"))
    assert "overflows in the original" in verification.warnings[0]
    assert not wording.verdict(verification).endswith("identical.")

    def parity(scaling):
        return parse(f"""g (float[40,40] x) => (bool[40,40] y) <float third = {{0.33333334}}, float three = {{3}},
            float big = {{1e7}}, float z = {{0}}> {{ s = {scaling}  b = Mul(s, big)  w = Sin(b)  y = Less(w, z) }}""")

    verification = verify_models(parity("Div(x, three)"), parity("Mul(x, third)"))
    assert "differs" in verification.warnings[0]
    assert "identical" not in wording.verdict(verification)
