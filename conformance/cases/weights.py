"""The ops that read weights, over every weight type."""

import numpy as np

import crosstie as ct
from crosstie.conformance.harness.catalogue import case, grid, rows_of
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging.data import WRITABLE_LAYOUTS
from crosstie.core.graph import dtypes
from crosstie.core.graph.dtypes import Q4_0, Q4_K, Q6_K, Q8_0, DType, bf16, f16, f32
from crosstie.core.tracing.tensor import Tensor

EVERY = list(dtypes.WEIGHT_TYPES)
COMMON = [f16, Q8_0, Q4_0, Q4_K, Q6_K]
_QUANTISED = list(dtypes.QUANTISED_TYPES)
_SMALL_BLOCKS = [each for each in EVERY if each.block <= 32]


@case(
    "linear {dtype}",
    "Weights",
    grid(dtype=EVERY)
    + grid(dtype=[f32, f16, Q4_0, Q4_K], rows=[4, 64])
    + grid(dtype=[f32, Q8_0], n=37, k=96, rows=3)
    + grid(dtype=[f32, Q4_0], x="padded", rows=4)
    + grid(dtype=[f16, Q4_0], weights="sliced"),
    grid(dtype=EVERY, rows=[4, 16, 64])
    + grid(dtype=EVERY, rows=[1, 35], n=37, k=768)
    + grid(dtype=EVERY, rows=16, values="sparse")
    + grid(dtype=EVERY, weights=["sliced", "unaligned"])
    + grid(dtype=_SMALL_BLOCKS, rows=[1, 40], n=192, k=576)
    + grid(dtype=COMMON, rows=[2, 3, 5, 8, 9, 17], n=72)
    + rows_of("rows n k", (1, 1024, 4096), (4, 256, 14336), (130, 520, 1024), (512, 256, 512), dtype=[*COMMON, bf16])
    + rows_of("rows n k", (1, 1, 32), (5, 3, 32), (1, 20000, 64), dtype=[f16, Q8_0, Q4_0])
    + rows_of("rows n k", (1, 1, 1), (3, 5, 7), (20, 33, 65), (2, 4, 0), (130, 260, 515), dtype=[f32, f16, bf16])
    + grid(dtype=[f32, Q4_0], x=["offset", "unaligned", "padded", "transposed", "broadcast"], rows=[4, 32])
    + grid(dtype=[f32, Q4_0], into=WRITABLE_LAYOUTS, rows=[4, 32])
    + grid(dtype=[f32, f16], weights=["dense", "padded", "transposed"], rows=[1, 32])
    + grid(dtype=[Q8_0, Q4_K], weights=["dense", "padded"], rows=[1, 32]),
)
def linear(
    bench: Bench,
    dtype: DType = f32,
    weights: str = "constant",
    x: str = "dense",
    into: str = "dense",
    rows: int = 1,
    n: int = 64,
    k: int = 256,
    values: str = "normal",
) -> Tensor:
    """A sparse row picks out single weights, which the rounding of activations would otherwise blur."""
    return bench.into(ct.linear(bench.random((rows, k), f32, x, values), bench.weights((n, k), dtype, weights)), into)


@case(
    "linear {dtype}", "Weights", grid(dtype=[f16, Q4_0]), grid(dtype=EVERY, rows=[1, 64]) + grid(dtype=COMMON, rows=4)
)
def linear_of_extremes(bench: Bench, dtype: DType = f32, rows: int = 1) -> Tensor:
    """Sums pass the range of f16, though no activation does, and some blocks of activations are all zero."""
    bench.special = True
    x = bench.rng.standard_normal((rows, 1024)) * 3000
    x[:, 256:512], x[1::3] = 0, 0
    return ct.linear(bench.array(x), bench.weights((64, 1024), dtype, spread=2))


@case(
    "expert_linear {dtype}",
    "Weights",
    grid(dtype=[f32, f16, Q4_0, Q4_K]) + grid(dtype=Q8_0, rows=20, shared=0) + grid(outside=1),
    grid(dtype=EVERY, rows=[1, 20])
    + grid(dtype=COMMON, rows=4, shared=0, n=37, k=512)
    + grid(dtype=[f16, Q4_0, Q4_K], rows=[1, 96], experts=16, chosen=4, n=192, k=512)
    + grid(dtype=[f32, Q4_0], rows=[1, 20], outside=1)
    + grid(dtype=[f16, Q6_K], rows=150, experts=5, chosen=3, shared=[0, 1], n=70, outside=1)
    + grid(dtype=EVERY, weights="sliced")
    + grid(dtype=[f32, Q4_0], weights="sliced", experts=1),
)
def expert_linear(
    bench: Bench,
    dtype: DType = f32,
    weights: str = "constant",
    rows: int = 1,
    experts: int = 4,
    chosen: int = 2,
    shared: int = 1,
    n: int = 32,
    k: int = 256,
    outside: int = 0,
) -> Tensor:
    bench.special = bool(outside)
    ids = bench.rng.integers(0, experts, (rows, chosen))
    if outside:
        ids[0] = np.resize([-1, experts], chosen)
    x = bench.random((rows, 1 if shared else chosen, k))
    return ct.expert_linear(x, bench.weights((experts, n, k), dtype, weights), bench.indices(ids))


@case(
    "embed {dtype}",
    "Weights",
    grid(dtype=[f32, bf16, *COMMON]) + grid(dtype=Q8_0, outside=1),
    grid(dtype=EVERY, count=[1, 5], k=[512])
    + grid(dtype=EVERY, weights="sliced")
    + grid(dtype=[f32, f16, Q4_0, Q6_K], outside=1)
    + grid(dtype=[f32, Q4_0], into=["unaligned", "padded", "transposed"])
    + rows_of("dtype k rows count", (f16, 37, 9, 3), (Q8_0, 576, 5000, 512), (bf16, 64, 70000, 64)),
)
def embed(
    bench: Bench,
    dtype: DType = f32,
    weights: str = "constant",
    into: str = "dense",
    rows: int = 37,
    k: int = 256,
    count: int = 5,
    outside: int = 0,
) -> Tensor:
    bench.special = bool(outside)
    ids = bench.rng.integers(0, rows, count)
    ids[-1] = rows - 1
    if outside:
        ids[::2] = np.resize([-1, rows, 2**31 - 1], ids[::2].size)
    return bench.into(ct.embed(bench.weights((rows, k), dtype, weights), bench.indices(ids)), into)


@case(
    "dequantize {dtype}",
    "Weights",
    grid(dtype=_QUANTISED),
    grid(dtype=_QUANTISED, weights=["unaligned", "padded"])
    + grid(dtype=_QUANTISED, tiny=1)
    + grid(dtype=[Q4_0, Q6_K], into=["unaligned", "transposed"]),
)
def dequantize(
    bench: Bench, dtype: DType = Q8_0, weights: str = "constant", into: str = "dense", rows: int = 8, tiny: int = 0
) -> Tensor:
    """Tiny weights have scales that are subnormal in f16, as real files do."""
    bench.special = bool(tiny)
    return bench.into(ct.dequantize(bench.weights((rows, 512), dtype, weights, 1e-4 if tiny else 0.05)), into)
