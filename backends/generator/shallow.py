"""A `Contract` with many outputs and a short depth, such as a depthwise convolution, whose tiles would be empty."""

import math

from crosstie.backends import Node, Refusal, ceil_div, merge_axes
from crosstie.backends.dtypes import f32
from crosstie.backends.generator import packs, sheets
from crosstie.backends.generator.builder import Builder, Launch, Variant
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.expressions import Rendered, converted, render
from crosstie.backends.generator.packed_maps import in_memory_order, refuse_small
from crosstie.backends.ops import Contract

_DEEPEST = 64


def _refuse(node: Node, target: Target) -> Refusal | None:
    op, (a, _, _) = Contract.of(node)
    if target.software or node.invariant:
        return Refusal("it is for a GPU, and for rows that need not keep their bits")
    if a.dtype.compute is not f32 or not 0 < math.prod(a.shape[len(a.shape) - op.depth :]) <= _DEEPEST:
        return Refusal(f"it sums from 1 to {_DEEPEST} products, in f32")
    return refuse_small(node, target)


def _build(node: Node, target: Target) -> list[Launch]:
    (op, (a, b, operands)), (y,), k = Contract.of(node), node.outputs, Builder(target)
    formula, depth, along = op.epilogue(f32), a.shape[len(a.shape) - op.depth :], {}
    views = {f"a{i}": k.read(f"a{i}", operands[i]) for i in formula.reads if i >= 0} | {"y": k.write("y", y)}
    for side, (name, view) in enumerate((("x", a), ("w", b))):
        views[name] = op.over_output(k.read(name, view), side, y.shape)
        lengths, (strides,) = merge_axes(depth, view.element_strides[len(view.shape) - op.depth :])
        along[name] = sheets.walk(k, lengths, strides, often=True)
    views = in_memory_order(views)
    offsets = packs.walk(k, "place", views["y"].shape, {f"{n}_at": view.element_strides for n, view in views.items()})
    statements, value = render(formula, {i: f"GET(a{i}, a{i}_at)" if i >= 0 else "sum" for i in formula.reads})
    epilogue, groups = Rendered(statements, converted(value, formula.dtype, y.dtype)), ceil_div(y.size, k.threads)
    return [k.launch("shallow", groups, offsets=offsets, depth=math.prod(depth), along=along, epilogue=epilogue)]


VARIANTS = [Variant("shallow", Contract, _refuse, _build)]
