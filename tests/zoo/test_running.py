"""Real runs, with a process for each model."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from xml.etree import ElementTree

import psutil
import pytest

from untranspose import BadInputError, zoo
from untranspose.cli.app import run
from untranspose.options import ZooOptions
from untranspose.report import Figures
from untranspose.zoo import views
from untranspose.zoo.baseline import Record, write_baseline
from untranspose.zoo.isolate import Outcome
from untranspose.zoo.journal import Journal
from untranspose.zoo.plan import make_plan


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def wait_for_stall(mischief):
    """The ids of the stalled process and of its parent."""
    marker = mischief.with_name("stalled")
    wait_for(marker.exists)
    return map(int, marker.read_text().split())


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_record_then_regress(folder, add, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add("a")
    assert run(["zoo", "zoo", "--baseline", "base.json", "--update", "--dump-dir", "dumps"]) == 0
    assert "192 B -> 0 B" in capsys.readouterr().out
    assert list((tmp_path / "dumps" / "a").glob("*.onnx"))
    recorded = (tmp_path / "base.json").read_text()
    record = json.loads(recorded)["models"]["a"]
    assert (record["bytes_moved"], record["nodes"], record["operators"]) == (0, 2, {"Mul": 1, "Relu": 1})

    reports = ["--json", "r.json", "--junit", "r.xml", "--html", "r.html"]
    lazy = ["--passes", "remove-dead", "--print-after", "remove-dead"]
    assert run(["zoo", "zoo", "--baseline", "base.json", *lazy, *reports]) == 1
    printed = capsys.readouterr().out
    assert "a: bytes moved rose from 0 to 192; nodes rose from 2 to 4 (Transpose +2)" in printed
    assert "Relu" in printed
    assert (tmp_path / "base.json").read_text() == recorded
    [row] = json.loads((tmp_path / "r.json").read_text())["models"]
    assert (row["status"], row["after"]["bytes_moved"], row["baseline_bytes_moved"]) == ("worse", 192, 0)
    assert ElementTree.parse(tmp_path / "r.xml").find(".//testcase[@name='a']/failure").get("type") == "worse"
    assert "1 of 1 model failed" in (tmp_path / "r.html").read_text()


def test_each_mishap_is_one_row_and_the_rest_go_on(folder, add, mischief):
    for act in ("crash", "grow", "quit", "throw", "wrong", "x"):
        add(act, act)
    (folder / "cut.onnx").write_bytes((folder / "x.onnx").read_bytes()[:50])
    rows = {row.name: row for row in zoo.run(folder, plugin=mischief, max_memory="500MB", jobs=2).rows}
    statuses = dict.fromkeys(["crash", "cut", "grow", "quit", "throw"], "failed") | {"wrong": "differs", "x": "ok"}
    assert {name: row.status for name, row in rows.items()} == statuses
    assert "signal 9" in rows["crash"].message
    assert "memory cap of 500 MB" in rows["grow"].message
    assert "exit code 0 and no result" in rows["quit"].message
    assert "KeyError" in rows["throw"].message
    assert "mischief" in rows["wrong"].message
    assert rows["x"].relative_error == 0


def test_a_hang_is_ended(folder, add, mischief):
    add("a", "stall")
    [row] = zoo.run(folder, plugin=mischief, timeout=0.5).regressions
    assert "timed out after 0.5 s" in row.message


def test_hints_reach_verification_and_timing_follows_a_changed_layout(folder):
    (folder / "m.onnxtxt").write_text("""<ir_version: 9, opset_import: ["" : 18]>
        g (float[1,H,W,3] x, int64[1] rows) => (float[?,?] y) <int64[1] rest = {-1}> {
            t = Transpose<perm=[0,3,1,2]>(x)
            shape = Concat<axis=0>(rows, rest)
            y = Reshape(t, shape)
        }""")
    (folder / "zoo.toml").write_text("""format_version = 1
        [models.m]
        path = "m.onnxtxt"
        shapes = { x = [1, 37, 41, 3], rows = [1] }
        values = { rows = 111 }
        flags = { input_layout = "x:NHWC-to-NCHW" }""")
    [row] = zoo.run(folder / "zoo.toml", time=True).rows
    assert (row.status, row.message) == ("ok", "")
    assert (row.before.bytes_moved, row.after.bytes_moved) == (37 * 41 * 3 * 4, 0)
    assert row.inference.input_shapes == {"x": [1, 37, 41, 3], "rows": [1]}
    assert min(row.inference.before, row.inference.after) > 0


def test_a_killed_run_leaves_no_process_and_resumes(folder, add, mischief, tmp_path):
    add("a")
    add("b", "stall")
    command = [sys.executable, "-m", "untranspose", "zoo", folder, "--plugin", mischief, "--jobs", "1"]
    with subprocess.Popen(command) as process:
        try:
            stalled, _ = wait_for_stall(mischief)
        finally:
            process.kill()
    wait_for(lambda: has_ended(stalled))
    rows = zoo.run(folder, plugin=mischief).rows
    assert [(row.status, row.resumed) for row in rows] == [("ok", True), ("ok", False)]
    assert not list((tmp_path / "cache" / "untranspose" / "unfinished").iterdir())


@pytest.mark.parametrize("changed", [None, "model", "data", "plugin", "flag"])
def test_a_result_is_resumed_only_if_nothing_changed(folder, add, mischief, changed):
    files = {"model": add("a", save_as_external_data=True, location="w"), "data": folder / "w", "plugin": mischief}
    jobs = make_plan(folder, ZooOptions(), {"plugin": mischief}).jobs
    Journal(folder, jobs).note(Outcome(zoo.Row("a", "ok"), [files["data"]]))
    if changed in files:
        os.utime(files[changed], (0, 0))
    jobs = make_plan(folder, ZooOptions(), {"plugin": mischief, "seed": 1 if changed == "flag" else None}).jobs
    assert Journal(folder, jobs).recall(jobs[0]) == (None if changed else zoo.Row("a", "ok", resumed=True))


def test_the_pytest_helper_makes_a_case_for_each_model(folder, add):
    add("a")
    write_baseline(folder / "base", dict.fromkeys(["a", "b"], Record(bytes_moved=0)))
    test = zoo.make_test(folder, baseline=folder / "base", passes="remove-dead")
    [mark] = test.pytestmark
    assert mark.kwargs["ids"] == ["a", "b"]
    for model, message in zip(mark.args[1], ["a worse: bytes moved rose from 0 to 192", "b gone"], strict=True):
        with pytest.raises(pytest.fail.Exception, match=message):
            test(model)


def test_names_stay_text_in_every_view(capsys):
    name = "<script>[red]\x1b[2J\udcff"
    figures = Figures(1, 4, 1, 1)
    rows = (zoo.Row(name, "failed", name, output=name), zoo.Row("b", "ok", "", name, figures, figures, notes=(name,)))
    report = zoo.ZooReport(rows)
    views.print_table(report)
    printed, page, junit = capsys.readouterr().out, views.page(report), views.junit(report)
    assert "\x1b" not in printed + page + junit
    assert printed.count("<script>[red]") == 4
    assert "<script>[red]" not in page
    suite = ElementTree.fromstring(junit.encode()).find("testsuite")
    assert (suite.get("tests"), suite.get("errors"), suite.get("failures")) == ("2", "1", "0")
    assert suite.find("testcase").get("name").startswith("<script>[red]")
    assert set(ElementTree.fromstring(junit.encode()).attrib) == {"name", "tests", "errors", "failures", "time"}
    assert suite.get("skipped") == "0"


def test_a_cluster_goes_on_when_a_worker_is_killed_midway(folder, add, mischief, tmp_path):
    distributed = pytest.importorskip("distributed")
    for name, act in {"a": "stall", "b": "crash"}.items():
        add(name, act)
    with ExitStack() as cleanup:

        def start(program, *arguments):
            loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *loopback, *arguments]
            process = cleanup.enter_context(subprocess.Popen([*command, "--scheduler-file", tmp_path / "scheduler"]))
            cleanup.callback(process.kill)
            return process.pid, process

        start("scheduler", "--port", "0")
        workers = dict(start("worker", "--no-nanny", "--nthreads", "1") for _ in range(2))
        with distributed.Client(scheduler_file=str(tmp_path / "scheduler"), timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            address = client.scheduler.address

        def kill_the_stalled_worker():
            _, worker = wait_for_stall(mischief)
            workers[worker].kill()

        threading.Thread(target=kill_the_stalled_worker, daemon=True).start()
        rows = zoo.run(folder, scheduler=address, plugin=mischief).rows
        assert [row.status for row in rows] == ["ok", "failed"]
        assert sum(worker.poll() is None for worker in workers.values()) == 1
        stalled, _ = wait_for_stall(mischief)
        wait_for(lambda: has_ended(stalled))

        for worker in workers.values():
            worker.kill()
        with pytest.raises(BadInputError, match="had no worker"):
            zoo.run(folder, scheduler=address, timeout=0.1)
