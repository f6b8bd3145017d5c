"""The strength of the proof: planted faults that it must catch, and right rewrites that must raise no alarm.

Each is an edit of the text of a small model with seeded weights. docs/verification.md gives the counts.
"""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from untranspose.errors import ResultsDifferError
from untranspose.verify import VerifyOptions, verify_models

from support import parse
from versions import IS_NEWEST, skip_if_too_new

CONSTANTS = {"zero": 0.0, "half": 0.5, "one": 1.0, "three": 3.0, "six": 6.0, "sixth": 1 / 6, "eps": 1e-5}
CONSTANTS |= {"root2": 2**0.5, "scale": 8**-0.5, "hidden": -1e4, "near_one": 1.002, "fifty": 50.0}
CONSTANTS |= {f"i{number}": [number] for number in (0, 1, 2, 3, 16, 100)}
CONSTANTS |= {"last": [-1], "heads": [0, 0, 2, 8], "merged": [0, 0, 16], "mask_axes": [1, 2], "sides": [2, 3]}
CONSTANTS |= {"pads": [0, 0, 1, 1, 0, 0, 1, 1], "twice": [1.0, 1.0, 2.0, 2.0], "channel": [8, 1, 1]}
WEIGHTS = {"k1": (8, 3, 3, 3), "k2": (8, 8, 3, 3), "fc": (8, 5), "wq": (16, 16), "wk": (16, 16), "wf": (16, 16)}
WEIGHTS |= {"gamma": (8,), "beta": (8,), "mean": (8,), "gain": (16,), "bias": (16,), "table": (40, 16)}

MODELS = {
    "image": """g (float[N,3,H,W] x) => (float[] y, float[] map) {
        c = Conv<pads=[1,1,1,1]>(x, k1)  b = BatchNormalization(c, gamma, beta, mean, variance)
        r = Clip(b, zero, six)
        p = Pad(r, pads)  d = Conv<strides=[2,2]>(p, k2)
        shifted = Add(d, three)  gate = Clip(shifted, zero, six)  gated = Mul(d, gate)  h = Mul(gated, sixth)
        pool = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(h)
        map = Resize<mode="linear">(pool, , twice)
        m = ReduceMean<keepdims=0>(h, sides)  logits = MatMul(m, fc)  y = Softmax(logits) }""",
    "decoder": """g (float[B,S,16] x, float[B,2,P,8] past, bool[B,T] mask) => (float[] y) {
        mu = ReduceMean(x, last)  d = Sub(x, mu)  sq = Mul(d, d)  var = ReduceMean(sq, last)  ve = Add(var, eps)
        sd = Sqrt(ve)  u = Div(d, sd)  ug = Mul(u, gain)  n = Add(ug, bias)
        q0 = MatMul(n, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm=[0,2,1,3]>(q1)
        k0 = MatMul(n, wk)  k1_ = Reshape(k0, heads)  k = Transpose<perm=[0,2,1,3]>(k1_)
        present = Concat<axis=2>(past, k)  kt = Transpose<perm=[0,1,3,2]>(present)
        m4 = Unsqueeze(mask, mask_axes)  off = Where(m4, zero, hidden)
        s0 = MatMul(q, kt)  s1 = Mul(s0, scale)  s = Add(s1, off)  p = Softmax(s)  o = MatMul(p, present)
        ot = Transpose<perm=[0,2,1,3]>(o)  a = Reshape(ot, merged)  f = MatMul(a, wf)
        e0 = Div(f, root2)  e1 = Erf(e0)  e2 = Add(e1, one)  e3 = Mul(f, e2)  act = Mul(e3, half)
        y = Add(act, x) }""",
    "tokens": """g (int64[B,S] ids, float[B,S] weight) => (float[] y, int64[] top) {
        e = Gather(table, ids)  t = Tanh(e)  run = CumSum(t, i1)
        total = ReduceSum(weight, i1)  w3 = Unsqueeze(total, i2)  z = Mul(run, w3)
        peak = ReduceMax(z, last)  low = Sub(z, peak)  ex = Exp(low)  sum = ReduceSum(ex, last)  y = Div(ex, sum)
        top = ArgMax<axis=2>(e) }""",
}


def negated_when(value, test, source, axis, other):
    """An edit that spoils `value` only where a size of `source` passes a test."""
    size = f"size = Shape<start={axis}, end={axis + 1}>({source})  when = {test}(size, {other})"
    return (
        rf" {value} = (\w+(?:<.*?>)?\(.*?\))",
        rf" right = \1  {size}  bad = Neg(right)  {value} = Where(when, bad, right)",
    )


def edit(old, new):
    return re.escape(old), new


def span(first, last, new):
    """Replaces the nodes from the one that gives `first` to the one that gives `last`."""
    return rf"(?s) {first} = .*? {last} = .*?\)", f" {new}"


FAULTS = {
    "image": {
        "sides swapped in a kernel": edit(
            "d = Conv<strides=[2,2]>(p, k2)", "t = Transpose<perm=[0,1,3,2]>(k2) d = Conv<strides=[2,2]>(p, t)"
        ),
        "channels swapped in a kernel": edit(
            "d = Conv<strides=[2,2]>(p, k2)", "t = Transpose<perm=[1,0,2,3]>(k2) d = Conv<strides=[2,2]>(p, t)"
        ),
        "padding on one side": edit("pads=[1,1,1,1]>(x", "pads=[2,1,0,1]>(x"),
        "padding of another kind": edit("Pad(r", 'Pad<mode="edge">(r'),
        "padding counted in a mean": edit("AveragePool<", "AveragePool<count_include_pad=1, "),
        "a larger epsilon": edit("BatchNormalization(", "BatchNormalization<epsilon=0.01>("),
        "shift and mean swapped": edit("beta, mean", "mean, beta"),
        "Relu for Relu6": edit("Clip(b, zero, six)", "Relu(b)"),
        "a gate that does not saturate": edit("Clip(shifted, zero, six)", "Relu(shifted)"),
        "a Clip too many": edit("c = Conv<pads=[1,1,1,1]>(x, k1)", "t = Min(x, fifty) c = Conv<pads=[1,1,1,1]>(t, k1)"),
        "HardSigmoid's default slope": span("shifted", "h", "gate = HardSigmoid(d)  h = Mul(d, gate)"),
        "aligned corners": edit("Resize<", 'Resize<coordinate_transformation_mode="align_corners", '),
        "Softmax over the batch": edit("Softmax(", "Softmax<axis=0>("),
        "0.2% too much gain": edit("h = Mul(gated, sixth)", "t = Mul(gated, sixth)  h = Mul(t, near_one)"),
        "a trip through float16": edit(
            "h = Mul(gated, sixth)", "t = Mul(gated, sixth) f = Cast<to=10>(t) h = Cast<to=1>(f)"
        ),
        "a batch of 1 squeezed away": edit(
            "m = ReduceMean<keepdims=0>(h, sides)", "t = ReduceMean(h, sides) m = Squeeze(t)"
        ),
        "only at a batch of 1": negated_when("h", "Equal", "x", 0, "i1"),
        "only at a width of 1": negated_when("h", "Equal", "x", 3, "i1"),
        "only on tall images": negated_when("h", "Greater", "x", 2, "i100"),
    },
    "decoder": {
        "epsilon outside the root": span("ve", "sd", "t = Sqrt(var)  sd = Add(t, eps)"),
        "RMS for layer normalization": edit("Sub(x, mu)", "Identity(x)"),
        "the cache behind the new keys": edit("(past, k)", "(k, past)"),
        "the scale left out": edit("Mul(s0, scale)", "Identity(s0)"),
        "the mask left out": edit("Add(s1, off)", "Identity(s1)"),
        "the mask scaled too": span("s1", "s", "t = Add(s0, off)  s = Mul(t, scale)"),
        "Softmax over the queries": edit("Softmax(s)", "Softmax<axis=2>(s)"),
        "Softmax without its maximum": edit(
            "p = Softmax(s)", "ex = Exp(s)  sum = ReduceSum(ex, last)  p = Div(ex, sum)"
        ),
        "heads merged in the wrong order": edit("ot = Transpose<perm=[0,2,1,3]>", "ot = Transpose<perm=[0,2,3,1]>"),
        "the other Gelu": span("e0", "act", 'act = Gelu<approximate="tanh">(f)'),
        "only at one token": negated_when("p", "Equal", "x", 1, "i1"),
        "only at 16 tokens": negated_when("p", "Equal", "x", 1, "i16"),
        "only with an empty cache": negated_when("p", "Equal", "past", 2, "i0"),
        "only with a long cache": negated_when("p", "Greater", "past", 2, "i100"),
    },
    "tokens": {
        "an exclusive sum": edit("CumSum(", "CumSum<exclusive=1>("),
        "a reversed sum": edit("CumSum(", "CumSum<reverse=1>("),
        "the least for the greatest": edit("ArgMax", "ArgMin"),
        "an axis dropped": edit("ArgMax<", "ArgMax<keepdims=0, "),
        "an overflow": edit("Sub(z, peak)", "Identity(z)"),
        "one name taken for one size": edit(
            "total = ReduceSum(weight, i1)",
            "n = Shape<start=1>(ids) cut = Slice(weight, i0, n, i1) total = ReduceSum(cut, i1)",
        ),
        "positions held in int8": edit(
            "run = CumSum(t, i1)",
            "n = Shape<start=1>(ids) b = Cast<to=3>(n) end = Cast<to=7>(b) "
            "cut = Slice(t, i0, end, i1) run = CumSum(cut, i1)",
        ),
    },
}
REWRITES = {
    "image": {
        "BatchNormalization folded": span(
            "c",
            "b",
            """v = Add(variance, eps)  sd = Sqrt(v)  f = Div(gamma, sd)
            f3 = Reshape(f, channel)  f4 = Unsqueeze(f3, i3)  w = Mul(k1, f4)  mf = Mul(mean, f)  bb = Sub(beta, mf)
            b = Conv<pads=[1,1,1,1]>(x, w, bb)""",
        ),
        "Pad folded": span("p", "d", "d = Conv<strides=[2,2], pads=[1,1,1,1]>(r, k2)"),
        "HardSwish fused": span("shifted", "h", "h = HardSwish(d)"),
        "Div for Mul": edit("Mul(gated, sixth)", "Div(gated, six)"),
        "a mean in two steps": edit(
            "m = ReduceMean<keepdims=0>(h, sides)",
            "t = ReduceMean<keepdims=0>(h, i2)  m = ReduceMean<keepdims=0>(t, i2)",
        ),
        "a product ahead of a mean": span(
            "m",
            "logits",
            "t = Transpose<perm=[0,2,3,1]>(h)  u = MatMul(t, fc)  logits = ReduceMean<keepdims=0>(u, mask_axes)",
        ),
    },
    "decoder": {
        "LayerNormalization fused": span("mu", "n", "n = LayerNormalization(x, gain, bias)"),
        "Gelu fused": span("e0", "act", "act = Gelu(f)"),
        "Attention fused": span(
            "s0",
            "o",
            """rows = Shape<start=1, end=2>(x)  keys = Shape<start=2, end=3>(present)
            to = Concat<axis=0>(i1, i1, rows, keys)
            full = Expand(off, to)  o = Attention(q, present, present, full)""",
        ),
        "the scale on the queries": span("s0", "s1", "t = Mul(q, scale)  s1 = MatMul(t, kt)"),
        "the gain in the weights": edit(
            "q0 = MatMul(n, wq)",
            """g2 = Unsqueeze(gain, i1)  w = Mul(wq, g2)  t = MatMul(u, w)
            bq = MatMul(bias, wq)  q0 = Add(t, bq)""",
        ),
        "scores transposed": edit(
            "s0 = MatMul(q, kt)",
            "qt = Transpose<perm=[0,1,3,2]>(q)  t = MatMul(present, qt)  s0 = Transpose<perm=[0,1,3,2]>(t)",
        ),
    },
    "tokens": {
        "Softmax fused": span("peak", "y", "y = Softmax(z)"),
        "Tanh ahead of the lookup": edit("t = Tanh(e)", "all = Tanh(table)  t = Gather(all, ids)"),
        "a sum in another order": edit(
            "total = ReduceSum(weight, i1)",
            "back = CumSum<reverse=1>(weight, i1)  firsts = Slice(back, i0, i1, i1)  total = ReduceSum(firsts, i1)",
        ),
    },
}


def build(text, seed):
    rng = np.random.default_rng(seed)
    arrays = {name: rng.standard_normal(shape) / np.prod(shape[1:]) ** 0.5 for name, shape in WEIGHTS.items()}
    arrays |= {"variance": 0.5 + rng.random(8)} | {name: np.array(value) for name, value in CONSTANTS.items()}
    model = parse(text, opset=23 if IS_NEWEST or "Attention(" in text else 21, ir_version=10)
    skip_if_too_new(model)
    used = {name for node in model.graph.node for name in node.input}
    for name in sorted(used & set(arrays)):
        array = arrays[name].astype("f") if arrays[name].dtype.kind == "f" else arrays[name]
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def pair(edits, model, name, seed):
    edited, count = re.subn(*edits[model][name], MODELS[model], count=1)
    assert count == 1
    if "Attention(" in edited:  # onnxruntime's kernel takes no batch of 0 and no 0 queries
        edited = edited.replace("[B,S,", "[2,7,").replace("[B,", "[2,")
    return build(MODELS[model], seed), build(edited, seed)


def names(edits):
    return [(model, name) for model in edits for name in edits[model]]


@pytest.mark.parametrize(("model", "name"), names(FAULTS))
def test_a_planted_fault_is_caught(model, name, seed=0):
    # A model that does not even load would be caught for the wrong reason.
    with pytest.raises(ResultsDifferError, match=r"results differ|does not run \(with"):
        verify_models(*pair(FAULTS, model, name, seed), VerifyOptions(seed=seed))


@pytest.mark.parametrize(("model", "name"), names(REWRITES))
def test_a_right_rewrite_raises_no_alarm(model, name, seed=0):
    assert len(verify_models(*pair(REWRITES, model, name, seed), VerifyOptions(seed=seed)).input_shapes) > 5


def test_the_docs_give_these_counts():
    docs = " ".join((Path(__file__).parents[2] / "docs/verification.md").read_text().split())
    faults, rewrites = len(names(FAULTS)), len(names(REWRITES))
    assert f"{faults} of {faults} planted faults" in docs
    assert f"0 of {rewrites} right rewrites" in docs
