"""Maps, copies, reductions and running sums of arrays that are large enough for a GPU's wide and tiled kernels."""

from typing import Any

import crosstie as ct
from crosstie.conformance.cases.fusions import Forms, fused_reduction
from crosstie.conformance.harness.catalogue import case, grid, one_of, rows_of
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging.data import LAYOUTS, WRITABLE_LAYOUTS
from crosstie.core.graph.dtypes import DType, bf16, boolean, f16, f32, f64, i8, i16, i32, i64, u8
from crosstie.core.tracing.tensor import Tensor


@case(
    "map",
    "Primitives",
    grid(dtype=f16) + grid(layout="transposed", n=203),
    grid(layout=LAYOUTS)
    + grid(into=WRITABLE_LAYOUTS)
    + grid(dtype=[bf16, u8, i8, i16, i32, boolean, i64], layout=["dense", "transposed"])
    + rows_of("m n", (170, 203), (11000, 3), (9, 4000), (1100, 1024), layout=["dense", "transposed"]),
)
def large_map(
    bench: Bench, m: int = 168, n: int = 200, dtype: DType = f32, layout: str = "dense", into: str = "dense"
) -> Tensor:
    """With an operand for each column and one for each row."""
    x, y = bench.random((m, n), dtype, layout), bench.random((m, n), dtype)
    return bench.into(ct.where(bench.random((m, 1), boolean), x, ct.maximum(y, bench.random((n,), dtype))), into)


@case(
    "copy",
    "Primitives",
    grid(order="0231", dtype=f16),
    grid(order=["0231", "0312", "3210", "1023"], dtype=[f32, u8]) + grid(order=["0231", "1023"], dtype=i64),
)
def large_copy_permuted(bench: Bench, order: str = "0231", dtype: DType = f32) -> Tensor:
    return ct.permute_dims(bench.random((9, 40, 11, 12), dtype), [int(axis) for axis in order]).copy()


_SHAPES = (24, 768, 2), (5500, 3, 2), (131, 127, 2), (1, 20001, 2), (132, 128, 1), (5500, 3, 1), (3, 5500, 1)


@case(
    "maps_into_reduction",
    "Rules",
    rows_of("m n axis", (132, 128, 1), (24, 768, 2)),
    rows_of("m n axis", *_SHAPES, form=["squares", "softmax"])
    + grid(form=["two_outputs", "two_axes"], axis=[1, 2])
    + grid(dtype=[f16, i32, f64], axis=[1, 2])
    + grid(layout=["unaligned", "reversed", "broadcast"], axis=[1, 2]),
)
def large_reduction(
    bench: Bench,
    form: str = "squares",
    m: int = 132,
    n: int = 128,
    axis: int = 2,
    dtype: DType = f32,
    layout: str = "dense",
) -> Any:
    return fused_reduction(bench, form, m, n, axis, dtype, layout)


@case("maps_into_reduction", "Rules", (), grid(channels_last=[0, 1], size=[3, 5]))
def large_pooling(bench: Bench, channels_last: int = 0, size: int = 3) -> Tensor:
    bench.rule = "maps_into_reduction"
    x = ct.moveaxis(bench.random((2, 33, 35, 16), f16), 3, 1) if channels_last else bench.random((2, 16, 33, 35), f16)
    return ct.max_pool(x, size, stride=2)


@case("maps_into_reduction", "Rules", (), grid(n=[3, 32]))
def pairwise_distances(bench: Bench, n: int = 32) -> Tensor:
    bench.rule = "maps_into_reduction"
    return ct.sum(abs(bench.random((120, 1, n)) - bench.random((100, n))), -1)


def _residual(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    summed = x + x[::-1]
    return summed, ct.layer_norm(summed, w, w).astype(x.dtype)


_NORMS: Forms = {
    "layer_norm": lambda x, w: ct.layer_norm(x, w, w).astype(x.dtype),
    "rms_norm": lambda x, w: ct.rms_norm(x).astype(x.dtype) * w,
    "residual": _residual,
    "softmax": lambda x, w: ct.softmax(x + w).astype(x.dtype),
    "softmax_of_columns": lambda x, w: ct.softmax(x, 0).astype(x.dtype),
    "softmax_and_maximum": lambda x, w: ct.where(ct.max(x, -1, keepdims=True) > 2, ct.softmax(x), w),
}


@case(
    "maps_into_reduction",
    "Rules",
    grid(form="residual", rows=4) + grid(form="softmax", rows=4),
    grid(form=[form for form in _NORMS if "norm" not in form]) + grid(form=["residual", "softmax"], dtype=f32, n=397),
)
def fused_norm(bench: Bench, form: str = "softmax", rows: int = 88, n: int = 384, dtype: DType = f16) -> Any:
    bench.rule = "maps_into_reduction"
    return one_of(_NORMS, form)(bench.random((rows, n), dtype), bench.random((n,), dtype))


@case(
    "casts_into_norm",
    "Rules",
    grid(rows=4),
    grid(form=["layer_norm", "rms_norm"], dtype=[f16, bf16]) + grid(rows=3, n=12000),
)
def norm_of_halves(bench: Bench, form: str = "layer_norm", rows: int = 88, n: int = 384, dtype: DType = f16) -> Any:
    bench.rule = "casts_into_norm"
    return one_of(_NORMS, form)(bench.random((rows, n), dtype), bench.random((n,), dtype))


@case(
    "cumsum",
    "Primitives",
    (),
    rows_of("m n", (90, 384), (11000, 3), (3, 20001))
    + grid(layout=["transposed", "reversed"])
    + grid(dtype=i32, m=1, n=4_300_000),
)
def large_cumsum(bench: Bench, m: int = 90, n: int = 384, dtype: DType = f32, layout: str = "dense") -> Tensor:
    return ct.cumulative_sum(bench.random((m, n), dtype, layout, "positive"), -1)
