"""A precision plan as choices, which `--save-choices` writes and `--choices` repeats."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field, FiniteFloat, ValidationError

from untranspose.choose.plan import Choice, Plan
from untranspose.errors import BadInputError
from untranspose.formats import Fields
from untranspose.precision.alternatives import Alternative
from untranspose.precision.balancing import Balance
from untranspose.precision.calibration import Calibration, scaled_values
from untranspose.precision.forms import BALANCE, STORED_NAMES, Form
from untranspose.precision.statistics import Scale

_Positive = Annotated[FiniteFloat, Field(gt=0)]


class _Data(Fields):
    factors: list[_Positive] | None = None
    offsets: list[FiniteFloat] | None = None
    scales: dict[str, tuple[_Positive, Annotated[int, Field(ge=0, le=255)]]] = Field(default_factory=dict)


class StoredPrecision(NamedTuple):
    forms: Mapping[str, Form]  # by site
    balances: Mapping[str, Balance]  # by the first site that reads the input
    scales: Mapping[str, Scale]


def read_stored(plan: Plan) -> StoredPrecision | None:
    """None if the plan says nothing of precision."""
    known, forms, balances, scales = {form.value: form for form in Form}, {}, {}, dict[str, Scale]()
    for each in plan.items:
        if each.site and each.is_on and each.name in (*known, BALANCE):
            try:
                data = _Data.model_validate(each.data)
            except ValidationError as error:
                problem = error.errors()[0]
                raise BadInputError(f"--choices: the {problem['loc'][0]} of {each}: {problem['msg']}") from None
            if each.name == BALANCE:
                vectors = (
                    None if numbers is None else np.array(numbers, np.float32)
                    for numbers in (data.factors, data.offsets)
                )
                balances[each.site] = Balance(*vectors)
            else:
                forms[each.site] = known[each.name]
                scales |= {name: Scale(*pair) for name, pair in data.scales.items()}
    return StoredPrecision(forms, balances, scales) if forms else None


def without_precisions(plan: Plan) -> Plan:
    return replace(plan, items=tuple(each for each in plan.items if each.name not in STORED_NAMES))


def as_choices(
    plan: Iterable[Alternative], balances: Mapping[str, Balance], calibration: Calibration
) -> Iterator[Choice]:
    for site, balance in balances.items():
        vectors = {name: numbers.tolist() for name, numbers in balance._asdict().items() if numbers is not None}
        yield Choice(BALANCE, site=site, data=vectors)
    for each in plan:
        names = scaled_values(each, calibration) if each.form is Form.INT8_FIXED else ()
        data = {"scales": {name: list(calibration.scales[name]) for name in names}} if names else {}
        yield Choice(each.form.value, site=each.site.name, data=data)
