"""The tuned products, on repacked weights."""

from dataclasses import replace

import numpy as np
import pytest

import crosstie as ct
from crosstie.backends.generator.planes import Planes
from crosstie.core.graph.dtypes import Q4_0, Q4_K, Q6_K, Q8_0, QUANTISED_TYPES, WEIGHT_TYPES, dtype_of
from tests.backends.generator.weights import random_weights
from tests.backends.vulkan.devices import gpu_shaped_device
from tests.support.devices import require_feature


def run(device, function, *arrays, kernel=None):
    jitted = ct.jit(function, device, strict=True, certified=False)
    assert kernel is None or {node.kernel for node in jitted.plan(*arrays).graph.nodes} == {*kernel.split()}
    return [np.asarray(result) for result in jitted(*arrays)]


def assert_close(device, function, *arrays, kernel, within=0.012):
    for place, pair in enumerate(
        zip(run(device, function, *arrays, kernel=kernel), run("reference", function, *arrays), strict=True)
    ):
        assert np.linalg.norm(pair[0] - pair[1]) <= within * np.linalg.norm(pair[1]), f"result {place}"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 1, shape).astype(np.float32)


@pytest.mark.parametrize("dtype", QUANTISED_TYPES, ids=str)
def test_planes_are_hardly_larger_than_the_file(dtype):
    assert Planes(dtype, 4096).pitch <= 4096 // dtype.block * dtype.itemsize * (1.2 if dtype.name == "Q2_K" else 1.06)


def test_repacking_loses_nothing(grouped_device):
    tables = [random_weights(dtype, 5, 768) for dtype in QUANTISED_TYPES]
    ids = np.int32([4, 0, 9, -1, 2])
    assert_close(
        grouped_device, lambda ids: [ct.embed(table, ids) for table in tables], ids, kernel="planes", within=1e-7
    )


def test_every_weight_type_multiplies(grouped_device):
    weights = [random_weights(dtype, 37, 1280) for dtype in WEIGHT_TYPES]
    assert_close(grouped_device, lambda x: [ct.linear(x, w) for w in weights], normal(1, 1280), kernel="matvec")


@pytest.mark.parametrize("depth", [256, 1280])
def test_a_row_keeps_its_bits_among_any_others(grouped_device, depth):
    gate, up, third = (random_weights(dtype, n, depth) for dtype, n in ((Q4_K, 70), (Q6_K, 70), (ct.bf16, 9)))
    norm, bias = ct.constant(normal(depth, seed=1)), ct.constant(normal(9))

    def layer(x):
        h = ct.rms_norm(x[:, :depth], norm)
        return [ct.silu(ct.linear(h, gate)) * ct.linear(h, up), ct.linear(h, third, bias)]

    # One of these rows is aligned, and three are not.
    x = normal(3, depth + 1)
    assert_close(grouped_device, layer, x, kernel="matvec", within=0.03)
    for alone, together in zip(run(grouped_device, layer, x[2:]), run(grouped_device, layer, x), strict=True):
        np.testing.assert_array_equal(alone[0], together[2])


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "sizes"), [(1024, {128, 256}), (2304, {128, 256}), (8448, {64, 128, 256})])
def test_large_groups_change_no_bit(depth, sizes):
    """The longest row is more than a large group takes in one pass, so a launch of small groups stages it."""
    gate, up, third = (random_weights(dtype, n, depth) for dtype, n in ((Q4_K, 70), (Q6_K, 70), (Q8_0, 21)))
    norm, x, found = ct.constant(normal(depth, seed=1)), normal(1, depth), []

    def layer(x):
        h, apart = ct.rms_norm(x, norm), ct.rms_norm(x, norm, eps=0.5)
        gated = [ct.silu(ct.linear(each, gate)) * ct.linear(each, up) for each in (h, apart)]
        return [*gated, ct.linear(h, third), ct.linear(x, up)]

    for large_group, threads in ((0, {64}), (256, sizes)):
        generator = gpu_shaped_device()._generator
        generator.target = replace(generator.target, threads=64, units=4, large_group=large_group)
        nodes = ct.jit(layer, generator.device, certified=False).plan(x).graph.nodes
        assert {launch.kernel.threads for node in nodes for launch in generator.launches(node)} == threads
        found.append(run(generator.device, layer, x))
    for small, large in zip(*found, strict=True):
        np.testing.assert_array_equal(small, large)


def test_experts_and_weights_that_are_not_whole_constants(grouped_device):
    quantised, halves = (random_weights(dtype, 11, 64, experts=3) for dtype in (Q4_0, ct.f16))
    sliced = random_weights(Q8_0, 12, 64)

    def products(x, ids):
        return [
            ct.expert_linear(x, quantised, ids),
            ct.expert_linear(x[:, :1], halves, ids),
            ct.linear(x[0], sliced[1::2]),
        ]

    assert_close(grouped_device, products, normal(2, 2, 64), np.int32([[2, 0], [7, -1]]), kernel="matvec")


def test_prompts_in_tiles(grouped_device):
    gate, up, values = (random_weights(dtype, 70, 256, seed) for seed, dtype in enumerate((Q4_K, Q4_K, Q8_0)))
    halves, brains, singles = (random_weights(dtype, 150, 256) for dtype in (ct.f16, ct.bf16, ct.f32))
    norm = ct.constant(normal(256, seed=1))

    def layer(x, residual):
        h = ct.rms_norm(x, norm)
        fused = [ct.silu(ct.linear(h, gate)) * ct.linear(h, up), ct.linear(h, values) + residual, ct.linear(h, halves)]
        return [
            *fused,
            ct.linear(x * 1e5, brains),
            ct.linear(ct.rms_norm(x + 1, norm), singles),
            x[:, :77] @ x[::-1, 3:80].T,
        ]

    assert_close(grouped_device, layer, normal(133, 256), normal(133, 70), kernel=None, within=0.03)


@pytest.mark.parametrize(("dtype", "rows_of_x"), [(Q4_0, 1), (ct.f16, 3)], ids=str)
def test_rows_that_are_grouped_by_expert_keep_their_bits(grouped_device, dtype, rows_of_x):
    rng, weights = np.random.default_rng(0), random_weights(dtype, 11, 64, experts=5)
    ids = rng.choice(np.int32([-1, 0, 2, 3, 9]), (100, 3), p=[0.1, 0.5, 0.01, 0.2, 0.19])
    x = rng.standard_normal((100, rows_of_x, 64), np.float32)
    step = ct.jit(lambda x, ids: ct.expert_linear(x, weights, ids), grouped_device, batch_invariant=True, check=False)
    assert [step.plan(x[:rows], ids[:rows]).graph.nodes[-1].kernel for rows in (5, 100)] == ["matvec", "grouped_matvec"]
    apart = [np.asarray(step(x[first : first + 5], ids[first : first + 5])) for first in range(0, 100, 5)]
    np.testing.assert_array_equal(np.asarray(step(x, ids)), np.concatenate(apart))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("types", "depth"), [((Q4_K, Q6_K, "Q2_K"), 512), (("Q8_0", "IQ4_NL", "Q5_1"), 96)], ids=["blocks", "odd"]
)
def test_integer_tiles_agree_with_the_matvec(types, depth):
    device = gpu_shaped_device()
    require_feature("integer_dot" in device.features, f"{device.info.description} has no dot product of bytes")
    gate, up, third = (random_weights(dtype_of(dtype), n, depth) for dtype, n in zip(types, (70, 70, 9), strict=True))
    norm, bias = ct.constant(normal(depth, seed=1)), ct.constant(normal(9))

    def layer(x):
        h = ct.rms_norm(x, norm)
        return [ct.silu(ct.linear(h, gate)) * ct.linear(h, up), ct.linear(h, third, bias)]

    off, x = [ct.Disabled(frozenset({"kernel:matrix"}), "a test")], normal(67, depth)
    tiled, by_rows = (ct.jit(layer, device, check=False, disable=off, batch_invariant=flag) for flag in (False, True))
    assert {node.kernel for node in tiled.plan(x).graph.nodes} == {"integer_tiles"}
    for found, expected in zip(tiled(x), map(np.asarray, by_rows(x)), strict=True):
        np.testing.assert_allclose(np.asarray(found), expected, atol=1e-5 * abs(expected).max())
