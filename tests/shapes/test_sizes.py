import operator
import pickle
import random
from collections import Counter
from fractions import Fraction

import pytest

from untranspose.ir.sizes import (
    at_least,
    bounded,
    broadcast,
    ceil_div,
    evaluate,
    exact_div,
    factorize,
    floor_div,
    highest,
    lowest,
    maximum,
    may_be_zero,
    minimum,
    product,
    symbol,
    symbols,
    trunc_div,
    unknown,
)

N, H, W = map(symbol, "NHW")


def mod(a, b):
    return a - b * floor_div(a, b)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((H + 1) * (H - 1) - H * H, -1),
        (floor_div(floor_div(H, 2), 3), floor_div(H, 6)),
        (floor_div(H - 1, 2) + 1, ceil_div(H, 2)),
        (ceil_div(ceil_div(H, 2), 2), ceil_div(H, 4)),
        (floor_div(4 * H + 6 * W + 1, 4), H + W + floor_div(W, 2)),
        (floor_div(-H, 7), -ceil_div(H, 7)),
        (H + mod(7 - mod(H, 7), 7), 7 * ceil_div(H, 7)),
        (floor_div(N * H * 6, N * 4), floor_div(3 * H, 2)),
        (floor_div(maximum(floor_div(H, 2), 1) + 0, 2), floor_div(H, 4)),
        (minimum(minimum(H, 8), 5), minimum(5, H)),
        (maximum(H, floor_div(H, 2)), H),
        (broadcast(minimum(H, 512), H), H),
        (broadcast(broadcast(H, W), H), broadcast(W, H)),
        (pickle.loads(pickle.dumps(floor_div(H, 2))), floor_div(H, 2)),
    ],
)
def test_equal_sizes_compare_equal(a, b):
    assert a == b
    assert hash(a) == hash(b)


def test_a_symbol_named_like_a_formula_is_no_formula():
    assert symbol("H//2") != floor_div(H, 2)
    assert symbol("2*H") != 2 * H


def test_reading_a_size():
    size = 2 * N * floor_div(H + 1, 2) - unknown("count", "count")
    assert str(size) == "2*((H+1)//2)*N-?count"
    assert symbols(size) == ("H", "N")
    assert evaluate(size, {"H": 5}, 10) == 50


def test_what_may_be_zero():
    assert not any(map(may_be_zero, [3, N, N * H, ceil_div(H, 2), H - floor_div(H, 2), at_least(H - 4, 1) * N]))
    assert all(map(may_be_zero, [0, H - 1, floor_div(H, 2), H - W, unknown("count", "count")]))


def test_factors_of_a_product_are_those_of_its_parts():
    dims = [4, N, 3 * N, H + 1, H + 2, 2 * H - 1, floor_div(H, 2) + 1, ceil_div(W, 2) * 6, H * W + 1, H + W, mod(H, 3)]
    rng = random.Random(0)
    for _ in range(150):
        chosen = rng.choices(dims, k=rng.randint(1, 4))
        parts = [factorize(dim) for dim in chosen]
        integer, factors = factorize(product(chosen))
        assert integer == product(part[0] for part in parts)
        assert Counter(factors) == Counter(factor for part in parts for factor in part[1])
        assert exact_div(product(chosen), chosen[0]) == product(chosen[1:])
    assert exact_div(N * H + 1, N) is None
    assert exact_div(3 * N, 2) is None


def random_size(rng, depth, points):
    """A size, and its value at each point by plain integer arithmetic."""
    if depth == 0:
        leaf = rng.choice(["H", "W", "H", rng.randint(-3, 9)])
        return (leaf, [leaf] * len(points)) if isinstance(leaf, int) else (symbol(leaf), [at[leaf] for at in points])
    (a, xs), (b, ys) = (random_size(rng, rng.randrange(depth), points) for _ in range(2))
    pairs = [(operator.add,) * 2, (operator.sub,) * 2, (operator.mul,) * 2, (minimum, min), (maximum, max)]
    symbolic, concrete = rng.choice([*pairs, *[(floor_div, operator.floordiv)] * 3])
    if rng.random() < 0.1:
        return trunc_div(a, 3), [int(Fraction(x, 3)) for x in xs]
    if symbolic is floor_div and (0 in ys or rng.random() < 0.7):
        b = rng.choice([2, 2, 3, 4, 7, -2])
        ys = [b] * len(points)
    return symbolic(a, b), list(map(concrete, xs, ys))


def test_normal_forms_and_bounds_agree_with_integers(rounds=800):
    rng = random.Random(1)
    points = [{"H": h, "W": w} for h in (1, 2, 3, 6, 7, 29) for w in (1, 4, 13)]
    for _ in range(rounds):
        size, numbers = random_size(rng, 7, points)
        assert lowest(size) <= min(numbers) <= max(numbers) <= highest(size), size
        if "?" not in str(size):
            assert [evaluate(size, at, 0) for at in points] == numbers, size
            integer, factors = factorize(size)
            assert integer * product(factors) == size


@pytest.mark.parametrize(
    "step",
    [
        lambda size: size * size + 1,
        lambda size: size + size,
        lambda size: floor_div(size + 1, 2),
        lambda size: maximum(floor_div(size * 3, 2), minimum(size, W)),
        lambda size: broadcast(size + 1, W),
    ],
)
def test_long_chains_stay_small(step):
    size = H
    for _ in range(100):
        size = bounded(step(size))
        assert len(str(size)) < 2000
