"""The benchmark's own arithmetic, on stand-in tools whose results are known."""

import importlib
import sys
from argparse import Namespace
from pathlib import Path

import onnx
import pytest

from support import parse


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("compare")


def test_moves_disguises_and_wrong_results_are_told_apart(compare, tmp_path, monkeypatch):
    bodies = {
        "source": "t = Transpose(x) r = Relu(t) y = Transpose(r)",
        "untranspose": "y = Relu(x)",
        "disguise": 't = Einsum <equation = "ab->ba"> (x) r = Relu(t) y = Transpose(r)',
        "wrong": "y = Neg(x)",
    }
    for name, body in bodies.items():
        onnx.save(parse(f"g (float[N,5] x) => (float[N,5] y) {{ {body} }}"), tmp_path / f"{name}.onnx")
    (tmp_path / "manifest.toml").write_text('[models.m]\npath = "source.onnx"\nshapes = { x = [3, 5] }')

    def copier(name):
        script = "import shutil, sys; shutil.copy(*sys.argv[1:])"
        return lambda source, out: [sys.executable, "-Sc", script, tmp_path / f"{name}.onnx", out]

    tools = {name: copier(name) for name in ("untranspose", "disguise", "wrong", "absent")}
    monkeypatch.setattr(compare, "tools", lambda options: tools)
    options = Namespace(repeats=1, timeout=60, seconds=0, runtime="onnxruntime", threads=2, batch=None)
    rows = compare.compare_model(tmp_path / "source.onnx", options)
    assert [row.moved for row in rows.values()] == [120, 0, 120, None, None]
    assert "results differ" in rows["wrong"].fault and "No such file" in rows["absent"].fault
    assert compare.against_best_peer(rows, "untranspose") == compare.LEAST_SHARE
    assert compare.ratios(rows, "untranspose")[1:] == (1 / 3, 0, 1, 1)
    assert set(compare.ratios(rows, "wrong")) == {None}


def test_a_batch_overrules_the_hints_but_no_fixed_size(compare, tmp_path):
    for name, batch in ("free", "N"), ("fixed", 3):
        onnx.save(parse(f"g (float[{batch},M] x) => (float[{batch},M] y) {{ y = Relu(x) }}"), tmp_path / f"{name}.onnx")
    (tmp_path / "manifest.toml").write_text('[models.m]\npath = "free.onnx"\nshapes = { x = [3, 5] }')
    assert compare.measure.make_feed(tmp_path / "free.onnx", batch=8)["x"].shape == (8, 5)
    with pytest.raises(ValueError, match="fixed at 3"):
        compare.measure.make_feed(tmp_path / "fixed.onnx", batch=8)


def test_fused_operators_count_with_their_kind(compare):
    profiles = importlib.import_module("profiles")
    measured = profiles.by_kind({"ConvTranspose": 3, "FusedMatMul": 2, "Upsample": 2, "ReorderInput": 1, "BiasGelu": 2})
    assert measured == {"products": 50, "resizes": 20, "copies": 10, "others": 20}
    assert profiles.largest_gap(measured, profiles.by_kind({"Conv": 4, "Relu": 1}), measured) == 30


@pytest.mark.parametrize(("kind", "size"), [("chain", 20), ("heavy", 0.01)])
def test_generated_models_are_valid(compare, tmp_path, kind, size):
    compare.GENERATORS[kind](size, tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
