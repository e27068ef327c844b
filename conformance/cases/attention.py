"""Rotary positions and attention."""

import numpy as np

import crosstie as ct
from crosstie.conformance.harness.catalogue import case, grid, rows_of
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging.data import LAYOUTS, WRITABLE_LAYOUTS
from crosstie.core.graph.dtypes import DType, bf16, f16, f32, i8
from crosstie.core.tracing.tensor import Tensor

SHARP = 2.5
"""Scales queries, so that a few keys decide each result and a key that is missed shows."""


def rope_table(bench: Bench, positions: int, pairs: int) -> Tensor:
    angles = np.arange(positions)[:, None] * 10000.0 ** -(np.arange(pairs) / max(pairs, 1))
    return ct.constant(np.stack([np.cos(angles), np.sin(angles)], -1), f32)


@case(
    "rope",
    "Ops",
    grid(interleaved=[0, 1], pairs=[32, 8]) + grid(layout="padded") + grid(outside=1),
    rows_of("size pairs", (64, 32), (128, 64), (256, 32), (6, 3), (7, 2), interleaved=[0, 1], rows=[1, 4, 130])
    + grid(layout=LAYOUTS, interleaved=[0, 1])
    + grid(into=WRITABLE_LAYOUTS),
)
def rope(
    bench: Bench,
    interleaved: int = 0,
    layout: str = "dense",
    into: str = "dense",
    rows: int = 4,
    heads: int = 3,
    size: int = 64,
    pairs: int = 32,
    outside: int = 0,
) -> Tensor:
    bench.special = bool(outside)
    positions = np.resize([-1, 300, 5], rows) if outside else bench.rng.integers(1, 300, rows)
    x, table = bench.random((rows, heads, size), f32, layout), rope_table(bench, 300, pairs)
    return bench.into(ct.rope(x, table, bench.indices(positions), interleaved=bool(interleaved)), into)


@case(
    "attention",
    "Ops",
    grid(causal=[0, 1], mask=["none", "dense"])
    + grid(dtype=[f16, bf16])
    + grid(layout="padded")
    + rows_of("tokens length size group", (1, 300, 128, 4), (33, 37, 20, 1), causal=1),
    rows_of("tokens length", (1, 1), (1, 1025), (4, 130), (16, 16), (70, 70), (9, 5), size=[64, 128, 256], causal=1)
    + grid(dtype=[f32, f16, bf16], query=[f32, f16], mask=["none", "broadcast"], tokens=[1, 33], length=65)
    + grid(layout=LAYOUTS, causal=[0, 1])
    + grid(mask=["unaligned", "transposed", "padded"])
    + grid(group=[1, 3, 8], batch=[1, 3])
    + grid(size=[1, 7, 80], value_size=[0, 24])
    + grid(into=["unaligned", "transposed"])
    + grid(tokens=256, length=512, dtype=[f32, f16], causal=1, batch=1),
)
def attention(
    bench: Bench,
    dtype: DType = f32,
    query: DType = f32,
    causal: int = 0,
    mask: str = "none",
    layout: str = "dense",
    into: str = "dense",
    batch: int = 2,
    group: int = 2,
    tokens: int = 8,
    length: int = 24,
    size: int = 64,
    value_size: int = 0,
) -> Tensor:
    q = bench.random((batch, 2 * group, tokens, size), query, layout, scale=SHARP)
    k, v = (bench.random((batch, 2, length, each), dtype, layout) for each in (size, value_size or size))
    shape = (batch, 2 * group, tokens, length)
    added = np.where(bench.rng.random(shape) < 0.3, -np.inf, bench.rng.standard_normal(shape))
    return bench.into(
        ct.attention(q, k, v, None if mask == "none" else bench.array(added, f32, mask), bool(causal)), into
    )


@case("attention", "Ops", grid(dtype=[f32, f16]), grid(dtype=[f32, f16, bf16], tokens=[1, 130], length=[24, 300]))
def attention_under_the_least_float(bench: Bench, dtype: DType = f32, tokens: int = 33, length: int = 70) -> Tensor:
    """Published models hide a key with that number. A query that has it for every key then weighs them all alike."""
    bench.special = True
    q = bench.random((1, 2, tokens, 64), dtype, scale=SHARP)
    k, v = (bench.random((1, 2, length, 64), dtype) for _ in range(2))
    hidden = bench.rng.random((1, 2, tokens, length)) < 0.3
    hidden[0, 0, -1], hidden[0, 1, 0, :-1] = True, True
    return ct.attention(q, k, v, bench.array(np.where(hidden, np.finfo(np.float32).min, 0.0)))


@case(
    "cached_attention",
    "Ops",
    grid(size=[64, 128], tokens=[1, 32])
    + grid(sequences=3, tokens=[1, 4], padded=1)
    + grid(context=2048, last=1500)
    + grid(window=20, tokens=4)
    + grid(dtype=f32, size=20),
    grid(size=[32, 64, 128, 256], group=[1, 4], tokens=[1, 4, 16, 70])
    + grid(last=[0, 1, 31, 32, 63, 64, 127, 128, 255])
    + grid(group=[2, 3, 7, 8, 16], tokens=[1, 32])
    + rows_of("context last", (4096, 4095), (4096, 2049), (4096, 17), (1000, 999), size=[64, 128], tokens=[1, 5, 16])
    + rows_of("context last tokens size", (1024, 511, 512, 64), (1024, 900, 128, 128), (16384, 16000, 1, 64), group=3)
    + grid(sequences=[2, 4, 16], tokens=[1, 3], padded=[0, 1])
    + grid(tokens=[32, 70], padded=1, size=[64, 128])
    + grid(window=[1, 33, 128, 500], tokens=[1, 40])
    + grid(dtype=[f32, bf16], tokens=[1, 32])
    + grid(size=[8, 20, 80, 96], tokens=[1, 32])
    + grid(layout=["unaligned", "padded", "transposed"], tokens=[1, 32])
    + grid(cache=["offset", "unaligned", "padded"], tokens=[1, 32])
    + grid(into=["unaligned", "padded"], tokens=[1, 32]),
)
def cached_attention(
    bench: Bench,
    dtype: DType = f16,
    layout: str = "dense",
    cache: str = "dense",
    into: str = "dense",
    sequences: int = 1,
    tokens: int = 1,
    group: int = 2,
    size: int = 64,
    context: int = 256,
    last: int = 200,
    window: int = 0,
    padded: int = 0,
) -> Tensor:
    """The cells that no query may see hold huge values. The first sequence ends at `last`, and the others earlier."""
    rng, count = bench.rng, sequences + (context <= 1024)
    slots, ends = rng.permutation(count)[:sequences], np.append(last, rng.integers(0, last + 1, sequences - 1))
    positions = np.maximum(ends[:, None] - np.arange(tokens)[::-1], -1)
    keys, values = (rng.standard_normal((count, context, 2, size), np.float32) for _ in range(2))
    for slot, end in zip(slots, ends, strict=True):
        values[slot, end + 1 :] = 6e4
        keys[slot, end + 1 : end + 9] *= 50
    if padded:
        positions[:, max(tokens * 2 // 3, 1) :] = -1
        positions[1::2], slots[1::2] = -1, -1
    q = bench.random((sequences, tokens, 2 * group, size), f32, layout, scale=SHARP)
    caches = bench.array(keys, dtype, cache), bench.array(values, dtype, cache)
    return bench.into(
        ct.cached_attention(q, *caches, bench.indices(slots), bench.indices(positions), window=window), into
    )


@case(
    "paged_attention",
    "Ops",
    grid(tokens=[1, 32]) + grid(sequences=3, tokens=4, padded=1, page=16) + grid(window=70, page=8) + grid(dtype=i8),
    grid(page=[1, 24, 32, 256], tokens=[1, 32])
    + grid(last=[0, 63, 64, 127, 128])
    + rows_of("last tokens size", (2047, 1, 128), (1500, 5, 64), (700, 70, 128), (300, 40, 256), group=4)
    + grid(sequences=[4, 16], tokens=[1, 3])
    + grid(sequences=2, tokens=40, padded=1, page=16)
    + grid(window=[1, 100], tokens=[1, 40])
    + grid(dtype=[f32, bf16], size=20)
    + grid(cache=["offset", "unaligned", "padded"], tokens=[1, 32])
    + grid(dtype=i8, tokens=[4, 32], size=[24, 128], sequences=2)
    + rows_of("last tokens size page", (2047, 1, 128, 64), (500, 70, 64, 16), (300, 20, 192, 32), dtype=i8),
)
def paged_attention(
    bench: Bench,
    dtype: DType = f16,
    cache: str = "dense",
    sequences: int = 1,
    tokens: int = 1,
    group: int = 2,
    size: int = 64,
    page: int = 64,
    last: int = 200,
    window: int = 0,
    padded: int = 0,
) -> Tensor:
    """Pages are shuffled, and all sequences share their first. The rows of the table end in pages that do not exist."""
    rng, each = bench.rng, last // page + 1
    ends = np.append(last, rng.integers(0, last + 1, sequences - 1))
    positions = np.maximum(ends[:, None] - np.arange(tokens)[::-1], -1)
    count = sequences * each + 1
    pages = np.full((sequences, each + 2), -1)
    pages[:, :each] = rng.permutation(count)[1:].reshape(sequences, each)
    pages[:, 0], pages[:, -1] = pages[0, 0], count + 5
    if padded:
        positions[:, max(tokens * 2 // 3, 1) :] = -1
        positions[1::2], pages[1::2] = -1, -1
    keys, values = (rng.standard_normal((count, page, 2, size), np.float32) for _ in range(2))
    scales: list[Tensor | None] = [None, None]
    if dtype is i8:
        keys, values = (np.clip(np.round(each * 50), -128, 127) for each in (keys, values))
        shape = (count, page, 2, size // 32 or 1)
        scales = [bench.array(rng.uniform(0.01, 0.03, shape), f16) for _ in range(2)]
    else:
        values[np.setdiff1d(np.arange(count), pages)] = 6e4
    q = bench.random((sequences, tokens, 2 * group, size), f32, scale=SHARP)
    caches = bench.array(keys, dtype, cache), bench.array(values, dtype, cache)
    indices = bench.indices(pages), bench.indices(positions)
    return ct.paged_attention(q, *caches, *indices, window=window, key_scales=scales[0], value_scales=scales[1])
