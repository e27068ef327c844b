"""Products of many rows with f16 or quantised weights, on cooperative matrices."""

from collections.abc import Sequence
from typing import NamedTuple

from crosstie.backends import Node, Refusal, View
from crosstie.backends.dtypes import f16, f32
from crosstie.backends.expr import Expr
from crosstie.backends.generator import Builder, Launch, Planes, Scratch, Target, aligned, ceil_div, render, repackable
from crosstie.backends.ops import Linear, LinearParts
from crosstie.backends.vulkan.matrices import KERNELS

MIN_ROWS = 17
"""Up to 16 rows, the mat-vec is faster."""


class Tiling(NamedTuple):
    """A group's share of the work, for matrices of side 16, and its subgroups `down` the tokens and `across`."""

    tokens: int
    columns: int
    depth: int
    down: int
    across: int
    least_groups: int = 0
    """With fewer groups than this, a smaller tile fills the device better."""

    def scaled(self, side: int) -> "Tiling":
        return self._replace(tokens=self.tokens * side // 16, columns=self.columns * side // 16)

    def groups(self, y: View, products: int) -> int:
        return ceil_div(y.shape[0], self.tokens) * ceil_div(y.shape[1], self.columns // products)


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


def _tiling(side: int, target: Target, x: View, y: View, products: int) -> Tiling:
    return next(
        tiling
        for tiling in (each.scaled(side) for each in TILINGS)
        if (tiling.tokens + tiling.columns) * (2 * tiling.depth + 16) <= target.shared_bytes
        and tiling.down * tiling.across * target.subgroup <= target.threads
        and tiling.columns >= tiling.across * side * products
        and x.shape[1] % tiling.depth == 0
        and tiling.groups(y, products) >= tiling.least_groups
        and (not tiling.least_groups or x.shape[0] > tiling.tokens // 2)
    )


def _products(result: Expr, parts: LinearParts) -> int:
    return sum(index < len(parts.weights) for index in result.reads)


def refuse(side: int, node: Node, target: Target) -> Refusal | None:
    assert isinstance(node.op, Linear)
    parts = node.op.parts(node)
    rows, depth = parts.x.shape
    if node.invariant or rows < MIN_ROWS or depth % 32 or not depth:
        return Refusal("the kernel is for prompts, with rows of a multiple of 32 elements")
    if not all(repackable(weight) or (weight.dtype is f16 and aligned(weight)) for weight in parts.weights):
        return Refusal("the kernel needs whole quantised constants, or f16 rows that start on 16 bytes")
    if any(not 0 < _products(result, parts) <= 2 for result in node.op.results):
        return Refusal("the kernel joins at most two products")
    return None


def build(side: int, node: Node, target: Target) -> Sequence[Launch]:
    assert isinstance(node.op, Linear)
    parts = node.op.parts(node)
    swapped = any(weight.dtype.quantised for weight in parts.weights)
    rounded, first = Scratch().take(parts.x.shape, f16), Builder(target)
    first.read("x", parts.x)
    if parts.norm is not None:
        first.read("norm", parts.norm)
    first.write("rounded", rounded)
    pairs = [(0, 2), (1, 3), (4, 6), (5, 7)] if swapped else [(0, 1), (2, 3), (4, 5), (6, 7)]
    rounding = first.launch("matrix_input", rounded.shape[0], KERNELS, eps=node.op.eps, pairs=pairs, aligned=aligned)
    results = [(result, y) for result, y in zip(node.op.results, node.outputs, strict=True) if y.size]
    return [rounding, *(_product(side, target, parts._replace(x=rounded), *each, swapped) for each in results)]


def _in_quads(view: View) -> bool:
    return aligned(view) and view.shape[1] % 4 == 0


def _product(side: int, target: Target, parts: LinearParts, result: Expr, y: View, swapped: bool) -> Launch:
    tiling = _tiling(side, target, parts.x, y, _products(result, parts))
    builder = Builder(target, tiling.down * tiling.across * target.subgroup)
    builder.read("x", parts.x)
    builder.write("y", y)
    weights: dict[str, View] = {}
    operands: dict[str, View] = {}
    layouts, reads = {}, {}
    for index in result.reads:
        if index < len(parts.weights):
            name = f"w{len(weights)}"
            view = parts.weights[index]
            planes = layouts[name] = Planes(view.dtype, view.shape[1]) if view.dtype.quantised else None
            weights[name] = builder.read(name, planes.view(view) if planes else view)
            reads[index] = f"{name}_product[e]"
        else:
            name = f"a{len(operands)}"
            view = operands[name] = builder.read(name, parts.operands[index - len(parts.weights)])
            element = f"GET({name}, {name}_at + min(column + e, columns - 1) * {view.element_strides[1]})"
            reads[index] = f"{name}_value[e]" if view.dtype is f32 else element
    return builder.launch(
        "matrix_linear",
        tiling.groups(y, len(weights)),
        KERNELS,
        t=tiling,
        side=side,
        lanes=target.subgroup,
        weights=weights,
        layouts=layouts,
        operands=operands,
        epilogue=render(result, reads),
        swapped=swapped,
        in_quads=_in_quads,
        ceil_div=ceil_div,
    )
