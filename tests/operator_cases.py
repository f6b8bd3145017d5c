"""Puts onnx's own test cases of operators through `--opset`. Run this file to try all, or name some: `resize`."""

import sys
import warnings
from collections import Counter
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

import numpy as np
import onnx
from onnx import TensorProto, defs, numpy_helper
from onnx.backend.test.case import node as node_cases
from onnx.reference import ReferenceEvaluator

import untranspose
from untranspose.ops.history import changes_at

from support import nodes, run
from versions import runs_opset

FAMILIES = sorted(module.name for module in iter_modules(node_cases.__path__) if not module.ispkg)
# The opsets in which onnx's evaluator departs from the standard.
MISJUDGED = {
    "AveragePool": range(7),  # it counts the padding
    "BatchNormalization": range(9, 14),  # it trains
    "DequantizeLinear": range(19),  # it has none
    **dict.fromkeys(["Hardmax", "LogSoftmax", "Softmax"], range(13)),  # it takes the meaning of the newest version
    "Resize": range(11),  # the same
    "RoiAlign": range(16),  # the same
}


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def opset_of(model):
    return next((entry.version for entry in model.opset_import if not entry.domain), None)


def at_opset(model, opset):
    """The same nodes under another opset, where they may mean something else."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    next(entry for entry in copy.opset_import if not entry.domain).version = opset
    return copy


def with_constants(model, feed):
    """The inputs after the first as weights, which is how exporters give axes, scales and the like."""
    copy, feed = at_opset(model, opset_of(model)), dict(feed)
    copy.ir_version = max(copy.ir_version, 4)
    for info in copy.graph.input[1:]:
        if info.type.HasField("tensor_type"):
            copy.graph.initializer.append(numpy_helper.from_array(np.asarray(feed.pop(info.name)), info.name))
            copy.graph.input.remove(info)
    return copy, feed


def borders(model):
    """The opsets on both sides of each change to one of the model's operators."""
    ops = {node.op_type for node in nodes(model.graph)}
    changes = [version for version in range(2, defs.onnx_opset_version() + 1) for op in ops if changes_at(op, version)]
    return sorted({side for version in changes for side in (version - 1, version)})


def by_reference(model, feed):
    return ReferenceEvaluator(model).run(None, feed)


def answer(judge, model, feed):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return judge(model, feed)
    except Exception as error:  # neither judge has a narrower base for its errors
        return error


def is_same(old, new):
    if isinstance(old, list):
        return isinstance(new, list) and len(old) == len(new) and all(map(is_same, old, new))
    if not isinstance(old, np.ndarray | np.generic) or not isinstance(new, np.ndarray | np.generic):
        return old is new
    if old.shape != new.shape or old.dtype.kind in "OSU":
        return np.array_equal(old, new)
    tolerance = 1e-4 if old.itemsize > 2 else 2e-2 if old.itemsize == 2 and old.dtype.kind not in "iu" else 0
    wide = [np.asarray(each).astype(np.complex128) for each in (old, new)]
    return old.dtype == new.dtype and np.allclose(*wide, rtol=tolerance, atol=tolerance, equal_nan=True)


def judges_of(model):
    opset = opset_of(model)
    is_misjudged = any(opset in MISJUDGED.get(node.op_type, ()) for node in nodes(model.graph))
    return {*[by_reference] * (not is_misjudged), *[run] * runs_opset(opset)}


def convert(model, feed, opset, passes="remove-dead"):
    """ "refused", "converted", or what is wrong with the result."""
    try:
        result = untranspose.optimize(model, opset=opset, verify=False, passes=passes).model
    except untranspose.BadInputError:
        return "refused"
    if not is_valid(result):
        return "fails the full checker"
    for judge in sorted(judges_of(model) & judges_of(result), key=lambda judge: judge.__name__):
        expected = answer(judge, model, feed)
        if not isinstance(expected, Exception) and is_same(expected, answer(judge, model, feed)):  # and not random
            actual = answer(judge, result, feed)
            if not is_same(expected, actual):
                return f"differs in {judge.__name__}: {actual if isinstance(actual, Exception) else 'values'}"
    return "converted"


def conversions(case):
    """Each valid variant of a case with each opset to take it to: one border up or down, and to either end."""
    model, inputs = case.model, case.data_sets[0][0]
    arrays = [numpy_helper.to_array(each) if isinstance(each, TensorProto) else each for each in inputs]
    arrays = [np.asarray(each) if isinstance(each, np.generic) else each for each in arrays]
    feed, own = dict(zip((info.name for info in model.graph.input), arrays, strict=True)), opset_of(model)
    sides = borders(model) if own else []
    for variant, given in [(model, feed), *[with_constants(model, feed)] * (len(feed) > 1)] if sides else ():
        for old in sorted({own, *(sides if len(model.graph.node) == 1 else ())}):
            if is_valid(start := at_opset(variant, old)):
                lower, higher = [side for side in sides if 11 <= side < old], [side for side in sides if side > old]
                targets = {*lower[-1:], *higher[:1], *higher[-1:], *([11, 13, *lower] if old == own else [])}
                yield from ((start, given, new) for new in sorted(targets - {old}))


@cache
def cases_of(family):
    """onnx makes the cases of one of its modules as that is imported."""
    known = len(node_cases._NodeTestCases)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import_module(f"{node_cases.__name__}.{family}")
    return node_cases._NodeTestCases[known:]


if __name__ == "__main__":
    outcomes = Counter()
    for case in (case for family in sys.argv[1:] or FAMILIES for case in cases_of(family)):
        for model, feed, opset in conversions(case):
            outcome = convert(model, feed, opset)
            outcomes[outcome.partition(":")[0]] += 1
            if outcome not in ("refused", "converted"):
                print(f"{case.name} from {opset_of(model)} to {opset}: {outcome}", flush=True)
    print(dict(outcomes))
