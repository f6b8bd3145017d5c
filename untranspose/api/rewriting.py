"""One run of the passes over one model, as `optimize` and `explain` both make it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import onnx

from untranspose import interface, ir, layout, passes
from untranspose.api.arguments import Source, path_of, read_dims, read_shapes, read_target, several, shapes_of_test_data
from untranspose.api.result import size_when_saved
from untranspose.errors import BadInputError
from untranspose.interface.lookup import fed_inputs, find_value
from untranspose.ir.assumptions import Assumption
from untranspose.names import choose
from untranspose.options import Progress, RewriteOptions
from untranspose.passes.canonicalize.inline_functions import inlined
from untranspose.passes.choices import Choices
from untranspose.report import Figures, Report, wording
from untranspose.rewrite import Rule, why_not
from untranspose.shapes import assume, find_candidates, nominal_sizes
from untranspose.targets import Target
from untranspose.tune.stored import Stored, fingerprint, read_choices

if TYPE_CHECKING:
    from untranspose.runtime.qnn import Compilation
    from untranspose.runtime.timing import Timing
    from untranspose.tune.record import Tuning
    from untranspose.verify import Verification, VerifyOptions

ShapeMap = Mapping[str, Sequence[int]]

_MISSES_SHOWN = 3


@dataclass(frozen=True)
class Recipe:
    """All that decides what a model becomes."""

    pipeline: passes.Pipeline
    target: Target
    opset: int | None
    input_layouts: Sequence[str]
    output_layouts: Sequence[str]
    input_shapes: ShapeMap
    dims: Mapping[str, int]
    freezes_initializers: bool
    test_shapes: ShapeMap
    test_data_shapes: ShapeMap
    questioned_rules: Sequence[Rule]
    stored: Sequence[Stored]
    choices: Choices

    @classmethod
    def of(cls, given: RewriteOptions, verifying: VerifyOptions | None = None) -> Recipe:
        plugins = several(given.plugin)
        interface.require_opset(given.opset)
        stored = [read_choices(file, passes.available_passes(plugins).values()) for file in several(given.choices)]
        return cls(
            pipeline=passes.build_pipeline(
                None if given.passes is None else several(given.passes), several(given.skip), plugins
            ),
            target=read_target(given.target, given.max_rank),
            opset=given.opset,
            input_layouts=several(given.input_layout),
            output_layouts=several(given.output_layout),
            input_shapes=read_shapes(given.input_shape, "--input-shape"),
            dims=read_dims(given.dim),
            freezes_initializers=given.freeze_initializers,
            test_shapes=read_shapes(given.test_input_shape, "--test-input-shape"),
            test_data_shapes=shapes_of_test_data(verifying) if verifying else {},
            questioned_rules=[_find_rule(name, plugins) for name in several(given.why_not)],
            stored=stored,
            choices=_merged(stored),
        )


class Run:
    """Takes `model` over. Its sizes are pinned at once; `change_edges` and `run_passes` then do the rest."""

    def __init__(self, model: ir.Model, recipe: Recipe, file_size: int | None = None) -> None:
        """The result gets `value_info` if the size of the original's file is given, which bounds that."""
        self.model = model
        self._file_size = file_size
        self.recipe = recipe
        self.edges: list[interface.EdgeChange] = []
        self.steps: list[passes.Step] = []
        self.inference: Timing | None = None
        self.compilation: Compilation | None = None
        self.tuning: Tuning | None = None
        self.fingerprint = fingerprint(model)
        for each in recipe.stored:
            each.require_model(self.fingerprint)
        if recipe.freezes_initializers:
            interface.freeze_initializers(model)
        interface.pin_sizes(model, _by_input(model, recipe.input_shapes, "--input-shape"), recipe.dims)
        self._candidates = find_candidates(inlined(model))
        self.assume(self._candidates.plausible)
        tested = _by_input(model, recipe.test_data_shapes, "--test-data")
        shapes = {**tested, **_by_input(model, recipe.test_shapes, "--test-input-shape")}
        self.sizes = nominal_sizes(model, shapes, recipe.dims)
        self.sizes |= {name: size for name, size in recipe.choices.sizes.items() if name in self.sizes}
        self.context = passes.Context(recipe.choices.target(recipe.target), self.sizes, choices=recipe.choices)
        if model.opset > (known := onnx.defs.onnx_opset_version()):
            self.context.note(
                f"the model's opset {model.opset} is too new for onnx {onnx.__version__}, which ends at {known}, "
                "so most of it is left as it is; upgrade onnx"
            )

    @property
    def unproved(self) -> frozenset[Assumption]:
        """What verification is to try the original without."""
        return self._candidates.plausible | self._candidates.doubtful

    def assume(self, assumptions: Iterable[Assumption]) -> None:
        """Let the passes rest on these, beside what the graph itself proves."""
        self.assumed = sorted(assumptions)
        assume(self.model, self._candidates.certain.union(self.assumed))

    def change_edges(self) -> None:
        """Change the opset, and the layouts of inputs and outputs."""
        recipe = self.recipe
        if recipe.opset is not None:
            interface.change_opset(self.model, self.context, recipe.opset)
        self.edges = interface.change_edges(self.model, self.context, recipe.input_layouts, recipe.output_layouts)

    def take(self, tuning: Tuning) -> None:
        """Have the passes make the choices that tuning kept."""
        self.tuning, self.recipe = tuning, replace(self.recipe, choices=tuning.choices)
        self.context.choices, self.context.target = tuning.choices, tuning.choices.target(self.recipe.target)

    def run_passes(self, observers: Sequence[passes.Observer] = ()) -> None:
        self.steps = self.recipe.pipeline.run(self.model, self.context, observers)
        fired = {name for step in self.steps for name in step.rules}
        for name in dict.fromkeys(each.name for each in self.recipe.choices.items if each.region and each.is_on):
            if name not in fired:
                self.context.note(f"{name} was chosen but found nothing to rewrite; give the flags that --tune had")
        if self._file_size is not None:
            interface.declare_values(self.model, self.context, self._file_size)

    def note_misses(self) -> None:
        """Answer `--why-not` for the model as it is now."""
        for rule in self.recipe.questioned_rules:
            fired = sum(step.rules.get(rule.name, 0) for step in self.steps)
            misses = list(why_not(self.model, rule, self.context.target, self.context.sizes))
            left = f"fails at {wording.counted(len(misses), 'node')} of the result"
            if not misses:
                left = f"the result has no {' or '.join(sorted(rule.pattern.roots))} that it leaves alone"
            self.context.note(f"{rule.name} fired {wording.counted(fired, 'time')}, and {left}")
            for node, reason in misses[:_MISSES_SHOWN]:
                self.context.note(f"{rule.name} does not fire at {node.op} {node.label!r}: {reason}")

    def figures(self, file_size: int) -> Figures:
        return figures_of(self.model, self.context.sizes, file_size)

    def reasons(self) -> layout.LayoutExplanation:
        return layout.explain_layouts(self.model, self.context.target, self.context.sizes)

    def report(self, source: str | None, before: Figures, verification: Verification | None, file_size: int) -> Report:
        return Report(
            source=source,
            target=self.recipe.target.name,
            sizes=self.sizes,
            before=before,
            after=self.figures(file_size),
            verification=verification,
            edges=tuple(self.edges),
            notes=tuple(self.context.notes),
            steps=tuple(self.steps),
            assumptions=tuple(self.assumed) if any(step.changed for step in self.steps[1:]) or self.edges else (),
            inference=self.inference,
            tuning=self.tuning,
            compilation=self.compilation,
        )


def figures_of(model: ir.Model, sizes: Mapping[str, int], file_size: int) -> Figures:
    """Of the model as it is now. A call of a local function counts as its body."""
    model = inlined(model)
    ops = Counter(node.op for node in model.graph.walk())
    moved, unsized = layout.bytes_moved(model, sizes), layout.unsized_moves(model, sizes)
    return Figures(ops["Transpose"], moved, ops.total(), file_size, unsized, dict(sorted(ops.items())))


def _merged(stored: Sequence[Stored]) -> Choices:
    """Later files have the last word."""
    sizes = {name: size for each in stored for name, size in each.choices.sizes.items()}
    return Choices(sizes=sizes).plus(*(choice for each in stored for choice in each.choices.items))


def _find_rule(name: str, plugins: Sequence[passes.Plugin]) -> Rule:
    rules = {rule.name: rule for each in passes.available_passes(plugins).values() for rule in each.rules}
    return rules[choose(name, rules, "rule")]


def load(source: Source, progress: Progress) -> tuple[ir.Model, int]:
    """The model, and the size of its file."""
    progress("reading the model")
    path, model = path_of(source), ir.load(source)
    return model, size_when_saved(model) if path is None else ir.size_on_disk(path)


def telling(progress: Progress) -> passes.Observer:
    def tell(step: passes.Step, model: ir.Model) -> None:
        progress(f"optimizing: {wording.counted(step.transposes, 'Transpose')} after step {step.index}, {step.name}")

    return tell


def _by_input(model: ir.Model, shapes: ShapeMap, flag: str) -> ShapeMap:
    """With the model's own names, where a shape without a name is that of its only input."""
    inputs = fed_inputs(model)
    if "" in shapes and len(inputs) != 1:
        names = wording.listed([repr(value.name) for value in inputs])
        raise BadInputError(f"{flag} needs a name in front, as in NAME:...; the inputs are {names}")
    # numpy.savez numbers the arrays that it is given without names.
    known = {f"arr_{position}": value for position, value in enumerate(inputs)} | {
        value.name: value for value in inputs
    }
    return {
        (known.get(name or "arr_0") or find_value(name, model.graph.inputs, "input", flag)).name: shape
        for name, shape in shapes.items()
    }
