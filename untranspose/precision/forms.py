"""The forms in which a site can be written with narrower types."""

from __future__ import annotations

from enum import Enum

from onnx import TensorProto as Type

BALANCE = "balanced-input"  # as stored choices call it


class Form(Enum):
    """Targets list these by their values."""

    FLOAT16 = "float16"  # weights and arithmetic
    FLOAT16_WEIGHTS = "float16-weights"  # widened when the model is loaded
    INT8_WEIGHTS = "int8-weights"  # the same, with a scale for each output channel
    INT8_ROWS = "int8-rows"  # an embedding table, with a scale for each row
    INT8_BLOCKS = "int8-blocks"  # weights alone, which the runtime reads as they are stored
    INT4_BLOCKS = "int4-blocks"
    INT8_DYNAMIC = "int8-dynamic"  # weights and input, whose scale is found in each run
    INT8_PER_TOKEN = "int8-per-token"  # the same, with a scale for each row of the input
    INT8_FIXED = "int8-fixed"  # weights, input and perhaps the result, with scales from the samples

    @property
    def precision(self) -> str:
        """As `--precision` names it."""
        return self.value.partition("-")[0]

    @property
    def dtype(self) -> int:
        return {"float16": Type.FLOAT16, "int8": Type.INT8, "int4": Type.INT4}[self.precision]

    @property
    def narrows_input(self) -> bool:
        return self in (Form.FLOAT16, Form.INT8_FIXED) or self.is_dynamic

    @property
    def is_dynamic(self) -> bool:
        """Whether it finds its input's scale in each run. It is then written as a MatMul, even for a Conv."""
        return self in (Form.INT8_DYNAMIC, Form.INT8_PER_TOKEN)

    @property
    def changes_kernel(self) -> bool:
        """False if runtimes widen the weights as they load them, so that only the file shrinks."""
        return self not in (Form.FLOAT16_WEIGHTS, Form.INT8_WEIGHTS)

    @property
    def least_opset(self) -> int:
        """Blocks came in opset 21, and a scale for each channel in 13."""
        blocks = dict.fromkeys((Form.INT8_BLOCKS, Form.INT4_BLOCKS), 21)
        channels = dict.fromkeys((Form.INT8_FIXED, Form.INT8_PER_TOKEN), 13)
        return (blocks | channels | {Form.INT8_DYNAMIC: 11, Form.INT8_ROWS: 10}).get(self, 9)


STORED_NAMES = (BALANCE, *(form.value for form in Form))


def allowed_forms(precision: str, offered: frozenset[str]) -> set[Form]:
    """Those of the target's forms that `--precision` allows."""
    precisions = {precision, *["int8"] * (precision == "int4")}
    return {form for form in Form if form.value in offered and form.precision in precisions}
