"""The nodes that passes leave as they are spelled, because a tool further on fuses them in that spelling alone.

onnxruntime's transformers optimizer finds attention, embeddings and rotations by the operators on paths towards the
inputs. The paths here are those that it accepts, so a block is kept only if it would be fused. The rest may change.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from untranspose.ir import Model, Node, Value, analysis
from untranspose.ops.schemas import schema_of
from untranspose.rewrite.idioms.activations import GELU, SIXTH_OF_CLIP
from untranspose.rewrite.idioms.normalizations import fusable_normalizations
from untranspose.rewrite.patterns import is_close, number_in, occurrences
from untranspose.targets import Target

Path = list[Node]

_PROJECTION = "Transpose Reshape Add MatMul"
_MEASURED_SCALE = "Sqrt Div Sqrt Cast Slice Shape"  # the optimizer wants this chain; it would fold a constant
_ADDED_MASKS = (
    "Mul Sub Cast Unsqueeze Unsqueeze",
    "Mul Sub Unsqueeze Unsqueeze",
    "Where Cast Sub Expand Unsqueeze Unsqueeze",
    "Where Cast Sub Cast Expand Unsqueeze Unsqueeze",
    "Where Expand And Reshape Reshape Gather Flatten",
    "Where Expand GreaterOrEqual Unsqueeze Unsqueeze Unsqueeze Range Gather Shape",
)
_CHOOSING_MASKS = ("Cast Expand Reshape Equal", "Expand Reshape Equal", "Equal Unsqueeze Unsqueeze")
_WINDOW = "Slice Slice Unsqueeze Sub Squeeze Slice Shape"  # of GPT-2's constant triangle
_CAUSAL_MASKS = (f"Mul Sub {_WINDOW}", f"Cast {_WINDOW}", _WINDOW, "Slice Slice Unsqueeze Squeeze Slice Shape")
_POSITIONS = ("Slice Unsqueeze Gather Shape", "Expand Unsqueeze Range Gather Shape")
_HALF = "Unsqueeze Div Gather Shape"  # of the depth of a head
_CACHED_ANGLES = tuple(
    f"Unsqueeze Gather {squeezes} Slice Unsqueeze {length}"
    for squeezes in ("Squeeze Squeeze", "")
    for length in ("Gather Shape", "Add")
)


def kept_blocks(model: Model, target: Target) -> set[Node]:
    """The nodes of attention, embedding and rotary blocks, which keep their layout too."""
    kept = set(_blocks(model) if _stays_spelled("Attention", model, target) else ())
    return kept | _rotations(model) if _stays_spelled("RotaryEmbedding", model, target) else kept


def kept_nodes(model: Model, target: Target) -> set[Node]:
    """The nodes of `kept_blocks`, and those of each spelled-out Gelu and layer normalization."""
    kept = kept_blocks(model, target)
    if _stays_spelled("LayerNormalization", model, target):
        kept.update(node for m in fusable_normalizations(model) if m.get("centred") for node in m.nodes)
    if "HardSigmoid" in target.slow_operators and _stays_spelled("HardSwish", model, target):
        kept.update(node for m in occurrences(model, SIXTH_OF_CLIP) if m.root.operand() is m["x"] for node in m.nodes)
    return kept | _gelus(model) if _stays_spelled("Gelu", model, target) else kept


@analysis
def _blocks(model: Model) -> set[Node]:
    kept: set[Node] = set()
    for node in model.graph.walk():
        if node.op == "Add" and (normalization := _normalization_of(node.output)):
            block = _bert_attention(node) or _gpt_attention(node) or _embedding(node)
            kept.update(block and [node, normalization, *block])
    return kept


@analysis
def _rotations(model: Model) -> set[Node]:
    return {each for node in model.graph.walk() if node.op == "Add" for each in _rotation(node)}


@analysis
def _gelus(model: Model) -> set[Node]:
    matches = occurrences(model, GELU, after=("Erf", "Tanh"))
    return {node for m in matches if is_close(m.number("gain"), 0.5, m["x"].dtype) for node in m.nodes}


def _stays_spelled(op: str, model: Model, target: Target) -> bool:
    """Whether the block for `op` is kept. It is not if the opset and the target have `op`, which then replaces it."""
    return "spellings" in target.keeps and (schema_of(op, model.opset) is None or op in target.lacks)


def _source(value: Value | None) -> Node | None:
    """The producer of a value, past the no-ops that the optimizer takes out first."""
    while value is not None and (node := value.producer) is not None:
        is_idle_cast = node.op == "Cast" and node.operand().dtype == value.dtype
        if not (node.op == "Identity" or is_idle_cast or (node.op == "Add" and number_in(node.input(1)) == 0)):
            return node
        value = node.operand()
    return None


def _paths(values: Sequence[Value | None], ops: Sequence[str]) -> Iterator[Path]:
    for node in map(_source, values):
        if node is not None and node.op == ops[0]:
            yield from ([node, *rest] for rest in _paths(node.inputs, ops[1:])) if ops[1:] else [[node]]


def _path(values: Sequence[Value | None], *spellings: str) -> Path:
    """The nodes of the first of these lists of operators that leads back from one of `values`. Empty if none does."""
    return next((path for ops in spellings for path in _paths(values, ops.split())), [])


def _normalization_of(value: Value) -> Node | None:
    """The LayerNormalization that reads a value, or the first node of a spelled-out one."""
    return next((node for node in value.readers if node.op in ("LayerNormalization", "ReduceMean")), None)


def _bert_attention(residual: Node) -> Path:
    """Three projections of one value, as in BERT, DistilBERT and ViT."""
    if not (merged := _path(residual.inputs, "Add MatMul Reshape Transpose MatMul")):
        return []
    weights, values = merged[-1].inputs
    scores = _path(
        [weights],
        *(f"Softmax {ops} MatMul" for ops in ("Add Div", "Add Mul", "Where", "Add Where", "Div", "Add")),
    )
    if not scores:
        return []
    queries, keys = scores[-1].inputs
    spelling, scales = [node.op for node in scores[1:-1]], []
    if spelling == ["Add"]:  # PyTorch's scaled_dot_product_attention scales both operands
        both = [_path([each], f"Mul {_MEASURED_SCALE}", "Mul Sqrt") for each in (queries, keys)]
        if not all(both):
            return []
        scales, (queries, keys) = [*both[0], *both[1]], (path[0].operand() for path in both)
    masks = _CHOOSING_MASKS if "Where" in spelling else _ADDED_MASKS
    mask = _path([value for node in scores[1:-1] for value in node.inputs], *masks)
    projections = [
        _path([queries], _PROJECTION, f"Div {_PROJECTION}"),
        _path([keys], _PROJECTION, f"Transpose {_PROJECTION}"),
        _path([values], _PROJECTION),
    ]
    if not all(projections) or not (mask or spelling == ["Div"]):
        return []
    hidden, *others = {path[-1].operand() for path in projections}
    if others or len(hidden.shape or ()) != 3:
        return []
    normalization = _path([hidden], "LayerNormalization")
    return [*merged, *scores, *scales, *mask, *normalization, *(node for path in projections for node in path)]


def _gpt_attention(residual: Node) -> Path:
    """One projection that is split in three, with a causal mask and perhaps a cache, as in GPT-2."""
    if not (merged := _path(residual.inputs, "Reshape Gemm Reshape Reshape Transpose MatMul")):
        return []
    weights, values = merged[-1].inputs
    scores = _path([weights], *(f"Softmax {ops} Div MatMul" for ops in ("Sub Mul", "Where", "Add Where", "Add Mul")))
    masks = [value for node in scores[1:-2] for value in node.inputs]
    if not (causal := _path(masks, *_CAUSAL_MASKS)):
        return []
    spellings = [f"{cache} Transpose Reshape Split" for cache in ("", "Concat", "Transpose Concat")]
    heads = [_path([each], *spellings) for each in (*scores[-1].inputs, values)]
    if not all(heads) or not (projection := _path(heads[0][-1].inputs, "Reshape Gemm Reshape", "Add MatMul")):
        return []
    block = [*merged, *scores, *causal, *projection, *(node for path in heads for node in path)]
    for cache in [node for node in block if node.op == "Concat"]:
        block += _path(cache.inputs[:1], "Gather", "Transpose Gather", "Squeeze Split", "Transpose Squeeze Split")
        block += [node for node in cache.output.readers if node.op == "Unsqueeze"]
    padding = _path(masks, *(f"{ops} Reshape" for ops in _ADDED_MASKS[:2]), _ADDED_MASKS[1])
    return [*block, *padding, *_path(projection[-1].inputs, "LayerNormalization")]


def _embedding(total: Node) -> Path:
    """The sum of two or three rows of tables, for words, positions and segments."""
    inner = _path(total.inputs[:1], "Add")
    terms = [_source(value) for value in (*(inner[0].inputs if inner else total.inputs[:1]), total.input(1))]
    lookups = [node for node in terms if node is not None and node.op == "Gather"]
    if len(lookups) < len(terms):
        return []
    return [*inner, *lookups, *_path([node.input(1) for node in lookups], *_POSITIONS)]


def _rotation(total: Node) -> Path:
    """x * cos + rotate_half(x) * sin, where the half is measured on x, as TorchScript exports Llama's."""
    if not (second := _path(total.inputs[1:], "Mul Concat Neg Slice")):
        return []
    first = _path(second[1].inputs[1:], "Slice")
    straight = _path(total.inputs[:1], "Mul Transpose", "Mul Slice")
    halves = [_path(second[-1].inputs[1:2], _HALF), first and _path(first[0].inputs[2:3], _HALF)]
    if not straight or not all(halves) or any(_source(path[-1].operand()) is not straight[1] for path in halves):
        return []
    angles = [_angles(straight[0].input(1), "Cos"), _angles(second[0].input(1), "Sin")]
    if not all(angles):
        return []
    casts = [node for path in halves for node in _between(path[0].operand(), path[1])]  # kept, or they get folded
    return [total, *second, *first, *straight, *casts, *(node for path in (*halves, *angles) for node in path)]


def _between(value: Value, source: Node) -> Iterator[Node]:
    """The no-ops that `_source` passes on its way."""
    while (node := value.producer) is not None and node is not source:
        yield node
        value = node.operand()


def _angles(factor: Value | None, function: str) -> Path:
    """The way from the positions to their cosines or sines, which are looked up in a table or computed on the fly."""
    if path := _path([factor], *_CACHED_ANGLES):
        window = next(node for node in path if node.op == "Slice")
        table = _path(window.inputs[:1], "Constant")  # the optimizer accepts a Constant node, but no initializer
        lengths = [] if path[-1].op != "Add" else [_path([each], "Gather Shape") for each in path[-1].inputs]
        return table and [*path, *table, *_path(path[1].inputs[1:], "Reshape"), *chain(*lengths)]
    path = _path([factor], *(f"Unsqueeze {cast} Mul {function} Concat Transpose MatMul" for cast in ("", "Cast")))
    positions = path and _path(path[-1].inputs[1:], "Cast Unsqueeze", "Unsqueeze")
    return positions and [*path, *positions]
