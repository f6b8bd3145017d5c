"""The state of one run of `optimize` or `explain`."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from untranspose import interface, ir, layout, passes
from untranspose.api.arguments import Source, path_of
from untranspose.api.config import Config, ShapeMap
from untranspose.api.result import size_when_saved
from untranspose.choose.stored import fingerprint
from untranspose.interface.lookup import fed_inputs, find_input_name
from untranspose.passes.canonicalize.inline_functions import inlined
from untranspose.passes.lower.opsets import change_opset
from untranspose.precision.forms import STORED_NAMES
from untranspose.report import Figures, Gain, Report, wording
from untranspose.report.credit import Ledger
from untranspose.report.history import History
from untranspose.rewrite import why_not
from untranspose.shapes import find_assumptions, infer_shapes, nominal_sizes, prove_sizes

if TYPE_CHECKING:
    from untranspose.precision.record import Narrowing
    from untranspose.runtime.profile import Profiles
    from untranspose.runtime.qnn import Compilation
    from untranspose.runtime.timing import Timing
    from untranspose.tune.record import Tuning
    from untranspose.verify import Bench, Fault, Reference, Unedited, Verification

_MISSES_SHOWN = 3


@dataclass(frozen=True)
class Original:
    """The model that the result must agree with. Nothing edits it."""

    source: Source | ir.Model  # what onnxruntime runs; the file itself, so that a bug in our reader shows
    graph: ir.Model
    path: str | None
    file_size: int
    unedited: Unedited | None = None  # if we edited the interface of `source`, this runs in its place

    @classmethod
    def load(cls, source: Source, config: Config) -> Original:
        config.tell("reading the model")
        path, graph = path_of(source), ir.load(source)
        if path is None:
            return cls(source, graph, path, size_when_saved(graph))
        return cls(source, graph, path, ir.size_on_disk(path) if graph.has_external_data else Path(path).stat().st_size)


class Run:
    """A working copy of `original` with its sizes pinned, and the results of each later step."""

    def __init__(self, original: Original, config: Config) -> None:
        self.original, self.config = original, config
        self.model = model = ir.clone(original.graph)
        self.edges: Sequence[interface.EdgeChange] = ()
        self.steps: Sequence[passes.Step] = ()
        self.gains: tuple[Gain, ...] = ()
        self.left_out: Sequence[Fault] = ()
        self.history: History | None = None
        self.bench: Bench | None = None  # shared by all forks, as are `history` and `reference`
        self.reference: Reference | None = None
        self.verification: Verification | None = None
        self.inference: Timing | None = None
        self.one_token: Timing | None = None
        self.profile: Profiles | None = None
        self.why_unprofiled = ""
        self.compilation: Compilation | None = None
        self.tuning: Tuning | None = None
        self.narrowing: Narrowing | None = None
        self.fingerprint = fingerprint(model)
        for each in config.stored:
            each.require_model(self.fingerprint)
        if config.given.freeze_initializers:
            interface.freeze_initializers(model)
        interface.pin_sizes(model, by_input(model, config.input_shapes, "--input-shape"), config.dims)
        prove_sizes(flat := inlined(model), ties_caches=True)
        model.take_sizes(flat)
        self.assumed = find_assumptions(flat)
        infer_shapes(model)
        interface.declare_scan_outputs(model)
        tested = by_input(model, config.test_data_shapes, "--test-data")
        shapes = {**tested, **by_input(model, config.test_shapes, "--test-input-shape")}
        self.sizes = config.choices.sizes_for(nominal_sizes(model, shapes, config.dims))
        self.context = passes.Context(config.choices.target(config.target), self.sizes, choices=config.choices)
        if model.opset > (known := onnx.defs.onnx_opset_version()):
            self.context.note(
                f"the model's opset {model.opset} is too new for onnx {onnx.__version__}, which ends at {known}, "
                "so most of it is left as it is; upgrade onnx"
            )

    def count_from(self, model: ir.Model, sizes: Mapping[str, int]) -> None:
        """Record the current `model` as the "before" of the report and the page."""
        self.before = figures_of(model, sizes, self.original.file_size)
        if self.config.given.html is not None:
            self.history = History(model)

    def fork(self) -> Run:
        """A copy with its own model and notes, so that a failed attempt can start again from this run."""
        twin = copy.copy(self)
        twin.model, twin.context = ir.clone(self.model), replace(self.context, notes=list(self.context.notes))
        return twin

    def change_edges(self) -> None:
        """Change the opset, and the layouts of inputs and outputs."""
        config = self.config
        if config.given.opset is not None:
            change_opset(self.model, self.context, config.given.opset)
        self.edges = interface.change_edges(self.model, self.context, config.input_layouts, config.output_layouts)
        if self.reference:
            self.reference.edges = self.edges

    def take(self, tuning: Tuning) -> None:
        """Have the passes make the choices that tuning kept."""
        self.tuning, self.config = tuning, replace(self.config, choices=tuning.choices)
        self.context.choices, self.context.target = tuning.choices, tuning.choices.target(self.config.target)

    def run_passes(self, observers: Sequence[passes.Observer] = ()) -> None:
        ledger = Ledger(self.context, keeps_diffs=self.history is not None)
        observers = [self._tell_step, ledger, *filter(None, [self.history]), *observers]
        self.steps = self.config.pipeline.run(self.model, replace(self.context, listener=ledger.enter), observers)
        self.gains = ledger.gains()
        if self.history:
            self.history.take_credit(ledger.diffs, self.config.pipeline.passes)
        known = {name for step in self.steps for name in step.rules} | {each.rule for each in self.left_out}
        known.update(name for each in self.config.pipeline.passes for name in each.alternatives)
        known.update(STORED_NAMES)
        plan = self.config.choices
        if not self.config.given.precision and any(each.name in STORED_NAMES for each in plan.items):
            self.context.note("--choices holds precisions, which were left out; add --precision and the samples")
        for name in dict.fromkeys(each.name for each in plan.items if (each.region or each.site) and each.is_on):
            if name not in known:
                self.context.note(f"{name} was chosen but found nothing to rewrite; give the flags that --tune had")
        if self.config.declares_values:
            interface.declare_values(self.model, self.context, self.original.file_size)
        interface.hide_disputed_sizes(self.model)

    def _tell_step(self, step: passes.Step, model: ir.Model) -> None:
        left = wording.counted(step.transposes, "Transpose")
        self.config.tell(f"optimizing: {left} after step {step.index}, {step.name}")

    def note_misses(self) -> None:
        """Answer `--why-not` for the model as it is now."""
        for rule in self.config.questioned_rules:
            fired = sum(step.rules.get(rule.name, 0) for step in self.steps)
            misses = list(why_not(self.model, rule, self.context.target, self.context.sizes))
            left = f"fails at {wording.counted(len(misses), 'node')} of the result"
            if not misses:
                left = f"the result has no {' or '.join(sorted(rule.pattern.roots))}"
                if any(node.op in rule.pattern.roots for node in self.model.graph.walk()):
                    left = "would fire in the result: it is off or skipped, or ran before those nodes were written"
            self.context.note(f"{rule.name} fired {wording.counted(fired, 'time')}, and {left}")
            for node, reason in misses[:_MISSES_SHOWN]:
                self.context.note(f"{rule.name} does not fire at {node.op} {node.label!r}: {reason}")

    def reasons(self) -> layout.LayoutExplanation:
        return layout.explain_layouts(self.model, self.context.target, self.context.sizes)

    def report(self, file_size: int) -> Report:
        assumed, has_grown = self.assumed | find_assumptions(self.model), file_size > self.before.file_size
        return Report(
            source=self.original.path,
            target=self.config.target.name,
            sizes=self.sizes,
            before=self.before,
            after=figures_of(self.model, self.context.sizes, file_size),
            verification=self.verification,
            edges=tuple(self.edges),
            notes=tuple(self.context.notes),
            steps=tuple(self.steps),
            assumptions=tuple(sorted(assumed)) if any(step.changed for step in self.steps[1:]) or self.edges else (),
            gains=self.gains,
            shape_bytes=_shape_bytes(self.model) - _shape_bytes(self.original.graph) if has_grown else 0,
            inference=self.inference,
            one_token=self.one_token,
            profile=self.profile,
            tuning=self.tuning,
            compilation=self.compilation,
            narrowing=self.narrowing,
            left_out=tuple(self.left_out),
        )


def figures_of(model: ir.Model, sizes: Mapping[str, int], file_size: int) -> Figures:
    """The counts for the report. A call of a local function counts as its body."""
    model = inlined(model)
    ops = Counter(node.op for node in model.graph.walk())
    moved, unsized = layout.bytes_moved(model, sizes), layout.unsized_moves(model, sizes)
    return Figures(ops["Transpose"], moved, ops.total(), file_size, unsized, dict(sorted(ops.items())))


def _shape_bytes(model: ir.Model) -> int:
    """What the `value_info` takes in the file, each with its field's tag and length."""
    return sum(each.declared.ByteSize() + 2 for node in model.graph.walk() for each in node.outputs if each.declared)


def by_input(model: ir.Model, shapes: ShapeMap, flag: str) -> ShapeMap:
    """`shapes`, keyed by the model's own names of its inputs."""
    names, required = ([value.name for value in values] for values in (model.graph.inputs, fed_inputs(model)))
    return {find_input_name(typed, names, required, flag): shape for typed, shape in shapes.items()}
