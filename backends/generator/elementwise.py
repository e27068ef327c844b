"""Kernels that give each element a thread: maps, gathers, scatters and the decoding of weights."""

import math
from collections.abc import Sequence
from typing import Any

from crosstie.backends import FORMATS, Node, Shape, View, ceil_div, merge_axes
from crosstie.backends.dtypes import DType
from crosstie.backends.expr import Expr
from crosstie.backends.generator.builder import Builder, Launch, generic
from crosstie.backends.generator.cuts import cycles_along, items_per_group
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.expressions import Rendered, converted, render
from crosstie.backends.ops import Dequantize, Embed, Gather, Map, Scatter

_ELEMENTS_PER_CALL = 1 << 14
_TILE, _TILE_WIDTH = 1 << 12, 32
_LONG_LINE = 128
_MOVES = {1: "u8", 2: "u16", 4: "u32", 8: "u32x2", 16: "u32x4"}


def each(k: Builder, body: str, shape: Shape, masks: bool = False, /, **strides: Shape) -> Launch:
    """Run `body` for each element of `shape`. Each keyword names an offset that moves by those strides.

    With `masks`, the body is long enough that C had better end a short line with a masked vector.
    """
    if k.target.dialect.grouped:
        count = math.prod(shape)
        return k.launch("each", ceil_div(count, k.threads), body=body, shape=shape, strides=strides, count=count)
    lengths, merged = merge_axes(shape, *strides.values())
    axes = [(1, *[0] * len(strides))] * (2 - len(lengths)) + list(zip(lengths, *merged, strict=True))
    inner = axes.pop(min(reversed(range(len(axes))), key=lambda axis: cycles_along(axes[axis][0], axes[axis][1:], 10)))
    # Where an operand is strided along the inner axis, a tile's other axis is the one along which it is not.
    strided = [place for place, step in enumerate(inner) if place and abs(step) > 1]
    second = axes.pop(min(reversed(range(len(axes))), key=lambda axis: sum(abs(axes[axis][i]) for i in strided)))
    crosses = any(0 < abs(second[place]) < abs(inner[place]) for place in strided)
    width = min(inner[0], max(_TILE_WIDTH, _TILE // second[0]) if crosses else _ELEMENTS_PER_CALL)
    height = min(second[0], (_TILE if crosses else _ELEMENTS_PER_CALL) // width)
    tiles = math.prod(axis[0] for axis in axes) * ceil_div(inner[0], width) * ceil_div(second[0], height)
    batch = items_per_group(k, 1, width * height)
    context: dict[str, Any] = {
        "hint": "" if crosses else "SHORT_VECTORS" if masks and width < _LONG_LINE and not strided else "VECTORS",
        "sizes": (second[0], inner[0], height, width),
        "shape": tuple(axis[0] for axis in axes),
        "outer": {f"{name}_tile": tuple(axis[i] for axis in axes) for i, name in enumerate(strides, 1)},
        "steps": {name: (second[i], inner[i]) for i, name in enumerate(strides, 1)},
    }
    return k.launch("each_tile", ceil_div(tiles, batch), body=body, tiles=tiles, batch=batch, **context)


def decode(name: str, dtype: DType, element: str) -> Rendered:
    """One weight of the block that starts at byte `block_at` of an argument."""
    return render(FORMATS[dtype].weight, [element], byte=lambda offset: f"GET({name}, block_at + {offset})")


def in_vectors(views: tuple[View, ...], leading: int = 0) -> tuple[Shape, list[Shape]] | None:
    """The shape past the `leading` axes, and every stride, in units of 16 bytes. None where the views forbid that."""
    itemsize = views[0].dtype.itemsize
    shape, inner = merge_axes(views[0].shape[leading:], *(view.strides[leading:] for view in views))
    if not shape or any(steps[-1] != itemsize for steps in inner):
        return None
    outer = [(*view.strides[:leading], *steps[:-1]) for view, steps in zip(views, inner, strict=True)]
    sizes = (shape[-1] * itemsize, *(view.offset for view in views), *(step for steps in outer for step in steps))
    if any(size % 16 for size in sizes):
        return None
    return (*shape[:-1], shape[-1] * itemsize // 16), [(*(step // 16 for step in steps), 1) for steps in outer]


def move(nbytes: int, source_at: str = "source_at", target_at: str = "target_at") -> str:
    return f"STORE_{_MOVES[nbytes]}(target, {target_at}, LOAD_{_MOVES[nbytes]}(source, {source_at}));"


def mapped(target: Target, formula: Expr, operands: Sequence[View], result: View) -> Launch:
    k = Builder(target)
    strides = {f"x{i}_at": k.read(f"x{i}", operands[i]).element_strides for i in formula.reads}
    statements, value = render(formula, {i: f"GET(x{i}, x{i}_at)" for i in formula.reads}, parameter=k.number)
    body = f"{statements}\nSET(y, y_at, {converted(value, formula.dtype, result.dtype)});"
    return each(k, body, result.shape, **strides, y_at=k.write("y", result).element_strides)


def _map(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.op, Map)
    return [mapped(target, node.op.expr, node.inputs, node.outputs[0])]


def _indexed(node: Node, target: Target) -> list[Launch]:
    k, gathers = Builder(target), isinstance(node.op, Gather)
    source, ids = k.read("source", node.inputs[0].raw), k.read("ids", node.inputs[1])
    result = k.write("target", node.outputs[0].raw)
    vectors = in_vectors((source, result), leading=1) if source.dtype is result.dtype else None
    row, (source_steps, target_steps) = vectors or (source.shape[1:], [source.element_strides, result.element_strides])
    last = k.number(min((source if gathers else result).shape[0], 2**31) - 1)
    if gathers:
        body = f"source_at += clamp(GET(ids, ids_at), 0, {last}) * {k.number(source_steps[0])};\n"
        source_steps = (0, *source_steps[1:])
    else:
        body = f"int id = GET(ids, ids_at);\nif (id >= 0 && id <= {last}) "
        target_at = f"target_at + id * {k.number(target_steps[0])}"
        target_steps = (0, *target_steps[1:])
    if source.dtype is not result.dtype:
        body += f"SET(target, {target_at}, {converted('GET(source, source_at)', source.dtype.compute, result.dtype)});"
    else:
        body += move(16 if vectors else source.dtype.itemsize, target_at="target_at" if gathers else target_at)
    ids_steps = (*ids.element_strides, *[0] * len(row))
    return [each(k, body, (ids.size, *row), source_at=source_steps, target_at=target_steps, ids_at=ids_steps)]


def _decoded(node: Node, target: Target) -> list[Launch]:
    k = Builder(target)
    table, result = k.read("table", node.inputs[0]), k.write("y", node.outputs[0])
    dtype, (*rows, step), body = table.dtype, table.raw.element_strides, ""
    shape, still = (*result.shape[:-1], result.shape[-1] // dtype.block, dtype.block), [0] * len(rows)
    strides = {"y_at": (*result.element_strides[:-1], *(result.element_strides[-1] * n for n in (dtype.block, 1)))}
    if isinstance(node.op, Embed):
        strides["ids_at"] = (*k.read("ids", node.inputs[1]).element_strides, 0, 0)
        body = f"block_at += clamp(GET(ids, ids_at), 0, {k.number(table.shape[0] - 1)}) * {k.number(rows[0])};\n"
        rows = still
    strides["block_at"] = (*rows, dtype.itemsize if dtype.quantised else step, 0)
    statements, value = "", "GET(table, block_at)"
    if dtype.quantised:
        strides["within"] = (*still, 0, 1)
        statements, value = decode("table", dtype, "I32(within)")
    return [each(k, f"{body}{statements}\nSET(y, y_at, {value});", shape, **strides)]


VARIANTS = [
    generic(Map, _map, every_type=True),
    generic((Gather, Scatter), _indexed, every_type=True),
    generic((Embed, Dequantize), _decoded),
]
