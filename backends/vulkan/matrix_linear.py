"""Products of many rows with f16 or quantised weights, on cooperative matrices."""

from collections.abc import Sequence
from typing import NamedTuple

from crosstie.backends.generator import Builder, Launch, Scratch, Target, render
from crosstie.backends.generator.builder import aligned, ceil_div
from crosstie.backends.generator.planes import Planes, repackable
from crosstie.backends.vulkan.matrices import KERNELS
from crosstie.core.capabilities import Refusal
from crosstie.core.dtypes import f16, f32
from crosstie.core.expr import Expr
from crosstie.core.graph import Node, View
from crosstie.core.ops import Linear, LinearParts

MIN_ROWS = 16


class Tiling(NamedTuple):
    """A group's share of the work, for matrices of side 16, and its subgroups `down` the tokens and `across`."""

    tokens: int
    columns: int
    depth: int
    down: int
    across: int
    stages: int

    def shared_bytes(self) -> int:
        return self.stages * (self.tokens + self.columns) * (2 * self.depth + 16)


TILINGS = [
    Tiling(128, 128, 64, 2, 4, 1),
    Tiling(128, 128, 32, 2, 2, 1),
    Tiling(64, 64, 64, 2, 2, 2),
    Tiling(32, 64, 64, 2, 2, 2),
    Tiling(32, 64, 32, 2, 2, 1),
    Tiling(32, 32, 32, 1, 1, 1),
]
"""The fastest first."""


def _tiling(side: int, target: Target, x: View) -> Tiling:
    scaled = [t._replace(tokens=t.tokens * side // 16, columns=t.columns * side // 16) for t in TILINGS]
    possible = [
        tiling
        for tiling in scaled
        if tiling.shared_bytes() <= target.shared_bytes
        and tiling.down * tiling.across * target.subgroup <= target.threads
        and x.shape[1] % tiling.depth == 0
    ]
    return next(tiling for tiling in possible if tiling.tokens < 2 * max(x.shape[0], 2 * side))


def refuse(side: int, node: Node, target: Target) -> Refusal | None:
    assert isinstance(node.op, Linear)
    parts = node.op.parts(node)
    rows, depth = parts.x.shape
    if node.invariant or rows < MIN_ROWS or depth % 32 or not depth:
        return Refusal("the kernel is for prompts, with rows of a multiple of 32 elements")
    if not all(repackable(weight) or (weight.dtype is f16 and aligned(weight)) for weight in parts.weights):
        return Refusal("the kernel needs whole quantised constants, or f16 rows that start on 16 bytes")
    if any(not 0 < sum(i < node.op.products for i in result.reads) <= 2 for result in node.op.results):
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
    tiling = _tiling(side, target, parts.x)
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
        ceil_div(y.shape[0], tiling.tokens) * ceil_div(y.shape[1], tiling.columns // len(weights)),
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
