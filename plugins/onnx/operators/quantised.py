"""Linear quantisation, and the operators that compute on quantised arrays."""

from collections.abc import Callable
from functools import partial
from typing import Unpack

from onnx import TensorProto

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.operators.activations import leaky_relu
from crosstie.plugins.onnx.operators.casts import converted, integer_limits
from crosstie.plugins.onnx.operators.windows import ConvWindow, PoolWindow, average_pool, by_channels, convolved
from crosstie.plugins.onnx.table import MICROSOFT, operator
from crosstie.plugins.onnx.values import widened


def _spread(factor: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole of x, for each entry of an axis, or for each block along it."""
    if factor.size == 1:
        return factor.reshape()
    if block_size:
        return ct.moveaxis(ct.moveaxis(ct.repeat(factor, block_size, axis), axis, 0)[: x.shape[axis]], 0, axis)
    return factor.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if factor.ndim == 1 else factor


def centred(x: Tensor, zero: Tensor | None, axis: int = 1, block_size: int = 0) -> Tensor:
    wide = widened(x)
    return wide if zero is None else wide - _spread(zero, x, axis, block_size)


def _rounded(x: Tensor, zero: Tensor | int, code: int) -> Tensor:
    """A NaN gets the least code, as in onnxruntime. A mask of minus infinity has an infinite scale, and gives one."""
    (low, high), steps = integer_limits(code), ct.round(x) + zero
    return values.as_type(ct.where(steps > low, ct.minimum(steps, high), low).astype(values.dtype_for(code)), code)


@operator("QuantizeLinear", domains=("", MICROSOFT), converts=True)
def quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    code = output_dtype or (TensorProto.UINT8 if zero is None else values.code_of(zero))
    divides_in = values.dtype_for(precision) if precision else scale.dtype if scale.dtype.floating else ct.f32
    steps = (x / _spread(scale, x, axis, block_size)).astype(divides_in).astype(ct.f32)
    offset = 0 if zero is None else _spread(zero, x, axis, block_size)
    if values.dtype_for(code).integer:
        return _rounded(steps, offset, code)
    return converted(ct.where(offset == 0, steps, steps + offset), code, bool(saturate))


@operator("DequantizeLinear", domains=("", MICROSOFT), converts=True)
def dequantise(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    numbers = centred(x, zero, axis, block_size).astype(ct.f32) * _spread(scale, x, axis, block_size)
    return numbers.astype(values.dtype_for(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    seen = x if x.size else ct.zeros(1, x.dtype)
    low, high = ct.minimum(ct.min(seen), 0), ct.maximum(ct.max(seen), 0)
    scale = ct.where(high == low, 1, (high - low) / 255)
    zero = _rounded(-low / scale, 0, TensorProto.UINT8)
    return _rounded(x / scale, zero, TensorProto.UINT8), scale, zero


@operator("MatMulInteger")
def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return centred(a, a_zero, -2) @ centred(b, b_zero, -1)


@operator("MatMulIntegerToFloat", domains=[MICROSOFT], converts=True)
def integer_matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    product = integer_matmul(a, b, a_zero, b_zero).astype(ct.f32) * (_spread(a_scale, a, -2) * _spread(b_scale, b, -1))
    return (product if bias is None else product + bias).astype(a_scale.dtype)


@operator("DynamicQuantizeMatMul", domains=[MICROSOFT])
def dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = quantise_dynamically(a)
    return integer_matmul_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("QLinearMatMul", converts=True)
def linear_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    product = integer_matmul_to_float(a, b, a_scale.astype(ct.f32), b_scale, a_zero, b_zero)
    return quantise(product, scale.astype(ct.f32), zero)


@operator("QGemm", domains=[MICROSOFT])
def linear_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = integer_matmul(a.T if transA else a, b.T if transB else b, a_zero, b_zero) + (0 if bias is None else bias)
    product = sums * (alpha * a_scale * b_scale)
    return product if scale is None else quantise(product, scale, zero)


@operator("ConvInteger")
def integer_conv(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    **window: Unpack[ConvWindow],
) -> Tensor:
    return convolved(centred(x, x_zero), centred(weight, weight_zero, 0), None, window)


@operator("QLinearConv", domains=("", MICROSOFT))
def linear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 0,
    **window: Unpack[ConvWindow],
) -> Tensor:
    def steps(picture: Tensor) -> Tensor:
        sums = convolved(picture, centred(weight, weight_zero, 0), bias, window)
        return sums * _spread(x_scale * weight_scale / scale, sums, 1)

    return _rounded(by_channels(steps, centred(x, x_zero), channels_last), zero, values.code_of(zero))


def _like(numbers: Tensor, scale: Tensor, zero: Tensor | None, x: Tensor) -> Tensor:
    return quantise(numbers, scale, zero, output_dtype=values.code_of(x))


def _of_two(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def apply(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        return _like(function(dequantise(a, a_scale, a_zero), dequantise(b, b_scale, b_zero)), scale, zero, a)

    return apply


operator("QLinearAdd", domains=[MICROSOFT])(_of_two(ct.add))
operator("QLinearMul", domains=[MICROSOFT])(_of_two(ct.multiply))


@operator("QLinearSigmoid", domains=[MICROSOFT])
def linear_sigmoid(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    return _like(ct.sigmoid(dequantise(x, x_scale, x_zero)), scale, zero, x)


@operator("QLinearLeakyRelu", domains=[MICROSOFT])
def linear_leaky_relu(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None, *, alpha: float = 0.01
) -> Tensor:
    return _like(leaky_relu(dequantise(x, x_scale, x_zero), alpha=alpha), scale, zero, x)


@operator("QLinearSoftmax", domains=[MICROSOFT])
def linear_softmax(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor, *, axis: int = -1, opset: int
) -> Tensor:
    """Before opset 13, a softmax is over all the axes from `axis` on."""
    numbers = dequantise(x, x_scale, x_zero)
    shares = ct.softmax(numbers, axis) if opset >= 13 else ct.softmax(numbers.reshape(*x.shape[:axis], -1))
    return _like(shares.reshape(x.shape), scale, zero, x)


@operator("QLinearWhere", domains=[MICROSOFT])
def linear_where(condition: Tensor, *operands: Tensor) -> Tensor:
    """Two arrays, each with its scale and zero point, and then those of the result."""
    chosen, otherwise = (dequantise(*operands[at : at + 3]) for at in (0, 3))
    return quantise(ct.where(condition, chosen, otherwise), *operands[6:])


@operator("QLinearGlobalAveragePool", domains=[MICROSOFT])
def linear_global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor, *, channels_last: int = 0
) -> Tensor:
    spatial = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    return _like(ct.mean(dequantise(x, x_scale, x_zero), spatial, keepdims=True), scale, zero, x)


@operator("QLinearAveragePool", domains=[MICROSOFT])
def linear_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **window: Unpack[PoolWindow],
) -> Tensor:
    pool = partial(average_pool, count_include_pad=count_include_pad, **window)
    return _like(by_channels(pool, dequantise(x, x_scale, x_zero), channels_last), scale, zero, x)


@operator("QLinearConcat", domains=[MICROSOFT])
def linear_concat(scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    return quantise(
        ct.concat([dequantise(*triples[at : at + 3]) for at in range(0, len(triples), 3)], axis), scale, zero
    )
