"""Disks that fill up, plugins that end the process, and formats that hold less than the model has."""

import errno
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import onnx
import pytest

import untranspose
from untranspose import ir
from untranspose.passes import available_passes

from support import parse

resource = pytest.importorskip("resource")


@contextmanager
def no_file_over(size):
    """As on a disk that fills up, a write is cut short and fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("command", ["optimize in.onnx out.onnx", "verify in.onnx in.onnx", "explain in.onnx"])
def test_a_full_temporary_folder_is_exit_2(workdir, cli, command):
    with no_file_over(100):
        ended = cli(*command.split())
    assert ended.code == 2 and "TMPDIR" in ended.err


def test_a_temporary_folder_that_cannot_be_made_is_bad_input(wrapped, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "mkdtemp", full)
    with pytest.raises(untranspose.BadInputError, match="TMPDIR"):
        untranspose.optimize(wrapped)


@pytest.mark.parametrize("before", [None, "<html>old"])
@pytest.mark.parametrize(("flag", "room"), [("json", 2000), ("html", 2000), ("save_choices", 20)])
def test_a_file_that_cannot_be_written_stays_as_it_was(workdir, flag, room, before):
    if before:
        Path("report").write_text(before)
    with no_file_over(room), pytest.raises(untranspose.BadInputError, match="cannot write report"):
        untranspose.optimize("in.onnx", "out.onnx", verify=False, **{flag: "report"})
    left = {path.name: path.read_text() for path in workdir.iterdir() if path.name != "in.onnx"}
    assert left == ({"report": before} if before else {})


def test_a_report_is_written_through_a_link_and_keeps_its_permissions(workdir):
    Path("real.json").touch(0o600)
    Path("link.json").symlink_to("real.json")
    untranspose.optimize("in.onnx", verify=False, json="link.json")
    assert Path("link.json").is_symlink() and "steps" in Path("real.json").read_text()
    assert Path("real.json").stat().st_mode & 0o777 == 0o600


HEADER = """import sys
from untranspose import shapes
from untranspose.passes import Pass, RulePass
from untranspose.rewrite import op, rule
"""
RULE = "@rule(op.Relu('x'))\ndef leaves(m, build): sys.exit(0)\n"
PASS = "class Mine(Pass):\n name = 'leaves'\n def run(self, model, context): sys.exit()\n"


@pytest.mark.parametrize(
    ("source", "code", "named"),
    [
        ("sys.exit(0)", 2, "mine.py failed at line 5"),
        (RULE, 1, "at fault is leaves"),
        (RULE + "class Mine(RulePass):\n name = 'mine'\n rules = (leaves,)", 1, "rule at fault is leaves"),
        (PASS, 1, "at fault is leaves"),
        (PASS + " def __init__(self): sys.exit(0)", 2, "cannot set up leaves"),
        ("shapes.register_shape_rule('Relu', lambda node: sys.exit(0))", 2, "mine.py failed at line 5"),
    ],
)
def test_a_plugin_that_exits_is_named_and_is_no_success(workdir, cli, monkeypatch, source, code, named):
    monkeypatch.setitem(untranspose.shapes.rules.RULES, "Relu", untranspose.shapes.rules.RULES["Relu"])  # to restore it
    Path("mine.py").write_text(HEADER + source)
    ended = cli("optimize", "in.onnx", "out.onnx", "--plugin", "mine.py", "--no-verify")
    assert (ended.code, Path("out.onnx").exists()) == (code, False)
    assert named in ended.err and "sys.exit" in ended.err


def test_the_callers_own_exit_ends_the_run(wrapped, monkeypatch):
    monkeypatch.setattr(available_passes()["remove-dead"], "run", lambda *_: sys.exit(7))  # as a signal handler would
    with pytest.raises(SystemExit):
        untranspose.optimize(wrapped, verify=False)


@pytest.mark.parametrize(
    ("edit", "lost"),
    [
        (lambda model: setattr(model.graph.node[0], "doc_string", "d"), "NodeProto.doc_string"),
        (lambda model: model.graph.node[0].metadata_props.add(key="k", value="v"), "NodeProto.metadata_props"),
        (lambda model: setattr(model.graph.input[0].type, "denotation", "IMAGE"), "TypeProto.denotation"),
        (lambda model: model.graph.quantization_annotation.add(tensor_name="x"), "quantization_annotation"),
    ],
)
def test_text_that_would_lose_metadata_is_not_written(tmp_path, edit, lost):
    edit(model := parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"))
    with pytest.raises(untranspose.BadInputError, match=f"{lost}.*textproto"):
        ir.save(ir.load(model), tmp_path / "m.onnxtxt")
    assert not list(tmp_path.iterdir())
    ir.save(ir.load(model), tmp_path / "m.textproto")
    assert onnx.load(tmp_path / "m.textproto") == model


@pytest.mark.parametrize("name", ["m.onnxtxt", "m.json", "m.textproto"])
def test_text_that_would_lose_a_field_of_a_newer_onnx_is_not_written(tmp_path, wrapped, name):
    wrapped.graph.node[0].MergeFromString(b"\xf8\x06\x01")  # field 111
    with pytest.raises(untranspose.BadInputError, match="NodeProto that it does not know"):
        ir.save(ir.load(wrapped), tmp_path / name)
