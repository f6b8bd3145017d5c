"""What the installed onnx and onnxruntime can do. The suite runs on the oldest that we support, and on the newest.

A test that needs more is skipped by version. On the versions that the `dev` extra pins, none can be.
"""

import re
from functools import cache
from pathlib import Path

import onnx
import onnxruntime
import pytest
from packaging.version import Version

INSTALLED = {"onnx": Version(onnx.__version__), "onnxruntime": Version(onnxruntime.__version__)}
_PROJECT = (Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
NEWEST = {name: Version(re.search(f'"{name}==([0-9.]+)', _PROJECT.partition("\ndev = ")[2])[1]) for name in INSTALLED}
IS_NEWEST = all(INSTALLED[name] >= NEWEST[name] for name in INSTALLED)


def has(**least):
    """Whether these versions or later ones are installed, as in `has(onnx="1.19")`."""
    assert all(Version(version) <= NEWEST[name] for name, version in least.items()), "CI would never run this"
    return all(INSTALLED[name] >= Version(version) for name, version in least.items())


def needs(**least):
    """A mark that skips a test on older versions."""
    wanted = " and ".join(f"{name} {version}" for name, version in least.items())
    return pytest.mark.skipif(not has(**least), reason=f"needs {wanted}")


needs_newest = needs(**{name: str(version) for name, version in NEWEST.items()})


@cache
def runs_opset(opset):
    text = f'<ir_version: 9, opset_import: ["" : {opset}]> g (float[1] x) => (float[1] y) {{ y = Neg(x) }}'
    try:
        onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    except Exception:  # onnxruntime's errors share no narrower base
        return False
    return opset <= onnx.defs.onnx_opset_version()


def skip_if_too_new(model):
    """Skip the running test if an older onnx or onnxruntime lacks the model's opset."""
    for entry in model.opset_import:
        if not IS_NEWEST and entry.domain == "" and entry.version > 21 and not runs_opset(entry.version):
            pytest.skip(f"needs an onnx and an onnxruntime that have opset {entry.version}")
