"""Moves views from one node's axes to another's, so that the work of both can share one loop."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from crosstie.core.graph import Shape, View, merge_axes


class Seen(NamedTuple):
    splits: tuple[Shape, ...]
    """For each axis of the reader, the axes that it had to be cut into."""
    operands: list[View]

    @property
    def shape(self) -> Shape:
        return tuple(itertools.chain(*self.splits))


def tidied(view: View) -> View:
    """With no stride on an axis of length 1, so that views of the same cells are equal."""
    if 1 not in view.shape:
        return view
    return View(view.storage, view.dtype, view.shape, _tidy_strides(view.shape, view.strides), view.offset)


@functools.lru_cache(1024)
def _tidy_strides(shape: Shape, strides: Shape) -> Shape:
    return tuple(stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True))


def in_shape(views: Sequence[View], shape: Shape) -> list[View] | None:
    reshaped = [view if view.shape == shape else view.reshaped(shape) for view in views]
    return None if None in reshaped else [view for view in reshaped if view]


def _permuted(view: View, axes: Sequence[int]) -> View:
    shape, strides = view.shape, view.strides
    return View(view.storage, view.dtype, tuple(shape[a] for a in axes), tuple(strides[a] for a in axes), view.offset)


def _widest_first(view: View) -> list[int]:
    return sorted(range(len(view.shape)), key=lambda axis: -abs(view.strides[axis]))


def arranged(views: Sequence[View], via: View, like: View) -> list[View] | None:
    """Views of one shape, permuted and reshaped together so that `via` becomes `like`. None where they cannot be."""
    via, like = tidied(via), tidied(like)
    if via == like:
        return list(map(tidied, views))
    if (via.size, via.offset) != (like.size, like.offset):
        return None
    ours, theirs = _widest_first(via), _widest_first(like)
    moved = in_shape([_permuted(view, ours) for view in (via, *views)], tuple(like.shape[axis] for axis in theirs))
    if moved is None:
        return None
    back = sorted(range(len(theirs)), key=theirs.__getitem__)
    via, *found = (tidied(_permuted(view, back)) for view in moved)
    return found if via == like else None


def seen_through(view: View, made: View, operands: Sequence[View]) -> Seen | None:
    """A map made all of `made` from operands of its shape. These are their cells behind each cell of `view`.

    None where no strides can say that, as when the view runs from the middle of one row into the next.
    """
    if view == made:
        return Seen(tuple((length,) for length in view.shape), list(operands))
    if view.dtype is not made.dtype or not view.size:
        return None
    lengths, (pitches, *strides) = merge_axes(made.shape, made.strides, *(each.strides for each in operands))
    start = [view.offset // pitch % length for length, pitch in zip(lengths, pitches, strict=True)]
    lowest, highest = list(start), list(start)
    splits: list[Shape] = []
    moves: list[tuple[int, int]] = []  # For each new axis, the axis of `made` that it walks, and by how many cells.
    for length, stride in zip(view.shape, view.strides, strict=True):
        pieces = [(length, 0, 0)] if length == 1 or stride == 0 else []
        while length > 1 and stride:
            axis = next(axis for axis, pitch in enumerate(pitches) if pitch <= abs(stride))
            move, rest = divmod(stride, pitches[axis])
            count = min(length, -(-lengths[axis] // abs(move)))
            if rest or length % count:
                return None
            (highest if move > 0 else lowest)[axis] += (count - 1) * move
            pieces.insert(0, (count, axis, move))
            length, stride = length // count, stride * count
        splits.append(tuple(count for count, _, _ in pieces))
        moves += [(axis, move) for _, axis, move in pieces]
    if any(low < 0 or high >= length for low, high, length in zip(lowest, highest, lengths, strict=True)):
        return None
    shape, found = tuple(itertools.chain(*splits)), []
    for operand, steps in zip(operands, strides, strict=True):
        offset = operand.offset + sum(index * step for index, step in zip(start, steps, strict=True))
        walked = tuple(move and move * steps[axis] for axis, move in moves)
        found.append(View(operand.storage, operand.dtype, shape, walked, offset))
    return Seen(tuple(splits), found)
