"""`--precision`, judged from outside: by onnxruntime, on inputs that the optimizer never saw."""

import json

import numpy as np
import onnx
import pytest

import untranspose
from untranspose import BadInputError, CannotVerifyError, ResultsDifferError
from untranspose.api import narrowing
from untranspose.precision.weights import round_weights
from untranspose.runtime.qnn import Estimate
from untranspose.verify.samples import read_samples

from support import operators_in_onnxruntime, run
from versions import needs_newest


def narrowed(model, samples, precision="int8", target="ort-cpu", **options):
    options = {"verify": False, **options}
    result = untranspose.optimize(model, precision=precision, target=target, test_data=samples, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result.model, result.report.narrowing


def error(before, after, feeds):
    old, new = (np.concatenate([run(each, feed, True)[0].ravel() for feed in feeds]) for each in (before, after))
    return np.sqrt(np.mean((old - new) ** 2)) / old.std()


def test_an_encoder_runs_in_int8_despite_a_loud_channel(encoder, tokens, tmp_path):
    after, record = narrowed(encoder, iter(tokens(8)), max_error=0.03, verify=True, time=False)
    assert record.layers == {"int8-dynamic": 2, "int8-rows": 1}
    assert (record.choosing, record.agreement.samples, record.opset) == (6, 2, None)
    assert 0 < error(encoder, after, tokens(4, length=33, seed=1)) < 0.03
    assert operators_in_onnxruntime(after, tmp_path).count("DynamicQuantizeMatMul") == 2
    assert after.ByteSize() < 0.3 * encoder.ByteSize()
    assert after.graph.input == encoder.graph.input


@pytest.mark.parametrize("shapes", [None, {"ids": (1, 96)}], ids=["any size", "pinned"])
def test_portable_writes_fixed_scales_that_onnxruntime_fuses(encoder, tokens, tmp_path, shapes):
    after, record = narrowed(encoder, tokens(8), target="portable", input_shape=shapes)
    assert record.layers == {"int8-fixed": 2, "int8-rows": 1}
    assert error(encoder, after, tokens(4, seed=1)) < 0.05
    assert not {"MatMul", "Gemm"} & set(operators_in_onnxruntime(after, tmp_path))


def test_convs_and_the_add_between_them_stay_in_int8(images, normal, tmp_path):
    after, record = narrowed(images, normal(8, 1, 32, 24, 24))
    assert (record.layers, record.opset) == ({"int8-fixed": 3}, 13)
    assert error(images, after, normal(2, 2, 32, 24, 24, seed=1)) < 0.05
    fused = operators_in_onnxruntime(after, tmp_path)
    assert [fused.count(op) for op in ("QLinearConv", "QLinearAdd", "QuantizeLinear")] == [3, 1, 1]


def test_a_pointwise_conv_may_take_a_dynamic_scale(build, normal):
    before = build("float[N,256,16,16] x, weight[256,256,1,1] w, weight[256] b: c = Conv(x, w, b)  y = Relu(c)")
    samples = [
        {"x": feed["x"] * np.where(np.arange(256) == 3, 99, 1)[:, None, None]} for feed in normal(4, 1, 256, 16, 16)
    ]
    after, record = narrowed(before, samples, max_error=0.02)
    assert record.layers == {"int8-dynamic": 1}
    assert error(before, after, [{"x": samples[-1]["x"].astype("f")}]) < 0.02


@pytest.mark.parametrize(
    "window", ["pads=[1,0,2,1]", "strides=[2,1], dilations=[1,2], pads=[0,1,0,1]", 'auto_pad="SAME_LOWER"']
)
def test_a_conv_may_become_a_product_of_patches(build, normal, window):
    before = build(f"float[N,64,H,W] x, weight[768,64,3,2] w, weight[768] b: y = Conv<{window}>(x, w, b)")
    samples = [{"x": feed["x"] * 4**at} for at, feed in enumerate(normal(4, 1, 64, 9, 8))]  # no fixed scale suits all
    after, record = narrowed(before, samples, max_error=0.03)
    assert record.layers == {"int8-dynamic": 1}
    assert error(before, after, normal(2, 2, 64, 6, 7, seed=1)) < 0.03


@pytest.mark.parametrize("target", ["portable", "ort-cpu"])
def test_quiet_tokens_get_scales_of_their_own(build, normal, target):
    before = build("""opset 17; float[N,T,256] x, weight[256,512] w, positive[512] g: p = MatMul(x, w)
        y = LayerNormalization(p, g)""")
    loudness = np.where(np.arange(128) == 0, 50, np.arange(128) > 1).astype("f")[:, None]  # one loud, and one of zeros
    given, unseen = ([{"x": feed["x"] * loudness} for feed in normal(4, 1, 128, 256, seed=seed)] for seed in (0, 1))
    after, record = narrowed(before, given, target=target, max_error=0.02)
    assert record.layers == {"int8-per-token": 1} and error(before, after, unseen) < 0.02


def test_a_layer_that_only_the_held_back_samples_show_to_be_delicate_is_the_one_given_up(build, normal):
    before = build("""float[128,256] x, float[1] gain, weight[256,256] u, weight[256,256] v: a = MatMul(x, u)
        b = MatMul(x, v)  c = Mul(b, gain)  s = Sin(c)  y = Add(a, s)""")
    samples = [{**feed, "gain": np.float32([0.01 if at < 6 else 300])} for at, feed in enumerate(normal(8, 128, 256))]
    _, record = narrowed(before, samples)
    assert [(each.name, each.reason) for each in record.stayed] == [("b", "error")]


@needs_newest  # onnxruntime 1.20 has no kernel for them
@pytest.mark.parametrize(("precision", "budget"), [("int8", 0.05), ("int4", 0.3)])
def test_one_row_gets_its_weights_in_blocks(build, normal, tmp_path, precision, budget):
    before = build("opset 17; float[N,512] x, weight[512,512] w: y = MatMul(x, w)")
    after, record = narrowed(before, normal(8, 1, 512), precision, max_error=budget)
    assert (record.layers, record.opset) == ({f"{precision}-blocks": 1}, 21)
    assert error(before, after, normal(4, 3, 512, seed=1)) < budget
    assert "MatMulNBits" in operators_in_onnxruntime(after, tmp_path)


def test_an_opset_that_the_user_named_does_not_rise(build, normal):
    before = build("opset 17; float[N,512] x, weight[512,512] w: y = MatMul(x, w)")
    after, record = narrowed(before, normal(4, 1, 512), opset=17)
    assert after.opset_import[0].version == 17 and record.layers == {"int8-dynamic": 1}


def test_the_budget_decides_and_nothing_that_misses_it_is_written(encoder, tokens):
    after, record = narrowed(encoder, tokens(8), max_error=1e-6)
    assert record.is_exact and error(encoder, after, tokens(2)) < 1e-5
    assert [(each.reason, each.error > 1e-3) for each in record.stayed] == [("error", True)] * 2


def test_the_choice_backs_off_when_other_samples_miss_the_budget(images, normal):
    samples = normal(8, 1, 32, 24, 24)
    samples[-1]["x"] *= 9  # far outside the ranges of the others
    after, record = narrowed(images, samples)
    assert "int8-fixed" not in record.layers and error(images, after, samples[-2:]) <= 0.05


def test_what_decides_an_index_is_never_narrowed(build, normal):
    before = build("""float[96,128] x, weight[128,128] u, weight[128,128] v: s = MatMul(x, u)
        i = ArgMax<axis=0, keepdims=0>(s)  h = MatMul(x, v)  y = Gather(h, i)""")
    _, record = narrowed(before, normal(4, 96, 128))
    assert record.layers == {"int8-dynamic": 1, "float32": 1}
    assert [(each.name, each.reason) for each in record.stayed] == [("s", "never")]


def test_shared_weights_stay_shared(build, normal):
    before = build("float[N,256] x, weight[256,256] w: a = MatMul(x, w)  r = Relu(a)  y = MatMul(r, w)")
    after, record = narrowed(before, normal(4, 128, 256))
    assert record.layers == {"int8-dynamic": 2} and after.ByteSize() < 0.3 * before.ByteSize()


def test_float16_keeps_in_float32_what_would_overflow(build, normal):
    text = """float[N,256] x, weight[256,256] u, weight[256,256] v, weight[256,256] w: a = MatMul(x, u)  r = Relu(a)
    big = MatMul(r, v)  small = Softsign(big)  y = MatMul(small, w)"""
    before = build(text, v=lambda v: np.abs(v) * 100)
    after, record = narrowed(before, normal(4, 64, 256), "float16", "portable")
    assert record.layers["float16"] == 2 and [(each.name, each.reason) for each in record.stayed] == [("big", "range")]
    assert untranspose.compare(before, after, max_error=0.005, test_data=normal(2, 5, 256, seed=1)).agreement.error > 0


def test_an_epsilon_keeps_only_its_own_division_in_float32(build, normal):
    before = build("""float[N,256] x, weight[256,256] w: q = Mul(x, x)  v = ReduceMax(q, [1])  e = Add(v, 1e-12)
        d = Sqrt(e)  r = Reciprocal(d)  n = Mul(x, r)  t = Tanh(n)  y = MatMul(t, w)""")
    after, record = narrowed(before, normal(4, 256, 256), "float16", "portable")
    assert record.layers == {"float16": 1}
    assert np.isfinite(run(after, {"x": np.zeros((2, 256), np.float32)})[0]).all()


def test_float16_needs_no_samples_and_on_a_cpu_only_stores(encoder, tokens):
    after, record = narrowed(encoder, None, "float16")
    assert record.agreement.is_made_up and record.layers == {"float16-weights": 3}
    assert error(encoder, after, tokens(2)) < 0.005 and after.ByteSize() < 0.52 * encoder.ByteSize()


def test_verify_rounds_float16_as_a_gpu_does(build, normal):
    before = build("float[N] x: a = Mul(x, 300.0)  b = Mul(a, a)  y = Sqrt(b)")
    after = build("""float[N] x: h = Cast<to=10>(x)  k = Cast<to=10>(300.0)  a = Mul(h, k)  b = Mul(a, a)
        s = Sqrt(b)  y = Cast<to=1>(s)""")
    assert error(before, after, normal(1, 50)) < 0.005
    with pytest.raises(ResultsDifferError, match="Error inf of a budget"):
        untranspose.compare(before, after, max_error=0.005, test_data=normal(1, 50))


def test_no_two_neighbouring_weights_saturate_without_vnni():
    rng = np.random.default_rng(0)
    weights, mixing = rng.standard_normal((1, 64, 40), np.float32), rng.standard_normal((8, 64), np.float32)
    rows = (rng.standard_normal((500, 8), np.float32) @ mixing)[:, None]
    errors = []
    for seen in (None, rows):
        integers, scales, _ = round_weights(weights, None, seen, in_pairs=True)
        assert np.abs(integers[0, ::2].astype(int) + integers[0, 1::2]).max() <= 128
        errors.append(np.linalg.norm(rows[:, 0] @ (weights - integers * scales)[0]))
    assert errors[1] < 0.6 * errors[0]  # later weights make up for the errors of earlier ones


def save(samples, folder):
    folder.mkdir()
    for number, feed in enumerate(samples):
        np.savez(folder / f"{number}.npz", **feed)


def test_the_command_line_reports_stores_and_repeats(cli, workdir, images, normal):
    onnx.save(images, "in.onnx")
    save(normal(8, 1, 32, 24, 24), workdir / "samples")
    flags = ["--precision", "INT8", "--test-data", "samples", "--no-verify"]
    done = cli(
        "optimize", "in.onnx", "a.onnx", *flags, "--save-choices", "c.json", "--json", "r.json", "--html", "r.html"
    )
    assert done.code == 0
    for phrase in ("of a budget of 0.05, on 2 samples; cosine", "Layers: 3 int8-fixed.", "rose to 13", "not accuracy"):
        assert phrase in done.out and phrase in (workdir / "r.html").read_text()
    stored = json.loads((workdir / "r.json").read_text())["precision"]
    assert stored["layers"] == {"int8-fixed": 3} and 0 < stored["agreement"]["error"] <= 0.05
    assert "<td>0.05 (this result)</td>" in (workdir / "r.html").read_text()
    assert cli("optimize", "in.onnx", "b.onnx", *flags, "--choices", "c.json", "--json", "r.json").code == 0
    assert json.loads((workdir / "r.json").read_text())["precision"]["tradeoffs"] == []  # none was measured
    assert (workdir / "a.onnx").read_bytes() == (workdir / "b.onnx").read_bytes()
    assert "add --precision" in cli("optimize", "in.onnx", "c.onnx", "--no-verify", "--choices", "c.json").out
    judged = cli("verify", "in.onnx", "a.onnx", "--max-error", 0.05, "--test-data", "samples")
    assert (judged.code, "on 8 samples" in judged.out) == (0, True)
    assert cli("verify", "in.onnx", "a.onnx", "--max-error", 0.001, "--test-data", "samples").code == 1


def test_tuning_measures_the_layers(images, normal):
    stages = []
    narrowed(images, normal(4, 1, 32, 24, 24), tune=True, tune_budget=0.5, progress=stages.append)
    assert any("timing layer 1 of" in stage for stage in stages)


def test_the_zoo_guards_the_error(cli, workdir, images, normal):
    onnx.save(images, "in.onnx")
    save(normal(4, 1, 32, 24, 24), workdir / "samples")
    entry = '[models.one]\npath = "in.onnx"\nflags = {precision = "int8", test-data = "samples"}\n'
    (workdir / "zoo.toml").write_text(f"format_version = 1\n{entry}")
    done = cli("zoo", "zoo.toml", "--baseline", "b.json", "--update", "--json", "r.json")
    assert done.code == 0 and json.loads((workdir / "r.json").read_text())["models"][0]["relative_error"] > 1e-3
    baseline = json.loads((workdir / "b.json").read_text())
    baseline["models"]["one"]["error_ppm"] //= 2
    (workdir / "b.json").write_text(json.dumps(baseline))
    done = cli("zoo", "zoo.toml", "--baseline", "b.json")
    assert done.code == 1 and "error in parts per million rose" in done.out


def test_samples_in_onnx_s_own_folders(workdir, images, normal):
    for number, feed in enumerate(normal(2, 1, 32, 24, 24)):
        (folder := workdir / "sets" / f"test_data_set_{number}").mkdir(parents=True)
        onnx.save_tensor(onnx.numpy_helper.from_array(feed["x"]), folder / "input_0.pb")
    _, record = narrowed(images, "sets")
    assert (record.choosing, record.is_held_back) == (2, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, r"needs real inputs[\s\S]*numpy.savez"),
        ({"precision": "int9"}, "int8"),
        ({"max_error": 0.1}, "needs --precision"),
        ({"precision": "float16", "max_error": 0}, "above 0"),
        ({"precision": "int8", "test_data": "."}, "holds no .npz"),
    ],
)
def test_bad_flags_are_named(workdir, images, options, message):
    with pytest.raises(BadInputError, match=message):
        untranspose.optimize(images, **options)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"z": np.ones(1)}, "'z'"), ({"x": np.ones((1, 3, 24, 24))}, "does not fit"), ({}, "lacks the input 'x'")],
)
def test_a_wrong_sample_is_named(workdir, images, normal, wrong, message):
    save([*normal(2, 1, 32, 24, 24), wrong], workdir / "samples")
    with pytest.raises(BadInputError, match=rf"sample samples.2\.npz: .*{message}"):
        untranspose.optimize(images, precision="int8", test_data="samples")


def test_the_exact_proof_runs_more_than_the_first_sample(build):
    model = build("float[N] x: y = Neg(x)")
    runs = untranspose.compare(model, model, test_data=[{"x": np.ones(3)}, {"x": np.ones(777)}]).input_shapes
    assert {"x": (3,)} in runs and {"x": (777,)} in runs


DENSE = "float[N,256] x, weight[256,256] w: y = MatMul(x, w)"


@pytest.mark.parametrize("place", [0, 3], ids=["choosing", "held back"])
def test_a_sample_that_the_original_refuses_is_named(encoder, tokens, place):
    samples = tokens(4)
    samples[place]["ids"] += 300
    with pytest.raises(CannotVerifyError, match=f"original does not run on the sample {place + 1};"):
        narrowed(encoder, samples)


@pytest.mark.parametrize("last", [np.zeros((0, 256)), np.full((2, 256), np.nan)], ids=["empty", "NaN"])
def test_samples_that_leave_nothing_to_compare_prove_no_budget(build, normal, last):
    with pytest.raises(CannotVerifyError, match="empty or not finite on the sample 4;"):
        narrowed(build(DENSE), [*normal(3, 128, 256), {"x": last}])


def test_the_summary_names_a_sample_with_nan_and_the_forms_that_an_opset_rules_out(build, normal):
    samples = normal(2, 128, 256)
    samples[1]["x"][0, 0] = np.nan
    report = untranspose.optimize(build(DENSE), precision="int8", test_data=samples, opset=18, verify=False).report
    assert "--opset 18 rules out int8-blocks" in report.notes
    assert any(note.startswith("the sample 2 holds NaN") for note in report.notes)


def test_an_iterator_may_reuse_its_array_and_hold_sequences():
    def feeds():
        array = np.zeros(1)
        for number in range(3):
            array[0] = number
            yield {"x": array, "parts": [np.ones(1), np.ones(2)], "absent": None}

    kept = [sample.read() for sample in read_samples(feeds())]
    assert [(each["x"][0], len(each["parts"][1]), each["absent"]) for each in kept] == [(n, 2, None) for n in range(3)]


def test_an_error_without_bound_is_the_reason_and_stays_out_of_the_json(build, normal):
    before = build("float[N,256] x, weight[256,256] w: a = MatMul(x, w)  y = Log(a)")
    report = untranspose.optimize(before, precision="int8", test_data=normal(4, 128, 256), verify=False).report
    assert [(each.reason, each.error) for each in report.narrowing.stayed] == [("error", None)]
    json.dumps(report.to_dict(), allow_nan=False)


def test_choices_that_were_made_anew_replace_the_stored_ones(workdir, build, normal):
    before, samples = build(DENSE), normal(4, 128, 256)
    narrowed(before, samples, save_choices="loose.json")
    narrowed(before, samples, max_error=1e-5, choices="loose.json", save_choices="tight.json")
    assert "int8-dynamic" in (workdir / "loose.json").read_text()
    assert "int8-dynamic" not in (workdir / "tight.json").read_text()


@pytest.mark.parametrize(
    ("narrow", "objection"),
    [(Estimate(60, True), ""), (Estimate(110, True), "more cycles"), (Estimate(60, True, {"Erf": 1}), "to the CPU")],
)
def test_nothing_is_written_that_the_compiler_finds_worse(monkeypatch, build, normal, narrow, objection):
    def estimate_of(model, limit):
        return narrow if any(node.op == "Cast" for node in model.graph) else Estimate(100, True)

    monkeypatch.setattr(narrowing, "estimate_of", estimate_of)
    monkeypatch.setattr(narrowing, "is_for_compiler", lambda run: True)
    monkeypatch.setattr(narrowing, "why_not_compiled", lambda run: "")
    options = {"precision": "float16", "target": "npu", "test_data": normal(1, 128, 256), "verify": False}
    report = untranspose.optimize(build(DENSE.replace("N", "128")), **options).report
    assert report.narrowing.is_exact == bool(objection) and objection in "".join(report.notes)


@pytest.mark.parametrize("outputs", [256, 128])
def test_weights_may_be_read_both_ways(build, normal, outputs):
    before = build(f"float[N,256] x, weight[256,{outputs}] w: a = Gemm(x, w)  r = Relu(a)  y = Gemm<transB=1>(r, w)")
    assert narrowed(before, normal(2, 128, 256))[1].layers == {"int8-dynamic": 2}


def test_a_conv_of_one_channel_does_not_saturate_without_vnni(monkeypatch, build, normal):
    monkeypatch.setattr("untranspose.precision.alternatives._FEWEST_CHANNELS", 1)  # so that it pays by itself
    before = build("float[1,1,8000] x, weight[64,1,512] w: y = Conv<strides=[16]>(x, w)")
    after, record = narrowed(before, normal(2, 1, 1, 8000), target="portable")
    assert record.layers == {"int8-fixed": 1}
    taps = onnx.numpy_helper.to_array(max(after.graph.initializer, key=lambda each: each.ByteSize())).astype(int)
    assert np.abs(taps[..., ::2] + taps[..., 1::2]).max() <= 128


def test_an_npu_rounds_nothing_at_the_edges_or_ahead_of_a_spelled_gelu(build, normal):
    before = build("""opset 17; float[128,256] x, weight[256,256] s, weight[256,256] t, weight[256,256] u,
        weight[256,256] v: a = MatMul(x, s)  b = Tanh(a)  c = MatMul(b, t)  d = Div(c, 1.4142135)  e = Erf(d)
        f = Add(e, 1.0)  g = Mul(c, f)  h = Mul(g, 0.5)  i = MatMul(h, u)  j = Relu(i)  y = MatMul(j, v)""")
    _, record = narrowed(before, normal(2, 128, 256), target="npu", max_error=0.2)
    assert record.layers == {"float32": 3, "int8-fixed": 1} and {each.name for each in record.stayed} == {"a", "c", "y"}
