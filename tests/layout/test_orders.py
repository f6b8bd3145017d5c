"""Memory orders against what numpy does to `arange`."""

import math
import random
from itertools import permutations

import numpy as np
import pytest

from untranspose.ir.sizes import symbol, unknown
from untranspose.layout.memory import orders
from untranspose.layout.memory.chains import chain, is_swap, route
from untranspose.layout.memory.codes import SizeCodes


def indices(order):
    """Which element lies at each place in memory."""
    flat = np.zeros(1, int)
    for size, stride in order:
        flat = (flat[:, None] + stride * np.arange(size)).ravel()
    return flat.tolist()


def random_dims(rng, factors):
    dims = [1]
    for factor in rng.sample(factors, len(factors)):
        dims += [1] * rng.choice([0, 1, 1, 1, 2])
        dims[-1] *= factor
    return tuple(dims)


def moves(count):
    """A shape, a permutation and a second shape with as many elements."""
    for seed in range(count):
        rng = random.Random(seed)
        factors = [rng.choice([2, 2, 3, 5]) for _ in range(rng.randint(0, 5))]
        dims = random_dims(rng, factors)
        yield dims, tuple(rng.sample(range(len(dims)), len(dims))), random_dims(rng, factors)


def moved(data, dims, perm):
    return np.reshape(data, dims).transpose(perm).ravel().tolist()


def test_an_order_is_what_numpy_does():
    for dims, perm, _ in moves(500):
        order, start = orders.transposed(dims, perm), range(math.prod(dims))
        assert indices(order) == moved(start, dims, perm) == moved(start, *orders.as_transpose(order))
        assert orders.is_identity(order) == (indices(order) == list(start))
        assert indices(orders.inverse(order)) == np.argsort(indices(order)).tolist()


def test_equal_moves_are_equal_orders():
    known = {}
    for dims in [(2, 2, 2, 3), (2, 3, 2, 2), (4, 6), (2, 1, 12), (3, 4, 2), (6, 2, 2)]:
        for perm in permutations(range(len(dims))):
            order = orders.transposed(dims, perm)
            assert known.setdefault(tuple(indices(order)), order) == order


def test_composing_is_one_move_after_the_other():
    composed = 0
    for dims, perm, other in moves(1000):
        first, second = orders.transposed(dims, perm), orders.transposed(other, tuple(reversed(range(len(other)))))
        if (both := orders.compose(first, second)) is not None:
            composed += 1
            assert indices(both) == np.take(indices(first), indices(second)).tolist()
            assert orders.between(first, both) == second
    assert 500 < composed < 1000


def test_a_shape_without_a_common_refinement_ends_a_chain():
    turn = orders.transposed((2, 3), (1, 0))
    assert orders.compose(turn, turn) is None
    assert orders.cut((4, 6), (8, 1)) is None


def test_perm_on_finds_the_permutation_with_the_wanted_shape():
    for dims, perm, other in moves(500):
        order, wanted = orders.transposed(dims, perm), tuple(dims[axis] for axis in perm)
        found = orders.perm_on(dims, order, wanted)
        assert orders.transposed(dims, found) == order
        assert tuple(dims[axis] for axis in found) == wanted
        if (found := orders.perm_on(other, order, ())) is not None:
            assert orders.transposed(other, found) == order


@pytest.mark.parametrize(
    ("dims", "perm", "kind", "normal"),
    [
        ((1, 56, 56, 96), (0, 3, 1, 2), "2-D", ((3136, 96), (1, 0))),
        ((2, 56, 56, 96), (0, 3, 1, 2), "batched", ((2, 3136, 96), (0, 2, 1))),
        ((2, 3, 4, 5), (0, 2, 1, 3), "general", ((2, 3, 4, 5), (0, 2, 1, 3))),
        ((2, 1, 1, 5), (0, 3, 1, 2), "identity", ((10,), (0,))),
    ],
)
def test_normal_form(dims, perm, kind, normal):
    order = orders.transposed(dims, perm)
    assert (orders.kind(order), orders.as_transpose(order)) == (kind, normal)


@pytest.mark.parametrize(("max_rank", "swaps_only"), [(3, False), (4, False), (4, True), (9, False)])
def test_a_routed_chain_makes_the_move(max_rank, swaps_only):
    for dims, perm, result in moves(400):
        order = orders.transposed(dims, perm)
        steps = () if orders.is_identity(order) else route(order, max_rank, swaps_only)
        assert not swaps_only or all(map(is_swap, steps))
        data = np.arange(math.prod(dims)).reshape(dims)
        for link in chain(dims, steps, result, max_rank):
            data = data.reshape(link.dims) if link.perm is None else data.transpose(link.perm)
            assert data.shape == link.dims
            assert len(link.perm or ()) <= max_rank
        assert (data.shape, data.ravel().tolist()) == (result, indices(order))


class Shaped:
    def __init__(self, *shape):
        self.shape = shape


def test_codes_multiply_like_their_sizes():
    n, h = symbol("n"), symbol("h")
    codes = SizeCodes({"n": 2, "h": 7}, lambda size: True)
    dims = codes.dims(Shaped(n, 4 * h, h + 1, 6))
    assert codes.dims(Shaped(n * h * (h + 1) * 24)) == (math.prod(dims),)
    assert codes.size(dims[1] * dims[2] // 2) == 2 * h * (h + 1)
    assert codes.nominal(math.prod(dims)) == 2 * 28 * 8 * 6
    assert codes.dims(Shaped(n, 0)) is None


def test_a_size_that_can_only_be_measured_merges_with_no_other_symbol():
    n = symbol("n")
    codes = SizeCodes({}, lambda size: size == n)
    batch, found = codes.dims(Shaped(n, unknown("found", "found")))
    assert codes.is_writable((batch * batch, 3 * found))
    assert not codes.is_writable((batch * found,))
