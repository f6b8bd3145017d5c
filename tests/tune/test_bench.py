"""What timing and tuning take over from the proof, and the regions that tuning cannot measure."""

import onnx
import pytest

import untranspose
from untranspose import ir
from untranspose.runtime.timing import Effort
from untranspose.shapes import infer_shapes
from untranspose.tune.regions import cut_out
from untranspose.verify import bench
from untranspose.verify.staging import StagedModel

from support import parse


@pytest.mark.parametrize("verify", [True, False])
def test_each_model_is_read_and_staged_once_and_inputs_are_found_once(verify, workdir, monkeypatch):
    calls = []

    def counting(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: (calls.append(name), real(*given, **named))[1])

    onnx.save(parse("g (float[N,3] x) => (float[N,3] y) { t = Identity(x)  y = Neg(t) }"), "in.onnx")
    monkeypatch.setattr("untranspose.tune.stopwatch.LONG", Effort(1, 3))
    for owner, name in ((ir, "load"), (StagedModel, "__init__"), (bench, "find_first")):
        counting(owner, name)
    assert untranspose.optimize("in.onnx", time=True, verify=verify).report.inference
    assert sorted(calls) == ["__init__", "__init__", "find_first", "load"]


@pytest.mark.parametrize(("root", "nodes"), [("Concat", None), ("Conv", ["Conv"])])
def test_a_region_whose_nominal_sizes_do_not_fit_is_cut_smaller_or_left_out(root, nodes):
    # Only the data tells how many rows are kept, and the guess for that is not the batch of the other operand.
    model = ir.load(
        parse("""g (float[N,64,9,9] x, float[8,64,9,9] w, float[M,1,1,1] more, bool[M] keep) => (float[] y) {
        c = Conv(x, w)  kept = Compress<axis=0>(more, keep)  y = Concat<axis=1>(c, kept) }""")
    )
    infer_shapes(model)
    (node,) = (node for node in model.graph if node.op == root)
    cut = cut_out([node], {"N": 1, "M": 1})
    assert (cut and [node.op for node in cut[0].graph]) == nodes
