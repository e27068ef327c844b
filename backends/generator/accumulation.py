"""`Accumulate` in C, where one thread can take the ids in order. A GPU uses its decomposition."""

from crosstie.backends import Node, Refusal, ceil_div
from crosstie.backends.expr import apply, arg
from crosstie.backends.generator.builder import Builder, Launch, Variant
from crosstie.backends.generator.copies import copy
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.expressions import render
from crosstie.backends.ops import Accumulate

_COLUMNS = 256
"""That one group combines."""
_MOST_FLOAT_TERMS = 2**16
"""A longer running sum would lose the digits that the decomposition's pairwise sums keep."""


def _refuse(node: Node, target: Target) -> Refusal | None:
    assert isinstance(node.op, Accumulate)
    if target.dialect.grouped:
        return Refusal("threads cannot combine into one row in a fixed order")
    if node.op.kind == "add" and node.outputs[0].dtype.floating and node.inputs[1].size > _MOST_FLOAT_TERMS:
        return Refusal("so long a sum is more exact in pairs")
    return None


def _accumulate(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.op, Accumulate)
    (base, ids, values, result), k = node.views, Builder(target)
    k.read("ids", ids)
    k.read("values", values)
    k.write("y", result)
    formula = apply(node.op.kind, arg(0, result.dtype), arg(1, result.dtype))
    combined = render(formula, ["GET(y, y_at)", "GET(values, values_at)"])
    groups = ceil_div(result.shape[1], _COLUMNS)
    return [copy(target, base, result), k.launch("accumulate", groups, columns=_COLUMNS, combined=combined)]


VARIANTS = [Variant("in_order", Accumulate, _refuse, _accumulate, every_type=True)]
