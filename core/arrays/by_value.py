"""Functions whose result has a shape that depends on values. They read the array to the host, so not inside a trace."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosstie.core.arrays.creation import asarray
from crosstie.core.errors import require
from crosstie.core.graph.dtypes import i32
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.tensor import Operand, Tensor
from crosstie.core.tracing.trace import tracing


class Unique(NamedTuple):
    values: Tensor
    indices: Tensor
    """Where each value first stands in the flattened array."""
    inverse_indices: Tensor
    """For each entry of the array, its place among the values."""
    counts: Tensor


def _on_the_host(x: Tensor, name: str) -> NDArray[Any]:
    require(not tracing(), f"the shape that {name} gives depends on the values, so it works only outside ct.jit")
    return np.asarray(x)


def nonzero(x: Operand) -> tuple[Tensor, ...]:
    """For each axis, the indices of the entries that are other than zero.

    >>> print(*ct.nonzero([[0, 5], [7, 0]]))
    [0 1] [1 0]
    """
    x = as_tensor(x)
    require(x.ndim > 0, "nonzero needs at least one axis")
    return tuple(asarray(ids, i32, x.device) for ids in np.nonzero(_on_the_host(x, "nonzero")))


def unique(x: Operand) -> Unique:
    """The distinct values in rising order, with their first places, each entry's value and their counts.

    Every NaN is distinct.

    >>> found = ct.unique([5, 3, 5])
    >>> print(found.values, found.counts)
    [3 5] [1 2]
    """
    x = as_tensor(x)
    values, first, inverse, counts = np.unique(_on_the_host(x, "unique"), True, True, True, equal_nan=False)
    places = (asarray(each, i32, x.device) for each in (first, inverse.reshape(x.shape), counts))
    return Unique(asarray(values, x.dtype, x.device), *places)
