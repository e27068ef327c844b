"""The rules of operators that compute. One that adds along a padded axis first clears the padding."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx.padding.calls import Call, rule
from crosstie.plugins.onnx.padding.varying import (
    Padded,
    Shape,
    broadcast,
    fixed,
    on_a_device,
    only_if,
    same_for_all,
    shape_of,
    typed_like,
    varies,
)
from crosstie.plugins.onnx.values import Narrow, Value, ints


def _single(*factors: Value) -> None:
    only_if(all(set(shape_of(each)) <= {1} for each in factors), "it has several scales or zero points")


def _by_column(*factors: Value) -> None:
    for shape in map(shape_of, factors):
        only_if(set(shape[:-1]) <= {1} and not varies(*shape), "it has a scale, a zero point or a bias for each row")


@rule("""
    Abs Neg Floor Ceil Round Sign Sqrt Reciprocal Exp Log Sin Cos Tanh Erf IsNaN IsInf Not And Or Xor
    Sub Mul Div Mod Pow Max Min Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual Where Clip Identity
    BitwiseAnd BitwiseOr Relu LeakyRelu PRelu Elu Selu Sigmoid HardSigmoid Softplus Softsign Gelu gelu
    com.microsoft.Gelu com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.QuickGelu
""")
def on_single_elements(call: Call, *operands: Value, **attributes: Any) -> list[Value]:
    return call.giving(broadcast(*map(shape_of, operands)))


@rule("Dropout")
def dropout(call: Call, x: Value, *settings: Value, **attributes: Any) -> list[Value]:
    same_for_all(*settings)
    return call.giving(shape_of(x))


@rule("Add")
def add(call: Call, a: Value, b: Value) -> list[Value]:
    (total,) = on_single_elements(call, a, b)
    has_terms = isinstance(total, Padded) and not isinstance(b, float)
    return [replace(total, terms=(call.tensor(a), call.tensor(b))) if has_terms else total]


@rule("Cast CastLike")
def cast(call: Call, x: Value, like: Value = None, **attributes: Any) -> list[Value]:
    (result,) = call.apply()
    # A narrow type may have no zero.
    keeps_zeros = isinstance(x, Padded) and x.zeroed is not None and not isinstance(result, Narrow)
    return [on_a_device(result, shape_of(x), zeroed=call.apply(x.zeroed)[0] if keeps_zeros else None)]


@rule("QuantizeLinear DequantizeLinear")
def by_one_scale(call: Call, x: Value, *factors: Value, **attributes: Any) -> list[Value]:
    _single(*factors)
    return call.giving(shape_of(x))


@rule("DynamicQuantizeLinear")
def quantise_dynamically(call: Call, x: Value) -> list[Value]:
    return call.giving(shape_of(x), (), ())


@rule("layer_norm LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def norm(call: Call, x: Value, *factors: Value, axis: int = -1, **attributes: Any) -> list[Value]:
    fixed(*shape_of(x)[axis:])
    return call.giving(broadcast(*map(shape_of, (x, *factors))))


@rule("com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization")
def skip_norm(call: Call, *operands: Value, **attributes: Any) -> list[Value]:
    *rows, width = shape = broadcast(*map(shape_of, operands))
    fixed(width)
    return call.giving(shape, (*rows, 1), (*rows, 1), shape)


def _hidden(call: Call, scores: Value, axes: Sequence[int]) -> Tensor:
    """With minus infinity as the padding of these axes."""
    x = call.tensor(scores)
    only_if(x.dtype.floating and not isinstance(x, Narrow), "its type may have no infinity")
    terms = scores.terms if isinstance(scores, Padded) and scores.terms else (x, ct.constant(0.0, x.dtype))
    product, mask = sorted(terms, key=lambda each: -each.size)
    return typed_like(product.astype(x.dtype) + call.members.filled(mask, shape_of(scores), axes, -math.inf), x)


@rule("Softmax LogSoftmax")
def softmax(call: Call, x: Value, *, axis: int | None = None) -> list[Value]:
    shape, places = shape_of(x), range(len(shape_of(x)))
    if call.step.operator and 13 in call.step.operator.opsets:
        axes = [places[-1 if axis is None else axis]]
    else:
        axes = list(places[1 if axis is None else axis :])
    if not varies(*(shape[each] for each in axes)):
        return call.giving(shape)
    (weights,) = call.apply(_hidden(call, x, axes))
    zeroed = weights if call.step.op == "Softmax" and axes == [places[-1]] else None
    return [on_a_device(call.members.repadded(weights, shape, axes), shape, zeroed=zeroed)]


def _product_shape(a: Shape, b: Shape) -> Shape:
    only_if(len(a) > 1 and len(b) > 1 and a[-1] == b[-2], f"it multiplies {a} by {b}")
    return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])


def _zeroed(call: Call, x: Value, axis: int) -> Tensor:
    if axis == -1 and isinstance(x, Padded) and x.zeroed is not None:
        return x.zeroed
    return call.members.filled(call.tensor(x), shape_of(x), [axis], 0)


@rule("MatMul")
def matmul(call: Call, a: Value, b: Value) -> list[Value]:
    """Both sides get zeros, since zero times a repeated infinity would be NaN."""
    shape = _product_shape(shape_of(a), shape_of(b))
    return [on_a_device(call.apply(_zeroed(call, a, -1), _zeroed(call, b, -2))[0], shape)]


@rule("com.microsoft.FusedMatMul com.microsoft.TransposeMatMul")
def fused_matmul(call: Call, a: Value, b: Value, *, transA: int = 0, transB: int = 0, **rest: Any) -> list[Value]:
    only_if(not (rest.get("transBatchA") or rest.get("transBatchB")), "it moves a batch axis")
    left, right = (
        (*shape[:-2], *shape[-2:][::-1]) if turned else shape
        for shape, turned in ((shape_of(a), transA), (shape_of(b), transB))
    )
    shape = _product_shape(left, right)
    (product,) = call.apply(_zeroed(call, a, -2 if transA else -1), _zeroed(call, b, -1 if transB else -2))
    return [on_a_device(product, shape)]


@rule("guarded_attention")
def guarded_attention(call: Call, scores: Value, v: Value) -> list[Value]:
    shape = _product_shape(shape_of(scores), shape_of(v))
    return [on_a_device(call.apply(_hidden(call, scores, [-1]), _zeroed(call, v, -2))[0], shape)]


@rule("Gemm com.microsoft.FusedGemm")
def gemm(
    call: Call, a: Value, b: Value, c: Value = None, *, transA: int = 0, transB: int = 0, **rest: Any
) -> list[Value]:
    left, right = (shape_of(x)[:: -1 if turned else 1] for x, turned in ((a, transA), (b, transB)))
    only_if(len(left) == len(right) == 2, "it takes more than matrices")
    fixed(left[-1])
    return call.giving(broadcast(_product_shape(left, right), shape_of(c)))


def _integer_product(call: Call, a: Value, b: Value, of_a: Sequence[Value], of_b: Sequence[Value]) -> list[Value]:
    _single(*of_a)
    _by_column(*of_b)
    fixed(*shape_of(b))
    return call.giving(_product_shape(shape_of(a), shape_of(b)))


@rule("MatMulInteger")
def integer_matmul(call: Call, a: Value, b: Value, a_zero: Value = None, b_zero: Value = None) -> list[Value]:
    return _integer_product(call, a, b, [a_zero], [b_zero])


@rule("com.microsoft.MatMulIntegerToFloat")
def integer_matmul_to_float(
    call: Call, a: Value, b: Value, a_scale: Value, b_scale: Value, *rest: Value
) -> list[Value]:
    return _integer_product(call, a, b, [a_scale, *rest[:1]], [b_scale, *rest[1:]])


@rule("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(call: Call, a: Value, b: Value, *rest: Value) -> list[Value]:
    return _integer_product(call, a, b, [], rest)


@rule("com.microsoft.MatMulNBits")
def matmul_n_bits(call: Call, x: Value, *weights: Value, N: int, **attributes: Any) -> list[Value]:
    (*rows, depth), bias = shape_of(x), weights[4:]
    _by_column(*bias)
    fixed(depth, *(length for each in weights for length in shape_of(each)))
    return call.giving((*rows, N))


def _with_exact_padding(call: Call, x: Value, axes: Sequence[int]) -> Tensor:
    """Padding that was computed may differ from the last entry in its rounding, and must not win a search by that."""
    return call.members.repadded(call.tensor(x), shape_of(x), axes)


@rule("ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare")
def reduce(
    call: Call, x: Value, axes: Value = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> list[Value]:
    shape, members, op = shape_of(x), call.members, call.step.op
    same_for_all(axes)
    listed = () if axes is None else normalize_axis_tuple(ints(axes), len(shape))
    reduced = listed if listed or noop_with_empty_axes else range(len(shape))
    left = tuple(1 if at in reduced else each for at, each in enumerate(shape) if keepdims or at not in reduced)
    lengths = tuple(shape[each] for each in reduced)
    if 0 in shape or not varies(*lengths):
        return call.giving(left)
    if op in ("ReduceMax", "ReduceMin"):
        return [on_a_device(call.apply(_with_exact_padding(call, x, reduced))[0], left)]
    zeroed = members.filled(call.tensor(x), shape, reduced, 0)
    if op != "ReduceMean":
        return [on_a_device(call.apply(zeroed)[0], left)]
    only_if(zeroed.dtype.floating, "it takes a mean of integers")
    total = ct.sum(zeroed.astype(zeroed.dtype.compute), list(reduced), bool(keepdims))
    count = members.number(map(math.prod, members.shapes(lengths)))
    mean = (total / count.astype(total.dtype)).astype(zeroed.dtype)
    return [on_a_device(typed_like(mean, zeroed), left)]


@rule("ArgMax ArgMin")
def find(call: Call, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> list[Value]:
    shape = shape_of(x)
    axis = range(len(shape))[axis]
    only_if(not (select_last_index and varies(shape[axis])), "it would find the padding")
    (places,) = call.apply(_with_exact_padding(call, x, [axis]))
    return [on_a_device(places, (*shape[:axis], *([1] if keepdims else []), *shape[axis + 1 :]))]


@rule("CumSum")
def running_sum(call: Call, x: Value, axis: Value, **attributes: Any) -> list[Value]:
    same_for_all(axis)
    shape, axes = shape_of(x), ints(axis)
    (sums,) = call.apply(call.members.filled(call.tensor(x), shape, axes, 0))
    return [on_a_device(call.members.repadded(sums, shape, axes), shape)]


@rule("Trilu")
def triangle(call: Call, x: Value, k: Value = None, *, upper: int = 1) -> list[Value]:
    array, shape, members = call.tensor(x), shape_of(x), call.members
    rows, columns = map(members.places, shape[-2:])
    offsets = [0 if each is None else operator.index(each.item()) for each in members.known(k)]
    diagonal = rows[:, None] + members.number(max(-len(rows), min(each, len(columns))) for each in offsets)
    kept = ct.where(columns >= diagonal if upper else columns <= diagonal, array, ct.zeros((), array.dtype))
    return [on_a_device(typed_like(kept, array), shape)]
