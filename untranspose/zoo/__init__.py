"""Many models against a baseline."""
