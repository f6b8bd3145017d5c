"""Each graph of tests/cases must reach the best form that is known for it."""

import json
from pathlib import Path

import onnx
import pytest

import untranspose

from support import assert_same, nodes, ops, random_feed

CASES = Path(__file__).parent.parent / "cases"
MANIFEST = json.loads((CASES / "manifest.json").read_text())


def figures(model):
    before = untranspose.optimize(model, verify=False, passes="remove-dead").report.before
    return before.bytes_moved, ops(model).count("Transpose")


@pytest.mark.parametrize("name", MANIFEST)
def test_reaches_the_best_form(name):
    given, best = (onnx.parser.parse_model((at / f"{name}.onnxtxt").read_text()) for at in (CASES, CASES / "best"))
    result = untranspose.optimize(given, verify=False).model
    for seed in (0, 1):
        assert_same(given, result, random_feed(given, seed, **MANIFEST[name]["dims"]))
    assert figures(result) <= figures(best)
    assert len(ops(result)) <= len(ops(best)) or not MANIFEST[name].get("count_nodes")
    assert list(nodes(untranspose.optimize(result, verify=False).model.graph)) == list(nodes(result.graph))
