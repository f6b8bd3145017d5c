"""`untranspose verify A B`. The call is named `compare`, as `untranspose.verify` is a package."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from untranspose.api.arguments import Source, read_max_error, read_samples, read_verify_options
from untranspose.api.calls import called_with
from untranspose.api.destinations import check_destinations, write_json
from untranspose.options import CompareOptions, JsonOptions
from untranspose.report import verification_document

if TYPE_CHECKING:
    from untranspose.verify import Verification


@dataclass(frozen=True)
class CompareCall(JsonOptions, CompareOptions):
    original: Source
    candidate: Source


@called_with(CompareCall)
def compare(call: CompareCall) -> Verification:
    """Run two models on the same inputs in onnxruntime. Raises ResultsDifferError or CannotVerifyError."""
    from untranspose.verify import verify_models
    from untranspose.verify.lossy import verify_within

    samples = read_samples(call)
    options = read_verify_options(call, samples)
    check_destinations([call.original, call.candidate], json=call.json)
    if budget := read_max_error(call.max_error):
        call.progress("running both models")
        verification = verify_within(call.original, call.candidate, budget, samples, options)
    else:
        verification = verify_models(call.original, call.candidate, options, progress=call.progress)
    if call.json is not None:
        write_json(call.json, verification_document(verification))
    return verification
