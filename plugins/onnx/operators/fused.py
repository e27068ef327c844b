"""A product or a sum with what follows it, as onnxruntime's optimiser saves them."""

from collections.abc import Callable, Sequence
from typing import Literal, Unpack

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.operators.activations import elu, hard_sigmoid, leaky_relu, selu, softsign, thresholded_relu
from crosstie.plugins.onnx.operators.products import gemm
from crosstie.plugins.onnx.operators.windows import ConvWindow, convolved
from crosstie.plugins.onnx.table import MICROSOFT, operator
from crosstie.plugins.onnx.values import widened_sum

Activation = Literal[
    "",
    "Relu",
    "Tanh",
    "Sigmoid",
    "LeakyRelu",
    "HardSigmoid",
    "Clip",
    "Elu",
    "Selu",
    "Softplus",
    "Softsign",
    "ThresholdedRelu",
]
_ACTIVATIONS: dict[Activation, Callable[..., Tensor]] = {
    "": ct.positive,
    "Relu": ct.relu,
    "Tanh": ct.tanh,
    "Sigmoid": ct.sigmoid,
    "LeakyRelu": leaky_relu,
    "HardSigmoid": hard_sigmoid,
    "Clip": lambda x, alpha, beta: ct.clip(x, alpha, beta),
    "Elu": elu,
    "Selu": selu,
    "Softplus": ct.softplus,
    "Softsign": softsign,
    "ThresholdedRelu": thresholded_relu,
}


def _activated(x: Tensor, activation: Activation, parameters: Sequence[float | None]) -> Tensor:
    named = zip(("alpha", "beta", "gamma"), parameters, strict=False)
    return _ACTIVATIONS[activation](x, **{name: each for name, each in named if each is not None})


@operator("FusedConv", domains=[MICROSOFT])
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    added: Tensor | None = None,
    *,
    activation: Activation = "",
    activation_params: Sequence[float] = (),
    **window: Unpack[ConvWindow],
) -> Tensor:
    sums = convolved(x, weight, bias, window)
    return _activated(sums if added is None else sums + added, activation, activation_params).astype(x.dtype)


@operator("FusedGemm", domains=[MICROSOFT])
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(product, activation, [activation_alpha, activation_beta, activation_gamma]).astype(a.dtype)


@operator("BiasAdd", domains=[MICROSOFT])
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return widened_sum(x, bias, skip).astype(x.dtype)
