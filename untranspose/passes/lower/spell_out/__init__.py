"""The pass `spell-out`."""

from untranspose.passes.base import RulePass
from untranspose.passes.lower.spell_out import (
    attention,
    definitions,
    elementwise,
    normalizations,
    spellings,
    structured,
)
from untranspose.rewrite import rules_in


class SpellOut(RulePass):
    """Write the operators that the target lacks in terms of those that it has."""

    name = "spell-out"
    phase = "select"  # in the loop, which optimizes the new nodes and writes none that the target lacks
    rules = rules_in(elementwise, normalizations, structured, attention, spellings, definitions)
