"""The pass `tuned-forms`."""

from untranspose.passes.base import RulePass
from untranspose.passes.restructure import heads, winograd
from untranspose.rewrite import rules_in


class TunedForms(RulePass):
    """Write the forms that only sometimes win, such as Winograd's, where the target, --tune or --choices asks."""

    name = "tuned-forms"
    phase = "lower"  # after the loop, which would fold their weights into the file
    rules = rules_in(winograd, heads)
