"""Local rewrites: a pattern says where a rule applies, and a function builds what takes its place."""

from untranspose.rewrite.builder import Builder
from untranspose.rewrite.driver import RuleError, apply_rules, why_not
from untranspose.rewrite.match import DeclinedError, Match, parameter, require, shape_of
from untranspose.rewrite.patterns import ANY, CONSTANT, Pattern, const, either, find, op, optional, product, scalar, var
from untranspose.rewrite.rule import Replacement, Rule, rule, rules_in

__all__ = [
    "ANY",
    "CONSTANT",
    "Builder",
    "DeclinedError",
    "Match",
    "Pattern",
    "Replacement",
    "Rule",
    "RuleError",
    "apply_rules",
    "const",
    "either",
    "find",
    "op",
    "optional",
    "parameter",
    "product",
    "require",
    "rule",
    "rules_in",
    "scalar",
    "shape_of",
    "var",
    "why_not",
]
