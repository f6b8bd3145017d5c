"""Size limits for models. They count local functions as inlined, since a small file can expand to a huge graph."""

from __future__ import annotations

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

from onnx import FunctionProto

from untranspose.errors import BadInputError
from untranspose.ir.protos import FunctionKey, function_key, nested_nodes

MAX_NODES = 2_000_000  # in all graphs, a call counting as its function's body
MAX_NESTING = 30  # subgraphs within subgraphs; protobuf itself reads little more
MAX_CALL_DEPTH = 100
MAX_PROTO_BYTES = 2**31 - 1


def require_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise BadInputError(
            f"the model has more than the limit of {MAX_NODES:,} nodes, local functions' bodies included; "
            "split it, or export its loops without unrolling them"
        )


def require_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise BadInputError(
            f"subgraphs nest deeper than the limit of {MAX_NESTING}; export the model with flatter control flow"
        )


def expanded_sizes(functions: Mapping[FunctionKey, FunctionProto]) -> dict[FunctionKey, int]:
    """The number of nodes that a call to each function expands to. Callees are listed before their callers."""
    bodies = {key: [function_key(node) for node in nested_nodes(body.node)] for key, body in functions.items()}
    callees = {key: [call for call in body if call in functions] for key, body in bodies.items()}
    try:
        order = list(TopologicalSorter(callees).static_order())
    except CycleError as error:
        cycle = " -> ".join(repr(name) for _, name, _ in reversed(error.args[1][-8:]))
        raise BadInputError(f"local functions are recursive ({cycle}), which ONNX forbids; use a Loop") from None
    sizes: dict[FunctionKey, int] = {}
    depths: dict[FunctionKey, int] = {}
    for key in order:
        sizes[key] = 1 + sum(sizes.get(call, 1) for call in bodies[key])
        depths[key] = 1 + max((depths[call] for call in callees[key]), default=0)
        if depths[key] > MAX_CALL_DEPTH:
            raise BadInputError(
                f"calls of local functions nest deeper than the limit of {MAX_CALL_DEPTH}; export with fewer functions"
            )
    return sizes
