"""Reads an array between its cells, by interpolation along one axis at a time."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crosstie.core import arrays as fn
from crosstie.core.arrays.mapping import float_type
from crosstie.core.errors import require
from crosstie.core.graph import views
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.tensor import Operand, Tensor

_RADIUS = {"linear": 1, "cubic": 2}
_MODES = ("nearest", "linear", "cubic", "area")


def _cubic(distance: NDArray[Any], slope: float) -> NDArray[Any]:
    """Keys' cubic kernel, which has this slope at distance 1."""
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    far = slope * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


@eager
def _blended(x: Tensor, cells: Operand, weights: Operand, axis: int) -> Tensor:
    """Along an axis, the sum over taps of x[cells[tap, place]] * weights[tap, place]."""
    taps, weights = fn.take(x, cells, axis), as_tensor(weights)
    terms = taps * weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))
    return fn.sum(terms, axis).astype(float_type(x.dtype))


def _mixed(x: Tensor, cells: NDArray[Any], weights: NDArray[Any], axis: int) -> Tensor:
    weights = weights / weights.sum(0)
    # A cell of no weight may hold a NaN, so the heaviest one is read in its place.
    heaviest = np.take_along_axis(cells, weights.argmax(0)[None], 0)
    cells = np.clip(np.where(weights == 0, heaviest, cells), 0, x.shape[axis] - 1).astype(np.int32)
    used = weights.any(1) if weights.size else slice(None)
    return _blended(x, cells[used], fn.asarray(weights[used], float_type(x.dtype).compute, x.device), axis)


def interpolate(
    x: Operand,
    positions: ArrayLike,
    axis: int = -1,
    mode: str = "linear",
    *,
    slope: float = -0.75,
    width: float = 1,
    edges: Literal["repeat", "ignore"] = "repeat",
) -> Tensor:
    """x at fractional indices along an axis. The positions are host data, and the mode is "linear" or "cubic".

    `slope` shapes the cubic. A `width` above 1 stretches the filter, against aliasing. Cells past the ends repeat the
    last one, or are ignored.

    >>> print(ct.interpolate([0, 10, 30], [0.5, 1.25]))
    [ 5. 15.]
    """
    x, places = as_tensor(x), np.asarray(positions, np.float64)
    axis = views.axis_of(axis, x.ndim)
    require(mode in _RADIUS, f"interpolate: the mode is 'linear' or 'cubic', not {mode!r}")
    require(edges in ("repeat", "ignore"), f"interpolate: edges is 'repeat' or 'ignore', not {edges!r}")
    require(places.ndim == 1 and bool(np.isfinite(places).all()), "interpolate needs a vector of finite positions")
    require(x.shape[axis] > 0 and width >= 1, f"cannot interpolate {x.shape[axis]} cells with a width of {width}")
    reach = math.ceil(_RADIUS[mode] * width)
    cells = np.floor(places) + np.arange(1 - reach, reach + 1)[:, None]
    distance = abs(cells - places) / float(width)
    weights = np.maximum(1 - distance, 0) if mode == "linear" else _cubic(distance, float(slope))
    if edges == "ignore":
        inside = weights * ((cells >= 0) & (cells < x.shape[axis]))
        weights = np.where(inside.any(0), inside, weights)
    return _mixed(x, cells, weights, axis)


def _by_area(x: Tensor, length: int, axis: int) -> Tensor:
    edges = np.arange(length + 1) * x.shape[axis]
    starts, stops = edges[:-1] // length, -(-edges[1:] // length)
    cells = starts + np.arange((stops - starts).max())[:, None]
    return _mixed(x, cells, (cells < stops).astype(np.float64), axis)


@eager
def resize(
    x: Operand, size: Sequence[int], mode: str = "linear", *, align_corners: bool = False, antialias: bool = False
) -> Tensor:
    """x with new lengths for its last axes, as PyTorch's `interpolate`.

    "nearest" takes the cell under each new centre. "linear" and "cubic" interpolate. "area" averages the cells
    that each new one touches, which is adaptive average pooling.

    >>> print(ct.resize([0, 4], [4]))
    [0. 1. 3. 4.]
    """
    x, size = as_tensor(x), views.shape_of(size)
    require(mode in _MODES, f"resize: the mode is one of {', '.join(_MODES)}, not {mode!r}")
    require(mode in _RADIUS or not (align_corners or antialias), f"resize: {mode} has no corners or antialiasing")
    require(0 < len(size) <= x.ndim and 0 not in size + x.shape[-len(size) :], f"cannot resize {x.shape} to {size}")
    for axis, length in enumerate(size, x.ndim - len(size)):
        old, places = x.shape[axis], np.arange(length)
        if mode == "nearest":
            x = fn.take(x, (2 * places + 1) * old // (2 * length), axis)
        elif mode == "area":
            x = _by_area(x, length, axis)
        else:
            step = (old - 1) / max(length - 1, 1) if align_corners else old / length
            positions = places * step if align_corners else (places + 0.5) * step - 0.5
            if antialias:
                x = interpolate(x, positions, axis, mode, slope=-0.5, width=max(step, 1), edges="ignore")
            else:
                x = interpolate(x, positions, axis, mode)
    return x
