"""Many models against a baseline."""

from untranspose.zoo.folder import optimize_folder
from untranspose.zoo.result import Row, ZooReport
from untranspose.zoo.runner import make_test, run

__all__ = ["Row", "ZooReport", "make_test", "optimize_folder", "run"]
