import numpy as np
import pytest

import crosstie as ct
from tests.support.devices import require_device


@pytest.mark.parametrize(
    "settings",
    [{"size": 3, "stride": 2, "padding": 1}, {"size": (2, 3), "stride": (3, 1), "dilation": 2}, {"size": 2}],
)
def test_max_pooling_is_openvinos_own_and_keeps_nans_and_infinities(settings):
    x = np.random.default_rng(0).normal(size=(2, 3, 12, 14)).astype(np.float32)
    x[0, 0, :6], x[1, 1, 3, 4], x[1, 2, 6, 6] = -np.inf, np.nan, np.inf
    ours, theirs = (
        ct.jit(lambda x: ct.max_pool(x, **settings), each, certified=False)
        for each in (require_device("openvino"), "reference")
    )
    np.testing.assert_array_equal(np.asarray(ours(x)), np.asarray(theirs(x)))
    assert ours.plan(x).graph.nodes[-1].op.name == "map_reduce"
