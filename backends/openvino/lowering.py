"""Each op as a piece of an OpenVINO model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from crosstie.backends import Node, Op, View, ops
from crosstie.backends.dtypes import i32
from crosstie.backends.openvino import dense_attention, extremes, pooling, products, scalars, sums, views, weights
from crosstie.backends.openvino.library import Value, floats, integers, op, ov, reshape, shape_of
from crosstie.backends.openvino.memory import Memory
from crosstie.backends.openvino.scalars import INFINITY
from crosstie.backends.openvino.weights import Matrix

_SHORT_ROW = 32
"""Rows up to this length are reduced faster side by side."""


def _last_axis() -> Value:
    return integers([-1])


def _map(node: Node, spec: ops.Map, memory: Memory) -> None:
    operands = [memory.load(view, repeats=False) for view in node.inputs]
    # OpenVINO adds a constant bias inside its product. Other constants stay hidden, or it would regroup them.
    for step in spec.expr.steps:
        if step.op == "add" and all(each.op == "arg" for each in step.args):
            for product, bias in (step.args, step.args[::-1]):
                if products.is_product(operands[product.value]) and node.inputs[bias.value].storage.constant:
                    operands[bias.value] = products.weights(node.inputs[bias.value], memory)
    memory.store(
        node.outputs[0],
        scalars.translate(spec.expr, operands, memory.number),
        spec.expr.dtype,
    )


def _copy(node: Node, spec: ops.Copy, memory: Memory) -> None:
    memory.put(node.outputs[0], memory.fetch(node.inputs[0]))


def _extreme(x: Value, reduce: Callable[..., Value], start: float) -> Value:
    axis = 0 if shape_of(x)[1] <= _SHORT_ROW else 1
    x = x if axis else op.transpose(x, integers([1, 0]))
    return extremes.mended(extremes.along(axis, reduce)(x), x, extremes.along(axis), start, start)


def _integer_extreme(x: Value, reduce: Callable[..., Value], start: int) -> Value:
    """OpenVINO reduces through f32, so take the high and the low half in turn."""
    high, low = op.bitwise_right_shift(x, integers(16)), op.bitwise_and(x, integers(0xFFFF))
    best = reduce(high, _last_axis(), True)
    rest = reduce(op.select(op.equal(high, best), low, integers(start)), _last_axis(), True)
    return op.bitwise_or(op.bitwise_left_shift(best, integers(16)), rest)


def _reduce(node: Node, spec: ops.Reduce, memory: Memory) -> None:
    (source,), (target,) = node.inputs, node.outputs
    stored, is_flipped = views.as_stored(source)
    if is_flipped and spec.kind == "sum" and source.dtype.floating and source.shape[-1] <= sums.LONGEST_ROW:
        memory.put(target, reshape(op.reduce_sum(memory.load(stored), integers([-2]), True), target.shape))
        return
    x, exact = reshape(memory.load(source), (-1, source.shape[-1])), source.dtype.compute is i32
    if spec.kind == "sum" and exact:
        value = op.gather(op.cum_sum(x, integers(1)), integers(source.shape[-1] - 1), integers(1))
    elif spec.kind == "sum":
        value = sums.total(x)
    else:
        reduce, side = (op.reduce_max, -1) if spec.kind == "max" else (op.reduce_min, 1)
        value = _integer_extreme(x, reduce, side * 2**16) if exact else _extreme(x, reduce, side * INFINITY)
    memory.put(target, reshape(value, target.shape))


def _clamped(ids: View, length: int, memory: Memory) -> Value:
    return memory.once((memory.version(ids), length), lambda: scalars.clamp(memory.load(ids), length))


def _gather(node: Node, spec: ops.Gather, memory: Memory) -> None:
    table, ids = node.inputs
    memory.put(node.outputs[0], op.gather(memory.fetch(table), _clamped(ids, table.shape[0], memory), integers(0)))


def _scatter(node: Node, spec: ops.Scatter, memory: Memory) -> None:
    (values, ids), (target,) = node.inputs, node.outputs
    if values.dtype is target.dtype:
        memory.put(target, memory.fetch(values), memory.load(ids))
    else:
        memory.put(target, scalars.rounded(memory.load(values), target.dtype), memory.load(ids), memory.load(values))


def _cumsum(node: Node, spec: ops.CumSum, memory: Memory) -> None:
    (source,), (target,) = node.inputs, node.outputs
    x = reshape(memory.load(source), (-1, source.shape[-1]))
    memory.put(target, reshape(sums.running(x) if target.dtype.floating else op.cum_sum(x, integers(1)), target.shape))


def _ranking(x: Value, k: int) -> Value:
    """The places of each row's k largest values, the earlier of two equal ones first."""
    length = shape_of(x)[1]
    if k > 1 or length >= 2**24:
        return op.topk(x, integers(k), 1, "max", "value", "i32", stable=True).output(1)
    # Two reductions are faster than TopK. They pass through f32, and nothing reaches the maximum of a row of -inf.
    is_best = op.greater_equal(x, op.reduce_max(x, _last_axis(), True))
    first = op.reduce_min(op.select(is_best, integers(np.arange(length)), integers(length)), _last_axis(), True)
    return op.select(op.less(first, integers(length)), first, integers(0))


def _top_k(node: Node, spec: ops.TopK, memory: Memory) -> None:
    x = reshape(memory.load(node.inputs[0]), (-1, node.inputs[0].shape[-1]))
    indices = _ranking(op.select(scalars.is_nan(x), floats(-INFINITY), x), spec.k)
    for target, value in zip(node.outputs, (op.gather_elements(x, indices, 1), indices), strict=True):
        memory.put(target, reshape(value, target.shape))


def _normed(x: Value, reduce: Callable[..., Value], eps: float) -> Value:
    # Spelled as OpenVINO's own pattern for an RMS norm, which it runs as one kernel.
    root = op.sqrt(op.add(reduce(op.power(x, floats(2)), _last_axis(), True), floats(eps)))
    return op.multiply(x, op.power(root, floats(-1)))


def _rms_normed(x: View, weight: View | None, eps: float, memory: Memory) -> Value:
    normed = _normed(memory.load(x), op.reduce_mean, eps)
    if weight is None:
        return normed
    return op.multiply(
        floats(memory.partition.numpy(weight)) if weight.storage.constant else memory.load(weight), normed
    )


def _rms_norm(node: Node, spec: ops.RmsNorm, memory: Memory) -> None:
    memory.put(
        node.outputs[0], _rms_normed(node.inputs[0], node.inputs[1] if node.inputs[1:] else None, spec.eps, memory)
    )


def _l2_norm(node: Node, spec: ops.L2Norm, memory: Memory) -> None:
    memory.put(node.outputs[0], _normed(memory.load(node.inputs[0]), op.reduce_sum, spec.eps))


def _layer_norm(node: Node, spec: ops.LayerNorm, memory: Memory) -> None:
    x, weight, bias = map(memory.load, node.inputs)
    normed = op.mvn(x, _last_axis(), True, spec.eps, "inside_sqrt")
    memory.put(node.outputs[0], op.add(op.multiply(normed, weight), bias))


def _softmax(node: Node, spec: ops.Softmax, memory: Memory) -> None:
    (source,), (target,) = node.inputs, node.outputs
    memory.put(target, reshape(extremes.softmax(reshape(memory.load(source), (-1, source.shape[-1]))), target.shape))


def _linear(node: Node, spec: ops.Linear, memory: Memory) -> None:
    parts = spec.parts(node)
    x = memory.load(parts.x) if spec.eps is None else _rms_normed(parts.x, parts.norm, spec.eps, memory)
    arguments = weights.products(x, [Matrix(weight, memory) for weight in parts.weights])
    arguments += [memory.load(view, repeats=False) for view in parts.operands]
    for target, result in zip(node.outputs, spec.results, strict=True):
        memory.store(target, scalars.translate(result, arguments, memory.number, epilogue=True))


def _expert_linear(node: Node, spec: ops.ExpertLinear, memory: Memory) -> None:
    (x, table, ids), (target,) = node.inputs, node.outputs
    (experts, height, width), matrix = table.shape, Matrix(table, memory)
    chosen = reshape(_clamped(ids, experts, memory), (ids.size,))
    if ids.size <= experts:
        value = op.matmul(reshape(memory.load(x), (ids.size, 1, width)), matrix.rows(chosen, height), False, True)
    else:
        # Decoding an expert for each use would take more memory than multiplying by them all.
        shared = ids.shape[1] if x.strides[1] == 0 else 1
        rows = memory.load(x._replace(shape=(x.shape[0], x.shape[1] // shared, width)))
        every = reshape(matrix.times(reshape(rows, (-1, width))), (-1, height))
        value = op.gather(every, op.add(chosen, integers(np.arange(ids.size) // shared * experts)), integers(0))
    memory.put(target, reshape(value, target.shape))


def _embed(node: Node, spec: ops.Embed, memory: Memory) -> None:
    (table, ids), (target,) = node.inputs, node.outputs
    memory.put(target, reshape(Matrix(table, memory).rows(_clamped(ids, table.shape[0], memory)), target.shape))


def _dequantize(node: Node, spec: ops.Dequantize, memory: Memory) -> None:
    matrix = Matrix(node.inputs[0], memory)
    memory.put(node.outputs[0], reshape(matrix.rows(integers([0]), matrix.shape[0]), node.outputs[0].shape))


def _rope(node: Node, spec: ops.Rope, memory: Memory) -> None:
    source, table, positions = node.inputs
    pairs, lanes = table.shape[1], np.arange(source.shape[2])
    turned = lanes < 2 * pairs
    pair, second = (lanes // 2, lanes % 2) if spec.interleaved else (lanes % pairs, lanes // pairs)
    partner = lanes + (1 - 2 * second) * (1 if spec.interleaved else pairs)

    def factors() -> tuple[Value, Value]:
        angles = op.gather(memory.load(table), _clamped(positions, table.shape[0], memory), integers(0))
        rows = reshape(angles, (-1, 1, 2 * pairs))
        cos, sin = (op.gather(rows, integers((2 * pair + part) * turned), integers(2)) for part in (0, 1))
        return cos, op.multiply(sin, floats(2 * second - 1))

    cos, sin = memory.once((spec, memory.version(table), memory.version(positions), lanes.size), factors)
    x = memory.load(source)
    result = op.add(op.multiply(x, cos), op.multiply(op.gather(x, integers(partner * turned), integers(2)), sin))
    memory.put(node.outputs[0], result if turned.all() else op.select(ov.op.Constant(turned), result, x))


LOWERINGS: dict[type[Op], Callable[[Node, Any, Memory], None]] = {
    ops.Map: _map,
    ops.Copy: _copy,
    ops.Reduce: _reduce,
    ops.Matmul: products.matmul,
    ops.Contract: products.bytes_product,
    ops.Conv: products.conv,
    ops.MapReduce: pooling.max_pool,
    ops.LayerNorm: _layer_norm,
    ops.Gather: _gather,
    ops.Scatter: _scatter,
    ops.CumSum: _cumsum,
    ops.TopK: _top_k,
    ops.RmsNorm: _rms_norm,
    ops.L2Norm: _l2_norm,
    ops.Softmax: _softmax,
    ops.Linear: _linear,
    ops.ExpertLinear: _expert_linear,
    ops.Embed: _embed,
    ops.Dequantize: _dequantize,
    ops.Rope: _rope,
    ops.Attention: dense_attention.attend,
}


def lower(node: Node, memory: Memory) -> None:
    if all(view.size for view in node.inputs):
        LOWERINGS[type(node.op)](node, node.op, memory)
    elif not isinstance(node.op, ops.Scatter):
        # What is left is a sum of no terms.
        memory.store(node.outputs[0], floats(0))
