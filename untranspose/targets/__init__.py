"""What each `--target` allows and what it charges. A target is data: the built-in ones are the TOML files here."""

from untranspose.targets.files import is_file_name
from untranspose.targets.target import PORTABLE, TARGETS, Costs, Target, load_target

__all__ = ["PORTABLE", "TARGETS", "Costs", "Target", "is_file_name", "load_target"]
