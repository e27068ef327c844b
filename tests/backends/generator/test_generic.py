"""The generic kernels against the reference backend, on the paths that depend on size and layout."""

import numpy as np
import pytest

import crosstie as ct
from crosstie.core.graph.dtypes import QUANTISED_TYPES
from tests.backends.generator.weights import random_weights

TUNED = ct.Disabled(frozenset({"kernel:matvec"}), "test_planes.py tests it")


def agree(device, function, *arrays, rtol=1e-5, atol=1e-5):
    found = ct.jit(function, device, strict=True, certified=False, disable=[TUNED])(*arrays)
    expected = ct.jit(function, "reference")(*arrays)
    for place, (got, wanted) in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_allclose(np.asarray(got), np.asarray(wanted), rtol, atol, err_msg=f"result {place}")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 1, shape).astype(np.float32)


def test_functions_are_accurate_over_the_whole_range(device):
    rng = np.random.default_rng(0)
    special = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 88.7, -87.0, 1e-30, 3e38]
    x = np.r_[special, rng.normal(0, 1, 2000), rng.normal(0, 1, 2000) * 10.0 ** rng.uniform(-8, 30, 2000)]
    functions = ct.exp, ct.log, ct.log1p, ct.tanh, ct.floor, ct.sqrt
    agree(device, lambda x: [each(x) for each in functions], x.astype(np.float32), rtol=1e-6, atol=1e-37)
    agree(device, lambda x: [ct.sin(x), ct.cos(x)], x.astype(np.float32), rtol=1e-6, atol=1e-8)


def test_a_step_that_is_never_taken_may_be_of_any_size(device):
    agree(device, lambda x: [ct.softmax(x[:, :: 2**31]), ct.cumulative_sum(x[:: -(2**70)], axis=1)], normal(3, 4))


def test_powers_follow_numpy(device):
    values = np.float32([0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 7.25, 33, np.inf, -np.inf, np.nan])
    agree(device, lambda x: [ct.pow(x[:, None], x)], values, atol=1e-37)


def test_every_half_converts_both_ways(device):
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    ties = (finite[1:] + finite[:-1]) / 2
    singles = np.r_[ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), np.float32([65520, 1e9, np.nan])]
    agree(device, lambda h, s: [h.astype(ct.f32), s.astype(ct.f16), s.astype(ct.bf16)], halves, singles, rtol=0, atol=0)


def test_integer_division_follows_python(device):
    values = np.int32([0, 1, -1, 2, -2, 7, -7, 31, 33, 2**31 - 1, -(2**31)])
    agree(device, lambda x: [x[:, None] // x, x[:, None] % x, x[:, None] * x, x[:, None] >> x], values, rtol=0, atol=0)


def test_copies_gathers_and_scatters_on_strides(device):
    def moves(x, ids):
        halves, singles = ct.full((7, 6, 8), 0.0, ct.f16), ct.full((7, 6, 8), 0.0)
        ct.scatter(halves, ids, x[:4])
        ct.scatter(singles[:, ::-1], ids, x[1:5])
        copies = [x[::-1, 1:5], x[:, :, 3], ct.permute_dims(x, (2, 0, 1)), x[:, 2:4]]
        return [*copies, ct.gather(x, ids), ct.gather(x[:, ::2, 1:], ids), halves, singles]

    agree(device, moves, normal(5, 6, 8), np.int32([3, -1, 9, 0]), rtol=0, atol=0)


@pytest.mark.parametrize("width", [1, 37, 700, 20_001])
def test_rows_of_any_width(device, width):
    def rows(x, w, n):
        folds = [ct.sum(x, axis=-1), ct.max(x[:, ::-1], axis=-1), ct.min(n, axis=-1), ct.cumulative_sum(n, axis=-1)]
        return [*folds, ct.softmax(x * 4) * 100, ct.rms_norm(x, w), ct.l2_norm(x), ct.cumulative_sum(x * x, axis=-1)]

    x = normal(3, width)
    agree(device, rows, x, normal(width, seed=1), (x * 1000).astype(np.int32), atol=1e-4)


def test_softmax_of_a_long_row_that_is_mostly_or_wholly_hidden(device):
    x = np.full((2, 20_001), -np.inf, np.float32)
    x[0, [5, 19_000]] = -300.0
    agree(device, lambda x: [ct.softmax(x)], x)


@pytest.mark.parametrize(
    ("width", "k"), [(1, 1), (5, 5), (70_001, 1), (70_001, 40), (1025, 256), (3000, 300), (777, 777)]
)
def test_top_k_breaks_ties_by_index(device, width, k):
    x = np.round(normal(2, width) * 20)
    x[:, ::7], x[:, 3::11] = np.nan, -np.inf
    agree(device, lambda x: ct.top_k(x, k), x, rtol=0, atol=0)


def test_products_on_strides(device):
    def products(a, b, long):
        return [a @ b, a[:, ::-1] @ a.mT, a.astype(ct.f16) @ b.astype(ct.bf16), long @ long.T / 100]

    agree(device, products, normal(2, 33, 65), normal(65, 19, seed=1), normal(2, 5000), atol=1e-4)


def test_every_weight_type_is_decoded(device):
    weights = [random_weights(dtype, 5, 512) for dtype in (ct.f16, *QUANTISED_TYPES)]

    def read(x, ids):
        # A slice of a constant is read as its file holds it.
        return [r for w in weights for r in (ct.linear(x, w[1:]), ct.embed(w[1:], ids), ct.dequantize(w[1:]))]

    agree(device, read, normal(3, 512), np.int32([2, 9, -1]), atol=1e-4)


def test_fused_linear_and_experts(device):
    gate, up, other = (random_weights(ct.f32, n, 70, seed) for seed, n in enumerate((9, 9, 4)))
    experts = ct.constant(normal(3, 9, 70))

    def layer(x, norm, bias, ids):
        h = ct.rms_norm(x, norm)
        chosen = ct.expert_linear(x[:, None], experts, ids)
        return [ct.silu(ct.linear(h, gate)) * ct.linear(h, up, bias), ct.linear(h, other), chosen]

    agree(device, layer, normal(2, 70), normal(70, seed=1), normal(9), np.int32([[2, 0], [7, -1]]))


def test_contractions_large_enough_for_tiles(device):
    def products(x, w, a, b):
        convolved = ct.relu(ct.conv(x, w, w[:, 0, 0, 0], stride=(1, 2), padding=1))
        return convolved, (a @ b.astype(ct.f16) + b[0]).mT, ct.einsum("bchw,ocij->bo", x[:, :, :3, :3], w), a[:3] @ b

    agree(device, products, normal(2, 5, 6, 21), normal(70, 5, 3, 3), normal(66, 37), normal(37, 70), atol=1e-4)
