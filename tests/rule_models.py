"""Models made from the examples of `rule_examples`."""

import re
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from support import run
from wrapping import Move, wrap, wrap_feed

REFUSALS = (runtime.Fail, runtime.InvalidArgument, runtime.InvalidGraph, runtime.NotImplemented)
REFUSALS += (runtime.RuntimeException,)
SIZES = ("distinct", "cube", "units", "symbols")

_DISTINCT = (2, 4, 6, 8, 10, 12, 14)
_PREFERRED_TYPES = ("float", "int32", "uint32", "bool", "string")


class Operand(NamedTuple):
    is_constant: bool
    is_broadcast: bool
    kind: str
    axes: dict  # each letter with its size, or None

    @staticmethod
    def read(text):
        kind, _, axes = text.strip("=~").rpartition(":")
        sizes = {letter: int(size) if size else None for letter, size in re.findall(r"([a-z])(\d*)", axes)}
        return Operand(text.startswith("="), text.endswith("~"), kind, sizes)


@cache
def _runtime_schemas():
    return {f"{schema.domain}::{schema.name}": schema for schema in runtime.get_all_operator_schema()}


def schema_of(op, opset):
    return _runtime_schemas()[op] if "::" in op else onnx.defs.get_schema(op, opset)


def applies(op, example, opset):
    schema = schema_of(op, opset)
    names = {*schema.attributes, *(formal.name for formal in schema.inputs)}
    return opset in example.opsets and names >= example.parameters.keys()


def letters_of(example):
    return "".join(
        dict.fromkeys(letter for text in (*example.inputs, *example.outputs) for letter in Operand.read(text).axes)
    )


def splittable(example):
    """The letters that have no given size."""
    operands = [Operand.read(text) for text in example.inputs]
    given = {letter for operand in operands for letter, size in operand.axes.items() if size}
    return [letter for letter in letters_of(example) if letter not in given and any(letter in o.axes for o in operands)]


def _data(kind, allowed, shape, rng):
    kind = kind or next(name for name in _PREFERRED_TYPES if f"tensor({name})" in allowed)
    if kind in ("float", "scale", "wide"):
        low, high = {"float": (-2, 2), "scale": (0.5, 1.5), "wide": (200, 300)}[kind]
        return np.array(rng.uniform(low, high, shape), np.float32)
    if kind == "string":
        return rng.integers(0, 30, shape).astype(str).astype(object)
    if kind in ("index", "ties"):
        is_index = kind == "index" and "tensor(int64)" in allowed and len(allowed) <= 2
        return np.array(rng.integers(0, 3, shape), np.int64 if is_index else np.float32)
    return np.array(rng.integers(0, {"bool": 2, "zero": 1}.get(kind, 20), shape), "uint8" if kind == "zero" else kind)


class Instance:
    """One example at one opset and one set of sizes, to be wrapped in the moves of `layout`."""

    def __init__(self, op, example, opset, layout, sizes, is_computed, rng):
        self.layout, self.operands, self.feed, self.constants = layout, {}, {}, {}
        open_letters = splittable(example)
        size_of = dict(zip(open_letters, rng.permutation(_DISTINCT[: len(open_letters)]).tolist(), strict=True))
        if sizes == "cube":
            size_of = dict.fromkeys(size_of, 4)
        elif sizes == "units":
            size_of |= dict.fromkeys(rng.permutation(open_letters)[: rng.integers(1, 3)], 1)
        static = {letter for text in example.inputs if text[0] == "=" for letter in Operand.read(text).axes}
        self.symbols = [letter for letter in open_letters if letter not in static] * (sizes == "symbols")
        if not layout.islower():  # the wrapping Reshapes have one -1
            self.symbols = [letter for letter in self.symbols if letter.upper() not in layout][:1]

        schema, pending, names = schema_of(op, opset), list(example.inputs), []
        attributes = {name: value for name, value in example.parameters.items() if name in schema.attributes}
        formals = list(schema.inputs)
        for formal in formals + formals[-1:] * len(pending):
            names.append(name := f"in{len(names)}")
            if formal.name in example.parameters and len(names) <= len(formals):
                (self.feed if is_computed else self.constants)[name] = np.asarray(example.parameters[formal.name])
            elif not pending:
                names[-1] = ""
            else:
                operand = self.operands[name] = Operand.read(pending.pop(0))
                shape = [size or size_of[letter] for letter, size in operand.axes.items()]
                data = _data(operand.kind, formal.types, shape, rng)
                if operand.is_broadcast:
                    data = self._aligned(name, data, Operand.read(example.outputs[0]))
                (self.constants if operand.is_constant and not is_computed else self.feed)[name] = data
        while names and not names[-1]:
            names.pop()
        results = [f"out{index}" for index in range(len(example.outputs))]
        self.operands |= dict(zip(results, map(Operand.read, example.outputs), strict=True))
        domain, _, name = op.rpartition("::")
        attributes = {name: np.asarray(value).tolist() for name, value in attributes.items()}
        self.node = helper.make_node(name, names, results, domain=domain, **attributes)
        self.opsets = [helper.make_opsetid("", opset), *[helper.make_opsetid(domain, 1)] * bool(domain)]

    def _aligned(self, name, data, result):
        """An operand that is broadcast gets axes of size 1 for the letters that it lacks, except for leading ones."""
        operand, letters = self.operands[name], list(result.axes)
        sizes = dict(zip(operand.axes, data.shape, strict=True))
        letters = letters[min(map(letters.index, sizes)) :]
        self.operands[name] = operand._replace(axes={letter: operand.axes.get(letter, 1) for letter in letters})
        return data.reshape([sizes.get(letter, 1) for letter in letters])

    def bare(self):
        inputs = [self._declared(name, data) for name, data in self.feed.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.node.output]
        constants = [numpy_helper.from_array(data, name) for name, data in self.constants.items()]
        graph = helper.make_graph([self.node], "example", inputs, outputs, constants)
        return helper.make_model(graph, opset_imports=self.opsets, ir_version=10)

    def wrapped(self):
        """The model between its moves, and data for it. Raises one of `REFUSALS` if onnxruntime does not run it."""
        model = self.bare()
        results = dict(zip(self.node.output, run(model, self.feed), strict=True))
        for value, data in zip(model.graph.output, results.values(), strict=True):
            value.type.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(data.dtype), None))
        tensors = {name: data for name, data in (self.feed | results).items() if name in self.operands}
        moves = {name: move for name, data in tensors.items() if (move := self._move(name, data.shape))}
        return wrap(model, moves), wrap_feed(self.feed, moves)

    def _dims(self, name, shape, symbol):
        axes = self.operands[name].axes if name in self.operands else dict.fromkeys(range(len(shape)))
        is_symbol = [letter in self.symbols and not given for letter, given in axes.items()]
        return [symbol(letter) if flag else size for letter, size, flag in zip(axes, shape, is_symbol, strict=True)]

    def _declared(self, name, data):
        dtype = helper.np_dtype_to_tensor_dtype(data.dtype)
        return helper.make_tensor_value_info(name, dtype, self._dims(name, data.shape, str.upper))

    def _move(self, name, shape):
        inner, factors = self._dims(name, shape, lambda _: -1), {}
        for letter, size in zip(self.operands[name].axes, inner, strict=True):
            is_split = letter.upper() in self.layout and size % 2 == 0
            factors |= {letter: size // 2, letter.upper(): 2} if is_split else {letter: size}
        order = sorted(factors, key=self.layout.index)
        perm = tuple(map(list(factors).index, order))
        if len(factors) == len(shape):
            return Move(perm) if order != list(factors) else None
        outer = [factors[letter] for letter in order]
        at = next(at for at, letter in enumerate(order) if letter.isupper())
        if order[at + 1 : at + 2] == [order[at].lower()]:  # a shuffle within one axis
            outer[at : at + 2] = [outer[at] * outer[at + 1]]
        return Move(perm, tuple(inner), tuple(factors.values()), tuple(outer))
