"""Every promise, on seeded random graphs. `UNTRANSPOSE_RANDOM_GRAPHS=5000` makes it a long run."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import untranspose
from untranspose.analysis import rounding_of
from untranspose.choose.plan import Choice, Plan
from untranspose.choose.stored import choices_document
from untranspose.ir import load
from untranspose.ops.traits import REDUCTIONS
from untranspose.passes.layout.normalize_permutations import WriteChosenForms
from untranspose.shapes import infer_shapes

from layout_oracle import Setup, assert_sound, assert_sound_apart, rewritten
from quirky_graphs import quirky_case
from random_graphs import LAYERS, random_case, sandwich
from support import FEWEST_BYTES, assert_same, ops
from versions import skip_if_resize_counts_from_the_end

COUNT = int(os.environ.get("UNTRANSPOSE_RANDOM_GRAPHS", "150"))
SETUPS = [
    *[Setup()] * 5,
    Setup(target="npu"),
    Setup(target=FEWEST_BYTES),
    *[Setup(target="ort-cpu")] * 2,
    Setup(max_rank=3),
    *[Setup("normalize-permutations")] * 2,
    Setup("remove-unit-dims,fold-flattenable"),
    Setup("remove-unit-dims{always=true}"),
    Setup("fold-flattenable{always=true}"),
    Setup("limit-rank", max_rank=3),
    Setup("default,fold-flattenable{always=true}"),
]


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_graph(seed):
    case = random_case(seed)
    if assert_sound(case.model, case.feeds, SETUPS[seed % len(SETUPS)], case.rank) is None:
        pytest.skip("onnxruntime does not run the original")


@pytest.mark.parametrize("seed", range(COUNT // 3))
def test_random_graph_around_the_runtimes_quirks(seed):
    case, setup = quirky_case(seed), SETUPS[seed % len(SETUPS)]
    skip_if_resize_counts_from_the_end(case.model)
    if setup.passes not in (None, "normalize-permutations"):
        setup = setup._replace(passes=f"avoid-quirks,{setup.passes}")
    if assert_sound_apart(case.model, case.feeds, setup, case.rank) is None:
        pytest.skip("onnxruntime does not run the original")


def has_a_sum_at_a_threshold(proto):
    """Such a sum must keep its order, and so its layout."""
    infer_shapes(model := load(proto))
    return any(node.op in REDUCTIONS and rounding_of(model).shows(node) for node in model.graph)


def test_operators_between_a_transpose_and_its_inverse_need_neither():
    models = {seed: sandwich(seed).model for seed in range(COUNT)}
    kept = [
        seed
        for seed, model in models.items()
        if model.opset_import[0].version <= onnx.defs.onnx_opset_version()
        and "Transpose" in ops(rewritten(model, Setup(target=FEWEST_BYTES))[0])
        and not has_a_sum_at_a_threshold(model)
    ]
    assert not kept


_DIGEST = """
import hashlib, sys
from layout_oracle import Setup, rewritten
from random_graphs import random_case
for seed in range(int(sys.argv[1])):
    setup = Setup(target=["portable", "npu", "ort-cpu"][seed % 3])
    print(seed, hashlib.sha256(rewritten(random_case(seed).model, setup)[0].SerializeToString()).hexdigest())
"""


def test_the_same_bytes_under_another_hash_seed():
    def digests(hash_seed):
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed, "PYTHONPATH": str(Path(__file__).parents[1])}
        command = [sys.executable, "-c", _DIGEST, str(COUNT // 8)]
        return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout.splitlines()

    first = digests("1")
    assert len(first) == COUNT // 8
    assert digests("2") == first


@pytest.mark.parametrize("seed", range(COUNT // 10))
def test_random_graph_with_forms_chosen_at_every_site(seed, tmp_path):
    case, forms = random_case(seed, kinds=LAYERS), random.Random(seed).sample(WriteChosenForms.alternatives, 8)
    if assert_sound(case.model, case.feeds[:1], Setup("remove-dead"), case.rank) is None:
        pytest.skip("onnxruntime does not run the original")
    plan = Plan(tuple(Choice(form, site=node.output[0]) for node in case.model.graph.node for form in forms))
    (file := tmp_path / "c.json").write_text(json.dumps(choices_document(plan, "")))
    assert_same(case.model, untranspose.optimize(case.model, verify=False, choices=file).model, case.feeds[0])
