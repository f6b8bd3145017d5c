"""The pass `avoid-quirks`. Other passes can expose a quirk, as they make shapes known and move Transposes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from untranspose import quirks
from untranspose.ir import Model, Node, Value, clone, remove_unused
from untranspose.layout import tidy
from untranspose.layout.solver.costs import Pricing
from untranspose.ops.traits import POOLS
from untranspose.passes.base import Context, Pass
from untranspose.shapes import infer_shapes
from untranspose.shapes.disputes import is_disputed
from untranspose.shapes.inputs import declared_shape
from untranspose.shapes.neural import explicit_pads


@dataclass
class AvoidQuirks(Pass):
    """Rewrite Pads, pools, Slices and reductions that would trigger a known fault of onnxruntime."""

    name = "avoid-quirks"
    phase = "canonicalize"
    sharpens_shapes = True

    def run(self, model: Model, context: Context) -> None:
        nodes = list(model.graph.walk())
        for node in nodes:
            if "::" not in node.op and not quirks.keeps_dims(node) and node.attributes["keepdims"]:
                node.set_attributes(keepdims=0)
        pads = [node for node in nodes if node.op == "Pad" and node.input(3)]
        moved = (node.output for node in nodes if pads and node.op == "Transpose")
        exposed = {pad for value in moved for pad in quirks.misleads_pad(value)}
        for pad in pads:
            _respell_pad(pad, is_exposed=pad in exposed)
        if any(map(is_disputed, nodes)):
            trial = clone(model)
            _settle_disputes(trial, Context())
            # An output that is declared with the size that inference gave must not be contradicted.
            if all(map(_is_as_declared, trial.graph.outputs)):
                _settle_disputes(model, context)


def keep_clear_of_quirks(model: Model, context: Context) -> None:
    """Repair the Transposes that would trigger a quirk. Call it after a pass that places Transposes."""
    infer_shapes(model)
    AvoidQuirks().run(model, context)
    infer_shapes(model)
    tidy.avoid_quirks(model, Pricing(model, context.target, context.sizes))


def _respell_pad(node: Node, *, is_exposed: bool) -> None:
    """List every axis where that is free or a Transpose is near, and otherwise keep constant axes in int64."""
    graph, shape, pads, axes = node.graph, node.operand().shape, node.operand(1), node.operand(3)
    amounts, named = pads.ints(), axes.ints()
    if shape is not None and amounts is not None and named is not None:
        if len(amounts) != 2 * len(named) or not all(-len(shape) <= axis < len(shape) for axis in named):
            return
        table = np.zeros((2, len(shape)), np.int64)
        table[:, named] = np.reshape(amounts, (2, -1))
        _set_pads(node, graph.constant(table.ravel(), "pads"))
    elif shape is not None and is_exposed:
        pairs = graph.add("Reshape", pads, graph.constant([2, -1], "shape"))
        places = graph.add("Expand", axes, graph.constant([2, 1], "shape"))
        zeros = graph.constant(np.zeros((2, len(shape)), np.int64), "zeros")
        spread = graph.add("ScatterElements", zeros, places, pairs, axis=1)
        _set_pads(node, graph.add("Reshape", spread, graph.constant([-1], "shape"), name="pads"))
    elif named is not None and axes.tensor is not None and axes.tensor.numpy().dtype != np.int64:
        node.set_input(3, graph.constant(named, "axes"))


def _set_pads(node: Node, pads: Value) -> None:
    old = node.operand(1), node.operand(3)
    node.set_inputs([node.operand(), pads, *filter(None, [node.input(2)])])
    for value in old:
        remove_unused(value.producer)


def _settle_disputes(model: Model, context: Context) -> None:
    for node in filter(is_disputed, model.graph.walk()):
        if node.op in POOLS and (pads := explicit_pads(node)) is not None:
            node.set_attributes(pads=pads, auto_pad=None, ceil_mode=None)
        elif node.op == "Slice" and (given := node.operand(2).tensor) is not None:
            ends = given.numpy().copy()
            ends[quirks.backwards_to_max(node)] = np.iinfo(ends.dtype).min
            node.set_input(2, node.graph.constant(ends, "ends"))
            context.note(f"Slice `{node.label}` now runs backwards to the start on every runtime, as in onnxruntime.")
    infer_shapes(model)


def _is_as_declared(output: Value) -> bool:
    pairs = zip(declared_shape(output) or (), output.shape or (), strict=False)
    return all(declared == size for declared, size in pairs if isinstance(declared, int) and isinstance(size, int))
