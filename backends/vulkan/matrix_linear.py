"""Products of many rows with f16 or quantised weights, on cooperative matrices."""

from collections.abc import Sequence
from typing import NamedTuple

from crosstie.backends import Node, Refusal, View
from crosstie.backends.dtypes import f16, f32
from crosstie.backends.expr import Expr, arg
from crosstie.backends.generator import (
    Builder,
    Launch,
    MatrixUnit,
    Planes,
    Scratch,
    Target,
    aligned,
    ceil_div,
    group_by_expert,
    refuse_grouping,
    render,
    repackable,
)
from crosstie.backends.ops import Linear, LinearParts
from crosstie.backends.vulkan.matrices import KERNELS

MIN_ROWS = 17
"""Up to 16 rows, the mat-vec is faster."""
_ROWS_FOR_AN_EXPERT = 12
"""With fewer on average, most of each tile would be empty."""


class Tiling(NamedTuple):
    """A group's share of the work, for tiles of 16 by 16, and its subgroups `down` the tokens and `across`."""

    tokens: int
    columns: int
    depth: int
    down: int
    across: int
    least_groups: int = 0
    """With fewer groups than this, a smaller tile fills the device better."""

    def scaled(self, tile: MatrixUnit) -> "Tiling":
        return self._replace(tokens=self.tokens * tile.rows // 16, columns=self.columns * tile.columns // 16)

    def groups(self, rows: int, columns: int, products: int) -> int:
        return ceil_div(rows, self.tokens) * ceil_div(columns, self.columns // products)


# In the order of their speed on an H100. A deep step in one stage beat a shallow one in two.
TILINGS = [
    Tiling(128, 128, 64, 2, 2, least_groups=512),
    Tiling(128, 128, 64, 2, 4, least_groups=96),
    Tiling(64, 64, 128, 2, 4),
    Tiling(64, 64, 128, 4, 2),
    Tiling(64, 64, 64, 4, 2),
    Tiling(64, 64, 32, 2, 2),
    Tiling(32, 32, 32, 1, 1),
]


def _tiling(tile: MatrixUnit, target: Target, x: View, y: View, products: int, tilings: Sequence[Tiling]) -> Tiling:
    return next(
        tiling
        for tiling in (each.scaled(tile) for each in tilings)
        if (tiling.tokens + tiling.columns) * (2 * tiling.depth + 16) <= target.shared_bytes
        and tiling.down * tiling.across * target.subgroup <= target.threads
        and tiling.columns >= tiling.across * tile.columns * products
        and x.shape[1] % tiling.depth == 0
        and tiling.groups(y.shape[0], y.shape[1], products) >= tiling.least_groups
        and (not tiling.least_groups or x.shape[0] > tiling.tokens // 2)
    )


def _products(result: Expr, parts: LinearParts) -> int:
    return sum(index < len(parts.weights) for index in result.reads)


def _refuse_operands(node: Node, rows: int, weights: Sequence[View]) -> Refusal | None:
    depth = node.inputs[0].shape[-1]
    if node.invariant or rows < MIN_ROWS or depth % 32 or not depth:
        return Refusal("the kernel is for prompts, with rows of a multiple of 32 elements")
    if not all(repackable(weight) or (weight.dtype is f16 and aligned(weight)) for weight in weights):
        return Refusal("the kernel needs whole quantised constants, or f16 rows that start on 16 bytes")
    return None


def refuse(tile: MatrixUnit, node: Node, target: Target) -> Refusal | None:
    assert isinstance(node.op, Linear)
    parts = node.op.parts(node)
    if refusal := _refuse_operands(node, parts.x.shape[0], parts.weights):
        return refusal
    if any(not 0 < _products(result, parts) <= 2 for result in node.op.results):
        return Refusal("the kernel joins at most two products")
    return None


def build(tile: MatrixUnit, node: Node, target: Target) -> Sequence[Launch]:
    assert isinstance(node.op, Linear)
    parts = node.op.parts(node)
    swapped = any(weight.dtype.quantised for weight in parts.weights)
    rounded = Scratch().take(parts.x.shape, f16)
    launches = [_rounding(target, parts, node.op.eps, rounded, swapped)]
    for result, y in zip(node.op.results, node.outputs, strict=True):
        if y.size:
            tiling = _tiling(tile, target, rounded, y, _products(result, parts), TILINGS)
            builder = Builder(target, tiling.down * tiling.across * target.subgroup)
            launches.append(_product(tile, builder, tiling, parts._replace(x=rounded), result, y, swapped))
    return launches


def _as_matrices(node: Node) -> tuple[View | None, View | None]:
    """The distinct rows of an `ExpertLinear`'s x, and the rows of its result."""
    x, y = node.inputs[0], node.outputs[0]
    x = x._replace(shape=(x.shape[0], 1, x.shape[2])) if x.strides[1] == 0 else x
    return x.reshaped((x.shape[0] * x.shape[1], x.shape[2])), y.reshaped((y.shape[0] * y.shape[1], y.shape[2]))


def refuse_experts(tile: MatrixUnit, node: Node, target: Target) -> Refusal | None:
    _, weights, ids = node.inputs
    if None in _as_matrices(node) or not weights.contiguous or not node.outputs[0].size:
        return Refusal("the kernel needs evenly spaced rows, and experts in one block")
    return refuse_grouping(node, target, _ROWS_FOR_AN_EXPERT) or _refuse_operands(node, ids.size, [weights])


def build_experts(tile: MatrixUnit, node: Node, target: Target) -> Sequence[Launch]:
    (x, y), (_, weights, ids), scratch = _as_matrices(node), node.inputs, Scratch()
    assert x and y
    parts, swapped = LinearParts(x, None, (weights,), ()), weights.dtype.quantised
    rounded = scratch.take(x.shape, f16)
    tiling = _tiling(tile, target, x, y, 1, [each for each in TILINGS if not each.least_groups])
    order, sorting = group_by_expert(node, target, tiling.tokens, scratch)
    builder = Builder(target, tiling.down * tiling.across * target.subgroup)
    builder.read("order", order)
    builder.read("ids", ids)
    context = {"experts": weights.shape[0], "uses": y.shape[0] // x.shape[0]}
    product = _product(tile, builder, tiling, parts._replace(x=rounded), arg(0), y, swapped, order.size, **context)
    return [_rounding(target, parts, None, rounded, swapped), *sorting, product]


def _rounding(target: Target, parts: LinearParts, eps: float | None, rounded: View, swapped: bool) -> Launch:
    builder = Builder(target)
    builder.read("x", parts.x)
    if parts.norm is not None:
        builder.read("norm", parts.norm)
    builder.write("rounded", rounded)
    pairs = [(0, 2), (1, 3), (4, 6), (5, 7)] if swapped else [(0, 1), (2, 3), (4, 5), (6, 7)]
    return builder.launch("matrix_input", rounded.shape[0], KERNELS, eps=eps, pairs=pairs, aligned=aligned)


def _in_quads(view: View) -> bool:
    return aligned(view) and view.shape[1] % 4 == 0


def _product(
    tile: MatrixUnit,
    builder: Builder,
    tiling: Tiling,
    parts: LinearParts,
    result: Expr,
    y: View,
    swapped: bool,
    listed: int = 0,
    **context: int,
) -> Launch:
    """For experts, the tiles cover the `listed` rows of the builder's `order`."""
    rows = listed or y.shape[0]
    builder.read("x", parts.x)
    builder.write("y", y)
    weights: dict[str, View] = {}
    operands: dict[str, View] = {}
    layouts, reads = {}, {}
    for index in result.reads:
        if index < len(parts.weights):
            name = f"w{len(weights)}"
            view = parts.weights[index]
            planes = layouts[name] = Planes(view.dtype, view.shape[-1]) if view.dtype.quantised else None
            matrix = planes.view(view) if planes else view.reshaped((view.size // view.shape[-1], view.shape[-1]))
            weights[name] = builder.read(name, matrix or view)
            reads[index] = f"{name}_product[e]"
        else:
            name = f"a{len(operands)}"
            view = operands[name] = builder.read(name, parts.operands[index - len(parts.weights)])
            element = f"GET({name}, {name}_at + min(column + e, columns - 1) * {view.element_strides[1]})"
            reads[index] = f"{name}_value[e]" if view.dtype is f32 else element
    return builder.launch(
        "matrix_linear",
        tiling.groups(rows, y.shape[1], len(weights)),
        KERNELS,
        t=tiling,
        tile=tile,
        rows=rows,
        lanes=builder.target.subgroup,
        weights=weights,
        layouts=layouts,
        operands=operands,
        epilogue=render(result, reads),
        swapped=swapped,
        in_quads=_in_quads,
        ceil_div=ceil_div,
        **context,
    )
