"""Running a lossy model as users will, and judging it against a budget."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from untranspose import ir
from untranspose.errors import CannotVerifyError, ResultsDifferError
from untranspose.runtime import Feed, RunError, Settings
from untranspose.verify.agreement import Agreement, agreement
from untranspose.verify.bench import Bench, inferred
from untranspose.verify.halves import rounding_every_half
from untranspose.verify.interface import check_interfaces
from untranspose.verify.options import VerifyOptions
from untranspose.verify.reference import Reference
from untranspose.verify.result import Verification
from untranspose.verify.runner import Runner
from untranspose.verify.samples import Sample
from untranspose.verify.staging import Source, StagedModel

Inference = Callable[[Feed], list[Any]]


@contextmanager
def deployed(source: Source, options: VerifyOptions, *, rounds_halves: bool = True) -> Iterator[Inference]:
    """Run a model with onnxruntime's optimizations on.

    With `rounds_halves`, one that computes in float16 runs without them instead, and each value is really rounded.
    """
    model = inferred(source)
    rounded = rounding_every_half(model) if rounds_halves else None
    staged = rounded or (model if isinstance(source, ir.Model) else source)
    if isinstance(staged, ir.Model):
        staged.has_external_data = True  # so that no later step parses the weights
    settings = Settings(optimized=rounded is None, spins=False)
    with Runner(StagedModel(staged, options.seed), options, settings=settings) as runner:
        yield runner.run


def run_original(original: Inference, feed: Feed, label: str) -> list[Any]:
    """A failure here is the fault of the sample with that label, not of the lossy model."""
    try:
        return original(feed)
    except RunError as error:
        raise CannotVerifyError(
            f"the original does not run on the sample {label}; mend or remove that\nonnxruntime: {error}"
        ) from None


def paired_results(old: Inference, new: Inference, samples: Iterable[Sample]) -> Iterator[tuple[list[Any], list[Any]]]:
    """Both models' results for each sample. Raises if there is nothing to compare, which would read as no error."""
    labels, has_values = [], False
    for sample in samples:
        expected = run_original(old, feed := sample.read(), sample.label)
        labels.append(sample.label)
        has_values = has_values or _has_values(expected)
        yield expected, new(feed)
    if not has_values:
        which = f"sample {labels[0]}" if len(set(labels)) == 1 else f"samples {labels[0]} to {labels[-1]}"
        raise CannotVerifyError(
            f"no error can be measured: the original's outputs are empty or not finite on the {which}; "
            "give others with --test-data"
        )


def _has_values(result: Any) -> bool:
    if isinstance(result, list | dict):
        return any(map(_has_values, result.values() if isinstance(result, dict) else result))
    data = np.asarray(result)
    return bool(np.isfinite(data).any() if data.dtype.kind == "f" else data.size)


def made_up_samples(feeds: Iterable[Feed]) -> list[Sample]:
    return [Sample("that was made up", partial(dict, feed)) for feed in feeds]


def verify_within(
    original: Source, candidate: Source, budget: float, samples: Sequence[Sample], options: VerifyOptions
) -> Verification:
    """`verify --max-error`. Without samples, the inputs are made up."""
    reference, graph = Reference(bench := Bench(original, options)), inferred(candidate)
    interface = bench.original.interface
    warnings = check_interfaces(interface, StagedModel(candidate).interface)
    usual = reference.usual_feeds(graph)  # even with samples, since it says why if the original does not load
    shapes = []

    def fitted(sample: Sample) -> Feed:
        feed = sample.fitted(interface.inputs) if samples else sample.read()
        shapes.append({name: data.shape for name, data in feed.items() if hasattr(data, "shape")})
        return feed

    try:
        with deployed(original, options) as old, deployed(candidate, options) as new:
            results = paired_results(old, new, (sample.then(fitted) for sample in samples or made_up_samples(usual)))
            outputs = agreement([port.name for port in interface.outputs], results)
            flaw = reference.why_unfit(graph, new)
    except RunError as error:
        raise ResultsDifferError(
            f"the new model does not run, though the original does\nonnxruntime: {error}"
        ) from None
    found = Agreement(budget, tuple(outputs), len(shapes), is_made_up=not samples)
    if not found.error <= budget:
        raise ResultsDifferError(f"the error is over the budget\n{found}")
    if flaw:
        raise ResultsDifferError(f"the new model {flaw}")
    return Verification((), tuple(shapes), tuple(warnings), agreement=found)
