"""The second phase: several nodes become one operator, or vanish into weights. It ends because the graph shrinks."""
