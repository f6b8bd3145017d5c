import onnx
import pytest

from untranspose.ir import check, load, to_proto
from untranspose.passes import Context, build_pipeline

from support import assert_same, parse


def _rewrite(before, passes, *, runs=True, feed=None, **header):
    """The model after one run of `passes`, shown to be sound, to compute the same and to need no second run."""
    before = parse(before, **header) if isinstance(before, str) else before
    pipeline = build_pipeline([f"{name}{{once}}" for name in passes.split(",")])
    model = load(before)
    pipeline.run(model, Context(), [lambda step, model: check(model)])
    after = to_proto(model)
    assert not any(step.changed for step in pipeline.run(load(after), Context())[1:])
    if runs:
        onnx.checker.check_model(after)
        assert_same(before, after, feed)
    return after


@pytest.fixture
def rewrite():
    return _rewrite
