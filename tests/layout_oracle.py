"""What must hold of any rewrite of a model, judged from outside with onnx and onnxruntime."""

import faulthandler
import json
import math
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort

from untranspose import ir
from untranspose.passes import Context, build_pipeline
from untranspose.shapes import infer_shapes, nominal_sizes
from untranspose.targets import load_target

from support import nodes

MOVERS = ("Transpose", "DepthToSpace", "SpaceToDepth")

_LOWERING = ("fill-tiles", "fold-rows", "limit-rank", "move-channels-last")


class Setup(NamedTuple):
    passes: str | None = None
    target: str = "portable"
    max_rank: int | None = None


DEFAULT = Setup()


class Run(NamedTuple):
    outputs: list
    bytes_moved: int
    rank: int  # the highest of any tensor
    transpose_rank: int
    is_empty: bool  # a Transpose was given no elements, and then any move elsewhere is more


def rewritten(proto, setup=DEFAULT):
    """The model after the passes, and their notes."""
    return _rewritten(proto, setup)[:2]


def _rewritten(proto, setup):
    """Also whether it was lowered for the target, which the loop of a second run would undo."""
    model, target = ir.load(proto), load_target(setup.target)
    infer_shapes(model)
    target = target.with_max_rank(setup.max_rank)
    context = Context(target, nominal_sizes(model, {}))
    steps = build_pipeline(setup.passes).run(model, context, [lambda step, model: step.changed and ir.check(model)])
    return ir.to_proto(model), context.notes, any(step.changed and step.name in _LOWERING for step in steps)


def _session(model, optimized=False, profile=None):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, profile
    return ort.InferenceSession(model.SerializeToString(), options)


def _attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:  # onnxruntime's errors have no common base
        return error


class CrashError(Exception):
    """A child process was ended by a signal."""


def in_child(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), faulthandler.disable) as child:
        try:
            return child.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise CrashError from None


def _try_all(model, feeds):
    for optimized in (False, True):
        session = _attempt(_session, model, optimized)
        for feed in feeds:
            _attempt(lambda feed=feed, session=session: session.run(None, feed))


def assert_sound_apart(before, feeds, setup=DEFAULT, rank=0):
    """`assert_sound` for a model that may crash onnxruntime. The result may only if the original does."""
    try:
        return in_child(assert_sound, before, feeds, setup, rank)
    except CrashError:
        assert isinstance(_attempt(in_child, _try_all, before, feeds), CrashError), "the result crashes onnxruntime"
        return None


def observe(model, feeds):
    """For each set of inputs, what onnxruntime's profiler saw, or the error."""
    with tempfile.TemporaryDirectory() as folder:
        session = _session(model, profile=f"{folder}/profile")
        results = [_attempt(session.run, None, feed) for feed in feeds]
        events = json.loads(Path(session.end_profiling()).read_text())
    kernels = [[]]
    for event in events:
        if event["name"] == "model_run":
            kernels.append([])
        elif "output_type_shape" in event["args"]:
            kernels[-1].append(event["args"])
    return [
        each if isinstance(each, Exception) else _run(each, seen) for each, seen in zip(results, kernels, strict=False)
    ]


def _run(outputs, kernels):
    ranks = [(k["op_name"], len(shape)) for k in kernels for each in k["output_type_shape"] for shape in each.values()]
    moved = [int(kernel["output_size"]) for kernel in kernels if kernel["op_name"] in MOVERS]
    highest = [max((rank for op, rank in ranks if wanted in (op, None)), default=0) for wanted in (None, "Transpose")]
    return Run(outputs, sum(moved), *highest, 0 in moved)


def assert_equal_outputs(expected, actual, slack=1):
    for old, new in zip(expected, actual, strict=True):
        assert (new.shape, new.dtype) == (old.shape, old.dtype), "shapes differ"
        if old.dtype.kind == "f":
            peak = np.abs(old[np.isfinite(old)]).max(initial=1)
            rtol, atol = (1e-2, 1e-2) if old.dtype == np.float16 else (1e-4 * slack, 1e-5 * slack)
            np.testing.assert_allclose(new, old, rtol=rtol, atol=atol * float(peak), err_msg="values differ")
        else:
            np.testing.assert_array_equal(new, old, err_msg="values differ")


def _shared_values(before, after):
    """Both models with the values of the main graph that they name alike as their outputs."""
    names = [[name for node in model.graph.node for name in node.output if name] for model in (before, after)]
    shared = [name for name in names[0] if name in names[1]]
    for model in (before, after):
        exposed = onnx.ModelProto()
        exposed.CopyFrom(model)
        listed = {value.name for value in model.graph.output}
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in shared if name not in listed)
        yield exposed


def _node_texts(model):
    return [(node.op_type, list(node.input), list(node.output)) for node in nodes(model.graph)]


def _failures_when_optimized(model, feeds, runs):
    """The runs that fail or go wrong with onnxruntime's optimizations on. Those may round to other steps."""
    session = _attempt(_session, model, True)
    is_rounded = any(node.op_type in ("QuantizeLinear", "Cast") for node in nodes(model.graph))

    def attempt(feed, run):
        outputs = session.run(None, feed)
        assert_equal_outputs(outputs if is_rounded else run.outputs, outputs, slack=10)

    return {index for index, pair in enumerate(zip(feeds, runs, strict=True)) if _attempt(attempt, *pair)}


def _interface(model):
    stored = {each.name for each in model.graph.initializer if model.ir_version < 4}
    return [each for each in model.graph.input if each.name not in stored], [each.name for each in model.graph.output]


def assert_sound(before, feeds, setup=DEFAULT, rank=0):
    """Check every promise on one model, whose highest `rank` may lie in a branch that no run takes.

    Returns the result, or None if onnxruntime does not take the original.
    """
    old_runs = _attempt(observe, before, feeds)
    if isinstance(old_runs, Exception):
        return None
    usable = [(feed, run) for feed, run in zip(feeds, old_runs, strict=True) if isinstance(run, Run)]
    if not usable:
        return None
    feeds, old_runs = zip(*usable, strict=True)
    after, notes, is_lowered = _rewritten(before, setup)
    onnx.checker.check_model(after, full_check=_attempt(onnx.checker.check_model, before, True) is None)
    assert not any("was stopped" in note for note in notes), "the loop did not converge"
    assert _interface(after) == _interface(before), "the interface changed"

    limit = load_target(setup.target).with_max_rank(setup.max_rank).rank_of("Transpose") or math.inf
    highest = max(5, rank, *(run.rank for run in old_runs), *(array.ndim for array in feeds[0].values()))
    may_split = any(run.transpose_rank > limit for run in old_runs) or setup.target in ("ort-cpu", "npu")
    for old, new in zip(old_runs, observe(after, feeds), strict=True):
        assert isinstance(new, Run), f"the result does not run: {new}"
        assert_equal_outputs(old.outputs, new.outputs)
        assert new.rank <= highest, "a rank grew"
        assert may_split or old.is_empty or new.bytes_moved <= old.bytes_moved, "more bytes are moved"
        assert setup.passes or new.transpose_rank <= limit or any("lowered" in note for note in notes), "above the cap"

    assert_equal_outputs(*(_session(model).run(None, feeds[0]) for model in _shared_values(before, after)))

    failures = _failures_when_optimized(after, feeds, old_runs)
    assert not failures or failures <= _failures_when_optimized(before, feeds, old_runs), (
        "it fails with optimizations on"
    )
    leaves_clean_up = is_lowered or (setup.passes and build_pipeline(setup.passes).once)
    if not leaves_clean_up:
        assert _node_texts(rewritten(after, setup)[0]) == _node_texts(after), "a second run changed nodes"
    return after
