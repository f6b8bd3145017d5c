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
    phase = "lower"
    rules = rules_in(elementwise, normalizations, structured, attention, spellings, definitions)

    @property
    def after_loop(self) -> bool:
        """No pass writes what the target lacks, so the loop undoes none of this, and may optimize the new nodes."""
        return False
