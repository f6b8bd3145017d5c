"""The names that the manual has shown to plugins and programs. Taking one away needs a step in the changelog."""

import inspect
from importlib import import_module

import pytest

import untranspose
from untranspose.ir import load
from untranspose.passes import Context, Pass
from untranspose.rewrite import Builder, Match, op, rule
from untranspose.rewrite.examples import example_model
from untranspose.targets import PORTABLE
from untranspose.verify import Fault

MODULES = {
    "ir": """Graph Model Node Tensor Value check clone load remove_unused replace save substitute to_proto to_text
        upstream""",
    "layout": "along elementwise register_rule",
    "passes": "Context Pass RulePass available_passes",
    "passes.growth": "replaceable",
    "rewrite": "ANY CONSTANT const either op optional parameter product require rule scalar var",
    "rewrite.examples": "example_model",
    "rewrite.idioms.kept": "kept_blocks",
    "rewrite.work": "require_less_work total_work work",
    "shapes": "Inferred broadcast_rule infer_shapes register_shape_rule",
    "analysis": "range_of rounding_of",
    "testing": "ExampleError check_examples",
    "verify": "FaultError",
    "zoo": "run",
}


def missing(owner, names):
    return [name for name in names.split() if not hasattr(owner, name)]


@pytest.mark.parametrize("module", MODULES)
def test_names_of_modules(module):
    assert not missing(import_module(f"{untranspose.__name__}.{module}"), MODULES[module])


def test_names_of_objects():
    model = load(example_model("float[N,3] x, weight[3] w: y = Add(x, w)"))
    [node] = model.graph
    for owner, names in [
        (model, "graph graphs opset opsets revision"),
        (model.graph, "add add_node constant inputs outputs walk"),
        (node, "attributes graph input inputs op operand output outputs set_attributes set_input set_inputs"),
        (node.output, "dtype ints is_output producer readers shape tensor"),
        (node.operand(1).tensor, "derive nbytes numpy shape"),
        (op.Relu("x"), "named shared where"),
        (Match(node), "get node nodes number root shape tensor"),
        (Builder(model, PORTABLE, {}), "has kept like node once op opset reshape sizes target vector"),
        (Context(), "note sizes target"),
        (Pass, "after_loop phase run"),
    ]:
        assert not missing(owner, names)
    assert {"pass_name", "rule", "step", "value", "problem", "folder", "command"} <= {
        *dir(Fault),
        *Fault.__annotations__,
    }


@pytest.mark.parametrize(
    ("path", "arguments"),
    [
        ("passes.growth.replaceable", 2),
        ("rewrite.idioms.kept.kept_blocks", 2),
        ("rewrite.parameter", 2),
        ("layout.along", 2),
        ("layout.register_rule", 2),
        ("shapes.register_shape_rule", 2),
        ("shapes.infer_shapes", 1),
        ("ir.save", 2),
        ("ir.substitute", 2),
    ],
)
def test_calls_keep_their_arguments(path, arguments):
    module, _, name = f"untranspose.{path}".rpartition(".")
    inspect.signature(getattr(import_module(module), name)).bind(*range(arguments))


def test_keywords_of_a_rule():
    assert {"exact", "finite", "is_on", "keeps_spelling"} <= set(inspect.signature(rule).parameters)
