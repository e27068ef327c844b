"""Ops that rescale each row: the last axis of an f32 array. In f64 their decompositions run instead."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.core import arrays as fn
from crosstie.core.errors import require
from crosstie.core.graph import Op, View
from crosstie.core.graph.dtypes import f32, f64
from crosstie.core.graph.expr import Expr, apply, arg, total, where
from crosstie.core.graph.rounding_errors import summing_error
from crosstie.core.ops.convolution import per_channel
from crosstie.core.ops.map_reduce import MapReduce
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Operand, Tensor

_Folds = tuple[tuple[str, ...], tuple[Expr, ...], Expr]
"""The kinds and terms of the folds of a row, and its rescaled cell."""


@dataclass(frozen=True)
class Norm(Op):
    """What these ops share. Inputs after the first have one row, which serves every row."""

    def in_folds(self, inputs: Sequence[View]) -> tuple[MapReduce, list[View]]:
        """The same work as a `MapReduce`, and its operands."""
        x, *factors = inputs
        leading = (0,) * (len(x.shape) - 1)
        spread = [each._replace(shape=x.shape, strides=leading + each.strides) for each in factors]
        return _map_reduce(self, x.shape[-1], len(factors)), [x, *spread]

    def _folds(self, width: int) -> _Folds:
        raise NotImplementedError


@functools.lru_cache(256)
def _map_reduce(norm: Norm, width: int, factors: int) -> MapReduce:
    kinds, terms, result = norm._folds(width)
    result = result * arg(1) if factors else result
    result = result + arg(2) if factors > 1 else result
    return MapReduce(1, kinds, terms, (result,))


def _over_length(divisor: int, eps: float) -> _Folds:
    return ("sum",), (arg(0) * arg(0),), arg(0) * (1 / apply("sqrt", total(0) / divisor + eps))


@dataclass(frozen=True)
class RmsNorm(Norm):
    """(x[..., n], optional f32 weight[n]) -> x / sqrt(mean(x²) + eps) * weight."""

    name = "rms_norm"
    eps: float

    def decompose(self, *inputs: Tensor) -> Tensor:
        x = inputs[0]
        normed = x / fn.sqrt(fn.mean(x * x, axis=-1, keepdims=True) + self.eps)
        return normed * inputs[1] if inputs[1:] else normed

    def _folds(self, width: int) -> _Folds:
        return _over_length(width, self.eps)


@dataclass(frozen=True)
class L2Norm(Norm):
    """(x[..., n]) -> x / sqrt(sum(x²) + eps)."""

    name = "l2_norm"
    eps: float

    def decompose(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return x / fn.sqrt(fn.sum(x * x, axis=-1, keepdims=True) + self.eps)

    def _folds(self, width: int) -> _Folds:
        return _over_length(1, self.eps)


@dataclass(frozen=True)
class Softmax(Norm):
    """(x[..., n]) -> exp(x) / sum(exp(x)). A row that is all minus infinity gives zeros."""

    name = "softmax"

    def decompose(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        top = fn.max(x, axis=-1, keepdims=True)
        weights = fn.exp(x - fn.where(top == float("-inf"), 0.0, top))
        whole = fn.sum(weights, axis=-1, keepdims=True)
        return weights / fn.where(whole == 0.0, 1.0, whole)

    def _folds(self, width: int) -> _Folds:
        weight = apply("exp", arg(0) - where(apply("eq", total(0), -math.inf), 0.0, total(0)))
        return ("max", "sum"), (arg(0), weight), weight * (1 / where(apply("eq", total(1), 0.0), 1.0, total(1)))


@dataclass(frozen=True)
class LayerNorm(Norm):
    """(x[..., n], weight[n], bias[n]) -> (x - mean(x)) / sqrt(var(x) + eps) * weight + bias."""

    name = "layer_norm"
    eps: float

    def oracle(self, *inputs: NDArray[Any]) -> NDArray[Any]:
        x, weight, bias = inputs
        return np.asarray(
            (x - x.mean(-1, keepdims=True)) * (x.var(-1, keepdims=True) + self.eps) ** -0.5 * weight + bias
        )

    def tolerance(self, result: NDArray[Any], *inputs: NDArray[Any]) -> NDArray[Any] | float:
        """The mean is off by the rounding of x itself, which may be far larger than x's spread."""
        x, weight, bias = inputs
        size = np.sqrt(np.square(x).mean(-1, keepdims=True) / (x.var(-1, keepdims=True) + self.eps))
        return np.asarray(2 * summing_error(x.shape[-1]) * (size * abs(weight) + abs(result - bias) + abs(bias)))

    def decompose(self, *inputs: Tensor) -> Tensor:
        x, weight, bias = inputs
        centred = x - fn.mean(x, -1, keepdims=True)
        return centred / fn.sqrt(fn.mean(centred * centred, -1, keepdims=True) + self.eps) * weight + bias

    def _folds(self, width: int) -> _Folds:
        centred = arg(0) - total(0) / width
        return ("sum", "sum"), (arg(0), centred * centred), centred * (1 / apply("sqrt", total(1) / width + self.eps))


def _rows(x: Operand, name: str) -> Tensor:
    x = as_tensor(x)
    require(x.ndim > 0, f"{name} needs at least one axis")
    return x.astype(f64 if x.dtype is f64 else f32)


def _one_row(values: Operand, x: Tensor, name: str) -> Tensor:
    row = fn.astype(values, x.dtype, copy=False)
    require(row.shape == x.shape[-1:], f"{name} of shape {row.shape} does not fit rows of {x.shape}")
    return row


def _rescaled(op: RmsNorm | L2Norm | Softmax | LayerNorm, x: Tensor, *rows: Tensor) -> Tensor:
    if not x.size:
        return x.copy()
    return op.decompose(x, *rows) if x.dtype is f64 else emit(op, [x, *rows], x.shape, f32)


@eager
def rms_norm(x: Operand, weight: Operand | None = None, *, eps: float = 1e-6) -> Tensor:
    """Divide the last axis by its root mean square, and multiply by `weight`. Like every norm, it gives f32 or f64.

    >>> print(ct.rms_norm([3, 4]))
    [0.849 1.131]
    """
    x = _rows(x, "rms_norm")
    weights = [] if weight is None else [_one_row(weight, x, "rms_norm: a weight")]
    return _rescaled(RmsNorm(float(eps)), x, *weights)


@eager
def l2_norm(x: Operand, *, eps: float = 1e-6) -> Tensor:
    """Divide the last axis by sqrt(sum(x²) + eps).

    >>> print(ct.l2_norm([3, 4]))
    [0.6 0.8]
    """
    return _rescaled(L2Norm(float(eps)), _rows(x, "l2_norm"))


@eager
def softmax(x: Operand, axis: int = -1) -> Tensor:
    """exp(x) / sum(exp(x)) along an axis. Where every entry is minus infinity, the result is 0.

    >>> print(ct.softmax([0, ct.log(3).item()]))
    [0.25 0.75]
    """
    return fn.moveaxis(_rescaled(Softmax(), fn.moveaxis(_rows(x, "softmax"), axis, -1)), -1, axis)


@eager
def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, which stays exact where that is tiny.

    >>> print(ct.log_softmax([0, 1000]))
    [-1000.     0.]
    """
    x = _rows(x, "log_softmax")
    shifted = x - fn.max(x, axis, keepdims=True) if x.size else x
    # The largest term is 1, beside which small ones would be lost.
    rest = fn.sum(fn.where(shifted == 0, 0, fn.exp(shifted)), axis, keepdims=True)
    return shifted - fn.log1p(rest + (fn.count_nonzero(shifted == 0, axis, keepdims=True) - 1))


@eager
def layer_norm(x: Operand, weight: Operand | None = None, bias: Operand | None = None, *, eps: float = 1e-5) -> Tensor:
    """Give the last axis a mean of 0 and a variance of 1, then multiply by `weight` and add `bias`.

    >>> print(ct.layer_norm([1, 3], bias=[10, 20]))
    [ 9. 21.]
    """
    x = _rows(x, "layer_norm")
    weight = _one_row(np.ones(x.shape[-1]) if weight is None else weight, x, "layer_norm: a weight")
    bias = _one_row(np.zeros(x.shape[-1]) if bias is None else bias, x, "layer_norm: a bias")
    return _rescaled(LayerNorm(float(eps)), x, weight, bias)


def _affine(x: Tensor, weight: Operand | None, bias: Operand | None, name: str) -> Tensor:
    x = x if weight is None else x * per_channel(weight, x, f"{name}: a weight")
    return x if bias is None else x + per_channel(bias, x, f"{name}: a bias")


@eager
def group_norm(
    x: Operand, groups: int, weight: Operand | None = None, bias: Operand | None = None, *, eps: float = 1e-5
) -> Tensor:
    """Normalise each group of channels of x[batch, channels, ...] as `layer_norm` does a row.

    `weight` and `bias` have an entry for each channel.

    >>> print(ct.group_norm([[1, 3, 10, 30]], 2))
    [[-1.  1. -1.  1.]]
    """
    x = as_tensor(x)
    require(x.ndim > 1 and groups > 0 and x.shape[1] % groups == 0, f"group_norm: {x.shape} has no {groups} groups")
    rows = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    return _affine(layer_norm(rows, eps=eps).reshape(x.shape), weight, bias, "group_norm")


@eager
def batch_norm(
    x: Operand,
    mean: Operand,
    variance: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, with one of each for every channel of x[batch, channels, ...].

    >>> print(ct.batch_norm([[5, 5]], mean=[1, 3], variance=[4, 1]))
    [[2. 2.]]
    """
    x = _rows(x, "batch_norm")
    require(x.ndim > 1, f"batch_norm needs [batch, channels, ...], not shape {x.shape}")
    spread = fn.sqrt(per_channel(variance, x, "batch_norm: a variance").astype(x.dtype) + float(eps))
    scale = (1 if weight is None else per_channel(weight, x, "batch_norm: a weight")) / spread
    return _affine((x - per_channel(mean, x, "batch_norm: a mean")) * scale, None, bias, "batch_norm")
