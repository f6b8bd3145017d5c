"""The first phase: one spelling for each computation. It ends because the graph shrinks."""
