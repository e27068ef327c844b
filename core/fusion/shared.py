"""The rules that every device shares, in the order in which they are tried."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from crosstie.core import arrays as fn
from crosstie.core.arrays import scatter
from crosstie.core.contract.capabilities import Refusal
from crosstie.core.contract.rules import Example, Proposal, Replace, Surroundings, rule
from crosstie.core.graph import Node, Shape, View
from crosstie.core.graph.dtypes import f32
from crosstie.core.graph.expr import Expr, arg, cast
from crosstie.core.ops import Copy, Linear, Map, RmsNorm, Scatter
from crosstie.core.ops.linear import linear
from crosstie.core.ops.norms import rms_norm
from crosstie.core.ops.sequence.recurrent import Recurrent, causal_conv, gated_delta
from crosstie.core.tracing.constants import constant
from crosstie.core.tracing.tensor import Tensor

MAX_STEPS = 96
MAX_OPERANDS = 8
MAX_PRODUCTS = 4
MAX_SIBLINGS = 8
"""How far back a product looks for another to join, which keeps planning linear."""


def _example(function: Any, *shapes: Shape, weights: int = 0) -> Example:
    def example(rng: np.random.Generator) -> tuple[Any, Sequence[Any]]:
        matrices = [constant(rng.normal(0, 0.1, (64, 256)), f32) for _ in range(weights)]
        return function, [*(rng.normal(0, 1, shape).astype(np.float32) for shape in shapes), *matrices]

    return example


def _in_shape(views: Sequence[View], shape: Shape) -> list[View] | None:
    reshaped = [view if view.shape == shape else view.reshaped(shape) for view in views]
    return None if None in reshaped else [view for view in reshaped if view]


def _operand(view: View, operands: list[View], first: int = 0) -> Expr:
    """The argument that reads a view, which joins `operands` unless it is there."""
    if view not in operands:
        operands.append(view)
    return arg(first + operands.index(view), view.dtype)


def _sole_reader(node: Node, view: View, graph: Surroundings) -> bool:
    return all(reader is node for reader in graph.readers(view)) and not graph.is_output(view)


def _inlined(node: Node, source: Node, shape: Shape) -> Replace | None:
    assert isinstance(node.op, Map) and isinstance(source.op, Map)
    made = source.outputs[0]
    outer, inner = _in_shape(node.views, shape), _in_shape(source.inputs, shape)
    if outer is None or inner is None or any(v.storage is made.storage and not v.whole for v in outer if inner):
        return None
    operands: list[View] = []
    value = cast(source.op.expr.substitute({i: _operand(view, operands) for i, view in enumerate(inner)}), made.dtype)
    reads = {i: value if v.storage is made.storage else _operand(v, operands) for i, v in enumerate(outer[:-1])}
    formula = node.op.expr.substitute(reads)
    if len(formula.steps) > MAX_STEPS or len(operands) > MAX_OPERANDS:
        return None
    return Replace([source, node], [Node(Map(formula), tuple(operands), (outer[-1],))])


@rule(Map, example=_example(lambda a, b: fn.silu(a + b) * b - 1, (4, 96), (96,)))
def fuse_maps(node: Node, graph: Surroundings) -> Proposal:
    proposals = []
    for view in node.inputs:
        source = graph.producer(view)
        if source and isinstance(source.op, Map) and source.outputs[0].dtype is view.dtype:
            if not _sole_reader(node, view, graph):
                continue
            shapes = dict.fromkeys((view.shape, source.outputs[0].shape)) if view.whole else ()
            proposals += [found for shape in shapes if (found := _inlined(node, source, shape))][:1]
    return proposals


@rule(Map, example=_example(lambda x, w: rms_norm(x) * w, (4, 1024), (1024,)))
def weight_into_norm(node: Node, graph: Surroundings) -> Proposal:
    if node.op != Map(arg(0) * arg(1)) or any(view.dtype is not f32 for view in node.views):
        return None
    for normed, weight in (node.inputs, node.inputs[::-1]):
        norm = graph.producer(normed)
        if norm and isinstance(norm.op, RmsNorm) and len(norm.inputs) == 1 and normed == norm.outputs[0]:
            if any(stride and length > 1 for length, stride in zip(weight.shape[:-1], weight.strides, strict=False)):
                continue
            row = weight._replace(shape=weight.shape[-1:], strides=weight.strides[-1:])
            return Replace([norm, node], [Node(norm.op, (norm.inputs[0], row), node.outputs)])
    return None


def _linear(like: Node, weights: Sequence[View], operands: Sequence[View], results: dict[View, Expr]) -> Node:
    assert isinstance(like.op, Linear)
    leading = like.inputs[: 1 if like.op.eps is None else 2]
    op = Linear(like.op.eps, len(weights), tuple(results.values()))
    return Node(op, (*leading, *weights, *operands), tuple(results))


def _merged(first: Node, second: Node) -> Replace | None:
    if not (isinstance(first.op, Linear) and isinstance(second.op, Linear)) or first.op.eps != second.op.eps:
        return None
    a, b = first.op.parts(first), second.op.parts(second)
    products = len(a.weights) + len(b.weights)
    if (a.x, a.norm) != (b.x, b.norm) or products > MAX_PRODUCTS:
        return None
    operands: list[View] = []
    results: dict[View, Expr] = {}
    for node, op, parts, start in ((first, first.op, a, 0), (second, second.op, b, len(a.weights))):
        reads = [arg(start + i) for i in range(op.products)] + [_operand(v, operands, products) for v in parts.operands]
        results |= {out: e.substitute(dict(enumerate(reads))) for out, e in zip(node.outputs, op.results, strict=True)}
    return Replace([first, second], [_linear(first, a.weights + b.weights, operands, results)])


@rule(Linear, example=_example(lambda x, *ws: [linear(x, w) for w in ws], (2, 256), weights=3))
def merge_linears(node: Node, graph: Surroundings) -> Proposal:
    siblings = graph.readers(node.inputs[0])
    place = siblings.index(node)
    return [found for other in siblings[max(place - MAX_SIBLINGS, 0) : place] if (found := _merged(other, node))]


def _with_epilogue(source: Node, node: Node) -> Replace | None:
    assert isinstance(source.op, Linear) and isinstance(node.op, Map)
    made = {view.storage: view for view in source.outputs}
    used = [view for view in node.inputs if view.storage in made]
    shapes = {made[view.storage].shape for view in used}
    if len(shapes) > 1 or not all(view.whole and view.dtype is f32 for view in used):
        return None
    views = _in_shape(node.views, shapes.pop())
    if views is None:
        return None
    parts, results = source.op.parts(source), dict(zip(source.outputs, source.op.results, strict=True))
    operands = list(parts.operands)
    reads = [
        results[made[v.storage]] if v.storage in made else _operand(v, operands, len(parts.weights)) for v in views[:-1]
    ]
    results = {view: result for view, result in results.items() if all(view.storage is not v.storage for v in used)}
    results[views[-1]] = node.op.expr.substitute(dict(enumerate(reads)))
    if len(operands) > MAX_OPERANDS or len(results[views[-1]].steps) > MAX_STEPS:
        return None
    return Replace([source, node], [_linear(source, parts.weights, operands, results)])


@rule(Map, example=_example(lambda x, r, g, u: r + fn.silu(linear(x, g)) * linear(x, u), (2, 256), (2, 64), weights=2))
def epilogue_into_linear(node: Node, graph: Surroundings) -> Proposal:
    assert isinstance(node.op, Map)
    if node.outputs[0].dtype is not f32 or node.op.expr.dtype is not f32:
        return None
    sources = dict.fromkeys(graph.producer(view) for view in reversed(node.inputs))
    return [found for s in sources if s and isinstance(s.op, Linear) and (found := _with_epilogue(s, node))]


@rule(RmsNorm, example=_example(lambda x, n, w: linear(rms_norm(x, n), w), (2, 256), (256,), weights=1))
def norm_into_linear(node: Node, graph: Surroundings) -> Proposal:
    assert isinstance(node.op, RmsNorm)
    (normed,), fused = node.outputs, []
    readers = graph.readers(normed)
    if len(node.inputs) < 2 or graph.producer(normed) is None or not readers:
        return None
    for reader in readers:
        rows = reader.inputs[0]
        if not isinstance(reader.op, Linear) or reader.op.eps is not None or rows.storage is not normed.storage:
            return None
        x = node.inputs[0].reshaped(rows.shape) if rows.whole and rows.shape[-1] == normed.shape[-1] else None
        if x is None:
            return None
        fused.append(Node(replace(reader.op, eps=node.op.eps), (x, node.inputs[1], *reader.inputs[1:]), reader.outputs))
    return Replace([node, *readers], fused)


def _verify_step(x: Tensor, taps: Tensor, gates: Tensor, windows: Tensor, states: Tensor) -> Tensor:
    indices = slots, _, _ = constant([2, 0]), constant([1, -1]), constant([4, 3])
    mixed, recent = causal_conv(x, taps, windows, *indices, snapshots=4)
    scatter(windows, slots, recent)
    q, k, v = (fn.tanh(part) / 4 for part in fn.moveaxis(mixed.reshape(2, 4, 3, 2, 32), 2, 0))
    y, latest = gated_delta(q, k, v, -abs(gates[..., None]), fn.sigmoid(gates), states, *indices, snapshots=4)
    scatter(states, slots, latest)
    return y


@rule(Scatter, example=_example(_verify_step, (2, 4, 192), (192, 4), (2, 4, 2), (3, 4, 3, 192), (3, 4, 2, 32, 32)))
def snapshots_into_cache(node: Node, graph: Surroundings) -> Proposal:
    (snapshots, ids), (cache,) = node.inputs, node.outputs
    step = graph.producer(snapshots)
    if not step or not isinstance(step.op, Recurrent) or snapshots.storage is not step.outputs[1].storage:
        return None
    slots = step.inputs[-3]
    if not snapshots.whole or snapshots.shape != step.outputs[1].shape or cache.dtype is not f32:
        return Refusal("the kernel stores all of its snapshots, in order, as f32")
    if (ids.storage, ids.span, ids.contiguous) != (slots.storage, slots.span, True) or not slots.contiguous:
        return Refusal("the snapshots go to other slots than the sequences' own")
    if not cache._replace(shape=cache.shape[2:], strides=cache.strides[2:]).contiguous:
        return Refusal("the kernel stores each state as one block")
    return Replace([step, node], [Node(replace(step.op, store=True), step.inputs, (step.outputs[0], cache))])


def _write_columns(x: Tensor, cache: Tensor) -> None:
    cache[:, 2:6] = x * 2


@rule(Copy, example=_example(_write_columns, (4, 4), (4, 8)))
def write_in_place(node: Node, graph: Surroundings) -> Proposal:
    (value,), (target,) = node.inputs, node.outputs
    source = graph.producer(value)
    if source is None or source.op.keeps_output or not value.whole or not _sole_reader(node, value, graph):
        return None
    outputs = [target.reshaped(out.shape) if out.storage is value.storage else out for out in source.outputs]
    if None in outputs or any(out.storage is value.storage and out.dtype is not value.dtype for out in source.outputs):
        return None
    return Replace([source, node], [Node(source.op, source.inputs, tuple(out for out in outputs if out))])


SHARED_RULES = (
    weight_into_norm,
    fuse_maps,
    merge_linears,
    epilogue_into_linear,
    norm_into_linear,
    snapshots_into_cache,
    write_in_place,
)
