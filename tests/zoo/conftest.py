import onnx
import pytest

from support import parse

# A pass that does to a model whatever its input is named after.
MISCHIEF = """
import os, signal, time
from dataclasses import dataclass
from pathlib import Path

from untranspose.passes import Pass

@dataclass
class Mischief(Pass):
    name = "mischief"

    def run(self, model, context):
        act = model.graph.inputs[0].name
        marker = Path(__file__).with_name("stalled")
        if act == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if act == "quit":
            os._exit(0)
        if act == "throw":
            raise KeyError(act)
        if act == "grow":
            hoard = [b"x" * 2**25 for _ in range(24)]
            time.sleep(60)
        if act == "stall" and not marker.exists():
            marker.with_suffix(".new").write_text(f"{os.getpid()} {os.getppid()}")
            marker.with_suffix(".new").rename(marker)
            time.sleep(60)
        for node in model.graph:
            if act == "wrong" and node.op == "Relu":
                node.op = "Abs"
"""


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "zoo").mkdir()
    return tmp_path / "zoo"


@pytest.fixture
def add(folder):
    """Save a model whose two Transposes move 192 bytes and cancel."""

    def add(name, act="x", **saving):
        model = parse(f"""g (float[2,3,4] {act}) => (float[2,3,4] y) {{
            a = Transpose<perm=[1,2,0]>({act})
            b = Relu(a)
            c = Transpose<perm=[2,0,1]>(b)
            y = Mul(c, w)
        }}""")
        weight = onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, [4], b"\0\0@@" * 4, raw=True)
        model.graph.initializer.append(weight)
        path = folder / f"{name}.onnx"
        path.parent.mkdir(exist_ok=True)
        onnx.save(model, path, size_threshold=0, **saving)
        return path

    return add


@pytest.fixture
def mischief(tmp_path):
    (tmp_path / "mischief.py").write_text(MISCHIEF)
    return tmp_path / "mischief.py"
