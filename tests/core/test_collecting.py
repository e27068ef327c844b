"""The garbage collector rests while a program is made, and is left as it was found."""

import gc

import numpy as np
import pytest

import crosstie as ct


@pytest.mark.parametrize("threshold", [0, 700, 10**6])
def test_the_threshold_comes_back_after_an_error(threshold):
    def failing(x):
        seen.append(gc.get_threshold()[0])
        raise KeyError

    usual, seen = gc.get_threshold(), []
    try:
        gc.set_threshold(threshold)
        with pytest.raises(KeyError):
            ct.jit(failing, "reference")(np.ones(2))
        assert gc.get_threshold() == (threshold, *usual[1:])
    finally:
        gc.set_threshold(*usual)
    assert seen[0] > threshold if threshold == 700 else seen[0] == threshold
