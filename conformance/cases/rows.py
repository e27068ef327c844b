"""Norms and softmax."""

import numpy as np

import crosstie as ct
from crosstie.conformance.harness.catalogue import case, grid, rows_of
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.judging.data import LAYOUTS, WRITABLE_LAYOUTS
from crosstie.core.tracing.tensor import Tensor

_QUICK = grid(n=[64, 37, 4096]) + grid(layout=["unaligned", "padded", "transposed"]) + grid(into="padded")
_REST = (
    grid(n=[1, 7, 33, 128, 256, 576, 1025, 2048], rows=[1, 16])
    + grid(layout=LAYOUTS, n=[64, 37])
    + grid(into=WRITABLE_LAYOUTS)
    + rows_of("rows n", (512, 576), (70000, 4), (2, 14336))
)


@case(
    "rms_norm",
    "Ops",
    _QUICK + grid(weight="none") + grid(exponent=[0, 7]),
    _REST + grid(weight=["none", "unaligned", "stepped"], n=[37, 576]),
)
def rms_norm(
    bench: Bench,
    layout: str = "dense",
    into: str = "dense",
    weight: str = "dense",
    rows: int = 4,
    n: int = 64,
    exponent: int = 4,
) -> Tensor:
    """The values are near 10^(exponent - 4): small enough for eps to matter, or large enough to overflow f16."""
    bench.special = exponent != 4
    x = bench.random((rows, n), layout=layout, scale=10.0 ** (exponent - 4))
    return bench.into(ct.rms_norm(x, None if weight == "none" else bench.random((n,), layout=weight), eps=1e-5), into)


@case("rms_norm", "Ops", grid(size=128), grid(size=[32, 64, 256], tokens=[1, 5]))
def rms_norm_of_heads(bench: Bench, size: int = 16, tokens: int = 3) -> Tensor:
    """Every other head of a larger product, as models that gate their attention have."""
    return ct.rms_norm(bench.random((2, tokens, 4, 2 * size))[..., :size], bench.random((size,)))


@case("l2_norm", "Ops", _QUICK + grid(exponent=[0, 7]), _REST)
def l2_norm(
    bench: Bench, layout: str = "dense", into: str = "dense", rows: int = 4, n: int = 64, exponent: int = 4
) -> Tensor:
    bench.special = exponent != 4
    return bench.into(ct.l2_norm(bench.random((rows, n), layout=layout, scale=10.0 ** (exponent - 4))), into)


@case("softmax", "Ops", _QUICK + grid(n=49152, rows=1), _REST + grid(n=151936, rows=[1, 4]))
def softmax(bench: Bench, layout: str = "dense", into: str = "dense", rows: int = 4, n: int = 64) -> Tensor:
    return bench.into(ct.softmax(bench.random((rows, n), layout=layout, scale=3)), into)


@case("softmax", "Ops", grid(n=[37, 5000]), grid(n=[1, 64, 1024, 50000]))
def softmax_of_extremes(bench: Bench, n: int = 8) -> Tensor:
    """Rows that are huge, very negative, partly hidden, hidden but for one entry, wholly hidden, and the least f32."""
    bench.special = True
    x = bench.rng.standard_normal((6, n)) + np.array([[1000], [-1000], [0], [0], [0], [np.finfo(np.float32).min]])
    x[2, ::2], x[3, :-1], x[4] = -np.inf, -np.inf, -np.inf
    return ct.softmax(bench.array(x))
