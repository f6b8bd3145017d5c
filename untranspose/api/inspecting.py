"""`untranspose inspect`: what a model holds. Nothing is rewritten or run, and external weights stay on disk."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from onnx import TensorProto, TypeProto

from untranspose import ir
from untranspose.api.destinations import check_destinations, write_json
from untranspose.choose.cost import total_work
from untranspose.interface.lookup import fed_inputs
from untranspose.ir.save import weights_of
from untranspose.options import File
from untranspose.passes.canonicalize.inline_functions import inlined
from untranspose.shapes import infer_shapes, nominal_sizes

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Port:
    """An input or an output, as the file declares it."""

    name: str
    type: str
    shape: Sequence[int | str] | None  # a size without a name is "?"


@dataclass(frozen=True)
class Inspection:
    """Its fields are those of `--json`. A subgraph counts once, and a call of a local function as its body."""

    source: str
    producer: str
    ir_version: int
    opsets: Mapping[str, int]
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    operators: Mapping[str, int]  # without Constant
    parameters: Mapping[str, int]  # the elements of all constants, by type
    file_size: int
    sizes: Mapping[str, int]  # at which the work is estimated
    multiply_adds: int
    bytes_touched: int


def inspect(sources: Sequence[str], json: File | None = None) -> list[Inspection]:
    check_destinations(sources, json=json)
    found = list(map(_inspect, sources))
    if json is not None:
        write_json(json, {"format_version": FORMAT_VERSION, "models": list(map(asdict, found))})
    return found


def _inspect(source: str) -> Inspection:
    model = ir.load(source, checks_sums=False)
    infer_shapes(flat := inlined(model))
    work = total_work(flat, sizes := nominal_sizes(model))
    parameters = Counter[str]()
    for tensor in weights_of(model):
        parameters[_type_name(tensor.dtype)] += tensor.size
    return Inspection(
        source=source,
        producer=f"{model.proto.producer_name!s} {model.proto.producer_version!s}".strip(),
        ir_version=model.ir_version,
        opsets={domain or "ai.onnx": version for domain, version in model.opsets.items()},
        inputs=list(map(_port, fed_inputs(model))),
        outputs=list(map(_port, model.graph.outputs)),
        operators=dict(Counter(node.op for node in flat.graph.walk() if node.op != "Constant").most_common()),
        parameters=dict(parameters.most_common()),
        file_size=ir.size_on_disk(source),
        sizes=sizes,
        multiply_adds=work.multiply_adds,
        bytes_touched=work.bytes,
    )


def _port(value: ir.Value) -> Port:
    declared = value.declared.type if value.declared else TypeProto()
    if (kind := declared.WhichOneof("value") or "tensor_type") != "tensor_type":
        return Port(value.name, kind.removesuffix("_type"), None)
    tensor = declared.tensor_type
    shape = [dim.dim_value if dim.HasField("dim_value") else str(dim.dim_param) or "?" for dim in tensor.shape.dim]
    return Port(value.name, _type_name(tensor.elem_type), shape if tensor.HasField("shape") else None)


def _type_name(dtype: int) -> str:
    return TensorProto.DataType.Name(dtype).lower() if dtype in TensorProto.DataType.values() else str(dtype)
