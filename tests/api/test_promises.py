"""Names, flags and JSON fields that users rely on. Adding one is a decision; changing one breaks them."""

import inspect
import json
import subprocess
import sys

import pytest
import typer

import untranspose
from untranspose.cli.app import app

REWRITE = "target max-rank input-layout output-layout input-shape dim freeze-initializers passes skip plugin"
REWRITE += " why-not choices opset inputs outputs constant rename"
COMPARE = "test-input-shape test-data max-error rtol atol seed custom-ops verify-budget"
TIME = "time tune tune-budget save-choices threads provider"
FLAGS = {
    "optimize": f"{REWRITE} {COMPARE} precision verify verify-each external-data dump-dir print-after {TIME} json html",
    "explain": f"{REWRITE} test-input-shape json html",
    "verify": f"{COMPARE} json",
    "passes": "plugin",
    "inspect": "json",
}
FIGURES = ["transposes", "bytes_moved", "unsized_moves", "nodes", "file_size"]
REPORT = ["format_version", "source", "target", "sizes", "before", "after", "verification", "edges", "notes", "steps"]
VERIFICATION = [
    "max_error",
    "relative_error",
    "outputs",
    "input_shapes",
    "warnings",
    "untried",
    "edge_case",
    "agreement",
]
REPORT += [
    "assumptions",
    "inference",
    "one_token",
    "profile",
    "gains",
    "shape_bytes",
    "tuning",
    "compilation",
    "left_out",
    "precision",
]


def flags_of(command):
    parameters = typer.main.get_command(app).commands[command].params
    return {spelling[2:] for parameter in parameters for spelling in parameter.opts if spelling.startswith("--")}


def test_public_names():
    assert untranspose.__all__ == [
        *("BadInputError", "CannotVerifyError", "Explanation", "Report", "Result", "ResultsDifferError"),
        *("UntransposeError", "Verification", "compare", "explain", "optimize"),
    ]
    for name in untranspose.__all__:
        assert getattr(untranspose, name).__name__ == name
        assert name in dir(untranspose)
    assert not hasattr(untranspose, "optimise")


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    assert flags_of(command) == set(FLAGS[command].split())


@pytest.mark.parametrize(("command", "call"), [("optimize", "optimize"), ("explain", "explain"), ("verify", "compare")])
def test_every_flag_is_a_keyword(command, call):
    parameters = inspect.signature(getattr(untranspose, call)).parameters.values()
    keywords = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    assert keywords == {flag.replace("-", "_") for flag in flags_of(command)} | {"progress"}


def test_json_of_optimize(wrapped):
    document = untranspose.optimize(wrapped, input_layout="NHWC-to-NCHW").report.to_dict()
    assert json.loads(json.dumps(document)) == document
    assert (list(document), document["format_version"]) == (REPORT, 1)
    assert list(document["before"]) == list(document["after"]) == [*FIGURES, "nodes_without_constants", "operators"]
    assert list(document["verification"]) == VERIFICATION
    assert list(document["verification"]["outputs"][0]) == ["name", "max_error", "relative_error"]
    assert list(document["edges"][0]) == ["name", "side", "shape", "dim_order", "strides", "numpy_line"]
    assert list(document["steps"][0]) == ["index", "name", "seconds", "changed", *FIGURES[:-1], "rules"]


def test_json_of_explain(wrapped):
    document = untranspose.explain(wrapped).to_dict()
    assert json.loads(json.dumps(document)) == document
    assert list(document) == [*REPORT, "transposes", "concats", "regions", "remedies", "estimated_time"]
    assert list(document["transposes"][0]) == [
        *("node", "output", "shape", "perm", "form", "normal_shape", "normal_perm"),
        *("bytes", "size_known", "reason", "anchors", "region"),
    ]
    assert list(document["regions"][0]) == ["index", "operators", "exact"]
    assert list(document["remedies"][0]) == [
        *("flags", "bytes_saved", "is_lower_bound", "transposes_left", "removes", "adds", "demand")
    ]


def test_json_of_verify(workdir):
    untranspose.compare("in.onnx", "in.onnx", json="same.json")
    document = json.loads((workdir / "same.json").read_text())
    assert (list(document), list(document["verification"])) == (["format_version", "verification"], VERIFICATION)


def test_commands_import_only_what_they_need(workdir):
    script = """if True:
        import sys
        from untranspose.cli.app import run
        assert run(["--help"]) == run(["optimize", "--help"]) == 0
        assert not {"onnx", "numpy", "rich"} & set(sys.modules)
        assert run(["optimize", "in.onnx", "out.onnx", "--no-verify"]) == 0
        heavy = {"onnxruntime", "onnx.reference", "jinja2", "networkx", "untranspose.verify"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
    """
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("Traceback")) == (0, 0), ended.stderr
