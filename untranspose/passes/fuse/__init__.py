"""Several nodes become one operator, or are folded into weights."""
