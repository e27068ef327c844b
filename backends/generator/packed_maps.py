"""Large maps and copies on a GPU: in packs, in the order of the result's memory, and in tiles if transposed."""

import math
from collections.abc import Sequence
from typing import Any

from crosstie.backends import Node, Refusal, View, ceil_div, merge_axes, power_of_two
from crosstie.backends.dtypes import boolean, u8, u16, u32
from crosstie.backends.expr import Expr, arg
from crosstie.backends.generator.builder import Builder, Launch, Variant
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.expressions import converted, render
from crosstie.backends.generator.packs import FEWEST_CELLS, Packed, pack_size, resident_threads, stride, walk
from crosstie.backends.ops import Map

_CELLS_OF_A_THREAD = 8
_PACKS_OF_A_THREAD = 2
_TILE_CELLS_OF_A_THREAD = 16
_SHORTEST_SIDE = 8
_BITS = {1: u8, 2: u16}


def in_memory_order(views: dict[str, View]) -> dict[str, View]:
    """With as few axes as can be, and the closest cells of `y` innermost."""
    y = views["y"]
    every = [view.strides for view in views.values()]
    order = sorted(range(len(y.shape)), key=lambda axis: -abs(y.strides[axis]))
    lengths, strides = merge_axes(*(tuple(of[a] for a in order) for of in (y.shape, *every)))
    pairs = zip(views.items(), strides, strict=True)
    return {name: view._replace(shape=lengths or (1,), strides=own or (0,)) for (name, view), own in pairs}


def _closest_axis(view: View) -> int:
    """The axis along which its cells lie closest, if a tile of that and the last would pay. Otherwise the last."""
    last = len(view.shape) - 1
    axis = min(reversed(range(last + 1)), key=lambda axis: abs(view.strides[axis]) or math.inf)
    pays = (
        view.strides[last] and min(view.shape[axis], view.shape[last]) >= _SHORTEST_SIDE and view.dtype is not boolean
    )
    return axis if pays else last


def mapped_in_packs(target: Target, formula: Expr, operands: Sequence[View], result: View) -> Launch:
    k = Builder(target)
    views = {f"x{i}": k.read(f"x{i}", operands[i]) for i in formula.reads} | {"y": k.write("y", result)}
    views = in_memory_order(views)
    shape = views["y"].shape
    crossing = {name: axis for name, view in views.items() if (axis := _closest_axis(view)) < len(shape) - 1}
    if crossing:
        axis = crossing[max(crossing, key=lambda name: views[name].span[1] - views[name].span[0])]
        return _in_tiles(k, formula, views, axis, [name for name in crossing if crossing[name] == axis])
    size = pack_size([*views.values()], -1)
    count = result.size // size
    cells = _CELLS_OF_A_THREAD if len(formula.reads) <= 2 else _CELLS_OF_A_THREAD // 2
    packs = max(cells // size, _PACKS_OF_A_THREAD) if count > resident_threads(target) else 1
    *inputs, output = (Packed.along(k, name, view, -1, size) for name, view in views.items())
    offsets = walk(k, "pack", shape, {f"{name}_at": view.element_strides for name, view in views.items()}, size)
    context: dict[str, Any] = {
        "inputs": inputs,
        "output": output,
        "offsets": offsets,
        "compute": _computed(k, formula, inputs, output),
    }
    return k.launch("map_packs", ceil_div(count, k.threads * packs), count=count, packs=packs, **context)


def _computed(k: Builder, formula: Expr, inputs: Sequence[Packed], output: Packed) -> str:
    reads = {i: each.cell() for i, each in zip(formula.reads, inputs, strict=True)}
    statements, value = render(formula, reads, parameter=k.number)
    return f"{statements}\n{output.cell()} = {converted(value, formula.dtype, output.view.dtype)};"


def _in_tiles(k: Builder, formula: Expr, views: dict[str, View], axis: int, crossing: list[str]) -> Launch:
    """A tile is `height` cells along `axis` by `width` along the last."""
    shape, cells = views["y"].shape, k.threads * _TILE_CELLS_OF_A_THREAD

    def fitting(cells: int) -> list[str]:
        """Rows are padded by a cell, which is at most one part in `_SHORTEST_SIDE`."""
        each = max(views[name].dtype.compute.itemsize for name in crossing) * (cells + cells // _SHORTEST_SIDE)
        return crossing[: k.target.shared_bytes // each]

    cells = cells if fitting(cells) == crossing and math.prod(shape) > cells * 4 * k.target.units else cells // 2
    crossing = fitting(cells)
    height = min(power_of_two(shape[axis]), cells // min(power_of_two(shape[-1]), power_of_two(math.isqrt(cells))))
    width = cells // height
    size = pack_size([view for name, view in views.items() if name not in crossing], -1)
    staged = [Packed.along(k, n, views[n], axis, pack_size([views[n]], axis)) for n in crossing]
    *inputs, output = (Packed.along(k, name, view, -1, size) for name, view in views.items())
    others = [place for place in range(len(shape) - 1) if place != axis]
    tiles = (ceil_div(shape[axis], height), ceil_div(shape[-1], width))
    lengths = (*(shape[a] for a in others), *tiles)
    origins = {f"{name}_tile": (*(v.element_strides[a] for a in others), 0, 0) for name, v in views.items()}
    origins |= {"top": (*[0] * len(others), height, 0), "left": (*[0] * len(others), 0, width)}
    steps = {name: [stride(k, view.element_strides[a]) for a in (axis, -1)] for name, view in views.items()}
    return k.launch(
        "map_tiles",
        math.prod(lengths),
        origins=walk(k, "tile", lengths, origins),
        sizes=(shape[axis], shape[-1], height, width),
        steps=steps,
        staged=staged,
        inputs=inputs,
        output=output,
        compute=_computed(k, formula, inputs, output),
    )


def _as_words(view: View) -> View:
    """Its bits, in a type that every dialect has."""
    view = view.raw
    if view.dtype.itemsize == 8:
        return view._replace(dtype=u32, shape=(*view.shape, 2), strides=(*view.strides, 4))
    return view._replace(dtype=_BITS.get(view.dtype.itemsize, u32))


def copied_in_packs(target: Target, source: View, result: View) -> Launch:
    source, result = _as_words(source), _as_words(result)
    return mapped_in_packs(target, arg(0, source.dtype), [source], result)


def refuse_small(node: Node, target: Target) -> Refusal | None:
    return None if node.outputs[0].size >= FEWEST_CELLS else Refusal(f"it takes at least {FEWEST_CELLS:,} cells")


def _map(node: Node, target: Target) -> list[Launch]:
    assert isinstance(node.op, Map)
    return [mapped_in_packs(target, node.op.expr, node.inputs, node.outputs[0])]


VARIANTS = [Variant("packed", Map, refuse_small, _map, every_type=True)]
