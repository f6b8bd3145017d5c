"""The rules that are off until they are chosen, at sizes and attributes beyond their own examples."""

import re

import numpy as np
import pytest

import untranspose
from untranspose.passes.restructure.tuned_forms import TunedForms
from untranspose.passes.restructure.winograd import MOST_POINTS, transforms
from untranspose.rewrite.examples import example_model

from support import assert_same, ops, random_feed, run

TILINGS = ["winograd-4x4", "winograd-2x2", "winograd-4", "winograd-6"]
PHASES = ["conv-by-phases", "winograd-by-phases"]
ATTENTION = "s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)"
GUARDED = "n = IsNaN(p)  g = Where(n, 0.0, p)  y = MatMul(g, v)"
HEADS = "float[N,3,S,4] q, float[N,3,4,T] k, float[N,3,T,5] v"


def applied(rule, text, is_finite=True):
    if is_finite and (found := re.match(r"(.*?)float(\[.*?\]) x,(.*?):(.*)", text)):
        text = f"{found[1]}int8{found[2]} pixels,{found[3]}: x = Cast<to=1>(pixels) {found[4]}"
    before = example_model(text)
    result = untranspose.optimize(before, passes=rule, verify=False)
    return before, result.model, any(rule in step.rules for step in result.report.steps)


def test_none_fires_unless_it_is_chosen():
    for rule in TunedForms.rules:
        steps = untranspose.optimize(example_model(rule.examples[0]), verify=False, target="ort-cpu").report.steps
        assert not any(rule.name in step.rules for step in steps)


@pytest.mark.parametrize(("tile", "taps"), [(m, r) for m in (2, 4, 5, 6) for r in range(2, MOST_POINTS + 2 - m)])
def test_the_matrices_correlate(tile, taps):
    random, each = np.random.default_rng(0), transforms(tile, taps)
    signal, kernel = random.random(tile + taps - 1), random.random(taps)
    found = each.result @ ((each.kernel @ kernel) * (each.data @ signal))
    np.testing.assert_allclose(found, np.correlate(signal, kernel), atol=1e-9)


@pytest.mark.parametrize("rule", TILINGS)
@pytest.mark.parametrize(
    "attributes", ["pads=[1,1,1,1]", "pads=[0,3,2,1]", 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"']
)
def test_tiles_are_right_at_any_size(rule, attributes):
    layer = f"weight[5,3,3,2] w, weight[5] b: y = Conv<{attributes}>(x, w, b)"
    before, after, fired = applied(rule, f"float[N,3,H,W] x, {layer}")
    assert fired
    for height, width in (1, 1), (8, 12), (7, 13):
        assert_same(before, after, random_feed(before, H=height, W=width))
    before, after, fired = applied(rule, f"opset 11; float[2,3,7,9] x, {layer}")
    assert fired
    assert_same(before, after, random_feed(before))


@pytest.mark.parametrize("rule", PHASES)
@pytest.mark.parametrize("image", ["N,3,H,W", "2,3,1,6"])
@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ("4,4", "strides=[2,2], pads=[1,1,1,1]"),
        ("3,3", "strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]"),
        ("5,3", "strides=[3,1], pads=[0,2,2,0], output_padding=[2,0]"),
    ],
)
def test_phases_are_right(rule, image, kernel, attributes):
    text = f"float[{image}] x, weight[3,5,{kernel}] w, weight[5] b: y = ConvTranspose<{attributes}>(x, w, b)"
    before, after, fired = applied(rule, text)
    assert (fired, "ConvTranspose" in ops(after)) == (True, False)
    assert_same(before, after)


@pytest.mark.parametrize("rule", TILINGS)
def test_no_tile_spreads_what_may_be_infinite(rule):
    text = "float[1,4,9,9] x, weight[6,4,3,3] w: y = Conv(x, w)"
    assert (applied(rule, text)[2], applied(rule, text, is_finite=False)[2]) == (True, False)


def test_weights_stay_small_in_the_file_and_errors_stay_small_in_a_wide_layer():
    before, after, _ = applied("winograd-4x4", "float[1,128,9,9] x, weight[96,128,3,3] w: y = Conv(x, w)")
    assert after.ByteSize() < 1.05 * before.ByteSize()
    (expected,), (found,) = (run(model, random_feed(before), optimized=True) for model in (before, after))
    assert np.abs(found - expected).max() < 2e-5 * np.abs(expected).max()


def test_heads_share_what_is_broadcast_and_a_full_mask_gives_what_it_gave():
    before, after, fired = applied(
        "head-by-head",
        f"{HEADS}, float[S,T] mask: s = MatMul(q, k)  t = Add(s, mask)  p = Softmax(t)  {GUARDED}",
    )
    assert (fired, ops(after).count("Softmax"), ops(after).count("Split")) == (True, 3, 3)
    feed = random_feed(before)
    feed["mask"][0] = -np.inf
    assert_same(before, after, feed)


@pytest.mark.parametrize("optimized", [False, True])
def test_a_late_guard_gives_what_it_gave_where_numbers_are_not_finite(optimized):
    before, after, fired = applied(
        "guard-after-product", f"float[2,6,37] s, float[2,37,3] v: p = Softmax(s)  {GUARDED}"
    )
    feed = random_feed(before)
    feed["s"][:, 0], feed["s"][:, 1, 20], feed["s"][:, 2, 36], feed["s"][:, 3, :9] = -np.inf, np.inf, np.nan, -np.inf
    feed["v"][1, 4, 2] = np.inf
    assert fired
    np.testing.assert_allclose(*(run(model, feed, optimized)[0] for model in (after, before)), atol=1e-6)


@pytest.mark.parametrize(
    ("rules", "text"),
    [
        (TILINGS, "float[1,4,9,9] x, weight[6,4,3,3] w: y = Conv<strides=[1,2]>(x, w)"),
        (TILINGS, "float[1,4,9,9] x, weight[6,4,3,3] w: y = Conv<dilations=[2,1]>(x, w)"),
        (TILINGS, "float[1,4,9,9] x, weight[6,2,3,3] w: y = Conv<group=2>(x, w)"),
        (TILINGS, "float[1,4,9,9] x, weight[6,4,1,1] w: y = Conv(x, w)"),
        (TILINGS, "float[1,4,9,9] x, weight[6,4,8,8] w: y = Conv(x, w)"),
        (TILINGS, "float[1,4,9,9] x, float[6,4,3,3] w: y = Conv(x, w)"),
        (TILINGS, "float[1,4,9,9,9] x, weight[6,4,3,3,3] w: y = Conv(x, w)"),
        (TILINGS, "float[1,4,9,9] x, weight[6,4,3,3] w: c = Conv(x, w)  y = QuantizeLinear(c, 0.5)"),
        (TILINGS, "float16[1,4,9,9] x, weight[6,4,3,3] w: h = Cast<to=10>(w)  y = Conv(x, h)"),
        (PHASES, "float[1,4,9,9] x, weight[4,6,4,4] w: y = ConvTranspose<strides=[2,2], dilations=[2,2]>(x, w)"),
        (PHASES, "float[1,4,9,9] x, weight[4,6,4,4] w: y = ConvTranspose<strides=[2,2], output_padding=[0,1]>(x, w)"),
        (PHASES, "float[1,4,9,9] x, weight[4,6,4,4] w: y = ConvTranspose<strides=[2,2], output_shape=[18,18]>(x, w)"),
        (PHASES, 'float[1,4,9,9] x, weight[4,6,4,4] w: y = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(x, w)'),
        (["guard-after-product"], f"float[6,7] s, float[7,3] v: p = Softmax<axis=0>(s)  {GUARDED}"),
        (["head-by-head"], f"{HEADS}: s = MatMul(q, k)  p = Softmax<axis=1>(s)  y = MatMul(p, v)"),
        (["head-by-head"], f"float[2,3,3,6,4] q, float[4,5] k, float[5] v: {ATTENTION}"),
        (["head-by-head"], f"float[4] q, float[2,3,3,3,4,5] k, float[5,2] v: {ATTENTION}"),
    ],
)
def test_near_misses_stay(rules, text):
    assert not any(applied(rule, text)[2] for rule in rules)


SIGNAL = "float[N,4,{}] s, weight[192,4,1] u, weight[192,192,{}] w: c = Conv(s, u)  x = Relu(c)  y = Conv{}(x, w)"


def tiled_signals(text, **options):
    result = untranspose.optimize(model := example_model(text), verify=False, **options)
    return model, result.model, sum(step.rules.get("conv-in-tiles", 0) for step in result.report.steps)


@pytest.mark.parametrize(
    ("taps", "attributes"), [(3, ""), (4, '<auto_pad="SAME_LOWER">'), (6, "<pads=[0,3]>"), (7, '<auto_pad="VALID">')]
)
def test_a_signal_is_tiled_with_any_padding(taps, attributes):
    before, after, count = tiled_signals(SIGNAL.format(401, taps, attributes), passes="conv-in-tiles")
    assert count == 1
    assert_same(before, after, N=2)


@pytest.mark.parametrize(
    ("length", "target", "count"), [(401, "ort-cpu", 1), (401, "portable", 0), ("L", "ort-cpu", 0)]
)
def test_a_signal_is_tiled_if_its_length_is_known_and_the_target_asks(length, target, count):
    assert tiled_signals(SIGNAL.format(length, 5, ""), target=target)[2] == count


def test_a_signal_that_takes_little_of_the_time_is_not_tiled():
    text = SIGNAL.format(401, 5, "").replace("w:", "w, float[2000,2000] m:").replace("y =", "z = MatMul(m, m)  t =")
    assert tiled_signals(text + "  r = ReduceSum(z)  y = Add(t, r)", target="ort-cpu")[2] == 0
