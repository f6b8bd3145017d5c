"""The figures and phrases that the terminal and the page share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from untranspose.choose.plan import ALL_PASSES
from untranspose.report.records import Remedy, Report

if TYPE_CHECKING:
    from untranspose.interface import EdgeChange
    from untranspose.layout.explain import KeptTranspose, MixedConcat, RegionSummary
    from untranspose.runtime.profile import Profiles
    from untranspose.runtime.qnn import Compilation, Estimate
    from untranspose.runtime.timing import Timing
    from untranspose.tune.record import Tuning
    from untranspose.verify import Fault, Verification

_LISTED = 6
_LONGEST_SIZE = 48  # letters
_GAINS_NAMED, _LEAST_GAIN = 3, 0.01


class Row(NamedTuple):
    label: str
    before: str
    after: str
    change: str


def size(count: float) -> str:
    """Bytes in decimal units, to three digits."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def moved(count: int, is_lower_bound: object) -> str:
    """Bytes moved, which are a lower bound if the size of some move is unknown."""
    if not is_lower_bound:
        return size(count)
    return f">= {size(count)}" if count else "unknown"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def bracketed(items: Iterable[object]) -> str:
    """A size that depends on the data, or has a long formula, is written as a question mark."""
    texts = ("?" if "?" in text or len(text) > _LONGEST_SIZE else text for text in map(str, items))
    return f"[{','.join(texts)}]"


def listed(items: Sequence[str]) -> str:
    """The first few items, and how many more there are."""
    return ", ".join(items[:_LISTED]) + (f" and {len(items) - _LISTED} more" if len(items) > _LISTED else "")


def rows(report: Report) -> list[Row]:
    def row(label: str, field: str, write: Callable[[int], str]) -> Row:
        before, after = getattr(report.before, field), getattr(report.after, field)
        return Row(label, write(before), write(after), change(before, after))

    old, new = report.before, report.after
    bytes_before, bytes_after = (moved(side.bytes_moved, side.unsized_moves) for side in (old, new))
    saved = "" if old.unsized_moves or new.unsized_moves else change(old.bytes_moved, new.bytes_moved)
    return [
        row("Transposes", "transposes", "{:,}".format),
        Row("Bytes moved", bytes_before, bytes_after, saved),
        row("Nodes", "nodes_without_constants", "{:,}".format),
        row("File size", "file_size", size),
    ]


def operator_rows(report: Report) -> list[Row]:
    """The operators whose count changed, by name. Constants are weights, and are left out."""
    old, new = report.before.operators, report.after.operators
    counts = ((op, old.get(op, 0), new.get(op, 0)) for op in sorted({*old, *new} - {"Constant"}))
    return [Row(op, f"{was:,}", f"{now:,}", f"{now - was:+,}") for op, was, now in counts if was != now]


def change(before: int, after: int) -> str:
    """A whole percentage, which is -100% only if nothing is left."""
    percent = max(round(100 * (after - before) / before), -99 if after else -100) if before else 0
    return f"{percent:+}%" if percent else ""


def how_counted(report: Report) -> str:
    """The sizes at which the bytes moved were counted, and how many moves could not be counted."""
    sentences = []
    if report.sizes:
        sentences.append(f"Bytes are counted at {listed([f'{name}={value}' for name, value in report.sizes.items()])}.")
    if report.before.unsized_moves or report.after.unsized_moves:
        counts = f"{report.before.unsized_moves:,} before, {report.after.unsized_moves:,} after"
        sentences.append(f"Moves whose size is not known before run time are not counted: {counts}.")
    return " ".join(sentences)


def growth(report: Report) -> str:
    """Why the file grew, if the written shapes are most of the growth."""
    old, new = report.before.file_size, report.after.file_size
    if not change(old, new) or not 0 < new - old < 2 * report.shape_bytes:
        return ""
    shapes = f"the shapes of its values (`value_info`, {size(report.shape_bytes)})"
    return f"The file is {size(new - old)} larger because {shapes} were written for converters and viewers."


def is_no_faster(report: Report) -> bool:
    """Whether the result was timed and is no faster, whatever its rules were estimated to save."""
    timings = [each for each in (report.inference, report.one_token) if each]
    return bool(timings) and all(each.verdict != "faster" and not each.is_open for each in timings)


def gained(report: Report) -> str:
    """The rules and passes that saved most, unless the measured time shows no saving."""
    gains = [f"{each.name} {each.share:.0%}" for each in report.gains[:_GAINS_NAMED] if each.share >= _LEAST_GAIN]
    return f"Most time saved, by estimate: {', '.join(gains)}." if gains and not is_no_faster(report) else ""


def assumed(report: Report) -> str:
    """The assumptions that the result's inputs must meet."""
    alike: dict[tuple[str, str], list[str]] = {}  # a decoder may have the same claim for each layer's cache
    for each in report.assumptions:
        alike.setdefault((each.kind, each.name), []).append(str(each))
    claims = [same[0] + f" (and {len(same) - 1} more like it)" * (len(same) > 1) for same in alike.values()]
    return f"Assumed: {listed(claims)}." if claims else ""


def culprit(fault: Fault) -> str:
    if fault.pass_name == ALL_PASSES:
        return "every pass"
    return f"the rule `{fault.rule}`" if fault.rule else f"the pass `{fault.pass_name}`"


def left_out(fault: Fault) -> str:
    reproducer = f", with the reproducer in `{fault.folder}`" if fault.folder else ""
    problem = fault.problem.partition("\n")[0].rstrip(".")
    return f"{culprit(fault)}, because of a bug in untranspose ({problem}). Please report it{reproducer}."


def verdict(verification: Verification | None) -> str:
    if verification is None:
        return "Not verified."
    if verification.agreement:
        return f"Within the budget in onnxruntime. {verification.agreement}"
    return f"{'Partly verified' if verification.untried else 'Verified'} {findings(verification)}"


def findings(verification: Verification) -> str:
    """The end of a sentence that starts with "Verified" or "Compared"."""
    runs = f"in onnxruntime on {counted(len(verification.input_shapes), 'run')}"
    if not verification.max_error:
        return f"{runs}: the results are identical{'' if verification.is_complete else ' wherever they were compared'}."
    where = f' (in the run "{verification.edge_case}")' if verification.edge_case else ""
    return f"{runs}: the results match. They {error(verification.relative_error)}{where}."


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def speed(timing: Timing) -> str:
    """The speed-up, short enough for a table's cell."""
    if timing.verdict == "same":
        return "too noisy to tell" if timing.is_open else "no measurable change"
    return f"{timing.speedup:.2f}x"


def timed_on(timing: Timing | Profiles) -> str:
    threads = counted(timing.threads, "thread") if timing.threads else "all cores"
    return f"{timing.provider.removesuffix('ExecutionProvider')} with {threads}"


def at_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return f", at {listed([f'{name} {bracketed(shape)}' for name, shape in shapes.items()])}" if shapes else ""


def noise(timing: Timing) -> str:
    from untranspose.runtime.timing import RESOLUTION  # late, as a run that is not timed loads no runtime

    return f"noise {max(timing.noise, RESOLUTION / timing.before):.0%}"


def inference(timing: Timing, subject: str = "Inference") -> str:
    change = {"same": "{}", "faster": "{} as fast", "slower": "slower, at {} the speed"}[timing.verdict]
    times = f"{duration(timing.before)} before, {duration(timing.after)} after"
    advice = " --tune measures its choices and keeps the fastest model." * (timing.verdict == "slower")
    return f"{subject}: {times}: {change.format(speed(timing))} ({noise(timing)}).{advice}"


def how_timed(timing: Timing) -> str:
    provider, shapes = timing.provider.removesuffix("ExecutionProvider"), at_shapes(timing.input_shapes)
    if timing.nodes_on_provider == 0:
        on_cpu = timed_on(replace(timing, provider="CPU"))
        return f"{provider} took none of the result's nodes, so it ran in onnxruntime on {on_cpu}{shapes}."
    fallback = f" {counted(timing.nodes_on_cpu or 0, 'node')} of the result fell back to the CPU."
    return f"Timed in onnxruntime on {timed_on(timing)}{shapes}." + fallback * (timing.nodes_on_cpu is not None)


def compiled(compilation: Compilation) -> list[str]:
    """The nodes on the CPU, the cycles, and where those come from."""
    old, new = compilation.before, compilation.after

    def both(write: Callable[[Estimate], str]) -> str:
        return f"{write(old) if old else 'unknown'} before, {write(new) if new else 'unknown'} after"

    left = (
        f" ({listed([f'{count} {op}' for op, count in new.cpu_operators.items()])})" if new and new.nodes_on_cpu else ""
    )
    ratio = f": {new.cycles / old.cycles:.2f}x as many" if old and new and old.is_complete and new.is_complete else ""
    return [
        f"Nodes on the CPU: {both(lambda side: f'{side.nodes_on_cpu:,}')}{left}.",
        f"Cycles: {both(lambda side: 'at least ' * (not side.is_complete) + f'{side.cycles:,}')}{ratio}.",
        "Estimated by Qualcomm's compiler. No device was timed.",
    ]


def tuned(tuning: Tuning) -> str:
    counts = Counter(str(each.everywhere) for each in tuning.choices.items)
    chosen = [f"{text} in {count} places" if count > 1 else text for text, count in counts.items()]
    kept = {
        "tuned": f"kept {listed(chosen)}",
        "untuned": "no choice was faster",
        "original": "kept the original, as every result was slower",
    }[tuning.kept]
    speeds = [f"{name} {speedup:.2f}x" for name, speedup in tuning.speedups.items() if name != "original"]
    return (
        f"Tuned in {tuning.seconds:.0f} s with {counted(len(tuning.trials), 'trial')}: {kept}."
        + f" Against the original: {', '.join(speeds)}." * bool(speeds)
        + f" A larger --tune-budget would try up to {tuning.untried} more." * bool(tuning.untried)
    )


def error(relative: float) -> str:
    return f"differ by at most {relative:.1e} of the output's peak" if relative else "are identical"


def new_layouts(changes: Sequence[EdgeChange]) -> str:
    verbs = {"input": "feed", "output": "read"}
    duties = [f"{verbs[each.side]} `{each.name}` as {bracketed(each.shape)}" for each in changes]
    return f"Callers must then use another layout: {listed(duties)}."


def edge(change: EdgeChange) -> str:
    return (
        f"The {change.side} `{change.name}` now has shape {bracketed(change.shape)}, "
        f"dim order {bracketed(change.dim_order)} and strides {bracketed(change.strides)}."
    )


def move(transpose: KeptTranspose) -> str:
    """Its shape and permutation, and the normal form of those."""
    stated = f"{bracketed(transpose.shape)} by {bracketed(transpose.perm)}"
    normal = f"{bracketed(transpose.normal_shape)} by {bracketed(transpose.normal_perm)}"
    if transpose.form == "identity":
        return f"{stated}, which moves no data"
    return f"{stated}, a {transpose.form} transpose" + (f": {normal}" if normal != stated else "")


def effect(remedy: Remedy) -> str:
    """What it does to each of the Transposes that it `removes`."""
    if remedy.adds >= len(remedy.removes):
        return "replaces it with another Transpose"
    return "removes or replaces it" if remedy.adds else "removes it"


def saving(remedy: Remedy) -> str:
    left = counted(remedy.transposes_left, "Transpose") if remedy.transposes_left else "no Transpose"
    if remedy.is_lower_bound and not remedy.bytes_saved:
        return f"saves an unknown amount and leaves {left}"
    return f"saves {'at least ' * remedy.is_lower_bound}{size(remedy.bytes_saved)} and leaves {left}"


def mixed(concat: MixedConcat) -> str:
    inputs = listed([f"`{name}` ({size(count)})" if count else f"`{name}`" for name, count in concat.inputs])
    return f"Concat `{concat.node}` has another order than {inputs}."


def solved(regions: Sequence[RegionSummary]) -> str:
    inexact = [f"{region.index} ({counted(region.operators, 'operator')})" for region in regions if not region.exact]
    exact = f"Regions solved exactly: {len(regions) - len(inexact):,} of {len(regions):,}."
    return f"{exact} Too wide for that, and only improved: {listed(inexact)}." if inexact else exact


def regions_by_index(regions: Iterable[RegionSummary]) -> dict[int, str]:
    return {
        each.index: f"region {each.index}, {'solved exactly' if each.exact else 'only improved'}" for each in regions
    }
