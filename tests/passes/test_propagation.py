"""An axis that is followed through a node holds the same positions on both sides."""

import numpy as np
import pytest

from untranspose.ir import load
from untranspose.passes.propagation import Place, place_after, places_before
from untranspose.rewrite import Builder
from untranspose.rewrite.examples import example_model
from untranspose.shapes import infer_shapes
from untranspose.targets import PORTABLE

from support import run

SHAPE = (2, 3, 4, 5)


def positions(shape, place):
    """For each element, its position along the followed axis."""
    along = np.arange(shape[place.axis]) // place.inner % place.length
    return np.broadcast_to(along.reshape(-1, *[1] * (-place.axis - 1)), shape).astype(np.float32)


@pytest.mark.parametrize(
    ("node", "followed"),
    [
        ("Transpose<perm=[2,0,3,1]>(x)", "0123"),
        ("Reshape(x, [6, 1, 20])", "0123"),
        ("Reshape(x, [2, 6, 10])", "013"),
        ("ReduceMax<keepdims=0>(x, [1])", "023"),
        ("MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", "01"),
        ("Slice(x, [-1], [-9], [2], [-1])", "013"),
        ("Gather<axis=1>(x, [2, 0, 1])", "023"),
        ("Tile(x, [1, 2, 1, 1])", "023"),
        ('Pad<mode="edge">(x, [0, 0, 1, 0, 0, 0, -1, 0])', "013"),
        ('Pad<mode="edge">(x, [0, 1, 0, -1], , [1, -1])', "012"),
        ("Resize(x, , [1.0, 1.0, 1.1, 2.0])", "01"),
    ],
)
def test_an_axis_is_followed_where_its_positions_stay(node, followed):
    proto = example_model(f"opset 18; float{list(SHAPE)} x: y = {node}")
    infer_shapes(model := load(proto))
    last, build, found = list(model.graph)[-1], Builder(model, PORTABLE, {}), ""
    for axis, length in enumerate(SHAPE):
        before = Place(axis - len(SHAPE), length)
        if after := place_after(last, before, build):
            found += str(axis)
            (result,) = run(proto, {"x": positions(SHAPE, before)})
            np.testing.assert_array_equal(result, positions(result.shape, after))
            assert places_before(last, after, build) == {0: before}
    assert found == followed
