"""Starts a run. With `--inputs` or `--outputs`, the part that is cut out replaces the original from then on."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from untranspose import interface, ir
from untranspose.api.arguments import several
from untranspose.api.config import Config
from untranspose.api.editing import renamed_and_fixed, resized_run
from untranspose.api.run import Original, Run
from untranspose.errors import CannotVerifyError
from untranspose.interface.lookup import fed_inputs
from untranspose.interface.resize import needs_resizing
from untranspose.ir.sizes import symbols
from untranspose.shapes import declared_shape, infer_shapes, nominal_sizes, prove_sizes

if TYPE_CHECKING:
    from untranspose.verify import VerifyOptions

T = TypeVar("T")


def cut_and_pin(original: Original, config: Config) -> Run:
    """Rename, fix, cut, resize and pin. Flags may name the inputs and sizes of the whole model or of the part."""
    given, original = config.given, renamed_and_fixed(original, config)
    if not given.inputs and not given.outputs:
        run = resized_run(original, config)
        run.count_from(run.model, run.sizes)
        return run

    whole = ir.clone(original.graph)
    own = [value.name for value in fed_inputs(whole)]
    sizes = [name for value in fed_inputs(whole) for size in declared_shape(value) or () for name in symbols(size)]
    pinned = [name for name in own if not needs_resizing(whole, name, config.input_shapes.get(name, ()))]
    interface.pin_sizes(whole, _only(config.input_shapes, pinned), _only(config.dims, sizes))
    prove_sizes(whole)  # to infer the shapes at the cut
    interface.cut(part := ir.clone(whole), several(given.inputs), several(given.outputs))
    rest = replace(
        config,
        input_shapes=_without(config.input_shapes, pinned),
        dims=_without(config.dims, sizes),
        testing=config.testing and _for_inputs_of(part, config.testing, own),
    )
    run = resized_run(replace(original, source=part, graph=part, unedited=None), rest)
    infer_shapes(whole)
    run.count_from(whole, nominal_sizes(whole, {**config.test_data_shapes, **config.test_shapes}))

    is_told = rest.input_shapes or rest.dims or _without({**rest.test_data_shapes, **rest.test_shapes}, own)
    if config.testing and given.runs_models and not is_told and any(each.name not in own for each in fed_inputs(part)):
        _test_on_values_at_cut(run, whole, config.testing, own)
    return run


def _test_on_values_at_cut(run: Run, whole: ir.Model, options: VerifyOptions, own: Collection[str]) -> None:
    """Use the values that the whole model computes at the cut as the part's test data."""
    from untranspose.verify import Reference

    run.config.tell("running the original up to the cut")
    part, showing = run.original.graph, ir.clone(whole)
    names = [value.name for value in fed_inputs(part)]
    interface.cut(showing, (), [*names, *(value.name for value in part.graph.outputs)])
    try:
        results = Reference(showing, _for_inputs_of(showing, options, own)).first().outputs
    except CannotVerifyError:
        run.context.note("the original does not run up to the cut, so the test inputs are made up")
    else:
        data = dict(zip(names, results, strict=False))  # the part's own outputs come after these
        run.config = replace(run.config, testing=replace(options, test_data=data, test_input_shapes={}))


def _for_inputs_of(part: ir.Model, options: VerifyOptions, own: Collection[str]) -> VerifyOptions:
    """`options` without the test data and shapes of the original inputs that the cut removed."""
    gone = set(own) - {value.name for value in part.graph.inputs}
    data, shapes = _without(options.test_data, gone), _without(options.test_input_shapes, gone)
    return replace(options, test_data=data, test_input_shapes=shapes)


def _only(given: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    return {name: content for name, content in given.items() if name in names}


def _without(given: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    return {name: content for name, content in given.items() if name not in names}
