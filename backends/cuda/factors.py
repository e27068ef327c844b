"""How the tensor cores' kernels walk a 16-bit factor (see `kernels/factors.cuh`)."""

import ast
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from crosstie.backends import Bytes, Constant, Shape, View, merge_axes, round_up

STEP, LINE_BYTES, CHUNK = 64, 128, 8
PACKED = "cuda factor 1 "
"""Starts the layout of a repacked constant. The view that was repacked follows."""
_MAX_REACH = 2**31 - 2**20


class Axes(NamedTuple):
    """Axes that one index counts through, outermost first. Strides are in elements."""

    lengths: Shape
    strides: Shape

    @staticmethod
    def of(view: View, axes: Sequence[int]) -> "Axes":
        lengths, (strides,) = merge_axes(*(tuple(of[a] for a in axes) for of in (view.shape, view.element_strides)))
        return Axes(lengths or (1,), strides or (0,))

    @property
    def size(self) -> int:
        return math.prod(self.lengths)

    @property
    def gap(self) -> float:
        """Between neighbours, in memory."""
        return abs(self.strides[-1]) or math.inf

    def in_runs(self, run: int) -> bool:
        """Whether every so many elements are adjacent, and start a multiple of that from the first."""
        return self.strides[-1] == 1 and all(n % run == 0 for n in (self.lengths[-1], *self.strides[:-1]))

    def steps_by(self, run: int) -> bool:
        return all(stride % run == 0 for stride in self.strides)

    def __str__(self) -> str:
        numbers = [n for pair in zip(self.strides[::-1], self.lengths[::-1], strict=True) for n in pair]
        return f"Axes<{', '.join(map(str, numbers[:-1]))}>"


class Factor(NamedTuple):
    view: View
    batch: Axes
    own: Axes
    """Its rows or its columns."""
    depth: Axes
    repacked: bool = False

    @staticmethod
    def of(view: View, batch: Sequence[int], own: Sequence[int], depth: Sequence[int]) -> "Factor":
        return Factor(view, Axes.of(view, batch), Axes.of(view, own), Axes.of(view, depth))

    def _in_chunks(self, line: Axes, other: Axes) -> bool:
        starts = self.view.offset % 16 == 0 and self.batch.steps_by(CHUNK) and other.steps_by(CHUNK)
        return starts and line.in_runs(CHUNK)

    @property
    def across(self) -> bool:
        if self.repacked or self._in_chunks(self.depth, self.own):
            return False
        return self._in_chunks(self.own, self.depth) or self.own.gap < self.depth.gap

    @property
    def chunks(self) -> bool:
        return self.repacked or self._in_chunks(self.depth, self.own) or self._in_chunks(self.own, self.depth)

    @property
    def _pitch(self) -> int:
        return round_up(self.depth.size, CHUNK)

    @property
    def _stored_batch(self) -> Shape:
        """A repacked constant keeps one copy of what its batches repeat."""
        return tuple(length if stride else 1 for length, stride in zip(*self.batch, strict=True))

    @property
    def layout(self) -> str:
        shape = (*self._stored_batch, *self.own.lengths, *self.depth.lengths)
        strides = (*self.batch.strides, *self.own.strides, *self.depth.strides)
        return PACKED + repr((self.view.offset, shape, strides, self.depth.size, self._pitch))

    def __str__(self) -> str:
        batch, own, depth = self.batch, self.own, self.depth
        if self.repacked:
            stored, matrix = self._stored_batch, own.size * self._pitch
            strides = tuple(matrix * math.prod(stored[axis + 1 :]) * (n > 1) for axis, n in enumerate(stored))
            batch, own, depth = Axes(batch.lengths, strides), Axes((own.size,), (self._pitch,)), Axes((1,), (1,))
        return f"Factor<{batch}, {own}, {depth}, {self.own.size}, {self.depth.size}, {+self.across}, {+self.chunks}>"


def repack(constant: Constant, layout: str) -> Bytes:
    """Rows along the depth, each filled up with zeros to whole chunks."""
    offset, shape, strides, depth, pitch = ast.literal_eval(layout.removeprefix(PACKED))
    data = np.ndarray(shape, np.uint16, constant.bytes().data, offset, [2 * stride for stride in strides])
    return np.pad(data.reshape(-1, depth), [(0, 0), (0, pitch - depth)]).ravel().view(np.uint8)


def within_reach(views: Sequence[View]) -> bool:
    """Whether a 32-bit index reaches every element of each, and counts them."""
    return all(max((v.span[1] - v.span[0]) // v.dtype.itemsize, v.size) < _MAX_REACH for v in views)
