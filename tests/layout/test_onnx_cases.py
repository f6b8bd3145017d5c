"""ONNX's own operator cases, between Transposes. `UNTRANSPOSE_ALL_CASES=1 pytest -s` runs all and prints counts."""

import os
import warnings
from collections import Counter
from itertools import groupby

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

import untranspose
from untranspose.layout.rules import NEWEST_OPSET, OLDEST_OPSET

from support import run
from wrapping import Move, moves_in, wrap, wrap_feed

EVERY_CASE = bool(os.environ.get("UNTRANSPOSE_ALL_CASES"))
PER_OPERATOR = 4  # otherwise
REFUSALS = (runtime.Fail, runtime.InvalidArgument, runtime.InvalidGraph, runtime.NotImplemented, RuntimeError)
REFUSALS += (runtime.RuntimeException,)
PERMS = {
    "rotated": lambda rank: (0, *range(2, rank), 1) if rank > 2 else (1, 0),
    "reversed": lambda rank: tuple(reversed(range(rank))),
}


def as_data(item):
    return numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


def is_plain(data):
    """Whether onnxruntime takes and gives it as a numpy array."""
    return isinstance(data, np.ndarray | np.generic) and data.dtype.isbuiltin == 1


class Case:
    """A model with data. The inputs of the first rank above 1 are turned, and the others are its parameters."""

    def __init__(self, case):
        inputs, outputs = ([as_data(item) for item in side] for side in case.data_sets[0])
        self.name, self.model, self.rtol, self.atol = case.name, case.model, case.rtol, case.atol
        self.is_expanded = "_expanded" in case.name
        self.operator = "expanded" if self.is_expanded else case.model.graph.node[-1].op_type
        self.feed = {value.name: data for value, data in zip(case.model.graph.input, inputs, strict=False)}
        self.expected = {value.name: data for value, data in zip(case.model.graph.output, outputs, strict=True)}
        self.is_usable = all(map(is_plain, (*inputs, *outputs)))
        ranks = [data.ndim for data in (*inputs, *outputs) if is_plain(data) and data.ndim >= 2]
        self.rank = ranks[0] if ranks else 0
        self.opset = next((entry.version for entry in case.model.opset_import if not entry.domain), OLDEST_OPSET)

    def wrapped(self, perm, has_constants):
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        feed = {name: np.asarray(data) for name, data in self.feed.items()}
        moves = {name: Move(PERMS[perm](self.rank)) for name, data in feed.items() if data.ndim == self.rank}
        if has_constants:
            model.ir_version = max(model.ir_version, 4)
            for value in [value for value in model.graph.input if value.name in feed.keys() - moves.keys()]:
                model.graph.initializer.append(numpy_helper.from_array(feed.pop(value.name), value.name))
                model.graph.input.remove(value)
        moves |= {name: Move(PERMS[perm](data.ndim)) for name, data in self.expected.items() if data.ndim >= 2}
        expected = [moves[name].apply(data) if name in moves else data for name, data in self.expected.items()]
        return wrap(model, moves), wrap_feed(feed, moves), expected

    def matches(self, results, expected):
        def is_close(actual, wanted):
            if actual.shape != wanted.shape or wanted.dtype.kind != "f":
                return np.array_equal(actual, wanted)
            return np.allclose(actual, wanted, self.rtol, self.atol, equal_nan=True)

        return all(is_close(actual, np.asarray(wanted)) for actual, wanted in zip(results, expected, strict=True))


def chosen_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = [Case(case) for case in collect_testcases(None)]
    cases = [case for case in cases if case.is_usable and case.rank and case.opset <= NEWEST_OPSET]
    cases.sort(key=lambda case: (case.operator, case.name))
    for operator, group in groupby(cases, lambda case: case.operator):
        alike, count = list(group), PER_OPERATOR * (10 if operator == "expanded" else 1)
        yield from alike if EVERY_CASE else alike[:: -(-len(alike) // count)]


def variants():
    for index, case in enumerate(chosen_cases()):
        has_parameters = any(np.ndim(data) != case.rank for data in case.feed.values())
        for has_constants in (False, True)[: 1 + has_parameters]:
            for perm in list(PERMS)[: 1 + (case.rank > 2)] if EVERY_CASE else [list(PERMS)[index % 2]]:
                yield case, perm, has_constants


def optimized_by_onnxruntime(model, path):
    """Its level `basic` holds the Transpose optimizer, and hides no Transpose within a fused operator."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    try:
        ort.InferenceSession(model.SerializeToString(), options)
    except REFUSALS:
        return model
    return onnx.load(path)


def attempt(model, feed, optimized=False):
    try:
        return run(model, feed, optimized)
    except REFUSALS:
        return None


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    path, counts, faults = tmp_path_factory.mktemp("cases") / "optimized.onnx", Counter(), []
    for case, perm, has_constants in variants():
        model, feed, expected = case.wrapped(perm, has_constants)
        before = attempt(model, feed)
        if before is None or not case.matches(before, expected):
            counts["not run right by onnxruntime"] += 1
            continue
        label = f"{case.name}, {perm}, parameters as {'constants' if has_constants else 'inputs'}"
        try:
            result = untranspose.optimize(model, verify=False).model
            assert case.matches(run(result, feed), expected), "results differ"
            assert attempt(result, feed, True) is not None or attempt(model, feed, True) is None, "no longer optimizes"
        except Exception as error:
            faults.append(f"{label}: {error!r}")
            continue
        ours, theirs = not moves_in(result), not moves_in(optimized_by_onnxruntime(model, path))
        counts.update(right=1, ours=ours, theirs=theirs)
        if theirs and not ours:
            counts["theirs alone"] += 1
            print("only onnxruntime clears", label)
    print(dict(counts))
    return counts, faults


def test_what_onnxruntime_gets_right_stays_right(outcome):
    counts, faults = outcome
    assert not faults, "\n".join(faults)
    assert counts["right"] > 400


def test_more_cases_lose_every_transpose_than_under_onnxruntime(outcome):
    counts, _ = outcome
    assert counts["ours"] > counts["theirs"] > 100
