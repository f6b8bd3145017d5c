"""Proof by running: test inputs, onnxruntime, comparison, and the pass at fault."""

from untranspose.verify.bench import Bench
from untranspose.verify.edited import Unedited
from untranspose.verify.fault.blame import Fault, FaultError, Finding, find_fault
from untranspose.verify.fault.each import VerifyEach
from untranspose.verify.options import VerifyOptions, read_test_data
from untranspose.verify.reference import Reference, verify_models
from untranspose.verify.result import OutputCheck, Verification

__all__ = [
    "Bench",
    "Fault",
    "FaultError",
    "Finding",
    "OutputCheck",
    "Reference",
    "Unedited",
    "Verification",
    "VerifyEach",
    "VerifyOptions",
    "find_fault",
    "read_test_data",
    "verify_models",
]
