import numpy as np
import onnx
import pytest

from untranspose.rewrite.examples import example_model

ENCODER = """opset 17; int64[N,T] ids, weight[300,128] table, positive[128] g, weight[128] b, weight[128,256] u,
    weight[256] c, weight[256,128] v: e = Gather(table, ids)  n = LayerNormalization(e, g, b)  p = MatMul(n, u)
    a = Add(p, c)  r = Relu(a)  y = MatMul(r, v)"""
IMAGES = """opset 12; float[N,32,24,24] x, weight[32,32,3,3] u, weight[32] b, weight[32,32,3,3] v, weight[32,32,3,3] w:
    c = Conv<pads=[1,1,1,1]>(x, u, b)  r = Relu(c)  d = Conv<pads=[1,1,1,1]>(r, v)  t = Relu(d)
    e = Conv<pads=[1,1,1,1]>(t, w)  s = Add(r, e)  y = Relu(s)"""


def with_weights(text, **edits):
    """The example, with each named weight changed by its function."""
    model = example_model(text)
    for tensor in model.graph.initializer:
        if tensor.name in edits:
            data = edits[tensor.name](onnx.numpy_helper.to_array(tensor).copy())
            tensor.CopyFrom(onnx.numpy_helper.from_array(data.astype(np.float32), tensor.name))
    return onnx.shape_inference.infer_shapes(model)


@pytest.fixture
def build():
    return with_weights


@pytest.fixture
def encoder():
    """One channel of its normalization is far louder than the others, as in trained transformers."""
    loud = np.where(np.arange(128) == 5, 60, 1)
    return with_weights(ENCODER, g=lambda g: g * loud, u=lambda u: u / loud[:, None])


@pytest.fixture
def images():
    return with_weights(IMAGES)


@pytest.fixture
def tokens():
    def make(count, length=96, seed=0):
        rng = np.random.default_rng(seed)
        return [{"ids": rng.integers(0, 300, (1, length))} for _ in range(count)]

    return make


@pytest.fixture
def normal():
    def make(count, *shape, seed=0):
        rng = np.random.default_rng(seed)
        return [{"x": rng.standard_normal(shape, np.float32)} for _ in range(count)]

    return make
