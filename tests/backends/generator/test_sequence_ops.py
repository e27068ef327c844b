"""The templates for attention, rotary positions and recurrent state, against the reference backend."""

import functools

import numpy as np
import pytest

import crosstie as ct
from tests.backends.vulkan.devices import gpu_shaped_device
from tests.support.devices import require_device

pytestmark = pytest.mark.slow
gpu_shaped_vulkan = functools.cache(gpu_shaped_device)


@pytest.fixture(params=["opencl", "vulkan", "vulkan-gpu-shapes"])
def device(request):
    return gpu_shaped_vulkan() if request.param == "vulkan-gpu-shapes" else require_device(request.param)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(0, 1, shape).astype(dtype)


def run(device, function, arrays, **options):
    """The results, and then the arguments as the function left them."""
    arrays = [array.copy() for array in arrays]
    step = ct.jit(function, device, strict=True, certified=False, **options)
    if device != "reference":
        assert not step.plan(*arrays).fallbacks
    return [np.asarray(result) for result in step(*arrays)] + arrays


def agree(device, function, *arrays, tolerance=2e-5, **options):
    pairs = zip(run(device, function, arrays, **options), run("reference", function, arrays), strict=True)
    for place, (found, expected) in enumerate(pairs):
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=f"array {place}")


@pytest.mark.parametrize(
    ("tokens", "heads", "key_heads", "size", "context", "window", "dtype"),
    [
        (1, 8, 2, 128, 1100, 0, np.float16),
        (3, 7, 1, 20, 70, 9, np.float32),
        (2, 2, 2, 256, 40, 0, np.float16),
        (37, 6, 2, 64, 150, 0, np.float16),
        (19, 4, 1, 128, 150, 40, np.float16),
    ],
)
def test_attention_sees_the_right_cells(device, tokens, heads, key_heads, size, context, window, dtype):
    keys, values = (normal(3, context, key_heads, size, seed=seed, dtype=dtype) for seed in (1, 2))
    positions = np.int32([[context - tokens], [0], [33]]) + np.arange(tokens, dtype=np.int32)
    positions[2, tokens // 2 :] = -1

    def attend(q, keys, values, slots, positions):
        return [ct.cached_attention(q[..., 1, :], keys, values, slots, positions, window=window)]

    q = normal(3, tokens, heads, 2, size)
    agree(device, attend, q, keys, values, np.int32([2, 0, -1]), positions, tolerance=3e-3 if tokens > 4 else 2e-5)


def test_an_attention_row_keeps_its_bits_at_any_row_count_and_context(device):
    q, keys, values = normal(4, 5, 4, 64), normal(4, 256, 2, 64, dtype=np.float16), normal(4, 256, 2, 64, seed=1)
    slots, positions = np.arange(4, dtype=np.int32), np.arange(100, 120, dtype=np.int32).reshape(4, 5)

    def attend(*arrays):
        return run(device, lambda *a: [ct.cached_attention(*a)], arrays, batch_invariant=True)[0]

    alone = attend(q[:1, :1], keys[:, :128], values[:, :128], slots[:1], positions[:1, :1])
    assert np.array_equal(alone[0, 0], attend(q, keys, values, slots, positions)[0, 0])


@pytest.mark.parametrize("device", ["vulkan", "vulkan-gpu-shapes"], indirect=True)
def test_the_last_group_joins_splits_to_the_bits_of_a_second_launch(device):
    """Each call leaves other splits in the scratch memory, so a group that read too early would be seen."""
    keys, values = (ct.constant(normal(3, 1100, 2, 72, seed=seed, dtype=np.float16)) for seed in (1, 2))

    def attend(q, positions):
        return ct.cached_attention(q, keys, values, ct.constant([2, 0, 1]), positions)

    steps = [
        ct.jit(attend, device, certified=False, disable=disabled)
        for disabled in ([], [ct.Disabled(frozenset({"kernel:last_joins"}), "to compare")])
    ]
    rng = np.random.default_rng(0)
    calls = [(normal(3, 1, 10, 72, seed=n), np.int32([[-1], [n], [rng.integers(1100)]])) for n in range(100)]
    kernels = [step.plan(*calls[0]).graph.nodes[-1].kernel for step in steps]
    if kernels[0] != "last_joins" and not device.info.software and "NVIDIA" not in device.info.driver:
        pytest.skip("its groups are not known to see each other's results")
    assert kernels == ["last_joins", "split_cells"]
    together, apart = ([np.array(step(*call)) for call in calls] for step in steps)
    assert np.array_equal(together, apart)


@pytest.mark.parametrize(("interleaved", "pairs", "normed"), [(True, 32, False), (False, 12, True)])
def test_rope_and_the_cache_writes_are_one_launch(device, interleaved, pairs, normed):
    def layer(qkv, weight, table, keys, values, positions, cells):
        q, k, v = qkv[:, :, :5], qkv[:, :, 5:6], qkv[:, :, 6:]
        q, k = (ct.rms_norm(x, weight) if normed else x for x in (q, k))
        q, k = (ct.rope(x, table, positions, interleaved=interleaved) for x in (q, k))
        ct.scatter(keys.reshape(16, 1, 64), cells, k.reshape(3, 1, 64))
        ct.scatter(values.reshape(16, 1, 64), cells, v.reshape(3, 1, 64))
        return [ct.cached_attention(q, keys, values, ct.constant([1]), positions)]

    caches = [normal(2, 8, 1, 64, seed=seed, dtype=np.float16) for seed in (1, 2)]
    arrays = (
        normal(1, 3, 7, 64),
        normal(64),
        normal(8, pairs, 2) / 2,
        *caches,
        *np.int32([[[3, 4, -1]]]),
        np.int32([11, 12, -1]),
    )
    nodes = ct.jit(layer, device, certified=False).plan(*arrays).graph.nodes
    assert [node.op.name for node in nodes if node.op.name != "copy"] == ["rope_into_cache", "cached_attention"]
    agree(device, layer, *arrays, tolerance=2e-3)
    agree(device, layer, *arrays, tolerance=2e-3, rules_off=["rope_into_cache"])


@pytest.mark.parametrize(("page", "window", "position"), [(32, 0, 70), (8, 20, 41), (32, 0, -1)])
def test_a_token_that_attention_writes_itself_keeps_its_bits(grouped_device, page, window, position):
    pages, cell = np.int32([np.arange(96 // page)[::-1]]), (96 - page - 41 // page * page) + 41 % page
    table, weight = ct.constant(normal(96, 12, 2)), ct.constant(normal(40))

    def layer(q, k, v, keys, values, positions):
        keys, values = keys.astype(ct.f16), values.astype(ct.f16)
        q, k = (ct.rope(ct.rms_norm(x, weight), table, positions) for x in (q, k))
        for cache, new in ((keys, k), (values, v)):
            ct.scatter(cache.reshape(96, 2, 40), ct.constant([cell]), new[0])
        return [ct.paged_attention(q, keys, values, ct.constant(pages), positions, window=window), keys, values]

    arrays = [normal(1, 1, heads, 40) for heads in (10, 2, 2)] + [normal(96 // page, page, 2, 40) for _ in range(2)]
    arrays.append(np.int32([[position]]))
    plan = ct.jit(layer, grouped_device, certified=False).plan(*arrays)
    assert "token_attention" in {node.op.name for node in plan.graph.nodes}
    fused, unfused = (run(grouped_device, layer, arrays, rules_off=off) for off in ([], ["token_into_attention"]))
    assert all(np.array_equal(a, b) for a, b in zip(fused, unfused, strict=True))


@pytest.mark.parametrize(("tokens", "key_size", "per_channel", "kept"), [(4, 32, False, 4), (35, 10, True, 2)])
def test_recurrent_steps_leave_their_snapshots(device, tokens, key_size, per_channel, kept):
    def layer(x, taps, gate, beta, windows, states, slots, rewind, counts):
        mixed, recent = ct.causal_conv(x, taps, windows, slots, rewind, counts, snapshots=kept)
        ct.scatter(windows, slots, recent)
        heads = (ct.tanh(mixed) / 4).reshape(4, tokens, 8, key_size)
        q, k, v = heads[:, :, :2], heads[:, :, 2:4], heads[:, :, 4:, :7]
        y, latest = ct.gated_delta(
            q, k, v, gate, beta, states, slots, rewind, counts, snapshots=kept, grouped=per_channel
        )
        ct.scatter(states, slots, latest)
        return [mixed, y]

    channels = 8 * key_size
    arrays = (
        normal(4, tokens, channels),
        normal(channels, 4),
        -abs(normal(4, tokens, 4, key_size if per_channel else 1)),
        abs(normal(4, tokens, 4)) / 3,
        normal(4, kept, 3, channels),
        normal(4, kept, 4, 7, key_size),
        *np.int32([[2, 0, 3, -1], [1, -1, 0, 0], [tokens, tokens - 1, 1, 0]]),
    )
    agree(device, layer, *arrays)
    fused, unfused = (run(device, layer, arrays, rules_off=off) for off in ([], ["snapshots_into_cache"]))
    assert all(np.array_equal(a, b) for a, b in zip(fused, unfused, strict=True))
