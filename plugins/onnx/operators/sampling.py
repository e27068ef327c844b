"""Operators that read an image at computed places."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.errors import require
from crosstie.plugins.onnx.operators.windows import ConvWindow, sliding
from crosstie.plugins.onnx.table import MICROSOFT, operator
from crosstie.plugins.onnx.values import Known, widened

Padding = Literal["zeros", "border", "reflection"]
Tap = tuple[Tensor, Tensor | float]
"""The cells of one axis that some places read, and with what weight."""


def _cubic_weights(t: Tensor) -> list[Tensor]:
    def near(distance: Tensor) -> Tensor:
        return (1.25 * distance - 2.25) * distance * distance + 1

    def far(distance: Tensor) -> Tensor:
        return -0.75 * (distance - 1) * (distance - 2) ** 2

    return [far(t + 1), near(t), near(1 - t), far(2 - t)]


def _taps(places: Tensor, mode: str) -> list[Tap]:
    if mode == "nearest":
        return [(ct.round(places), 1.0)]
    below = ct.floor(places)
    if mode.endswith("linear"):
        return [(below, below + 1 - places), (below + 1, places - below)]
    return [(below + step, weight) for step, weight in enumerate(_cubic_weights(places - below), -1)]


def _read(x: Tensor, taps: Sequence[Sequence[Tap]]) -> Tensor:
    """x[batch, channels, *spatial] at places [batch, ...], as [batch, ..., channels]. Outside it are zeros."""
    table, total = ct.moveaxis(x, 1, -1), ct.zeros((), x.dtype.compute)
    for corner in itertools.product(*taps):
        weight, inside, key = ct.ones((), x.dtype.compute), ct.constant(True), []
        for (cells, share), length in zip(corner, x.shape[2:], strict=True):
            weight, inside = weight * share, inside & (cells >= 0) & (cells < length)
            key.append(ct.clip(cells, 0, length - 1).astype(ct.i32))
        batches = ct.arange(len(x)).reshape(-1, *[1] * (inside.ndim - 1))
        total = total + ct.where(inside[..., None], table[(batches, *key)] * weight[..., None], 0)
    return total


def _brought_inside(places: Tensor, length: int, padding: Padding, align_corners: int) -> Tensor:
    if padding == "reflection":
        low, span = (0, length - 1) if align_corners else (-0.5, length)
        places = span - abs((places - low) % (2 * span) - span) + low if span else places
    return places if padding == "zeros" else ct.clip(places, 0, length - 1)


@operator("GridSample", domains=("", MICROSOFT))
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Padding = "zeros",
) -> Tensor:
    taps = []
    for shares, length in zip(ct.unstack(widened(grid), -1)[::-1], x.shape[2:], strict=True):
        places = (shares + 1) / 2 * (length - 1) if align_corners else ((shares + 1) * length - 1) / 2
        inside = functools.partial(_brought_inside, length=length, padding=padding_mode, align_corners=align_corners)
        cubic = mode.endswith("cubic")
        taps.append(
            [(inside(cells), share) for cells, share in _taps(places, mode)] if cubic else _taps(inside(places), mode)
        )
    return ct.moveaxis(_read(x, taps), -1, 1).astype(x.dtype)


@operator("DeformConv")
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    offset_group: int = 1,
    **window: Unpack[ConvWindow],
) -> Tensor:
    taps, places, rank, groups = weight.shape[2:], offsets.shape[2:], x.ndim - 2, window.get("group", 1)
    options, parts = sliding(x, taps, window), len(x) * offset_group
    moves = offsets.reshape(parts, math.prod(taps), rank, math.prod(places))
    at_taps, at_places = np.indices(taps).reshape(rank, -1, 1), np.indices(places).reshape(rank, 1, -1)
    axes = zip(at_taps, at_places, options["dilation"], options["stride"], options["padding"], strict=True)
    plain = [(tap * gap + place * move - pair[0]).astype(np.int32) for tap, place, gap, move, pair in axes]
    seen = _read(
        x.reshape(parts, -1, *x.shape[2:]), [_taps(moves[:, :, axis] + plain[axis], "linear") for axis in range(rank)]
    )
    seen = seen if mask is None else seen * mask.reshape(*seen.shape[:3], 1)
    columns = ct.moveaxis(seen, -1, 1).reshape(len(x), groups, -1, math.prod(places))
    result = (weight.reshape(groups, len(weight) // groups, -1) @ columns).reshape(len(x), len(weight), *places)
    return (result if bias is None else result + bias.reshape(-1, *[1] * rank)).astype(x.dtype)


def _region_taps(start: float, size: float, bins: int, samples: int, length: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """[bins, 2 * samples]: the two cells round each sample of each bin, and their weights."""
    places = start + (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples) * size / bins
    inside, places = (places >= -1) & (places <= length), places.clip(0, length - 1)
    below = np.floor(places)
    cells = np.concatenate([below, np.minimum(below + 1, length - 1)], 1).astype(int)
    return cells, np.concatenate([(below + 1 - places) * inside, (places - below) * inside], 1)


@operator("RoiAlign", since=16)
def roi_align(
    x: Tensor,
    regions: Known,
    images: Known,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    require(((images >= 0) & (images < len(x))).all(), f"a batch index is out of range for {len(x)} images")
    centred, bins = coordinate_transformation_mode == "half_pixel", (output_height, output_width)
    result = ct.zeros((len(regions), x.shape[1], *bins), x.dtype)
    for at, (left, top, right, bottom) in enumerate(regions.astype(np.float64) * spatial_scale - 0.5 * centred):
        sizes = [size if centred else max(size, 1) for size in (bottom - top, right - left)]
        counts = [sampling_ratio or math.ceil(size / count) for size, count in zip(sizes, bins, strict=True)]
        if min(counts) > 0:
            (rows, down), (columns, across) = map(_region_taps, (top, left), sizes, bins, counts, x.shape[2:])
            weights = ct.constant(np.multiply.outer(down, across), x.dtype.compute)
            terms = ct.take(ct.take(x[int(images[at])], columns, 2), rows, 1) * weights
            result[at] = ct.sum(terms, (2, 4)) / math.prod(counts) if mode == "avg" else ct.max(terms, (2, 4))
    return result


operator("RoiAlign", until=15)(functools.partial(roi_align, coordinate_transformation_mode="output_half_pixel"))
