"""Arrays made of pieces of others."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from crosstie.core.arrays.creation import arange, full
from crosstie.core.arrays.gathers import take
from crosstie.core.arrays.logic import where
from crosstie.core.arrays.shapes import along, broadcast_to, expand_dims
from crosstie.core.errors import require
from crosstie.core.graph import Shape, View, views
from crosstie.core.graph.dtypes import DType, boolean, promote
from crosstie.core.graph.views import Axes
from crosstie.core.tracing.constants import as_tensor, as_tensors
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.tensor import Operand, Tensor

Widths = int | Sequence[int | Sequence[int]]
_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


@eager
def concat(arrays: Sequence[Operand], axis: int | None = 0) -> Tensor:
    """The arrays, end to end along an axis. With None, they are flattened first.

    >>> print(ct.concat([[1, 2], [3]]))
    [1 2 3]
    """
    parts = as_tensors(*arrays)
    if axis is None:
        return concat([part.reshape(part.size) for part in parts])
    require(len(parts) > 0, "there is nothing to join")
    axis = views.axis_of(axis, parts[0].ndim)
    others = {(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(others) == 1, f"cannot join shapes {[part.shape for part in parts]} along axis {axis}")
    _, before, after = others.pop()
    length = sum(part.shape[axis] for part in parts)
    joined, start = Tensor(View.temporary((*before, length, *after), promote(*(p.dtype for p in parts)))), 0
    for part in parts:
        along(joined, axis, start, start + part.shape[axis])[...] = part
        start += part.shape[axis]
    return joined


@eager
def stack(arrays: Sequence[Operand], axis: int = 0) -> Tensor:
    """The arrays, side by side along a new axis.

    >>> print(ct.stack([[1, 2], [3, 4]], axis=1))
    [[1 3]
     [2 4]]
    """
    return concat([expand_dims(each, axis) for each in as_tensors(*arrays)], axis)


@eager
def roll(x: Operand, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """x, shifted along axes, with what falls off one end coming in at the other. With None, x counts as flat.

    >>> print(ct.roll([1, 2, 3], 1))
    [3 1 2]
    """
    x = as_tensor(x)
    if axis is None:
        return roll(x.reshape(x.size), shift, 0).reshape(x.shape)
    axes = axis if isinstance(axis, Sequence) else [axis]
    shifts = shift if isinstance(shift, Sequence) else [shift] * len(axes)
    require(len(shifts) == len(axes), f"roll: shifts {shift} do not match axes {axis}")
    for each, steps in zip(axes, shifts, strict=True):
        cut = -steps % max(x.shape[views.axis_of(each, x.ndim)], 1)
        x = concat([along(x, each, cut), along(x, each, None, cut)], each)
    return x if axes else x.copy()


@eager
def tile(x: Operand, repetitions: int | Sequence[int]) -> Tensor:
    """The whole of x, repeated so many times along each axis.

    >>> print(ct.tile([1, 2], 2))
    [1 2 1 2]
    """
    x, counts = as_tensor(x), views.shape_of(repetitions)
    added = len(counts) - x.ndim
    pairs = list(zip((1,) * -added + counts, (1,) * added + x.shape, strict=True))
    spread = broadcast_to(x.reshape(*((1, length) for _, length in pairs)), [n for pair in pairs for n in pair])
    return spread.copy().reshape([count * length for count, length in pairs])


def repeat(x: Operand, repeats: Operand, axis: int | None = None) -> Tensor:
    """Each entry along an axis, repeated: all as often, or each by its own count, which cannot be a traced value.

    >>> print(ct.repeat([1, 2], 2), ct.repeat([1, 2], [0, 3]))
    [1 1 2 2] [2 2 2]
    """
    x = as_tensor(x)
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, views.axis_of(axis, x.ndim))
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    counts = np.asarray(repeats)
    require(counts.dtype.kind in "iu" or not counts.size, f"repeat: counts are integers, not {counts.dtype}")
    require(counts.shape in ((), (1,), (length,)), f"repeat: {counts.shape} counts do not fit a length of {length}")
    require(not (counts < 0).any(), "repeat: a count cannot be negative")
    if counts.size != 1:
        return take(x, np.repeat(np.arange(length), counts.astype(np.intp)), axis)
    spread = broadcast_to(expand_dims(x, axis + 1), (*before, length, counts.item(), *after))
    return spread.copy().reshape(*before, length * counts.item(), *after)


def pairs_of(widths: Widths, count: int) -> list[tuple[int, int]]:
    """(before, after) for each of so many axes. A single number serves both sides."""
    each = widths if isinstance(widths, Sequence) else [widths] * count
    pairs = [tuple(width) if isinstance(width, Sequence) else (width, width) for width in each]
    require(
        len(pairs) == count and all(len(pair) == 2 for pair in pairs), f"padding {widths} does not fit {count} axes"
    )
    return [(views.length_of(before), views.length_of(after)) for before, after in pairs]


@eager
def pad(x: Operand, widths: Widths, mode: str = "constant", *, value: Operand = 0) -> Tensor:
    """x with cells added around it. `widths` is one number, or for each axis a number or (before, after).

    A negative width cuts cells off. The modes are numpy's "constant", "edge", "reflect", "symmetric" and "wrap".

    >>> print(ct.pad([1, 2, 3], [(2, 1)]), ct.pad([1, 2, 3], 1, "reflect"))
    [0 0 1 2 3 0] [2 1 2 3 2]
    """
    x = as_tensor(x)
    require(mode in _PAD_MODES, f"pad: the mode is one of {', '.join(_PAD_MODES)}, not {mode!r}")
    pairs = pairs_of(widths, x.ndim)
    shape = [length + before + after for length, (before, after) in zip(x.shape, pairs, strict=True)]
    require(min(shape, default=0) >= 0, f"pad: widths {widths} cut off more than shape {x.shape} holds")
    if mode != "constant":
        return _padded_from_itself(x, pairs, mode)
    padded = inside = _surroundings(tuple(shape), pairs, value, x.dtype)
    for axis, (before, after) in enumerate(pairs):
        x = along(x, axis, max(-before, 0), max(x.shape[axis] + min(after, 0), 0))
        inside = along(inside, axis, max(before, 0), max(before, 0) + x.shape[axis])
    inside[...] = x
    return padded


def _surroundings(shape: Shape, pairs: Sequence[tuple[int, int]], value: Operand, dtype: DType) -> Tensor:
    """An array with the value in its padding. Where one view covers all of that, the rest is left unwritten."""
    padded = Tensor(View.temporary(shape, dtype))
    widened = [(axis, *pair) for axis, pair in enumerate(pairs) if max(pair) > 0]
    if not widened:
        return padded
    (axis, before, after), *others = widened
    if others or min(before, after) < 0 or (before and after and before != after):
        return full(shape, value, dtype)
    ends = along(padded, axis, 0, before).view if before else along(padded, axis, shape[axis] - after).view
    if before and after:
        ends = ends._replace(
            shape=(2, *ends.shape), strides=((shape[axis] - after) * ends.strides[axis], *ends.strides)
        )
    Tensor(ends)[...] = full(ends.shape, value, dtype)
    return padded


def _padded_from_itself(x: Tensor, pairs: Sequence[tuple[int, int]], mode: Any) -> Tensor:
    for axis, (before, after) in enumerate(pairs):
        if before or after:
            require(x.shape[axis] > 0, f"pad: an empty axis has nothing to {mode} with")
            ids = np.pad(np.arange(x.shape[axis]), (max(before, 0), max(after, 0)), mode)
            x = take(x, ids[max(-before, 0) : len(ids) + min(after, 0)], axis)
    return x.copy()


@eager
def diff(
    x: Operand, axis: int = -1, n: int = 1, *, prepend: Operand | None = None, append: Operand | None = None
) -> Tensor:
    """The differences between neighbours along an axis, taken n times. For booleans, whether they differ.

    >>> print(ct.diff([1, 4, 9]))
    [3 5]
    """
    require(n >= 0, f"diff: n cannot be {n}")
    x = concat([each for each in (prepend, x, append) if each is not None], axis)
    for _ in range(n):
        later, earlier = along(x, axis, 1), along(x, axis, None, -1)
        x = later != earlier if x.dtype is boolean else later - earlier
    return x


def _diagonals(x: Tensor) -> Tensor:
    require(x.ndim >= 2, f"a triangle needs at least two axes, not shape {x.shape}")
    return arange(x.shape[-1]) - arange(x.shape[-2])[:, None]


@eager
def tril(x: Operand, k: int = 0) -> Tensor:
    """x with zeros above diagonal k of its last two axes.

    >>> print(ct.tril([[1, 2], [3, 4]]))
    [[1 0]
     [3 4]]
    """
    return where(_diagonals(as_tensor(x)) <= k, x, False)


@eager
def triu(x: Operand, k: int = 0) -> Tensor:
    """x with zeros below diagonal k of its last two axes.

    >>> print(ct.triu([[1, 2], [3, 4]]))
    [[1 2]
     [0 4]]
    """
    return where(_diagonals(as_tensor(x)) >= k, x, False)
