"""Softmax and the norms."""

import math
from collections.abc import Sequence
from typing import Any

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.torch.operators.numbers import with_an_axis
from crosstie.plugins.torch.table import Out, operator


def _undefined_where_all_is_hidden(result: Tensor, x: Tensor, dim: int) -> Tensor:
    return ct.where(ct.max(x, dim, keepdims=True) == -math.inf, math.nan, result)


@operator("_softmax")
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x = with_an_axis(x)
    return _undefined_where_all_is_hidden(ct.softmax(x, dim), x, dim)


@operator("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, dtype: Any = None, *, out: Out) -> Tensor:
    return ct.softmax(with_an_axis(x).astype(out.dtype), dim)


@operator("_log_softmax")
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x = with_an_axis(x)
    return _undefined_where_all_is_hidden(ct.log_softmax(x, dim), x, dim)


def _in_rows(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(*x.shape[: x.ndim - len(shape)], math.prod(shape))


def _flat(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.reshape(x.size)


@operator("layer_norm")
def layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Tensor:
    return ct.layer_norm(_in_rows(x, shape), _flat(weight), _flat(bias), eps=eps)


@operator("rms_norm")
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    precision = 2.0**-52 if x.dtype is ct.f64 else 2.0**-23
    return ct.rms_norm(_in_rows(x, shape), _flat(weight), eps=precision if eps is None else eps)


@operator("group_norm")
def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Tensor:
    return ct.group_norm(x, groups, weight, bias, eps=eps)


@operator("batch_norm", when=lambda x, weight, bias, mean, variance, training, *_: not training)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor:
    return ct.batch_norm(x, mean, variance, weight, bias, eps=eps)
