"""Convolution, pooling and resizing."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.torch.errors import supported
from crosstie.plugins.torch.table import Out, operator

Numbers = Sequence[int]
_SMALL_PICTURE = 128
"""Height plus width."""


def _each(numbers: Numbers) -> Any:
    """A list of one number serves every axis."""
    return numbers[0] if len(numbers) == 1 else numbers


@operator("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Numbers,
    padding: Numbers,
    dilation: Numbers,
    transposed: bool,
    output_padding: Numbers,
    groups: int,
) -> Tensor:
    steps = {"stride": _each(stride), "padding": _each(padding), "dilation": _each(dilation), "groups": groups}
    if transposed:
        return ct.conv_transpose(x, weight, bias, output_padding=_each(output_padding), **steps)
    return ct.conv(x, weight, bias, **steps)


def _batched(rank: int, x: Tensor) -> Tensor:
    return x if x.ndim == rank + 2 else x[None]


def _window(
    size: Numbers, stride: Numbers = (), padding: Numbers = (0,), dilation: Numbers = (1,), ceil_mode: bool = False
) -> dict[str, Any]:
    steps = {"size": size, "stride": stride or size, "padding": padding, "dilation": dilation}
    return {name: _each(each) for name, each in steps.items()} | {"ceil_mode": ceil_mode}


def max_pool(rank: int, x: Tensor, *window: Any) -> Tensor:
    return ct.max_pool(_batched(rank, x), **_window(*window))


def max_pool_with_indices(rank: int, x: Tensor, *window: Any) -> tuple[Tensor, Tensor]:
    return max_pool(rank, x, *window), ct.argmax_pool(_batched(rank, x), **_window(*window))


def avg_pool(
    rank: int,
    x: Tensor,
    size: Numbers,
    stride: Numbers = (),
    padding: Numbers = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    supported(x.dtype.floating, "integers")
    x, window = _batched(rank, x), _window(size, stride, padding, ceil_mode=ceil_mode)
    if divisor is None:
        return ct.avg_pool(x, **window, count_padding=count_padding)
    # With zeros as far as any window reaches, all windows are whole, and their means give their sums.
    sizes, widths = (np.broadcast_to(each, rank).tolist() for each in (size, padding))
    places = tuple(map(slice, ct.avg_pool(x, **window).shape))
    padded = ct.pad(x, [0, 0, *((width, width + more) for width, more in zip(widths, sizes, strict=True))])
    return ct.avg_pool(padded, size=sizes, stride=window["stride"])[places] * (math.prod(sizes) / divisor)


def adaptive_avg_pool(rank: int, x: Tensor, _: Numbers, *, out: Out) -> Tensor:
    return ct.resize(x, out.shape[-rank:], "area")


def _axes(x: Tensor, out: Out, scales: Sequence[float | None]) -> list[tuple[int, int, float]]:
    """Each spatial axis, with its new length and the old cells to a new one. A scale that was given counts as it is."""
    given = dict(enumerate(scales, 2))
    lengths = list(enumerate(out.shape))[2:]
    return [(axis, n, 1 / scale if (scale := given.get(axis)) else x.shape[axis] / n) for axis, n in lengths]


def nearest(centre: float, x: Tensor, _: Numbers, *scales: float | None, out: Out) -> Tensor:
    # One of PyTorch's kernels ignores the scale of an axis that keeps or doubles its length, and the others do not.
    # Small pictures get that one. So do many channels that lie last, but a result here never depends on the layout.
    by_lengths = not centre and x.ndim == 4 and sum(out.shape[2:]) <= _SMALL_PICTURE
    for axis, length, step in _axes(x, out, scales):
        # PyTorch finds the cells in f32, and the rounding decides some of them.
        cells = np.floor((np.arange(length, dtype=np.float32) + centre) * np.float32(step)).astype(int)
        if by_lengths and length in (x.shape[axis], 2 * x.shape[axis]):
            cells = np.arange(length) * x.shape[axis] // length
        x = ct.take(x, np.minimum(cells, x.shape[axis] - 1), axis)
    return x


def interpolated(
    mode: str, antialias: bool, x: Tensor, _: Numbers, align_corners: bool, *scales: float | None, out: Out
) -> Tensor:
    supported(x.dtype.floating, "integers")
    supported(not (antialias and align_corners), "antialiasing with aligned corners")
    for axis, length, step in _axes(x, out, scales):
        if length == x.shape[axis] and (mode == "linear" or antialias):
            continue
        old, places = x.shape[axis], np.arange(length)
        positions = places * (old - 1) / max(length - 1, 1) if align_corners else (places + 0.5) * step - 0.5
        if antialias:
            x = ct.interpolate(x, positions, axis, mode, slope=-0.5, width=max(step, 1), edges="ignore")
        else:
            x = ct.interpolate(x, positions, axis, mode)
    return x


def _enter_resizing(name: str, function: Callable[..., Tensor], any_type: bool = False) -> None:
    """With the overload that `interpolate` calls, whose decomposition differs from eager PyTorch at some scales."""

    def with_listed_scales(x: Tensor, *rest: Any, out: Out) -> Tensor:
        *settings, scales = rest
        return function(x, *settings, *scales or (), out=out)

    operator(f"{name}.default")(function)
    operator(f"{name}.vec", when=lambda x, *_: any_type or x.is_floating_point())(with_listed_scales)


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    operator(f"max_pool{_rank}d")(functools.partial(max_pool, _rank))
    operator(f"max_pool{_rank}d_with_indices")(functools.partial(max_pool_with_indices, _rank))
    operator(f"avg_pool{_rank}d")(functools.partial(avg_pool, _rank))
    operator(f"_adaptive_avg_pool{_rank}d")(functools.partial(adaptive_avg_pool, _rank))
    _enter_resizing(f"upsample_nearest{_rank}d", functools.partial(nearest, 0), any_type=True)
    _enter_resizing(f"_upsample_nearest_exact{_rank}d", functools.partial(nearest, 0.5), any_type=True)
    _enter_resizing(f"upsample_{_linear}{_rank}d", functools.partial(interpolated, "linear", False))
operator("adaptive_avg_pool3d")(functools.partial(adaptive_avg_pool, 3))
_enter_resizing("upsample_bicubic2d", functools.partial(interpolated, "cubic", False))
_enter_resizing("_upsample_bilinear2d_aa", functools.partial(interpolated, "linear", True))
_enter_resizing("_upsample_bicubic2d_aa", functools.partial(interpolated, "cubic", True))
