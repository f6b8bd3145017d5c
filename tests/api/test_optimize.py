import numpy as np
import onnx
import pytest

import untranspose
from untranspose.passes import Pass

from support import assert_same, ops, parse, random_feed, run


class ReluToAbs(Pass):
    name = "relu-to-abs"

    def run(self, model, context):
        for node in model.graph:
            if node.op == "Relu":
                node.op = "Abs"
                node.touch()


def test_optimizes_a_proto_and_leaves_it_untouched(wrapped):
    came = wrapped.SerializeToString()
    result = untranspose.optimize(wrapped)
    assert wrapped.SerializeToString() == came
    assert ops(result.model) == ["Transpose", "Conv", "Relu", "Conv", "Transpose"]
    assert_same(wrapped, result.model)
    before, after = result.report.before, result.report.after
    assert (before.transposes, before.nodes, before.file_size) == (4, 7, len(came))
    assert (after.transposes, after.nodes, after.file_size) == (2, 5, result.model.ByteSize())
    assert (before.bytes_moved, after.bytes_moved) == (4 * 30 * (3 + 4 + 4 + 2), 4 * 30 * (3 + 2))
    assert [output.name for output in result.report.verification.outputs] == ["mask"]


def test_file_sizes_are_those_on_disk(workdir):
    result = untranspose.optimize("in.onnx", verify=False)
    result.save("out.textproto")
    assert result.report.verification is None
    assert result.report.before.file_size == (workdir / "in.onnx").stat().st_size
    assert result.report.after.file_size == (workdir / "out.textproto").stat().st_size


def test_result_outlives_saving_over_its_external_data(workdir):
    model = parse("g (float[32,32] x) => (float[32,32] y) { t = Transpose(x) s = Add(t, w) y = Transpose(s) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(1024, dtype="f").reshape(32, 32), "w"))
    onnx.save(model, "big.onnx", save_as_external_data=True, location="big.onnx.data")
    original = onnx.load("big.onnx")
    result = untranspose.optimize("big.onnx", "big.onnx")
    assert ops(result.model) == ["Add"]
    assert_same(original, result.model)
    assert_same(original, onnx.load("big.onnx"))


@pytest.mark.parametrize(
    "keywords",
    [
        {"dim": {"batch": 2}},
        {"dim": " batch = 2"},
        {"input_shape": {"image": (2, 6, 5, 3)}},
        {"input_shape": ["image:2,6,5,3"]},
        {"input_shape": "2x6x5x3"},
    ],
)
def test_sizes_are_pinned_by_text_or_by_value(wrapped, keywords):
    result = untranspose.optimize(wrapped, **keywords)
    assert [dim.dim_value for dim in result.model.graph.output[0].type.tensor_type.shape.dim] == [2, 6, 5, 2]
    assert (result.report.sizes, result.report.before.bytes_moved) == ({}, 2 * 1560)


@pytest.mark.parametrize(
    "keywords", [{"test_input_shape": "image:3,6,5,3"}, {"test_data": {"image": np.ones((3, 6, 5, 3), "f")}}]
)
def test_bytes_are_counted_at_the_tested_shape(wrapped, keywords):
    report = untranspose.optimize(wrapped, verify=False, **keywords).report
    assert (report.sizes, report.before.bytes_moved) == ({"batch": 3}, 3 * 1560)


def test_the_numpy_lines_feed_and_read_the_changed_edges(wrapped):
    result = untranspose.optimize(wrapped, input_layout="nhwc-to-nchw", output_layout=["auto"])
    assert (result.report.before.transposes, result.report.after.transposes) == (4, 0)
    feed = random_feed(wrapped)
    image, mask = (
        eval(edge.numpy_line, {"np": np, "x": old})
        for edge, old in zip(result.report.edges, [feed["image"], *run(wrapped, feed)], strict=True)
    )
    np.testing.assert_allclose(run(result.model, {"image": image})[0], mask, rtol=1e-5)


def test_a_call_of_a_function_counts_as_its_body(tmp_path):
    model = parse("""
        <ir_version: 9, opset_import: ["" : 18, "local" : 1]>
        g (float[2,3] x) => (float[2,3] y) { t = local.Flip(x) y = local.Flip(t) }
        <domain: "local", opset_import: ["" : 18]>
        Flip (a) => (b) { b = Transpose(a) }""")
    report = untranspose.optimize(model, html=tmp_path / "page.html").report
    assert (tmp_path / "page.html").read_text(encoding="utf-8").count('<details class="card"') == 2
    assert (report.before.transposes, report.before.bytes_moved, report.after.transposes) == (2, 48, 0)


@pytest.mark.parametrize("verify_each", [False, True])
def test_a_wrong_pass_is_named_and_nothing_is_written(workdir, verify_each):
    with pytest.raises(untranspose.ResultsDifferError, match="pass at fault is relu-to-abs") as caught:
        untranspose.optimize("in.onnx", "out.onnx", plugin=ReluToAbs, verify_each=verify_each, json="report.json")
    assert caught.value.fault.folder.is_dir()
    assert [path.name for path in workdir.iterdir()] == ["in.onnx"]


def test_progress_is_told_each_stage(workdir):
    stages = []
    untranspose.optimize("in.onnx", "out.onnx", progress=stages.append)
    firsts = list(dict.fromkeys(stage.split()[0] for stage in stages))
    assert firsts == ["reading", "verifying:", "optimizing:", "timing", "writing"]


def test_what_is_no_model_is_refused(wrapped):
    with pytest.raises(untranspose.BadInputError, match="not bytes"):
        untranspose.optimize(wrapped.SerializeToString())
