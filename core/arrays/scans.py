"""Running sums and products along an axis."""

from collections.abc import Callable

from crosstie.core.arrays.conversion import astype
from crosstie.core.arrays.creation import full
from crosstie.core.arrays.joins import concat
from crosstie.core.arrays.reductions import as_terms
from crosstie.core.arrays.shapes import moveaxis
from crosstie.core.errors import require
from crosstie.core.graph.primitives import CumSum
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Operand, Tensor


def _running(
    scan: Callable[[Tensor], Tensor], initial: int | None, x: Operand, axis: int | None, dtype: object
) -> Tensor:
    x = as_tensor(x) if dtype is None else astype(x, dtype, copy=False)
    require(axis is not None or x.ndim == 1, f"a running sum or product needs an axis for shape {x.shape}")
    rows = moveaxis(x, axis or 0, -1)
    rows = scan(as_terms(rows, rows.shape[-1]))
    if initial is not None:
        rows = concat([full((*rows.shape[:-1], 1), initial, rows.dtype), rows], -1)
    return moveaxis(rows if dtype is None else rows.astype(dtype), -1, axis or 0)


def _sums(rows: Tensor) -> Tensor:
    return emit(CumSum(), [rows], rows.shape, rows.dtype)


def doublings(length: int) -> list[int]:
    """The powers of two below a length. A scan that looks back by each in turn has seen the whole row."""
    return [2**power for power in range(max(length - 1, 0).bit_length())]


def _products(rows: Tensor) -> Tensor:
    for back in doublings(rows.shape[-1]):
        rows = concat([rows[..., :back], rows[..., :-back] * rows[..., back:]], -1)
    return rows if rows.shape[-1] > 1 else rows.copy()


@eager
def cumulative_sum(
    x: Operand, axis: int | None = None, *, dtype: object = None, include_initial: bool = False
) -> Tensor:
    """The running sums, in the type that `sum` would give. `include_initial` puts a 0 first.

    >>> print(ct.cumulative_sum([1, 2, 3]))
    [1 3 6]
    """
    return _running(_sums, 0 if include_initial else None, x, axis, dtype)


@eager
def cumulative_prod(
    x: Operand, axis: int | None = None, *, dtype: object = None, include_initial: bool = False
) -> Tensor:
    """The running products, in the type that `sum` would give. `include_initial` puts a 1 first.

    >>> print(ct.cumulative_prod([2, 3, 4]))
    [ 2  6 24]
    """
    return _running(_products, 1 if include_initial else None, x, axis, dtype)
