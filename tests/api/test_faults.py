"""Always a model: a built-in rule or pass at fault is left out and named. Here ours are spoiled on purpose."""

import json
import shlex
from pathlib import Path

import onnx
import pytest

import untranspose
from untranspose import interface
from untranspose.api import faults, run
from untranspose.api.config import STRICT_VARIABLE
from untranspose.layout import rules as axis_rules
from untranspose.passes import available_passes
from untranspose.rewrite import op, rule
from untranspose.verify import FaultError

from support import assert_same, ops, parse

TEXT = """g (float[N,3] x) => (float[N,3] y) {
    a = Identity(x)  b = Softplus(a)  c = Neg(b)  d = Neg(c)  y = Sin(d) }"""


@rule(op.Softplus("x"), exact=True)
def wrong(m, build):
    return build.Softsign(m["x"])


@rule(op.Sin("x"), exact=True)
def raises(m, build):
    raise KeyError("oops")


def spoil(self, model, context):
    for node in model.graph:
        node.op = "Cos" if node.op == "Sin" else node.op


@pytest.fixture(autouse=True)
def as_for_users(workdir, monkeypatch):
    monkeypatch.delenv(STRICT_VARIABLE)
    onnx.save(parse(TEXT), "in.onnx")


@pytest.fixture
def add_rules(monkeypatch):
    kind = available_passes()["simplify-algebra"]
    return lambda *rules: monkeypatch.setattr(kind, "rules", (*kind.rules, *rules))


def left_out(report):
    return [(fault.pass_name, fault.rule) for fault in report.left_out]


def test_a_wrong_rule_alone_is_left_out_named_everywhere_and_replays(cli, add_rules):
    add_rules(wrong)
    ended = cli("optimize", "in.onnx", "out.onnx", "--no-time", "--json", "r.json", "--html", "r.html")
    assert (ended.code, ops(onnx.load("out.onnx"))) == (0, ["Softplus", "Sin"])  # the pass's other rules fired
    assert_same(parse(TEXT), onnx.load("out.onnx"))
    document = json.loads(Path("r.json").read_text())
    [entry] = document["left_out"]
    assert list(entry) == ["pass_name", "rule", "problem", "folder", "command"]
    assert (entry["pass_name"], entry["rule"]) == ("simplify-algebra", "wrong")
    assert document["verification"] and not any("wrong" in step["rules"] for step in document["steps"])
    assert "Left out: the rule `wrong`" in ended.out and entry["folder"] in ended.out
    page = Path("r.html").read_text()
    assert "Left out:" in page and entry["folder"] in page and "Softsign" not in page
    replay = cli(*shlex.split(entry["command"])[1:])
    assert replay.code == 1 and "Its rule at fault is wrong" in replay.err


@pytest.mark.parametrize(
    "body",
    [
        "a = Softplus(x)  b = TRT.Plugin(a)  c = Sin(b)  y = Neg(c)",
        "a = Neg(x)  b = TRT.Plugin(a)  f = Cast<to=1>(b)  c = Softplus(f)  y = Sin(c)",
    ],
)
def test_the_wrong_rule_is_found_on_either_side_of_an_operator_that_onnxruntime_lacks(cli, add_rules, body):
    add_rules(wrong)
    header = '<ir_version: 8, opset_import: ["" : 17, "TRT" : 1]>'
    onnx.save(parse(f"{header} g (float[2,3] x) => (float[2,3] y) <float[2,3] b> {{ {body} }}"), "in.onnx")
    assert cli("optimize", "in.onnx", "out.onnx", "--no-time", "--json", "r.json").code == 0
    assert {"Plugin", "Softplus"} < set(ops(onnx.load("out.onnx")))
    [entry] = json.loads(Path("r.json").read_text())["left_out"]
    assert entry["rule"] == "wrong" and "Plugin" not in ops(onnx.load(Path(entry["folder"], "model.onnx")))
    assert "Its rule at fault is wrong" in cli(*shlex.split(entry["command"])[1:]).err


def test_faults_are_left_out_one_after_another(add_rules, monkeypatch):
    add_rules(raises)
    monkeypatch.setattr(available_passes()["fold-flattenable"], "run", spoil)
    result = untranspose.optimize("in.onnx", time=False)
    assert left_out(result.report) == [("simplify-algebra", "raises"), ("fold-flattenable", "")]
    assert ops(result.model) == ["Softplus", "Sin"]


def test_a_rule_that_raises_is_left_out_without_a_proof_too(add_rules):
    add_rules(raises)
    for report in untranspose.optimize("in.onnx", verify=False).report, untranspose.explain("in.onnx").report:
        assert (left_out(report), report.after.nodes) == ([("simplify-algebra", "raises")], 2)


def test_a_pass_that_fails_whatever_its_rules_is_left_out_whole(monkeypatch):
    monkeypatch.setattr(available_passes()["simplify-algebra"], "run", lambda *_: 1 / 0)
    assert left_out(untranspose.optimize("in.onnx", verify=False).report) == [("simplify-algebra", "")]


def test_after_too_many_faults_no_pass_runs(add_rules, monkeypatch):
    add_rules(wrong, raises)
    monkeypatch.setattr(faults, "MOST_LEFT_OUT", 1)
    result = untranspose.optimize("in.onnx", time=False)
    assert left_out(result.report) == [("simplify-algebra", "raises"), ("default", "")]
    assert result.report.verification and result.model.graph == parse(TEXT).graph


def test_a_fault_in_no_pass_leaves_the_model_as_it_was(cli, monkeypatch):
    monkeypatch.setattr(interface, "declare_values", lambda model, *_: spoil(None, model, None))
    ended = cli("optimize", "in.onnx", "out.onnx", "--no-time")
    assert (ended.code, onnx.load("out.onnx").graph) == (0, parse(TEXT).graph)
    assert "Left out: every pass" in ended.out


def test_a_fault_in_what_the_flags_ask_for_is_a_failure(cli, monkeypatch):
    monkeypatch.setattr(run, "change_opset", lambda model, *_: spoil(None, model, None))
    assert cli("optimize", "in.onnx", "out.onnx", "--opset", 19).code == 1
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(
    ("name", "flags", "body", "note"),
    [
        ("limit-rank", {"max_rank": 2}, "Relu", "1 node with a rank above the limit"),
        ("spell-out", {"target": "npu"}, "Softsign", "1 node with an operator that the target lacks"),
    ],
)
def test_a_demand_that_is_not_met_is_said(monkeypatch, name, flags, body, note):
    monkeypatch.setattr(available_passes()[name], "run", lambda *_: 1 / 0)
    model = parse(f"g (float[2,3,4] x) => (float[2,3,4] y) {{ y = {body}(x) }}")
    report = untranspose.optimize(model, verify=False, **flags).report
    assert left_out(report) == [(name, "")] and note in report.notes[-1]


@pytest.mark.parametrize("cause", ["plugin", "axis rule", "verify_each", "environment"])
def test_when_it_stays_a_failure(add_rules, monkeypatch, cause):
    if cause != "plugin":
        add_rules(raises)
    if cause == "axis rule":
        monkeypatch.setattr(faults, "FROM_PLUGINS", axis_rules.FROM_PLUGINS | {"Sin"})
    if cause == "environment":
        monkeypatch.setenv(STRICT_VARIABLE, "1")
    flags = {"plugin": {"plugin": raises}, "verify_each": {"verify_each": True}}.get(cause, {})
    with pytest.raises(FaultError, match="at fault is raises"):
        untranspose.optimize("in.onnx", "out.onnx", verify=False, **flags)
    assert not Path("out.onnx").exists()


def test_it_stays_a_failure_in_the_zoo(cli):
    Path("spoil.py").write_text(
        "from untranspose.passes.canonicalize.remove_dead import RemoveDead\nRemoveDead.run = lambda *_: 1 / 0"
    )
    ended = cli("zoo", "in.onnx", "--plugin", "spoil.py", "--no-verify", "--no-resume")
    assert ended.code == 1 and "remove-dead" in ended.out + ended.err


def test_a_reproducer_holds_the_choices_and_the_target(cli, add_rules):
    add_rules(rule(op.Softplus("x"), exact=True, is_on=False)(wrong.function))
    Path("chosen.json").write_text('{"format_version": 1, "choices": [{"name": "wrong", "on": true}]}')
    Path("mine.toml").write_text('format_version = 1\nextends = "portable"\nmax_rank = 3')
    [fault] = untranspose.optimize("in.onnx", choices="chosen.json", target="mine.toml", time=False).report.left_out
    assert "--choices chosen.json" in json.loads((fault.folder / "manifest.json").read_text())["found_by"]
    Path("chosen.json").unlink()
    Path("mine.toml").unlink()
    assert (fault.rule, fault.replays, cli(*shlex.split(fault.command)[1:]).code) == ("wrong", True, 1)
