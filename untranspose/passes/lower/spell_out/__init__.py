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
    phase = "select"  # inside the loop, so that the new nodes are optimized too
    rules = rules_in(elementwise, normalizations, structured, attention, spellings, definitions)
