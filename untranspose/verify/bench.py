"""The staged original and the inputs that were found for it. Verification and timing share one bench."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from untranspose import ir
from untranspose.choose.cost import is_fixed
from untranspose.errors import BadInputError, CannotVerifyError
from untranspose.ops.traits import QUANTIZERS
from untranspose.passes.canonicalize.inline_functions import inlined
from untranspose.runtime import Feed, RunError
from untranspose.shapes import infer_shapes
from untranspose.verify.around import Gaps
from untranspose.verify.edited import Unedited, UneditedRunner
from untranspose.verify.inputs.landmarks import find_landmarks
from untranspose.verify.inputs.search import Found, find_first
from untranspose.verify.inputs.space import InputSpace
from untranspose.verify.interface import Interface
from untranspose.verify.options import VerifyOptions
from untranspose.verify.runner import Runner
from untranspose.verify.staging import Source, StagedModel
from untranspose.verify.tolerance import rounding_types


class Bench:
    """Holds files and test inputs. A model is in memory only while a `Runner` has it."""

    def __init__(
        self,
        source: Source,
        options: VerifyOptions | None = None,
        parsed: ir.Model | None = None,
        unedited: Unedited | None = None,
    ) -> None:
        """`parsed` is what `ir.load` made of `source`, if the caller has that. Later edits of either do no harm."""
        self.options = options or VerifyOptions()
        graph = inferred(source if isinstance(source, ir.Model) else parsed or source)
        self.gaps = Gaps(graph, self.options)
        if self.gaps.nodes:
            graph, unedited = inferred(source := self.gaps.opened(graph)), None
        self.source = ir.clone(source) if isinstance(source, ir.Model) else source
        self._graph: ir.Model | None = graph  # released by `spaces`, once the new model's inputs are known
        self.landmarks = find_landmarks(graph)
        self.rounding_types = rounding_types(graph)
        # These outputs are constants, or are fed by us. No test input would make them prove more.
        self.given_outputs = {value.name for value in graph.graph.outputs if is_fixed(value)}
        self.given_outputs.update(value.name for node in self.gaps.nodes for value in node.outputs)
        self.original = StagedModel(source, self.options.seed, is_traced=True)
        # Expected results and noise both come from the unedited model, so that a wrong edit shows.
        self._unedited, self.unedited_source = unedited, unedited.source if unedited else self.source
        self._judge = StagedModel(unedited.source, like=self.original, is_traced=True) if unedited else self.original
        # At another batch size, kernels sum in another order, which can flip a quantizer's rounding. Nudging the
        # inputs does not reproduce that, so the noise of such a model is also measured inside it.
        is_quantized = any(node.op in QUANTIZERS for node in graph.graph.walk())
        self.quantizes_other_sums = is_quantized and bool(unedited and unedited.batch.inputs)
        self.usual_feed: Feed | None = None  # at the sizes of real use, once the stopwatch has looked for it
        self._spaces: list[InputSpace] = []
        self._first: Found | None = None
        self._staged: tuple[ir.Model, int, StagedModel] | None = None

    @cached_property
    def untraced(self) -> StagedModel:
        """The original without the extra output that lists the branches taken, which would slow it down."""
        return StagedModel(self.source, self.options.seed) if self.original.branches else self.original

    def runnable(self, candidate: Source) -> Source:
        """`candidate` without the operators that onnxruntime lacks."""
        return self.gaps.opened(inferred(candidate)) if self.gaps.nodes else candidate

    def stage(self, candidate: Source, runnable: Source | None = None) -> StagedModel:
        staged = StagedModel(runnable or self.runnable(candidate), like=self.original)
        self._staged = (candidate, candidate.revision, staged) if isinstance(candidate, ir.Model) else None
        return staged

    def staged(self, candidate: ir.Model) -> StagedModel:
        """Like `stage`, but reuses the last staged copy if `candidate` has not changed since."""
        is_fresh = self._staged is not None and self._staged[:2] == (candidate, candidate.revision)
        return self._staged[2] if self._staged and is_fresh else self.stage(candidate)

    def spaces(self, new: Interface) -> list[InputSpace]:
        """The test inputs that suit both models: first with the user's shapes and data, then fully generated."""
        if self._graph is not None:
            graph, options, ports = self._graph, self.options, self.original.interface.narrowed_to(new).inputs
            self._spaces, self._graph = [given := InputSpace(graph, ports, options)], None
            if options.test_data or options.test_input_shapes:
                with suppress(BadInputError, CannotVerifyError):  # some inputs cannot be generated
                    free = InputSpace(graph, ports, replace(options, test_data={}, test_input_shapes={}))
                    self._spaces += [free] * (free.declared != given.declared or bool(given.given))
        return self._spaces

    def first(self, new: Interface, runner: Runner) -> Found:
        """The first inputs that the original accepts. Raises CannotVerifyError."""
        found = self._first or find_first(self.spaces(new)[0], runner)
        if runner.model is self.original and not runner.settings.optimized:  # only these results can be the reference
            self._first = found
        return found

    def load_like_original(self, staged: StagedModel, optimized: bool = False) -> Runner:
        """Load a variant of `unedited_source`, so that it takes the edited model's inputs. Raises RunError."""
        runner = Runner(staged, self.options, optimized)
        return UneditedRunner(self.original, runner, self._unedited) if self._unedited else runner

    def load_optimized(self) -> Runner:
        """The original with onnxruntime's optimizations on. Raises RunError."""
        staged = StagedModel(self.unedited_source, like=self.original) if self._unedited else self.untraced
        return self.load_like_original(staged, optimized=True)

    def load_original(self) -> Runner:
        """With onnxruntime's optimizations off. Raises CannotVerifyError."""
        try:
            return self.load_like_original(self._judge)
        except RunError as error:
            remedy = "If it has custom operators, give their library with --custom-ops LIBRARY; otherwise"
            if error.is_too_new:
                remedy = "The model is too new for the installed onnxruntime: upgrade onnxruntime, or"
            raise CannotVerifyError(
                f"nothing was proved: onnxruntime cannot load the original\nonnxruntime: {error}\n"
                f"{remedy} do without the proof with --no-verify."
            ) from None


def inferred(source: Source) -> ir.Model:
    """A copy with functions inlined and shapes inferred. Errors are ignored, since onnxruntime may still run it."""
    model = ir.clone(source) if isinstance(source, ir.Model) else ir.load(source)
    with suppress(BadInputError):
        model = inlined(model)
        infer_shapes(model)
    return model
