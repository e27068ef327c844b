"""Rules that join elementwise work, and that spare copies."""

import itertools

from crosstie.core import arrays as fn
from crosstie.core.contract.rules import Proposal, Replace, Surroundings, rule
from crosstie.core.fusion.formulas import example, formula_of, inlined, read_only_by
from crosstie.core.fusion.spaces import arranged, in_shape
from crosstie.core.graph import Node
from crosstie.core.ops import Copy, Map
from crosstie.core.tracing.tensor import Tensor


def _joined(source: Node, node: Node) -> Node | None:
    """In the reader's axes where that can be, and otherwise in the source's."""
    views, made = list(node.views), source.outputs[0]
    found = inlined(source, views[:-1], [formula_of(node)])
    if found is None:
        read = next(view for view in node.inputs if view.storage is made.storage)
        views = arranged(views, read, made) or []
        found = inlined(source, views[:-1], [formula_of(node)]) if views else None
    if found is None:
        return None
    outputs = in_shape(views[-1:], tuple(itertools.chain(*found.splits))) or ()
    copies = isinstance(source.op, Copy) and isinstance(node.op, Copy)
    return Node(Copy() if copies else Map(found.formulas[0]), tuple(found.operands), tuple(outputs))


@rule((Map, Copy), example=example(lambda a, b: fn.silu(a + b).T[1:] * b[1:, None] - 1, (4, 96), (96,)))
def fuse_maps(node: Node, graph: Surroundings) -> Proposal:
    """Also through views: a permutation, a slice or a reshaping."""
    if isinstance(node.op, Copy) and node.inputs[0].whole:
        return None  # `write_in_place` does that, for every op.
    proposals = []
    for view in node.inputs:
        source = graph.producer(view)
        alone = source and isinstance(source.op, Map | Copy) and read_only_by([node], view, graph)
        if source and alone and (fused := _joined(source, node)):
            proposals.append(Replace([source, node], [fused]))
    return proposals


def _write_columns(x: Tensor, cache: Tensor) -> None:
    cache[:, 2:6] = x * 2


@rule(Copy, example=example(_write_columns, (4, 4), (4, 8)))
def write_in_place(node: Node, graph: Surroundings) -> Proposal:
    (value,), (target,) = node.inputs, node.outputs
    source = graph.producer(value)
    if source is None or source.op.keeps_output or not value.whole or not read_only_by([node], value, graph):
        return None
    outputs = [target.reshaped(out.shape) if out.storage is value.storage else out for out in source.outputs]
    if None in outputs or any(out.storage is value.storage and out.dtype is not value.dtype for out in source.outputs):
        return None
    return Replace([source, node], [Node(source.op, source.inputs, tuple(out for out in outputs if out))])
