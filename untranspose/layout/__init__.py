"""Memory orders, axis rules, costs and the solver that chooses among them."""
