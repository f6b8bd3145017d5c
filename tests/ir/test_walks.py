"""Searches through a graph."""

from untranspose.ir import load, upstream
from untranspose.ir.walks import origin

from support import parse

BRANCHING = """g (float[2] x, float[2] z, float[2] unread, bool c) => (float[2] y, float[2] b) {
    a = Neg(x)  b = Relu(a)  s = Shape(z)  t = Add(b, b)  r = Reshape(t, s)  k = Abs(z)
    y = If(c) <then_branch = p () => (float[2] u) {u = Exp(r)}, else_branch = q () => (float[2] v) {v = Exp(k)}>
}"""


def values_of(text):
    return {node.output.name: node.output for node in load(parse(text)).graph.walk()}


def test_upstream_enters_subgraphs_and_stops_where_told():
    values = values_of(BRANCHING)
    assert {value.name for value in upstream([values["y"]])} == set("ycuvrktsbaxz")
    assert [value.name for value in upstream([values["r"]], stop={"Shape"})] == list("rtsbax")


def test_origin_follows_first_inputs():
    values = values_of(BRANCHING)
    assert origin(values["r"], {"Reshape", "Add", "Neg"}) is values["b"]


def test_only_reader_is_one_use_in_the_same_graph():
    values = values_of(BRANCHING)
    readers = {name: value.only_reader.op for name, value in values.items() if value.only_reader}
    assert readers == {"a": "Relu", "s": "Reshape", "t": "Reshape"}
