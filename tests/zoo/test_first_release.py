"""Files that commit 90e36c3 wrote or read keep working. Only the absolute paths in the reproducer were shortened."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from untranspose import zoo


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("first_release"), tmp_path / "files"))


def read(name):
    return json.loads(Path(name).read_bytes())


def assert_keeps_fields(old, new):
    if isinstance(old, dict):
        assert old.keys() <= new.keys()
        for key in old:
            assert_keeps_fields(old[key], new[key])
    elif isinstance(old, list) and old and new:
        assert_keeps_fields(old[0], new[0])
    elif old is not None:
        assert type(new) is type(old)


def test_a_baseline_compares_what_it_holds(cli):
    command = ["zoo", "manifest.toml", "--baseline", "baseline.json", "--no-verify"]
    run = cli(*command, "--skip", "merge-duplicates")
    assert run.code == 0
    assert "Not compared for 1 model: unsized_moves, nodes, work, file_size" in run.out
    run = cli(*command, "--passes", "remove-dead")
    assert run.code == 1
    assert "twice: bytes moved rose from 96 to 192\n" in run.out


def test_an_update_upgrades_the_baseline_and_the_report_keeps_its_fields():
    report = zoo.run("manifest.toml", baseline="baseline.json", update=True)
    baseline = read("baseline.json")
    assert (report.passed, baseline["format_version"]) == (True, 2)
    assert baseline["models"]["twice"]["operators"]["Relu"] == 1
    assert_keeps_fields(read("zoo.json"), report.to_dict())
    assert zoo.Row.from_dict(read("zoo.json")["models"][0]).after.bytes_moved == 96


def test_the_report_of_optimize_keeps_its_fields(cli):
    assert cli("optimize", "twice.onnx", "out.onnx", "--json", "new.json").code == 0
    old, new = read("optimize.json"), read("new.json")
    assert_keeps_fields(old, new)
    assert (new["format_version"], new["before"]["bytes_moved"]) == (
        old["format_version"],
        old["before"]["bytes_moved"],
    )


def test_a_reproducer_replays(cli):
    run = cli(*shlex.split(read("reproducer/manifest.json")["command"])[1:])
    assert run.code == 1
    assert "The pass at fault is wrong" in run.err
