"""`untranspose optimize`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial

from untranspose.api import arguments
from untranspose.api.arguments import Arrays, Dims, File, Passes, Plugins, Progress, Shapes, Source, Texts, several
from untranspose.api.destinations import check_destinations, write_json, write_text
from untranspose.api.proving import Proof
from untranspose.api.result import Result, size_when_saved
from untranspose.api.rewriting import Recipe, Rewrite, load, telling
from untranspose.passes import Dumper, Observer, Printer, build_pipeline
from untranspose.report import Explanation
from untranspose.report.history import History


def optimize(
    model_or_path: Source,
    output: File | None = None,
    *,
    verify: bool = True,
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
    verify_each: bool = False,
    test_input_shape: Shapes | None = None,
    test_data: Arrays | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    custom_ops: File | Sequence[File] | None = None,
    verify_budget: float | None = None,
    dump_dir: File | None = None,
    print_after: Texts | None = None,
    json: File | None = None,
    html: File | None = None,
    progress: Progress = arguments.silent,
) -> Result:
    """Rewrite a model to move less data, prove the result with onnxruntime, and save it to `output` if that is given.

    The model that is passed in stays as it is, and so does `output` on any failure. Each keyword is the flag of the
    same name, and `progress` is called with a phrase for each stage.
    """
    options = None
    if verify or test_input_shape or test_data or custom_ops:
        options = arguments.read_verify_options(
            test_input_shape, test_data, rtol, atol, seed, custom_ops, verify_budget
        )
    recipe = Recipe(
        pipeline=build_pipeline(None if passes is None else several(passes), several(skip), several(plugin)),
        target=arguments.read_target(target, max_rank),
        input_layouts=several(input_layout),
        output_layouts=several(output_layout),
        input_shapes=arguments.read_shapes(input_shape, "--input-shape"),
        dims=arguments.read_dims(dim),
        freezes_initializers=freeze_initializers,
        test_shapes=options.test_input_shapes if options else {},
        test_data_shapes=arguments.shapes_of_test_data(options) if options else {},
    )
    observers: list[Observer] = [telling(progress)]
    if print_after:
        observers.append(Printer(several(print_after), recipe.pipeline.names, lambda text: sys.stdout.write(text)))
    if dump_dir is not None:
        observers.append(Dumper(dump_dir))
    check_destinations([model_or_path], output, json=json, html=html)

    model, file_size = load(model_or_path, progress)
    rewrite = Rewrite(model, recipe)
    before = rewrite.figures(file_size)
    history = None if html is None else History(model)
    proof = Proof(model_or_path, options, verify, verify_each, several(plugin), dump_dir, progress)
    verification = proof.run(rewrite, [*observers, *filter(None, [history])])
    report_at_size = partial(rewrite.report, arguments.path_of(model_or_path), before, verification)

    if json is not None or html is not None:  # ahead of the model, which must stay as it was if one of these fails
        progress("writing the report")
        report = report_at_size(size_when_saved(model, output))
        if html is not None and history is not None:
            from untranspose.report.page import render

            write_text(html, render(Explanation.of(report, rewrite.reasons()), history, model))
        if json is not None:
            write_json(json, report.to_dict())
    result = Result(model, report_at_size)
    if output is not None:
        progress("writing the model")
        result.save(output)
    return result
