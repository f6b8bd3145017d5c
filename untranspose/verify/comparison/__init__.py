"""Whether two results are the same: by a tolerance, and failing that by the rounding noise of the original."""
