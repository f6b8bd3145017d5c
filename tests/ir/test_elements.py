"""Narrow types are read and written by the specification, whatever the installed onnx makes of them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import untranspose
from untranspose.ir.stored import StoredTensor, as_proto

from support import parse


@pytest.mark.parametrize(
    ("dtype", "raw", "entries", "values", "reversed_raw"),
    [
        (TensorProto.BFLOAT16, "803f20c0003f", [0x3F80, 0xC020, 0x3F00], [1, -2.5, 0.5], "003f20c0803f"),
        (TensorProto.FLOAT8E4M3FN, "38c230", [0x38, 0xC2, 0x30], [1, -2.5, 0.5], "30c238"),
        (TensorProto.FLOAT8E5M2, "3cc138", [0x3C, 0xC1, 0x38], [1, -2.5, 0.5], "38c13c"),
        (TensorProto.INT4, "e107", [0xE1, 0x07], [1, -2, 7], "e701"),
        (TensorProto.UINT4, "e107", [0xE1, 0x07], [1, 14, 7], "e701"),
    ],
)
def test_both_encodings(dtype, raw, entries, values, reversed_raw):
    for data in ({"raw_data": bytes.fromhex(raw)}, {"int32_data": entries}):
        tensor = StoredTensor(TensorProto(data_type=dtype, dims=[3], **data))
        assert tensor.numpy().astype(np.float32).tolist() == values
        written = as_proto(tensor.derive((3,), lambda array: array[::-1]))
        assert (written.data_type, written.raw_data.hex()) == (dtype, reversed_raw)


def test_complex_numbers_are_pairs_of_entries():
    tensor = StoredTensor(TensorProto(data_type=TensorProto.COMPLEX64, dims=[2], float_data=[1, 2, 3, 4]))
    assert tensor.numpy().tolist() == [1 + 2j, 3 + 4j]


@pytest.mark.parametrize("dtype", [TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN])
def test_a_transposed_weight_is_folded_and_verified(dtype):
    model = parse("g (float[3,2] x) => (float[3,2] y) { t = Transpose(w) c = Cast<to=1>(t) y = Mul(x, c) }", 21, 10)
    data = bytes(range(0x38, 0x44))[: 12 if dtype == TensorProto.BFLOAT16 else 6]
    model.graph.initializer.append(TensorProto(name="w", data_type=dtype, dims=[2, 3], raw_data=data))
    report = untranspose.optimize(model).report
    assert (report.after.transposes, report.verification.max_error) == (0, 0)


def test_text_never_rounds_a_weight(tmp_path):
    model = parse("g (float[1] x) => (float[1] y) <float[1] w = {0.33333334}> { y = Mul(x, w) }")
    try:
        untranspose.optimize(model, tmp_path / "out.onnxtxt", verify=False)
    except untranspose.BadInputError as error:
        assert "exact numbers" in str(error)
        assert "0.3333333" not in onnx.printer.to_text(model)
    else:
        assert "0.33333334" in (tmp_path / "out.onnxtxt").read_text()
