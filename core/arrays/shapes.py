"""Views of an array in another shape or order. They share its memory, except where `reshape` must copy."""

from collections.abc import Sequence
from typing import Literal

from crosstie.core.errors import require
from crosstie.core.graph import Shape, views
from crosstie.core.graph.views import Axes
from crosstie.core.tracing.constants import as_tensor, as_tensors
from crosstie.core.tracing.tensor import Operand, Tensor


def reshape(x: Operand, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape, in which one length may be -1. It is a view unless that takes a copy.

    >>> print(ct.reshape([1, 2, 3, 4], (2, -1)))
    [[1 2]
     [3 4]]
    """
    x = as_tensor(x)
    shape = views.fitted_shape(x.view, shape)
    view = None if copy else x.view if shape == x.shape else x.view.reshaped(shape)
    if view is not None:
        return Tensor(view)
    require(copy is not False, f"this view of shape {x.shape} can become {shape} only as a copy")
    return reshape(x.copy(), shape)


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """The shape to which all of these broadcast.

    >>> ct.broadcast_shapes((3, 1), (2,))
    (3, 2)
    """
    return views.common_shape((), *map(views.shape_of, shapes))


def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Tensor:
    """x, repeated along new axes and those of length 1. The view cannot be written.

    >>> print(ct.broadcast_to([1, 2], (2, 2)))
    [[1 2]
     [1 2]]
    """
    return Tensor(views.broadcast(as_tensor(x).view, views.shape_of(shape)))


def broadcast_arrays(*arrays: Operand) -> list[Tensor]:
    """The arrays, each broadcast to their common shape.

    >>> [each.shape for each in ct.broadcast_arrays([[1], [2]], [1, 2, 3])]
    [(2, 3), (2, 3)]
    """
    tensors = as_tensors(*arrays)
    shape = broadcast_shapes(*(each.shape for each in tensors))
    return [broadcast_to(each, shape) for each in tensors]


def permute_dims(x: Operand, axes: Sequence[int]) -> Tensor:
    """x with its axes in this order.

    >>> ct.permute_dims(ct.zeros((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    return Tensor(views.permuted(as_tensor(x).view, axes))


def moveaxis(x: Operand, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """x with some axes moved to new places, and the others in their old order.

    >>> ct.moveaxis(ct.zeros((2, 3, 4)), 0, -1).shape
    (3, 4, 2)
    """
    x = as_tensor(x)
    sources, places = views.axes_of(source, x.ndim), views.axes_of(destination, x.ndim)
    require(len(sources) == len(places), f"cannot move axes {source} to {destination}")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


def swapaxes(x: Operand, first: int, second: int) -> Tensor:
    """x with two axes exchanged.

    >>> ct.swapaxes(ct.zeros((2, 3, 4)), 0, 2).shape
    (4, 3, 2)
    """
    x = as_tensor(x)
    order = list(range(x.ndim))
    first, second = views.axis_of(first, x.ndim), views.axis_of(second, x.ndim)
    order[first], order[second] = second, first
    return permute_dims(x, order)


def matrix_transpose(x: Operand) -> Tensor:
    """x with its last two axes exchanged, as `x.mT`.

    >>> print(ct.matrix_transpose([[1, 2]]))
    [[1]
     [2]]
    """
    return as_tensor(x).mT


def expand_dims(x: Operand, axis: int | Sequence[int] = 0) -> Tensor:
    """x with new axes of length 1, at these places of the result.

    >>> ct.expand_dims([1, 2], (0, -1)).shape
    (1, 2, 1)
    """
    count = len(axis) if isinstance(axis, Sequence) else 1
    return moveaxis(as_tensor(x)[(None,) * count], range(count), axis)


def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    """x without these axes of length 1: by default, all of them.

    >>> ct.squeeze(ct.zeros((1, 2, 1)), 0).shape
    (2, 1)
    """
    x = as_tensor(x)
    axes = [each for each in views.axes_of(axis, x.ndim) if axis is not None or x.shape[each] == 1]
    require(all(x.shape[each] == 1 for each in axes), f"squeeze: axis {axis} of shape {x.shape} is not of length 1")
    return x[tuple(0 if each in axes else slice(None) for each in range(x.ndim))]


def flip(x: Operand, axis: Axes = None) -> Tensor:
    """x, reversed along these axes: by default, all of them.

    >>> print(ct.flip([1, 2, 3]))
    [3 2 1]
    """
    x = as_tensor(x)
    axes = views.axes_of(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim))]


def unstack(x: Operand, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of x along an axis.

    >>> print(*ct.unstack([[1, 2], [3, 4]], axis=1))
    [1 3] [2 4]
    """
    return tuple(moveaxis(x, axis, 0))


def along(x: Tensor, axis: int, start: int | None = None, stop: int | None = None) -> Tensor:
    return x[(*[slice(None)] * views.axis_of(axis, x.ndim), slice(start, stop))]


def diagonal(x: Operand, offset: int = 0) -> Tensor:
    """A diagonal of the last two axes. A positive offset is above the main one.

    >>> print(ct.diagonal([[1, 2], [3, 4]]))
    [1 4]
    """
    x = as_tensor(x)
    require(x.ndim >= 2, f"a diagonal needs at least two axes, not shape {x.shape}")
    corner = x[..., max(-offset, 0) :, max(offset, 0) :].view
    shape, strides = (*corner.shape[:-2], min(corner.shape[-2:])), (*corner.strides[:-2], sum(corner.strides[-2:]))
    return Tensor(corner._replace(shape=shape, strides=strides))


def windows(
    x: Operand, size: Sequence[int], *, stride: int | Sequence[int] = 1, dilation: int | Sequence[int] = 1
) -> Tensor:
    """A window that slides over the last `len(size)` axes, as [..., *places, *size].

    It moves by `stride`, and its cells lie `dilation` apart. Windows that overlap cannot be written.

    >>> print(ct.windows([1, 2, 3, 4, 5], [3], stride=2))
    [[1 2 3]
     [3 4 5]]
    """
    x, size = as_tensor(x), views.shape_of(size)
    kept = x.ndim - len(size)
    require(kept >= 0 and not x.dtype.quantised, f"an array of {x.dtype} {x.shape} has no windows of size {size}")
    strides = views.for_each_axis(stride, len(size), "stride")
    gaps = views.for_each_axis(dilation, len(size), "dilation")
    places, moves, steps = [], [], []
    for length, step, cells, move, gap in zip(x.shape[kept:], x.view.strides[kept:], size, strides, gaps, strict=True):
        reach = (cells - 1) * gap + 1
        require(0 < reach <= length, f"a window that spans {reach} cells does not fit an axis of length {length}")
        places.append((length - reach) // move + 1)
        moves.append(step * min(move, length))
        steps.append(step * min(gap, length))
    shape = (*x.shape[:kept], *places, *size)
    return Tensor(x.view._replace(shape=shape, strides=(*x.view.strides[:kept], *moves, *steps)))


def meshgrid(*arrays: Operand, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Grids of coordinates, one for each vector. "ij" keeps the vectors' order of axes, and "xy" swaps the first two.

    >>> print(*ct.meshgrid([1, 2], [5]))
    [[1 2]] [[5 5]]
    """
    require(indexing in ("xy", "ij"), f"meshgrid: indexing is 'xy' or 'ij', not {indexing!r}")
    vectors = [reshape(each, -1) for each in as_tensors(*arrays)]
    grids = broadcast_arrays(*(each[(..., *[None] * (len(vectors) - 1 - axis))] for axis, each in enumerate(vectors)))
    return tuple((swapaxes(grid, 0, 1) if indexing == "xy" and len(grids) > 1 else grid).copy() for grid in grids)
