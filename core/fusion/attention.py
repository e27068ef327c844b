"""The rule that recognises attention where it is spelled out."""

from crosstie.core.contract.rules import Proposal, Replace, Surroundings, rule
from crosstie.core.fusion.formulas import example, formula_of, read_only_by
from crosstie.core.fusion.spaces import in_shape, tidied
from crosstie.core.graph import Node, View, merge_axes, views
from crosstie.core.graph.dtypes import f32
from crosstie.core.graph.expr import Expr
from crosstie.core.ops import Attention, Map, Matmul, Softmax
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


@rule(
    Softmax,
    example=example(
        lambda q, k, v, mask: softmax(q @ k.mT / 4 + mask) @ v, (2, 20, 16), (2, 35, 16), (2, 35, 8), (20, 35)
    ),
)
def spelled_attention(node: Node, graph: Surroundings) -> Proposal:
    """softmax(q @ k.mT * scale + mask) @ v, in f32: for narrower types a device may round more than a product does."""
    (weights,), readers = node.outputs, graph.readers(node.outputs[0])
    if node.invariant or len(readers) != 1 or not isinstance(readers[0].op, Matmul):
        return None
    mixing, found = readers[0], _scores(node, graph)
    if found is None or _maker(mixing.inputs[0], mixing, graph) is not node:
        return None
    (product, *_), scale, masks = found
    rank = len(weights.shape)
    keys = views.permuted(product.inputs[1], [*range(rank - 2), -1, -2])
    operands = [product.inputs[0], keys, mixing.inputs[1], *masks, mixing.outputs[0]]
    batch = merge_axes(weights.shape[:-2], *(view.strides[:-2] for view in operands))[0]
    checked = (*operands, *product.outputs)
    if len(batch) > 2 or any(view.dtype is not f32 or not view.size for view in checked):
        return None
    *inputs, output = (
        each for view in operands for each in in_shape([view], (1, 1, *batch)[-2:] + view.shape[-2:]) or ()
    )
    return Replace([*found[0], node, mixing], [Node(Attention(scale, False), tuple(inputs), (output,))])
