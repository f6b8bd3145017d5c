"""`untranspose explain`."""

from __future__ import annotations

from untranspose import ir
from untranspose.api import arguments
from untranspose.api.arguments import Dims, File, Passes, Plugins, Progress, Shapes, Source, Texts, several
from untranspose.api.destinations import check_destinations, write_json, write_text
from untranspose.api.remedies import find_remedies
from untranspose.api.result import size_when_saved
from untranspose.api.rewriting import Recipe, Rewrite, load, telling
from untranspose.passes import build_pipeline
from untranspose.report import Explanation
from untranspose.report.history import History


def explain(
    model_or_path: Source,
    *,
    target: File = "portable",
    max_rank: int | None = None,
    input_layout: Texts | None = None,
    output_layout: Texts | None = None,
    input_shape: Shapes | None = None,
    dim: Dims | None = None,
    freeze_initializers: bool = False,
    passes: Passes | None = None,
    skip: Texts | None = None,
    plugin: Plugins | None = None,
    test_input_shape: Shapes | None = None,
    json: File | None = None,
    html: File | None = None,
    progress: Progress = arguments.silent,
) -> Explanation:
    """Say why each Transpose that `optimize` leaves with these keywords stays, and try the flags that may remove it.

    Nothing is run in onnxruntime and no model is written.
    """
    recipe = Recipe(
        pipeline=build_pipeline(None if passes is None else several(passes), several(skip), several(plugin)),
        target=arguments.read_target(target, max_rank),
        input_layouts=several(input_layout),
        output_layouts=several(output_layout),
        input_shapes=arguments.read_shapes(input_shape, "--input-shape"),
        dims=arguments.read_dims(dim),
        freezes_initializers=freeze_initializers,
        test_shapes=arguments.read_shapes(test_input_shape, "--test-input-shape"),
    )
    check_destinations([model_or_path], json=json, html=html)

    original, file_size = load(model_or_path, progress)
    rewrite = Rewrite(ir.clone(original), recipe)
    before = rewrite.figures(file_size)
    history = None if html is None else History(rewrite.model)
    rewrite.change_edges()
    rewrite.run_passes([telling(progress), *filter(None, [history])])
    reasons = rewrite.reasons()
    remedies = find_remedies(original, rewrite, reasons.transposes, progress)
    report = rewrite.report(arguments.path_of(model_or_path), before, None, size_when_saved(rewrite.model))
    explanation = Explanation.of(report, reasons, remedies)

    if html is not None and history is not None:
        from untranspose.report.page import render

        progress("drawing the page")
        write_text(html, render(explanation, history, rewrite.model))
    if json is not None:
        write_json(json, explanation.to_dict())
    return explanation
