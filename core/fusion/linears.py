"""Rules that widen a `Linear`: with its siblings, the norm before it and the map after it."""

from collections.abc import Sequence
from dataclasses import replace

from crosstie.core import arrays as fn
from crosstie.core.contract.rules import Proposal, Replace, Surroundings, rule
from crosstie.core.fusion.formulas import example, is_small, operand
from crosstie.core.fusion.spaces import in_shape
from crosstie.core.graph import Node, View
from crosstie.core.graph.dtypes import f32
from crosstie.core.graph.expr import Expr, arg
from crosstie.core.ops import Linear, Map, RmsNorm
from crosstie.core.ops.linear import linear
from crosstie.core.ops.norms import rms_norm

MAX_PRODUCTS = 4
MAX_SIBLINGS = 8
"""How far back a product looks for another to join, which keeps planning linear."""
_PRODUCT = Map(arg(0) * arg(1))


@rule(Map, example=example(lambda x, w: rms_norm(x) * w, (4, 1024), (1024,)))
def weight_into_norm(node: Node, graph: Surroundings) -> Proposal:
    if node.op != _PRODUCT or any(view.dtype is not f32 for view in node.views):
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
    leading = like.inputs[: like.op.weight_inputs[0]]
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
        reads = [arg(start + i) for i in range(op.products)] + [operand(v, operands, products) for v in parts.operands]
        results |= {out: e.substitute(dict(enumerate(reads))) for out, e in zip(node.outputs, op.results, strict=True)}
    return Replace([first, second], [_linear(first, a.weights + b.weights, operands, results)])


@rule(Linear, example=example(lambda x, *ws: [linear(x, w) for w in ws], (2, 256), weights=3))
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
    views = in_shape(node.views, shapes.pop())
    if views is None:
        return None
    parts, results = source.op.parts(source), dict(zip(source.outputs, source.op.results, strict=True))
    operands = list(parts.operands)
    reads = [
        results[made[v.storage]] if v.storage in made else operand(v, operands, len(parts.weights)) for v in views[:-1]
    ]
    results = {view: result for view, result in results.items() if all(view.storage is not v.storage for v in used)}
    results[views[-1]] = node.op.expr.substitute(dict(enumerate(reads)))
    if not is_small([results[views[-1]]], operands):
        return None
    return Replace([source, node], [_linear(source, parts.weights, operands, results)])


@rule(Map, example=example(lambda x, r, g, u: r + fn.silu(linear(x, g)) * linear(x, u), (2, 256), (2, 64), weights=2))
def epilogue_into_linear(node: Node, graph: Surroundings) -> Proposal:
    assert isinstance(node.op, Map)
    if node.outputs[0].dtype is not f32 or node.op.expr.dtype is not f32:
        return None
    sources = dict.fromkeys(graph.producer(view) for view in reversed(node.inputs))
    return [found for s in sources if s and isinstance(s.op, Linear) and (found := _with_epilogue(s, node))]


@rule(RmsNorm, example=example(lambda x, n, w: linear(rms_norm(x, n), w), (2, 256), (256,), weights=1))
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
