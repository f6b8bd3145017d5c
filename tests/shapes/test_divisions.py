import math
from itertools import permutations, product

from untranspose.ir.sizes import evaluate, floor_div, symbol
from untranspose.shapes.divisions import never_copies

H, W = symbol("H"), symbol("W")


def succeeds_by_copying(source, target, sizes):
    dims, entries = ([evaluate(size, sizes, 0) for size in shape] for shape in (source, target))
    if 0 not in entries or 0 in entries[len(dims) :]:
        return False
    return math.prod(entry or dims[axis] for axis, entry in enumerate(entries)) == math.prod(dims)


def test_a_claim_that_no_quotient_is_zero_holds_at_every_small_size():
    claims = copies = 0
    for channels in (1, 2):
        source = (H, W, channels)
        for target in permutations((floor_div(H, 3), 3, floor_div(W, 2), 2, channels)):
            small = ({"H": height, "W": width} for height, width in product(range(1, 10), repeat=2))
            can_copy = any(succeeds_by_copying(source, target, sizes) for sizes in small)
            assert not (can_copy and never_copies(source, target)), target
            claims += never_copies(source, target)
            copies += can_copy
    assert claims > 50
    assert copies > 0
