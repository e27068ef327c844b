"""The primitives other than `Map`."""

from collections.abc import Callable
from typing import Any

import numpy as np

import crosstie as ct
from crosstie.conformance.harness.catalogue import case, grid, one_of, rows_of
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging.data import LAYOUTS, WRITABLE_LAYOUTS
from crosstie.core import ops
from crosstie.core.graph.dtypes import DType, bf16, boolean, f16, f32, i32, u8
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Tensor

_ALL = ["dense", *LAYOUTS]
_TYPES = [f32, f16, bf16, i32, u8, boolean]
_LENGTHS = [1, 2, 7, 31, 32, 33, 65, 255, 256, 1000, 1025, 4096]


@case(
    "copy",
    "Primitives",
    grid(layout=_ALL)
    + grid(into=WRITABLE_LAYOUTS)
    + grid(dtype=[f16, u8], layout=["dense", "unaligned", "padded"], n=37),
    grid(dtype=_TYPES, layout=_ALL, n=[64, 37])
    + grid(dtype=[f32, f16, u8], into=WRITABLE_LAYOUTS, n=[64, 37])
    + grid(layout=["dense", "padded"], into=["dense", "padded"], rows=[1, 4, 300], n=[1, 4, 1000])
    + grid(layout=["dense", "padded", "transposed"], rows=1030, n=1024)
    + grid(dtype=[f32, f16, bf16], values="edges"),
)
def copy(
    bench: Bench,
    dtype: DType = f32,
    layout: str = "dense",
    into: str = "dense",
    rows: int = 6,
    n: int = 64,
    values: str = "normal",
) -> Tensor:
    return bench.into(bench.random((rows, n), dtype, layout, values).copy(), into)


@case(
    "copy",
    "Primitives",
    grid(order="2031"),
    grid(order=["0213", "3210", "1023", "0132", "40213"], dtype=[f32, f16, u8]),
)
def copy_permuted(bench: Bench, order: str = "10", dtype: DType = f32) -> Tensor:
    shape = (3, 5, 4, 16, 2)[: len(order)]
    return ct.permute_dims(bench.random(shape, dtype), [int(axis) for axis in order]).copy()


@case(
    "reduce",
    "Primitives",
    grid(kind=["sum", "max", "min"], n=[64, 1025])
    + grid(layout=LAYOUTS)
    + grid(kind=["sum", "max"], dtype=i32, values="wide")
    + grid(n=0)
    + grid(kind=["max", "min"], values="edges", rows=40, n=5)
    + grid(n=50000, rows=1, values="positive"),
    grid(kind=["sum", "max", "min"], n=_LENGTHS, rows=[1, 5])
    + grid(kind=["sum", "max"], dtype=[f32, i32], layout=LAYOUTS, n=37)
    + grid(kind=["sum", "max", "min"], dtype=i32, n=[1, 64, 1025])
    + grid(into=["unaligned", "stepped"])
    + rows_of("rows n", (70000, 3), (1, 300000), (4, 151936), (600, 600), kind=["sum", "max"]),
)
def reduce(
    bench: Bench,
    kind: str = "sum",
    dtype: DType = f32,
    layout: str = "dense",
    into: str = "dense",
    rows: int = 5,
    n: int = 64,
    values: str = "normal",
) -> Tensor:
    functions = {"sum": ct.sum, "max": ct.max, "min": ct.min}
    return bench.into(one_of(functions, kind)(bench.random((rows, n), dtype, layout, values), -1), into)


@case("reduce", "Primitives", grid(kind=["max", "min"]), grid(kind=["max", "min"], dtype=[f32, i32], n=[3, 1025]))
def reduce_one_sign(bench: Bench, kind: str = "max", dtype: DType = f32, n: int = 64) -> Tensor:
    """Starting from zero, or padding with it, gives zero."""
    bench.special = True
    x = bench.random((3, n), dtype, values="positive", scale=-1 if kind == "max" else 1)
    return (ct.max if kind == "max" else ct.min)(x, -1)


@case("reduce", "Primitives", grid(axis=1), grid(axis=[0, 1, 2, 3], dtype=[f32, i32]))
def reduce_inner_axis(bench: Bench, axis: int = 0, dtype: DType = f32) -> Tensor:
    return ct.sum(bench.random((3, 17, 4, 40), dtype), axis)


@case(
    "matmul",
    "Primitives",
    grid(a=_ALL)
    + grid(b=["transposed", "padded", "unaligned"])
    + grid(dtype=[f16, bf16], other=[f32, f16])
    + rows_of("m k n", (1, 1, 1), (33, 65, 33), (3, 0, 5), (1, 4096, 8), (128, 256, 128))
    + grid(batch=3, b=["dense", "broadcast"]),
    grid(m=[1, 4, 17, 64], k=[1, 31, 256], n=[1, 8, 70])
    + grid(a=["dense", "transposed"], b=LAYOUTS, k=[32, 37])
    + grid(dtype=[f32, f16, bf16], other=[f32, f16, bf16], b=["dense", "transposed", "unaligned"])
    + grid(into=WRITABLE_LAYOUTS)
    + grid(batch=[2, 9], m=[1, 16], a=["dense", "transposed", "broadcast"], b=["dense", "transposed"])
    + rows_of("m k n", (256, 512, 256), (130, 1030, 259), (1, 576, 1536), b=["dense", "transposed"])
    + rows_of("dtype other", (f16, f16), (bf16, bf16), (f32, f16), m=128, k=1024, n=128, b=["dense", "transposed"]),
)
def matmul(
    bench: Bench,
    dtype: DType = f32,
    other: DType = f32,
    a: str = "dense",
    b: str = "dense",
    into: str = "dense",
    batch: int = 0,
    m: int = 8,
    k: int = 32,
    n: int = 16,
) -> Tensor:
    lead = (batch,) if batch else ()
    return bench.into(bench.random((*lead, m, k), dtype, a) @ bench.random((*lead, k, n), other, b), into)


@case(
    "gather",
    "Primitives",
    grid(layout=_ALL) + grid(dtype=[f16, u8, i32], n=37) + grid(outside=1) + grid(n=0, count=500),
    grid(dtype=_TYPES, layout=["dense", "unaligned", "padded", "transposed"], n=[64, 37])
    + grid(ids=["unaligned", "stepped", "reversed", "broadcast"])
    + grid(into=WRITABLE_LAYOUTS)
    + grid(rows=[1, 70000], count=[1, 300], n=[0, 3], outside=[0, 1])
    + grid(n=[1, 1025, 40000]),
)
def gather(
    bench: Bench,
    dtype: DType = f32,
    layout: str = "dense",
    ids: str = "dense",
    into: str = "dense",
    rows: int = 10,
    n: int = 64,
    count: int = 7,
    outside: int = 0,
) -> Tensor:
    """With n = 0 the table has one axis."""
    bench.special = bool(outside)
    chosen = bench.rng.integers(0, rows, count)
    if outside:
        chosen[::2] = np.resize([-1, rows, 2**31 - 1, -(2**31)], chosen[::2].size)
    return bench.into(
        ct.gather(bench.random((rows, n)[: 1 + bool(n)], dtype, layout), bench.indices(chosen, ids)), into
    )


@case(
    "scatter",
    "Primitives",
    grid(into=["dense", *WRITABLE_LAYOUTS]) + grid(target=[f16, bf16], outside=[0, 1]) + grid(outside=1) + grid(n=37),
    rows_of("dtype target", *((each, each) for each in _TYPES), into=["dense", "unaligned", "padded"], n=[64, 37])
    + rows_of("dtype target", (f32, f16), (f16, f32), (bf16, f16), (f32, bf16), n=[1, 37, 1024])
    + grid(layout=LAYOUTS, target=[f32, f16])
    + grid(ids=["unaligned", "stepped", "reversed"])
    + rows_of("rows count n", (1, 1, 0), (70000, 300, 0), (4096, 512, 192), (4096, 1, 192), outside=[0, 1]),
)
def scatter(
    bench: Bench,
    dtype: DType = f32,
    target: DType = f32,
    layout: str = "dense",
    ids: str = "dense",
    into: str = "dense",
    rows: int = 10,
    n: int = 64,
    count: int = 6,
    outside: int = 0,
) -> None:
    bench.special = bool(outside)
    chosen, rest = bench.rng.permutation(rows)[:count], (n,) if n else ()
    if outside:
        chosen[::2] = np.resize([-1, rows, 2**31 - 1, -(2**31)], chosen[::2].size)
    values = bench.random((chosen.size, *rest), dtype, layout)
    ct.scatter(bench.random((rows, *rest), target, into), bench.indices(chosen, ids), values)


@case(
    "cumsum",
    "Primitives",
    grid(n=[64, 1025], dtype=[f32, i32]) + grid(layout=["transposed", "reversed"]) + grid(n=50000, rows=1),
    grid(n=_LENGTHS, dtype=[f32, i32])
    + grid(layout=LAYOUTS, n=[64, 37])
    + grid(into=WRITABLE_LAYOUTS)
    + rows_of("rows n", (3000, 3), (2, 151936), dtype=[f32, i32]),
)
def cumsum(
    bench: Bench, dtype: DType = f32, layout: str = "dense", into: str = "dense", rows: int = 3, n: int = 64
) -> Tensor:
    return bench.into(emit(ops.CumSum(), [bench.random((rows, n), dtype, layout, "positive")], (rows, n), dtype), into)


@case(
    "top_k",
    "Primitives",
    grid(k=[1, 4], values=["normal", "ties", "edges"])
    + grid(k=[1, 64], n=49152, rows=1)
    + grid(layout=["stepped", "transposed"], k=4)
    + grid(n=37, k=37),
    grid(k=[1, 2, 8], n=[8, 33, 128, 1025], values=["normal", "ties"])
    + grid(k=[1, 4], layout=LAYOUTS)
    + grid(k=[1, 40, 64], n=151936, rows=[1, 4], values=["normal", "ties"])
    + rows_of("k n rows", (1, 1, 3), (300, 1000, 2), (8, 128, 512), (64, 5000, 2), values=["normal", "edges"]),
)
def top_k(
    bench: Bench, k: int = 1, layout: str = "dense", rows: int = 3, n: int = 64, values: str = "normal"
) -> tuple[Tensor, Tensor]:
    return ct.top_k(bench.random((rows, n), f32, layout, values), k)


_STEADY = ["map", "copy", "reduce", "matmul", "gather", "cumsum", "top_k", "softmax", "rms_norm", "linear"]


@case("steady results", "Device", grid(op=_STEADY))
def steady(bench: Bench, op: str = "map") -> object:
    """Many launches give the same bits. A fault that shows one time in five escapes once in 7,000 runs."""
    bench.launches = 40
    x = bench.random((8, 1024))
    programs: dict[str, Callable[[], Any]] = {
        "map": lambda: x * x,
        "copy": x.copy,
        "reduce": lambda: ct.sum(x, -1),
        "matmul": lambda: x @ x.T,
        "gather": lambda: ct.gather(x, bench.indices([5, 0, 7])),
        "cumsum": lambda: ct.cumulative_sum(x, -1),
        "top_k": lambda: ct.top_k(x, 4),
        "softmax": lambda: ct.softmax(x),
        "rms_norm": lambda: ct.rms_norm(x),
        "linear": lambda: ct.linear(x, bench.weights((64, 1024), f32)),
    }
    return one_of(programs, op)()
