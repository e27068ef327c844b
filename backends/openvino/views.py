"""Strided views of values inside a graph, where every tensor is dense."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from crosstie.backends import Shape, View
from crosstie.backends.openvino.library import Value, integers, op, reshape, shape_of

Cells = NDArray[np.int64]


def without_repeats(view: View) -> View:
    """The view with each broadcast axis cut to one element."""
    return view._replace(
        shape=tuple(n if stride else min(n, 1) for n, stride in zip(view.shape, view.strides, strict=True))
    )


def as_stored(view: View) -> tuple[View, bool]:
    """Matrices, flipped if that makes their rows contiguous, and whether they were."""
    flipped = view._replace(
        shape=(*view.shape[:-2], *view.shape[:-3:-1]), strides=(*view.strides[:-2], *view.strides[:-3:-1])
    )
    return (flipped, True) if flipped.rows_contiguous and not view.rows_contiguous else (view, False)


def cells_of(view: View) -> Cells:
    """The place of each element in its storage, in order."""
    cells = np.array([view.offset // view.dtype.itemsize])
    for length, stride in zip(view.shape, view.element_strides, strict=True):
        cells = np.add.outer(cells, np.arange(length) * stride).ravel()
    return cells


def in_shape(value: Value, shape: Shape) -> Value:
    return value if shape_of(value) == shape else reshape(value, shape)


def gathered(pieces: Sequence[Value], cells: Cells) -> Value:
    """These elements of the pieces laid end to end, moved in the longest runs that they allow."""
    sizes = [math.prod(shape_of(piece)) for piece in pieces]
    breaks = np.flatnonzero(np.diff(cells) != 1) + 1
    run = int(np.gcd.reduce([*sizes, cells.size, cells[0], *np.unique(breaks), *np.unique(cells[breaks])]))
    rows = [reshape(piece, (-1, run)) for piece in pieces]
    joined = op.concat(rows, 0) if rows[1:] else rows[0]
    in_order = cells.size == sum(sizes) and not breaks.size
    return joined if in_order else op.gather(joined, integers(cells[::run] // run), integers(0))


def _as_slices(total: int, view: View) -> tuple[Shape, list[int], list[int], list[int]] | None:
    """A shape for the whole, and for each of its axes the view's first index, its length, and the view's axis."""
    strides = view.element_strides
    axes = sorted((axis for axis, length in enumerate(view.shape) if length > 1), key=lambda axis: -abs(strides[axis]))
    steps = [total, *(abs(strides[axis]) for axis in axes), 1]
    if any(outer % inner for outer, inner in zip(steps, steps[1:], strict=False)):
        return None
    shape = tuple(outer // inner for outer, inner in zip(steps, steps[1:], strict=False))
    firsts = [int(index) for index in np.unravel_index(view.span[0] // view.dtype.itemsize, shape)]
    lengths = [*(view.shape[axis] for axis in axes), 1]
    fits = all(first + length <= room for first, length, room in zip(firsts, lengths, shape, strict=True))
    return (shape, firsts, lengths, axes) if fits else None


def viewed(whole: Value, view: View) -> Value:
    """What a view without repeats sees, when `whole` holds its storage from offset 0."""
    total = math.prod(shape_of(whole))
    if view.contiguous and view.size == total:
        return in_shape(whole, view.shape)
    slices = _as_slices(total, view)
    if slices is None or any(view.strides[axis] < 0 for axis in slices[3]):
        return reshape(gathered([whole], cells_of(view)), view.shape)
    shape, firsts, lengths, axes = slices
    if shape[-1] == 1:
        shape, firsts, lengths = shape[:-1], firsts[:-1], lengths[:-1]
    value = in_shape(whole, shape)
    if tuple(lengths) != shape:
        value = op.slice(value, integers(firsts), integers(np.add(firsts, lengths)), integers([1] * len(shape)))
    if axes != sorted(axes):
        # At the view's own rank, OpenVINO can cancel the transposition or join it to a product.
        order = np.arange(len(view.shape))
        order[sorted(axes)] = axes
        value = op.transpose(in_shape(value, tuple(view.shape[axis] for axis in order)), integers(np.argsort(order)))
    return in_shape(value, view.shape)
