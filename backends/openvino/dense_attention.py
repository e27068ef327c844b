"""Attention over whole arrays, spelled so that OpenVINO runs it as one kernel and stores no scores."""

from collections.abc import Callable, Sequence

import numpy as np

from crosstie.backends import Node, ops
from crosstie.backends.openvino import extremes, views
from crosstie.backends.openvino.library import Value, floats, integers, op, ov, shape_of
from crosstie.backends.openvino.memory import Memory
from crosstie.backends.openvino.scalars import INFINITY, is_nan
from crosstie.backends.openvino.views import in_shape

MIN_FUSED_QUERIES = 16
"""With fewer for each key head, the scores are small beside the keys."""


def _unless_nan(value: Value, otherwise: Callable[..., Value], operands: Sequence[Value]) -> Value:
    """`value` if it holds no NaN. Only if it does is `otherwise` run on the operands."""
    total = op.reduce_sum(value, integers(range(len(shape_of(value)))))
    branch = op.if_op(is_nan(total).output(0))
    kept, *given = (op.parameter(list(shape_of(each)), ov.Type.f32) for each in (value, *operands))
    results = op.result(otherwise(*given)), op.result(kept)
    branch.set_then_body(ov.Model([results[0]], given))
    branch.set_else_body(ov.Model([results[1]], [kept]))
    for operand, parameter in zip(operands, given, strict=True):
        branch.set_input(operand if isinstance(operand, ov.Output) else operand.output(0), parameter, None)
    branch.set_input(value.output(0), None, kept)
    return branch.set_output(*results)


def attend(node: Node, spec: ops.Attention, memory: Memory) -> None:
    q, k, v, *masks = node.inputs
    (batch, heads, tokens, size), (key_heads, length) = q.shape, k.shape[1:3]
    grouped = (batch, key_heads, heads // key_heads * tokens)
    k, is_flipped = views.as_stored(k)

    def mixed(softmax: Callable[[Value], Value], q: Value, k: Value, v: Value, mask: Value | None = None) -> Value:
        scores = op.matmul(in_shape(q, (*grouped, size)), k, False, not is_flipped)
        scores = op.multiply(in_shape(scores, (batch, heads, tokens, length)), floats(spec.scale))
        if mask is not None:
            scores = op.add(scores, mask)
        if spec.causal:
            seen = op.less_equal(integers(np.arange(length)), integers(np.arange(length - tokens, length)[:, None]))
            scores = op.select(seen, scores, floats(-INFINITY))
        return op.matmul(softmax(in_shape(scores, (*grouped, length))), v, False, False)

    def careful(*operands: Value) -> Value:
        return mixed(extremes.softmax, *operands)

    operands = [*map(memory.load, (q, k, v)), *(memory.load(mask, repeats=False) for mask in masks)]
    if memory.on_processor and grouped[-1] >= MIN_FUSED_QUERIES:
        # The plain softmax is wrong only for a query that sees nothing, and there it gives NaN.
        result = _unless_nan(mixed(lambda x: op.softmax(x, -1), *operands), careful, operands)
    else:
        result = careful(*operands)
    memory.put(node.outputs[0], in_shape(result, node.outputs[0].shape))
