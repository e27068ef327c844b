"""Convolutions over any number of spatial axes. Arrays are [batch, channels, *spatial]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.core import arrays as fn
from crosstie.core.arrays.joins import Widths, pairs_of
from crosstie.core.arrays.products import contract, factors
from crosstie.core.errors import require
from crosstie.core.graph import Op, Shape, views
from crosstie.core.graph.rounding_errors import sum_tolerance
from crosstie.core.tracing.constants import as_tensors
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Operand, Tensor

Steps = int | Sequence[int]
Pairs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Conv(Op):
    """(x[batch, channels, *spatial], weight[outputs, channels / groups, *taps]) -> [batch, outputs, *places].

    x counts as surrounded by `padding` zeros, and the taps are not flipped. The types are those of `Matmul`.
    """

    name = "conv"
    stride: Shape
    padding: Pairs
    dilation: Shape
    groups: int

    def places(self, x: Shape, weight: Shape) -> Shape:
        axes = zip(x[2:], weight[2:], self.stride, self.padding, self.dilation, strict=True)
        return tuple((n + sum(pair) - (taps - 1) * gap - 1) // move + 1 for n, taps, move, pair, gap in axes)

    def oracle(self, *inputs: NDArray[Any]) -> NDArray[Any]:
        x, weight = inputs
        places, batch, outputs = self.places(x.shape, weight.shape), len(x), len(weight)
        padded = np.pad(x, [(0, 0), (0, 0), *self.padding])
        result = np.zeros((batch, self.groups, outputs // self.groups, math.prod(places)), x.dtype)
        for tap in np.ndindex(weight.shape[2:]):
            axes = zip(tap, self.dilation, self.stride, places, strict=True)
            seen = padded[:, :, *(slice(at * gap, at * gap + move * n, move) for at, gap, move, n in axes)]
            matrices = weight[(..., *tap)].reshape(*result.shape[1:3], weight.shape[1])
            result += matrices @ seen.reshape(batch, self.groups, weight.shape[1], result.shape[3])
        return result.reshape(batch, outputs, *places)

    def tolerance(self, result: NDArray[Any], *inputs: NDArray[Any]) -> NDArray[Any] | float:
        x, weight = inputs
        return sum_tolerance(result, self.oracle(x * x, weight * weight), weight[0].size)

    def decompose(self, *inputs: Tensor) -> Tensor:
        x, weight = inputs
        rank, (outputs, channels) = x.ndim - 2, weight.shape[:2]
        padded = fn.pad(x, [0, 0, *self.padding]) if any(map(any, self.padding)) else x
        grouped = padded.reshape(len(x), self.groups, channels, *padded.shape[2:])
        seen = fn.windows(grouped, weight.shape[2:], stride=self.stride, dilation=self.dilation)
        filters = weight.reshape(1, self.groups, outputs // self.groups, *weight.shape[1:])
        result = contract(filters, fn.moveaxis(seen, 2, 2 + rank), batch=2, depth=1 + rank)
        return result.reshape(len(x), outputs, *result.shape[3:])


def spatial_rank(name: str, x: Tensor) -> int:
    require(x.ndim > 2, f"{name} needs [batch, channels, *spatial], not shape {x.shape}")
    return x.ndim - 2


def padding_for(padding: Widths | str, lengths: Shape, taps: Shape, stride: Shape, dilation: Shape) -> Pairs:
    """ "same" gives one place for each step of the stride. An odd cell goes at the end."""
    if not isinstance(padding, str):
        return tuple(pairs_of(padding, len(lengths)))
    require(padding in ("same", "valid"), f"padding is 'same', 'valid' or widths, not {padding!r}")
    axes = zip(lengths, taps, stride, dilation, strict=True)
    totals = [max((-(-n // move) - 1) * move + (size - 1) * gap + 1 - n, 0) for n, size, move, gap in axes]
    return tuple((total // 2, total - total // 2) if padding == "same" else (0, 0) for total in totals)


def per_channel(values: Operand, x: Tensor, name: str) -> Tensor:
    values = as_tensors(values, beside=x.dtype)[0]
    require(values.shape == x.shape[1:2], f"{name} of shape {values.shape} does not fit {x.shape[1]} channels")
    return values.reshape(values.size, *[1] * (x.ndim - 2))


@eager
def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: Steps = 1,
    padding: Widths | str = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Tensor:
    """The convolution of x[batch, channels, *spatial] with weight[outputs, channels / groups, *taps], as PyTorch's.

    `padding` is "same", "valid", or widths for the spatial axes as in `pad`. The type is what `matmul` would give.

    >>> print(ct.conv([[[1, 2, 3, 4]]], [[[1, 10]]]))
    [[[21 32 43]]]
    """
    (x, weight), dtype = factors(x, weight)
    rank = spatial_rank("conv", x)
    require(
        weight.ndim == x.ndim and groups > 0 and weight.shape[1] * groups == x.shape[1] and len(weight) % groups == 0,
        f"conv: weights of shape {weight.shape} in {groups} groups do not fit shape {x.shape}",
    )
    strides, gaps = views.for_each_axis(stride, rank, "stride"), views.for_each_axis(dilation, rank, "dilation")
    pairs = padding_for(padding, x.shape[2:], weight.shape[2:], strides, gaps)
    require(min(map(min, pairs)) >= 0, f"conv: padding {padding} cannot be negative")
    op = Conv(strides, pairs, gaps, groups)
    places = op.places(x.shape, weight.shape)
    require(min(places + weight.shape[2:]) > 0, f"conv: taps {weight.shape[2:]} do not fit into lengths {x.shape[2:]}")
    result = emit(op, [x, weight], (len(x), len(weight), *places), dtype)
    return result if bias is None else result + per_channel(bias, result, "conv: a bias")


def _phases(weight: Tensor, strides: Shape, gaps: Shape, groups: int) -> Tensor:
    """A transposed convolution's weights as a plain one's, with an output channel for each place within a stride."""
    channels, outputs, *taps = weight.shape
    reaches = [(size - 1) * gap + 1 for size, gap in zip(taps, gaps, strict=True)]
    splits = [(-(-reach // move), move) for reach, move in zip(reaches, strides, strict=True)]
    spread = fn.zeros((channels, outputs, *map(math.prod, splits)), weight.dtype)
    spread[(..., *(slice(0, reach, gap) for reach, gap in zip(reaches, gaps, strict=True)))] = weight
    parts = spread.reshape(groups, channels // groups, outputs, *splits)
    steps, phases = range(3, parts.ndim, 2), range(4, parts.ndim, 2)
    ordered = fn.permute_dims(fn.flip(parts, steps), [0, 2, *phases, 1, *steps])
    return ordered.reshape(groups * outputs * math.prod(strides), channels // groups, *(n for n, _ in splits))


@eager
def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: Steps = 1,
    padding: Widths = 0,
    output_padding: Steps = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Tensor:
    """The transposed convolution of x[batch, channels, *spatial] with weight[channels, outputs / groups, *taps].

    Each cell of x adds a scaled copy of the taps to the result. `padding` is then cut off the ends, and
    `output_padding` added at the far ones. The taps are filled up with zeros to whole strides, so a NaN or an infinity
    in x also gives NaN where those zeros fall.

    >>> print(ct.conv_transpose([[[1, 2]]], [[[1, 10, 100]]], stride=2))
    [[[  1  10 102  20 200]]]
    """
    x, weight = as_tensors(x, weight)
    rank = spatial_rank("conv_transpose", x)
    require(
        weight.ndim == x.ndim and groups > 0 and len(weight) == x.shape[1] and len(weight) % groups == 0,
        f"conv_transpose: weights of shape {weight.shape} in {groups} groups do not fit shape {x.shape}",
    )
    strides, gaps = views.for_each_axis(stride, rank, "stride"), views.for_each_axis(dilation, rank, "dilation")
    filters, outputs = _phases(weight, strides, gaps, groups), weight.shape[1] * groups
    phased = conv(x, filters, padding=[size - 1 for size in filters.shape[2:]], groups=groups)
    places = phased.shape[2:]
    parts = phased.reshape(len(x), outputs, *strides, *places)
    woven = fn.moveaxis(parts, range(2, 2 + rank), range(3, 3 + 2 * rank, 2))
    woven = woven.reshape(len(x), outputs, *(n * move for n, move in zip(places, strides, strict=True)))
    widths = [(0, 0), (0, 0)]
    extras = views.for_each_axis(output_padding, rank, "output_padding", least=0)
    for axis, (before, after) in enumerate(pairs_of(padding, rank)):
        length = (x.shape[2 + axis] - 1) * strides[axis] + (weight.shape[2 + axis] - 1) * gaps[axis] + 1
        widths.append((-before, length - after + extras[axis] - woven.shape[2 + axis]))
    result = fn.pad(woven, widths)
    return result if bias is None else result + per_channel(bias, result, "conv_transpose: a bias")
