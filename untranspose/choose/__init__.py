"""Deciding between alternatives: one cost, its estimate for a target, a solver, and the plan."""
