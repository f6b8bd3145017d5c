"""What became of each Transpose, and what a failed run does to the file of `--html`."""

import re
from pathlib import Path

import numpy as np
import pytest

import untranspose
from untranspose.api.arguments import read_constants
from untranspose.api.pages import command_with
from untranspose.report.command import Command
from untranspose.rewrite.examples import example_model

MODELS = Path(__file__).parents[2] / "models"


@pytest.mark.parametrize(
    ("name", "flags"), [("torch_vit", {}), ("torch_shufflenetv2", {"target": "npu"}), ("tf_crnn_gru", {"max_rank": 3})]
)
def test_the_cards_add_up_to_the_figures(name, flags, tmp_path):
    report = untranspose.optimize(MODELS / f"{name}.onnx", verify=False, html=tmp_path / "page.html", **flags).report
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    sections = re.findall(r'<section id="(\w+)" class="cards">(.*?)</section>', page, re.DOTALL)
    cards = {kind: text.count('class="card"') for kind, text in sections}
    assert cards["kept"] + cards["changed"] + cards["removed"] == report.before.transposes
    assert cards["kept"] + cards["changed"] + cards["added"] == report.after.transposes


def test_a_transpose_that_a_scale_crosses_is_kept(tmp_path):
    model = example_model("""float[2,3,4] x, weight[4,6] w: p = MatMul(x, w)  t = Transpose<perm=[0,2,1]>(p)
        s = Mul(t, 0.3)  y = Softmax(s)""")
    model.graph.node[1].name = "move"
    report = untranspose.optimize(model, verify=False, passes="fold-into-weights", html=tmp_path / "page.html").report
    assert "Mul" not in report.after.operators
    assert '<a href="#kept">1 kept</a> + 0 changed' in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("html", ["in.onnx", "notes.txt", "out.onnx"])
def test_a_failure_replaces_nothing_but_a_page(html, workdir, cli):
    Path("notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in workdir.iterdir()}
    assert cli("optimize", "in.onnx", "out.onnx", "--skip", "no-such-pass", "--html", html).code == 2
    assert {path: path.read_bytes() for path in workdir.iterdir()} == before


def test_a_command_writes_constants_and_new_names_as_their_flags_read_them():
    constants = {"on": True, "rate": np.array(8), "box": np.array([[1.5, 2]]), "text": "7"}
    keywords = {"constant": constants | {"table": np.ones(99)}, "rename": {"x:0": "image"}}
    flags = command_with("optimize", "in.onnx", keywords).flags
    *literals, placeholder = flags["constant"][1::2]
    np.testing.assert_equal(read_constants(literals), constants | {"text": 7})
    assert (placeholder, flags["rename"]) == ("table=FILE.npy", ("--rename", "x:0=image"))


def test_a_command_keeps_odd_paths_apart_from_flags_and_the_shell():
    command = Command("optimize", ("-a b.onnx", "tab\t's.onnx"), {"target": ("--target", "ort-cpu")})
    assert (
        str(command.plus("--target", "npu")) == r"untranspose optimize './-a b.onnx' $'tab\x09\x27s.onnx' --target npu"
    )
