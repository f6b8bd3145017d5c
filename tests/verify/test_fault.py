"""Passes that are wrong on purpose are named, and their reproducers replay."""

import json
import os
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

import untranspose
from untranspose.targets import load_target
from untranspose.verify import FaultError

from support import ops, parse

PLUGIN = '''
from dataclasses import dataclass
import numpy as np
from untranspose.ir import Tensor
from untranspose.passes import Pass


@dataclass
class Spoil(Pass):
    """Goes wrong at each Softplus, in the way that its option says."""

    name = "spoil"
    how: str = "swap"
    inner_only: bool = False

    def run(self, model, context):
        for node in model.graph.walk():
            if node.op == "Softplus" and not (self.inner_only and node.graph is model.graph):
                getattr(self, self.how)(node)

    def swap(self, node):
        node.op = "Softsign"

    def permute(self, node):
        node.op = "Transpose"
        node.touch()

    def weight(self, node):
        weight = node.operand().producer.operand(1)
        weight.tensor = weight.graph.initializers[weight] = Tensor.of(np.zeros(weight.shape, "f"))

    def explode(self, node):
        raise KeyError("no such thing")

    def unlink(self, node):
        node.operand().uses.clear()

    def nonsense(self, node):
        node.op = "Nonsense"
'''

LAYERS = " ".join(f"t{i} = Tanh(h{i})  h{i + 1} = Add(t{i}, h{i})" for i in range(6))
CHAIN = f"""g (float[N,3] h0) => (float[N,3] y) <float[3] w = {{1, 2, 3}}> {{
    {LAYERS}  same = Identity(h6)  m = Mul(same, w)  bad = Softplus(m)  e = Exp(bad)  y = Add(e, h2) }}"""
NESTED = """g (float[2,3] x, bool c) => (float[2,3] y) <int64 n = {3}> {
    s = Sin(x)
    y = If(c) <else_branch = a () => (float[2,3] p) { p = Neg(s) }, then_branch = b () => (float[2,3] q) {
        q = Loop(n, , s) <body = round (int64 i, bool go, float[2,3] v) => (bool on, float[2,3] u) {
            on = Identity(go)  t = Cos(v)  bad = Softplus(t)  u = Add(bad, x) }> }> }"""
SCAN = """g (float[4,3] x, float[3] first) => (float[3] y) {
    y = Scan(first, x) <num_scan_inputs = 1, body = round (float[3] v, float[3] row) => (float[3] u) {
        t = Add(v, row)  bad = Softplus(t)  u = Tanh(bad) }> }"""


@pytest.fixture
def blame(tmp_path):
    folder = tmp_path / "a folder's name"
    folder.mkdir()
    (folder / "spoil.py").write_text(PLUGIN)

    def optimize(model, spec, **flags):
        with pytest.raises(FaultError) as caught:
            passes = f"remove-no-ops,{spec},remove-dead"
            model = parse(model) if isinstance(model, str) else model
            untranspose.optimize(model, passes=passes, plugin=folder / "spoil.py", dump_dir=folder, **flags)
        fault = caught.value.fault
        assert fault.pass_name == "spoil"
        assert fault.folder.parent == folder
        assert all(str(fact) in str(caught.value) for fact in ("spoil", fault.folder, fault.command))
        manifest = json.loads((fault.folder / "manifest.json").read_text())
        assert (manifest["version"], manifest["replays"], manifest["value"]) == (1, True, fault.value)
        return fault, onnx.load(fault.folder / "model.onnx")

    return optimize


@pytest.mark.parametrize(
    ("how", "value", "kept", "problem"),
    [
        ("swap", "bad", ["Softplus"], "out of tolerance"),
        ("permute", "bad", ["Softplus"], "in the original and float32[3, "),
        ("nonsense", "bad", ["Softplus"], "does not load"),
        ("weight", "w", ["Mul", "Softplus"], "out of tolerance"),
        ("explode", None, ["Softplus"], "KeyError: 'no such thing'"),
        ("unlink", None, ["Softplus"], "a broken graph"),
    ],
)
def test_the_pass_and_the_value_are_named_and_the_model_is_cut_down(blame, how, value, kept, problem):
    fault, small = blame(CHAIN, f"spoil{{how={how},once}}", verify_each=how == "unlink")
    assert (fault.value, ops(small)) == (value, kept)
    assert problem in fault.problem


@pytest.mark.parametrize("text", [NESTED, SCAN])
def test_a_fault_inside_subgraphs(blame, text):
    fault, small = blame(text, "spoil")
    assert (fault.value, ops(small)) == ("bad", ["Softplus"])


def test_a_fault_that_shows_only_in_subgraphs_keeps_one(blame):
    fault, small = blame(NESTED, "spoil{inner_only}")
    assert fault.value == "bad"
    assert sorted(ops(small)) == ["Constant", "If", "Softplus"]


@pytest.mark.parametrize("verify_each", [False, True])
def test_test_data_and_a_changed_layout(blame, verify_each):
    data = {"h0": np.arange(6).reshape(2, 3) / 6}
    fault, _ = blame(CHAIN, "spoil", input_layout="h0:order=1,0", test_data=data, verify_each=verify_each)
    assert fault.value == "bad"


def test_a_pass_that_raises_on_a_model_that_cannot_run(blame):
    text = """<ir_version: 9, opset_import: ["" : 18, "lab" : 1]>
        g (float[2] x) => (float[2] y) { a = Neg(x)  b = Softplus(a)  y = lab.Op(b) }"""
    fault, small = blame(text, "spoil{how=explode}", verify=False)
    assert ops(small) == ["Softplus"]
    assert "--no-verify" in fault.command


def test_a_reproducer_holds_the_target_with_all_that_it_extends(blame, tmp_path):
    (tmp_path / "base.toml").write_text('format_version = 2\nlacks = ["Gemm"]')
    (tmp_path / "mine.toml").write_text('format_version = 2\nextends = "base.toml"')
    fault, _ = blame(CHAIN, "spoil{how=permute,once}", target=tmp_path / "mine.toml")
    (tmp_path / "base.toml").unlink()
    assert "target.toml" in fault.command
    assert load_target(fault.folder / "target.toml").lacks == {"Gemm"}


def test_the_command_replays_and_names_stay_out_of_paths(blame, tmp_path):
    model = parse(CHAIN.replace(" m =", ' "../../m $(id)" =').replace("(m)", '("../../m $(id)")'))
    fault, _ = blame(model, "spoil{how=permute,once}", target="npu", max_rank=3, rtol=0.001)
    assert sorted(os.listdir(fault.folder)) == ["choices.json", "inputs.npz", "manifest.json", "model.onnx"]  # noqa: PTH208
    assert np.load(fault.folder / "inputs.npz").files == ["arr_0"]
    assert all(flag in fault.command for flag in ("--target npu", "--max-rank 3", "--rtol 0.001"))
    command = [sys.executable, "-m", *shlex.split(fault.command)]
    replay = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}
    )
    assert replay.returncode == 1, replay.stderr
    assert "at fault is spoil" in replay.stderr
    assert "'bad'" in replay.stderr


def test_verify_each_passes_a_sound_pipeline():
    assert untranspose.optimize(parse(NESTED), verify_each=True).report.verification.max_error == 0
