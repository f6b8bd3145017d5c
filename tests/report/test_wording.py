from types import SimpleNamespace

from untranspose.ir.assumptions import Assumption
from untranspose.report import wording


def test_a_claim_about_every_layer_does_not_crowd_out_the_others():
    layers = [Assumption("equal", "past", ((f"k{n}", 2), (f"v{n}", 2))) for n in range(12)]
    report = SimpleNamespace(assumptions=[*layers, Assumption("nonempty", "batch")])
    assert wording.assumed(report).startswith("Assumed: v0[2] equals k0[2] (and 11 more like it), batch is at least 1.")
