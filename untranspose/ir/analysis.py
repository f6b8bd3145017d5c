"""Facts about a whole model that are worked out once, and hold until its next edit."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TypeVar, cast

from untranspose.ir.graph import Model

Result = TypeVar("Result")


def analysis(function: Callable[[Model], Result]) -> Callable[[Model], Result]:
    """Share a function's result among all passes that see the same model. Callers must not change that result."""

    @wraps(function)
    def cached(model: Model) -> Result:
        if function not in model.analyses or model.analyses[function][0] != model.revision:
            model.analyses[function] = model.revision, function(model)
        return cast(Result, model.analyses[function][1])

    return cached
