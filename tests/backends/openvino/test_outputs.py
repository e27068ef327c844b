import numpy as np
import pytest

import crosstie as ct


@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 5)])
def test_small_results_of_one_shape_share_an_output(on_both, compiled, shape):
    x = np.random.default_rng(0).normal(size=shape).astype("f4")
    for found, expected in on_both(lambda x: (*(x * factor for factor in range(2, 9)), x < 0), x):
        np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)
    assert len(compiled[-1].outputs) == 2


def test_arrays_that_trade_places_in_one_output_keep_their_values(on_both):
    def rotate(*arrays):
        copies = [each + 0 for each in arrays]
        for target, source in zip(arrays, [*copies[1:], copies[0]], strict=True):
            target[...] = source
        return copies

    for found, expected in on_both(rotate, state=[(np.arange(3) + 10 * index, ct.f32) for index in range(5)]):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("length", [1, 7, 70_001])
def test_the_largest_is_the_first_of_its_equals(on_both, length):
    x = np.full((7, length), -np.inf, "f4")
    x[1], x[2, -1], x[3, length // 2 :] = np.nan, np.finfo("f4").min, np.inf
    x[4, 0], x[4, -1] = np.nan, -1
    x[5], x[5, -1] = -0.0, 0.0
    x[6] = np.random.default_rng(0).normal(size=length)
    for found, expected in on_both(lambda x: ct.top_k(x, 1), x):
        np.testing.assert_array_equal(found, expected)
