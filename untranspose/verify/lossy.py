"""Running a lossy model as users will, and judging it against a budget."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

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
def deployed(source: Source, options: VerifyOptions) -> Iterator[Inference]:
    """With onnxruntime's optimizations on. Only float16 is computed otherwise, since a CPU would hide its roundings."""
    model = inferred(source)
    rounded = rounding_every_half(model)
    staged = rounded or (model if isinstance(source, ir.Model) else source)
    if isinstance(staged, ir.Model):
        staged.has_external_data = True  # so that no later step parses the weights
    settings = Settings(optimized=rounded is None, spins=False)
    with Runner(StagedModel(staged, options.seed), options, settings=settings) as runner:
        yield runner.run


def verify_within(
    original: Source, candidate: Source, budget: float, samples: Sequence[Sample], options: VerifyOptions
) -> Verification:
    """`verify --max-error`. Without samples, the inputs are made up."""
    reference, graph = Reference(bench := Bench(original, options)), inferred(candidate)
    interface = bench.original.interface
    warnings = check_interfaces(interface, StagedModel(candidate).interface)
    usual = reference.usual_feeds(graph)  # even with samples, since it says why if the original does not load
    feeds = (sample.fitted(interface.inputs) for sample in samples) if samples else usual
    shapes = []

    def both(old: Inference, new: Inference) -> Iterator[tuple[list[Any], list[Any]]]:
        for feed in feeds:
            shapes.append({name: data.shape for name, data in feed.items() if hasattr(data, "shape")})
            try:
                expected = old(feed)
            except RunError as error:
                raise CannotVerifyError(
                    f"the original does not run on sample {len(shapes)}\nonnxruntime: {error}"
                ) from None
            yield expected, new(feed)

    try:
        with deployed(original, options) as old, deployed(candidate, options) as new:
            outputs = agreement([port.name for port in interface.outputs], both(old, new))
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
