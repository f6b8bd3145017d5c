"""Each kind of bad input gets a plain message with the file, the cause and a remedy."""

import pickle

import onnx
import pytest
from onnx import helper

from untranspose.errors import BadInputError
from untranspose.ir import limits, load, save

from support import parse

HEADER = '<ir_version: 9, opset_import: ["" : 18, "lab" : 1]> g (bool c, float[2,3] x) => (float[2,3] y)'
GOOD = parse(HEADER + "{ y = Neg(x) }").SerializeToString()


def function(name, body):
    return f'<domain: "lab", opset_import: ["" : 18, "lab" : 1]> {name} (u) => (v) {{ {body} }}'


def nested(depth):
    branch = "y = If(c) <else_branch = e () => (float[2,3] y) { y = Neg(x) }, then_branch = t () => (float[2,3] y) {"
    return "{" + branch * depth + "y = Neg(x)" + "}>" * depth + "}"


def calls(count, body):
    chain = "".join(function(f"F{i}", body.replace("Next", f"lab.F{i + 1}")) for i in range(count))
    return "{ y = lab.F0(x) }" + chain + function(f"F{count}", "v = Neg(u)")


def refusal(path):
    with pytest.raises(BadInputError) as caught:
        load(path)
    message = str(caught.value)
    assert message.startswith(f"{path}: ") and "; " in message and message.isprintable() and len(message) < 600
    return message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\x1c\0\0\0TFL3\0\0", "TFLite"),
        (b"PK\x03\x04\0\0archive/data.pkl", "PyTorch"),
        (pickle.dumps({"weight": 1}, protocol=2), "PyTorch"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (HEADER.encode(), "onnxtxt"),
        (helper.make_tensor("t", 1, [1], [0]).SerializeToString(), "no ONNX model"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_file_that_is_no_model(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    assert cause in refusal(tmp_path / "m.onnx")


def test_a_file_cut_off_anywhere(tmp_path):
    for length in range(1, GOOD.index(b"\x42\x04\x0a\0") + 6):  # up to the end of the first opset
        (tmp_path / "m.onnx").write_bytes(GOOD[:length])
        assert "cut off" in refusal(tmp_path / "m.onnx")


def test_a_path_that_is_no_file(tmp_path):
    (tmp_path / "link.onnx").symlink_to("gone")
    assert "no such file" in refusal(tmp_path / "m.onnx")
    assert "points to nothing" in refusal(tmp_path / "link.onnx")
    assert "folder" in refusal(tmp_path)


def test_a_file_over_two_gigabytes_is_not_read(tmp_path):
    with (tmp_path / "m.onnx").open("wb") as stream:
        stream.truncate(2**31)
    assert "external data" in refusal(tmp_path / "m.onnx")


@pytest.mark.parametrize("suffix", [".json", ".textproto", ".onnxtxt"])
@pytest.mark.parametrize("content", [b"{ nonsense \x1b", b"[1]", b"\x08\x09\xff"])
def test_bad_text(tmp_path, suffix, content):
    (tmp_path / f"m{suffix}").write_bytes(content)
    assert "extension" in refusal(tmp_path / f"m{suffix}")


BAD_GRAPHS = {
    "cycle through": "{ a = Add(x, y) y = Neg(a) }",
    "cycle through If": "{ y = If(c) <then_branch = t () => (r) {r = Neg(y)}, else_branch = e () => (x) {}> }",
    "reads 'q'": "{ y = Neg(q) }",
    "returns 'y'": "{ z = Neg(x) }",
    "'y' is defined twice": "{ y = Neg(x) y = Abs(x) }",
    "'x' is defined twice": "{ x = Constant <value_int = 1> () y = Neg(x) }",
    "bad perm [0, 0]": "{ y = Transpose <perm = [0, 0]> (x) }",
    "bad perm [-1, 0]": "{ y = Transpose <perm = [-1, 0]> (x) }",
    "in function 'F' has a bad perm": "{ y = lab.F(x) }" + function("F", "v = Transpose <perm = [1, 2]> (u)"),
    "'perm' to be of type INTS": "{ y = Transpose <perm = 1> (x) }",
    "lacks its attribute 'axis'": "{ y = Concat(x, x) }",
    "needs at least 2": "{ y = Add(x) }",
    "initializer 'w' does not fit": "<float[3] w = {1, 2}> { y = Add(x, w) }",
    "attribute 'value' of Constant 'y' does not fit": "{ y = Constant <value = float[3] {1}> () }",
    "recursive ('F' -> 'F')": "{ y = lab.F(x) }" + function("F", "v = lab.F(u)"),
    "recursive": "{ y = Neg(x) }" + function("F", "v = lab.G(u)") + function("G", "v = lab.F(u)"),
    "subgraphs nest deeper": nested(limits.MAX_NESTING + 1),
    "limit of 30": nested(5000),
    "functions nest deeper": calls(limits.MAX_CALL_DEPTH, "v = Next(u)"),
    "limit of 2,000,000 nodes": calls(40, "a = Next(u) v = Next(a)"),
}


@pytest.mark.parametrize("cause", BAD_GRAPHS)
def test_a_bad_graph(tmp_path, cause):
    (tmp_path / "m.onnxtxt").write_text(HEADER + BAD_GRAPHS[cause])
    assert cause in refusal(tmp_path / "m.onnxtxt")


def test_nesting_up_to_the_limit_and_far_past_it_in_a_binary_file(tmp_path):
    save(load(parse(HEADER + nested(limits.MAX_NESTING))), tmp_path / "m.onnx")
    assert len(list(load(tmp_path / "m.onnx").graphs())) == 1 + 2 * limits.MAX_NESTING
    model = onnx.ModelProto.FromString(GOOD)
    graph = model.graph
    for _ in range(60):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert "nest deeper" in refusal(tmp_path / "m.onnx")


def test_too_many_nodes(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 4)
    load(parse(HEADER + nested(1)))
    with pytest.raises(BadInputError, match="limit of 4 nodes"):
        load(parse(HEADER + nested(2)))


def test_a_place_that_cannot_be_written(tmp_path):
    model = load(onnx.ModelProto.FromString(GOOD))
    with pytest.raises(BadInputError, match="folder does not exist"):
        save(model, tmp_path / "absent" / "m.onnx")
    with pytest.raises(BadInputError, match="is a folder"):
        save(model, tmp_path)


def test_text_that_would_lose_a_tensor_is_not_written(tmp_path):
    model = onnx.ModelProto.FromString(GOOD)
    values, indices = helper.make_tensor("s", 1, [1], [5]), helper.make_tensor("", 7, [1], [2])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    with pytest.raises(BadInputError, match="cannot express"):
        save(load(model), tmp_path / "m.onnxtxt")
    assert not list(tmp_path.iterdir())
