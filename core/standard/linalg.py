"""The standard's linalg extension."""

import math
from typing import Literal

from crosstie.core import arrays as fn
from crosstie.core.errors import require
from crosstie.core.graph.dtypes import (
    DType,
)
from crosstie.core.graph.views import Axes
from crosstie.core.standard.array import standard
from crosstie.core.standard.decompositions import (
    cholesky,
    det,
    eigh,
    eigvalsh,
    inv,
    matrix_rank,
    pinv,
    qr,
    slogdet,
    solve,
    svd,
    svdvals,
)
from crosstie.core.standard.functions import matmul, matrix_transpose, tensordot, vecdot
from crosstie.core.standard.typing_rules import accumulating
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.tensor import Tensor

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


@standard
@eager
def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The cross products of vectors of length 3 along an axis.

    >>> print(xp.linalg.cross(xp.asarray([1, 0, 0]), xp.asarray([0, 1, 0])))
    [0 0 1]
    """
    a, b = fn.moveaxis(x1, axis, -1), fn.moveaxis(x2, axis, -1)
    require(a.shape[-1] == b.shape[-1] == 3, f"cross needs axes of length 3, not {a.shape[-1]} and {b.shape[-1]}")
    return fn.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@standard
def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """A diagonal of the last two axes.

    >>> print(xp.linalg.diagonal(xp.asarray([[1.0, 2.0], [3.0, 4.0]]), offset=1))
    [2.]
    """
    return fn.diagonal(x, offset)


@standard
def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The product of each entry of one vector with each of another.

    >>> print(xp.linalg.outer(xp.asarray([2]), xp.asarray([3, 4])))
    [[6 8]]
    """
    require(x1.ndim == x2.ndim == 1, f"outer needs two vectors, not shapes {x1.shape} and {x2.shape}")
    return x1[:, None] * x2


@accumulating
def trace(x: Tensor, /, *, offset: int = 0, dtype: DType | None = None) -> Tensor:
    """The sum of a diagonal of the last two axes.

    >>> print(xp.linalg.trace(xp.asarray([[1.0, 2.0], [3.0, 4.0]])))
    5.0
    """
    return fn.sum(fn.diagonal(x, offset), -1, dtype=dtype)


@standard
@eager
def vector_norm(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """sum(abs(x) ** ord) ** (1 / ord) over axes, with the usual limits at 0 and the infinities.

    >>> print(xp.linalg.vector_norm(xp.asarray([3.0, 4.0])))
    5.0
    """
    require(x.dtype.floating, f"a norm needs floats, not {x.dtype}")
    sizes, order = fn.abs(x.astype(x.dtype.compute)), float(ord)
    if order == 0:
        norm = fn.count_nonzero(sizes, axis, keepdims)
    elif math.isinf(order):
        norm = (fn.max if order > 0 else fn.min)(sizes, axis, keepdims)
    elif order == 2:
        norm = fn.sqrt(fn.sum(sizes * sizes, axis, keepdims))
    else:
        norm = fn.sum(sizes, axis, keepdims) if order == 1 else fn.sum(sizes**order, axis, keepdims) ** (1 / order)
    return norm.astype(x.dtype)


@standard
def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro") -> Tensor:
    """A norm of the last two axes. Orders 2, -2 and "nuc" need `svdvals`.

    >>> print(xp.linalg.matrix_norm(xp.asarray([[1.0, 2.0], [3.0, 4.0]]), ord=1))
    6.0
    """
    require(x.ndim >= 2, f"matrix_norm needs at least two axes, not shape {x.shape}")
    extreme = fn.min if not isinstance(ord, str) and ord < 0 else fn.max
    if ord == "fro":
        norm = vector_norm(x, axis=(-2, -1))
    elif ord in ("nuc", 2, -2):
        norm = (fn.sum if ord == "nuc" else extreme)(svdvals(x), -1)
    else:
        require(ord in (1, -1, math.inf, -math.inf), f"there is no matrix norm of order {ord!r}")
        norm = extreme(fn.sum(fn.abs(x), -2 if ord in (1, -1) else -1), -1)
    return fn.astype(norm[..., None, None] if keepdims else norm, x.dtype, copy=False)


@standard
def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """x multiplied by itself n times. A negative n takes the inverse.

    >>> print(xp.linalg.matrix_power(xp.asarray([[1.0, 2.0], [3.0, 4.0]]), 2))
    [[ 7. 10.]
     [15. 22.]]
    """
    require(x.ndim >= 2 and x.shape[-1] == x.shape[-2], f"matrix_power needs square matrices, not shape {x.shape}")
    if n == 0:
        return fn.broadcast_to(fn.eye(x.shape[-1], dtype=x.dtype, device=x.device), x.shape).copy()
    base = inv(x) if n < 0 else x
    power = base.copy()
    for bit in f"{abs(n):b}"[1:]:
        power = matmul(power, power)
        power = matmul(power, base) if bit == "1" else power
    return fn.asarray(power)
