"""`--inputs` and `--outputs`. The part that they cut out then stands for the original, in the passes and the proof."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from untranspose import interface, ir
from untranspose.api.arguments import several
from untranspose.api.config import Config
from untranspose.api.run import Run, figures_of
from untranspose.errors import CannotVerifyError
from untranspose.interface.lookup import fed_inputs
from untranspose.ir.sizes import symbols
from untranspose.report import Figures
from untranspose.shapes import declared_shape, infer_shapes, nominal_sizes, prove_sizes

if TYPE_CHECKING:
    from untranspose.verify import VerifyOptions

T = TypeVar("T")


class Cut:
    """Cuts a copy of `original`. Flags may name the inputs and sizes of the whole model and of the part."""

    def __init__(self, original: ir.Model, config: Config) -> None:
        model, given = ir.clone(original), config.given
        own = [value.name for value in fed_inputs(model)]
        sizes = [name for value in fed_inputs(model) for size in declared_shape(value) or () for name in symbols(size)]
        interface.pin_sizes(model, _only(config.input_shapes, own), _only(config.dims, sizes))
        prove_sizes(model)  # to infer the shapes at the cut
        self.whole, self._own = ir.clone(model), own
        self._whole_sizes = nominal_sizes(model, {**config.test_data_shapes, **config.test_shapes})
        interface.cut(model, several(given.inputs), several(given.outputs))
        self.part = model
        self._gone = set(own) - {value.name for value in model.graph.inputs}
        self.config = replace(
            config,
            input_shapes=_without(config.input_shapes, own),
            dims=_without(config.dims, sizes),
            test_shapes=_without(config.test_shapes, self._gone),
            test_data_shapes=_without(config.test_data_shapes, self._gone),
        )

    def figures(self, file_size: int) -> Figures:
        """Of the whole model."""
        infer_shapes(self.whole)
        return figures_of(self.whole, self._whole_sizes, file_size)

    def verify_options(self, given: VerifyOptions, run: Run) -> VerifyOptions:
        """With the original's own values as test data, unless the user has said how to test the new inputs."""
        data, shapes = given.test_data, given.test_input_shapes
        options = replace(given, test_data=_without(data, self._gone), test_input_shapes=_without(shapes, self._gone))
        names = [value.name for value in fed_inputs(self.part)]
        is_told = _without({**data, **shapes}, self._own) or self.config.input_shapes or self.config.dims
        if is_told or set(names) <= set(self._own):
            return options
        from untranspose.verify import Reference

        showing = ir.clone(self.whole)
        interface.cut(showing, (), [*names, *(value.name for value in self.part.graph.outputs)])
        unread = set(self._own) - {value.name for value in showing.graph.inputs}
        given = replace(given, test_data=_without(data, unread), test_input_shapes=_without(shapes, unread))
        try:
            values = Reference(showing, given).first_results()
        except CannotVerifyError:
            run.context.note("the original does not run up to the cut, so the test inputs are made up")
            return options
        return replace(options, test_data=_only(values, names), test_input_shapes={})


def _only(given: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    return {name: content for name, content in given.items() if name in names}


def _without(given: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    return {name: content for name, content in given.items() if name not in names}
