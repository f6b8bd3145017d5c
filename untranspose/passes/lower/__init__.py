"""The last phase: spell out what the target lacks. It runs once."""
