"""The ops that carry state from token to token."""

import numpy as np

import crosstie as ct
from crosstie.conformance.harness.catalogue import case, grid, rows_of
from crosstie.conformance.harness.traced import Bench
from crosstie.core.graph.dtypes import f32
from crosstie.core.tracing.tensor import Tensor

_KEPT = 4


def _indices(bench: Bench, sequences: int, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """The first sequence is whole. Of the others some start afresh, some are cut short, and one is only padding."""
    slots = bench.rng.permutation(sequences + 1)[:sequences]
    rewind = np.resize([1, -1, 0, _KEPT - 1], sequences)
    counts = np.resize([tokens, (tokens + 1) // 2, 0, 1], sequences)
    slots[2:3] = -1
    return bench.indices(slots), bench.indices(rewind), bench.indices(counts)


def _indices_outside(bench: Bench, sequences: int, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sequences whose slots are clamped to the first and the last row, which others write in the same step."""
    slots = np.full(sequences, -3)
    slots[:4] = [0, -1, sequences + 1, sequences][:sequences]
    rewind, counts = np.resize([1, 0, 0], sequences), np.full(sequences, tokens)
    return bench.indices(slots), bench.indices(rewind), bench.indices(counts)


def _finish(results: tuple[Tensor, Tensor], cache: Tensor, slots: Tensor, store: int) -> tuple[Tensor, ...]:
    if not store:
        return results
    ct.scatter(cache[:, : results[1].shape[1]], slots, results[1])
    return results[:1]


@case(
    "causal_conv",
    "Ops",
    rows_of("sequences tokens snapshots store", (1, 1, 1, 1), (4, 4, 4, 0), (4, 4, 4, 1), (2, 33, 1, 0))
    + grid(sequences=5, tokens=2, store=1, outside=1),
    rows_of("tokens snapshots", (1, 1), (2, 4), (5, 3), (64, 1), sequences=[1, 4], store=[0, 1])
    + grid(width=[2, 3, 5], channels=[1, 37], sequences=2, tokens=4)
    + grid(layout=["unaligned", "padded", "transposed"], tokens=4, store=[0, 1])
    + grid(channels=6144, tokens=[1, 32], store=1)
    + grid(sequences=[3, 5], tokens=[1, 33], store=[0, 1], outside=1),
)
def causal_conv(
    bench: Bench,
    layout: str = "dense",
    sequences: int = 1,
    tokens: int = 1,
    channels: int = 64,
    width: int = 4,
    snapshots: int = 1,
    store: int = 0,
    outside: int = 0,
) -> tuple[Tensor, ...]:
    x, taps = bench.random((sequences, tokens, channels), f32, layout), bench.weights((channels, width), f32, spread=1)
    cache = bench.random((sequences + 1, _KEPT, width - 1, channels))
    indices = (_indices_outside if outside else _indices)(bench, sequences, tokens)
    return _finish(ct.causal_conv(x, taps, cache, *indices, snapshots=snapshots), cache, indices[0], store)


@case(
    "gated_delta",
    "Ops",
    rows_of("sequences tokens snapshots store", (1, 1, 1, 1), (4, 4, 4, 0), (4, 4, 4, 1))
    + grid(tokens=2, size=128, key_size=128, grouped=1)
    + grid(sequences=5, tokens=2, store=1, outside=1),
    rows_of("tokens snapshots", (1, 1), (2, 4), (5, 3), sequences=[1, 4], store=[0, 1])
    + grid(grouped=[0, 1], per_channel=[0, 1], tokens=3, sequences=2)
    + rows_of("size key_size", (64, 64), (128, 128), (128, 64), (5, 7), (16, 256), tokens=[1, 4], store=1)
    + grid(layout=["unaligned", "padded"], tokens=2, store=[0, 1])
    + rows_of("tokens size key_size sequences", (17, 32, 32, 2), (70, 128, 128, 1), store=1)
    + grid(sequences=[3, 5], tokens=[1, 17], store=[0, 1], outside=1),
)
def gated_delta(
    bench: Bench,
    layout: str = "dense",
    sequences: int = 1,
    tokens: int = 1,
    size: int = 32,
    key_size: int = 32,
    snapshots: int = 1,
    grouped: int = 0,
    per_channel: int = 0,
    store: int = 0,
    outside: int = 0,
) -> tuple[Tensor, ...]:
    heads, lead = 4, (sequences, tokens)
    q, k = (bench.random((*lead, 2, key_size), f32, layout, scale=key_size**-0.5) for _ in range(2))
    v, beta = bench.random((*lead, heads, size), f32, layout), bench.array(bench.rng.uniform(0.1, 0.9, (*lead, heads)))
    gate = bench.random((*lead, heads, key_size if per_channel else 1), values="positive", scale=-0.1)
    cache = bench.random((sequences + 1, _KEPT, heads, size, key_size))
    indices = (_indices_outside if outside else _indices)(bench, sequences, tokens)
    results = ct.gated_delta(q, k, v, gate, beta, cache, *indices, snapshots=snapshots, grouped=bool(grouped))
    return _finish(results, cache, indices[0], store)
