"""Puts small graphs through Qualcomm's compiler, and prints what it makes of them beside what `npu` assumes.

It needs the extra `qnn` and no device. Name `operators`, `ranks`, `costs` or `rules` to run only those parts.
"""

from __future__ import annotations

import sys

import onnx

import untranspose
from untranspose import ir
from untranspose.ops.traits import REDUCTIONS, names
from untranspose.passes import available_passes
from untranspose.rewrite.examples import example_model
from untranspose.runtime import RunError
from untranspose.runtime.qnn import Estimate, is_installed
from untranspose.targets import TARGETS
from untranspose.tune.compiler import estimate_of

NPU = TARGETS["npu"]
SIZE, MOST_CYCLES = 16, 1.1  # for the rules' examples
FIRST, LAST = "Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>"  # where they put the channels

UNARY = names(
    """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Exp Floor Gelu HardSigmoid HardSwish Hardmax IsInf
    LeakyRelu Log LogSoftmax Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softmax Softplus Softsign
    Sqrt Tan Tanh ThresholdedRelu Transpose Trilu"""
)
BINARY = names("Add Div Equal Greater MatMul Max Min Mul Pow Sub")
# The graph for each operator, on inputs x and z of any rank whose last two sizes are 4.
OPERATORS = {
    **{op: f"y = {op}(x)" for op in UNARY},
    **{op: f"y = {op}(x, z)" for op in BINARY},
    **{op: f"y = {op}(x, [-1])" for op in REDUCTIONS},
    "Clip": "y = Clip(x, 0.0, 6.0)",
    "Concat": "y = Concat<axis=-1>(x, z)",
    "Gather": "y = Gather<axis=1>(x, [1, 0])",
    "LayerNormalization": "y = LayerNormalization(x, w, w)",
    "Mod": "y = Mod<fmod=1>(x, z)",
    "PRelu": "y = PRelu(x, w)",
    "Reshape": "y = Reshape(x, [-1, 4])",
    "Slice": "y = Slice(x, [1], [3], [-1])",
    "Split": "a, y = Split<axis=-1, num_outputs=2>(x)",
}

_DENSE = """weight[32] s, weight[32,128] w, weight[128] b, weight[128,32] u: n = LayerNormalization(x, s, s)
    p = MatMul(n, w)  q = Add(p, b)  g = Gelu(q)  t = MatMul(g, u)  y = Add(t, x)"""
_BETWEEN = "float[1,48,32,32] x, weight[48,48,3,3] w, weight[48] s: a = Conv(x, w) {}  y = Conv(b, w)"
_STEM = "float[1,3,224,224] x, weight[64,{}] w: {}  y = " + LAST + "(c)"
_HEADS = "float[1,256,96] x, weight[96,96] w, weight[4,96,24] u: "
# What `npu` decides by each pair, the form that it writes, and the form that it does not.
PAIRS = [
    (
        "channels_last: Transposes next to a Conv are free",
        _BETWEEN.format(f"l = {LAST}(a)  t = Tanh(l)  b = {FIRST}(t)"),
        _BETWEEN.format("b = Tanh(a)"),
    ),
    (
        "move-channels-last: a channel shuffle",
        _BETWEEN.format(
            f"""l = {LAST}(a)  r = Reshape(l, [1, 30, 30, 2, 24])  t = Transpose<perm=[0,1,2,4,3]>(r)
            m = Reshape(t, [1, 30, 30, 48])  b = {FIRST}(m)"""
        ),
        _BETWEEN.format(
            "r = Reshape(a, [2, 24, 900])  t = Transpose<perm=[1,0,2]>(r)  b = Reshape(t, [1, 48, 30, 30])"
        ),
    ),
    (
        "layer-norm-as-arithmetic = false",
        _BETWEEN.format(f"l = {LAST}(a)  n = LayerNormalization(l, s, s)  b = {FIRST}(n)"),
        _BETWEEN.format(
            """m = ReduceMean(a, [1])  c = Sub(a, m)  q = Mul(c, c)  v = ReduceMean(q, [1])  e = Add(v, 0.1)
            d = Sqrt(e)  b = Div(c, d)"""
        ),
    ),
    (
        "per-head-matmul = false",
        _HEADS + "p = MatMul(x, w)  r = Reshape(p, [1, 256, 4, 24])  y = Transpose<perm=[0,2,1,3]>(r)",
        _HEADS + "r = Unsqueeze(x, [1])  y = MatMul(r, u)",
    ),
    ("fold-rows", f"float[1,56,56,32] x, {_DENSE}", f"float[1,3136,32] x, {_DENSE}"),
    (
        "fill-tiles: a 7x7 stem",
        _STEM.format("12,4,4", "b = SpaceToDepth<blocksize=2>(x)  c = Conv<pads=[2,2,1,1]>(b, w)"),
        _STEM.format("3,7,7", "c = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w)"),
    ),
]


def compiled(text: str) -> Estimate | None:
    return estimated(example_model(f"opset 20; {text}"))


def estimated(model: onnx.ModelProto) -> Estimate | None:
    try:
        return estimate_of(ir.load(onnx.shape_inference.infer_shapes(model)), limit=120)
    except RunError:
        return None


def is_taken(op: str, rank: int) -> bool:
    shape = ",".join(map(str, [1, *[2] * (rank - 3), 4, 4]))
    estimate = compiled(f"float[{shape}] x, float[{shape}] z, weight[4] w: {OPERATORS[op]}")
    return estimate is not None and not estimate.nodes_on_cpu


def operators() -> None:
    lacking = {op for op in sorted(OPERATORS) if not is_taken(op, 4)}
    print(f"Left to the CPU: {' '.join(sorted(lacking))}")
    print(f"  of which `lacks` does not have: {' '.join(sorted(lacking - NPU.lacks)) or 'none'}")
    print(f"  taken, but in `lacks`: {' '.join(sorted(NPU.lacks.intersection(OPERATORS) - lacking)) or 'none'}")


def ranks() -> None:
    print(f"{'highest rank':24}{'measured':>10}{'npu':>6}")
    for op in sorted(OPERATORS.keys() - NPU.lacks):
        rank = next((rank - 1 for rank in (5, 6) if not is_taken(op, rank)), 6)
        print(f"{op:24}{rank:10}{NPU.rank_of(op):6}", flush=True)


def costs() -> None:
    print(f"{'thousands of cycles':54}{'written':>10}{'other':>10}")
    for name, *texts in PAIRS:
        print_cycles(name, *map(compiled, texts))


def rules() -> None:
    """Lists the rules whose example gets worse under `npu`, each with the operators that are then on the CPU."""
    print(f"{'thousands of cycles':54}{'before':>10}{'after':>10}")
    count = 0
    for rule in (rule for kind in available_passes().values() for rule in kind.rules):
        for example in map(pinned, rule.examples):
            result = untranspose.optimize(example, target="npu", verify=False)
            if any(rule.name in step.rules for step in result.report.steps):
                count += 1
                before, after = estimated(example), estimated(result.model)
                if is_worse(after, before, result.model):
                    print_cycles(" ".join([rule.name, *(after.cpu_operators if after else ())]), before, after)
                break
    print(f"{count} rules fired.")


def pinned(text: str) -> onnx.ModelProto:
    """An example with a batch of 1, and with its other free sizes at `SIZE`."""
    model = example_model(text)
    for dim in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim if dim.dim_param):
        dim.dim_value = 1 if dim.dim_param == "N" else SIZE
    return onnx.shape_inference.infer_shapes(model)


def is_worse(after: Estimate | None, before: Estimate | None, result: onnx.ModelProto) -> bool:
    if before is None or after is None:  # the compiler also writes nothing for a result that computes nothing
        return before is not None and any(node.op_type not in ("Constant", "Identity") for node in result.graph.node)
    is_slower = before.is_complete and (not after.is_complete or after.cycles > MOST_CYCLES * before.cycles)
    return is_slower or after.nodes_on_cpu > before.nodes_on_cpu


def print_cycles(name: str, *estimates: Estimate | None) -> None:
    cycles = (f"{'>' * (not each.is_complete)}{each.cycles / 1000:.1f}" if each else "fails" for each in estimates)
    print(f"{name:54}" + "".join(f"{text:>10}" for text in cycles), flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (operators, ranks, costs, rules)}
    if not is_installed() or not parts.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
