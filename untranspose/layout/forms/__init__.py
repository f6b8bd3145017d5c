"""The language of axis rules: describing an operator's axes, fitting them to a layout, and editing its node."""
