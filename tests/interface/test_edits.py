"""Another batch size, other sides, `--constant`, `--rename` and formulas, through the command line."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import untranspose
from untranspose.interface import batch

from support import ops, parse, run

# name: the graph for one row, and the axis of the batch in its output
ONE_ROW = {
    "literal reshapes": (
        """g (float[1,4,6] x) => (float[1,24] y) <int64[3] heads = {4,2,3}, int64[2] flat = {1,24}> {
        a = Reshape(x, heads) t = Transpose<perm=[0,2,1]>(a) s = MatMul(a, t) p = Softmax(s) o = MatMul(p, a)
        y = Reshape(o, flat) }""",
        0,
    ),
    "class token": (
        "g (float[1,4,2] x) => (float[1,5,2] y) <float[1,1,2] token = {1,2}> { y = Concat<axis=1>(token, x) }",
        0,
    ),
    "windows with a mask": (
        """g (float[1,4,3] x) => (float[1,12] y)
        <int64[3] windows = {2,2,3}, float[2,1,1] mask = {1,5}, int64[2] flat = {1,-1}> {
        a = Reshape(x, windows) b = Add(a, mask) y = Reshape(b, flat) }""",
        0,
    ),
    "time first": (
        """g (float[1,4,2] x) => (float[1,1,1] y)
        <float[1,1,2] w = {1,-2}, float[1,1,1] r = {0.5}, float[1,1,1] h = {0.25}> {
        t = Transpose<perm=[1,0,2]>(x) all, y = RNN<hidden_size=1>(t, w, r, "", "", h) }""",
        -2,
    ),
    "literal slice, resize and expand": (
        """g (float[1,1,3,4] x) => (float[1,2,4,6] y)
        <int64[4] from = {0,0,1,1}, int64[4] to = {1,1,3,4}, int64[4] sizes = {1,1,4,6}, int64[4] wide = {1,2,4,6}> {
        a = Slice(x, from, to) b = Resize(a, "", "", sizes) y = Expand(b, wide) }""",
        0,
    ),
    "embedding": (
        """g (float[1,5] x) => (float[1,5,3] y) <float[2,3] table = {1,2,3,4,5,6}, float half = {0.5}> {
        high = Greater(x, half) ids = Cast<to=7>(high) y = Gather(table, ids) }""",
        0,
    ),
    "measured batch": (
        """g (float[1,8,1,3] x) => (float[1,2,2,6] y) {
        n = Size(x) f = Cast<to=1>(n) d = DepthToSpace<blocksize=2>(x) y = Div(d, f) }""",
        0,
    ),
}
TWO_ROWS = """g (float[2,4,2] x) => (float[10,2] y)
    <float[2,1,2] token = %s, float[1,5,1] places = {1,2,3,4,5}, int64[2] flat = {10,2}> {
    c = Concat<axis=1>(token, x) p = Add(c, places) s = Softmax<axis=1>(p) y = Reshape(s, flat) }"""
MERGED = """g (float[N,3] x, bool[1] use_cache, int64 sr) => (float[N,3] y) {
    rate = Cast<to=1>(sr)
    z = If(use_cache) <then_branch = a () => (float[N,3] s) { s = Sin(x) },
                       else_branch = b () => (float[N,3] c) { c = Cos(x) }>
    y = Mul(z, rate)
}"""
CONVOLUTIONAL = """g (float[1,1,4,6] x) => (float[1,1,3,6] y) <float[1,1,2,1] w = {1,2}> { y = Conv(x, w) }"""
MASKED = """g (float[1,seq,4] x, float[1,past_seq,4] past, float[1,"past_seq + %s",1] mask) => (float[1,?,4] y) {
    c = Concat<axis=1>(past, x) y = Mul(c, mask) }"""


@pytest.fixture
def optimize(workdir, cli):
    def call(text, *flags):
        onnx.save(text if isinstance(text, onnx.ModelProto) else parse(text), "in.onnx")
        done = cli("optimize", "in.onnx", "out.onnx", "--no-time", *flags)
        done.model = onnx.load("out.onnx") if done.code == 0 else None
        done.text = " ".join((done.out + done.err).split())
        return done

    return call


def signature(values):
    return {v.name: [dim.dim_param or dim.dim_value for dim in v.type.tensor_type.shape.dim] for v in values}


def random(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@pytest.mark.parametrize("name", ONE_ROW)
@pytest.mark.parametrize("size", [3, "batch"])
def test_another_batch_gives_each_row_its_own_result(optimize, name, size):
    text, axis = ONE_ROW[name]
    rest = signature(parse(text).graph.input)["x"][1:]
    is_verified = size == "batch" and name in ("literal reshapes", "time first")  # the others take only time
    done = optimize(text, "--input-shape", f"x:{size},{','.join(map(str, rest))}", *["--no-verify"] * (not is_verified))
    assert done.code == 0, done.text
    onnx.checker.check_model(done.model, full_check=True)
    assert signature(done.model.graph.input)["x"] == [size, *rest]
    assert signature(done.model.graph.output)["y"][axis] == size
    x = random(3, *rest)
    rows = [run(parse(text), {"x": row[None]})[0] for row in x]
    np.testing.assert_allclose(run(done.model, {"x": x})[0], np.concatenate(rows, axis), atol=1e-6)


@pytest.mark.parametrize("size", [1, 3, "batch"])
def test_a_batch_above_one_can_change(optimize, size):
    text = TWO_ROWS % "{1,2,1,2}"
    done = optimize(text, "--input-shape", f"x:{size},4,2")
    assert done.code == 0 and "ran on 2 rows at a time" in done.text, done.text
    x = random(5 if size == "batch" else size, 4, 2)
    rows = [run(parse(text), {"x": np.stack([row, row])})[0][:5] for row in x]
    np.testing.assert_allclose(run(done.model, {"x": x})[0], np.concatenate(rows), atol=1e-6)


def test_the_original_judges_whether_the_rows_of_a_constant_are_equal(optimize, monkeypatch):
    monkeypatch.setattr(batch._Batcher, "_require_equal_rows", lambda *_: None)
    assert optimize(TWO_ROWS % "{1,2,1,3}", "--input-shape", "x:3,4,2").code == 1


@pytest.mark.parametrize(
    "node",
    [
        "y = Softmax<axis=0>(x)",
        "y = ReduceMax(x)",
        "y = Concat<axis=0>(x, x)",
        "y = RandomNormalLike(x)",
        "t = Transpose(x) y = MatMul(t, x)",
        "q, s, z = DynamicQuantizeLinear(x) y = Cast<to=1>(q)",
    ],
)
def test_where_rows_mix_the_node_is_named(optimize, node):
    done = optimize(f"g (float[1,4] x) => (float[?,?] y) {{ {node} }}", "--input-shape", "x:3,4")
    culprit = "'q'" if "Dynamic" in node else "'y'"
    assert done.code == 2 and "cannot change the batch size" in done.text and culprit in done.text


def test_the_original_judges_a_new_batch(optimize, monkeypatch):
    def interleaved(self, value, shape, place):  # the copies of the mask in the wrong order
        return self.build.reshape(self.build.Expand(value, self.build.vector([2, 3, 1])), (6, 1, 1))

    monkeypatch.setattr(batch._Batcher, "_repeated", interleaved)
    assert optimize(ONE_ROW["windows with a mask"][0], "--input-shape", "x:3,4,3").code == 1


def test_a_convolutional_model_takes_other_sides(optimize):
    done = optimize(CONVOLUTIONAL, "--input-shape", "2,1,7,width")
    assert signature([*done.model.graph.input, *done.model.graph.output]) == {
        "x": [2, 1, 7, "width"],
        "y": [2, 1, 6, "width"],
    }
    x = random(2, 1, 7, 5)
    np.testing.assert_allclose(run(done.model, {"x": x})[0], x[:, :, :-1] + 2 * x[:, :, 1:], atol=1e-6)


@pytest.mark.parametrize(
    ("text", "shape", "cause"),
    [
        (ONE_ROW["literal reshapes"][0], "1,8,6", "Reshape 'a' is written for the present sizes"),
        (CONVOLUTIONAL, "1,1,1,6", "Conv 'y' cannot take"),
        (TWO_ROWS % "{1,2,1,3}", "x:3,4,2", "'token' keeps its 2 rows, which may differ"),
        (
            "g (float[2,4] x, float[2,4] m) => (float[2,4] y) { n = Neg(m) y = Add(x, n) }",
            "x:3,4",
            "'m' keeps its 2 rows",
        ),
        ("g (float[2,4] x) => (float[2,4] y) { y = Softmax<axis=0>(x) }", "3,4", "at Softmax 'y', it may mix"),
        ("g (float[2,3] x) => (float[3,2] y) <int64[2] s = {3,2}> { y = Reshape(x, s) }", "4,3", "it may mix"),
    ],
)
def test_sizes_that_the_original_cannot_judge_are_refused(optimize, text, shape, cause):
    done = optimize(text, "--input-shape", shape)
    assert done.code == 2 and cause in done.text


def test_constants_fold_what_follows(optimize):
    np.save("sr.npy", np.array(8))
    done = optimize(MERGED, "--constant", "use_cache=True", "--constant", "sr=sr.npy")
    assert (signature(done.model.graph.input), ops(done.model)) == ({"x": ["N", 3]}, ["Sin", "Mul"])
    assert "no run took" not in done.text
    np.testing.assert_allclose(run(done.model, {"x": random(2, 3)})[0], 8 * np.sin(random(2, 3)), rtol=1e-5)


def test_the_empty_caches_of_a_merged_decoder_cost_no_runs_and_no_warning(optimize):
    text = """g (float[B,H,T,D] x, bool use_cache) => (float[B,H,T,D] y, float[?,?,?,?] cache) {
        y = Sin(x)
        cache = If(use_cache) <then_branch = a () => (float[0,4,1,2] e) { e = Constant<value = float[0,4,1,2] {}>() },
                               else_branch = b () => (float[B,H,T,D] c) { c = Cos(x) }> }"""
    assert "too long" not in optimize(text).text
    assert "Warning" not in optimize(text, "--constant", "use_cache=true").text


def test_rename_inputs_outputs_and_sizes(optimize):
    names = ["x=z", "y=x", "N=batch", "sr=rate"]  # each is in use, inside or outside
    done = optimize(MERGED, *(f"--rename={pair}" for pair in names), "--constant", "use_cache=0")
    onnx.checker.check_model(done.model, full_check=True)
    graph = done.model.graph
    assert (signature(graph.input), signature(graph.output)) == ({"z": ["batch", 3], "rate": []}, {"x": ["batch", 3]})
    result = run(done.model, {"z": random(2, 3), "rate": np.array(2)})[0]
    np.testing.assert_allclose(result, 2 * np.cos(random(2, 3)), rtol=1e-5)


def test_the_library_takes_arrays_and_names(tmp_path):
    flags = {"constant": {"use_cache": np.array([True])}, "rename": {"x": "z"}, "input_shape": {"z": ["rows", 3]}}
    result = untranspose.optimize(parse(MERGED), verify=False, html=tmp_path / "page.html", **flags)
    assert signature(result.model.graph.input) == {"z": ["rows", 3], "sr": []}
    assert untranspose.explain(parse(CONVOLUTIONAL), input_shape="batch,1,4,6").to_dict()["sizes"] == {"batch": 1}


def test_rows_that_mix_can_be_cut_off(optimize):
    text = "g (float[1,4] x) => (float[1,4] y) { a = Sin(x) y = Softmax<axis=0>(a) }"
    done = optimize(text, "--outputs", "a", "--input-shape", "x:3,4")
    assert signature(done.model.graph.output) == {"a": [3, 4]}


def test_a_value_at_a_cut_can_be_renamed(optimize):
    done = optimize(MERGED, "--rename", "rate=hertz", "--outputs", "hertz", "--no-verify")
    assert list(signature(done.model.graph.output)) == ["hertz"]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--constant=sr=0.5", "the input holds int64"),
        ("--constant=sr=fast", "is no value"),
        ("--constant=x=1", "the input is [N,3]"),
        ("--constant=use_cach=1", "did you mean 'use_cache'"),
        ("--rename=x=sr", "two things the name 'sr'"),
        ("--rename=rate=r", "no input, output or size named 'rate'"),
        ("--rename=x", "write it like"),
    ],
)
def test_bad_constants_and_names(optimize, flag, cause):
    done = optimize(MERGED, flag)
    assert done.code == 2 and cause in done.text


@pytest.mark.parametrize(("term", "new", "length"), [("seq", 2, 9), ("1", 1, 8), ("1", 2, "past_seq + 1")])
def test_a_size_that_is_a_formula_is_pinned_with_its_terms(optimize, term, new, length):
    done = optimize(MASKED % term, "--dim", f"seq={new}", "--dim", "past_seq=7", "--no-verify")
    assert signature(done.model.graph.input)["mask"] == [1, length, 1]


def test_a_tail_needs_no_input_for_its_fixed_shape(optimize):
    text = "g (float[2,3] x) => (float[2,3] y) { a = Flatten<axis=0>(x) b = Sin(a) s = Shape(x) y = Reshape(b, s) }"
    assert signature(optimize(text, "--inputs", "b").model.graph.input) == {"b": [1, 6]}


def plugged(head="b = Neg(a) c = Neg(b)", limit=2, tail="y = Abs(found)", declared="<float[1,2] found>"):
    return parse(f"""<ir_version: 8, opset_import: ["" : 17, "TRT" : 1]>
    g (float[1,4] x) => (int32[1] n, float[1,2] y) {declared} {{
        a = Sin(x) {head} n, found = TRT.Plugin<limit={limit}>(c, x) {tail} }}""")


def test_the_proof_goes_around_an_operator_that_onnxruntime_lacks(optimize):
    done = optimize(plugged())
    assert ops(done.model) == ["Sin", "Plugin", "Abs"]
    assert "onnxruntime lacks TRT::Plugin" in done.text and done.text.count("Warning") == 1


@pytest.mark.parametrize("change", [{"head": "c = Neg(a)"}, {"limit": 3}, {"tail": "y = Neg(found)"}])
def test_a_difference_before_at_or_behind_such_an_operator_shows(workdir, cli, change):
    onnx.save(plugged(), "a.onnx")
    onnx.save(plugged(**change), "b.onnx")
    assert cli("verify", "a.onnx", "b.onnx").code == 1


def test_without_a_declared_shape_nothing_can_be_fed(optimize):
    assert optimize(plugged(declared="")).code == 3


def test_a_wrong_rule_ahead_of_such_an_operator_is_caught(optimize):
    Path("wrong.py").write_text(
        "from untranspose.rewrite import op, rule\n"
        "@rule(op.Sin('x'), exact=True)\n"
        "def wrong(match, build):\n"
        "    return build.Cos(match['x'])\n"
    )
    done = optimize(plugged(), "--plugin", "wrong.py")
    assert done.code == 1 and "results differ in output 'input 0 of n'" in done.text
