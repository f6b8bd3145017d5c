"""Memory orders, axis rules, costs and the solver that chooses among them."""

from untranspose.layout.explain import LayoutExplanation, explain_layouts
from untranspose.layout.rules import register_rule
from untranspose.layout.rules.pointwise import elementwise
from untranspose.layout.rules.reductions import along
from untranspose.layout.solver.assignment import choose_edge_orders
from untranspose.layout.traffic import bytes_moved, has_known_size, move_bytes, unsized_moves

__all__ = [
    "LayoutExplanation",
    "along",
    "bytes_moved",
    "choose_edge_orders",
    "elementwise",
    "explain_layouts",
    "has_known_size",
    "move_bytes",
    "register_rule",
    "unsized_moves",
]
