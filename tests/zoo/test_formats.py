"""Folders, manifests, baselines and options: all that is read before a model runs."""

import json
import re

import numpy as np
import onnx
import pytest

from untranspose import BadInputError, zoo
from untranspose.options import OptimizeOptions, ZooOptions, flags_of
from untranspose.report import Figures
from untranspose.zoo.baseline import Record, read_baseline, updated, write_baseline
from untranspose.zoo.checks import Checks, judge
from untranspose.zoo.manifest import Flags, read_zoo
from untranspose.zoo.plan import make_limits, make_plan

from support import parse

DIGITS = "ab" * 32


def manifest(folder, text):
    (folder / "zoo.toml").write_text(f"format_version = 1\n{text}")
    return folder / "zoo.toml"


def test_a_folder_gives_its_models_and_nothing_else(folder):
    for name in ("b.onnx", "A.ONNX", "c.onnx", "c.Onnx", "sub/b.onnx", "._b.onnx", ".venv/x.onnx", "manifest.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    (folder / "sub" / "loop").symlink_to(folder)
    assert [job.name for job in read_zoo(folder).jobs] == ["A", "b", "c.Onnx", "c.onnx", "sub/b"]


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_manifest_as_people_type_it_reads_like_a_clean_one(folder, newline):
    clean = (
        f'[models.m]\npath = "a/m.onnx"\nlicence = "MIT"\nsha256 = "{DIGITS}"\nflags.max_rank = 4\nflags.skip = ["a"]'
    )
    expected = read_zoo(manifest(folder, clean))
    (folder / "zoo.toml").write_text(
        f"Format_Version = '1'\n[Models.m]\nPath = ' a\\m.onnx'\nLicense = 'MIT'\nSHA256 = 'sha256:{DIGITS.upper()}'\n"
        "flags = { --max-rank = '4', skip = 'a' }\n",
        encoding="utf-8-sig",
        newline=newline,
    )
    assert read_zoo(folder / "zoo.toml") == expected
    assert expected.jobs[0].source.path == str(folder / "a" / "m.onnx")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('paht = "a"', "at models.m: 'paht' is no field; did you mean 'path'?"),
        ('path = "a"\nPATH = "b"', "'path' is given twice"),
        ('licence = "MIT"', "give one source"),
        ('path = "a"\nurl = "http://127.0.0.1/a"', "give one source"),
        ('url = "http://127.0.0.1/a"', "needs its `sha256`"),
        (f'url = "file:///a"\nsha256 = "{DIGITS}"', "must start with https://"),
        ('path = "a"\nhuggingface = "a/b"', "`huggingface` and `revision` go together"),
        ('path = "a"\nsha256 = "abc"', "64 hexadecimal digits"),
        (f'path = "a"\nexternal_data = {{ "../b" = "{DIGITS}" }}', "lies in the model's folder"),
        ('path = "a"\nshapes.x = [1, -1]', "at models.m.shapes.x.1"),
        ('path = "a"\nflags.traget = "npu"', "did you mean 'target'?"),
        ('path = "a"\nflags = "--target npu"', "must be a table of target"),
        ("path = ", "line 3"),
    ],
)
def test_a_bad_entry_is_named(folder, entry, message):
    with pytest.raises(BadInputError, match=re.escape(message)):
        read_zoo(manifest(folder, f"[models.m]\n{entry}\n"))


def test_a_manifest_takes_every_flag_of_optimize():
    assert set(Flags.model_fields) == set(flags_of(OptimizeOptions))


def test_flags_merge_and_their_paths_start_where_they_were_written(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in (folder / "own.py", folder / "in:put.npy", tmp_path / "common.py"):
        file.touch()
    own = 'flags = { target = "npu", seed = 3, plugin = "own.py", test_data = "x:0:in:put.npy" }'
    path = manifest(folder, f'[models."../m"]\npath = "m.onnx"\n{own}')
    [job] = make_plan(path, ZooOptions(), {"target": "portable", "plugin": "common.py", "dump_dir": "dumps"}).jobs
    assert job.flags == {
        "target": "portable",
        "seed": 3,
        "plugin": [str(folder / "own.py"), str(tmp_path / "common.py")],
        "test_data": [f"x:0:{folder / 'in:put.npy'}"],
        "dump_dir": str(tmp_path / "dumps" / "..%2Fm"),
    }


def test_the_file_of_a_constant_is_relative_to_the_manifest(folder, cli):
    onnx.save(
        parse("g (float[2] x, float[2] k, float s) => (float[2] y) { a = Add(k, s) y = Mul(x, a) }"), folder / "m.onnx"
    )
    np.save(folder / "k.npy", [1, 2])
    path = manifest(folder, '[models.m]\npath = "m.onnx"\nflags = { constant = ["k = k.npy", "s=2"] }')
    assert cli("zoo", path, "--no-verify", "--json", folder / "r.json").code == 0
    assert json.loads((folder / "r.json").read_text())["models"][0]["after"]["operators"] == {"Mul": 1}


def test_a_model_that_is_left_out_is_not_gone(folder):
    entries = (
        '[models.a1]\npath = "a"\n[models.a2]\npath = "a"\nhuggingface = "r"\nrevision = "v"\n[models.b1]\npath = "b"'
    )
    write_baseline(folder / "base", dict.fromkeys(["a1", "a2", "a3", "b1", "b2"], Record(bytes_moved=1)))
    plan = make_plan(manifest(folder, entries), ZooOptions(baseline=folder / "base", only="a*", local_only=True), {})
    assert ([job.name for job in plan.jobs], [row.name for row in plan.gone]) == (["a1"], ["a3"])


def test_the_baseline_is_one_sorted_line_a_model(folder):
    records = {'b"é': Record(bytes_moved=8, transposes=1), "a": Record(bytes_moved=0, transposes=0)}
    write_baseline(folder / "base", records)
    assert (folder / "base").read_text().splitlines() == [
        "{",
        '  "format_version": 2,',
        '  "models": {',
        '    "a": {"bytes_moved": 0, "transposes": 0},',
        '    "b\\"\\u00e9": {"bytes_moved": 8, "transposes": 1}',
        "  }",
        "}",
    ]
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / "saved").write_text((folder / "base").read_text(), encoding=encoding, newline="\r\n")
        assert read_baseline(folder / "saved") == records


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 3, "rows": []}', "format version 3"),
        ('{"models": {}}', "lacks the field `format_version`"),
        ('{"format_version": 1, "models": {"a": {"bytes_moved": 1}, "a": {"bytes_moved": 2}}}', "gives 'a' twice"),
        ('{"format_version": 1, "models": {"a": {"bytes_moved": null}}}', "at models.a.bytes_moved"),
        ("<<<<<<< HEAD", "is no baseline"),
        pytest.param("[" * 100_000, "is no baseline", id="deep"),
    ],
)
def test_a_file_that_is_no_baseline_is_refused_and_kept(folder, add, text, message):
    add("a")
    (folder / "base").write_text(text)
    with pytest.raises(BadInputError, match=re.escape(message)):
        zoo.run(folder, baseline=folder / "base", update=True)
    assert (folder / "base").read_text() == text


def passed(name, bytes_moved):
    return zoo.Row(name, "ok", before=Figures(9, 999, 9, 9), after=Figures(1, bytes_moved, 9, 9))


@pytest.mark.parametrize(
    ("row", "status", "passes", "passes_an_update"),
    [
        (passed("a", 100), "ok", True, True),
        (passed("a", 99), "improved", True, True),
        (passed("a", 101), "worse", False, True),
        (passed("b", 101), "new", True, True),
        (zoo.Row("b", "failed"), "failed", False, False),
        (zoo.Row("a", "differs"), "differs", False, False),
        (zoo.Row("a", "gone"), "gone", False, True),
    ],
)
def test_verdicts(row, status, passes, passes_an_update):
    row = judge(row, {"a": Record(bytes_moved=100)}, Checks())
    assert (row.status, zoo.ZooReport((row,)).passed) == (status, passes)
    assert zoo.ZooReport((row,), updated=True).passed == passes_an_update


def test_an_update_keeps_what_it_did_not_measure():
    records = dict.fromkeys(["failed", "gone", "left out", "worse"], Record(bytes_moved=1))
    rows = [zoo.Row("failed", "failed"), zoo.Row("gone", "gone"), passed("worse", 2), passed("new", 3)]
    found = {name: record.bytes_moved for name, record in updated(records, rows).items()}
    assert found == {"failed": 1, "left out": 1, "worse": 2, "new": 3}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"update": True}, "say where with --baseline"),
        ({"baseline": "absent.json"}, "record one with --update"),
        ({"baseline": "absent/base.json", "update": True}, "folder is missing"),
        ({"baseline": "base.json", "update": True, "json": "base.json"}, "would overwrite"),
        ({"html": "a.onnx"}, "would overwrite"),
        ({"junit": "absent/junit.xml"}, "does not exist"),
        ({"only": "b"}, "matches no model"),
        ({"markdown": "a.onnx"}, "would overwrite"),
        ({"min_speedup": 0.95}, "needs --time"),
        ({"min_speedup": float("nan"), "time": True}, "a ratio above 0"),
        ({"jobs": 0}, "--jobs"),
        ({"timeout": float("nan")}, "--timeout"),
        ({"max_memory": "512"}, "no size with a unit"),
        ({"max_memory": "1,5GB"}, "no size with a unit"),
        ({"target": "nup"}, "did you mean npu"),
        ({"skip": "remove-ded"}, "did you mean remove-dead"),
        ({"plugin": "absent.py"}, "there is no file"),
        ({"verfy": False}, "did you mean verify"),
    ],
)
def test_a_bad_option_stops_the_run_before_any_model(folder, add, monkeypatch, keywords, message):
    add("a")
    monkeypatch.chdir(folder)
    with pytest.raises(BadInputError, match=re.escape(message)):
        zoo.run(folder, progress=lambda *_: pytest.fail("a model ran"), **keywords)


def test_an_empty_folder_neither_passes_nor_empties_the_baseline(folder):
    write_baseline(folder / "base", {"a": Record(bytes_moved=1)})
    assert [row.status for row in zoo.run(folder, baseline=folder / "base").regressions] == ["gone"]
    for keywords in ({}, {"baseline": folder / "base", "update": True}):
        with pytest.raises(BadInputError, match="no model to run"):
            zoo.run(folder, **keywords)


@pytest.mark.parametrize(("given", "size"), [("4GB", 4 * 10**9), (" 1.5 gib", 3 * 2**29), ("2G", 2 * 10**9), (99, 99)])
def test_memory_sizes(given, size):
    assert make_limits(ZooOptions(max_memory=given)).memory == size
