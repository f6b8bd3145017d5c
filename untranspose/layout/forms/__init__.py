"""The language of axis rules: how one describes an operator, fits it to a layout, and edits its node."""

from untranspose.layout.forms.axes import Axes, Operand, labels, zoned
from untranspose.layout.forms.form import Form, Op, PinnedError, Rule, broadcast, operand, pick, require

__all__ = [
    "Axes",
    "Form",
    "Op",
    "Operand",
    "PinnedError",
    "Rule",
    "broadcast",
    "labels",
    "operand",
    "pick",
    "require",
    "zoned",
]
