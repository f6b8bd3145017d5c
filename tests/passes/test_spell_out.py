"""Each spelling gives what onnxruntime's kernel gives, element by element and on special values too."""

from dataclasses import replace

import numpy as np
import onnx.reference
import pytest
from onnx import helper

from untranspose.ir import load, to_proto
from untranspose.passes import Context, build_pipeline
from untranspose.passes.lower.spell_out.elementwise import _FORMULAS
from untranspose.shapes import prove_sizes
from untranspose.targets import PORTABLE

from support import ops, parse, run, runs
from versions import needs_newest

pytestmark = needs_newest  # older kernels differ among themselves on NaN and on empty tensors
FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float16])
INF, NAN = np.inf, np.nan


def spelled(call, feed, opset, outputs="y", also_lacking=(), is_static=False):
    """A model of one node whose sizes are symbols, before and after all passes for a target that lacks its operator."""
    before = parse(f"g () => ({outputs}) {{ {outputs} = {call} }}", opset, 10)
    for name, array in feed.items():
        shape = array.shape if is_static else [f"{name}{axis}" for axis in range(array.ndim)]
        if call.startswith("Group") and name == "x":
            shape = ["N", array.shape[1], *shape[2:]]
        before.graph.input.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
        )
    model, op = load(before), before.graph.node[0].op_type
    prove_sizes(model)
    build_pipeline().run(model, Context(replace(PORTABLE, lacks=frozenset({op, *also_lacking}))))
    after = to_proto(model)
    assert op not in ops(after)
    return before, after


def assert_agrees(before, after, feed, slack=0.0):
    """`slack` is an absolute error, in rounding steps of 1."""
    for expected, actual in zip(run(before, feed), run(after, feed), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected)
            continue
        info = np.finfo(expected.dtype)
        rtol = 2e-5 if expected.dtype == np.float32 else 4e-3
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=slack * info.eps + info.tiny)


def noise(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


CALLS = {name: name for name in _FORMULAS} | {
    "Celu": "Celu<alpha=0.3>",
    "LeakyRelu": "LeakyRelu<alpha=0.3>",
    "Shrink": "Shrink<lambd=0.3, bias=0.1>",
    "ThresholdedRelu": "ThresholdedRelu<alpha=0.3>",
    "Gelu in tanh": 'Gelu<approximate="tanh">',
}


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name in CALLS for dtype in (np.float32, np.float16)[: 1 + (name != "Celu")]]
)
def test_a_formula(name, dtype):
    sizes = [0, 1e-4, 0.3, 0.5, 1, 2, 3, 4.6, 7, 20, 50, 300, np.finfo(dtype).max, INF, NAN]
    feed = {"x": np.array([sizes, np.negative(sizes)], dtype)}
    cancels = name.split()[0] in ("Celu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "Selu", "Swish")  # in kernels too
    for also_lacking in ((), ("Abs", "Elu", "Softplus")):
        before, after = spelled(f"{CALLS[name]}(x)", feed, 24, also_lacking=also_lacking)
        assert_agrees(before, after, feed, slack=4 * cancels)
        assert_agrees(before, after, {"x": feed["x"][:0]})


def test_the_magnitude_of_both_zeros_is_positive():
    feed = {"x": np.float32([0.0, -0.0])}
    assert not np.signbit(run(spelled("Abs(x)", feed, 18)[1], feed)[0]).any()


def test_an_unsigned_magnitude_stays():
    model = load(parse("g (uint8[3] x) => (y) { y = Abs(x) }"))
    build_pipeline().run(model, Context(replace(PORTABLE, lacks=frozenset({"Abs"}))))
    assert ops(to_proto(model)) == ["Abs"]


def images(dtype):
    """Noise, flat and nearly flat images, a large mean, values whose squares overflow float16, and no image at all."""
    x = noise((2, 4, 2, 4), dtype)
    spoiled = x.copy()
    spoiled[0, 0, 0, 0], spoiled[1, 3, 1, 3] = INF, NAN
    steps = np.round(x)
    return [x, x * 0, x * 0 + 0.5, steps / 1024 + 0.75, steps + 1024, x * 1000, spoiled, x[:0], x[:, :, :0]]


@FLOATS
@pytest.mark.parametrize(
    "call",
    [
        "MeanVarianceNormalization(x)",
        "MeanVarianceNormalization<axes=[-1,2]>(x)",
        "LayerNormalization(x, w, w)",
        "RMSNormalization(x, w)",
        "Softmax<axis=1>(x)",
        "LogSoftmax(x)",
        "ReduceL1<keepdims=0>(x)",
        "ReduceL2(x)",
        "ReduceLogSum(x)",
        "ReduceSumSquare(x)",
        "Mean(x, x, w)",
        "PRelu(x, w)",
        "Trilu(x)",
        "GreaterOrEqual(x, w)",
        'Einsum<equation="abcd,d->ca">(x, w)',
        'Einsum<equation="abcd,e->aebcd">(x, w)',
    ],
)
def test_an_operator_on_special_images(call, dtype):
    weights = {"w": np.array([0.5, -2, 0, 1], dtype)} if "w" in call.partition("(")[2] else {}
    before, after = spelled(call, {"x": images(dtype)[0], **weights}, 23, is_static="Einsum" in call)
    if dtype == np.float16 and call.startswith("MeanVar"):  # onnxruntime cannot load its float16 definition
        operands = f"w = Cast<to=1>(x)  v = {call.replace('(x)', '(w)')}  y = Cast<to=10>(v)"
        before = parse(f"g (float16[A,B,C,D] x) => (y) {{ {operands} }}")
    feeds = [feed for x in images(dtype) if runs(before, feed := {"x": x, **weights})]
    assert len(feeds) >= 7
    is_running_mean = call.startswith("Layer") and dtype == np.float32  # which the kernel rounds at each step
    for feed in feeds:
        assert_agrees(before, after, feed, slack=1024 if is_running_mean else 8)


@FLOATS
def test_a_group_normalization(dtype):
    weights = {"w": np.array([0.5, -2, 0, 1], dtype)}
    before, after = spelled("GroupNormalization<num_groups=2>(x, w, w)", {"x": images(dtype)[0], **weights}, 21)
    for x in (images(dtype)[at] for at in (0, 1, 5, 6)):  # onnxruntime's own cancels on a large mean
        assert_agrees(before, after, {"x": x, **weights}, slack=8)


def test_a_slope_that_is_not_finite_leaves_positive_values_alone():
    feed = {"x": np.float32([1, 2, -1]), "w": np.float32([INF, NAN, INF])}
    assert_agrees(*spelled("PRelu(x, w)", feed, 18), feed)


@pytest.mark.parametrize("upper", [0, 1])
def test_a_diagonal_far_outside_the_matrix(upper):
    feed = {"x": noise((3, 4), np.float32), "k": np.array(0)}
    after = spelled(f"Trilu<upper={upper}>(x, k)", feed, 18)[1]
    for k in (2**63 - 1, -(2**63) + 1):
        expected = feed["x"] * ((k < 0) == upper)
        np.testing.assert_array_equal(run(after, feed | {"k": np.array(k)})[0], expected)


@FLOATS
@pytest.mark.parametrize("attributes", ["", "<interleaved=1>", "<rotary_embedding_dim=4>"])
def test_a_rotary_embedding(attributes, dtype):
    table = noise((2, 3, 2 if "dim" in attributes else 4), dtype)
    feed = {"x": noise((2, 2, 3, 8), dtype), "c": np.cos(table), "s": np.sin(table)}
    feed["x"][0, 0, 0, 0], feed["x"][1, 1, 1, 7] = INF, NAN
    assert_agrees(*spelled(f"RotaryEmbedding{attributes}(x, c, s)", feed, 23), feed, slack=4)


def test_packed_heads_of_any_width_and_no_tokens():
    feed = {"x": noise((2, 3, 8), np.float32), "c": noise((2, 3, 2), np.float32)}
    assert_agrees(*spelled("Attention<q_num_heads=2, kv_num_heads=2>(x, x, x)", feed, 23), feed, slack=8)
    before, after = spelled("RotaryEmbedding<num_heads=2>(x, c, c)", feed, 23)
    for length in (3, 0):
        assert_agrees(before, after, {name: array[:, :length] for name, array in feed.items()}, slack=4)


@pytest.mark.parametrize("name", ["Blackman", "Hamming", "Hann"])
def test_a_window(name):
    feed = {"n": np.array(7)}
    assert_agrees(*spelled(f"{name}Window<periodic=0>(n)", feed, 18), feed, slack=4)


def attention_feed(dtype, queries=3, keys=3, heads=4):
    shapes = {"q": (2, heads, queries, 4), "k": (2, 2, keys, 4), "v": (2, 2, keys, 6)}
    return {name: noise(shape, dtype, seed) for seed, (name, shape) in enumerate(shapes.items())}


@FLOATS
@pytest.mark.parametrize(
    ("attributes", "opset", "is_static"),
    [("", 23, True), ("", 25, True), ("<is_causal=1>", 24, False), ("<softcap=2.0, scale=0.3>", 23, False)],
)
def test_attention_with_rows_that_are_masked_in_full(attributes, opset, is_static, dtype):
    low = np.finfo(dtype).min
    rows = [[low] * 3, [-INF] * 3, [low, -INF, low], [low, 0, 1], [0, -INF, low], [-INF, -INF, 0]]
    for mask in (np.array(rows, dtype).reshape(2, 1, 3, 3), np.greater(rows, -1).reshape(2, 1, 3, 3)):
        feed = attention_feed(dtype) | {"m": mask}
        before, after = spelled(f"Attention{attributes}(q, k, v, m)", feed, opset, is_static=is_static)
        assert_agrees(before, after, feed, slack=8)
        feed["k"][0, 0, 2, 0], feed["v"][1, 1, 2, 0] = NAN, INF
        assert_agrees(before, after, feed, slack=8)


@pytest.mark.parametrize(("attributes", "opset"), [("", 23), ("", 25), (", left_window_size=1", 25)])
def test_causal_attention_behind_a_cache(attributes, opset):
    def feed(queries, keys, past):
        cache = {"a": noise((2, 2, past, 4), np.float32, 3), "b": noise((2, 2, past, 6), np.float32, 4)}
        return attention_feed(np.float32, queries, keys) | cache

    call = f'Attention<is_causal=1{attributes}>(q, k, v, "", a, b)'
    before, after = spelled(call, feed(1, 3, 2), opset, outputs="y, c, d")
    for sizes in ((1, 3, 2), (1, 3, 0), (1, 1, 4), (2, 3, 1), (4, 1, 1), (3, 3, 2)):
        assert_agrees(before, after, feed(*sizes), slack=8)


@pytest.mark.parametrize(
    ("attributes", "opset"), [("", 24), ("<is_causal=1>", 24), ("<left_window_size=0, right_window_size=1>", 25)]
)
def test_attention_on_a_cache_of_fixed_length(attributes, opset):
    feed = attention_feed(np.float32, keys=5) | {"n": np.array([2, 4])}
    before, after = spelled(f'Attention{attributes}(q, k, v, "", "", "", n)', feed, opset)
    for counts in ([2, 4], [0, 3]):
        assert_agrees(before, after, feed | {"n": np.array(counts)}, slack=8)
    feed["k"][:, :, 4] = NAN  # which onnxruntime overlooks too, for a single query
    assert np.isfinite(run(after, feed)[0]).all()


def test_a_short_mask_hides_the_other_keys_as_the_standard_says():
    feed = attention_feed(np.float32, keys=5) | {"m": noise((3, 4), np.float32)}
    before, after = spelled("Attention(q, k, v, m)", feed, 24)
    expected = onnx.reference.ReferenceEvaluator(before).run(None, feed)[0]
    np.testing.assert_allclose(run(after, feed)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        "PRelu(x, s)",
        "LeakyRelu<alpha=0.0>(x)",
        "LeakyRelu<alpha=-1.0>(x)",
        "ThresholdedRelu<alpha=-2.0>(x)",
        "Trilu(x)",
    ],
)
def test_a_selection_keeps_the_sign_of_zero(call):
    feed = {"x": np.float32([[-0.0, 0, -1, 1, -3, NAN]] * 3), "s": np.float32([[0], [0.5], [-1]])}
    before, after = spelled(call, feed, 20)
    (expected,), (actual,) = run(before, feed), run(after, feed)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[:, :-1]), np.signbit(expected[:, :-1]))
