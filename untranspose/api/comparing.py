"""`untranspose verify A B`. The call is named `compare`, as `untranspose.verify` is a package."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from untranspose.api.arguments import Arrays, File, Progress, Shapes, Source, read_verify_options, silent
from untranspose.api.destinations import check_destinations, write_json
from untranspose.report import verification_document

if TYPE_CHECKING:
    from untranspose.verify import Verification


def compare(
    original: Source,
    candidate: Source,
    *,
    test_input_shape: Shapes | None = None,
    test_data: Arrays | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    custom_ops: File | Sequence[File] | None = None,
    verify_budget: float | None = None,
    json: File | None = None,
    progress: Progress = silent,
) -> Verification:
    """Run two models in onnxruntime on the same inputs, and return how closely they agree.

    Raises ResultsDifferError if they do not, and CannotVerifyError if `original` does not run.
    """
    from untranspose.verify import verify_models

    options = read_verify_options(test_input_shape, test_data, rtol, atol, seed, custom_ops, verify_budget)
    check_destinations([original, candidate], json=json)
    verification = verify_models(original, candidate, options, progress=progress)
    if json is not None:
        write_json(json, verification_document(verification))
    return verification
