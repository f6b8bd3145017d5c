"""What adapts a model to its target: other opsets, spelled-out operators, tiles and rank limits."""
