"""Products, convolutions and attention in 16-bit floats, at the sizes where matrix hardware takes them."""

from typing import Any

import crosstie as ct
from crosstie.conformance.cases.attention import attention
from crosstie.conformance.harness.catalogue import case, grid, rows_of
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging.data import LAYOUTS
from crosstie.core.graph.dtypes import DType, bf16, f16
from crosstie.core.tracing.tensor import Tensor

_SIZES = (40, 33, 7), (130, 264, 200), (64, 32, 3000), (257, 131, 129), (2100, 1040, 136), (1536, 2816, 520)


@case(
    "epilogue_into_product",
    "Rules",
    grid(flipped=[0, 3]),
    rows_of("m n k", *_SIZES, flipped=[0, 1, 2, 3])
    + grid(dtype=bf16, flipped=[0, 3], k=[72, 1000])
    + grid(layout=LAYOUTS)
    + grid(batch=3, k=[64, 192], m=[72, 136])
    + grid(fixed=1, flipped=[0, 2], k=[72, 75], n=[40, 43])
    + grid(batch=3, repeated=[1, 2], flipped=[0, 3])
    + grid(m=32, n=32, k=40000),
)
def narrow_product(
    bench: Bench,
    batch: int = 1,
    m: int = 72,
    n: int = 40,
    k: int = 72,
    flipped: int = 0,
    fixed: int = 0,
    repeated: int = 0,
    dtype: DType = f16,
    layout: str = "dense",
) -> Tensor:
    """Each bit of `flipped` transposes a factor, and each of `repeated` broadcasts one. With `fixed`, b is constant."""
    bench.rule = "epilogue_into_product"
    a = bench.random((batch, k, m), dtype, layout).mT if flipped & 1 else bench.random((batch, m, k), dtype, layout)
    shape = (batch, n, k) if flipped & 2 else (batch, k, n)
    b = bench.weights(shape, dtype) if fixed else bench.random(shape, dtype, layout)
    a, b = (each[:1] if repeated >> side & 1 else each for side, each in enumerate((a, b)))
    product = a @ (b.mT if flipped & 2 else b) + bench.random((n,), dtype)
    return product.astype(dtype) + bench.random(product.shape, dtype)


@case(
    "epilogue_into_product",
    "Rules",
    grid(channels=16),
    grid(channels=[3, 24, 64], stride=[1, 2], taps=[1, 3]) + grid(dtype=bf16) + grid(groups=2, channels=32),
)
def narrow_convolutions(
    bench: Bench, channels: int = 16, taps: int = 3, stride: int = 1, groups: int = 1, dtype: DType = f16
) -> Tensor:
    """Two in a row with a residual, so that a device may choose the layout between them."""
    filters = [bench.weights((32, each // groups, taps, taps), dtype) for each in (channels, 32)]
    x = bench.random((2, channels, 13, 14), dtype)
    first = ct.relu(ct.conv(x, filters[0], stride=stride, padding=taps // 2, groups=groups)).astype(dtype)
    bench.by_nodes = True
    return ct.conv(first, filters[1], bench.random((32,), dtype), padding=taps // 2, groups=groups) + first


@case(
    "attention",
    "Ops",
    grid(causal=[0, 1]),
    rows_of(
        "tokens length size", (1, 300, 128), (197, 197, 64), (130, 70, 80), (65, 129, 256), (33, 37, 20), causal=[0, 1]
    )
    + grid(dtype=[f16, bf16], mask=["none", "dense", "broadcast"])
    + grid(layout=LAYOUTS)
    + grid(size=[7, 192], value_size=[0, 24])
    + grid(batch=17, tokens=[200, 256], length=192, size=[64, 128], causal=1),
)
def narrow_attention(
    bench: Bench,
    batch: int = 2,
    tokens: int = 70,
    length: int = 140,
    size: int = 64,
    value_size: int = 0,
    causal: int = 0,
    mask: str = "none",
    dtype: DType = f16,
    layout: str = "dense",
) -> Tensor:
    sizes = {"batch": batch, "tokens": tokens, "length": length, "size": size, "value_size": value_size}
    return attention(bench, dtype, dtype, causal, mask, layout, into="dense", **sizes)


@case("spelled_attention", "Rules", (), grid(dtype=[f16, bf16], masked=[0, 1], tokens=[20, 130]))
def spelled_narrow_attention(bench: Bench, tokens: int = 20, masked: int = 0, dtype: DType = f16) -> Any:
    bench.rule = "spelled_attention"
    q, k, v = (ct.moveaxis(bench.random((2, n, 3, 64), dtype), 1, 2) for n in (tokens, 150, 150))
    scores = q @ k.mT / 8
    return ct.softmax(scores + bench.random((150,)) if masked else scores).astype(dtype) @ v


@case("rounding_into_attention", "Rules", (), grid(size=[64, 20, 7], dtype=[f16, bf16], flipped=[0, 1]))
def rounded_attention(bench: Bench, size: int = 64, flipped: int = 0, dtype: DType = f16) -> Tensor:
    """The result has a token's heads side by side, or with `flipped` a head's tokens."""
    bench.rule = "rounding_into_attention"
    q, k, v = (bench.random((2, 3, 70, size), dtype) for _ in range(3))
    mixed = ct.attention(q, k, v).astype(dtype)
    return (mixed.mT if flipped else ct.moveaxis(mixed, 1, 2)).copy()
