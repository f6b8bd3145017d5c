"""`inspect`, the storage of weights, and folders."""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from untranspose.ir.stored import DataFile
from untranspose.rewrite.examples import example_model

from support import assert_same, ops

DENSE = "float[N,20] x, weight[20,30] v, weight[30,20] w: a = MatMul(x, v)  r = Relu(a)  y = MatMul(r, w)"


def save_dense(path, location="weights", checksum=None):
    onnx.save(example_model(DENSE), path, save_as_external_data=True, location=location)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer if checksum else ():
        tensor.external_data.add(key="checksum", value=checksum(Path(path).with_name(location).read_bytes()))
    Path(path).write_bytes(model.SerializeToString())


def test_inspect_shows_two_models_side_by_side_and_reads_no_weight(workdir, cli, monkeypatch):
    save_dense("dense.onnx", checksum=lambda data: "0")
    read, lengths = DataFile.read, []
    monkeypatch.setattr(DataFile, "read", lambda file, at, length: lengths.append(length) or read(file, at, length))
    ended = cli("inspect", "in.onnx", "dense.onnx", "--json", "both.json")
    rows = [line.split() for line in ended.out.splitlines()]
    assert ended.code == 0 and sum(lengths) < 100
    for row in "image float[batch,6,5,3] -", "Conv 2 -", "Relu 1 1", "float 40 1,200", "multiply-adds 1,200 1,200":
        assert row.split() in rows
    dense = json.loads(Path("both.json").read_text())["models"][1]
    assert dense["inputs"] == [{"name": "x", "type": "float", "shape": ["N", 20]}]
    assert (dense["opsets"], dense["operators"]) == ({"ai.onnx": 18}, {"MatMul": 2, "Relu": 1})
    assert dense["file_size"] == Path("dense.onnx").stat().st_size + 4800


def test_inspect_overwrites_no_model(workdir, cli):
    assert "would overwrite the input" in cli("inspect", "in.onnx", "--json", "in.onnx").err


def test_weights_go_out_to_aligned_offsets_and_back_in(workdir, cli):
    onnx.save(before := example_model(DENSE), "in.onnx")
    assert cli("optimize", "in.onnx", "out.onnx", "--no-verify", "--external-data", "--json", "out.json").code == 0
    stored = onnx.load("out.onnx", load_external_data=False).graph.initializer
    assert [entry.value for each in stored for entry in each.external_data if entry.key == "offset"] == ["0", "4096"]
    size = sum(Path(name).stat().st_size for name in ("out.onnx", "out.onnx.data"))
    assert json.loads(Path("out.json").read_text())["after"]["file_size"] == size
    assert cli("optimize", "out.onnx", "back.onnx", "--no-verify", "--no-external-data").code == 0
    assert_same(before, onnx.load("back.onnx", load_external_data=False))


def test_weights_that_fit_in_no_file_are_refused(workdir, cli, monkeypatch):
    save_dense("dense.onnx")
    monkeypatch.setattr(sys.modules["untranspose.ir.save"], "_MAX_INLINE_BYTES", 4000)
    ended = cli("optimize", "dense.onnx", "out.onnx", "--no-verify", "--no-external-data")
    assert ended.code == 2 and "leave out --no-external-data" in ended.err and not Path("out.onnx").exists()


def test_a_stated_checksum_must_hold(workdir, cli):
    save_dense("dense.onnx", checksum=lambda data: hashlib.sha1(data).hexdigest())
    assert cli("optimize", "dense.onnx", "out.onnx", "--no-verify").code == 0
    Path("weights").write_bytes(b"1" * 4800)
    ended = cli("optimize", "dense.onnx", "out.onnx", "--no-verify")
    assert ended.code == 2 and "'weights' does not have the SHA-1 checksum" in ended.err


@pytest.fixture
def export(workdir):
    """Two models, one with external data, and other files. Some are links, as in Hugging Face's cache."""
    Path("export/onnx").mkdir(parents=True)
    save_dense("export/onnx/head.onnx", "head.onnx_data")
    Path("export/encoder.onnx").symlink_to(workdir / "in.onnx")
    Path("blob").write_text("{}")
    Path("export/config.json").symlink_to(workdir / "blob")


def test_a_folder_is_copied_with_its_models_optimized(export, cli, wrapped):
    np.savez("sample.npz", x=np.ones((2, 20), np.float32))
    flags = "--dim", "batch=2", "--input-shape", "x:2,20", "--test-data", "sample.npz", "--no-time", "--json", "r.json"
    ended = cli("optimize", "export", "out", *flags)
    assert ended.code == 0, ended.err
    assert [line.split()[:2] for line in ended.out.splitlines()[1:3]] == [["encoder", "ok"], ["onnx/head", "ok"]]
    written = {path.as_posix() for path in Path("out").rglob("*") if path.is_file() and not path.is_symlink()}
    assert written == {"out/config.json", "out/encoder.onnx", "out/onnx/head.onnx", "out/onnx/head.onnx.data"}
    encoder, head = map(onnx.load, ["out/encoder.onnx", "out/onnx/head.onnx"])
    assert [model.graph.input[0].type.tensor_type.shape.dim[0].dim_value for model in (encoder, head)] == [2, 2]
    assert ops(encoder).count("Transpose") == 2
    assert_same(wrapped, encoder, batch=2)
    assert all(row["relative_error"] is not None for row in json.loads(Path("r.json").read_text())["models"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out"], "onnx/head: "),  # after the first model is written
        (["export/new"], "lies in it"),
        ([".."], "is no empty folder"),
    ],
)
def test_a_failure_leaves_no_folder(export, workdir, cli, arguments, message):
    Path("export/onnx/head.onnx_data").write_bytes(b"cut")
    before = sorted(workdir.rglob("*"))
    ended = cli("optimize", "export", *arguments, "--no-verify")
    assert ended.code == 2 and message in ended.err
    assert sorted(workdir.rglob("*")) == before
