"""How operators treat the rows of a batch, where their axis rules do not say."""

from __future__ import annotations

from untranspose.ops.traits import BATCH_FIRST, ELEMENTWISE, MATMULS, RECURRENT, names

BROADCASTING_ROWS = ELEMENTWISE | MATMULS | {"Gemm"}  # an operand with one row serves all rows
NO_AXIS_RULE_NEEDED = RECURRENT | set(BATCH_FIRST) | names("CastLike Einsum")  # their schemas say where the batch is
FOLLOWED_BY_SHAPE = names("CastLike Expand Slice")  # they keep an axis whose size stays, unless a Slice reverses it
OUTPUTS_ALIKE = names("Split TopK")  # all their outputs have the same axes
