"""The patterns that runtimes turn into one kernel, which a move must not cut."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import TensorProto

from untranspose.ir import Model, Node, Value
from untranspose.layout.memory.views import MEASURES, VIEWS
from untranspose.layout.rules import ELEMENTWISE

_ACTIVATIONS = (ELEMENTWISE | {"Clip", "BatchNormalization"}) - {"Cast"}
_FUSING = _ACTIVATIONS | {"Conv", "ConvTranspose", "Gemm", "MatMul", "LayerNormalization"}
_AROUND_SOFTMAX = frozenset({"Add", "Cast", "Div", "Mul", "Where"})
_AFFINE = frozenset({"Add", "BatchNormalization", "Div", "Mul", "Sub"})
_LONGEST = 8  # nodes in a row within one pattern


def _plain(node: Node) -> str:
    return node.op.removeprefix("com.microsoft::")


def _variable_inputs(node: Node) -> list[Value]:
    return [value for value in node.inputs if value is not None and value.tensor is None]


def is_bonded(value: Value, reader: Node) -> bool:
    """Whether `reader` must stay directly behind the operator that makes `value`."""
    producer = value.producer
    if producer is None or producer.graph is not reader.graph or reader is reader.graph.sink:
        return False
    if producer.op == "DynamicQuantizeLinear":
        return reader.op in ("ConvInteger", "MatMulInteger")
    dequantizes, quantizes = _plain(producer) == "DequantizeLinear", _plain(reader) == "QuantizeLinear"
    if dequantizes or quantizes:
        return dequantizes != quantizes
    if len(value.uses) > 1 or reader.op not in _ACTIVATIONS or producer.op not in _FUSING:
        return False
    if value.shape != reader.output.shape:
        return False
    others = [other for other in _variable_inputs(reader) if other is not value]
    return not others or (len(others) == 1 and others[0] in _sources(value))  # x * f(x), as in Gelu and Swish


def _sources(value: Value) -> Iterator[Value]:
    """The values that `value` is an elementwise function of, each by itself."""
    for _ in range(_LONGEST):
        node = value.producer
        if node is None or node.op not in _ACTIVATIONS or len(inputs := _variable_inputs(node)) != 1:
            return
        yield (value := inputs[0])


def is_signed_pair(value: Value, reader: Node) -> bool:
    """On x86, onnxruntime fuses int8 units only where each QuantizeLinear leads straight to a DequantizeLinear."""
    ops = value.producer and value.producer.op, reader.op
    return value.dtype == TensorProto.INT8 and ops == ("QuantizeLinear", "DequantizeLinear")


def path_from_conv(node: Node) -> list[Node] | None:
    """If `node` scales or shifts a Conv's result by constants, which runtimes fold into it: the nodes on the way."""
    path: list[Node] = []
    while len(path) < _LONGEST and (node.op in VIEWS or node.op in _AFFINE):
        inputs = _variable_inputs(node)
        if not inputs or (node.op in _AFFINE and len(inputs) > 1) or len(inputs[0].uses) > 1 or not inputs[0].producer:
            return None
        path.append(node)
        node = inputs[0].producer
    return path if path and node.op == "Conv" else None


def attention_operands(model: Model) -> set[Value]:
    """The values that an attention pattern reads, directly or after scaling them."""
    read = [value for node, name in fused_patterns(model).items() if name == "attention" for value in node.inputs]
    scaled = (value.producer for value in filter(None, read))
    return set(
        filter(None, [*read, *(value for node in scaled if node and node.op in _AFFINE for value in node.inputs)])
    )


def fused_patterns(model: Model) -> dict[Node, str]:
    """The nodes of attention and of spelled-out normalizations over the last axis, with the name of their pattern."""
    found: dict[Node, str] = {}
    for node in model.graph.walk():
        if node.op == "Softmax":
            found |= dict.fromkeys(_attention(node), "attention")
        elif node.op == "ReduceMean":
            found |= dict.fromkeys(_normalization(node), "a layer normalization")
    return found


def _follow(node: Node, *steps: frozenset[str] | set[str]) -> list[Node]:
    """The nodes after `node`, as long as each is the only reader of the last and has one of the expected operators."""
    path: list[Node] = []
    for expected in steps:
        readers = (path[-1] if path else node).output.readers
        if len(readers) != 1 or readers[0].op not in expected:
            break
        path += readers
    return path


def _attention(softmax: Node) -> list[Node]:
    shape = softmax.output.shape
    if not shape or softmax.attributes.get("axis", -1) % len(shape) != len(shape) - 1:
        return []
    after = _follow(softmax, {"MatMul"}) or _follow(softmax, _AROUND_SOFTMAX, {"MatMul"})
    if not after or after[-1].op != "MatMul":
        return []
    paths = [[softmax]]
    for path in paths:
        for value in filter(None, path[-1].inputs):
            node = value.producer
            if node is not None and node.op == "MatMul":
                return [*path, node, *after]
            if node is not None and node.op in _AROUND_SOFTMAX and len(path) < _LONGEST // 2:
                paths.append([*path, node])
    return []


def _normalization(mean: Node) -> list[Node]:
    """From the mean of squares of LayerNormalization or RMSNormalization written as arithmetic."""
    square, shape, reduced = mean.operand().producer, mean.operand().shape, mean.output.shape
    if square is None or square.op != "Pow" or not shape or not reduced or len(shape) != len(reduced):
        return []
    kept = next((axis for axis, size in enumerate(shape) if size != reduced[axis]), len(shape))
    after = _follow(mean, {"Add"}, {"Sqrt"}, {"Div"}, {"Mul"}, {"Add"})
    if len(after) < 3 or any(size != 1 for size in reduced[kept:]):
        return []
    affine = [node for node in after[3:] if len(_variable_inputs(node)) == 1 or node is after[3]]
    centre = square.operand().producer
    centring = [centre, centre.operand(1).producer] if centre is not None and centre.op == "Sub" else []
    nodes = [
        *(node for node in centring if node and node.op in ("Sub", "ReduceMean")),
        square,
        mean,
        *after[:3],
        *affine,
    ]
    # Before the operator existed, onnxruntime cancels Transposes around the pattern first and then no longer finds it.
    around = [nodes[0].operand().producer, *nodes[-1].output.readers]
    is_wrapped = all(node is not None and node.op == "Transpose" for node in around)
    return [] if is_wrapped and mean.graph.model.opset < 17 else nodes


def feeding_quantizers(model: Model) -> set[Node]:
    """The nodes whose results are rounded to steps later on, where the last bit of a sum can change a whole step."""
    pending = [node for node in model.graph.walk() if "Quantize" in node.op or node.op == "Round"]
    found = set(pending)
    while pending:
        node = pending.pop()
        if node.op in MEASURES:
            continue
        sources = [value.producer or value.graph.owner for value in filter(None, node.inputs)]
        for source in filter(None, (*sources, *(graph.sink for graph in node.subgraphs))):
            if source not in found:
                found.add(source)
                pending.append(source)
    return found
