"""`--tune`: measured times in place of the target's estimates."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from untranspose import interface
from untranspose.choose.cost import work
from untranspose.choose.plan import region_of
from untranspose.ir import Model, clone
from untranspose.ops.work import nominal_dims
from untranspose.passes import Context
from untranspose.precision.alternatives import Alternative, conversion
from untranspose.precision.calibration import Calibration
from untranspose.precision.lab import Lab
from untranspose.precision.writing import narrowed
from untranspose.runtime import RunError
from untranspose.runtime.timing import Effort
from untranspose.tune.judge import duel

_EFFORT = Effort(0.1, 11)


def measure_times(
    model: Model, listed: Sequence[Alternative], calibration: Calibration, context: Context, lab: Lab
) -> None:
    """Time one layer of each shape in each form against its float32 form, the longest first, while time lasts."""
    assert lab.judge is not None
    sizes, target, deadline = context.sizes, context.target, time.monotonic() + lab.tune_seconds
    alike = defaultdict[tuple[str, object], list[Alternative]](list)
    for each in (each for each in listed if each.site.layer and each.form.changes_kernel):
        alike[region_of(each.site.nodes, sizes), each.form].append(each)
    estimates = {key: work(group[0].site.nodes[0], sizes, target).time for key, group in alike.items()}
    for number, key in enumerate(sorted(alike, key=lambda key: -estimates[key] * len(alike[key]))):
        if time.monotonic() > deadline:
            return
        lab.tell(f"timing layer {number + 1} of {len(alike)}")
        first, plain = alike[key][0], clone(model)
        x, result = first.site.operands[0], first.site.result
        interface.cut(plain, [x.name], [result.name])
        feed = {x.name: np.random.default_rng(0).random(nominal_dims(x, sizes), np.float32)}
        narrow = narrowed(plain, [first], calibration, replace(context, notes=[]))
        try:
            with lab.judge.load(plain, feed) as old, lab.judge.load(narrow, feed) as new:
                ratio = duel(lab.judge, old, new, _EFFORT).ratio
        except RunError:
            continue
        # The layer was timed with its conversions, which the search charges by itself.
        converted = [x] * first.form.narrows_input + [result] * first.narrows_result
        converting = sum(conversion(value, first.form, target, sizes, first.has_int8_layout) for value in converted)
        for each in alike[key]:
            each.cost = replace(each.cost, time=(ratio - 1) * estimates[key] - converting)
