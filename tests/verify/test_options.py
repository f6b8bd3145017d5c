import numpy as np
import pytest

from untranspose.api.arguments import read_shapes
from untranspose.errors import BadInputError
from untranspose.verify import VerifyOptions, read_test_data, verify_models

from support import parse

PAIR = parse("g (float[N,C] x, int32[N] k) => (float[N,C] y, int32[N] j) { y = Neg(x) j = Neg(k) }")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x:1,3,224", {"x": (1, 3, 224)}),
        ("serving:input:0:1,3", {"serving:input:0": (1, 3)}),
        (" x : [1, 3] ", {"x": (1, 3)}),
        ("x:1x3X5", {"x": (1, 3, 5)}),
        ("x:1 x 3 5", {"x": (1, 3, 5)}),
        ("scalar:", {"scalar": ()}),
        ("1,3", {"": (1, 3)}),
    ],
)
def test_shapes_as_typed(text, expected):
    assert read_shapes([text], "--test-input-shape") == expected


@pytest.mark.parametrize("texts", [["x"], ["x:1,-3"], ["x:1,,3"], ["x:batch,3"], ["x:1", "x:2"], ["x:" + "9" * 5000]])
def test_bad_shapes(texts):
    with pytest.raises(BadInputError, match="--test-input-shape"):
        read_shapes(texts, "--test-input-shape")


def test_data_files_with_colons_in_names_and_paths(tmp_path):
    np.save(tmp_path / "a:b.npy", np.arange(3))
    np.savez(tmp_path / "both.npz", x=np.ones(2), k=np.zeros(1))
    data = read_test_data([f"in:0:{tmp_path}/a:b.npy", tmp_path / "both.npz"])
    assert {name: array.tolist() for name, array in data.items()} == {"in:0": [0, 1, 2], "x": [1, 1], "k": [0]}


@pytest.mark.parametrize("content", [b"", b"1,2,3", b"PK\x03\x04cut off", None])
def test_bad_data_files(tmp_path, content):
    if content is not None:
        (tmp_path / "data.npz").write_bytes(content)
    with pytest.raises(BadInputError, match=r"data\.npz"):
        read_test_data(tmp_path / "data.npz")


def test_a_given_shape_binds_the_symbols_that_others_share():
    shapes = verify_models(PAIR, PAIR, VerifyOptions({"x": (9, 4)})).input_shapes
    assert shapes[0] == {"x": (9, 4), "k": (9,)}


def test_data_in_numpy_s_default_types_and_without_names():
    options = VerifyOptions(test_data={"arr_0": np.eye(2), "arr_1": [1, 2]})
    assert verify_models(PAIR, PAIR, options).input_shapes[0] == {"x": (2, 2), "k": (2,)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_input_shapes": {"xx": (1, 2)}}, "did you mean 'x'"),
        ({"test_input_shapes": {"": (1, 2)}}, "needs a name in front"),
        ({"test_input_shapes": {"x": (1, 2, 3)}}, "does not fit"),
        ({"test_input_shapes": {"x": (10**6, 10**6)}}, "the limit is"),
        ({"test_data": {"k": [0.5]}}, "cannot hold"),
        ({"test_data": {"k": [1]}, "test_input_shapes": {"k": (2,)}}, "only one"),
        ({"rtol": float("nan")}, "--rtol"),
        ({"seed": -1}, "--seed"),
        ({"custom_ops": ["absent.so"]}, "absent.so"),
        ({"custom_ops": [__file__]}, "cannot load"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(BadInputError, match=message):
        verify_models(PAIR, PAIR, VerifyOptions(**options))
