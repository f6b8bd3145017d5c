"""Check `untranspose explain`: its profile against onnxruntime's own, and its estimate against its profile.

The name of a model's folder is taken as its family. The exit code is 1 if a profile is off by over five points.
"""

import argparse
import re
import statistics
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import measure
from tables import print_header, print_line

import untranspose

OPERATORS_CHECKED, MOST_POINTS = 5, 5
# onnxruntime fuses and renames operators, so the estimate is compared with it by kind. All others are a fourth kind.
KINDS = {
    "products": "Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU",
    "resizes": "Resize|Upsample",
    "copies": "Transpose|Reorder|Concat|Split|Slice|Gather|Pad|Tile|Expand|Reshape|queeze|Space",
}


class Row(NamedTuple):
    """Gaps are in points of a model's whole time."""

    profile_gap: float  # the largest among the slowest operators of the original
    estimated_products: float  # a percentage of the result's time
    measured_products: float
    estimate_gap: float  # the largest among the kinds, in the result


def percentages(times: Mapping[str, float]) -> Counter[str]:
    return Counter({name: 100 * time / (sum(times.values()) or 1) for name, time in times.items()})


def by_kind(times: Mapping[str, float]) -> Counter[str]:
    kinds: Counter[str] = Counter()
    for op, time in times.items():
        kinds[next((kind for kind, names in KINDS.items() if re.search(names, op)), "others")] += time
    return percentages(kinds)


def largest_gap(first: Counter[str], second: Counter[str], names: Iterable[str]) -> float:
    return max(abs(first[name] - second[name]) for name in names)


def own_profile(path: Path, feed: measure.Feed, runs: int) -> Counter[str]:
    """The percentage of each operator in the fastest of the runs. Two more come first, which allocate memory."""
    _, traces = measure.traced(path, feed, optimized=True, runs=2 + runs)
    times: Counter[str] = Counter()
    for event in min(traces, key=lambda trace: sum(event["dur"] for event in trace)):
        times[event["args"]["op_name"]] += event["dur"]
    return percentages(times)


def check(path: Path, target: str, runs: int) -> Row:
    feed = measure.make_feed(path)
    shapes = {name: data.shape for name, data in feed.items() if data.ndim}
    explanation = untranspose.explain(path, target=target, test_input_shape=shapes)
    profiles = explanation.report.profile
    if profiles is None or profiles.before is None:
        raise untranspose.UntransposeError(explanation.why_estimated or "the original was not profiled")
    before, after = ({each.op: each.seconds for each in side.operators} for side in (profiles.before, profiles.after))
    ours, theirs = percentages(before), own_profile(path, feed, runs)
    slowest = [op for side in (ours, theirs) for op, _ in side.most_common(OPERATORS_CHECKED)]
    estimated, measured = by_kind({each.op: each.share for each in explanation.operators}), by_kind(after)
    return Row(
        largest_gap(ours, theirs, slowest),
        estimated["products"],
        measured["products"],
        largest_gap(estimated, measured, estimated + measured),
    )


def summary(rows: Iterable[Row]) -> Row:
    """The worst of the gaps, and the means of the rest."""
    means = max, statistics.mean, statistics.mean, max
    return Row(*(mean(column) for mean, column in zip(means, zip(*rows, strict=True), strict=True)))


def print_row(name: str, row: Row) -> None:
    products = (f"{share:.0f}%" for share in (row.estimated_products, row.measured_products))
    print_line(name, f"{row.profile_gap:.1f}", *products, f"{row.estimate_gap:.0f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files and folders")
    parser.add_argument("--target", default="portable")
    parser.add_argument("--runs", type=int, default=5, choices=range(1, 101), metavar="N", help="for onnxruntime's own")
    options = parser.parse_args()
    if missing := [str(path) for path in options.models if not path.exists()]:
        parser.error(f"not found: {', '.join(missing)}")
    columns = "profile's gap", "products, estimated", "products, measured", "estimate's gap"
    print_header("Models", *columns)
    families: dict[str, list[Row]] = {}
    for path in measure.models_in(options.models):
        try:
            row = check(path, options.target, options.runs)
        except Exception as error:  # onnxruntime's errors have no base class of their own
            print_line(path.stem, f"failed: {str(error)[:200]!r}")
            continue
        families.setdefault(path.absolute().parent.name, []).append(row)
        print_row(path.stem, row)
    print_header("Families", *columns)
    for name, rows in families.items():
        print_row(f"{name} ({len(rows)})", summary(rows))
    return not families or any(summary(rows).profile_gap > MOST_POINTS for rows in families.values())


if __name__ == "__main__":
    sys.exit(main())
