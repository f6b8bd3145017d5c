"""The tests that are made from a rule's examples, for our rules and for a plugin's."""

from untranspose.testing.checking import ExampleError, check_example, check_examples

__all__ = ["ExampleError", "check_example", "check_examples"]
