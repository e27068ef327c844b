"""A contraction as kernels/blocked.c sees it: which axes are rows, which are columns, and which factor gives each."""

import functools
import math
from typing import NamedTuple

from crosstie.backends import Node, Shape, View, merge_axes
from crosstie.backends.dtypes import DType, f32
from crosstie.backends.generator import ceil_div
from crosstie.backends.ops import Contract

Axes = tuple[tuple[int, int], ...]
"""A length and a stride for each axis, the outermost first. There is at least one."""
MAX_ROWS = 288


class Factor(NamedTuple):
    side: int
    """0 for a, and 1 for b."""
    dtype: DType
    batch: Axes
    own: Axes
    depth: Axes
    places: tuple[int, ...]
    """Its own axes, as the output numbers them."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return _cells(self.batch), _cells(self.own), _cells(self.depth)


@functools.lru_cache(1024)
def _cells(axes: Axes) -> int:
    return math.prod(length for length, _ in axes)


class Product(NamedTuple):
    factors: tuple[Factor, Factor]
    batch: tuple[int, ...]
    """The output's axes along which both factors move."""
    nearest: int
    """The output's axis whose cells are closest together."""

    @staticmethod
    def of(node: Node) -> "Product":
        op, (a, b, _) = Contract.of(node)
        return _product(op.batch, op.depth, *[View(None, *view[1:]) for view in (a, b, node.outputs[0])])  # type: ignore[arg-type]

    def columns(self, repacked: tuple[bool, ...], lanes: int) -> int:
        """The side that should go across the lanes, given which would be repacked ahead of time if they did."""
        return min((1, 0), key=lambda side: self._cycles(side, repacked[side], lanes))

    def _cycles(self, side: int, repacked: bool, lanes: int) -> float:
        """Roughly, for one step of the depth."""
        columns, rows = self.factors[side], self.factors[1 - side]
        (_, width, depth), height, size = columns.shape, rows.shape[1], columns.dtype.itemsize
        vectors, (run, step) = ceil_div(width, lanes * 4 // columns.dtype.compute.itemsize), columns.own[-1]
        if repacked:
            packing = 0.0
        elif step == size and size > 1 and (run % lanes == 0 or run >= min(width, 16 * lanes)):
            packing = 1.5
        else:
            packing = 5 if columns.depth == ((depth, size),) else 24
        turning = 5 * height / depth if self.nearest in rows.places else 0
        multiplying = max(height, 2) / (2 if vectors > 1 else 1.5)
        return vectors * (multiplying + packing * ceil_div(height, MAX_ROWS) + turning)


def axes_of(view: View, places: tuple[int, ...] | range) -> Axes:
    return _merged(view.shape, view.strides, places)


@functools.lru_cache(1024)
def _merged(shape: Shape, strides: Shape, places: tuple[int, ...] | range) -> Axes:
    lengths, (steps,) = merge_axes(*(tuple(each[axis] for axis in places) for each in (shape, strides)))
    return tuple(zip(lengths, steps, strict=True)) or ((1, 0),)


@functools.lru_cache(1024)
def _product(batch: int, depth: int, a: View, b: View, y: View) -> Product:
    """A batch axis along which one factor is broadcast counts as the other's own."""
    op = Contract(batch, depth)
    spread = op.over_output(a, 0, y.shape), op.over_output(b, 1, y.shape)
    long = sorted((axis for axis, n in enumerate(y.shape) if n > 1), key=lambda axis: -abs(y.strides[axis]))
    shared = tuple(axis for axis in long if spread[0].strides[axis] and spread[1].strides[axis])
    of_b = tuple(axis for axis in long if spread[1].strides[axis] and axis not in shared)
    of_a = tuple(axis for axis in long if axis not in shared + of_b)

    def factor(side: int, view: View, places: tuple[int, ...]) -> Factor:
        summed = axes_of(view, range(len(view.shape) - depth, len(view.shape)))
        return Factor(side, view.dtype, axes_of(spread[side], shared), axes_of(spread[side], places), summed, places)

    return Product((factor(0, a, of_a), factor(1, b, of_b)), shared, long[-1] if long else -1)


def can_be_tiled(dtype: DType) -> bool:
    return dtype.compute is f32 or dtype.itemsize == 1
