"""The rules that recognise attention where it is spelled out, and that let it store its result where that goes."""

from typing import Any

import numpy as np

from crosstie.core.contract.rules import Proposal, Replace, Surroundings, rule
from crosstie.core.fusion.formulas import example, formula_of, read_only_by
from crosstie.core.fusion.spaces import arranged, in_shape, tidied
from crosstie.core.graph import Node, View, merge_axes, views
from crosstie.core.graph.dtypes import DType, bf16, f16, f32
from crosstie.core.graph.expr import Expr, arg, cast
from crosstie.core.ops import Attention, Copy, Map, Matmul, Softmax
from crosstie.core.ops.attention import attention
from crosstie.core.ops.norms import softmax

_SCALES = 2.0**-30, 2.0**30
"""Between these, a divisor's reciprocal is an ordinary f32."""


def _maker(view: View, reader: Node, graph: Surroundings) -> Node | None:
    """The node that made just this view, for this reader alone."""
    source = graph.producer(view)
    return (
        source if source and tidied(source.outputs[0]) == tidied(view) and read_only_by([reader], view, graph) else None
    )


def _scaled(formula: Expr) -> tuple[int, float] | None:
    """The argument and the factor of a formula that is x, x * c, c * x or x / c."""
    if formula.op == "arg":
        return formula.value, 1.0
    for x, c in (formula.args, formula.args[::-1])[: {"mul": 2, "div": 1}.get(formula.op, 0)]:
        if x.op == "arg" and c.op == "const" and _SCALES[0] < c.number < _SCALES[1]:
            return x.value, c.number if formula.op == "mul" else 1 / c.number
    return None


def _scores(node: Node, graph: Surroundings) -> tuple[list[Node], float, list[View]] | None:
    """What made a softmax's input, from the product on, with the scale and any mask."""
    source = _maker(node.inputs[0], node, graph)
    if source is None or not isinstance(source.op, Map):
        return ([source], 1.0, []) if source and isinstance(source.op, Matmul) else None
    formula = formula_of(source)
    sums = [(each[0], each[1:]) for each in (formula.args, formula.args[::-1])] if formula.op == "add" else []
    for term, masks in sums or [(formula, ())]:
        scaled = _scaled(term)
        product = _maker(source.inputs[scaled[0]], source, graph) if scaled else None
        if scaled and product and isinstance(product.op, Matmul) and all(each.op == "arg" for each in masks):
            return [product, source], scaled[1], [source.inputs[each.value] for each in masks]
    return None


def _narrow_type(node: Node, *operands: View) -> DType | None:
    """The one 16-bit type of q, k and v, if the node's device makes good use of that."""
    dtype, *others = {view.dtype for view in operands}
    declared = node.device and node.device.capabilities.narrow_attention
    return dtype if declared and not others and dtype in (f16, bf16) else None


def _only_rounds(node: Node) -> bool:
    if not isinstance(node.op, Map | Copy) or len(node.inputs) != 1:
        return False
    dtype = node.outputs[0].dtype
    return cast(formula_of(node), dtype) is cast(arg(0), dtype)


def _only_reader(node: Node, graph: Surroundings) -> Node | None:
    readers = graph.readers(node.outputs[0])
    return readers[0] if len(readers) == 1 and _maker(readers[0].inputs[0], readers[0], graph) is node else None


@rule(
    Softmax,
    example=example(
        lambda q, k, v, mask: softmax(q @ k.mT / 4 + mask) @ v, (2, 20, 16), (2, 35, 16), (2, 35, 8), (20, 35)
    ),
)
def spelled_attention(node: Node, graph: Surroundings) -> Proposal:
    """softmax(q @ k.mT * scale + mask) @ v, in f32, or in 16 bits where the weights are rounded to that type."""
    (weights,), mixing, found = node.outputs, _only_reader(node, graph), _scores(node, graph)
    rounding = [mixing] if mixing and _only_rounds(mixing) else []
    mixing = _only_reader(rounding[0], graph) if rounding else mixing
    if node.invariant or not (found and mixing and isinstance(mixing.op, Matmul)):
        return None
    (product, *_), scale, masks = found
    rank = len(weights.shape)
    keys = views.permuted(product.inputs[1], [*range(rank - 2), -1, -2])
    operands = [product.inputs[0], keys, mixing.inputs[1], *masks, mixing.outputs[0]]
    batch = merge_axes(weights.shape[:-2], *(view.strides[:-2] for view in operands))[0]
    dtype = _narrow_type(node, *operands[:3]) if rounding else f32
    typed = all(view.dtype is dtype for view in (*product.inputs, *mixing.inputs))
    typed &= all(view.dtype is f32 for view in (*masks, *product.outputs))
    if len(batch) > 2 or not typed or not all(view.size for view in operands):
        return None
    *inputs, output = (
        each for view in operands for each in in_shape([view], (1, 1, *batch)[-2:] + view.shape[-2:]) or ()
    )
    return Replace([*found[0], node, *rounding, mixing], [Node(Attention(scale, False), tuple(inputs), (output,))])


def _narrow_example(rng: np.random.Generator) -> tuple[Any, list[Any]]:
    heads = [rng.normal(0, 1, (2, 3, 70, 32)).astype(np.float16) for _ in range(3)]
    return lambda q, k, v: attention(q, k, v).astype(f16).transpose(0, 2, 1, 3).copy(), heads


@rule((Map, Copy), example=_narrow_example)
def rounding_into_attention(node: Node, graph: Surroundings) -> Proposal:
    """Also through a permutation, such as the one that puts a token's heads side by side."""
    source = graph.producer(node.inputs[0]) if _only_rounds(node) else None
    if not (source and isinstance(source.op, Attention) and read_only_by([node], node.inputs[0], graph)):
        return None
    views = arranged(node.outputs, node.inputs[0], source.outputs[0])
    if views is None or views[0].dtype is not _narrow_type(node, *source.inputs[:3]):
        return None
    return Replace([source, node], [Node(source.op, source.inputs, tuple(views))])
