import json
import shlex
import threading

import numpy as np
import onnx
import pytest

from untranspose.cli import progress

from support import assert_same, parse

PLUGIN = """
from untranspose.passes import Pass

class Mine(Pass):
    '''Does [bold]my[/bold] work.'''
    name = "mine"
    def run(self, model, context):
        {}
"""


def plugin(folder, body):
    (folder / "mine.py").write_text(PLUGIN.format(body))
    return "--plugin", "mine.py"


def test_optimize_prints_the_table_that_the_json_holds(workdir, cli, wrapped):
    ended = cli("optimize", "in.onnx", "out.onnx", "--json", "report.json")
    assert ended.code == 0
    rows = [line.split() for line in ended.out.splitlines()]
    assert rows[:4] == [
        ["before", "after"],
        ["Transposes", "4", "2", "-50%"],
        ["Bytes", "moved", "1.56", "kB", "600", "B", "-62%"],
        ["Nodes", "7", "5", "-29%"],
    ]
    assert "batch=1" in ended.out and "Verified in onnxruntime on " in ended.out
    size = (workdir / "out.onnx").stat().st_size
    after = json.loads((workdir / "report.json").read_text())["after"]
    assert ["Transpose", "4", "2", "-2"] in rows
    assert (after.pop("operators"), after.pop("nodes_without_constants")) == ({"Conv": 2, "Relu": 1, "Transpose": 2}, 5)
    assert after == {"transposes": 2, "bytes_moved": 600, "unsized_moves": 0, "nodes": 5, "file_size": size}
    assert sorted(path.name for path in workdir.iterdir()) == ["in.onnx", "out.onnx", "report.json"]
    assert_same(wrapped, onnx.load("out.onnx"))


def test_changed_edges_and_notes_are_shown(workdir, cli):
    notes = plugin(workdir, "context.note('Mind [red]this[/red] :smile:')")
    out = cli("optimize", "in.onnx", "in.onnx", "--no-verify", "--input-layout", "NHWC-to-NCHW", *notes).out
    assert "`image` now has shape [batch,3,6,5], dim order [0,3,1,2] and strides [90,5,1,30]." in out
    assert "np.ascontiguousarray(x.transpose(0, 3, 1, 2))" in out
    assert "Note: Mind [red]this[/red] :smile:" in out and "Not verified." in out


def test_dumps_and_printing(workdir, cli):
    flags = "--dump-dir", "dumps", "--print-after", "normalize-permutations", "--verify-each"
    ended = cli("optimize", "in.onnx", "out.onnx", *flags)
    assert ended.code == 0 and ended.out.startswith("# after normalize-permutations")
    assert {"00-input.onnx", "01-normalize-permutations.diff"} <= {path.name for path in (workdir / "dumps").iterdir()}


def test_max_rank_caps_transposes(workdir, cli):
    onnx.save(parse("g (float[2,3,4,5,6] x) => (float[6,4,2,5,3] y) { y = Transpose<perm=[4,2,0,3,1]>(x) }"), "r.onnx")
    assert cli("optimize", "r.onnx", "out.onnx", "--max-rank", "4").code == 0
    perms = [node.attribute[0].ints for node in onnx.load("out.onnx").graph.node if node.op_type == "Transpose"]
    assert len(perms) > 1 and max(map(len, perms)) <= 4


def test_verify_tells_same_from_different(workdir, cli, wrapped):
    assert "identical" in cli("verify", "in.onnx", "in.onnx").out
    wrapped.graph.node[3].op_type = "Abs"
    onnx.save(wrapped, "other.onnx")
    ended = cli("verify", "in.onnx", "other.onnx")
    assert ended.code == 1
    assert ended.err.startswith("untranspose: in.onnx and other.onnx: results differ in output 'mask'")
    assert cli("verify", "in.onnx", "other.onnx", "--atol", "1e6").code == 0


def test_passes_lists_options_and_plugins(workdir, cli):
    out = " ".join(cli("passes", *plugin(workdir, "pass")).out.split())
    assert "fold-flattenable" in out and "always=false" in out and "mine Does [bold]my[/bold] work." in out


def test_explain_gives_form_reason_flag_and_region(workdir, cli):
    out = cli("explain", "in.onnx").out
    for phrase in ("360 B", "[batch,6,5,3] by [0,3,1,2], a batched transpose", "`stem`", "solved exactly"):
        assert phrase in out
    assert "--input-layout image:NHWC-to-NCHW removes it. That saves 360 B and leaves 1 Transpose." in out
    assert [path.name for path in workdir.iterdir()] == ["in.onnx"]


def test_names_stay_text(workdir, cli, wrapped, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    name = "[/x][link=a]\x1b]0;title\x07\r\n\u202e$(id)"
    wrapped.graph.input[0].name = wrapped.graph.node[0].input[0] = wrapped.graph.node[0].name = name
    onnx.save(wrapped, "in.onnx")
    explained = cli("explain", "in.onnx", "--json", "why.json").out
    changed = cli("optimize", "in.onnx", "out.onnx", "--input-layout", "auto").out
    refused = cli("optimize", "in.onnx", "out.onnx", "--input-shape", "x:1").err
    for text in (explained, changed, refused):
        assert r"[/x][link=a]\x1b]0;title\x07\r\n\u202e$(id)" in text
        assert not any(raw in text for raw in ("\x1b]", "\x07", "\r", "\u202e"))
    flags = json.loads((workdir / "why.json").read_text())["remedies"][0]["flags"]
    assert shlex.split(flags) == ["--input-layout", f"{name}:NHWC-to-NCHW"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.onnx out.onnx", "untranspose: absent.onnx: there is no such file"),
        ("absent.onnx out.onnx --json r.json", "untranspose: absent.onnx: there is no such file"),
        (". out.onnx", "it is the input folder or lies in it"),
        ("in.onnx .", "it is a folder"),
        ("in.onnx new/", "it is a folder"),
        ("in.onnx nowhere/out.onnx", "the folder nowhere does not exist"),
        ("in.onnx out.onnx --html nowhere/page.html", "the folder nowhere does not exist"),
        (f"in.onnx {'x' * 300}.onnx", "cannot write"),
        ("in.onnx out.onnx --json ./in.onnx", "would overwrite the input"),
        ("in.onnx out.onnx --html out.onnx", "would overwrite the output"),
        ("in.onnx out.onnx --json r --html r", "would overwrite the file of --json"),
        ("in.onnx out.onnx --dump-dir in.onnx", "cannot write dumps"),
        ("in.onnx out.onnx --skip remove-unit-dim", "did you mean remove-unit-dims?"),
        ("in.onnx out.onnx --target cpu", "did you mean ort-cpu?"),
        ("in.onnx out.onnx --target gpu", "choose from portable, ort-cpu, npu"),
        ("in.onnx out.onnx --max-rank 1", "give 2 or more"),
        ("in.onnx out.onnx --dim batch", "write it like batch=1"),
        ("in.onnx out.onnx --dim batch=1,h=2", "repeat the flag"),
        ("in.onnx out.onnx --dim batch=1 --dim batch=2", "two sizes"),
        ("in.onnx out.onnx --input-shape image:a+", "--input-shape 'image:a+' is not"),
        ("in.onnx out.onnx --input-shape image:1,6,5,4", "contradicts the model"),
        ("in.onnx out.onnx --no-verify --test-input-shape imag:1,6,5,3", "did you mean 'image'?"),
        ("in.onnx out.onnx --seed x", "--seed"),
        ("in.onnx out.onnx --no-verfy", "--no-verify"),
    ],
)
def test_bad_input_is_refused_before_any_pass_runs(workdir, cli, arguments, message):
    (workdir / "out.onnx").write_text("as it was")
    ended = cli("optimize", *arguments.split(), "--passes", "mine", *plugin(workdir, "print('ran')"))
    assert (ended.code, ended.out) == (2, "")
    assert message in ended.err and len(ended.err.splitlines()) <= 5
    assert (workdir / "out.onnx").read_text() == "as it was"
    assert sorted(path.name for path in workdir.iterdir()) == ["in.onnx", "mine.py", "out.onnx"]


@pytest.mark.parametrize(
    ("body", "code", "message"),
    [
        ("raise KeyboardInterrupt", 130, "untranspose: interrupted"),
        ("1 / 0", 1, "The pass at fault is mine"),
        ("model.graph.outputs[0].producer.set_attributes(perm=(0, 3, 2, 1))", 1, "The pass at fault is mine"),
    ],
)
def test_out_is_left_as_it_was(workdir, cli, body, code, message):
    (workdir / "out.onnx").write_text("as it was")
    ended = cli("optimize", "in.onnx", "out.onnx", "--passes", "mine{once}", *plugin(workdir, body))
    assert (ended.code, message in ended.err, "Traceback" in ended.err) == (code, True, False)
    assert (workdir / "out.onnx").read_text() == "as it was"
    if code == 1:
        replayed = cli(*shlex.split(ended.err.splitlines()[-1])[1:])
        assert (replayed.code, message in replayed.err) == (code, True)


def test_an_original_that_cannot_run_exits_with_3(workdir, cli):
    text = '<ir_version: 9, opset_import: ["" : 18, "my" : 1]> g (float[2] x) => (float[2] y) { y = my.Op(x) }'
    onnx.save(parse(text), "custom.onnx")
    ended = cli("optimize", "custom.onnx", "out.onnx")
    assert ended.code == 3 and not (workdir / "out.onnx").exists()
    assert all(word in ended.err for word in ("custom.onnx", "--custom-ops", "--no-verify"))
    assert cli("optimize", "custom.onnx", "out.onnx", "--no-verify", "--verify-each").code == 0


def test_a_fault_of_our_own_is_no_verdict_on_the_model(workdir, cli, monkeypatch):
    monkeypatch.setattr("untranspose.ir.load", lambda source: [][0])
    ended = cli("optimize", "in.onnx", "out.onnx")
    assert (ended.code, len(ended.err.splitlines())) == (70, 2)
    monkeypatch.setenv("UNTRANSPOSE_TRACEBACK", "1")
    with pytest.raises(IndexError):
        cli("optimize", "in.onnx", "out.onnx")


def test_long_work_shows_its_stage(monkeypatch):
    shown = threading.Event()

    class Log:
        def isatty(self):
            return False

        def write(self, text):
            if text.endswith("] solving\\x1b"):
                shown.set()

        def flush(self):
            pass

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.001)
    monkeypatch.setattr("sys.stderr", Log())
    with progress.progress() as tell:
        tell("solving\x1b")
        assert shown.wait(30)


def test_test_data_under_a_wrong_name_blames_its_own_flag(workdir, cli):
    np.savez(workdir / "data.npz", picture=np.zeros((1, 6, 5, 3)))
    ended = cli("optimize", "in.onnx", "out.onnx", "--test-data", "data.npz")
    assert ended.code == 2 and "--test-data: the model has no input named 'picture'" in ended.err
