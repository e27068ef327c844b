"""The standard's functions whose results have shapes that depend on values."""

from typing import NamedTuple

from crosstie.core import arrays as fn
from crosstie.core.arrays.by_value import Unique
from crosstie.core.graph.dtypes import i64
from crosstie.core.standard.array import standard
from crosstie.core.tracing.tensor import Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


@standard
def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """For each axis, the indices of the entries that are other than zero.

    >>> print(*xp.nonzero(xp.asarray([0, 5, 7])))
    [1 2]
    """
    return tuple(ids.astype(i64) for ids in fn.nonzero(x))


@standard
def unique_all(x: Tensor, /) -> Unique:
    """The distinct values in rising order, with their first places, each entry's value and their counts.

    >>> print(*xp.unique_all(xp.asarray([5, 3, 5])))
    [3 5] [1 0] [1 0 1] [1 2]
    """
    values, *places = fn.unique(x)
    return Unique(values, *(each.astype(i64) for each in places))


@standard
def unique_counts(x: Tensor, /) -> UniqueCounts:
    """The distinct values, and how often each comes.

    >>> print(*xp.unique_counts(xp.asarray([5, 3, 5])))
    [3 5] [1 2]
    """
    found = fn.unique(x)
    return UniqueCounts(found.values, found.counts.astype(i64))


@standard
def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """The distinct values, and each entry's place among them.

    >>> print(*xp.unique_inverse(xp.asarray([5, 3, 5])))
    [3 5] [1 0 1]
    """
    found = fn.unique(x)
    return UniqueInverse(found.values, found.inverse_indices.astype(i64))


@standard
def unique_values(x: Tensor, /) -> Tensor:
    """The distinct values, in rising order.

    >>> print(xp.unique_values(xp.asarray([5, 3, 5])))
    [3 5]
    """
    return fn.unique(x).values
