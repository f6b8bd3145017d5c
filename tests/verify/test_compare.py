import ml_dtypes
import numpy as np
import pytest

from untranspose.verify.tolerance import Tolerance, compare, weakness


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("f")


def problem(expected, actual, **tolerance):
    return compare(expected, actual, Tolerance(**tolerance)).problem


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_tolerance_follows_the_scale(scale):
    data = normal(8, 8) * np.float32(scale)
    assert not problem(data, data + normal(64).reshape(8, 8) * np.float32(scale * 1e-6))
    assert "out of tolerance" in problem(data, data.T)


def test_a_large_part_hides_no_fault_in_a_small_part():
    detections = np.concatenate([640 * normal(100, 4), 1e-4 * normal(100, 2)], axis=1)
    swapped = detections[:, [0, 1, 2, 3, 5, 4]] * np.float32(1 + 1e-6)
    assert problem(detections, swapped)
    flat = np.concatenate([1e4 * normal(500), 1e-2 * normal(100)])
    assert problem(flat, np.concatenate([flat[:500] * np.float32(1 + 1e-6), flat[:499:-1]]))


def test_masked_scores_and_common_offsets_hide_nothing():
    scores = normal(12, 12)
    mask = np.float32(-1e9) * (np.arange(144).reshape(12, 12) % 5 == 0)
    assert problem(scores + mask, scores.T + mask)
    assert problem(0.5 + 1e-5 * scores, 0.5 + 1e-5 * scores.T)


def test_two_swapped_elements_are_found_and_shown():
    data = normal(50, 60)
    wrong = data.copy()
    wrong[7, [3, 4]] = data[7, [4, 3]]
    assert problem(data, wrong).startswith("2 of 3000 elements are out of tolerance; at [7, ")


def test_nan_and_infinity_count_by_position():
    data = np.array([np.nan, np.inf, -np.inf, 1], "f")
    assert not problem(data, data.copy())
    for order in ([1, 0, 2, 3], [0, 2, 1, 3], [3, 1, 2, 0]):
        assert "NaN or infinite" in problem(data, data[order], atol=1e30)


def test_integers_strings_and_8_bit_floats_are_exact():
    assert problem(np.array([2**60]), np.array([2**60 + 1]), rtol=1, atol=10)
    assert problem(np.array(["a", "b"], object), np.array(["a", "c"], object))
    eight = np.array([1, np.nan], ml_dtypes.float8_e4m3fn)
    assert not problem(eight, eight.copy())
    assert problem(eight, np.array([1.125, np.nan], eight.dtype))


def test_shape_type_and_structure_must_match():
    data = normal(2, 3)
    for other in (data.reshape(3, 2), data.astype("d"), [data], None):
        assert "in the original" in problem(data, other)
    assert "element [1]" in problem([data, data], [data, -data])
    assert problem([{"a": 0.25, "b": 0.75}], [{"a": 0.75, "b": 0.25}])
    assert not problem([{"a": 0.25, "b": 0.75}], [{"b": 0.7500001, "a": 0.25}])


def test_tolerance_fits_the_type():
    data = normal(40)
    assert not problem(data.astype("e"), (data * 1.002).astype("e"))
    assert problem(data, data * np.float32(1.002))
    assert problem(data.astype("d"), data.astype("d") * (1 + 1e-7))


def test_given_tolerances_replace_the_defaults():
    data = normal(40)
    assert not problem(data, data + np.float32(0.1), atol=0.11)
    assert not problem(data, data * np.float32(1.1), rtol=0.11)
    assert problem(data, np.nextafter(data, 9), rtol=0, atol=0)


def test_noise_excuses_only_so_much():
    data = normal(40)
    nudged = [data + normal(2, 20).ravel()]
    assert not compare(data, data + np.float32(1e-3), Tolerance(), nudged).problem
    assert compare(data, data[::-1], Tolerance(), nudged).problem


def test_the_worst_error_is_reported():
    comparison = compare(np.array([4, 1], "f"), np.array([4, 1.5], "f"), Tolerance(atol=1))
    assert (comparison.error, comparison.relative_error) == (0.5, 0.125)


def test_results_that_prove_nothing():
    assert weakness([np.ones(3), np.ones(2)]) == "constant"
    assert weakness([np.full(3, np.nan)]) == "all NaN"
    assert weakness([np.zeros((0, 2)), None]) == "empty"
    assert weakness([np.array(1.0), np.array(2.0)]) == ""
