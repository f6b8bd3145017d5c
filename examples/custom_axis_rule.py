"""Axis rules for your own operators: `untranspose optimize IN OUT --plugin examples/custom_axis_rule.py`."""

from untranspose import layout

layout.register_rule("my.domain::Swish", layout.elementwise)
layout.register_rule("my.domain::Normalize", layout.along("axis", -1))
