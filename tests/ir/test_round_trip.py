"""Loading then saving loses nothing, and saving after edits writes nothing wrong."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from untranspose.ir import Tensor, check, clone, load, remove_unused, replace, save, to_proto, to_text
from untranspose.ir.check import InvariantError
from untranspose.ir.elements import numpy_dtype
from untranspose.ir.sizes import symbol

from support import assert_same, parse
from versions import IS_NEWEST

BRANCHES = """
g (bool c, float[N,3] x) => (float[N,3] y) {
    t = Neg(x)
    y = If(c) <then_branch = a () => (float[N,3] r) { r = Abs(t) }, else_branch = b () => (float[N,3] r) { r = Exp(x) }>
}"""


def node(model, op):
    return next(each for each in model.graph.walk() if each.op == op)


def edit(model):
    remove_unused(model.graph.add("Identity", model.graph.inputs[0]).producer)
    return model


def annotate(message):
    """Give every part that can have them a doc string and metadata."""
    if hasattr(message, "doc_string"):
        message.doc_string = f"about {type(message).__name__}"
    if hasattr(message, "metadata_props"):
        message.metadata_props.add(key="k", value="v")
    for field, content in message.ListFields():
        if field.message_type:
            for part in content if field.is_repeated else [content]:
                annotate(part)


def everything():
    model = parse(
        """<ir_version: 11, opset_import: ["" : 21, "lab" : 1], producer_name: "test", model_version: 7>
        g (bool c, float[N,3] x, seq(float[?]) unused, map(int64, float) table, optional(float[2]) maybe, string[2] s)
            => (float[N,3] y, float[M,3] x, float[N,3] y) <float[N,3] t> {
            k = Constant <value = float[2] {1, 2}> ()
            t = lab.Twice(x)
            y = If(c) <then_branch = a () => (float[N,3] r) <float[1] w = {2}> { r = Mul(t, w) },
                       else_branch = b () => (float[N,3] r) { r = Clip(x, , k) }>
        }
        <domain: "lab", opset_import: ["" : 21]>
        Twice <by: float = 2.0> (u) => (v) { v = Add(u, u) }"""
    )
    graph = model.graph
    for dtype in sorted(helper.get_all_tensor_dtypes()):
        if dtype >= TensorProto.COMPLEX64 and not IS_NEWEST:  # older helpers get these wrong; see test_elements.py
            continue
        array = np.array(["a", "é", ""] if dtype == TensorProto.STRING else [1, 0.5, 1])
        array = array.astype(numpy_dtype(dtype))
        graph.initializer.append(numpy_helper.from_array(array, f"raw{dtype}"))
        entries = [text.encode() for text in array] if dtype == TensorProto.STRING else array
        graph.initializer.append(helper.make_tensor(f"typed{dtype}", dtype, [3], entries))
    values, indices = helper.make_tensor("sparse", 1, [1], [5]), helper.make_tensor("", 7, [1], [2])
    sparse = helper.make_sparse_tensor(values, indices, [4])
    graph.sparse_initializer.append(sparse)
    body = onnx.parser.parse_graph("body () => (float[N,3] z) { z = Neg(t) }")
    odd = helper.make_node("Odd", ["sparse"], ["", "o"], "odd", domain="lab", overload="v2", bodies=[body, body])
    extras = {"blob": b"\xff\0", "words": ["a", "b"], "f": 0.1, "st": sparse, "ts": [values], "tp": graph.input[2].type}
    odd.attribute.extend(helper.make_attribute(*pair) for pair in extras.items())
    for kind in ("INTS", "FLOATS", "STRINGS", "GRAPHS"):
        odd.attribute.add(name=f"no_{kind}", type=kind)
    graph.node.append(odd)
    graph.quantization_annotation.add(tensor_name="t").quant_parameter_tensor_names.add(key="SCALE", value="raw1")
    training = model.training_info.add(algorithm=onnx.parser.parse_graph("step () => (float[3] n) { n = Neg(typed1) }"))
    training.update_binding.add(key="typed1", value="n")
    graph.input[1].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    annotate(model)
    graph.node[0].MergeFromString(b"\xf8\x3e\x01")  # a field from a later IR version
    return model


@pytest.mark.parametrize("through", [lambda model: model, clone, edit])
def test_nothing_is_lost(tmp_path, through):
    original = everything()
    before = original.SerializeToString()
    model = through(load(original))
    check(model)
    assert save(model, tmp_path / "out.onnx") == len(before)
    assert (tmp_path / "out.onnx").read_bytes() == before == original.SerializeToString()


def test_constants_of_every_type_can_be_read_and_derived():
    model = load(everything())
    for value, tensor in list(model.graph.initializers.items()):
        model.graph.initializers[value] = tensor.derive((1, 3), lambda array: array[None, ::-1])
    for old, new in zip(everything().graph.initializer, to_proto(model).graph.initializer, strict=True):
        assert numpy_helper.to_array(new).tolist() == [numpy_helper.to_array(old).tolist()[::-1]]
        assert (new.name, new.data_type) == (old.name, old.data_type)


def test_what_training_and_annotations_name_is_kept_but_no_output():
    model = load(everything())
    values = {value.name: value for value in model.graph.initializers}
    assert values["raw1"].uses and values["typed1"].uses and not values["raw2"].uses
    assert values["typed1"].tensor is None
    assert [value.name for value in model.graph.outputs] == ["y", "x", "y"]


@pytest.mark.parametrize("suffix", [".onnx", ".PB", ".json", ".TextProto", ".pbtxt", ".ONNXTXT", ".bin"])
def test_the_extension_names_the_format(tmp_path, suffix):
    path, original = tmp_path / f"model{suffix}", parse(BRANCHES)
    save(load(original), path)
    form = onnx.serialization.registry.get_format_from_file_extension(suffix.lower()) or "protobuf"
    assert onnx.parser.parse_model(path.read_text()) if form == "onnxtxt" else onnx.load(path, form) == original
    if form != "protobuf":
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert to_proto(load(path)) == original


def test_unsorted_nodes_are_sorted_by_what_subgraphs_capture_too():
    original = parse(BRANCHES)
    original.graph.node.reverse()
    assert to_proto(load(original)) == parse(BRANCHES)


@pytest.mark.parametrize(("ir_version", "is_constant"), [(3, True), (4, False)])
def test_an_initializer_that_is_an_input(ir_version, is_constant):
    text = "g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }"
    original = parse(text, 8, ir_version)
    model = edit(load(original))
    assert (next(iter(model.graph.initializers)).tensor is not None) == is_constant
    assert to_proto(model) == original


def test_sloppy_initializers_that_onnxruntime_takes():
    original = parse("g (float[2] x) => (float[2] y) <float[2] w = {1, 2}, float[2] w = {10, 20}> { y = Add(x, w) }")
    original.graph.initializer.add(name="no_data", data_type=TensorProto.FLOAT, dims=[3])
    written = to_proto(load(original))
    onnx.checker.check_model(written)
    assert_same(original, written)


@pytest.mark.parametrize(
    ("attribute", "expected"),
    [
        ("value_int = 3", np.int64(3)),
        ("value_ints = [3, 4]", np.int64([3, 4])),
        ("value_float = 0.5", np.float32(0.5)),
        ("value_floats = [0.5]", np.float32([0.5])),
        ("value = int32[1] {7}", np.int32([7])),
    ],
)
def test_constant_nodes_are_constants(attribute, expected):
    output = load(parse(f"g () => (y) {{ y = Constant <{attribute}> () }}")).graph.outputs[0]
    np.testing.assert_array_equal(output.tensor.numpy(), expected, strict=True)
    assert output.shape == expected.shape


def test_an_operator_is_its_domain_its_name_and_its_overload():
    original = parse("g (float[2] x) => (float[2] y) { a = Neg(x) b = Neg(a) c = lab.Neg(b) d = Abs(c) y = Neg(d) }")
    original.graph.node[1].domain, original.graph.node[4].overload = "ai.onnx", "v2"
    original.functions.append(onnx.parser.parse_function('<opset_import: ["" : 18]> Abs (u) => (v) { v = Exp(u) }'))
    model = load(original)
    assert [each.op for each in model.graph] == ["Neg", "Neg", "lab::Neg", "::Abs()", "::Neg(v2)"]
    assert to_proto(edit(model)) == original


def test_an_inner_name_does_not_capture_an_outer_value():
    text = """g (int64 n, float[2] x, float[2] z) => (float[2] y) {
        same = Identity(x)
        y = Loop(n, , z) <body = b (int64 i, bool go, float[2] x) => (bool more, float[2] sum) {
            more = Identity(go)
            sum = Add(x, same)
        }>
    }"""
    model = load(parse(text))
    same = next(iter(model.graph))
    replace(same.output, same.operand())
    remove_unused(same)
    assert_same(parse(text), to_proto(model))


def test_attributes_keep_their_type_through_edits():
    model = load(everything())
    node(model, "lab::Odd(v2)").set_attributes(f=1, new=[np.int64(1)], real=(1, 0.5), data=Tensor.of(np.int8([1])))
    types = {
        each.name: AttributeProto.AttributeType.Name(each.type) for each in to_proto(model).graph.node[3].attribute
    }
    assert [types[name] for name in ("f", "new", "real", "data")] == ["FLOAT", "INTS", "FLOATS", "TENSOR"]


@pytest.mark.parametrize(
    ("declared", "holds"),
    [
        ("float[N,3]", True),
        ("float[?,other]", True),
        ("float[]", True),
        ("float[3,N]", False),
        ("float[1,3]", False),
        ("float[N,N]", False),
        ("float[N,3,1]", False),
        ("int64[N,3]", False),
    ],
)
@pytest.mark.parametrize("doc", ["", "worth keeping"])
def test_value_info_after_edits(declared, holds, doc):
    original = parse(f"g (float[N,3] x) => (float[N,3] y) <{declared} t> {{ t = Neg(x) y = Neg(t) }}")
    original.graph.value_info[0].doc_string = doc
    model = load(original)
    for value in (model.graph.inputs[0], node(model, "Neg").output):
        value.dtype, value.shape = TensorProto.FLOAT, (symbol("N"), 3)
    assert to_proto(model) == original
    corrected = [helper.make_tensor_value_info("t", TensorProto.FLOAT, [None, 3], doc)] if doc else []
    assert list(to_proto(edit(model)).graph.value_info) == (list(original.graph.value_info) if holds else corrected)


@pytest.mark.parametrize("is_reset", [False, True])
def test_a_subgraph_output_is_declared_as_inferred_when_stale_or_reset(is_reset):
    model = edit(load(parse(BRANCHES.replace("a () => (float[N,3]", "a () => (float[3,7]"))))
    value = node(model, "Abs").output
    value.dtype, value.shape, value.declared = TensorProto.FLOAT, (symbol("N"), 3), None if is_reset else value.declared
    written = to_proto(model)
    assert written.graph.node[1].attribute[0].g.output[0] == helper.make_tensor_value_info("r", 1, [None, 3])
    assert_same(parse(BRANCHES), written)


def test_names_that_are_not_utf8():
    data = parse("NAME (float[2] x) => (float[2] y) { [NAME] NAME = Neg(x) y = Abs(NAME) }").SerializeToString()
    original = onnx.ModelProto.FromString(data.replace(b"NAME", b"\xc3\xfb\xd7\xd6"))
    assert_same(original, to_proto(edit(load(original))))


def test_a_clone_is_its_own():
    model = load(parse(BRANCHES))
    twin = clone(model)
    node(model, "Abs").set_input(0, model.graph.inputs[1])
    remove_unused(node(model, "Neg"))
    model.graph.inputs[1].declared.type.tensor_type.shape.dim[0].dim_value = 1
    check(twin)
    assert to_proto(twin) == parse(BRANCHES)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda model: model.graph.remove(node(model, "Neg")), "not defined where"),
        (lambda model: node(model, "Exp").set_input(0, node(model, "Abs").output), "not defined where"),
        (lambda model: node(model, "Neg").set_input(0, model.graph.outputs[0]), "cycle"),
        (lambda model: setattr(node(model, "Neg").output, "name", "x"), "two values"),
        (lambda model: model.graph.inputs[1].uses.clear(), "does not list"),
        (lambda model: setattr(node(model, "Neg"), "inputs", ()), "as a reader"),
        (lambda model: model.graph.add("Transpose", model.graph.inputs[1], perm=(0, 0)), "no permutation"),
    ],
)
def test_check_finds_damage(damage, message):
    model = load(parse(BRANCHES))
    damage(model)
    with pytest.raises(InvariantError, match=message):
        check(model)


def test_text_shows_shapes_and_axes_but_no_weights_or_control_characters():
    original = parse(
        """g (float[N,3] x) => (float[3,N] y) <float[3] w = {0.25, 2, 3}, int64[1] axes = {-1}> {
            t = Mul(x, w)
            [turn] y = Transpose <perm = [1, 0]> (t)
        }"""
    )
    original.graph.node[0].name = "a\n\x1b[2J"
    model = load(original)
    output = model.graph.outputs[0]
    output.dtype, output.shape = TensorProto.FLOAT, (3, symbol("N"))
    assert to_text(model).splitlines() == [
        "ir_version 9, opsets ai.onnx 18",
        "graph g {",
        "  input x",
        "  const axes: int64[1] {-1}",
        "  const w: float[3]",
        r"  t = Mul(x, w)  # 'a\n\x1b[2J'",
        "  y: float[3,N] = Transpose(t, perm=[1,0])  # turn",
        "  output y: float[3,N]",
        "}",
    ]
    assert "    then_branch a {\n      const w: float[1] {2.0}\n" in to_text(load(everything()))
