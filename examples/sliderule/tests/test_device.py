import crosstie as ct
import numpy as np


def test_a_step_runs_without_leaving_the_device():
    def step(cache, x):
        cache[:, 1:3] = ct.softmax(x)
        return ct.sum(cache)

    cache = ct.zeros((2, 4), device="sliderule")
    total = ct.jit(step, device="sliderule", strict=True)(cache, np.zeros((2, 2), "float32"))
    assert float(total) == 2
    assert np.asarray(cache).tolist() == [[0, 0.5, 0.5, 0]] * 2
