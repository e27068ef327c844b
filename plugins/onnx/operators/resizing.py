"""Resize. The host works out where each new cell lies in the old array, and the device interpolates."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.errors import require
from crosstie.plugins.onnx.table import operator
from crosstie.plugins.onnx.values import Known, ints

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
]
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_ROUND: dict[Nearest, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _positions(coordinates: Coordinates, old: int, new: int, scale: float, crop: Sequence[float]) -> NDArray[Any]:
    places = np.arange(new, dtype=np.float64)
    match coordinates:
        case "asymmetric":
            return places / scale
        case "tf_half_pixel_for_nn":
            return (places + 0.5) / scale
        case "align_corners":
            return places * (old - 1) / (new - 1) if new > 1 else places
        case "tf_crop_and_resize":
            shares = places / (new - 1) if new > 1 else places + 0.5
            return (crop[0] + shares * (crop[1] - crop[0])) * (old - 1)
        case "half_pixel_symmetric":
            return (places + 0.5) / scale - 0.5 + (old - new / scale) / 2
        case "pytorch_half_pixel" if new == 1:
            return places
    return (places + 0.5) / scale - 0.5


def _lengths_and_scales(
    old: NDArray[Any], scales: Known | None, sizes: Known | None, policy: str
) -> tuple[list[int], list[float]]:
    if sizes is None or not sizes.size:
        require(scales is not None and len(scales) == len(old), "it needs a scale or a size for each axis")
        factors = np.asarray(scales, np.float32)
        return ints(old.astype(np.float32) * factors), factors.tolist()
    if policy == "stretch":
        return ints(sizes), (sizes / np.maximum(old, 1)).tolist()
    scale = float((np.min if policy == "not_larger" else np.max)(sizes / old))
    return ints(scale * old + 0.5), [scale] * len(old)


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: Known | None = None,
    scales: Known | None = None,
    sizes: Known | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Nearest = "round_prefer_floor",
) -> Tensor:
    chosen, result = [axis % x.ndim for axis in axes or range(x.ndim)], x
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = np.reshape(roi, (2, -1)).T.tolist() if crops and roi is not None else [[0.0, 1.0]] * len(chosen)
    lengths, factors = _lengths_and_scales(np.take(x.shape, chosen), scales, sizes, keep_aspect_ratio_policy)
    outside = np.zeros([1] * x.ndim, bool)
    for axis, new, scale, region in zip(chosen, lengths, factors, regions, strict=True):
        old = x.shape[axis]
        if new == old and scale == 1 and region == [0, 1]:
            continue
        positions = _positions(coordinate_transformation_mode, old, new, scale, region)
        if crops:
            outside = outside | ((positions < 0) | (positions > old - 1)).reshape(-1, *[1] * (x.ndim - 1 - axis))
        if mode == "nearest":
            # A position that is a whole number but for rounding must not fall on the wrong side.
            result = ct.take(result, _ROUND[nearest_mode](positions.round(5)).clip(0, old - 1).astype(int), axis)
        else:
            width = max(1 / scale, 1) if antialias else 1
            edges: Any = "ignore" if exclude_outside else "repeat"
            result = ct.interpolate(result, positions, axis, mode, slope=cubic_coeff_a, width=width, edges=edges)
    result = ct.where(outside, extrapolation_value, result) if outside.any() else result
    if x.dtype.integer and result.dtype.floating:
        # A cubic overshoots. onnxruntime rounds to the nearest, except that it cuts off a plain linear mix.
        limits = np.iinfo(x.dtype.stored_as)
        result = ct.clip(result if mode == "linear" and not antialias else ct.round(result), limits.min, limits.max)
    return result.astype(x.dtype)


@operator("Upsample", "Resize", until=10)
def upsample(x: Tensor, scales: Known, *, mode: Literal["nearest", "linear"] = "nearest") -> Tensor:
    factors = np.asarray(scales, np.float32)
    plain = functools.partial(resize, mode=mode, coordinate_transformation_mode="asymmetric")
    shrunk = plain(x, None, np.minimum(factors, 1), nearest_mode="ceil")
    return plain(shrunk, None, np.maximum(factors, 1), nearest_mode="floor")
