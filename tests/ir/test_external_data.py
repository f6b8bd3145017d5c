"""Weights in data files: found, streamed, and never overwritten while a model needs them."""

import importlib
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from untranspose.errors import BadInputError
from untranspose.ir import SharedWeights, Tensor, load, save, size_on_disk, to_proto

from support import assert_same, parse, random_feed, run


def weight(seed, name=""):
    return numpy_helper.from_array(np.random.default_rng(seed).standard_normal((32, 32), np.float32), name)


def heavy(seed=0):
    """Weights in each place that can hold one."""
    model = parse(
        """<ir_version: 9, opset_import: ["" : 18, "lab" : 1]>
        g (bool c, float[32,32] x) => (float[32,32] y) {
            k = Constant <value = float {0}> ()
            a = Sum(x, w, k)
            b = lab.F(a)
            y = If(c) <then_branch = t () => (float[32,32] r) { r = Add(b, inner) },
                       else_branch = e () => (float[32,32] r) { r = Neg(b) }>
        }
        <domain: "lab", opset_import: ["" : 18]>
        F (u) => (v) { k = Constant <value = float {0}> () v = Add(u, k) }"""
    )
    model.graph.initializer.append(weight(seed, "w"))
    model.graph.initializer[0].doc_string = "the first weight"
    model.graph.node[0].attribute[0].t.CopyFrom(weight(seed + 1, "k"))
    model.graph.node[3].attribute[0].g.initializer.append(weight(seed + 2, "inner"))
    model.functions[0].node[0].attribute[0].t.CopyFrom(weight(seed + 3, "fk"))
    return model


def write(path, location=None, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    location = location or f"{path.name}.data"
    onnx.save(heavy(seed), path, save_as_external_data=True, location=location, convert_attribute=True, **options)
    return path


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def transposed(model):
    [(value, tensor)] = model.graph.initializers.items()
    model.graph.initializers[value] = value.tensor = tensor.derive(tensor.shape, np.transpose)
    return model


def relocated(tmp_path, **entries):
    path = write(tmp_path / "in" / "m.onnx")
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("one_file", [True, False])
def test_the_output_has_data_of_its_own(tmp_path, one_file):
    source = write(tmp_path / "in" / "m.onnx", all_tensors_to_one_file=one_file)
    model = load(source)
    assert to_proto(model) == heavy()
    assert size_on_disk(source) == sum(path.stat().st_size for path in source.parent.iterdir())
    size = save(model, tmp_path / "out.onnx")
    shutil.rmtree(source.parent)
    assert names(tmp_path) == ["out.onnx", "out.onnx.data"]
    assert size == size_on_disk(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").stat().st_size == 3 * 4096
    assert to_proto(load(tmp_path / "out.onnx")) == heavy()
    assert_same(heavy(), onnx.load(tmp_path / "out.onnx"))
    feed = random_feed(heavy(), seed=1)
    np.testing.assert_allclose(
        ort.InferenceSession(tmp_path / "out.onnx").run(None, feed), run(heavy(), feed), atol=1e-5
    )


def test_saving_over_the_input_leaves_models_in_memory_usable_and_gives_the_same_bytes(tmp_path):
    path = write(tmp_path / "m.onnx")
    path.chmod(0o640)
    untouched, model = load(path), transposed(load(path))
    expected = to_proto(model)
    contents = []
    for _ in range(2):
        save(model, path)
        contents.append({file.name: file.read_bytes() for file in tmp_path.iterdir()})
        assert to_proto(load(path)) == to_proto(model) == expected
    assert to_proto(untouched) == heavy()
    assert contents[0] == contents[1]
    assert names(tmp_path) == ["m.onnx", "m.onnx.data"]
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("has_links", [True, False])
def test_the_output_is_a_whole_model_after_every_step_of_a_save(tmp_path, monkeypatch, has_links):
    path, model = write(tmp_path / "m.onnx"), load(write(tmp_path / "other" / "m.onnx", seed=9))
    states, rename = [], Path.replace

    def watched(self, target):
        rename(self, target)
        states.append(to_proto(load(path)))

    def no_links(self, target):
        raise OSError

    monkeypatch.setattr(Path, "replace", watched)
    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", no_links)
    save(model, path)
    assert states == [heavy(9)] * 3


def test_a_failed_save_changes_nothing(tmp_path):
    def disk_full(array):
        raise OSError(28, "No space left on device")

    path = write(tmp_path / "m.onnx")
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    model = load(path)
    model.graph.constant(Tensor.of(np.zeros(999)).derive((999,), disk_full))
    with pytest.raises(BadInputError, match=r"m\.onnx \(No space"):
        save(model, path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("copy", "source"), [("old", "old"), ("backup.onnx", "m.onnx"), ("m.onnx.bak", "m.onnx")])
def test_data_that_another_model_needs_is_left_alone(tmp_path, copy, source):
    shutil.copy(write(tmp_path / "m.onnx"), tmp_path / copy)
    model = transposed(load(tmp_path / source))
    for _ in range(2):
        save(model, tmp_path / "m.onnx")
    assert to_proto(load(tmp_path / copy)) == heavy()
    assert to_proto(load(tmp_path / "m.onnx")) == to_proto(model)
    assert names(tmp_path) == sorted([copy, "m.onnx", "m.onnx.data", "m.onnx.1.data"])


def test_the_output_may_not_be_the_data_of_the_input(tmp_path):
    model = load(write(tmp_path / "m.onnx", "weights.bin"))
    with pytest.raises(BadInputError, match="holds the weights"):
        save(model, tmp_path / "weights.bin")


def test_a_hugging_face_cache(tmp_path):
    blobs, snapshot = write(tmp_path / "blobs" / "m.onnx").parent, tmp_path / "snapshots" / "abc" / "onnx"
    snapshot.mkdir(parents=True)
    for name, digest in (("m.onnx", "0a1b"), ("m.onnx.data", "2c3d")):
        (blobs / name).rename(blobs / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
    before = {file.name: file.read_bytes() for file in blobs.iterdir()}
    model = load(snapshot / "m.onnx")
    assert to_proto(model) == heavy()
    assert size_on_disk(snapshot / "m.onnx") == sum(map(len, before.values()))
    save(transposed(model), snapshot / "m.onnx")
    assert to_proto(load(snapshot / "m.onnx")) == to_proto(model)
    assert {file.name: file.read_bytes() for file in blobs.iterdir()} == before


@pytest.mark.parametrize("location", ["../outside.bin", "ABSOLUTE", "link.bin", "up/outside.bin"])
def test_data_outside_the_folder(tmp_path, location):
    outside = tmp_path / "outside.bin"
    outside.write_bytes(bytes(1 << 16))
    path = relocated(tmp_path, location=location.replace("ABSOLUTE", str(outside)))
    (path.parent / "link.bin").symlink_to(outside)
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(BadInputError, match=r"\.bin' is outside the model's folder"):
        load(path)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone.bin"}, "'gone.bin' is missing"),
        ({"location": "pointer.bin"}, "'pointer.bin' is a Git LFS pointer"),
        ({"location": ""}, "no name for a data file"),
        ({"offset": "99999"}, "'m.onnx.data' is cut short"),
        ({"offset": "-4"}, "bad offset or length in data file 'm.onnx.data'"),
        ({"offset": "x"}, "bad offset"),
        ({"length": "8"}, "bad offset or length"),
    ],
)
def test_data_that_is_not_there(tmp_path, entries, cause):
    path = relocated(tmp_path, **entries)
    (path.parent / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(BadInputError, match=cause):
        load(path)


def test_a_proto_without_its_data(tmp_path):
    with pytest.raises(BadInputError, match="pass the model's path"):
        load(onnx.load(write(tmp_path / "m.onnx"), load_external_data=False))


def test_data_that_changes_after_loading_is_not_used(tmp_path):
    model = load(write(tmp_path / "m.onnx"))
    (tmp_path / "m.onnx.data").write_bytes(bytes(1 << 16))
    with pytest.raises(BadInputError, match="changed after"):
        to_proto(model)


def test_derived_weights_go_to_the_data_file_one_at_a_time(tmp_path):
    model = load(write(tmp_path / "m.onnx"))
    [tensor] = model.graph.initializers.values()
    for _ in range(16):
        model.graph.constant(tensor.derive((512, 512), lambda array: np.tile(array, (16, 16)).T))
    tracemalloc.start()
    save(model, tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20
    assert (tmp_path / "out.onnx").stat().st_size < 10_000
    assert to_proto(load(tmp_path / "out.onnx")) == to_proto(model)


def test_a_model_too_large_for_one_file_gets_a_data_file(tmp_path, monkeypatch):
    save(load(heavy()), tmp_path / "m.onnx")
    assert names(tmp_path) == ["m.onnx"]
    monkeypatch.setattr(importlib.import_module("untranspose.ir.save"), "_MAX_INLINE_BYTES", 10_000)
    save(load(heavy()), tmp_path / "m.onnx")
    assert names(tmp_path) == ["m.onnx", "m.onnx.data"]
    assert to_proto(load(tmp_path / "m.onnx")) == heavy()


def test_shared_weights_are_stored_once_and_those_of_an_earlier_run_stay(tmp_path):
    model, shared = load(heavy()), SharedWeights(tmp_path)
    save(model, tmp_path / "0.onnx", weights=shared)
    save(transposed(model), tmp_path / "1.onnx", weights=shared)
    assert (tmp_path / "weights.data").stat().st_size == 4 * 4096
    save(load(heavy(9)), tmp_path / "2.onnx", weights=SharedWeights(tmp_path))
    for index, expected in enumerate([heavy(), to_proto(model), heavy(9)]):
        assert_same(expected, onnx.load(tmp_path / f"{index}.onnx"))
