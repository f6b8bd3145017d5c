"""What the installed onnx and onnxruntime can do. The suite runs on the oldest that we support, and on the newest.

A test that needs more is skipped by version. On the versions that the `dev` extra pins, none can be.
"""

import re
from functools import cache
from pathlib import Path

import onnx
import onnxruntime
import pytest
from packaging.version import Version

INSTALLED = {"onnx": Version(onnx.__version__), "onnxruntime": Version(onnxruntime.__version__)}
_PROJECT = (Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
NEWEST = {name: Version(re.search(f'"{name}==([0-9.]+)', _PROJECT.partition("\ndev = ")[2])[1]) for name in INSTALLED}
IS_NEWEST = all(INSTALLED[name] >= NEWEST[name] for name in INSTALLED)
needs_newest = pytest.mark.skipif(not IS_NEWEST, reason="needs the newest onnx and onnxruntime")

# Tests that the oldest libraries themselves fail, by patterns of their ids.
FAULTS_OF_OLDER_LIBRARIES = {
    "onnxruntime fails on the original": [
        r"test_moves_pass_through\[(GroupNormalization|LayerNormalization|ReduceL2|ReduceSum|Resize)\]",
        r"test_reaches_the_best_form\[nms_finds_nothing",
        r"test_a_damaged_node_crashes_no_rule\[Resize",
        "test_an_einsum_that_may_get_nothing",
        r"test_a_long_signal_passes_through_narrow_types.*Max\(r, r\)",
        r"test_operators_fold_to_what_onnxruntime_computes\[ReduceSum<noop",
        r"test_no_rewrite_relies_on_a_disputed_size\[Resize",
        r"test_shapes.*ReduceSum<noop",
        r"test_results_stay.*ReduceMax<noop",
        r"test_a_wrong_permutation_is_caught\[int4",
        "test_a_session_goes_on_after_a_crash",
        "test_a_crash_or_hang_of_the_original",
        r"test_shape_passes.py::test_random_chains",
    ],
    "onnxruntime cannot broadcast a MatMul's left operand over an empty batch": [
        r"test_it_fires.*\[(winograd-|conv-in-tiles|guard-after-product)",
        "test_each_region_gets_its_best_rule",
        r"test_model\[(jax_convnextv2|tf_mlp_mixer)\]",
    ],
    "onnxruntime ignores a negative axis when it reduces nothing": [r"test_it_fires.*\[view-into-reduction-1"],
    "onnxruntime gives PRelu's zeros another sign": [r"test_it_fires.*\[spell-prelu-0"],
    "onnxruntime sizes some pools differently": [
        r"test_inference.py::test_(shapes.*Pool|random_chains)",
        r"test_the_result_stays\[a shift after such a pool",
        "test_sides_that_must_be_multiples",
        r"test_no_rewrite_relies_on_a_disputed_size\[MaxPool-False",
        r"test_folding_a_shape_shows_inference_nothing_that_it_gets_wrong\[MaxPool<ceil",
    ],
    "onnx lets Erf take integers at every opset": ["test_what_cannot_be_converted_is_named.*Erf"],
    "onnx crashes on an Einsum whose operands have the wrong rank": [r"test_a_damaged_node_crashes_no_rule\[Einsum"],
    "onnxruntime fuses less of these exports": [r"test_no_fusion_is_lost\[(bert sdpa|vit)"],
    "onnxruntime has other quirks": [r"^tests/test_quirks.py"],
    "typer imports rich at once": ["test_commands_import_only_what_they_need"],
    "onnxruntime confuses the overloads of a function": ["test_inline_functions.py::test_overloads"],
}


@cache
def runs_opset(opset):
    text = f'<ir_version: 9, opset_import: ["" : {opset}]> g (float[1] x) => (float[1] y) {{ y = Neg(x) }}'
    try:
        onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    except Exception:  # onnxruntime's errors share no narrower base
        return False
    return opset <= onnx.defs.onnx_opset_version()


def skip_if_too_new(model):
    """Skip the running test if an older onnx or onnxruntime lacks the model's opset."""
    for entry in model.opset_import:
        if not IS_NEWEST and entry.domain == "" and entry.version > 21 and not runs_opset(entry.version):
            pytest.skip(f"needs an onnx and an onnxruntime that have opset {entry.version}")


def skip_if_resize_counts_from_the_end(model):
    axes = (each.ints for node in model.graph.node if node.op_type == "Resize" for each in node.attribute)
    if not IS_NEWEST and any(axis < 0 for some in axes for axis in some):
        pytest.skip("an older onnxruntime crashes now and then on a Resize with negative axes")


def skip_what_older_libraries_fail(item):
    for reason, patterns in () if IS_NEWEST else FAULTS_OF_OLDER_LIBRARIES.items():
        if any(re.search(pattern, item.nodeid) for pattern in patterns):
            pytest.skip(f"an older {reason}")
