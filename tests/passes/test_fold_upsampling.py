import pytest

import untranspose

from support import assert_same, ops, parse


def folded(text, opset=18):
    model = parse(text, opset)
    result = untranspose.optimize(model, verify=False).model
    assert_same(model, result)
    return ops(result)


@pytest.mark.parametrize("opset", [11, 13, 19])
def test_two_tiles_are_one_resize(opset):
    text = """g (float[N,4,5,3] x) => (float[N,8,15,3] y) <
        int64[5] rows = {0,4,1,5,3}, int64[5] twice = {1,1,2,1,1},
        int64[5] columns = {0,8,5,1,3}, int64[5] thrice = {1,1,1,3,1}, int64[4] image = {0,8,15,3}> {
        a = Reshape(x, rows)
        b = Tile(a, twice)
        c = Reshape(b, columns)
        d = Tile(c, thrice)
        y = Reshape(d, image)
    }"""
    assert folded(text, opset) == ["Resize"]


@pytest.mark.parametrize("channels", [1, 3])
def test_one_expand_is_a_resize(channels):
    text = f"""g (float[2,{channels},4,5] x) => (float[2,{channels},8,10] y)
        <int64[2] axes = {{3,5}}, int64[3] grow = {{2,1,2}}, int64[4] image = {{2,-1,8,10}}> {{
        a = Unsqueeze(x, axes)
        b = Expand(a, grow)
        y = Reshape(b, image)
    }}"""
    assert folded(text) == ["Resize"]


def test_transposes_on_the_way_are_followed():
    text = """g (float[1,3,4,5] x) => (float[1,3,8,10] y) <
        int64[1] three = {3}, int64[5] twice = {1,1,1,2,1},
        int64[5] columns = {1,8,5,1,3}, int64[4] image = {1,8,10,3}> {
        a = Unsqueeze(x, three)
        b = Tile(a, twice)
        c = Transpose <perm = [0,2,3,4,1]> (b)
        d = Reshape(c, columns)
        e = Tile(d, twice)
        f = Reshape(e, image)
        y = Transpose <perm = [0,3,1,2]> (f)
    }"""
    assert folded(text) == ["Resize"]


@pytest.mark.parametrize(
    ("axes", "repeats", "shape"),
    [
        ("2", "1,1,3,1,1", "2,6,4,5"),  # the heads of grouped attention
        ("2,4", "1,1,2,1,2,1", "2,2,8,10"),  # whole rows and images repeat, not pixels
    ],
)
def test_other_repeats_stay(axes, repeats, shape):
    count = axes.count(",") + 1
    text = f"""g (float[2,2,4,5] x) => (float[{shape}] y)
        <int64[{count}] axes = {{{axes}}}, int64[{count + 4}] repeats = {{{repeats}}}, int64[4] shape = {{{shape}}}> {{
        a = Unsqueeze(x, axes)
        b = Tile(a, repeats)
        y = Reshape(b, shape)
    }}"""
    assert "Tile" in folded(text)
