"""The tests of every built-in rule, made from its own examples, and tests of the harness that makes them."""

from dataclasses import replace

import numpy as np
import pytest

from untranspose.passes import available_passes
from untranspose.passes.lower.spell_out import SpellOut
from untranspose.rewrite import op, rule, scalar
from untranspose.rewrite.examples import example_model
from untranspose.targets import TARGETS
from untranspose.testing import ExampleError, check_example, check_examples

from support import ops
from versions import skip_if_too_new

RULES = [rule for kind in available_passes().values() for rule in kind.rules]
CASES = [pytest.param(rule, text, id=f"{rule.name}-{at}") for rule in RULES for at, text in enumerate(rule.examples)]


def test_every_rule_has_an_example_a_summary_and_a_name_of_its_own():
    assert all(rule.examples and rule.summary.endswith(".") for rule in RULES)
    assert len({rule.name for rule in RULES} - set(available_passes())) == len(RULES)


@pytest.mark.parametrize(("rule", "text"), CASES)
def test_it_fires_and_is_right_in_every_variant_and_on_special_values(rule, text):
    skip_if_too_new(example := example_model(text))
    lacking = replace(TARGETS["portable"], lacks=rule.pattern.roots & set(ops(example)))
    fusing = replace(TARGETS["portable"], slow_operators=frozenset())  # as a user's target may be
    check_example(rule, text, [*TARGETS.values(), fusing, *[lacking] * (rule in SpellOut.rules)])


def unchanged_x(m, build):
    return m["x"]


def zeros_like_x(m, build):
    return build.Expand(np.float32(0), build.Shape(m["x"]))


def reshaped_relu(m, build):
    return build.Reshape(build.Max(m["x"], 0.0), [0, -1])


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (rule(op.Add("x", 0.0), "float[N] x: y = Add(x, 0.0)", exact=True)(unchanged_x), "exact, but gives -0.0"),
        (rule(op.Sub("x", "x"), "float[N] x: y = Sub(x, x)")(zeros_like_x), "for nan in y on infinities"),
        (rule(op.Min("x", scalar("top")), "float[N] x: y = Min(x, 5.0)")(unchanged_x), "for 5.0"),
        (rule(op.Relu("x"), "float[N,2] x: y = Relu(x)")(reshaped_relu), "on N = 0"),
        (rule(op.Abs("x"), "float[N] x: y = Neg(x)")(unchanged_x), "does not fire"),
        (rule(op.Abs("x"))(unchanged_x), "has no example"),
    ],
)
def test_a_wrong_rule_is_caught(wrong, message):
    with pytest.raises(ExampleError, match=message):
        check_examples(wrong)
