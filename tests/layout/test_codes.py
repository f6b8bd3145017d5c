import math
import random

from untranspose.ir import load
from untranspose.ir.sizes import product, symbol
from untranspose.layout.memory.codes import SizeCodes

from support import parse


def test_products_of_many_symbols_are_decoded():
    """With more symbols than fit one block of primes."""
    [value] = load(parse("g (float[1] x) => (y) { y = Neg(x) }")).graph.inputs
    value.shape = tuple(symbol(f"s{index}") for index in range(300))
    codes, rng = SizeCodes({}, lambda size: True), random.Random(0)
    dims = codes.dims(value)
    for _ in range(200):
        axes = rng.choices(range(300), k=rng.randint(1, 4))
        assert codes.size(6 * math.prod(dims[axis] for axis in axes)) == 6 * product(value.shape[axis] for axis in axes)
