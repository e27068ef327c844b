"""Activation functions."""

import math
from collections.abc import Callable
from typing import Literal

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.table import MICROSOFT, operator
from crosstie.plugins.onnx.values import widened_sum


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return ct.where(x < 0, x * alpha, x)


@operator("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return ct.where(x < 0, x * slope, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ct.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ct.where(x < 0, alpha * ct.expm1(x), x)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return ct.clip(alpha * x + beta, 0, 1)


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@operator("Gelu", domains=("", MICROSOFT))
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return ct.gelu(x, approximate=approximate)


@operator("BiasGelu", domains=[MICROSOFT])
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return ct.gelu(x + bias)


@operator("BiasSplitGelu", domains=[MICROSOFT])
def gated_gelu(x: Tensor, bias: Tensor) -> Tensor:
    total, half = widened_sum(x, bias), x.shape[-1] // 2
    return (total[..., :half] * ct.gelu(total[..., half:])).astype(x.dtype)


@operator("FastGelu", domains=[MICROSOFT])
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ct.gelu(x if bias is None else x + bias, approximate="tanh")


@operator("QuickGelu", domains=[MICROSOFT])
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * ct.sigmoid(alpha * x)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = ct.moveaxis(ct.arange(x.shape[axis])[(..., *[None] * (x.ndim - 1))], 0, axis)
    return places == ct.argmax(x, axis, keepdims=True)


def _along_an_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(x, axis).astype(x.dtype)

    return apply


def _over_the_last_axes(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int = 1) -> Tensor:
        return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), -1).reshape(x.shape).astype(x.dtype)

    return apply


_OVER_ROWS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Softmax": ct.softmax,
    "LogSoftmax": ct.log_softmax,
    "Hardmax": _hardmax,
}
for _op, _function in _OVER_ROWS.items():
    operator(_op, since=13)(_along_an_axis(_function))
    operator(_op, until=12)(_over_the_last_axes(_function))
