"""Right models pass and wrong ones fail, whatever they take and give."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx.inliner
import pytest

from untranspose import ir
from untranspose.errors import BadInputError, ResultsDifferError
from untranspose.runtime import Session
from untranspose.verify import VerifyOptions, verify_models

from support import parse

HEADER = '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]>'
SAME, SWAPPED = "Transpose<perm=[0,1]>", "Transpose<perm=[1,0]>"


def model(text):
    return parse(HEADER + text)


def branch(condition, then, other):
    return f"""If({condition}) <then_branch = a () => (float[3,3] t) {{ t = {then} }},
        else_branch = b () => (float[3,3] e) {{ e = {other} }}>"""


TYPES = ["float", "double", "float16", "int64", "int32", "int8", "uint8", "bool", "string", "bfloat16", "float8e5m2"]
# In each, MOVE is the identity in the right model and a transposition in the wrong one.
KINDS = {
    **{kind: f"g ({kind}[5,5] x) => ({kind}[5,5] y) {{ y = MOVE(x) }}" for kind in TYPES},
    "int4": "g (int4[4,4] x) => (int4[4,4] y) { f = Cast<to=1>(x)  m = MOVE(f)  y = Cast<to=22>(m) }",
    "sequence": """g (seq(float[3,3]) s) => (seq(float[3,3]) r) <int64 i = {1}> {
        x = SequenceAt(s, i)  m = MOVE(x)  r = SequenceInsert(s, m) }""",
    "optional": """g (optional(float[3,3]) o) => (optional(float[3,3]) r) {
        x = OptionalGetElement(o)  m = MOVE(x)  r = Optional(m) }""",
    "optional left out": "g (float[3,3] x, optional(float[3,3]) o) => (float[3,3] y) { c = OptionalHasElement(o)  y = "
    + branch("c", "OptionalGetElement(o)", "MOVE(x)")
    + "}",
    "map": """g (map(string, float) d) => (seq(map(int64, float)) r) <int64[2] s = {2, 2}> {
        v = ai.onnx.ml.DictVectorizer<string_vocabulary=["a","b","c","d"]>(d)  x = Reshape(v, s)  m = MOVE(x)
        r = ai.onnx.ml.ZipMap<classlabels_int64s=[4,5]>(m) }""",
    "true": f"g (float[3,3] x, bool c) => (float[3,3] y) {{ y = {branch('c', 'MOVE(x)', 'Neg(x)')} }}",
    "false": f"g (float[3,3] x, bool[1] c) => (float[3,3] y) {{ y = {branch('c', 'Neg(x)', 'MOVE(x)')} }}",
    "one of two booleans": "g (float[3,3] x, bool a, bool b) => (float[3,3] y) { c = Xor(a, b)  y = "
    + branch("c", "MOVE(x)", "Neg(x)")
    + "}",
    "a particular number": "g (float[3,3] x, int64 n) => (float[3,3] y) <int64 k = {22050}> { c = Equal(n, k)  y = "
    + branch("c", "MOVE(x)", "Neg(x)")
    + "}",
    "overridden weight": "g (float[3,3] w) => (float[3,3] y) <float[3,3] w = {1,2,3,2,4,5,3,5,6}> { y = MOVE(w) }",
    "overridden zeros": "g (float[3,3] w) => (float[3,3] y) <float[3,3] w = {0,0,0,0,0,0,0,0,0}> { y = MOVE(w) }",
    "random": "g (float[3,3] x) => (float[3,3] y) { r = RandomNormalLike(x)  m = MOVE(r)  y = Add(x, m) }",
    "dropout": """g (float[4,4] x) => (float[4,4] y) <float p = {0.5}, bool train = {1}> {
        d = Dropout(x, p, train)  y = MOVE(d) }""",
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_permutation_is_caught(kind, capfd):
    right, wrong = (model(KINDS[kind].replace("MOVE", move)) for move in (SAME, SWAPPED))
    untouched = right.SerializeToString()
    assert verify_models(right, right).max_error == 0
    with pytest.raises(ResultsDifferError, match="results differ in output"):
        verify_models(right, wrong)
    assert right.SerializeToString() == untouched
    assert capfd.readouterr() == ("", "")


def test_random_operators_keep_their_seeds_when_others_move_or_go():
    def graph(body):
        return model(f"g (float[6] x) => (float[6] y) {{ {body} }}")

    original = graph("dead = RandomNormalLike(x)  a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b)")
    assert (
        verify_models(original, graph("b = RandomNormalLike(x) a = RandomNormalLike(x) y = Sub(a, b)")).max_error == 0
    )
    with pytest.raises(ResultsDifferError):
        verify_models(original, graph("a = RandomNormalLike(x)  y = Sub(a, a)"))


def test_a_random_operator_keeps_its_seed_when_its_function_is_inlined():
    original = parse("""<ir_version: 9, opset_import: ["" : 18, "lab" : 1]>
        g (float[6] x) => (float[6] y) { a = lab.Noise(x)  b = RandomUniformLike(x)  y = Sub(a, b) }
        <domain: "lab", opset_import: ["" : 18]> Noise (u) => (v) { v = RandomUniformLike(u) }""")
    assert verify_models(original, onnx.inliner.inline_local_functions(original)).max_error == 0


def deep_net(swapped):
    """Sixty dense layers. Swapped, each sums its products in another order."""
    rng, order = np.random.default_rng(0), np.random.default_rng(1).permutation(64)
    body = " ".join(
        f"p{i} = Gather<axis=1>(h{i}, order)  m{i} = MatMul(p{i}, w{i})  r{i} = Relu(m{i})  h{i + 1} = Add(r{i}, h{i})"
        for i in range(60)
    )
    net = model(f"g (float[N,64] h0) => (float[N,64] y) {{ {body} y = Relu(m59) }}")
    order = order if swapped else np.arange(64)
    weights = {f"w{i}": (rng.standard_normal((64, 64)) / 16).astype("f")[order] for i in range(60)}
    net.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in {**weights, "order": order}.items())
    return net


@pytest.mark.parametrize("seed", range(3))
def test_another_order_of_summation_passes(seed):
    verification = verify_models(deep_net(False), deep_net(True), VerifyOptions(seed=seed))
    assert 0 < verification.relative_error < 1e-5


def test_a_result_that_is_all_cancellation_passes():
    text = """g (float[9,200] x) => (float[9,1] y) <int64[1] a = {1}> {
        m = ReduceMean(x, a)  d = Sub(x, m)  BODY }"""
    across = "t = Transpose(d)  z = Constant<value_ints=[0]>()  s = ReduceSum(t, z)  y = Transpose(s)"
    assert verify_models(
        model(text.replace("BODY", "y = ReduceSum(d, a)")), model(text.replace("BODY", across))
    ).max_error


def test_a_chaotic_model_is_compared_piece_by_piece():
    def chaotic(scaling, last="Identity"):
        return model(f"""g (float[9,9] x) => (float[9,9] y) <float third = {{0.33333334}}, float three = {{3}},
            float big = {{1e7}}> {{ s = {scaling}  b = Mul(s, big)  w = Sin(b)  y = {last}(w) }}""")

    original = chaotic("Div(x, three)")
    (warning,) = verify_models(original, chaotic("Mul(x, third)")).warnings
    assert "piece by piece" in warning
    for wrong in (chaotic("Mul(x, three)"), chaotic("Mul(x, third)", "Transpose")):
        with pytest.raises(ResultsDifferError):
            verify_models(original, wrong)


@pytest.mark.parametrize(("body", "word"), [("y = Sub(x, x)", "constant"), ("z = Sub(x, x) y = Div(z, z)", "all NaN")])
def test_an_output_that_proves_nothing_gets_a_warning(body, word):
    net = model(f"g (float[4] x) => (float[4] y) {{ {body} }}")
    (warning,) = verify_models(net, net).warnings
    assert f"output 'y' is {word}" in warning


def test_a_faint_signal_is_made_louder_or_else_warned_of():
    def faint(gain, move):
        return model(f"""g (float[3,3] x) => (float[3,3] y) <float gain = {{{gain}}}, float[3] bias = {{1, 2, 3}}> {{
            m = {move}(x)  s = Mul(m, gain)  y = Add(s, bias) }}""")

    with pytest.raises(ResultsDifferError):
        verify_models(faint(3e-6, SAME), faint(3e-6, SWAPPED))
    assert "same on all test inputs" in verify_models(faint(1e-20, SAME), faint(1e-20, SAME)).warnings[0]


@pytest.mark.parametrize(
    "other",
    [
        "g (float[N,3] z) => (float[N,3] y) { y = Neg(z) }",
        "g (float[N,3] x, float[1] more) => (float[N,3] y) { y = Neg(x) }",
        "g (float[N,3] x) => (float[N,3] z) { z = Neg(x) }",
        "g (double[N,3] x) => (double[N,3] y) { y = Neg(x) }",
        "g (float[N,4] x) => (float[N,4] y) { y = Neg(x) }",
        "g (float[N,3] x) => (float[N,3,1] y) { y = Neg(x) }",
    ],
)
def test_interfaces_must_match(other):
    with pytest.raises(ResultsDifferError, match="interfaces differ"):
        verify_models(model("g (float[N,3] x) => (float[N,3] y) { y = Neg(x) }"), model(other))


@pytest.mark.parametrize(("body", "verb"), [("y = Nonsense(x)", "load"), ("t = Transpose(x)  y = Add(x, t)", "run")])
def test_a_new_model_that_does_not_run_differs(body, verb):
    text = "g (float[N,M] x) => (float[N,M] y) {{ {} }}"
    with pytest.raises(ResultsDifferError, match=f"does not {verb}, though the original does"):
        verify_models(model(text.format("y = Add(x, x)")), model(text.format(body)))


def test_the_new_model_must_run_with_optimizations_on_where_the_original_does():
    # onnxruntime's own transpose optimizer overlooks the `axes` of Pad.
    head = "g (float[2,3,5] x) => (float[] y) <int64[2] pads = {1, 1}, int64[1] axes = {1}, int64[1] last = {2}>"
    plain = model(head + "{ y = Pad(x, pads, , last) }")
    tripping = model(
        head + "{ t = Transpose<perm=[0,2,1]>(x) p = Pad(t, pads, , axes) y = Transpose<perm=[0,2,1]>(p) }"
    )
    with pytest.raises(ResultsDifferError, match="optimizations on"):
        verify_models(plain, tripping)
    assert "neither model runs" in verify_models(tripping, tripping).warnings[0]


def test_pinned_sizes_frozen_weights_and_changed_layouts():
    original = model("g (float[N,H,3] x, float[3] w) => (float[N,H,3] y) <float[3] w = {1, 2, 3}> { y = Mul(x, w) }")
    new = model("g (float[N,3,9] x) => (float[N,3,9] y) <float[3,1] w = {1, 2, 3}> { y = Mul(x, w) }")

    def swap(array):
        return array.transpose(0, 2, 1)

    edges = [SimpleNamespace(name=n, side=s, to_new=swap, to_old=swap) for n, s in (("x", "input"), ("y", "output"))]
    verification = verify_models(original, new, edges=edges)
    assert {run["x"][1:] for run in verification.input_shapes} == {(9, 3)}
    assert len(verification.warnings) == 2
    data = VerifyOptions(test_data={"x": np.arange(27).reshape(1, 9, 3)})
    assert verify_models(original, new, data, edges).input_shapes[0] == {"x": (1, 9, 3)}


def test_links_in_a_cache_with_one_model_in_memory_at_a_time(tmp_path, monkeypatch):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "snapshot").mkdir()
    onnx.save(deep_net(False), tmp_path / "blobs/1", save_as_external_data=True, location="model.data")
    (tmp_path / "blobs/model.data").rename(tmp_path / "blobs/2")
    (tmp_path / "snapshot/model.onnx").symlink_to("../blobs/1")
    (tmp_path / "snapshot/model.data").symlink_to("../blobs/2")
    events, load, close = [], Session.load, Session.__exit__
    monkeypatch.setattr(Session, "load", lambda self: (events.append("load"), load(self))[1])
    monkeypatch.setattr(Session, "__exit__", lambda self, *_: (events.append("close"), close(self))[1])
    path = tmp_path / "snapshot/model.onnx"
    assert verify_models(path, ir.load(path)).max_error == 0
    assert events == ["load", "close"] * 3


@pytest.mark.parametrize("name", ["m.onnxtxt", "m.json", "m.textproto", "m.ONNX"])
def test_every_format_is_read(tmp_path, name):
    net = model("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    ir.save(ir.load(net), tmp_path / name)
    assert verify_models(tmp_path / name, net).outputs[0].name == "y"
    with pytest.raises(BadInputError, match="no such file"):
        verify_models(net, tmp_path / "absent.onnx")


def test_many_pinned_inputs_get_one_warning():
    original, new = (model(f"g (float[{n}] a, float[{n}] b) => (float[{n}] y) {{ y = Add(a, b) }}") for n in ("N", 5))
    (warning,) = verify_models(original, new).warnings
    assert "'a' and 1 more have pinned sizes" in warning
