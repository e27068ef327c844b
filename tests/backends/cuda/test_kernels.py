"""Each tuned kernel against `reference`, on a GPU or under the emulator."""

from dataclasses import replace

import numpy as np
import pytest

import crosstie as ct
from crosstie.core.graph import dtypes
from crosstie.core.graph.formats import FORMATS
from crosstie.plugins.architectures.batch import Batch
from crosstie.plugins.architectures.paged import Paged
from tests.support.devices import on_devices

pytestmark = on_devices("cuda")
TILED = [
    "f16",
    "bf16",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
]
SCALES_AT = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def normal(rng, *shape, dtype=np.float32):
    return rng.normal(0, 1, shape).astype(dtype)


def weight(rng, name, *shape):
    dtype = dtypes.dtype_of(name)
    if dtype not in FORMATS:
        return ct.constant(normal(rng, *shape) / 16, dtype)
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // dtype.block, dtype.itemsize), np.uint8)
    for at in SCALES_AT.get(name, (0,)):
        blocks[..., at : at + 2] = (normal(rng, *blocks.shape[:-1], 1) / 2000).astype(np.float16).view(np.uint8)
    return ct.constant(blocks.reshape(*shape[:-1], -1), dtype)


def run(device, function, *arguments, **options):
    """The results, then the arguments as the function left them."""
    arguments = [np.array(argument) for argument in arguments]
    results = ct.jit(function, device, strict=True, **options)(*arguments)
    return [*map(np.asarray, results if isinstance(results, tuple | list) else [results]), *arguments]


def check(device, function, *arguments, kernels, tolerance=3e-3, **options):
    plan = ct.jit(function, device, **options).plan(*arguments)
    if ct.find_device(device).context.chip.capability != 90:
        kernels = [name.replace("attend_warpgroups", "attend_many") for name in kernels]
    assert [node.kernel for node in plan.graph.nodes if node.op.name not in ("copy", "map", "gather")] == kernels
    found = run(device, function, *arguments, **options)
    for got, expected in zip(found, run("reference", function, *arguments), strict=True):
        got, expected = got.astype(np.float64), expected.astype(np.float64)
        assert np.abs(got - expected).max() <= tolerance * np.abs(expected).max()
    return found


@pytest.mark.parametrize("name", TILED)
def test_tiles_lose_nothing_and_multiply(device, rng, name):
    columns = 512 if dtypes.dtype_of(name).block == 256 else 352
    table, ids = weight(rng, name, 41, columns), np.arange(-1, 43, dtype=np.int32)
    check(device, lambda ids: ct.embed(table, ids), ids, kernels=["tiled_embed"], tolerance=1e-7)
    check(device, lambda x: ct.linear(x, table), normal(rng, 3, columns), kernels=["tiled_matvec"])


@pytest.mark.parametrize("rows", [1, 5, 19, 40, 150])
def test_products_of_a_layer(device, rng, rows):
    types = {"q": "Q4_K", "k": "Q4_K", "v": "Q6_K", "gate": "Q4_0", "up": "Q4_0"}
    w = {name: weight(rng, kind, 24 if name in "kv" else 128, 768) for name, kind in types.items()}
    down, norm = weight(rng, "Q8_0", 50, 128), ct.constant(1 + normal(rng, 768) / 4)

    def layer(x, y, residual):
        h, g = ct.rms_norm(x, norm), ct.rms_norm(y, norm)
        mixed = ct.linear(ct.silu(ct.linear(g, w["gate"])) * ct.linear(g, w["up"]), down) + residual
        return ct.linear(h, w["q"]), ct.linear(h, w["k"]) * 2, ct.linear(h, w["v"]), mixed

    arguments = normal(rng, rows, 768) * 1e5, normal(rng, rows, 768) * 1e-2, normal(rng, rows, 50) / 100
    check(device, layer, *arguments, kernels=["tiled_matmul" if rows > 16 else "tiled_matvec"] * 3)


def test_a_last_wave_of_smaller_blocks_changes_no_bit(device, rng, monkeypatch):
    columns = 128 * ct.find_device(device).context.chip.multiprocessors + 200
    gate, up, x = weight(rng, "Q4_0", columns, 128), weight(rng, "Q4_0", columns, 128), normal(rng, 100, 128)

    def gated(x):
        return ct.linear(x, gate) * ct.linear(x, up)

    found = []
    for launch_cycles in (-1e9, 1e9):
        monkeypatch.setattr("crosstie.backends.cuda.matmul._LAUNCH_CYCLES", launch_cycles)
        found.append(check(device, gated, x, kernels=["tiled_matmul"])[0])
    np.testing.assert_array_equal(*found)


def test_a_weight_keeps_its_tiles_beside_one_that_has_none(device, rng):
    weights, x = [weight(rng, name, 32, 256) for name in ("f32", "Q4_0")], normal(rng, 1, 256)
    plan = ct.jit(lambda x: [ct.linear(x, w) for w in weights], device).plan(x)
    assert [node.kernel == "tiled_matvec" for node in plan.graph.nodes] == [False, True]


def test_a_product_keeps_its_bits_in_any_batch(device, rng):
    matrix, norm, x = weight(rng, "Q4_K", 70, 4096), ct.constant(normal(rng, 4096)), normal(rng, 35, 4096)
    alone, few, many = (
        run(device, lambda x: ct.linear(ct.rms_norm(x, norm), matrix), x[-rows:], batch_invariant=True)[0][-1]
        for rows in (1, 4, 35)
    )
    assert alone.tobytes() == few.tobytes() == many.tobytes()


@pytest.mark.parametrize(("rows", "shared"), [(3, True), (3, False), (40, True)])
def test_experts(device, rng, rows, shared):
    experts, ids = weight(rng, "Q5_K", 5, 40, 256), rng.choice(np.int32([-1, 0, 2, 4, 9]), (rows, 2))
    x = normal(rng, rows, 1 if shared else 2, 256)
    check(
        device,
        lambda x, ids: ct.expert_linear(x, experts, ids),
        x,
        ids,
        kernels=[f"tiled_mat{'mul' if rows > 8 else 'vec'}"],
    )


@pytest.mark.parametrize(("rows", "product"), [(1, "tiled_matvec"), (37, "tiled_matmul")])
def test_a_layer_of_experts_takes_five_steps_and_keeps_its_bits(device, rng, rows, product):
    stacks = [weight(rng, name, 6, 256, 256) for name in ("Q4_K", "Q4_K", "Q6_K")]
    norm, router, x = ct.constant(normal(rng, 256)), weight(rng, "f32", 130, 256), normal(rng, rows, 256)

    def layer(x):
        h = ct.rms_norm(x, norm)
        best, ids = ct.top_k(ct.linear(h, router), 3)
        ids = ids % 6
        gate, up = (ct.expert_linear(h[:, None], stack, ids) for stack in stacks[:2])
        return x + ct.sum(ct.expert_linear(ct.silu(gate) * up, stacks[2], ids) * ct.softmax(best)[..., None], axis=1)

    kernels = ["score_rows", "bounded_top_k", product, product, "mix_experts"]
    together = check(device, layer, x, kernels=kernels, batch_invariant=True)[0]
    assert run(device, layer, x[-1:], batch_invariant=True)[0].tobytes() == together[-1:].tobytes()


def attention_layer(rng, size, context, *, window=0, normed=False, interleaved=False):
    table = ct.constant(rng.uniform(-1, 1, (context, size // 4, 2)).astype(np.float32))
    norms = [ct.constant(1 + normal(rng, size) / 4) for _ in range(2)]

    def layer(q, k, v, keys, values, slots, positions, cells):
        q, gate = q[..., :size], q[..., size:]
        if normed:
            q, k = ct.rms_norm(q, norms[0]), ct.rms_norm(k, norms[1])
        q, k = (ct.rope(x, table, positions, interleaved=interleaved) for x in (q, k))
        for cache, rows in ((keys, k), (values, v)):
            ct.scatter(cache.reshape(-1, *cache.shape[2:]), cells, rows.reshape(-1, *cache.shape[2:]))
        attend = ct.paged_attention if slots.ndim == 2 else ct.cached_attention
        return attend(q, keys, values, slots, positions, window=window) * ct.sigmoid(gate)

    return layer


def indices(slots, positions, context):
    slots, positions = np.array(slots, np.int32), np.array(positions, np.int32)
    return slots, positions, np.where(positions < 0, -1, slots[:, None] * context + positions).ravel().astype(np.int32)


@pytest.mark.parametrize(
    ("size", "heads", "positions", "options", "kernel"),
    [
        (128, 8, [[0]], dict(interleaved=True), "attend_few"),
        (128, 14, [[5], [300]], dict(normed=True), "attend_few"),
        (256, 10, [[40]], dict(normed=True), "attend_few"),
        (64, 6, [[254, 255, 256, -1], [-1] * 4, [896, 897, 898, 899]], dict(normed=True), "attend_few"),
        (256, 4, [[700], [70]], dict(window=300, normed=True), "attend_few"),
        (16, 2, [[*range(500, 512)]] * 3, dict(window=5), "attend_few"),
        (128, 6, [[*range(100, 137), -1, -1, -1]], dict(interleaved=True), "attend_warpgroups"),
        (64, 2, [[*range(700, 840)]], dict(window=200, normed=True), "attend_warpgroups"),
        (80, 4, [[*range(100, 137), -1, -1, -1]], dict(interleaved=True), "attend_many"),
        (256, 4, [[*range(20)], [*range(880, 900)]], dict(window=50, normed=True), "attend_many"),
    ],
)
def test_attention_step(device, rng, size, heads, positions, options, kernel):
    batch, context = np.shape(positions), 900
    q, k, v = normal(rng, *batch, heads, 2 * size), normal(rng, *batch, 2, size), normal(rng, *batch, 2, size)
    caches = [normal(rng, 3, context, 2, size, dtype=np.float16) for _ in range(2)]
    where = indices([2, 0, 1][: batch[0]], positions, context)
    check(device, attention_layer(rng, size, context, **options), q, k, v, *caches, *where, kernels=[kernel])


@pytest.mark.parametrize(
    ("page", "positions", "window", "kernel"),
    [
        (64, [[254, 255, 256, -1], [-1] * 4, [892, 893, 894, 895]], 0, "attend_few"),
        (16, [[700], [70]], 300, "attend_few"),
        (64, [[*range(100, 137), -1, -1, -1]], 0, "attend_warpgroups"),
        (16, [[*range(20)], [*range(876, 896)]], 50, "attend_warpgroups"),
    ],
)
def test_pages_give_the_bits_of_a_slot(device, rng, page, positions, window, kernel):
    """The last sequence also sees what the first one writes, in a page that they share."""
    (sequences, tokens), context, size = np.shape(positions), 896, 64
    layer, positions = attention_layer(rng, size, context, window=window), np.array(positions, np.int32)
    new = [normal(rng, sequences, tokens, *shape) for shape in ((4, 2 * size), (2, size), (2, size))]
    pools = [normal(rng, 3 * context // page, page, 2, size, dtype=np.float16) for _ in range(2)]
    pages = rng.permutation(len(pools[0])).reshape(3, -1)[:sequences].astype(np.int32)
    slots = [pool[pages].reshape(sequences, context, 2, size) for pool in pools]

    def where():
        cells = np.take_along_axis(pages, positions // page, 1) * page + positions % page
        return pages, positions, np.where(positions < 0, -1, cells).ravel()

    expected = run(device, layer, *new, *slots, *indices(range(sequences), positions, context))[0]
    assert run(device, layer, *new, *pools, *where())[0].tobytes() == expected.tobytes()
    if sequences > 1:
        pages[-1, positions[-1, 0] // page - 1] = pages[0, positions[0, 0] // page]
    check(device, layer, *new, *pools, *where(), kernels=[kernel])


@pytest.mark.parametrize(
    ("size", "positions", "kernel"),
    [
        (128, [[700, 701], [35, 36]], "attend_few"),
        (64, [[*range(100, 140)]], "attend_warpgroups"),
        (192, [[*range(100, 120)]], "attend_many"),
    ],
)
def test_a_quantised_cache_is_written_by_its_attention(device, rng, size, positions, kernel):
    """The second sequence sees what the first one writes, in a page that they share."""
    positions, table = np.int32(positions), ct.constant(rng.uniform(-1, 1, (768, size // 4, 2)).astype(np.float32))
    pages = rng.permutation(96).reshape(2, 48)[: len(positions)].astype(np.int32)
    pages[1:, 1] = pages[0, 43]

    def layer(q, k, v, pages, positions, slots, *arrays):
        q, k = (ct.rope(x, table, positions) for x in (q, k))
        state = [
            Paged(cells.astype(ct.i8), pages, scales) for cells, scales in zip(arrays[:2], arrays[2:], strict=True)
        ]
        mixed = Batch(*[positions] * 3, *[slots] * 3, 768, 768).attend(q, k, v, state)
        return mixed, *(each.read(slots, 768) for each in state)

    new = [normal(rng, *positions.shape, heads, size) for heads in (4, 2, 2)]
    caches = [*rng.integers(-127, 128, (2, 96, 16, 2, size), np.int8)]
    caches += [*rng.uniform(0.01, 0.02, (2, 96, 16, 2, size // 32)).astype(np.float16)]
    arguments = *new, pages, positions, np.arange(len(pages), dtype=np.int32), *caches
    check(device, layer, *arguments, kernels=["generic", kernel])  # The first finds the cells.


@pytest.mark.parametrize(("position", "window"), [(4400, 0), (700, 0), (4499, 2500)])
def test_more_splits_than_registers_hold(device, rng, monkeypatch, position, window):
    variants, size, context = ct.find_device(device)._variants, 64, 4500
    monkeypatch.setattr(variants, "chip", replace(variants.chip, multiprocessors=132))
    q, k, v = normal(rng, 1, 1, 4, 2 * size), normal(rng, 1, 1, 2, size), normal(rng, 1, 1, 2, size)
    caches = [normal(rng, 1, context, 2, size, dtype=np.float16) for _ in range(2)]
    layer, where = attention_layer(rng, size, context, window=window), indices([0], [[position]], context)
    check(device, layer, q, k, v, *caches, *where, kernels=["attend_few"])


def test_many_sequences_keep_the_bits_of_one(device, rng):
    """There are too many for each split to have a block."""
    count, context = 4 * ct.find_device(device).context.chip.multiprocessors, 900
    keys, values = normal(rng, 2, 1, context, 2, 16, dtype=np.float16)
    q, slots = normal(rng, count, 1, 2, 16), np.zeros(count, np.int32)
    positions = np.linspace(0, context - 1, count, dtype=np.int32)[:, None]
    options = dict(kernels=["attend_few"], batch_invariant=True)
    together = check(device, ct.cached_attention, q, keys, values, slots, positions, **options)[0]
    alone = check(device, ct.cached_attention, q[-1:], keys, values, slots[-1:], positions[-1:], **options)[0]
    assert alone.tobytes() == together[-1:].tobytes()


def test_a_query_keeps_its_bits_whenever_its_keys_were_written(device, rng):
    size, context, tokens = 64, 400, 36
    layer, positions = attention_layer(rng, size, context, normed=True), np.arange(240, 240 + tokens)[None]
    rows = [normal(rng, 1, tokens, 6, 2 * size), normal(rng, 1, tokens, 2, size), normal(rng, 1, tokens, 2, size)]
    caches = [normal(rng, 1, context, 2, size, dtype=np.float16) for _ in range(2)]
    together, _, _, _, *written = run(
        device, layer, *rows, *caches, *indices([0], positions, context), batch_invariant=True
    )
    for part in (slice(15, 16), slice(16, 17), slice(13, 17)):
        stale = [
            np.where(np.arange(context)[:, None, None] < 240 + part.start, a, b)
            for a, b in zip(written, caches, strict=False)
        ]
        where = indices([0], positions[:, part], context)
        apart = run(device, layer, *(x[:, part] for x in rows), *stale, *where, batch_invariant=True)[0]
        assert apart.tobytes() == together[:, part].tobytes()


def test_a_write_after_the_attention_is_not_moved_before_it(device, rng):
    table, where = ct.constant(normal(rng, 16, 8, 2)), indices([0], [[3]], 16)

    def layer(q, k, v, keys, values, slots, positions, cells):
        q, k = (ct.rope(x, table, positions) for x in (q, k))
        seen = ct.cached_attention(q, keys, values, slots, positions)
        for cache, rows in ((keys, k), (values, v)):
            ct.scatter(cache.reshape(16, 1, 16), cells, rows.reshape(1, 1, 16))
        return seen

    arguments = [*normal(rng, 3, 1, 1, 1, 16), *normal(rng, 2, 1, 16, 1, 16, dtype=np.float16), *where]
    np.testing.assert_allclose(run(device, layer, *arguments)[0], run("reference", layer, *arguments)[0], atol=1e-2)


@pytest.mark.parametrize(("tokens", "size", "gates", "snapshots"), [(1, 128, 1, 1), (4, 32, 32, 4), (37, 16, 1, 2)])
@pytest.mark.parametrize("borrowing", [False, True], ids=["padding", "outside-slots"])
def test_delta_layer(device, rng, tokens, size, gates, snapshots, borrowing):
    channels = 8 * size
    taps, norm = ct.constant(normal(rng, channels, 4)), ct.constant(normal(rng, size))

    def layer(x, gate, beta, z, windows, states, *where):
        mixed, recent = ct.causal_conv(x, taps, windows, *where, snapshots=snapshots)
        ct.scatter(windows[:, :snapshots], where[0], recent)
        heads = ct.silu(mixed).reshape(3, tokens, 8, size)
        normed = ct.l2_norm(heads[:, :, :4])
        q, k, v = normed[:, :, :2], normed[:, :, 2:], heads[:, :, 4:]
        y, latest = ct.gated_delta(q, k, v, gate, beta, states, *where, snapshots=snapshots, grouped=tokens == 4)
        ct.scatter(states[:, :snapshots], where[0], latest)
        return ct.rms_norm(y, norm) * z

    arguments = [
        normal(rng, 3, tokens, channels),
        -abs(normal(rng, 3, tokens, 4, gates)) / 4,
        rng.random((3, tokens, 4), np.float32),
        normal(rng, 3, tokens, 4, size),
        normal(rng, 3, 4, 3, channels),
        normal(rng, 3, 4, 4, size, size),
        np.int32([0, -1, 5] if borrowing else [2, -1, 1]),
        np.int32([3, 0, 1 if borrowing else -1]),
        np.int32([tokens, tokens * borrowing, (tokens + 1) // 2]),
    ]
    kernels = ["channel_conv", "register_delta", "short_norm"]
    fused = check(device, layer, *arguments, kernels=kernels, tolerance=1e-4)
    copied = run(device, layer, *arguments, rules_off=["snapshots_into_cache"])
    assert [each.tobytes() for each in fused] == [each.tobytes() for each in copied]


@pytest.mark.parametrize(("length", "k"), [(130, 130), (4100, 64), (70000, 1), (70000, 256)])
def test_top_k(device, rng, length, k):
    x = np.stack([normal(rng, length), np.round(normal(rng, length)) * 0, np.full(length, -np.inf, np.float32)])
    x[:, 5], x[0, -1] = np.nan, np.inf
    found, expected = (run(each, lambda x: ct.top_k(x, k), x) for each in (device, "reference"))
    np.testing.assert_array_equal(found[1], expected[1])
    np.testing.assert_array_equal(found[0], expected[0])


def half(rng, *shape):
    return normal(rng, *shape, dtype=np.float16)


@pytest.mark.parametrize(("m", "n", "k"), [(40, 72, 24), (57, 131, 75), (64, 32, 1100), (136, 136, 330)])
@pytest.mark.parametrize("flipped", [False, True])
def test_narrow_products(device, rng, m, n, k, flipped):
    a, b = (half(rng, *(shape[::-1] if flipped else shape)) for shape in ((m, k), (k, n)))

    def product(a, b, bias):
        return (a.T @ b.T if flipped else a @ b) + bias

    check(device, product, a, b, half(rng, n), kernels=["tensor_contract"], tolerance=1e-5)


def test_convolutions_keep_their_channels_last(device, rng):
    filters = [ct.constant(half(rng, 16, channels, 3, 3) / 8, ct.f16) for channels in (3, 16, 16)]

    def network(x):
        for weights in filters:
            x = ct.relu(ct.conv(x, weights, padding=1)).astype(ct.f16)
        return x

    x = half(rng, 2, 3, 9, 10)
    check(device, network, x, kernels=["tensor_contract"] * 3)
    for off, channel_stride in (((), 2), (["channels_last"], 2 * 11 * 12)):
        last = ct.jit(network, device, rules_off=off).plan(x).graph.nodes[-1]
        assert last.inputs[1].strides[-3] == channel_stride


@pytest.mark.parametrize("dtype", [ct.f16, ct.bf16], ids=str)
def test_an_encoder_layer_attends_in_three_kernels(device, rng, dtype):
    pairs = [[ct.constant(normal(rng, *shape) / 8, dtype) for shape in ((64, 64), (64,))] for _ in range(4)]

    def layer(x, mask):
        x = x.astype(dtype)
        heads = (ct.linear(x, *pair).astype(dtype).reshape(1, 70, 2, 32).transpose(0, 2, 1, 3) for pair in pairs[:3])
        mixed = ct.attention(*heads, mask).astype(dtype).transpose(0, 2, 1, 3).reshape(70, 64)
        return ct.linear(mixed, *pairs[3])

    kernels = ["tensor_contract", "tensor_flash", "tensor_contract"]
    check(device, layer, normal(rng, 70, 64), normal(rng, 70), kernels=kernels, tolerance=2e-2)
