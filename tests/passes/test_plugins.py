from pathlib import Path

import pytest

import untranspose
from untranspose.errors import BadInputError
from untranspose.ir import load, to_proto
from untranspose.passes import Context, available_passes, build_pipeline, plugins
from untranspose.passes.plugins import load_plugins
from untranspose.rewrite import op, rule
from untranspose.rewrite.examples import example_model

from support import assert_same, ops, parse

EXAMPLES = Path(__file__).parents[2] / "examples"
PASS = EXAMPLES / "fold_double_relu.py"
RELUS = parse("g (float[3] x) => (float[3] y) { a = Sigmoid(x)  b = Relu(a)  c = Identity(b)  y = Relu(c) }")


def optimized(before, passes=None, plugins=()):
    model = load(before)
    build_pipeline(passes, plugins=plugins).run(model, Context())
    return to_proto(model)


def test_the_example_pass_joins_the_default_loop_of_its_own_run_alone():
    after = optimized(RELUS, plugins=[PASS])
    assert ops(after) == ["Sigmoid"]
    assert_same(RELUS, after)
    assert ops(optimized(RELUS)) == ["Sigmoid", "Relu"]


def test_the_example_pass_takes_its_option():
    assert ops(optimized(RELUS, "default,fold-double-relu{after_sigmoid=false}", [PASS])) == ["Sigmoid", "Relu"]


def test_the_example_rules_let_layouts_through_custom_operators():
    before = parse("""<ir_version: 9, opset_import: ["": 18, "my.domain": 1]>
        g (float[2,3,4] x) => (float[2,3,4] y) {
            a = Transpose<perm=[0,2,1]>(x)  b = my.domain.Swish(a)  c = my.domain.Normalize(b)
            y = Transpose<perm=[0,2,1]>(c) }""")
    after = optimized(before, plugins=[EXAMPLES / "custom_axis_rule.py"])
    assert ops(after) == ["Swish", "Normalize"]
    assert [(attribute.name, attribute.i % 3) for attribute in after.graph.node[1].attribute] == [("axis", 1)]


@pytest.mark.parametrize(
    ("passes", "expected", "note"),
    [
        ("default", ["Pow"], "fired 0 times, and would fire in the result: it is off"),
        ("default,pow-as-mul", ["Mul"], "fired 1 time, and the result has no Pow"),
    ],
)
def test_a_rule_that_is_off_fires_where_the_pass_list_names_it(passes, expected, note):
    @rule(op.Pow("x", 2.0), is_on=False)
    def pow_as_mul(m, build):
        return build.Mul(m["x"], m["x"])

    model = example_model("float[N,3] x: y = Pow(x, 2.0)")
    result = untranspose.optimize(model, plugin=[pow_as_mul], passes=passes, why_not="pow-as-mul", verify=False)
    assert ops(result.model) == expected
    assert any(note in each for each in result.report.notes)


def test_the_guide_shows_the_examples_as_they_are():
    guide = (EXAMPLES.parent / "docs/extending.md").read_text()
    for example in (PASS, EXAMPLES / "custom_axis_rule.py"):
        assert example.read_text().partition("\n\n")[2] in guide


def test_a_plugin_may_be_a_file_a_class_or_an_instance_and_may_come_twice():
    [kind] = load_plugins([PASS])
    pipeline = build_pipeline(plugins=[PASS, str(PASS), kind, kind(after_sigmoid=False)])
    assert [each for each in pipeline.loop if isinstance(each, kind)] == [kind(after_sigmoid=False)]


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(target):
        info = tmp_path / "relus-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: relus\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[untranspose.plugins]\nrelus = {target}\n")
        (tmp_path / "installed_relus.py").write_text(PASS.read_text())
        monkeypatch.syspath_prepend(tmp_path)
        plugins._installed.cache_clear()

    yield install
    plugins._installed.cache_clear()


@pytest.mark.parametrize("target", ["installed_relus", "installed_relus:FoldDoubleRelu"])
def test_an_entry_point_needs_no_flag(install, target):
    install(target)
    assert ops(optimized(RELUS)) == ["Sigmoid"]


def test_a_file_may_stand_in_for_the_installed_copy_of_its_pass(install):
    install("installed_relus")
    assert available_passes([PASS])["fold-double-relu"] is load_plugins([PASS])[-1]


def test_a_broken_entry_point_is_named(install):
    install("installed_relus:Missing")
    with pytest.raises(BadInputError, match=r"installed plugin relus .* AttributeError"):
        available_passes()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "cannot read the plugin .*mine.py"),
        ("def f(:", "SyntaxError.*line 1"),
        ("x = 1\nimport no_such_module", "failed at line 2 with ModuleNotFoundError"),
        (PASS.read_text().replace("fold-double-relu", "Remove_Dead"), "'Remove_Dead' is taken"),
        (PASS.read_text().replace('name = "', 'title = "'), "has no name"),
        (PASS.read_text().replace("def run", "def apply"), "cannot set up fold-double-relu.*run"),
    ],
)
def test_a_bad_plugin_file_says_what_is_wrong(tmp_path, source, message):
    if source is not None:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(BadInputError, match=message):
        build_pipeline(plugins=[tmp_path / "mine.py"])
