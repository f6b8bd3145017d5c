"""The tests of every built-in rule, made from its own examples."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper, version_converter

from untranspose.ir import check, load, to_proto
from untranspose.passes import Context, available_passes
from untranspose.passes.lower.spell_out import SpellOut
from untranspose.rewrite import apply_rules
from untranspose.rewrite.examples import example_model
from untranspose.shapes import infer_shapes
from untranspose.targets import TARGETS

from support import assert_same, ops, random_feed, runs
from versions import skip_if_too_new

RULES = [rule for kind in available_passes().values() for rule in kind.rules]
CASES = [pytest.param(rule, text, id=f"{rule.name}-{at}") for rule in RULES for at, text in enumerate(rule.examples)]


def applied(rule, before):
    """The model after the rule, on the first target where it fires, and how often it did."""
    lacking = replace(TARGETS["portable"], lacks=rule.pattern.roots & set(ops(before)))
    fusing = replace(TARGETS["portable"], slow_operators=frozenset())  # as a user's target may be
    for target in [*TARGETS.values(), fusing, *[lacking] * (rule in SpellOut.rules)]:
        model = load(before)
        infer_shapes(model)
        if fired := apply_rules(model, [rule], target, Context().sizes).total():
            break
    check(model)
    return to_proto(model), fired


def assert_right_or_silent(rule, before):
    after, fired = applied(rule, before)
    if fired:
        assert [output.name for output in after.graph.output] == [output.name for output in before.graph.output]
        assert_same(before, after)


def test_every_rule_has_an_example_a_summary_and_a_name_of_its_own():
    assert all(rule.examples and rule.summary.endswith(".") for rule in RULES)
    assert len({rule.name for rule in RULES} - set(available_passes())) == len(RULES)


@pytest.mark.parametrize(("rule", "text"), CASES)
def test_it_fires_and_is_right_at_several_sizes(rule, text):
    before = example_model(text)
    skip_if_too_new(before)
    after, fired = applied(rule, before)
    assert fired
    assert_same(before, after)
    ones = {dim.dim_param: 1 for value in before.graph.input for dim in value.type.tensor_type.shape.dim}
    feed = random_feed(before, **ones)
    if runs(before, feed):
        assert_same(before, after, feed)


@pytest.mark.parametrize(("rule", "text"), CASES)
def test_it_is_right_or_silent_at_other_opsets(rule, text):
    for opset in (11, 13, 17, 23):
        try:
            before = version_converter.convert_version(onnx.shape_inference.infer_shapes(example_model(text)), opset)
        except RuntimeError:
            continue
        if runs(before, random_feed(before)):
            assert_right_or_silent(rule, before)


@pytest.mark.parametrize(("rule", "text"), CASES)
def test_it_is_right_or_silent_when_an_inner_value_is_an_output(rule, text):
    for node in example_model(text).graph.node[:-1]:
        before = example_model(text)
        if "Sequence" not in node.op_type:
            before.graph.output.add(name=node.output[0])
            assert_right_or_silent(rule, before)


@pytest.mark.parametrize(("rule", "text"), CASES)
def test_it_is_right_or_silent_when_constants_are_shared(rule, text):
    before = example_model(text)
    for tensor in before.graph.initializer:
        before.graph.node.append(helper.make_node("Identity", [tensor.name], [f"{tensor.name}_again"]))
        before.graph.output.add(name=f"{tensor.name}_again")
    assert_right_or_silent(rule, before)


@pytest.mark.parametrize(("rule", "text"), CASES)
def test_it_is_right_or_silent_when_a_constant_is_overridden(rule, text):
    for tensor in example_model(text).graph.initializer:
        before = example_model(text)
        feed = random_feed(before)
        before.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        after, fired = applied(rule, before)
        if fired and tensor.data_type == onnx.TensorProto.FLOAT:
            feed[tensor.name] = np.array(onnx.numpy_helper.to_array(tensor) / 2 + 0.125, np.float32)
        if fired:
            assert_same(before, after, feed)


@pytest.mark.parametrize(("rule", "text"), CASES)
def test_it_is_right_or_silent_in_a_subgraph(rule, text):
    before = example_model(text)
    branch = helper.make_graph(list(before.graph.node), "branch", [], list(before.graph.output))
    del before.graph.node[:]
    before.graph.node.append(helper.make_node("If", ["choice"], ["result"], then_branch=branch, else_branch=branch))
    before.graph.input.append(helper.make_tensor_value_info("choice", onnx.TensorProto.BOOL, []))
    before.graph.output[0].name = "result"
    assert_right_or_silent(rule, before)
