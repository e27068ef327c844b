import gguf
import numpy as np
import pytest

import crosstie as ct
from crosstie.core.graph.dtypes import Q4_0, Q4_1, Q5_1, Q8_0, QUANTISED_TYPES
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


@pytest.mark.parametrize("dtype", [Q8_0, Q5_1], ids=str)
def test_one_row_keeps_16_bits_against_a_large_matrix(dtype):
    rng = np.random.default_rng(1)
    raw = gguf.quantize(rng.normal(size=(1024, 512)).astype("f4"), gguf.GGMLQuantizationType[dtype.name])
    weights, values = ct.constant(raw, dtype), gguf.dequantize(raw, gguf.GGMLQuantizationType[dtype.name])
    run, x = ct.jit(lambda x: ct.linear(x, weights), "openvino", strict=True), rng.normal(size=(1, 512)).astype("f4")
    x[0, 32:64] = 0
    for scale in (1, 1e-20, 1e20):
        expected = (x * scale).astype("f8") @ values.T
        np.testing.assert_allclose(run(x * scale), expected, atol=1e-4 * expected.std())
    for place, unusual in [(3, np.nan), (40, np.nan), (511, np.inf)]:
        found = np.asarray(run(np.where(np.arange(512) == place, unusual, x)))
        assert np.isnan(found).all() if np.isnan(unusual) else not np.isfinite(found).any()


@pytest.mark.parametrize("zero", [0, 200, 100_000])
@pytest.mark.parametrize(("depth", "lowest"), [(300, -128), (2000, 100)])
def test_products_of_bytes_are_exact(on_both, depth, lowest, zero):
    rng = np.random.default_rng(0)
    a, a_zero = rng.integers(200, 256, (2, 5, depth), np.uint8), rng.integers(0, 9, (5, 1), np.uint8)
    b, b_zero = (ct.constant(rng.integers(*each), ct.i8) for each in [(lowest, 128, (depth, 7)), (-3, 3, 7)])

    def function(a, a_zero):
        weights = b.astype(ct.i32) - b_zero
        return (a.astype(ct.i32) - a_zero) @ weights, ((a.astype(ct.i32) - zero) @ b.astype(ct.i32)).astype(ct.f32)

    for found, expected in on_both(function, a, a_zero):
        np.testing.assert_array_equal(found, expected)
