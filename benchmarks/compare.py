"""Compare untranspose with its peers on inference time, nodes, bytes moved, optimizer time and peak memory."""

import argparse
import json
import os
import platform
import statistics
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import measure
from generate import GENERATORS
from judges import JUDGES, inference_seconds
from peers import PEERS
from tables import print_header, print_line

HERE = Path(__file__).resolve().parent
ORIGINAL, OURS = "original", "untranspose"
MAX_ERROR = 0.01  # of an output's peak: loose enough for any reordering of sums, and no substitute for verification
LEAST_SHARE = 0.01  # a model with nothing left to move counts as this, since a geometric mean cannot take zero


@dataclass
class Row:
    """One tool on one model. What was not measured is None."""

    moved: int | None = None
    nodes: int | None = None
    inference: float | None = None
    seconds: float | None = None
    peak: int | None = None
    fault: str = ""


Rows = Mapping[str, Row]
Command = Callable[[Path, Path], list[str | Path]]


def tools(options: argparse.Namespace) -> dict[str, Command]:
    def ours(target: str) -> Command:
        program = Path(sys.executable).with_name(OURS)
        return lambda source, out: [program, "optimize", source, out, "--no-verify", "--target", target]

    def peer(name: str) -> Command:
        return lambda source, out: [options.peers_python, HERE / "peers.py", name, source, out]

    first, *others = options.target or ["portable"]
    return {
        OURS: ours(first),
        **{f"{OURS} {target}": ours(target) for target in others},
        **{name: peer(name) for name in options.peer or PEERS if not options.no_peers},
    }


def optimize(
    command: Command, source: Path, folder: Path, options: argparse.Namespace, repeats: int
) -> tuple[Row, Path]:
    """Run one tool, and keep its best time and memory."""
    costs = []
    try:
        for _ in range(repeats):
            out = Path(tempfile.mkdtemp(dir=folder)) / source.name
            costs.append(measure.process_cost(command(source, out), options.timeout))
    except measure.ToolFailedError as error:
        return Row(fault=str(error)), out
    return Row(seconds=min(seconds for seconds, _ in costs), peak=min(peak for _, peak in costs)), out


def compare_model(source: Path, options: argparse.Namespace) -> dict[str, Row]:
    judge = JUDGES[options.runtime]
    try:
        feed = measure.make_feed(source, options.batch)
        expected, original = measure.profile(source, feed)
        loaded = {ORIGINAL: judge(source, feed, options.threads)}
    except Exception as error:  # onnxruntime's errors have no base class of their own
        return {ORIGINAL: Row(fault=f"does not run at these shapes, which manifest.toml can give ({error})")}
    rows = {ORIGINAL: Row(moved=measure.bytes_moved(original, original), nodes=measure.node_count(source))}
    with tempfile.TemporaryDirectory() as folder:
        for name, command in tools(options).items():
            row, out = optimize(command, source, Path(folder), options, options.repeats)
            rows[name] = row
            if row.fault:
                continue
            try:
                actual, written = measure.profile(out, feed)
                model = judge(out, feed, options.threads)
                pairs = (expected, actual), (loaded[ORIGINAL].outputs, model.outputs)
                if (difference := max(measure.worst_error(*pair) for pair in pairs)) > MAX_ERROR:
                    row.fault = f"results differ by {difference:.2g} of the peak"
                    continue
                loaded[name] = model
                row.moved, row.nodes = measure.bytes_moved(written, original), measure.node_count(out)
            except Exception as error:
                row.fault = f"its output does not run ({error})"
        for name, seconds in inference_seconds(loaded, options.seconds).items():
            rows[name].inference = seconds
    return rows


def compare_generated(kind: str, size: float, options: argparse.Namespace) -> dict[str, Row]:
    """Only the optimizers' own cost, from one run each."""
    rows = {}
    with tempfile.TemporaryDirectory() as inputs:
        GENERATORS[kind](size, source := Path(inputs) / f"{kind}.onnx")
        for name, command in tools(options).items():
            with tempfile.TemporaryDirectory() as folder:
                rows[name], _ = optimize(command, source, Path(folder), options, repeats=1)
    return rows


class Ratios(NamedTuple):
    """The first three are against the original, and the optimizer's time and memory against untranspose's."""

    speed: float | None = None
    nodes: float | None = None
    moved: float | None = None
    seconds: float | None = None
    peak: float | None = None


def ratios(rows: Rows, tool: str) -> Ratios:
    def over(top: float | None, bottom: float | None) -> float | None:
        return top / bottom if top is not None and bottom else None

    row, original, ours = (rows.get(name, Row()) for name in (tool, ORIGINAL, OURS))
    if row.fault:
        return Ratios()
    return Ratios(
        over(original.inference, row.inference),
        over(row.nodes, original.nodes),
        over(row.moved, original.moved),
        over(row.seconds, ours.seconds),
        over(row.peak, ours.peak),
    )


def print_model(name: str, rows: Rows) -> None:
    print_header(name, "ms to infer (speed)", "nodes", "MB moved", "s to optimize", "peak MB")
    for tool, row in rows.items():
        figures = zip(
            (row.inference, row.nodes, row.moved, row.seconds, row.peak), (1e3, 1, 1e-6, 1, 1e-6), strict=True
        )
        cells = ["" if figure is None else f"{figure * unit:.5g}" for figure, unit in figures]
        print_line(
            tool,
            *(c + (f" ({r:.2f}×)" if r is not None else "") for c, r in zip(cells, ratios(rows, tool), strict=True)),
        )
    for tool, row in rows.items():
        if row.fault:
            print(f"\n{tool} failed: {row.fault[:200]!r}")


def mean(shares: Iterable[float | None]) -> str:
    known = [max(share, LEAST_SHARE) for share in shares if share is not None]
    return f"{statistics.geometric_mean(known):.2f}×" if known else ""


def against_best_peer(rows: Rows, tool: str) -> float | None:
    """Bytes moved over the least that the original or any peer moves."""
    shares = {name: max(share, LEAST_SHARE) for name in rows if (share := ratios(rows, name).moved) is not None}
    others = [share for name, share in shares.items() if not name.startswith(OURS)]
    return shares[tool] / min(others) if tool in shares else None


def print_summary(results: Mapping[str, Rows], names: Collection[str]) -> None:
    ran = {model: rows for model, rows in results.items() if not rows[ORIGINAL].fault}
    print_header("Inference speed", *names)
    for model, rows in ran.items():
        print_line(model, *(mean([ratios(rows, tool).speed]) or "failed" for tool in names))
    columns = ("inference speed", "nodes", "bytes moved", "optimizer time", "peak memory")
    print_header(f"Geometric means over {len(ran)} models", *columns, "bytes to best peer", "failures")
    for tool in names:
        means = map(mean, zip(*(ratios(rows, tool) for rows in ran.values()), strict=True))
        failures = sum(bool(rows[tool].fault) for rows in ran.values())
        print_line(tool, *means, mean(against_best_peer(rows, tool) for rows in ran.values()), str(failures))


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", type=Path, help="files and folders; with none and no --chain or --heavy, the whole suite")
    add("--chain", action="append", type=int, default=[], metavar="NODES", help="add a generated chain")
    add("--heavy", action="append", type=float, default=[], metavar="GB", help="add a generated heavy model")
    add("--target", action="append", help="a target of untranspose; repeat it for several (default: portable)")
    add("--peer", action="append", choices=PEERS, help="run only these peers")
    add("--no-peers", action="store_true", help="run untranspose alone")
    add("--runtime", choices=JUDGES, default="onnxruntime", help="the runtime that times inference")
    add("--threads", type=int, default=1, choices=range(1, 257), metavar="N", help="of that runtime")
    add("--batch", type=int, choices=range(1, 1025), metavar="N", help="the first size of every input")
    add("--peers-python", default=sys.executable, help="the interpreter that has the peers installed")
    add("--repeats", type=int, default=3, choices=range(1, 11), metavar="N", help="runs of each optimizer on a model")
    add("--seconds", type=float, default=1.0, help="time spent on timing inference, for each tool and model")
    add("--timeout", type=float, default=300, help="seconds after which an optimizer counts as failed")
    add("--json", type=Path, metavar="FILE", help="write the raw figures")
    options = parser.parse_args()
    if not (options.models or options.chain or options.heavy):
        options.models, options.chain, options.heavy = [HERE.parent / "models"], [10_000, 100_000], [2.7]
    if missing := [str(path) for path in options.models if not path.exists()]:
        parser.error(f"not found: {', '.join(missing)}")
    if options.runtime == "tract" and options.threads > 1:
        parser.error("tract's Python package has only one thread")
    return options


def main() -> int:
    options = read_options()
    machine = f"{platform.platform()}, {os.cpu_count()} cores, onnxruntime {version('onnxruntime')}"
    machine += f"; timed in {options.runtime} on {options.threads} thread(s) at batch {options.batch or 'as hinted'}"
    print(machine)
    results, generated = {}, {}
    for source in measure.models_in(options.models):
        name = str(source) if source.stem in results else source.stem
        results[name] = compare_model(source, options)
        print_model(name, results[name])
    for kind in GENERATORS:
        for size in getattr(options, kind):
            name = f"{kind} {size}"
            generated[name] = compare_generated(kind, size, options)
            print_model(name, generated[name])
    if results:
        print_summary(results, tools(options))
    everything = results | generated
    if options.json:
        figures = {name: {tool: asdict(row) for tool, row in rows.items()} for name, rows in everything.items()}
        options.json.write_text(json.dumps({"version": 1, "machine": machine, "models": figures}, indent=1) + "\n")
    return any(row.fault for rows in everything.values() for tool, row in rows.items() if tool not in PEERS)


if __name__ == "__main__":
    sys.exit(main())
