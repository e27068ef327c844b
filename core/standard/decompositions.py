"""The decompositions of the linalg extension. numpy computes them on the host, so they work only outside a trace."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from crosstie.core import arrays as fn
from crosstie.core.errors import WrongType, require
from crosstie.core.graph.dtypes import i64, promote
from crosstie.core.standard.array import Function, standard
from crosstie.core.standard.inspection import finfo
from crosstie.core.tracing.tensor import Tensor
from crosstie.core.tracing.trace import tracing


def _on_the_host(function: Function, *operands: Tensor, **options: Any) -> Any:
    require(not tracing(), f"linalg.{function.__name__} runs on the host, so it works only outside ct.jit")
    dtype, device = promote(*(each.dtype for each in operands)), operands[0].device
    if not dtype.floating:
        raise WrongType(f"linalg.{function.__name__} needs floats, not {dtype}")

    def returned(values: NDArray[Any]) -> Tensor:
        return fn.asarray(values, dtype if np.asarray(values).dtype.kind == "f" else i64, device)

    found = function(*(np.asarray(each, dtype.compute.stored_as) for each in operands), **options)
    return type(found)(*map(returned, found)) if isinstance(found, tuple) else returned(found)


def _tolerance(x: Tensor, rtol: float | Tensor | None) -> NDArray[Any]:
    return np.asarray(max(x.shape[-2:]) * finfo(x).eps if rtol is None else rtol)


@standard
def cholesky(x: Tensor, /, *, upper: bool = False) -> Any:
    """The triangular L with L @ L.mT == x, or its transpose.

    >>> print(xp.linalg.cholesky(xp.asarray([[4.0, 0.0], [0.0, 1.0]])))
    [[2. 0.]
     [0. 1.]]
    """
    return _on_the_host(np.linalg.cholesky, x, upper=upper)


@standard
def det(x: Tensor, /) -> Any:
    """The determinant.

    >>> print(xp.linalg.det(xp.asarray([[4.0, 0.0], [0.0, 1.0]])))
    4.0
    """
    return _on_the_host(np.linalg.det, x)


@standard
def eigh(x: Tensor, /) -> Any:
    """The eigenvalues of a symmetric matrix, in rising order, and its eigenvectors as columns.

    >>> print(xp.linalg.eigh(xp.asarray([[4.0, 0.0], [0.0, 1.0]])).eigenvalues)
    [1. 4.]
    """
    return _on_the_host(np.linalg.eigh, x)


@standard
def eigvalsh(x: Tensor, /) -> Any:
    """The eigenvalues of a symmetric matrix, in rising order.

    >>> print(xp.linalg.eigvalsh(xp.asarray([[4.0, 0.0], [0.0, 1.0]])))
    [1. 4.]
    """
    return _on_the_host(np.linalg.eigvalsh, x)


@standard
def inv(x: Tensor, /) -> Any:
    """The inverse.

    >>> print(xp.linalg.inv(xp.asarray([[4.0, 0.0], [0.0, 1.0]])))
    [[0.25 0.  ]
     [0.   1.  ]]
    """
    return _on_the_host(np.linalg.inv, x)


@standard
def matrix_rank(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Any:
    """How many singular values exceed `rtol` times the largest.

    >>> print(xp.linalg.matrix_rank(xp.asarray([[4.0, 0.0], [0.0, 1.0]])))
    2
    """
    return _on_the_host(np.linalg.matrix_rank, x, rtol=_tolerance(x, rtol))


@standard
def pinv(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Any:
    """The pseudo-inverse, without the singular values below `rtol` times the largest.

    >>> print(xp.linalg.pinv(xp.asarray([[2.0], [0.0]])))
    [[0.5 0. ]]
    """
    return _on_the_host(np.linalg.pinv, x, rtol=_tolerance(x, rtol))


@standard
def qr(x: Tensor, /, *, mode: Literal["reduced", "complete"] = "reduced") -> Any:
    """Q with orthonormal columns and an upper triangular R, whose product is x.

    >>> print(abs(xp.linalg.qr(xp.asarray([[4.0, 0.0], [0.0, 1.0]])).R))
    [[4. 0.]
     [0. 1.]]
    """
    return _on_the_host(np.linalg.qr, x, mode=mode)


@standard
def slogdet(x: Tensor, /) -> Any:
    """The determinant's sign, and the logarithm of its size.

    >>> print(*xp.linalg.slogdet(xp.asarray([[4.0, 0.0], [0.0, 1.0]])))
    1.0 1.386
    """
    return _on_the_host(np.linalg.slogdet, x)


@standard
def solve(x1: Tensor, x2: Tensor, /) -> Any:
    """The y for which x1 @ y == x2.

    >>> print(xp.linalg.solve(xp.asarray([[4.0, 0.0], [0.0, 1.0]]), xp.asarray([2.0, 3.0])))
    [0.5 3. ]
    """
    return _on_the_host(np.linalg.solve, x1, x2)


@standard
def svd(x: Tensor, /, *, full_matrices: bool = True) -> Any:
    """U, the singular values S and Vh, with U * S @ Vh == x.

    >>> print(xp.linalg.svd(xp.asarray([[4.0, 0.0], [0.0, 1.0]])).S)
    [4. 1.]
    """
    return _on_the_host(np.linalg.svd, x, full_matrices=full_matrices)


@standard
def svdvals(x: Tensor, /) -> Any:
    """The singular values, largest first.

    >>> print(xp.linalg.svdvals(xp.asarray([[4.0, 0.0], [0.0, 1.0]])))
    [4. 1.]
    """
    return _on_the_host(np.linalg.svdvals, x)
