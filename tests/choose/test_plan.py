import json

import pytest

import untranspose
from untranspose.choose.plan import Choice, Plan
from untranspose.choose.stored import choices_document, read_choices
from untranspose.errors import BadInputError
from untranspose.rewrite.examples import example_model

from support import assert_same, ops

TWINS = (
    "float[1,4,8,8] s, weight[4,4,1,1] u, weight[4,4,3,3] v, weight[4,4,3,3] w: x = Conv(s, u)  r = Relu(x)"
    "  a = Conv<pads=[1,1,1,1]>(r, v)  b = Relu(a)  y = Conv<pads=[1,1,1,1]>(b, w)"
)


@pytest.fixture
def optimized(tmp_path):
    def run(text, *choices):
        (file := tmp_path / "c.json").write_text(json.dumps(choices_document(Plan(choices), "")))
        result = untranspose.optimize(model := example_model(text), verify=False, choices=file)
        assert_same(model, result.model)
        return result

    return run


def test_the_narrowest_choice_counts():
    plan = Plan((Choice("a", False, site="y"), Choice("a", True, region="Conv"), Choice("a", False)))
    assert [plan.find("a", *place).is_on for place in [("Conv", "y"), ("Conv", "z"), ("Relu", "z")]] == [0, 1, 0]
    assert plan.find("b", "Conv", "y") is None


@pytest.mark.parametrize(("site", "other"), [("a", "w"), ("y", "v")])
@pytest.mark.parametrize("is_on", [True, False])
def test_two_equal_layers_are_decided_apart(optimized, site, other, is_on):
    at = site if is_on else {"a": "y", "y": "a"}[site]
    model = optimized(TWINS, Choice("winograd-4x4", not is_on), Choice("winograd-4x4", is_on, site=at)).model
    assert {node.input[1] for node in model.graph.node if node.op_type == "Conv"} & {"v", "w"} == {other}


DENSE = "float[2,5,6,4] x, weight[4,4] v, weight[4,4] w: a = MatMul(x, v)  b = Tanh(a)  y = MatMul(b, w)"
BETWEEN_CONVS = (
    "float[2,4,5,6] x, weight[4,4] v, weight[4,4] w, weight[4,4,3,3] k: t = Transpose<perm=[0,2,3,1]>(x)"
    "  a = MatMul(t, v)  b = Transpose<perm=[0,3,1,2]>(a)  r = Relu(b)  c = Conv<pads=[1,1,1,1]>(r, k)  s = Relu(c)"
    "  d = Transpose<perm=[0,2,3,1]>(s)  e = MatMul(d, w)  y = Transpose<perm=[0,3,1,2]>(e)"
)


def layers(model):
    return " ".join(op for op in ops(model) if op in ("Conv", "MatMul"))


@pytest.mark.parametrize(
    ("text", "choices", "expected"),
    [
        (DENSE, [], "MatMul MatMul"),
        (DENSE, [{"site": "a"}], "Conv MatMul"),
        (DENSE, [{"site": "y"}], "MatMul Conv"),
        (DENSE, [{"region": "MatMul 2x5x6x4 4x4"}], "Conv Conv"),
        (DENSE, [{"region": "MatMul 2x5x6x4 4x4"}, {"site": "a", "is_on": False}], "MatMul Conv"),
        (DENSE, [{"is_on": False}, {"site": "a"}], "Conv MatMul"),
        (BETWEEN_CONVS, [], "Conv Conv Conv"),
        (BETWEEN_CONVS, [{"site": "a", "is_on": False}], "MatMul Conv Conv"),
        (BETWEEN_CONVS, [{"site": "e", "is_on": False}], "Conv Conv MatMul"),
        (BETWEEN_CONVS, [{"is_on": False}], "MatMul Conv MatMul"),
    ],
)
def test_a_form_is_decided_for_each_site(optimized, text, choices, expected):
    result = optimized(text, *(Choice("dense-as-conv", **each) for each in choices))
    assert (layers(result.model), result.report.notes) == (expected, ())


def test_a_site_keeps_its_name_when_its_layout_changes(optimized):
    assert layers(optimized(BETWEEN_CONVS, Choice("conv-as-matmul", site="a")).model) == "MatMul Conv Conv"


def test_a_choice_for_one_site_overrules_the_estimate(optimized):
    text = "float[4000,64] x, weight[64,8] v, weight[8,64] w: a = MatMul(x, v)  y = MatMul(a, w)"
    text = text.replace("[64,8]", "[64,30]").replace("[8,64]", "[30,64]")
    assert ops(optimized(text, Choice("push-linear-map")).model) == ["MatMul", "MatMul"]
    assert ops(optimized(text, Choice("push-linear-map", site="y")).model) == ["MatMul"]


@pytest.mark.parametrize("name", ["winograd-4x4", "conv-as-matmul"])
def test_a_site_that_is_not_there_is_reported(optimized, name):
    notes = optimized(TWINS, Choice(name, site="gone")).report.notes
    assert any(f"{name} was chosen but found nothing" in note for note in notes)


@pytest.mark.parametrize(
    ("choice", "message"),
    [(Choice("move-as-swaps", site="y"), "no region or site"), (Choice("winograd-4", True, "Conv", "y"), "keep one")],
)
def test_a_misplaced_choice_is_refused(optimized, choice, message):
    with pytest.raises(BadInputError, match=message):
        optimized(TWINS, choice)


def test_the_data_of_a_site_is_stored(tmp_path):
    plan = Plan((Choice("narrow", site="a", data={"scales": [0.1, 3e-9]}), Choice("narrow", site="b")), {"N": 2})
    (file := tmp_path / "c.json").write_text(json.dumps(choices_document(plan, "")))
    assert read_choices(file, [], ["narrow"]).choices == plan
