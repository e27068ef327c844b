"""The tuned kernels against the reference, for each set of instructions that this processor has."""

import functools
from unittest import mock

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.cpu.device import CpuDevice
from crosstie.backends.cpu.pool import Steps
from crosstie.backends.cpu.processor import INSTRUCTIONS, Instructions, Processor
from crosstie.backends.generator import round_up
from crosstie.core.contract.device import Executable
from crosstie.core.graph import dtypes
from crosstie.core.runtime.residency import buffers_of

# The last has AVX-512's tiles and shuffles, on any processor.
SETS = (*INSTRUCTIONS, Instructions("sixteen_lanes", 16))
USABLE = [each.name for each in SETS if each.needs <= Processor.detect().features]
SCALE_BYTES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2)}
SCALE_BYTES |= {"Q6_K": (208,), "MXFP4": ()}
COMMON = (dtypes.f16, dtypes.Q4_0, dtypes.Q8_0)
ALL_TYPES = [pytest.param(t, id=t.name, marks=[pytest.mark.slow] * (t not in COMMON)) for t in dtypes.WEIGHT_TYPES]


@functools.cache
def open_device(instructions, threads):
    with mock.patch("crosstie.backends.cpu.processor.INSTRUCTIONS", SETS):
        return CpuDevice(threads=threads, instructions=instructions)


@pytest.fixture(params=[USABLE[0], *(pytest.param(name, marks=pytest.mark.slow) for name in USABLE[1:])])
def device(request):
    return open_device(request.param, 3)


class Guarded(Executable):
    """Runs each node with only the scratch that it asked for, full of NaN and followed by bytes that must stay."""

    def __init__(self, pool, nodes, *memory):
        self.pool = pool
        self.nodes = [(Steps(pool, [node], *memory), max(step.scratch for step in node)) for node in nodes]

    def launch(self):
        for steps, nbytes in self.nodes:
            pitch = round_up(nbytes, 64) + 1024
            scratch = self.pool.allocate(pitch * self.pool.threads)
            scratch.host[:] = 0xFF
            with mock.patch.multiple(self.pool, _scratch_address=scratch.host_address, _scratch_bytes=pitch):
                steps.launch()
            assert (scratch.host.reshape(-1, pitch)[:, nbytes:] == 0xFF).all()


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    monkeypatch.setattr("crosstie.backends.cpu.device.Steps", Guarded)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def normal(rng, *shape):
    return rng.normal(0, 1, shape).astype(np.float32)


def exact_in_int8(rng, *shape):
    """Each run of 32 reaches 127 steps, so that quantising loses nothing and the products can be judged tightly."""
    levels = rng.integers(-127, 128, shape)
    levels[..., ::32] = 127
    return (levels / 64).astype(np.float32)


def weights_of(rng, dtype, *shape):
    """Random bytes, so that every code and every packed scale occurs."""
    if not dtype.quantised:
        return ct.constant(normal(rng, *shape), dtype)
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // dtype.block, dtype.itemsize), np.uint8)
    for offset in SCALE_BYTES.get(dtype.name, (0,)):
        blocks[..., offset : offset + 2] = normal(rng, *blocks.shape[:-1], 1).astype(np.float16).view(np.uint8)
    if dtype is dtypes.MXFP4:
        blocks[..., 0] = rng.choice([0, 1, 120, 127, 130], blocks.shape[:-1])
    return ct.constant(blocks.reshape(*shape[:-1], -1), dtype)


def run(function, device, *args, **options):
    results = ct.jit(function, device, strict=True, certified=False, **options)(*args)
    return [np.asarray(each) for each in (results if isinstance(results, tuple | list) else [results])]


def agree(function, device, *args, tolerance=1e-5, **options):
    results = run(function, device, *args, **options)
    for found, wanted in zip(results, run(function, "reference", *args), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.nanmax(np.abs(wanted), initial=0))
    return results


@pytest.mark.parametrize("dtype", ALL_TYPES)
def test_weights_in_tiles_and_plain_give_the_same_right_bits_at_any_row_count(device, rng, dtype):
    weights, x = weights_of(rng, dtype, 76, 512), exact_in_int8(rng, 70, 512)
    (many,) = agree(lambda x: ct.linear(x, weights), device, x, batch_invariant=dtype is dtypes.f32)
    (one,) = run(lambda x: ct.linear(x, weights), device, x[69:])
    (plain,) = run(lambda x: ct.linear(x, weights[3:]), device, x[:4])
    np.testing.assert_array_equal(one, many[69:])
    np.testing.assert_array_equal(plain, many[:4, 3:])
    ids = np.array([75, -1, 9, 200], np.int32)
    agree(lambda ids: (ct.embed(weights, ids), ct.embed(weights[3:], ids)), device, ids, tolerance=1e-6)


def test_blocked_products_keep_their_bits_however_they_are_cut(device, rng):
    x, w, filters = normal(rng, 301, 530), normal(rng, 530, 77), normal(rng, 20, 7, 3, 3)
    fixed, codes = ct.constant(w), ct.constant(rng.integers(-128, 128, (530, 77)), ct.i8)

    def products(x, w):
        image = x.reshape(1, 7, 43, 530)[..., :19] if len(x) > 5 else x[:1, :63].reshape(1, 7, 3, 3)
        in_bytes = (ct.clip(abs(x) * 90, 0, 255).astype(ct.u8).astype(ct.i32) - 7) @ codes.astype(ct.i32)
        return x @ w, x @ fixed, (w.T @ x.T).T, ct.linear(x, fixed.T, w[0]), in_bytes, ct.conv(image, filters)

    many, few = agree(products, device, x, w), run(products, device, x[-5:], w)
    for found in (*many[1:3], *(np.vstack([many[0][:-5], each]) for each in few[:3])):
        np.testing.assert_array_equal(found, many[0])


@pytest.mark.parametrize("code", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("dtype", [each for each in ALL_TYPES if each.values[0].quantised])
def test_extreme_codes_do_not_saturate(device, dtype, code):
    blocks = np.full((16, 256 // dtype.block, dtype.itemsize), code, np.uint8)
    for place, offset in enumerate(SCALE_BYTES.get(dtype.name, (0,))):
        blocks[..., offset : offset + 2] = np.float16([1 + place]).view(np.uint8)
    if dtype is dtypes.MXFP4:
        blocks[..., 0] = 127
    weights = ct.constant(blocks.reshape(16, -1), dtype)
    agree(lambda x: ct.linear(x, weights), device, np.float32([[3000], [-3000]]).repeat(256, axis=1))


def test_a_value_that_is_not_finite_reaches_only_its_own_row(device, rng):
    weights, x = weights_of(rng, dtypes.Q4_0, 16, 64), normal(rng, 4, 64)
    x[0, 3], x[1, 40], x[2] = np.nan, np.inf, 0
    (y,) = run(lambda x: ct.linear(x, weights), device, x)
    assert not np.isfinite(y[:2]).any() and (y[2] == 0).all() and np.isfinite(y[3]).all()


@pytest.mark.parametrize("rows", [1, 5, 130])
def test_norm_mixed_weights_and_epilogues_are_one_launch(device, rng, rows):
    gate, up, other = (weights_of(rng, t, n, 96) for t, n in zip(COMMON, (83, 83, 20), strict=True))

    def layer(x, norm, residual, bias):
        h = ct.rms_norm(x, norm)
        return residual.T + ct.silu(ct.linear(h, gate)) * ct.linear(h, up), ct.linear(h, other, bias)

    args = normal(rng, rows, 96), normal(rng, 96), normal(rng, 83, rows), normal(rng, 20)
    agree(layer, device, *args, tolerance=2e-2)
    assert [node.kernel for node in ct.jit(layer, device, certified=False).plan(*args).graph.nodes] == ["tiled"]


def test_products_of_random_shapes(device, rng):
    for _ in range(20):
        dtype, (rows, outputs) = COMMON[rng.integers(3)], rng.integers(1, 150, 2)
        columns = dtype.block * int(rng.integers(1, 400 // dtype.block))
        weights = weights_of(rng, dtype, outputs, columns)
        agree(lambda x, weights=weights: ct.linear(x, weights), device, exact_in_int8(rng, rows, columns))


def test_weights_take_no_more_memory_than_their_file(device, rng):
    for shape in ((64, 96), (1, 4096), (4096, 2)):
        weights = weights_of(rng, dtypes.f16, *shape)
        run(lambda x, weights=weights: ct.linear(x, weights), device, normal(rng, 1, shape[1]))
        storage = weights.view.storage
        held = [buffer.nbytes for buffer in buffers_of(storage.constant).values()]
        assert held == [storage.nbytes]


@pytest.mark.parametrize(("rows", "experts"), [(1, 5), (100, 2), (40, 9)])
def test_experts(device, rng, rows, experts):
    weights, ids = weights_of(rng, dtypes.Q4_0, experts, 75, 64), rng.integers(-1, experts + 1, (rows, 3), np.int32)
    agree(lambda x, ids: ct.expert_linear(x, weights, ids), device, exact_in_int8(rng, rows, 3, 64), ids)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (70, 37, 81), (3, 0, 2)])
def test_matmul_of_strided_batches(device, rng, m, k, n):
    b = normal(rng, 3, n, k).astype(np.float16)
    agree(lambda a, b: a[:, :, ::-1] @ b.mT, device, normal(rng, 2, 3, m, k), b)


@pytest.mark.parametrize("window", [0, 37])
@pytest.mark.parametrize(("tokens", "size"), [(1, 64), (4, 20), (50, 64), (23, 20)])
def test_cached_attention(device, rng, tokens, size, window):
    keys, values = normal(rng, 2, 3, 300, 2, size).astype(np.float16)
    positions = np.int32([[240], [-2]]) + np.arange(tokens, dtype=np.int32)
    args = normal(rng, 2, tokens, 6, size), keys, values, np.int32([2, 0]), positions
    agree(lambda *args: ct.cached_attention(*args, window=window), device, *args)


@pytest.mark.parametrize(("tokens", "size", "page"), [(1, 64, 32), (2, 128, 64), (20, 64, 32), (1, 40, 8)])
def test_attention_over_quantised_pages(device, rng, tokens, size, page):
    count = 192 // page
    keys, values = (ct.asarray(rng.integers(-128, 128, (count, page, 2, size)), ct.i8, device) for _ in range(2))
    scales = rng.uniform(-0.02, 0.02, (2, count, page, 2, size // 32)).astype(np.float16)
    q, pages = rng.standard_normal((1, tokens, 6, size), np.float32), rng.permutation(count)[None]
    positions = np.arange(170 - tokens, 170)[None]

    def attend(q, keys, values, scales):
        return ct.paged_attention(q, keys, values, pages, positions, key_scales=scales[0], value_scales=scales[1])

    found = ct.jit(attend, device, strict=True)(q, keys, values, scales)
    expected = ct.jit(attend, "reference")(q, keys.to_device("reference"), values.to_device("reference"), scales)
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), atol=1e-4)


@pytest.mark.parametrize("window", [0, 70])
def test_attention_keeps_its_bits_among_other_rows_and_in_a_longer_cache(device, rng, window):
    keys, values = normal(rng, 2, 1, 400, 2, 64).astype(np.float16)
    q, slots, positions = normal(rng, 1, 20, 6, 64), np.int32([0]), np.arange(150, 170, dtype=np.int32)[None]
    attend = functools.partial(ct.cached_attention, window=window)
    (together,) = run(attend, device, q, keys, values, slots, positions, batch_invariant=True)
    for t in (0, 9, 10, 19):
        args = q[:, t : t + 1], keys[:, :170], values[:, :170], slots, positions[:, t : t + 1]
        np.testing.assert_array_equal(run(attend, device, *args, batch_invariant=True)[0], together[:, t : t + 1])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("tokens", [3, 45])
def test_attention_with_a_mask(device, rng, tokens, causal):
    mask = np.where(rng.random((tokens, 41)) < 0.3, -np.inf, normal(rng, tokens, 41)).astype(np.float32)
    mask[1] = -np.inf
    args = normal(rng, 2, 4, tokens, 24), normal(rng, 2, 2, 41, 24), normal(rng, 2, 2, 41, 7), mask
    agree(lambda *args: ct.attention(*args, causal=causal), device, *args)


@pytest.mark.parametrize("length", [1, 67, 5000])
def test_norms_and_softmax(device, rng, length):
    def rows(x, weight):
        return ct.rms_norm(x, weight), ct.l2_norm(x[:, ::-1]), ct.softmax(x), ct.softmax(x, axis=0)

    agree(rows, device, 5 * normal(rng, 6, length), normal(rng, length))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "pairs"), [(64, 32), (64, 8), (22, 9)])
def test_rope(device, rng, size, pairs, interleaved):
    args = normal(rng, 4, 3, size), normal(rng, 10, pairs, 2), np.int32([3, -1, 9, 40])
    agree(lambda *args: ct.rope(*args, interleaved=interleaved), device, *args)


def test_a_cache_write_rounds_to_nearest_even(device):
    with np.errstate(invalid="ignore", over="ignore"):
        halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
        ties = (halves[:-1] + halves[1:]) / 2
        x = np.float32([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), halves[1:] * 1.0003, halves[1:]])
        wanted = x[:4].astype(np.float16)
    cache = np.ones(wanted.shape, np.float16)
    ct.jit(ct.scatter, device, strict=True, certified=False)(cache, np.int32([0, 1, 2, 3, -1]), x)
    np.testing.assert_array_equal(cache, wanted)


@pytest.mark.parametrize(("length", "k"), [(1, 1), (5000, 1), (5000, 40), (700, 700)])
def test_top_k_ranks_ties_and_nan_as_promised(device, rng, length, k):
    special = rng.choice(np.float32([np.nan, -np.inf, 0.0, -0.0, -1]), length)
    x = np.float32([normal(rng, length).round(1), np.arange(length), special, np.full(length, np.nan)])
    for view in (lambda x: x, lambda x: x[:, ::-1]):
        for found, wanted in zip(
            *(run(lambda x, v=view: ct.top_k(v(x), k), d, x) for d in (device, "reference")), strict=True
        ):
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("store", [False, True])
@pytest.mark.parametrize(("key_size", "size", "gates"), [(32, 64, 1), (20, 37, 20)])
def test_recurrent_state(device, rng, key_size, size, gates, store):
    """The third sequence is outside the cache, and so reads the row that the first writes."""
    indices = np.int32([2, 0, 7, 1]), np.int32([1, -1, 0, 2]), np.int32([5, 2, 4, 0])

    def step(x, taps, windows, q, k, v, gate, beta, states, *indices):
        mixed, recent = ct.causal_conv(x, taps, windows, *indices, snapshots=3)
        y, latest = ct.gated_delta(q, k, v, gate, beta, states, *indices, snapshots=3, grouped=gates == 1)
        if not store:
            return mixed, y, recent, latest
        ct.scatter(windows, indices[0], recent)
        ct.scatter(states, indices[0], latest)
        return mixed, y, windows, states

    conv = normal(rng, 4, 5, 300), normal(rng, 300, 4), normal(rng, 3, 3, 3, 300)
    delta = *normal(rng, 2, 4, 5, 2, key_size) / 5, normal(rng, 4, 5, 4, size), -abs(normal(rng, 4, 5, 4, gates))
    args = *conv, *delta, abs(normal(rng, 4, 5, 4)), normal(rng, 3, 3, 4, size, key_size), *indices
    found, wanted = (run(step, d, *(each.copy() for each in args)) for d in (device, "reference"))
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)
