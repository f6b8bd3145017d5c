"""Fixtures for the tests of the library, the command line and the docs."""

import logging
import os
import tempfile
from types import SimpleNamespace

import onnx
import pytest

from untranspose.api.config import STRICT_VARIABLE
from untranspose.cli.app import run

from support import parse
from versions import skip_what_older_libraries_fail

# No test may pass by going on without a faulty rule. Child processes inherit this.
os.environ[STRICT_VARIABLE] = "1"

# Two Convs, each wrapped in Transposes as a converter from a channels-last framework writes them.
WRAPPED = """
wrapped (float[batch,6,5,3] image) => (float[batch,6,5,2] mask)
<float[4,3,2,1] w1 = {1,2,3,4,5,6,7,8,9,1,2,3,4,5,6,7,8,9,1,2,3,4,5,6},
 float[2,4,2,1] w2 = {1,-2,3,-4,5,-6,7,-8,9,-1,2,-3,4,-5,6,-7}> {
    [to_stem] a = Transpose<perm=[0,3,1,2]>(image)
    [stem] b = Conv<pads=[1,0,0,0]>(a, w1)
    [from_stem] c = Transpose<perm=[0,2,3,1]>(b)
    [act] d = Relu(c)
    [to_head] e = Transpose<perm=[0,3,1,2]>(d)
    [head] f = Conv<pads=[1,0,0,0]>(e, w2)
    [from_head] mask = Transpose<perm=[0,2,3,1]>(f)
}"""


@pytest.fixture(autouse=True)
def surprises(caplog):
    """An unforeseen error in a shape rule or the evaluator, which users only see as "unknown", fails any test."""
    caplog.set_level(logging.DEBUG, "untranspose")
    yield
    for record in caplog.get_records("call"):
        if record.name == "untranspose":
            pytest.fail(logging.Formatter().format(record), pytrace=False)


def pytest_runtest_setup(item):
    skip_what_older_libraries_fail(item)


@pytest.fixture
def wrapped():
    return parse(WRAPPED)


@pytest.fixture
def workdir(tmp_path, monkeypatch, wrapped):
    """An empty working folder but for `in.onnx`. Reproducers and other temporary files go beside it."""
    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    onnx.save(wrapped, folder / "in.onnx")
    return folder


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def call(*arguments):
        code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return call
