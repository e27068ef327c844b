"""Convolutions and pooling."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Required, TypedDict, Unpack

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.errors import require
from crosstie.plugins.onnx.graphs import Run
from crosstie.plugins.onnx.operators.indexing import checked
from crosstie.plugins.onnx.operators.shapes import pairs
from crosstie.plugins.onnx.table import MICROSOFT, operator
from crosstie.plugins.onnx.values import Known, ints, widened


class Window(TypedDict, total=False):
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
    dilations: list[int]
    pads: list[int]
    strides: list[int]


class ConvWindow(Window, total=False):
    group: int
    kernel_shape: list[int]


class PoolWindow(Window, total=False):
    ceil_mode: int
    kernel_shape: Required[list[int]]


def _shared_out(total: int, window: Window) -> tuple[int, int]:
    half = total // 2
    return (half, total - half) if window.get("auto_pad") == "SAME_UPPER" else (total - half, half)


def _steps(window: Window, rank: int) -> tuple[list[int], list[int]]:
    return window.get("strides") or [1] * rank, window.get("dilations") or [1] * rank


def _same(window: Window) -> bool:
    return window.get("auto_pad", "").startswith("SAME")


def _pads(window: Window, rank: int) -> list[tuple[int, int]]:
    return pairs(window.get("pads") or [0] * 2 * rank)


def sliding(x: Tensor, taps: Sequence[int], window: Window) -> dict[str, Any]:
    """The keywords of `ct.conv` and of pooling."""
    require(list(taps) == window.get("kernel_shape", list(taps)), "kernel_shape is not the weights' shape")
    (strides, gaps), padding = _steps(window, len(taps)), _pads(window, len(taps))
    if _same(window):
        axes = zip(x.shape[2:], taps, strides, gaps, strict=True)
        totals = [(-(-n // move) - 1) * move + (size - 1) * gap + 1 - n for n, size, move, gap in axes]
        padding = [_shared_out(max(total, 0), window) for total in totals]
    return {"stride": strides, "dilation": gaps, "padding": padding}


def convolved(x: Tensor, weight: Tensor, bias: Tensor | None, window: ConvWindow) -> Tensor:
    return ct.conv(x, weight, bias, groups=window.get("group", 1), **sliding(x, weight.shape[2:], window))


@operator("Conv")
def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **window: Unpack[ConvWindow]) -> Tensor:
    return convolved(x, weight, bias, window).astype(x.dtype)


def by_channels(function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int = 1) -> Tensor:
    """Apply a function that wants the channels second, to an array that may have them last."""
    return ct.moveaxis(function(ct.moveaxis(x, -1, 1)), 1, -1) if channels_last else function(x)


@operator("NhwcConv", domains=[MICROSOFT])
def channels_last_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **window: Unpack[ConvWindow]) -> Tensor:
    return by_channels(partial(conv, weight=ct.moveaxis(weight, -1, 1), bias=bias, **window), x)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **window: Unpack[ConvWindow],
) -> Tensor:
    rank = x.ndim - 2
    (strides, gaps), padding, extras = _steps(window, rank), _pads(window, rank), output_padding or [0] * rank
    if output_shape or _same(window):
        wanted = output_shape[-rank:] if output_shape else np.multiply(x.shape[2:], strides)
        whole = (np.subtract(x.shape[2:], 1) * strides + np.subtract(weight.shape[2:], 1) * gaps + 1) + extras
        padding = [_shared_out(total, window) if total > 0 else (0, total) for total in ints(whole - wanted)]
    options: dict[str, Any] = {"stride": strides, "dilation": gaps, "padding": padding, "output_padding": extras}
    return ct.conv_transpose(x, weight, bias, groups=window.get("group", 1), **options).astype(x.dtype)


def _pooling(x: Tensor, window: PoolWindow) -> dict[str, Any]:
    size = window["kernel_shape"]
    ceil = bool(window.get("ceil_mode")) and window.get("auto_pad", "NOTSET") == "NOTSET"
    return {"size": size, "ceil_mode": ceil, **sliding(x, size, window)}


@operator("MaxPool")
def max_pool(
    x: Tensor, *, outputs: int, storage_order: int = 0, **window: Unpack[PoolWindow]
) -> Tensor | tuple[Tensor, Tensor]:
    largest = ct.max_pool(x, **_pooling(x, window))
    if outputs == 1:
        return largest
    places, cells = ct.argmax_pool(x, **_pooling(x, window)), math.prod(x.shape[2:])
    if storage_order:
        places = ct.gather(ct.arange(cells).reshape(x.shape[:1:-1]).T.ravel(), places)
    planes = ct.arange(math.prod(x.shape[:2]), dtype=ct.i64).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    return largest, planes * cells + places


@operator("NhwcMaxPool", domains=[MICROSOFT])
def channels_last_max_pool(x: Tensor, **window: Unpack[PoolWindow]) -> Tensor:
    return by_channels(lambda picture: ct.max_pool(picture, **_pooling(picture, window)), x)


@operator("AveragePool")
def average_pool(x: Tensor, *, count_include_pad: int = 0, **window: Unpack[PoolWindow]) -> Tensor:
    return ct.avg_pool(x, count_padding=bool(count_include_pad), **_pooling(x, window)).astype(x.dtype)


@operator("LpPool")
def lp_pool(x: Tensor, *, p: int = 2, **window: Unpack[PoolWindow]) -> Tensor:
    options = _pooling(x, window)
    # Padding by hand, as far as any window reaches, makes each mean one over the same count.
    places = ct.max_pool(x, **options).shape[2:]
    padded = ct.pad(
        abs(widened(x)) ** p,
        [0, 0, *((a, b + move) for (a, b), move in zip(options["padding"], options["stride"], strict=True))],
    )
    seen = ct.windows(padded, options["size"], stride=options["stride"], dilation=options["dilation"])
    return (ct.sum(seen[:, :, *map(slice, places)], range(-len(places), 0)) ** (1 / p)).astype(x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return ct.mean(x, range(2, x.ndim), keepdims=True).astype(x.dtype)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return ct.max(x, range(2, x.ndim), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return (ct.sum(abs(widened(x)) ** p, range(2, x.ndim), keepdims=True) ** (1 / p)).astype(x.dtype)


@operator("MaxUnpool")
def max_unpool(
    x: Tensor,
    places: Tensor,
    output_shape: Known | None = None,
    *,
    run: Run,
    kernel_shape: list[int],
    **window: Unpack[Window],
) -> Tensor:
    axes = zip(x.shape[2:], kernel_shape, _steps(window, x.ndim - 2)[0], _pads(window, x.ndim - 2), strict=True)
    shape = (*x.shape[:2], *((n - 1) * move + size - sum(pair) for n, size, move, pair in axes))
    shape = shape if output_shape is None else tuple(ints(output_shape))
    result = ct.zeros(math.prod(shape), x.dtype)
    result[checked(places, result.size, run)] = x
    return result.reshape(shape)


@operator("Col2Im")
def columns_to_image(columns: Tensor, image_shape: Known, block_shape: Known, **window: Unpack[Window]) -> Tensor:
    image, block = ints(image_shape), ints(block_shape)
    (strides, gaps), padding = _steps(window, len(image)), _pads(window, len(image))
    channels = columns.shape[1] // math.prod(block)
    padded = ct.zeros(
        (len(columns), channels, *(n + sum(pair) for n, pair in zip(image, padding, strict=True))), columns.dtype
    )
    seen = ct.windows(padded, block, stride=strides, dilation=gaps)
    parts = columns.reshape(len(columns), channels, *block, *seen.shape[2 : 2 + len(image)])
    for tap in np.ndindex(*block):
        seen[..., *tap] += parts[:, :, *tap]
    return ct.pad(padded, [0, 0, *((-before, -after) for before, after in padding)])
