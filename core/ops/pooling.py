"""Reductions over a window that slides along the spatial axes of [batch, channels, *spatial]."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crosstie.core import arrays as fn
from crosstie.core.arrays.joins import Widths
from crosstie.core.arrays.mapping import float_type
from crosstie.core.errors import require
from crosstie.core.graph import Shape, views
from crosstie.core.graph.dtypes import DType
from crosstie.core.ops.convolution import Pairs, Steps, padding_for, spatial_rank
from crosstie.core.tracing.constants import as_tensor, constant
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.tensor import Operand, Tensor


class _Window(NamedTuple):
    size: Shape
    stride: Shape
    dilation: Shape
    padding: Pairs
    overhang: Shape
    """The cells past the padding that the last window covers, with `ceil_mode`."""

    @property
    def axes(self) -> range:
        return range(-len(self.size), 0)

    def over(self, x: Tensor, outside: Operand) -> Tensor:
        widths = [(before, after + more) for (before, after), more in zip(self.padding, self.overhang, strict=True)]
        padded = fn.pad(x, [0, 0, *widths], value=outside) if any(map(any, widths)) else x
        return fn.windows(padded, self.size, stride=self.stride, dilation=self.dilation)

    def cells(self, lengths: Shape) -> list[NDArray[Any]]:
        """For each axis, [places, size]: where in x each cell of each window lies."""
        found = []
        for length, size, move, gap, pair, more in zip(lengths, *self, strict=True):
            starts = np.arange(0, length + sum(pair) + more - (size - 1) * gap, move) - pair[0]
            found.append(starts[:, None] + np.arange(size) * gap)
        return found


def _window(
    x: Tensor, size: Steps, stride: Steps | None, padding: Widths | str, dilation: Steps, ceil: bool
) -> _Window:
    rank = spatial_rank("pooling", x)
    sizes, gaps = views.for_each_axis(size, rank, "size"), views.for_each_axis(dilation, rank, "dilation")
    strides = sizes if stride is None else views.for_each_axis(stride, rank, "stride")
    pairs = padding_for(padding, x.shape[2:], sizes, strides, gaps)
    require(min(map(min, pairs)) >= 0, f"pooling: padding {padding} cannot be negative")
    overhang = []
    for length, cells, move, gap, (before, after) in zip(x.shape[2:], sizes, strides, gaps, pairs, strict=True):
        room = length + before + after - (cells - 1) * gap - 1
        starts_inside = room + -room % move < length + before
        overhang.append(-room % move if ceil and starts_inside else 0)
    return _Window(sizes, strides, gaps, pairs, tuple(overhang))


def _lowest(dtype: DType) -> Operand:
    return -math.inf if dtype.floating else int(np.iinfo(dtype.stored_as).min) if dtype.integer else False


@eager
def max_pool(
    x: Operand,
    size: Steps,
    *,
    stride: Steps | None = None,
    padding: Widths | str = 0,
    dilation: Steps = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value in each window. By default the windows lie side by side.

    `padding` is as in `conv`, and never wins. `ceil_mode` keeps a last window that reaches past the end.

    >>> print(ct.max_pool([[[1, 3, 2, 0]]], 2))
    [[[3 2]]]
    """
    x = as_tensor(x)
    window = _window(x, size, stride, padding, dilation, ceil_mode)
    return fn.max(window.over(x, _lowest(x.dtype)), window.axes)


@eager
def argmax_pool(
    x: Operand,
    size: Steps,
    *,
    stride: Steps | None = None,
    padding: Widths | str = 0,
    dilation: Steps = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Where `max_pool` finds each value, as an index into the flattened spatial axes.

    >>> print(ct.argmax_pool([[[1, 3, 2, 0]]], 2))
    [[[1 2]]]
    """
    x = as_tensor(x)
    window, cells = _window(x, size, stride, padding, dilation, ceil_mode), math.prod(x.shape[2:])
    seen, places = window.over(x, _lowest(x.dtype)), window.over(fn.arange(cells).reshape(1, 1, *x.shape[2:]), cells)
    found = (seen == fn.max(seen, window.axes, keepdims=True)) | (seen != seen)
    return fn.min(fn.where(found, places, cells), window.axes)


@eager
def avg_pool(
    x: Operand,
    size: Steps,
    *,
    stride: Steps | None = None,
    padding: Widths | str = 0,
    dilation: Steps = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Tensor:
    """The mean of each window, which is as in `max_pool`. With `count_padding`, padding counts as zeros.

    >>> print(ct.avg_pool([[[1, 3, 2, 0]]], 2))
    [[[2. 1.]]]
    """
    x = as_tensor(x)
    window = _window(x, size, stride, padding, dilation, ceil_mode)
    counts = np.ones(())
    for length, cells, (before, after) in zip(x.shape[2:], window.cells(x.shape[2:]), window.padding, strict=True):
        low, high = (-before, length + after) if count_padding else (0, length)
        counts = np.multiply.outer(counts, ((cells >= low) & (cells < high)).sum(-1))
    totals = fn.sum(window.over(x.astype(float_type(x.dtype)), 0), window.axes)
    return totals / constant(counts, totals.dtype)
