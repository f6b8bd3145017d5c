from untranspose import ir
from untranspose.choose import elimination
from untranspose.layout import explain_layouts
from untranspose.layout.solver import assignment
from untranspose.shapes import infer_shapes
from untranspose.targets import TARGETS

from support import parse


def explained(text):
    model = ir.load(parse(text))
    infer_shapes(model)
    revision = model.revision
    found = explain_layouts(model, TARGETS["portable"], {"N": 1})
    assert model.revision == revision
    return found


def test_names_both_sides():
    (kept,) = explained("""g (float[N,5,7,3] image, float[4,3,3,3] v) => (float[N,4,3,5] y) {
        a = Relu(image)
        b = Transpose <perm = [0,3,1,2]> (a)
        [stem] y = Conv(b, v)
    }""").transposes
    assert kept.reason == "Conv `stem` needs channels first; input `image` is channels last"
    assert (kept.form, kept.normal_shape, kept.normal_perm, kept.bytes) == ("batched", ("N", 35, 3), (0, 2, 1), 420)
    assert kept.anchors == ("y", "image")


def test_names_what_would_be_slower():
    found = explained("""g (float[1,64,64,2] x, float[2,1,1] w) => (float[1,64,64,2] y) {
        a = Transpose <perm = [0,3,1,2]> (x)
        [scale] b = Mul(a, w)
        y = Transpose <perm = [0,2,3,1]> (b)
    }""")
    assert ["Mul `scale` would run slower" in kept.reason for kept in found.transposes] == [True, True]


def test_names_weights_that_may_be_overridden():
    (kept,) = explained("""g (float[2,3] x, float[3,2] w) => (float[2,3] y) <float[3,2] w = {1,2,3,4,5,6}> {
        t = Transpose(w)
        y = Mul(x, t)
    }""").transposes
    assert "the weights `w` may be overridden" in kept.reason


def test_says_when_nothing_holds_a_transpose():
    found = explained("g (float[2,3] x) => (float[2,3] y) { a = Transpose(x) b = Relu(a) y = Transpose(b) }")
    assert ["nothing holds it" in kept.reason for kept in found.transposes] == [True, True]


MIXED = """g (float[2,3,5] p, float[2,5,40] q) => (float[2,5,43] y) {
    c = Transpose <perm = [0,2,1]> (p)
    [join] y = Concat <axis = 2> (c, q)
}"""


def test_shows_the_inputs_of_a_concat_in_another_order():
    found = explained(MIXED)
    assert [(concat.node, concat.inputs) for concat in found.concats] == [("join", (("p", 120),))]
    assert [(region.operators, region.exact) for region in found.regions] == [(1, True)]


def test_a_region_past_the_table_cap_is_not_called_exact(monkeypatch):
    monkeypatch.setattr(assignment, "minimize", lambda *problem: elimination.minimize(*problem, max_table=1))
    two_operators = MIXED.replace("[join] y =", "r = Relu(c) y =").replace("(c, q)", "(r, q)")
    assert [region.exact for region in explained(two_operators).regions] == [False]


def test_says_why_two_swaps_are_not_one_move():
    found = explained("""g (float[20,30,40] x) => (float[40,30,20] y) {
        a = Transpose <perm = [1,0,2]> (x)
        y = Transpose <perm = [2,0,1]> (a)
    }""")
    assert ["slower than in these steps" in kept.reason for kept in found.transposes] == [True, True]


def test_names_the_rank_that_an_operator_would_need():
    (kept,) = explained("""g (float[4,4,4,4] x, float[4,1,4,1] b) => (float[4,4,4,4] y)
        <int64[4] halves = {2,2,2,32}, int64[4] back = {4,4,4,4}> {
        a = Reshape(x, halves)
        t = Transpose <perm = [0,2,1,3]> (a)
        r = Reshape(t, back)
        [sum] y = Add(r, b)
    }""").transposes
    assert "Add `sum` would need a tensor of a rank above 5" in kept.reason
