"""The rules that fuse ordinary programs: maps through views, and round reductions and products."""

from collections.abc import Callable
from typing import Any

import crosstie as ct
from crosstie.conformance.harness.catalogue import case, grid, one_of, rows_of
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging.data import LAYOUTS
from crosstie.core.arrays.products import contract
from crosstie.core.graph.dtypes import DType, bf16, f16, f32, f64, i8, i32, i64, u8
from crosstie.core.tracing.tensor import Tensor

Forms = dict[str, Callable[..., Any]]


_VIEWS: Forms = {
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[::-1, 1::2],
    "flattened": lambda x: x.T.reshape(-1),
}


@case(
    "fuse_maps",
    "Rules",
    grid(form=list(_VIEWS)),
    rows_of("m n", (70, 130), (300, 3), form=list(_VIEWS), dtype=[f32, f16]),
)
def map_through_view(bench: Bench, form: str = "transposed", m: int = 5, n: int = 12, dtype: DType = f32) -> Any:
    bench.rule = "fuse_maps"
    seen = one_of(_VIEWS, form)(bench.random((m, n), dtype) + bench.random((n,), dtype))
    return seen * bench.random(seen.shape, dtype)


def _softmax(x: Tensor, axis: int) -> Tensor:
    weights = ct.exp(x - ct.max(x, axis, keepdims=True))
    return weights / ct.sum(weights, axis, keepdims=True)


def _centred(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    centred = x - ct.min(x, axis, keepdims=True)
    return centred, ct.max(centred, axis) * 2


REDUCTIONS: Forms = {
    "squares": lambda x, axis: ct.sum(x * x, axis) + 1,
    "softmax": _softmax,
    "two_outputs": _centred,
    "two_axes": lambda x, axis: ct.sum(abs(x[..., 1:]), (0, axis)),
}


@case(
    "maps_into_reduction",
    "Rules",
    grid(form=list(REDUCTIONS)) + grid(form="softmax", axis=1, m=7),
    rows_of("m n axis", (1, 9000, 2), (9000, 3, 1), (1100, 40, 1), (5, 1100, 1), (9000, 2, 2), form=list(REDUCTIONS))
    + grid(form=["squares", "two_outputs"], dtype=[f16, i32, i64, f64], axis=[1, 2])
    + grid(form="softmax", layout=LAYOUTS),
)
def fused_reduction(
    bench: Bench,
    form: str = "squares",
    m: int = 3,
    n: int = 70,
    axis: int = 2,
    dtype: DType = f32,
    layout: str = "dense",
) -> Any:
    """Rows that lie along memory and rows that lie side by side, short and long."""
    bench.rule = "maps_into_reduction"
    return one_of(REDUCTIONS, form)(bench.random((2, m, n), dtype, layout), axis)


@case("maps_into_reduction", "Rules", grid(stride=2), grid(stride=1, n=[5, 70], dtype=[f32, u8]))
def pooling(bench: Bench, n: int = 21, stride: int = 2, dtype: DType = f32) -> Tensor:
    bench.rule = "maps_into_reduction"
    return ct.max_pool(bench.random((2, 3, 9, n), dtype), 3, stride=stride)


_SIZES = (1, 1, 1), (1, 70, 33), (70, 1, 300), (7, 130, 520), (300, 17, 20), (65, 600, 9)
_OUTPUTS: Forms = {"plain": lambda y: y, "transposed": lambda y: y.mT, "halves": lambda y: y.astype(f16)}


@case(
    "epilogue_into_product",
    "Rules",
    grid(form=["plain", "transposed"]) + grid(m=70, n=17, k=5),
    rows_of("m n k", *_SIZES, form=["plain", "transposed"])
    + grid(form=["plain", "transposed", "halves"], m=[9, 64], n=64, k=64)
    + grid(form="halves", m=70)
    + grid(dtype=[f16, bf16, i32, i64, f64], m=70)
    + grid(layout=LAYOUTS, m=70),
)
def product_with_epilogue(
    bench: Bench, form: str = "plain", m: int = 9, n: int = 40, k: int = 50, dtype: DType = f32, layout: str = "dense"
) -> Any:
    bench.rule = "epilogue_into_product"
    product = bench.random((2, m, k), dtype, layout) @ bench.random((2, k, n), dtype, layout)
    result = one_of(_OUTPUTS, form)(product + bench.random((n,), dtype))
    return ct.maximum(result, bench.random(result.shape, result.dtype))


@case(
    "constant_into_product",
    "Rules",
    grid(side=[0, 1], n=16),
    rows_of("m n k", *_SIZES, side=[0, 1]) + grid(dtype=[f16, bf16], n=[62, 64]) + grid(layout="sliced"),
)
def product_with_constant(
    bench: Bench, side: int = 1, m: int = 9, n: int = 62, k: int = 60, dtype: DType = f32, layout: str = "constant"
) -> Tensor:
    bench.rule = "constant_into_product"
    weights = bench.weights((k, n), dtype, layout)
    return bench.random((2, m, k)) @ weights if side else weights.T @ bench.random((k, m))


@case(
    "epilogue_into_product",
    "Rules",
    grid(outputs=16, channels=3),
    grid(outputs=[4, 64], groups=[1, 4], stride=[1, 2], n=[7, 70]),
)
def conv_with_epilogue(
    bench: Bench, outputs: int = 32, channels: int = 28, n: int = 9, stride: int = 1, groups: int = 1
) -> Tensor:
    """A convolution's windows, against constant filters."""
    bench.rule = "epilogue_into_product"
    x = bench.random((2, groups, channels // groups, 6, n))
    filters = bench.weights((1, groups, outputs // groups, channels // groups, 3, 3), f32)
    seen = ct.moveaxis(ct.windows(x, (3, 3), stride=stride), 2, 4)
    product = contract(filters, seen, batch=2, depth=3)
    return ct.relu(product + bench.random((groups, outputs // groups, 1, 1)))


@case(
    "bytes_into_product",
    "Rules",
    grid(left=u8, right=i8, fixed=[0, 1], m=3, n=16),
    grid(left=[u8, i8], right=[u8, i8], fixed=[0, 1], k=[127, 1100]) + rows_of("m n k", *_SIZES) + grid(layout=LAYOUTS),
)
def product_of_bytes(
    bench: Bench,
    left: DType = u8,
    right: DType = u8,
    fixed: int = 0,
    m: int = 9,
    n: int = 62,
    k: int = 128,
    layout: str = "dense",
) -> Tensor:
    """Every code is used, so 16-bit sums of pairs would overflow."""
    bench.rule = "bytes_into_product"
    a, b = (
        bench.rng.integers(0, 256, shape).astype(each.stored_as) for shape, each in (((m, k), left), ((k, n), right))
    )
    codes = ct.constant(b, right) if fixed else bench.array(b, right, layout)
    row_zeros, column_zeros = bench.array(a[:, :1], left), bench.array(b[0], right)
    return (bench.array(a, left, layout).astype(i32) - row_zeros) @ (codes.astype(i32) - column_zeros)


@case(
    "spelled_attention",
    "Rules",
    grid(masked=[0, 1]),
    rows_of("tokens length size", (3, 70, 64), (70, 197, 40), masked=[0, 1, 2]),
)
def spelled_attention(bench: Bench, tokens: int = 20, length: int = 33, size: int = 16, masked: int = 0) -> Tensor:
    """Heads lie side by side in a token's row. The mask is for each key, or with 2 for each query and key."""
    bench.rule = "spelled_attention"
    q, k, v = (ct.moveaxis(bench.random((2, n, 3, size)), 1, 2) for n in (tokens, length, length))
    scores = q @ k.mT * size**-0.5
    return ct.softmax(scores + bench.random((tokens, length)[-masked:]) if masked else scores) @ v
