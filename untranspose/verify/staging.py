"""A model made ready for onnxruntime. It works on the protobuf, so that the original never passes through our IR."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import EncodeError
from onnx import TensorProto, helper

from untranspose import ir
from untranspose.ir import formats
from untranspose.ops.traits import ALWAYS_RANDOM
from untranspose.runtime import Feed, RunError
from untranspose.verify.interface import Interface

Source = str | os.PathLike[str] | onnx.ModelProto | ir.Model

# These cannot pass between numpy and onnxruntime. float32 holds each of their values.
FOREIGN_TYPES = frozenset(dtype for dtype in helper.get_all_tensor_dtypes() if dtype >= TensorProto.BFLOAT16)
_SHARED_SEED = 1


class Seed(NamedTuple):
    op: str
    node: str
    output: str
    seed: int


class StagedModel:
    """A temporary copy with seeded random operators and a name on every node. External data stays where it is."""

    def __init__(self, source: Source, seed: int = 0, like: StagedModel | None = None, is_traced: bool = False) -> None:
        """`like` is the model whose random operators this one's must follow.

        A traced model has one more output, with the positions in `branches` of those that a run took.
        """
        scratch = Path(tempfile.mkdtemp(prefix="untranspose-"))
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        self.path = scratch / "model.onnx"
        proto, folder = self._read(source)
        self.interface = Interface.of(proto)
        inner = [node for function in proto.functions for node in _walk(function.node)]
        outer = list(_walk(proto.graph.node))
        data_folder = _follow_links(_tensors(proto, outer + inner), folder)
        # None if the data is beside the copy. The optimizer of an old onnxruntime ignores any other folder.
        self.data_folder = None if data_folder == scratch.resolve() else data_folder
        self.is_random = any(map(_is_random, outer + inner))

        # Inlining renames what is inside a function, so all of that shares one seed.
        for node in filter(_lacks_seed, inner):
            _set_seed(node, _SHARED_SEED)
        unseeded = list(filter(_lacks_seed, outer))
        numbers = _match_seeds(unseeded, like.seeds) if like else _draw_seeds(len(unseeded), seed)
        self.seeds: list[Seed] = list(map(_set_seed, unseeded, numbers))

        # onnxruntime says which node failed by its name alone.
        for position, node in enumerate(outer):
            if not node.name:
                node.name = f"#{position} {next(iter(node.output), '')}"
        self.positions = {node.name: position for position, node in enumerate(outer)}
        self.first_outputs = [next(iter(node.output), "") for node in outer]
        self._feed_names = _cast_foreign_types(proto, self.interface)
        self.branches: list[str] = []
        if is_traced and any(map(_is_if, proto.graph.node)):
            _trace_branches(proto.graph, [], self.branches)
        self.path.write_bytes(proto.SerializeToString())

    def adapt(self, feed: Feed) -> Feed:
        """The inputs as the staged copy takes them."""
        names = self._feed_names
        return {
            names.get(name, name): np.asarray(data, np.float32) if name in names else data
            for name, data in feed.items()
        }

    def reached(self, error: RunError) -> int:
        """The position of the node that failed."""
        return max((self.positions.get(name, 0) for name in error.nodes), default=0)

    def share_run(self, error: RunError) -> float:
        """The share of the nodes that ran before the failure."""
        return self.reached(error) / max(len(self.first_outputs), 1)

    def _read(self, source: Source) -> tuple[onnx.ModelProto, Path]:
        """A protobuf that may be edited, and the folder of its external data."""
        if isinstance(source, onnx.ModelProto):
            with suppress(EncodeError):  # over 2 GB
                return onnx.ModelProto.FromString(source.SerializeToString()), Path()
            source = ir.load(source)
        if isinstance(source, ir.Model):
            ir.save(source, self.path)
            source = self.path
        path = Path(source)
        return formats.decode(formats.read_bytes(path), path), path.parent


def as_graph(source: Source) -> ir.Model:
    return source if isinstance(source, ir.Model) else ir.load(source)


def _walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _walk(attribute.g.node)


def _tensors(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> Iterator[TensorProto]:
    attributes = [attribute for node in nodes for attribute in node.attribute]
    for graph in (model.graph, *(attribute.g for attribute in attributes if attribute.HasField("g"))):
        yield from graph.initializer
        yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
    yield from (attribute.t for attribute in attributes if attribute.HasField("t"))


def _follow_links(tensors: Iterable[TensorProto], folder: Path) -> Path | None:
    """Point external data at the real files, since onnxruntime follows no link out of the folder it is given."""
    entries = [entry for tensor in tensors for entry in tensor.external_data if entry.key == "location"]
    files = {location: (folder / location).resolve() for location in {entry.value for entry in entries}}
    if not files:
        return None
    folder = Path(os.path.commonpath([file.parent for file in files.values()]))
    for entry in entries:
        entry.value = files[entry.value].relative_to(folder).as_posix()
    return folder


def _is_random(node: onnx.NodeProto) -> bool:
    may_train = node.op_type == "Dropout" and len(node.input) > 2
    return (may_train or node.op_type in ALWAYS_RANDOM) and node.domain in ("", "ai.onnx")


def _lacks_seed(node: onnx.NodeProto) -> bool:
    return _is_random(node) and all(attribute.name != "seed" for attribute in node.attribute)


def _set_seed(node: onnx.NodeProto, seed: int) -> Seed:
    node.attribute.append(helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))
    return Seed(node.op_type, node.name, node.output[0], seed)


def _draw_seeds(count: int, seed: int) -> list[int]:
    """A seed for each operator, so that merging two shows. The attribute is a float32, exact up to 2**24."""
    return list(map(int, np.random.default_rng(seed).integers(_SHARED_SEED + 1, 2**24, count)))


def _match_seeds(nodes: Sequence[onnx.NodeProto], seeds: Sequence[Seed]) -> list[int]:
    """Give each node the seed of the node with its name; the others pair up in order."""
    found: dict[int, int] = {}
    left = dict(enumerate(seeds))
    for fields in ((0, 1, 2), (0, 2), (0, 1), (0,)):
        waiting: dict[tuple[object, ...], list[int]] = {}
        for index, seed in reversed(left.items()):
            waiting.setdefault(tuple(seed[field] for field in fields), []).append(index)
        for position, node in enumerate(nodes):
            key = tuple((node.op_type, node.name, node.output[0])[field] for field in fields)
            if position not in found and all(key) and waiting.get(key):
                found[position] = left.pop(waiting[key].pop()).seed
    return [found.get(position, _SHARED_SEED) for position in range(len(nodes))]


def _is_if(node: onnx.NodeProto) -> bool:
    return node.op_type == "If" and node.domain in ("", "ai.onnx")


def _trace_branches(graph: onnx.GraphProto, own: list[int], branches: list[str]) -> None:
    """Give `graph` one more output: its `own` number, followed by the numbers of the branches that its Ifs take."""
    prefix = f"branches taken in {own}"
    trails = [f"{prefix}: own"] if own else []
    for node in filter(_is_if, graph.node):
        trails.append(f"{prefix}: {len(trails)}")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                branches.append(f"the {attribute.name} of the If that gives {next(iter(node.output), '')!r}")
                _trace_branches(attribute.g, [len(branches) - 1], branches)
        node.output.append(trails[-1])
    if own:
        number = helper.make_tensor(prefix, TensorProto.FLOAT, [1], own)
        graph.node.append(helper.make_node("Constant", [], trails[:1], value=number))
    graph.node.append(helper.make_node("Concat", trails, [prefix], axis=0))
    graph.output.append(helper.make_tensor_value_info(prefix, TensorProto.FLOAT, None))


def _cast_foreign_types(model: onnx.ModelProto, interface: Interface) -> dict[str, str]:
    """Let inputs and outputs of foreign types travel as float32. Returns the names to feed those inputs by."""
    graph, feed_names = model.graph, {}
    for info in graph.input:
        port = interface.inputs.get(info.name)
        if port and not port.containers and port.dtype in FOREIGN_TYPES and not port.has_default:
            info.name = feed_names[port.name] = f"{port.name} as float32"
            info.type.tensor_type.elem_type = TensorProto.FLOAT
            graph.node.insert(0, helper.make_node("Cast", [info.name], [port.name], to=port.dtype))
    for position, (info, port) in enumerate(zip(graph.output, interface.outputs, strict=True)):
        if not port.containers and port.dtype in FOREIGN_TYPES:
            info.name = f"{port.name} as float32 output {position}"
            info.type.tensor_type.elem_type = TensorProto.FLOAT
            graph.node.append(helper.make_node("Cast", [port.name], [info.name], to=TensorProto.FLOAT))
    return feed_names
