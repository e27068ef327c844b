import gguf
import numpy as np
import pytest

import crosstie as ct
from crosstie.core.graph.dtypes import Q4_0, Q4_1, Q8_0, QUANTISED_TYPES
from crosstie.core.graph.formats import FORMATS


def random_weights(dtype, *shape):
    """Random blocks with moderate scales, and their values."""
    blocks = np.random.default_rng(0).integers(0, 256, (40_000, dtype.itemsize), np.uint8)
    sizes = np.nan_to_num(abs(FORMATS[dtype].read(FORMATS[dtype].weight, blocks)), nan=np.inf).max(axis=1)
    raw = blocks[(sizes > 0.1) & (sizes < 100)][: np.prod(shape) // dtype.block].reshape(*shape[:-1], -1)
    return ct.constant(raw, dtype), gguf.dequantize(raw, gguf.GGMLQuantizationType[dtype.name])


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("dtype", QUANTISED_TYPES, ids=str)
def test_weights_are_right_and_stay_compressed(dtype, count, compiled):
    weights, values = random_weights(dtype, 48, 512)
    x, ids = np.random.default_rng(1).normal(size=(count, 512)).astype("f4"), np.int32([47, 0, 5])
    run = ct.jit(lambda x, ids: (ct.linear(x, weights), ct.embed(weights, ids)), "openvino", strict=True)
    product, rows = run(x, ids)
    np.testing.assert_allclose(rows, values[ids], rtol=1e-6, atol=1e-5)
    np.testing.assert_allclose(product, x @ values.T, atol=0.02 * (x @ values.T).std() * 2)
    (model,) = compiled
    outputs = [output for node in model.get_runtime_model().get_ops() for output in node.outputs()]
    assert {each.element_type.bitwidth for each in outputs if np.prod(each.shape) >= values.size} in ({4}, {8})


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("dtype", [Q4_0, Q4_1, Q8_0], ids=str)
def test_a_nan_reaches_all_of_its_own_row(dtype, rows):
    (weights, _), x = random_weights(dtype, 32, 256), np.ones((rows, 256), "f4")
    x[0, 3] = np.nan
    found = np.asarray(ct.jit(lambda x: ct.linear(x, weights), "openvino", strict=True)(x))
    assert np.isnan(found[0]).all() and np.isfinite(found[1:]).all()


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("inputs", [1, 2])
def test_experts_for_few_and_many_rows(rows, inputs):
    weights, values = random_weights(QUANTISED_TYPES[1], 4, 8, 64)
    rng = np.random.default_rng(2)
    x, ids = rng.normal(size=(rows, inputs, 64)).astype("f4"), rng.integers(0, 4, (rows, 2))
    expected = (values[ids] @ x[..., None])[..., 0]
    found = ct.jit(lambda x, ids: ct.expert_linear(x, weights, ids), "openvino", strict=True)(x, ids)
    np.testing.assert_allclose(found, expected, atol=0.04 * expected.std())


def test_f32_products_keep_full_precision():
    identity = ct.constant(np.eye(64, dtype="f4"))
    x = np.full((16, 64), 1 + 2**-12, "f4")
    np.testing.assert_array_equal(ct.jit(lambda x: ct.linear(x, identity), "openvino", strict=True)(x), x)
