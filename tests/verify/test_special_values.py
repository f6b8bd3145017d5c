"""Faults that only special values, far sizes or onnxruntime's optimizer show, and right rewrites that meet the same."""

import platform

import numpy as np
import onnx
import pytest

from untranspose.errors import ResultsDifferError
from untranspose.verify import Reference, VerifyOptions, verify_models
from untranspose.verify.runner import Runner

from support import parse

CONSTANTS = {"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "t": 0.3, "big": 5e4, "eps": 1e-7, "k": 1.5, "k2": 1.503}
CONSTANTS |= {"tiny": 1e-10, "n0": 0, "n3": 3, "pad": 777}
CONSTANTS |= {f"i{number}": [number] for number in (0, 1, 2, 700, 3000)}
WEIGHTS = {"w": (8, 8), "table": (1000, 4), "kernel": (1, 1, 4)}
ROWS, FIXED, IDS, WAVE = "float[N,T] x", "float[5,8] x", "int64[N,T] x", "float[N,1,T] x"
PEAK = "a = Abs(x)  p = ReduceMax(a, i1)"

# The inputs, the original, the wrong model, and the run that tells them apart.
FAULTS = {
    "a guard for silence": (
        ROWS,
        "a = Abs(x)  p = ReduceMax(a)  z = Equal(p, zero)  d = Where(z, one, p)  y = Div(x, d)",
        "a = Abs(x)  p = ReduceMax(a)  y = Div(x, p)",
        "all zeros",
    ),
    "the same ahead of a layer": (
        FIXED,
        f"{PEAK}  d = Max(p, tiny)  u = Div(x, d)  y = MatMul(u, w)",
        f"{PEAK}  u = Div(x, p)  y = MatMul(u, w)",
        "all zeros",
    ),
    "one input at 0": (
        f"{FIXED}, float[5,8] v",
        "s = Sign(v)  y = Mul(x, s)",
        "c = Less(v, zero)  n = Neg(x)  y = Where(c, n, x)",
        "v all zeros",
    ),
    "padding counted in a mean": (
        FIXED,
        f"{PEAK}  m = Sign(p)  n = ReduceMean(m)  d = Max(n, tiny)  s = ReduceMean(x, i0)  y = Div(s, d)",
        "y = ReduceMean(x, i0)",
        "zero-padded rows",
    ),
    "Ceil for Floor plus one": (
        ROWS,
        "a = Abs(x)  m = Max(a, t)  y = Ceil(m)",
        "a = Abs(x)  m = Max(a, t)  f = Floor(m)  y = Add(f, one)",
        "whole numbers",
    ),
    "halves rounded up": (ROWS, "y = Round(x)", "h = Add(x, half)  y = Floor(h)", "own constants"),
    "a threshold's other side": (ROWS, "y = GreaterOrEqual(x, t)", "y = Greater(x, t)", "own constants"),
    "the same behind a shift, ahead of a layer": (
        FIXED,
        "m = Mul(x, two)  s = Sub(m, k)  c = LessOrEqual(s, one)  u = Where(c, zero, x)  y = MatMul(u, w)",
        "m = Mul(x, two)  s = Sub(m, k)  c = Less(s, one)  u = Where(c, zero, x)  y = MatMul(u, w)",
        "own constants",
    ),
    "the same in an attribute": (
        ROWS,
        "y = ThresholdedRelu<alpha=0.3>(x)",
        "c = Less(x, t)  y = Where(c, zero, x)",
        "own constants",
    ),
    "the same for a maximum": (
        "float[2,99] x",
        "p = ReduceMax(x)  y = Greater(p, t)",
        "p = ReduceMax(x)  y = GreaterOrEqual(p, t)",
        "throughout",
    ),
    "a far limit": (ROWS, "y = Identity(x)", "y = Min(x, big)", "own constants"),
    "a padding token": (
        "int64[2,5] x",
        "e = Gather(table, x)  c = Equal(x, pad)  u = Unsqueeze(c, i2)  y = Where(u, zero, e)",
        "y = Gather(table, x)",
        "own constants",
    ),
    "indices clamped": (IDS, "y = Gather(table, x)", "i = Abs(x)  y = Gather(table, i)", "negative indices"),
    "the same into computed data": (
        f"{FIXED}, int64[3] j",
        "y = Gather(x, j)",
        "i = Max(j, n0)  y = Gather(x, i)",
        "negative indices",
    ),
    "a remainder's sign": (IDS, "y = Mod(x, n3)", "y = Mod<fmod=1>(x, n3)", "negative numbers"),
    "a cut at 3000": (ROWS, "y = Neg(x)", "c = Slice(x, i0, i3000, i1)  y = Neg(c)", "T=3001"),
    "the same behind strides": (
        WAVE,
        "y = Conv<strides=[80]>(x, kernel)",
        "c = Conv<strides=[80]>(x, kernel)  y = Slice(c, i0, i3000, i2)",
        "T=240004",
    ),
    "a size clamped": (ROWS, "y = Shape(x)", "s = Shape(x)  y = Min(s, i3000)", "=3001"),
    "a size in float16": (ROWS, "y = Shape(x)", "s = Shape(x)  h = Cast<to=10>(s)  y = Cast<to=7>(h)", "=2049"),
    "a table of positions cut short": (
        ROWS,
        "n = Shape<start=1>(x)  y = Slice(table, i0, n)",
        "n = Shape<start=1>(x)  c = Slice(table, i0, i700)  y = Slice(c, i0, n)",
        "",
    ),
}
NORM = "m = ReduceMean(h, i1)  d = Sub(h, m)  s = Mul(d, d)  v = ReduceMean(s, i1)  e = Add(v, eps)  r = Sqrt(e)"
REWRITES = {
    "NaN in both": (ROWS, f"{PEAK}  y = Div(x, p)", f"{PEAK}  r = Reciprocal(p)  y = Mul(x, r)"),
    "a flat row normalized": (
        "float[5,77] x",
        f"h = Add(x, t)  {NORM}  y = Div(d, r)",
        "h = Add(x, t)  s = Shape<start=1>(x)  g = Expand(one, s)  y = LayerNormalization<epsilon=1e-7>(h, g)",
    ),
    "ties behind a layer": (
        "float[99,8] x",
        "s = Add(x, t)  h = MatMul(s, w)  y = ArgMax(h)",
        """s = Add(x, t)  g = MatMul(s, w)  n = Shape<end=1>(x)  f = Expand(eps, n)  c = CumSum(f, n0)  l = Log(c)
        o = Sin(l)  e = Mul(o, eps)  u = Unsqueeze(e, i1)  d = Mul(g, u)  h = Add(g, d)  y = ArgMax(h)""",
    ),
    "indices that the original refuses": (IDS, "i = Sub(x, pad)  y = Gather(table, i)", None),
}


def build(inputs, body, outputs="y"):
    model, rng = parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset=21, ir_version=10), np.random.default_rng(0)
    arrays = {name: rng.standard_normal(shape) for name, shape in WEIGHTS.items()}
    arrays |= {name: np.array(value) for name, value in CONSTANTS.items()}
    for name in sorted({name for node in model.graph.node for name in node.input} & set(arrays)):
        array = arrays[name].astype("f") if arrays[name].dtype.kind == "f" else arrays[name]
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_at_an_edge_is_caught(name):
    inputs, right, wrong, run = FAULTS[name]
    with pytest.raises(ResultsDifferError, match=rf"results differ.*\(with .*{run}"):
        verify_models(build(inputs, right), build(inputs, wrong))


@pytest.mark.parametrize("name", REWRITES)
def test_rounding_at_an_edge_raises_no_alarm(name):
    inputs, right, other = REWRITES[name]
    assert not verify_models(build(inputs, right), build(inputs, other or right)).untried


@pytest.mark.parametrize("given", [{"test_data": {"x": np.ones((3, 4))}}, {"test_input_shapes": {"x": (3, 4)}}])
@pytest.mark.parametrize("name", ["a far limit", "a cut at 3000", "a guard for silence"])
def test_given_inputs_add_to_the_edge_cases(name, given):
    inputs, right, wrong, _ = FAULTS[name]
    with pytest.raises(ResultsDifferError):
        verify_models(build(inputs, right), build(inputs, wrong), VerifyOptions(**given))


def test_edge_cases_start_from_given_inputs_where_none_can_be_made_up():
    body = "i = Sub(key, far)  g = Gather(x, i)  y = {}(g{})"
    right, wrong = (
        parse(
            f"g (float[3,2] x, int64 key) => (y) <int64 far = {{123456}}, float k = {{6}}> {{ {body.format(*words)} }}"
        )
        for words in (("Identity", ""), ("Min", ", k"))
    )
    with pytest.raises(ResultsDifferError, match="values times 16"):
        verify_models(right, wrong, VerifyOptions(test_data={"x": np.ones((3, 2)), "key": 123457}))


def test_small_runs_are_made_without_any_budget():
    inputs, right, wrong, run = FAULTS["a threshold's other side"]
    with pytest.raises(ResultsDifferError, match=run):
        verify_models(build(inputs, right), build(inputs, wrong), VerifyOptions(budget=0))


def test_a_slow_machine_makes_the_same_runs(monkeypatch):
    model, run = build(ROWS, "c = Slice(x, i0, i3000, i1)  y = Neg(c)"), Runner.run
    quick, hours = verify_models(model, model), iter(range(0, 10**9, 3600))

    def slowly(self, *arguments, **keywords):
        outputs, self.seconds = run(self, *arguments, **keywords), next(hours)
        return outputs

    monkeypatch.setattr(Runner, "run", slowly)
    assert verify_models(model, model) == quick


def test_runs_follow_from_the_estimated_work():
    model = build("float[T,8] x", "u = Transpose(x)  s = MatMul(x, u)  c = Slice(s, i0, i3000)  y = ReduceSum(c)")
    assert verify_models(model, model, VerifyOptions(budget=0.001)).untried == ("T=3001",)


def test_each_output_has_the_tolerance_of_its_own_paths():
    def model(first, second):
        body = f"y = Mul(x, {first})  h = Cast<to=10>(x)  f = Cast<to=1>(h)  z = Mul(f, {second})"
        return build(ROWS, body, "float[N,T] y, float[N,T] z")

    assert verify_models(model("k", "k"), model("k", "k2")).max_error
    with pytest.raises(ResultsDifferError, match="'y'"):
        verify_models(model("k", "k"), model("k2", "k"))


def test_a_float16_input_that_is_widened_at_once_loosens_nothing():
    right, wrong = (build("float16[N,T] x", f"f = Cast<to=1>(x)  y = Mul(f, {gain})") for gain in ("k", "k2"))
    with pytest.raises(ResultsDifferError):
        verify_models(right, wrong)


def test_an_output_that_is_about_0_proves_nothing():
    model = build("float[9,77] x", "m = ReduceMean(x, i1)  d = Sub(x, m)  y = ReduceMean(d, i1)")
    assert "'y' is about 0 on the test inputs, which proves nothing" in verify_models(model, model).warnings[0]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc fills new memory on request")
def test_memory_that_the_original_leaves_unwritten_is_no_fault():
    # At T=1 the second half is empty. Concat does not check its shape, and leaves room for it.
    halves = "a, b = Split<axis=1, num_outputs=2>(x)  c = Concat<axis=0>(a, b)"
    at_1 = "n = Shape<start=1, end=2>(x)  e = Equal(n, i1)  y = Where(e, big, c)"
    right, other = (build("float[N,T,99] x", f"{halves}  {last}") for last in ("y = Identity(c)", at_1))
    assert all(run["x"][1] != 1 or 0 in run["x"] for run in verify_models(right, other).input_shapes)


def test_results_are_compared_with_optimizations_on_too(monkeypatch):
    right, run = build(FIXED, "y = Neg(x)"), Runner.run

    def miscompiled(spoils):
        def spoilt(self, *arguments, **keywords):
            is_spoilt = self.settings.optimized and spoils(self.model)
            return [data * np.float32(1.1) if is_spoilt else data for data in run(self, *arguments, **keywords)]

        monkeypatch.setattr(Runner, "run", spoilt)

    reference = Reference(right)
    miscompiled(lambda model: True)
    assert reference.check(right).max_error == 0
    miscompiled(lambda model: model is not reference.bench.original)
    with pytest.raises(ResultsDifferError, match="optimizations on") as caught:
        reference.check(right)
    assert caught.value.only_optimized


def test_a_mean_that_is_nearer_the_truth_than_the_originals_is_no_fault():
    """onnxruntime sums a leading axis term by term, so that the errors of equal terms add up."""
    head = '<ir_version: 8, opset_import: ["": 17]> g (float[400000,2] x) => (float[1,2] y) {'
    head += "k = Constant<value = float[2] {0.1, 0.7}>()  a = Add(x, k)"
    rough = onnx.parser.parse_model(head + "  y = ReduceMean<axes=[0]>(a) }")
    fine = head + "  d = Cast<to=11>(a)  m = ReduceMean<axes=[0]>(d)  y = Cast<to=1>(m) }"
    verify_models(rough, onnx.parser.parse_model(fine))
    wrong = onnx.parser.parse_model(fine.replace("0.7", "0.71"))
    with pytest.raises(ResultsDifferError):
        verify_models(rough, wrong)
