"""onnxruntime's crashes and hangs end its own process, and are exceptions in ours."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

import untranspose
from untranspose.runtime import CrashError, HangError, RunError, Session, Settings
from untranspose.verify import FaultError, options, reference
from untranspose.verify.fault import shrink

from support import parse
from versions import needs_newest

CRASHES = Path(__file__).with_name("crashes_at_1x1x3.onnx")
COUNTING = """g (float[N] x) => (float[N] y) <int64 n = {ROUNDS}> {
    y = Loop(n, , x) <body = round (int64 i, bool go, float[N] v) => (bool on, float[N] u) {
        on = Identity(go)  u = Neg(v) }> }"""
ENDLESS = COUNTING.replace("ROUNDS", str(2**62))


@pytest.fixture
def saved(tmp_path):
    def save(text, name="model.onnx"):
        onnx.save(parse(text), tmp_path / name)
        return tmp_path / name

    return save


def test_load_run_and_time_from_threads(saved):
    path = saved("g (float[N] x) => (float[N] y) { y = Neg(x) }")

    def work(size):
        feed = {"x": np.ones(size, "f")}
        with Session(path, Settings(threads=1)) as session:
            with pytest.raises(RunError, match="rank"):
                session.run({"x": np.ones((2, 2), "f")})
            assert [one.wall > 0 for one in session.time(feed, runs=3)] == [True] * 3
            return session.run(feed)[0].sum()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(1, 7))) == [-1, -2, -3, -4, -5, -6]


def test_a_child_is_used_again_and_has_telemetry_off(saved):
    path, children = saved("g (float[N] x) => (float[N] y) { y = Neg(x) }"), []
    for _ in range(2):
        with Session(path):
            children.append([child for child in psutil.Process().children() if "child.py" in child.cmdline()[-1]])
    assert children[0] == children[1] != []
    assert all(child.environ()["ORT_DISABLE_TELEMETRY"] == "1" for child in children[0])


def test_a_session_goes_on_after_a_crash():
    with Session(CRASHES, Settings(optimized=False)) as session:
        with pytest.raises(CrashError, match="crashed"):
            session.run({"x": np.ones((1, 1, 3), "f")})
        assert session.run({"x": np.ones((2, 6, 3), "f")})[0].size


def test_a_hang_is_ended(saved):
    with Session(saved(ENDLESS)) as session, pytest.raises(HangError):
        session.run({"x": np.ones(1, "f")}, limit=0.1)


def test_a_crash_or_hang_of_the_original_is_exit_3(cli, workdir, saved, monkeypatch):
    ended = cli("optimize", CRASHES, "out.onnx", "--test-input-shape", "x:1,1,3")
    assert (ended.code, "crashed" in ended.err) == (3, True)
    monkeypatch.setattr(options.VerifyOptions, "patience", 0.5)
    monkeypatch.setattr("untranspose.verify.runner._LOAD_PATIENCE", 100)
    ended = cli("optimize", saved(ENDLESS), "out.onnx")
    assert (ended.code, "no answer within" in ended.err, "--verify-budget" in ended.err) == (3, True, True)


def test_a_hang_of_the_result_names_the_pass(workdir, monkeypatch):
    class Endless(untranspose.passes.Pass):
        name = "endless"

        def run(self, model, context):
            for node in list(model.graph):
                if node.op == "Loop" and node.operand().ints() == [2]:
                    node.set_input(0, model.graph.constant(np.array(2**62)))

    monkeypatch.setattr(reference, "_HANG_SECONDS", 0.3)
    monkeypatch.setattr(shrink, "_MOST_SECONDS", 0)
    with pytest.raises(FaultError, match=r"(?s)at fault is endless.*no answer"):
        untranspose.optimize(parse(COUNTING.replace("ROUNDS", "2")), passes=[Endless])


@needs_newest
def test_a_crash_of_the_result_names_the_pass(workdir, monkeypatch):
    class Fatal(untranspose.passes.Pass):
        """Gives the same result, in the spelling of the quirk matmul-cast-transpose."""

        name = "fatal"

        def run(self, model, context):
            for node in list(model.graph):
                if node.op == "MatMul" and node.operand().producer.op == "Abs":
                    node.set_input(0, node.operand().producer.operand())

    model = parse("""g (bool[2,3,4] x, float[4,5] w) => (float[3,2,5] y) {
        t = Transpose<perm=[1,0,2]>(x)  c = Cast<to=1>(t)  a = Abs(c)  y = MatMul(a, w) }""")
    monkeypatch.setattr(shrink, "_MOST_SECONDS", 0)
    with pytest.raises(FaultError, match=r"(?s)at fault is fatal.*crashed"):
        untranspose.optimize(model, passes=[Fatal, "remove-dead"])


@pytest.mark.skipif(os.name == "nt", reason="POSIX signals")
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_during_a_hang_leaves_no_file_and_no_process(saved, tmp_path, number, code):
    path, temporary = saved(ENDLESS), tmp_path / "temporary"
    temporary.mkdir()
    command = [sys.executable, "-m", "untranspose", "optimize", path, tmp_path / "out.onnx"]
    with psutil.Popen(
        command,
        env=os.environ | {"TMPDIR": str(temporary)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # a shell's background job ignores SIGINT
    ) as process:
        try:
            while not any(child.cpu_times().user > 0.6 for child in process.children()):
                assert process.poll() is None
                time.sleep(0.05)
            children = process.children()
            assert list(temporary.iterdir())
        finally:
            process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == code
    assert not any(child.is_running() for child in children)
    assert sorted(file.name for file in tmp_path.rglob("*")) == ["model.onnx", "temporary"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_folders_whose_names_are_not_utf_8(tmp_path, monkeypatch, wrapped):
    folder = tmp_path / "plain"
    folder.mkdir()
    for tensor in wrapped.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name))
    onnx.save(wrapped, folder / "in.onnx", save_as_external_data=True, location="in.data", size_threshold=0)
    folder = folder.rename(tmp_path / os.fsdecode(b"caf\xe9"))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    assert untranspose.optimize(folder / "in.onnx", folder / "out.onnx").report.verification.input_shapes
