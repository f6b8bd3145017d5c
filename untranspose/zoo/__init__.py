"""Many models against a baseline."""

from untranspose.zoo.result import Row, ZooReport
from untranspose.zoo.runner import make_test, run

__all__ = ["Row", "ZooReport", "make_test", "run"]
