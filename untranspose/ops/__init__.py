"""Facts about operators: their schemas, their traits, and where they magnify a rounding error."""
