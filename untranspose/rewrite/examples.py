"""The small graphs that rules carry as examples, in a short form of ONNX's text syntax:

    opset 20; float[N,3,H,W] x, weight[4,3,1,1] w: c = Conv(x, w)  y = Mul(c, 0.5)

Inputs come before the colon, and `y` is the output. A `weight` is a constant of seeded floats, and a `positive` one has
no values below 0.5. Among a node's inputs, `0.5` is a float, `2` an int64 and `[0, 1]` a vector of either. The opset is
18 unless it is given.
"""

from __future__ import annotations

import re
from ast import literal_eval

import numpy as np
import onnx

from untranspose.ir.tensor import Array

_FORM = re.compile(r"\s*(?:opset (\d+);)?(.*?):(.*)", re.DOTALL)
_DECLARATION = re.compile(r"(\w+)(\[[^\]]*\])? (\w+)")
_OPERANDS = re.compile(r"\(([^()]*)\)")
_LITERAL = re.compile(r"\[[^\]]*\]|(?<![\w.])-?\d[\d.]*(?:e-?\d+)?")


def example_model(text: str) -> onnx.ModelProto:
    form = _FORM.fullmatch(text)
    if form is None:
        raise ValueError(f"an example is its inputs, a colon and its nodes, not {text!r}")
    rng, inputs, constants = np.random.default_rng(0), [], dict[str, Array]()
    for kind, shape, name in _DECLARATION.findall(form[2]):
        if kind in ("weight", "positive"):
            data = rng.standard_normal(literal_eval(shape or "[]"))
            constants[name] = np.asarray(data if kind == "weight" else abs(data) + 0.5, np.float32)
        else:
            inputs.append(f"{kind}{shape} {name}")

    def name_of(literal: re.Match[str]) -> str:
        name, array = f"literal{len(constants)}", np.array(literal_eval(literal[0]))
        constants[name] = array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64)
        return name

    nodes = _OPERANDS.sub(lambda operands: _LITERAL.sub(name_of, operands[0]), form[3])
    header = f'<ir_version: 10, opset_import: ["" : {form[1] or 18}]>'
    model = onnx.parser.parse_model(f"{header} example ({', '.join(inputs)}) => (y) {{ {nodes} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(data, name) for name, data in constants.items())
    return model
