import itertools
from pathlib import Path

import pytest

from untranspose import ir
from untranspose.report import drawing, orders, wording
from untranspose.shapes import infer_shapes

from support import parse

CASES = sorted((Path(__file__).parent.parent / "cases").glob("*.onnxtxt"))


def inferred(source):
    model = ir.load(source)
    infer_shapes(model)
    return model


def test_boxes_lie_inside_the_drawing_and_apart():
    assert CASES
    for model in map(inferred, CASES):
        for node in model.graph.walk():
            drawn = drawing.draw(node, orders.image_orders(model))
            for box in drawn.boxes:
                assert 0 <= box.x <= drawn.width - drawn.box_width and 0 <= box.y <= drawn.height - drawn.box_height
            for a, b in itertools.combinations(drawn.boxes, 2):
                assert abs(a.x - b.x) >= drawn.box_width or abs(a.y - b.y) >= drawn.box_height


def test_orders_are_named_after_the_conv_and_stop_at_a_reshape():
    model = inferred(
        parse("""g (float[2,4,5,3] x, float[3,3,1,1] w) => (float[2,5,3,4] y, float[4,2,5,3] z)
        <int64[4] s = {4,2,5,3}> {
            a = Transpose<perm=[0,3,1,2]>(x)
            b = Conv(a, w)
            c = Relu(b)
            y = Transpose<perm=[0,3,1,2]>(c)
            z = Reshape(c, s)
        }""")
    )
    named = {value.name: order for value, order in orders.image_orders(model).items()}
    assert named == {"x": "NHWC", "a": "NCHW", "b": "NCHW", "c": "NCHW", "y": "NWCH"}


def test_without_a_conv_orders_are_relative_to_the_transpose():
    model = inferred(parse("g (float[2,3,4] x) => (float[3,4,2] y) { t = Transpose<perm=[1,2,0]>(x) y = Relu(t) }"))
    boxes = drawing.draw(next(iter(model.graph)), {}).boxes
    assert [box.order for box in sorted(boxes, key=lambda box: box.y)] == ["abc", "bca", "bca", "bca"]


@pytest.mark.parametrize(("count", "text"), [(0, "0 B"), (999, "999 B"), (999_600, "1 MB"), (1_234_567_890, "1.23 GB")])
def test_sizes(count, text):
    assert wording.size(count) == text


def test_a_transpose_of_sizes_is_wired_to_what_reads_them():
    text = """g (float[3,4] x, int64[2,2] p) => (float[a,b] y) <int64[1] s = {4}> {
        t = Transpose(p)
        pads = Reshape(t, s)
        y = Pad(x, pads)
    }"""
    drawn = drawing.draw(next(iter(inferred(parse(text)).graph)), {})
    top_down = [box.title for box in sorted(drawn.boxes, key=lambda box: box.y)]
    assert (top_down, len(drawn.wires)) == (["input", "Transpose", "Reshape", "Pad", "output"], 4)
