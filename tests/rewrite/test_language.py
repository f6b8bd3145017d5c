"""Patterns, the builder and the driver."""

from dataclasses import replace

import pytest

import untranspose
from untranspose.ir import load, to_proto
from untranspose.ops.traits import COPIES, ELEMENTWISE, REDUCTIONS, has_kernel
from untranspose.passes import RulePass, build_pipeline
from untranspose.rewrite import RuleError, apply_rules, const, find, op, optional, product, require, rule, var, why_not
from untranspose.rewrite.examples import example_model
from untranspose.shapes import infer_shapes
from untranspose.targets import PORTABLE

from support import assert_same, ops
from versions import needs_newest

x = var("x")


def inferred(text):
    model = load(example_model(text if ":" in text else f"float[N,3] x, float[N,3] z: {text}"))
    infer_shapes(model)
    return model


@pytest.mark.parametrize(
    ("pattern", "nodes", "is_found"),
    [
        (op.Relu(x) + 1, "r = Relu(x)  y = Add(1.0, r)", True),
        (op.Relu(x) - 1, "r = Relu(x)  y = Sub(1.0, r)", False),
        (x * 1, "y = Mul(x, 1.000001)", False),
        (x / 2**0.5, "y = Div(x, 1.414213)", True),
        (x / 2**0.5, "y = Div(x, 1.414)", False),
        (x * 2, "float[N] x, float[1] z: y = Mul(x, [2.0])", True),
        (x * 2, "float x: y = Mul(x, [2.0])", False),
        (x * op.Sigmoid(x), "s = Sigmoid(x)  y = Mul(s, x)", True),
        (x * op.Sigmoid(x), "s = Sigmoid(z)  y = Mul(s, x)", False),
        (op.Add(op.Neg(op.Relu(x)), "other"), "r = Relu(x)  n = Neg(r)  a = Abs(r)  y = Add(n, a)", False),
        (op.Add(op.Neg(op.Relu(x).shared()), "other"), "r = Relu(x)  n = Neg(r)  a = Abs(r)  y = Add(n, a)", True),
        (op.Softmax(x, axis=-1), "y = Softmax(x)", True),
        (op.Softmax(x, axis=-1), "opset 11; float[N,3] x: y = Softmax(x)", False),
        (op.Clip(x), "y = Clip(x, 0.0)", False),
        (op.Clip(x, optional(const("low")), optional("high")), "y = Clip(x, , 6.0)", True),
        (product(x, op.Erf(x), coefficient=0.5), "e = Erf(x)  h = Div(x, 2.0)  y = Mul(e, h)", True),
        (product(x, op.Erf(x), coefficient=0.5), "e = Erf(x)  h = Mul(x, e)  y = Mul(0.5, h)", True),
        (product(x, op.Erf(x), coefficient=0.5), "e = Erf(x)  h = Div(2.0, x)  y = Mul(e, h)", False),
        (product(x, coefficient=0.5), "int64[N] x: y = Div(x, 2)", False),
    ],
)
def test_what_matches(pattern, nodes, is_found):
    assert any(find(pattern, inferred(nodes).graph.outputs[0].producer)) == is_found


@rule(op.Neg(op.Neg(x)))
def via_mean(m, build):
    """Builds what it may then not use."""
    mean = build.ReduceMean(build.Unsqueeze(m["x"], axes=[0]), axes=[0], keepdims=0)
    require(m.shape()[-1] == 3, "it is not three wide")
    return mean


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_keywords_go_where_the_opset_wants_them(opset):
    text = f"opset {opset}; float[N,3] x: a = Neg(x)  y = Neg(a)"
    model = inferred(text)
    assert apply_rules(model, [via_mean]) == {"via-mean": 1}
    assert_same(example_model(text), to_proto(model))


@pytest.mark.parametrize(
    ("inputs", "target", "reason"),
    [
        ("float[N,4] x", PORTABLE, "it is not three wide"),
        ("int8[N,3] x", PORTABLE, "runtimes may have no ReduceMean for tensor(int8)"),
        ("float[N,3] x", replace(PORTABLE, lacks=frozenset({"ReduceMean"})), "the target lacks ReduceMean"),
    ],
)
def test_a_rule_that_declines_leaves_no_trace_and_says_why(inputs, target, reason):
    model = inferred(f"{inputs}: a = Neg(x)  y = Neg(a)")
    before, revision = to_proto(model), model.revision
    assert not apply_rules(model, [via_mean], target)
    assert (to_proto(model), model.revision) == (before, revision)
    assert [why for _, why in why_not(model, via_mean, target, {})] == [
        reason,
        "'x' is not the result of Neg in this graph",
    ]


def test_each_node_is_tried_a_bounded_number_of_times():
    tried = []

    @rule(op.Relu(op.Relu(x)))
    def twice(m, build):
        tried.append(m.root)
        return build.Relu(m["x"])

    model = inferred("float[N] v0: " + " ".join(f"v{at + 1} = Relu(v{at})" for at in range(500)) + " y = Neg(v500)")
    apply_rules(model, [twice])
    assert (ops(to_proto(model)), len(tried)) == (["Relu", "Neg"], 499)


def test_a_rule_that_never_ends_or_raises_is_named():
    @rule(op.Neg(x))
    def again(m, build):
        return build.Neg(m["x"])

    @rule(op.Neg(x))
    def broken(m, build):
        return m["z"]

    for each, cause in ((again, "endless"), (broken, "KeyError.*no z, only x")):
        with pytest.raises(RuleError, match=f"{each.name}.*{cause}"):
            apply_rules(inferred("y = Neg(x)"), [each])


def test_rules_are_counted_skipped_and_run_by_name():
    model = example_model("float[N,3] x: a = Identity(x)  b = Dropout(a)  y = Neg(b)")

    def result(**keywords):
        return untranspose.optimize(model, verify=False, **keywords)

    assert {"drop-identity": 1, "drop-dropout": 1} in [step["rules"] for step in result().report.to_dict()["steps"]]
    assert ops(result(skip="Drop_Dropout").model) == ops(result(passes="drop-identity").model) == ["Dropout", "Neg"]
    assert "via-mean" in build_pipeline(plugins=[via_mean]).names


@pytest.mark.parametrize("is_taken", [True, False])
def test_the_builder_imports_the_domain_of_a_node_that_stays(is_taken):
    @rule(op.Relu(x))
    def foreign(m, build):
        built = build.op("com.microsoft::Gelu", m["x"])
        return built if is_taken else None

    result = untranspose.optimize(example_model("float[N] x: y = Relu(x)"), verify=False, plugin=foreign)
    imports = {entry.domain: entry.version for entry in result.model.opset_import}
    assert imports.get("com.microsoft") == (1 if is_taken else None)


@pytest.mark.parametrize(
    ("typed", "advice"), [("Matmul", "mean MatMul"), ("Sigmiod", "mean Sigmoid"), ("Xyzzy", "domain::Name")]
)
def test_a_misspelt_operator_is_an_error(typed, advice):
    with pytest.raises(ValueError, match=advice):
        op("Relu", typed)
    for function in (lambda m, build: build.op(typed, m["x"]), lambda m, build: build.has(typed)):
        infer_shapes(model := load(example_model("float[N] x: y = Relu(x)")))
        with pytest.raises(RuleError, match=advice):
            apply_rules(model, [rule(op.Relu(x))(function)])


@pytest.mark.parametrize("name", ["Swish", "SwiGLU", "Upsample", "SimplifiedLayerNormalization"])
def test_an_operator_that_the_opset_lacks_only_declines(name):
    assert op(name)(x).roots == {name}
    infer_shapes(model := load(example_model("float[N] x: y = Relu(x)")))
    assert not apply_rules(model, [rule(op.Relu(x))(lambda m, build: build.op(name, m["x"]))])


def test_onnxruntime_has_the_kernels_that_the_builder_counts_on():
    from onnx import TensorProto
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    kernels = {
        (kernel.op_name, kind)
        for kernel in get_all_opkernel_def()
        if kernel.provider == "CPUExecutionProvider" and kernel.version_range[1] >= 18
        for kinds in kernel.type_constraints.values()
        for kind in kinds
    }
    types = {number: f"tensor({name.lower()})" for name, number in TensorProto.DataType.items() if "FLOAT" not in name}
    known = (ELEMENTWISE | REDUCTIONS | COPIES | {"MatMul", "Resize"}) - {"And", "Not", "Or"}
    claimed = {
        (name, kind) for name in known for dtype, kind in types.items() if "::" not in name and has_kernel(name, dtype)
    }
    assert claimed - kernels == set()


def test_the_rule_at_fault_is_named(tmp_path):
    @rule(op.Sin(x))
    def wrong(m, build):
        return build.Abs(m["x"])

    class Both(RulePass):
        name, rules = "both", (wrong, via_mean)

    model = example_model("float[N,3] x: a = Neg(x)  b = Neg(a)  c = Sin(b)  y = Neg(c)")
    with pytest.raises(untranspose.ResultsDifferError, match="--skip wrong leaves only that out") as caught:
        untranspose.optimize(model, passes=[Both], dump_dir=tmp_path)
    assert (caught.value.fault.pass_name, caught.value.fault.rule) == ("both", "wrong")


@needs_newest
def test_a_copied_node_and_the_node_after_it_do_not_share_a_name():
    @rule(op.Abs(op.Neg(x).shared().named("inner")))
    def lengthen(m, build):
        longer = build.Identity(build.like(m.node("inner"), m["x"]))
        return {m["inner"]: longer, m.root.output: build.Abs(m["x"])}

    model = inferred("float[N] x: [first] n = Neg(x)  a = Abs(n)  y = Add(n, a)")
    apply_rules(model, [lengthen])
    assert [node.op for node in model.graph if node.name == "first"] == ["Neg"]
