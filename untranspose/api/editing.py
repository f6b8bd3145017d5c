"""`--rename`, `--constant` and changes of fixed sizes. The result is still verified against the unedited model."""

from __future__ import annotations

from dataclasses import replace

from untranspose import interface, ir
from untranspose.api.arguments import several
from untranspose.api.config import Config
from untranspose.api.run import Original, Run, by_input
from untranspose.interface.freeze import fold
from untranspose.interface.resize import change_rows, change_sides, needs_resizing
from untranspose.report import wording


def renamed_and_fixed(original: Original, config: Config) -> Original:
    """Apply `--rename` and `--constant`. They come first, so all other flags use the new names."""
    if not config.new_names and not config.constants:
        return original
    from untranspose.verify import Unedited

    model = ir.clone(original.graph)
    old_names = interface.rename(model, config.new_names, several(config.given.inputs) + several(config.given.outputs))
    constants = interface.fix_inputs(model, config.constants)
    source = ir.clone(model)
    if constants:
        fold(source)  # or the proof would warn of branches that can no longer be taken
    return replace(original, source=source, graph=model, unedited=Unedited(original.source, old_names, constants))


def resized_run(original: Original, config: Config) -> Run:
    """Start a run, after changing the fixed sizes that `--input-shape` contradicts."""
    shapes = by_input(original.graph, config.input_shapes, "--input-shape")
    wanted = {name: shape for name, shape in shapes.items() if needs_resizing(original.graph, name, shape)}
    if not wanted:
        return Run(original, config)
    from untranspose.verify import Unedited

    model, unedited = ir.clone(original.graph), original.unedited or Unedited(original.source)
    if change_sides(model, wanted):
        unedited = Unedited(ir.clone(model))
    unedited = replace(unedited, batch=(batch := change_rows(model, wanted)))
    rest = {name: shape for name, shape in shapes.items() if name not in wanted}
    run = Run(replace(original, source=model, graph=model, unedited=unedited), replace(config, input_shapes=rest))
    if batch.inputs:
        judged = f"; for the proof, the original ran on {wording.counted(batch.rows, 'row')} at a time"
        judged *= config.given.verify
        run.context.note(f"the batch size of {wording.listed(list(map(repr, batch.inputs)))} was changed{judged}")
    return run
