"""Weights in data files: found, streamed, and never overwritten while a model needs them."""

import importlib
import os
import shutil
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import psutil
import pytest
from onnx import numpy_helper

from untranspose import optimize
from untranspose.errors import BadInputError
from untranspose.ir import SharedWeights, Tensor, formats, load, save, size_on_disk, to_proto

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


def hub_cache(hub, shared):
    """A snapshot as huggingface_hub writes it. The blobs of the files in `shared` link on to the common store."""
    blobs = write(hub / "models--lab--m" / "blobs" / "m.onnx").parent
    snapshot = hub / "models--lab--m" / "snapshots" / "abc" / "onnx"
    snapshot.mkdir(parents=True)
    for name, digest in (("m.onnx", "0a1b"), ("m.onnx.data", "2c3d")):
        (blobs / name).rename(blobs / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
        if name in shared:
            (hub / "blobs" / digest[:2]).mkdir(parents=True)
            (blobs / digest).rename(hub / "blobs" / digest[:2] / digest)
            (blobs / digest).symlink_to(f"../../blobs/{digest[:2]}/{digest}")
    return snapshot / "m.onnx"


@pytest.mark.parametrize("shared", [(), ("m.onnx",), ("m.onnx.data",), ("m.onnx", "m.onnx.data")])
def test_a_hugging_face_cache(tmp_path, shared):
    path = hub_cache(tmp_path, shared)
    before = {file: file.read_bytes() for file in map(Path.resolve, path.parent.iterdir())}
    model = load(path)
    assert to_proto(model) == heavy()
    assert size_on_disk(path) == sum(map(len, before.values()))
    save(transposed(model), path)
    assert to_proto(load(path)) == to_proto(model)
    assert {file: file.read_bytes() for file in before} == before


def test_a_model_in_a_hugging_face_cache_is_verified(tmp_path):
    result = optimize(hub_cache(tmp_path / "hub", ("m.onnx", "m.onnx.data")), tmp_path / "out.onnx")
    assert result.report.verification is not None
    assert_same(heavy(), onnx.load(tmp_path / "out.onnx"))


def test_a_blob_may_not_lead_out_of_the_cache(tmp_path):
    path = hub_cache(tmp_path, ())
    blob = path.with_name("m.onnx.data").resolve()
    blob.symlink_to(blob.rename(tmp_path / "token"))
    with pytest.raises(BadInputError, match="outside the model's folder"):
        load(path)


def test_two_saves_to_one_path_take_turns(tmp_path, monkeypatch):
    """The rival starts when the first save has installed its data and not yet its graph."""
    path, rename, states = tmp_path / "out.onnx", Path.replace, []
    first, second = load(write(tmp_path / "a" / "m.onnx")), load(write(tmp_path / "b" / "m.onnx", seed=9))
    second.proto.doc_string = "the second"
    rival = threading.Thread(target=save, args=(second, path))

    def watched(self, target):
        rename(self, target)
        if rival.ident is None:
            rival.start()
            rival.join(0.5)
        elif path.exists():
            states.append(to_proto(load(path)))

    monkeypatch.setattr(Path, "replace", watched)
    save(first, path)
    rival.join()
    assert states == [heavy(), *[to_proto(second)] * 3]
    assert names(tmp_path) == ["a", "b", "out.onnx", "out.onnx.data"]


def test_a_model_that_is_replaced_while_it_is_read_is_not_paired_with_the_new_data(tmp_path, monkeypatch):
    path, other = write(tmp_path / "m.onnx"), load(write(tmp_path / "other" / "m.onnx", seed=9))
    save(load(path), path)
    decode = formats.decode

    def interrupted(data, path):
        monkeypatch.undo()
        save(other, path)
        return decode(data, path)

    monkeypatch.setattr(formats, "decode", interrupted)
    with pytest.raises(BadInputError, match="replaced it while it was being read"):
        load(path)


def test_no_open_file_is_replaced(tmp_path, monkeypatch):
    """Windows forbids it."""
    path, rename, replaced = write(tmp_path / "m.onnx"), Path.replace, []

    def as_on_windows(self, target):
        assert not {str(self), str(target)} & {file.path for file in psutil.Process().open_files()}
        replaced.append(target.name)
        rename(self, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    result = optimize(path, path)
    assert "m.onnx.data" in replaced
    assert_same(heavy(), result.model)


SPLIT = f"{', '.join(f'y{part}' for part in range(200))} = Split(x, k) r = Add(y0, y199)"


@pytest.mark.parametrize(
    ("opset", "constant", "body"),
    [
        (18, np.ones(200, np.int64), SPLIT),
        (18, np.ones(400, np.int32), "c = Identity(k) s = SplitToSequence(l, c) r = ConcatFromSequence<axis=0>(s)"),
        (
            18,
            np.ones(200, np.int64),
            f"""t = Constant<value=bool {{1}}>() r = If(t)<else_branch = e () => (float[1] n) {{ n = ReduceSum(x) }},
                then_branch = t () => (float[1] inner) {{ {SPLIT.replace("r =", "inner =")} }}>""",
        ),
        (9, np.ones((20, 20), np.float32), "d = Constant<value=float {2}>() r = OneHot(k, d, pair)"),
    ],
    ids=["Split", "through an Identity", "in a subgraph", "OneHot"],
)
def test_what_shape_inference_reads_stays_in_the_model(tmp_path, opset, constant, body):
    model = parse(f"g (float[200] x, float[400] l, float[2] pair) => (r) {{ {body} }}", opset)
    model.graph.initializer.extend([numpy_helper.from_array(constant, "k"), weight(0, "w")])
    feed = random_feed(model)
    expected = run(model, feed)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    save(load(tmp_path / "m.onnx"), tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").stat().st_size == 4096
    np.testing.assert_array_equal(ort.InferenceSession(tmp_path / "out.onnx").run(None, feed), expected)


LATIN_1 = os.fsdecode(b"caf\xe9")
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse names that are not Unicode")


@only_linux
def test_a_folder_whose_name_is_not_utf8(tmp_path, cli):
    folder = write(tmp_path / "in" / "m.onnx").parent.rename(tmp_path / LATIN_1)
    reports = "--json", folder / "r.json", "--html", folder / "r.html", "--dump-dir", folder / "dumps"
    ended = cli("optimize", folder / "m.onnx", folder / "out.onnx", *reports)
    assert ended.code == 0, ended.err
    assert_same(heavy(), to_proto(load(folder / "out.onnx")))


@only_linux
def test_an_output_name_that_is_not_utf8_is_refused_only_where_it_must_be_stored(tmp_path):
    source, output, stages = write(tmp_path / "m.onnx"), tmp_path / f"{LATIN_1}.onnx", []
    with pytest.raises(BadInputError, match="the name is not UTF-8"):
        optimize(source, output, progress=stages.append)
    assert stages == []
    with pytest.raises(BadInputError, match="the name is not UTF-8"):
        save(load(source), output)
    assert names(tmp_path) == ["m.onnx", "m.onnx.data"]
    save(load(heavy()), output)
    assert to_proto(load(output)) == heavy()
