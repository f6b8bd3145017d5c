"""onnxruntime's transformers optimizer and its quantizer do with our output what they do with an export."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_by_fusion

import untranspose
from untranspose.ir import load
from untranspose.rewrite.examples import example_model
from untranspose.rewrite.idioms.kept import kept_blocks
from untranspose.shapes import infer_shapes
from untranspose.targets import PORTABLE, TARGETS

from support import assert_same, ops, random_feed, run
from versions import needs_newest


class Export:
    """Writes a transformer of width 8 with two heads as PyTorch's TorchScript exporter does."""

    def __init__(self, opset):
        self.opset, self.inputs, self.lines = opset, [], []

    def __call__(self, op, *operands, outputs=1):
        names = [f"v{len(self.lines)}_{at}" for at in range(outputs)]
        self.lines.append(f"{', '.join(names)} = {op}({', '.join(map(str, operands))})")
        return names if outputs > 1 else names[0]

    def weight(self, *shape):
        self.inputs.append(f"weight{list(shape)} w{len(self.inputs)}")
        return f"w{len(self.inputs) - 1}"

    def size(self, x, axis):
        return self("Unsqueeze", self("Gather", self("Shape", x), axis), [0])

    def view(self, x, like, *last):
        return self("Reshape", x, self("Concat<axis=0>", self.size(like, 0), self.size(like, 1), *([n] for n in last)))

    def linear(self, x, rows=8, columns=8):
        return self("Add", self.weight(columns), self("MatMul", x, self.weight(rows, columns)))

    def gemm(self, x, rows=8, columns=8):
        flat = self("Gemm", self("Reshape", x, [-1, rows]), self.weight(rows, columns), self.weight(columns))
        return self.view(flat, x, columns)

    def heads(self, x, perm=(0, 2, 1, 3)):
        return self(f"Transpose<perm={list(perm)}>", self.view(x, x, 2, 4))

    def merged(self, scores, values):
        context = self("Transpose<perm=[0,2,1,3]>", self("MatMul", self("Softmax<axis=-1>", scores), values))
        return self.view(context, context, 8)

    def norm(self, x):
        if self.opset >= 17:
            return self("LayerNormalization<epsilon=0.00001>", x, self.weight(8), self.weight(8))
        centred = self("Sub", x, self("ReduceMean<axes=[-1]>", x))
        deviation = self("Sqrt", self("Add", self("ReduceMean<axes=[-1]>", self("Pow", centred, 2.0)), 0.00001))
        return self("Add", self("Mul", self("Div", centred, deviation), self.weight(8)), self.weight(8))

    def feed_forward(self, x):
        wide = self.linear(x, 8, 16)
        gate = self("Add", self("Erf", self("Div", wide, 1.4142135381698608)), 1.0)
        return self.linear(self("Mul", self("Mul", wide, gate), 0.5), 16, 8)

    def attention(self, x, mask=None, is_sdpa=False):
        query, key, value = self.heads(self.linear(x)), self.heads(self.linear(x), (0, 2, 3, 1)), self.linear(x)
        if is_sdpa:
            depth = self("Sqrt", self("Cast<to=1>", self("Slice", self("Shape", query), [-1], [99])))
            scale = self("Cast<to=1>", self("Div", [1.0], depth))
            scores = self("MatMul", self("Mul", query, self("Sqrt", scale)), self("Mul", key, self("Sqrt", scale)))
        else:
            scores = self("Div", self("MatMul", query, key), 2.0)
        return self.linear(self.merged(self("Add", scores, mask) if mask else scores, self.heads(value)))

    def model(self, inputs, result):
        text = f"opset {self.opset}; {inputs}, {', '.join(self.inputs)}: {' '.join(self.lines)} y = Neg({result})"
        model = example_model(text)
        model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["N", "S", 8]))
        for tensor in model.graph.initializer:
            if tensor.dims == [1, 1, 9, 9]:
                tensor.CopyFrom(onnx.numpy_helper.from_array(np.tri(9, dtype=np.float32)[None, None], tensor.name))
        return model


def bert(opset, is_sdpa=False, filler=-10000.0):
    e = Export(opset)
    wide = e("Cast<to=1>", e("Unsqueeze", e("Unsqueeze", "mask", [1]), [2]))
    mask = e("Mul", e("Sub", 1.0, wide), filler) if filler else e("Log", e("Add", wide, 0.5))
    table = e("Constant<value=int64[1,9]{0,1,2,3,4,5,6,7,8}>")
    positions = e("Gather", e.weight(9, 8), e("Slice", table, [0], e.size("ids", 1), [1], [1]))
    x = e.norm(
        e("Add", e("Add", e("Gather", e.weight(60, 8), "ids"), e("Gather", e.weight(50, 8), "kinds")), positions)
    )
    for _ in range(2):
        x = e.norm(e("Add", e.attention(x, mask, is_sdpa), x))
        x = e.norm(e("Add", e.feed_forward(x), x))
    return e.model("int64[N,S] ids, int64[N,S] mask, int64[N,S] kinds", x)


def vit(opset):
    e = Export(opset)
    x = e("Relu", "patches")
    for _ in range(2):
        x = e("Add", e.attention(e.norm(x)), x)
        x = e("Add", e.feed_forward(e.norm(x)), x)
    return e.model("float[N,S,8] patches", e.norm(x))


def gpt2(opset):
    e = Export(opset)
    x, triangle = e("Gather", e.weight(60, 8), "ids"), e.weight(1, 1, 9, 9)
    for _ in range(2):
        query, key, value = e("Split<axis=2>", e.gemm(e.norm(x), 8, 24), [8, 8, 8], outputs=3)
        scores = e("Div", e("MatMul", e.heads(query), e.heads(key, (0, 2, 3, 1))), 2.0)
        rows, columns = (e("Squeeze", e("Slice", e("Shape", scores), [at], [at + 1], [0]), [0]) for at in (2, 3))
        end = e("Unsqueeze", columns, [0])
        window = e("Slice", triangle, e("Unsqueeze", e("Sub", columns, rows), [0]), end, [2], [1])
        allowed = e("Cast<to=9>", e("Slice", window, [0], end, [3], [1]))
        x = e("Add", e.gemm(e.merged(e("Where", allowed, scores, -10000.0), e.heads(value))), x)
        x = e("Add", x, e.feed_forward(e.norm(x)))
    return e.model("int64[N,S] ids", e.norm(x))


def llama(angles):
    """The rotary embedding of two layers' queries. `angles` writes their cosines and sines."""
    e = Export(18)
    x = e("Gather", e.weight(60, 8), "ids")
    tables = angles(e, x)
    for _ in range(2):
        query = e.heads(e.linear(x))
        half = e("Cast<to=7>", e("Cast<to=7>", e("Div", e("Gather", e("Shape", query), 3), 2)))
        first = e("Slice", query, [0], e("Unsqueeze", half, [0]), [3], [1])
        second = e("Slice", query, e("Unsqueeze", half, [0]), [99], [3], [1])
        cosines, sines = (e("Unsqueeze", table, [1]) for table in tables)
        turned = e("Concat<axis=-1>", e("Neg", second), first)
        rotated = e("Add", e("Mul", query, cosines), e("Mul", turned, sines))
        x = e.view(e("Transpose<perm=[0,2,1,3]>", rotated), x, 8)
    return e.model("int64[N,S] ids, int64[N,S] positions", x)


def computed_angles(e, x):
    frequencies = e("Expand", e.weight(1, 2, 1), e("Concat<axis=0>", e.size("positions", 0), [1, 1]))
    product = e("MatMul", frequencies, e("Cast<to=1>", e("Unsqueeze", "positions", [1])))
    angles = e("Transpose<perm=[0,2,1]>", product)
    both = e("Concat<axis=-1>", angles, angles)
    return [e("Cast<to=1>", e("Mul", e(function, both), 1.0)) for function in ("Cos", "Sin")]


def cached_angles(e, x):
    length = e("Gather", e("Shape", x), 1)
    angles = np.outer(range(9), [1, 0.1, 1, 0.1]).ravel()
    listed = (",".join(f"{each:.4f}" for each in function(angles)) for function in (np.cos, np.sin))
    whole = [e(f"Constant<value=float[9,4]{{{numbers}}}>") for numbers in listed]
    tables = (e("Slice", table, [0], e("Unsqueeze", length, [0]), [0], [1]) for table in whole)
    return [e("Gather", table, "positions") for table in tables]


def fused_by_onnxruntime(model, kind):
    options = FusionOptions(kind)
    options.enable_shape_inference = False  # which needs sympy
    copy = onnx.load_from_string(model.SerializeToString())
    return optimize_by_fusion(copy, kind, 2, 8, options)


def fusions(model, kind):
    return fused_by_onnxruntime(model, kind).get_fused_operator_statistics()


def feed_for(model):
    feed = random_feed(model, N=2, S=5)
    return feed | ({"mask": feed["mask"] % 2 | np.eye(1, 5, dtype=np.int64)} if "mask" in feed else {})


EXPORTS = {"bert": bert, "bert sdpa": lambda opset: bert(opset, is_sdpa=True), "vit": vit, "gpt2": gpt2}


@pytest.mark.parametrize("opset", [14, 17])
@pytest.mark.parametrize("name", EXPORTS)
def test_no_fusion_is_lost(name, opset):
    before, kind = EXPORTS[name](opset), name.split()[0]
    after = untranspose.optimize(before, verify=False).model
    assert_same(before, after, feed_for(before))
    expected = fusions(before, kind)
    assert (expected["Attention"], expected["EmbedLayerNormalization"]) == (2, kind == "bert")
    assert fusions(after, kind) == expected
    assert len(ops(after)) < len(ops(before))
    assert ops(untranspose.optimize(after, verify=False).model) == ops(after)


@needs_newest
@pytest.mark.parametrize("angles", [computed_angles, cached_angles])
def test_rotary_embeddings_are_still_fused(angles):
    before = llama(angles)
    after = untranspose.optimize(before, verify=False).model
    feed = feed_for(before) | {"positions": np.tile(np.arange(5), (2, 1))}
    assert_same(before, after, feed)
    assert len(ops(after)) < len(ops(before))
    for model in (before, after):
        fused = fused_by_onnxruntime(model, "gpt2").model
        assert ops(fused).count("RotaryEmbedding") == 2
        known = {name for node in fused.graph.node for name in node.output} | {*feed}
        known |= {tensor.name for tensor in fused.graph.initializer}
        assert {name for node in fused.graph.node for name in node.input} <= known


def test_only_a_block_that_would_be_fused_is_kept():
    def kept(export, target=PORTABLE):
        infer_shapes(model := load(export))
        return {node.op for node in kept_blocks(model, target)}

    assert "Softmax" in kept(bert(17))
    assert fusions(other_mask := bert(17, filler=None), "bert")["Attention"] == 0
    assert "Softmax" not in kept(other_mask)
    assert not kept(bert(17), replace(TARGETS["portable"], keeps=frozenset()))


@needs_newest
def test_the_standard_operator_takes_the_place_of_a_kept_block():
    before = bert(17)
    after = untranspose.optimize(
        before, verify=False, opset=23, input_shape=dict.fromkeys(feed_for(before), (2, 5))
    ).model
    assert_same(before, after, feed_for(before))
    assert ops(after).count("Attention") == 2


@pytest.mark.parametrize("name", ["bert", "vit", "gpt2"])
def test_the_quantizer_takes_the_result(name, tmp_path):
    before, results = EXPORTS[name](14), []
    for model in (before, untranspose.optimize(before, verify=False).model):
        onnx.save(model, tmp_path / "float.onnx")
        quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx")
        results.append(onnx.load(tmp_path / "int8.onnx"))
    assert ops(results[1]).count("MatMulInteger") == ops(results[0]).count("MatMulInteger") > 0
    expected, actual = (run(model, feed_for(before))[0] for model in results)
    np.testing.assert_allclose(actual, expected, atol=0.05 * np.abs(expected).max())
