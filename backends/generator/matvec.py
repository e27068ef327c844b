"""Products of a few rows with weights that are read once: every result of a fused `Linear` in one launch.

Against quantised weights the activations are rounded to int8, in units of 32. Against floats they stay as they are.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from crosstie.backends import Node, Refusal, View, ceil_div, power_of_two
from crosstie.backends.dtypes import Q8_0, DType, f32, i32, u8
from crosstie.backends.expr import Expr
from crosstie.backends.generator.builder import Builder, Launch, Scratch, Variant, aligned
from crosstie.backends.generator.copies import copy
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.expressions import TYPES, Rendered, render
from crosstie.backends.generator.glsl import Glsl
from crosstie.backends.generator.grouping import group_by_expert, refuse_grouping
from crosstie.backends.generator.planes import PLANES, UNIT, Planes, repack, repackable
from crosstie.backends.ops import ExpertLinear, Linear, LinearParts

_MOST_REPACKED_BYTES = 128 << 20
_GROUPED_ROWS = 4


@dataclass(frozen=True)
class Tuning:
    """Launch shapes. None of them changes a bit of any result."""

    inline_depth: int = 8192
    """Up to this depth, or more in a large group, each group stages a single row for itself, which saves a launch."""
    large_depth: int = 1024
    """From this depth, a single row may get large groups."""
    groups_per_unit: int = 4
    loads: int = 4
    """The 16-byte loads of weights that a thread has in flight, for one row of x."""
    large_steps: int = 2
    """The most steps that those loads cover in a large group, in GLSL. More were slower there."""
    lines: int = 1
    """The rows of weights that a run reads together, for one row of x."""
    shared_loads: int = 8
    shared_lines: int = 4
    rows: int = 5
    """The most rows of x in a tile, which share those loads and lines."""


TUNING = Tuning()


class Tile(NamedTuple):
    rows: int
    lanes: int
    spread: int
    inline: bool
    once: bool


class Section(NamedTuple):
    """One result. Its weights are grouped by how many of them a lane takes in a step."""

    families: dict[int, dict[str, Planes | View]]
    operands: str
    """Statements that read what the epilogue needs besides the products."""
    epilogue: Rendered
    output: str
    output_at: str
    width: int
    columns: int
    rounds: int
    first_block: int
    last_block: int
    lanes: int
    most_ahead: int
    leads: bool
    """Whether it asks for each pass's weights a pass early."""

    def ahead(self, count: int) -> int:
        """How many steps' weights to load before using the first, such that the passes come out even."""
        steps = ceil_div(count, self.lanes)
        return ceil_div(steps, ceil_div(steps, self.most_ahead))


def parts_of(node: Node) -> tuple[LinearParts, Linear]:
    if isinstance(node.op, Linear):
        return node.op.parts(node), node.op
    return LinearParts(node.inputs[0], None, (node.inputs[1],), ()), Linear()


def refuse_operands(node: Node, target: Target) -> Refusal | None:
    """What a tuned product asks of its operands, if it reads x where that lies."""
    (x, norm, _, _), _ = parts_of(node)
    if not aligned(x) or not aligned(norm or x):
        return Refusal("its rows are not aligned runs of memory")
    return _refuse(node, target)


def _refuse(node: Node, target: Target) -> Refusal | None:
    """Nothing here may depend on the rows of x, or a row's kernel, and so its bits, would."""
    (x, _, weights, _), _ = parts_of(node)
    if not x.shape[-1] or x.shape[-1] % UNIT or not all(view.size for view in node.outputs):
        return Refusal(f"its rows are not a multiple of {UNIT} long")
    if not all(view.dtype.quantised or aligned(view) for view in weights):
        return Refusal("the rows of its weights are not aligned runs of memory")
    loose = [view for view in weights if view.dtype.quantised and not repackable(view)]
    if sum(view.nbytes for view in loose) > _MOST_REPACKED_BYTES:
        return Refusal("its weights are not constants, and are too large to repack for each use")
    if len(weights[0].shape) == 3 and (loose or not weights[0].contiguous):
        return Refusal("its experts are not one block of floats or a whole constant")
    if len(node.views) + 3 > target.dialect.max_arguments:
        return Refusal(f"a kernel takes at most {target.dialect.max_arguments} arrays")
    return None


def _refuse_grouped(node: Node, target: Target) -> Refusal | None:
    """A row has the same bits in any tile, so the choice between this and the plain mat-vec may follow the rows."""
    return refuse_grouping(node, target, _GROUPED_ROWS) or _refuse(node, target)


def readable(target: Target, weights: Sequence[View], scratch: Scratch) -> tuple[list[View], list[Launch]]:
    """Each weight as a matrix of floats or of repacked bytes, and the launches that repack those that are not yet."""
    views, launches = [], []
    for view in weights:
        if not view.dtype.quantised:
            views.append(view.reshaped((math.prod(view.shape[:-1]), view.shape[-1])) or view)
        elif view.storage.layout == PLANES:
            views.append(Planes(view.dtype, view.shape[-1]).view(view))
        else:
            views.append(scratch.take((view.shape[0], Planes(view.dtype, view.shape[1]).pitch), u8))
            launches.append(repack(target, view, views[-1]))
    return views, launches


def _operands(k: Builder, result: Expr, parts: LinearParts) -> dict[int, str]:
    """Those that a result uses, by their number, each as its element at `row` and `place`."""
    used = [(i, view) for i, view in enumerate(parts.operands) if len(parts.weights) + i in result.reads]
    return {i: f"GET(a{i}, {element_at(k, view)})" for i, view in used}


def _rendered(result: Expr, parts: LinearParts, operands: Mapping[int, str]) -> Rendered:
    products = [f"w{i}_product" for i in range(len(parts.weights))]
    return render(result, products + [operands.get(i, "") for i in range(len(parts.operands))])


def epilogue(k: Builder, result: Expr, parts: LinearParts) -> Rendered:
    """A result at `row` and `place`, from the variables w0_product, w1_product... and the arguments a0, a1..."""
    return _rendered(result, parts, _operands(k, result, parts))


def element_at(k: Builder, view: View) -> str:
    row_step, step = view.element_strides
    return f"row * {k.number(row_step)} + place * {k.number(step)}"


def _builder(node: Node, target: Target) -> Builder:
    """Every group stages its row, so with columns enough, one large group for each multiprocessor is best."""
    (x, _, weights, _), _ = parts_of(node)
    k, columns = Builder(target), sum(y.size for y in node.outputs)
    if isinstance(node.op, Linear) and x.shape[0] == 1:
        enough = x.shape[1] >= TUNING.large_depth and 8 * columns >= 7 * target.units * target.large_group // 32
        if target.large_group and enough and all(view.dtype.quantised for view in weights):
            # A gate and its partner ran faster in two groups of half the size.
            gated = isinstance(target.dialect, Glsl) and len(weights) == 2 and len(node.outputs) == 1
            k.threads = max(target.large_group // 2, k.threads) if gated else target.large_group
    return k


def _tile(k: Builder, node: Node, rows: int, depth: int, grouped: bool) -> Tile:
    target, alone = k.target, isinstance(node.op, ExpertLinear) and not grouped
    spread = _spread(target)
    if target.software:
        return Tile(1 if rows == 1 or alone else 4, 1, spread, False, False)
    together = 1 if alone else _GROUPED_ROWS if grouped else ceil_div(rows, ceil_div(rows, TUNING.rows))
    deepest = TUNING.inline_depth * k.threads // target.threads
    if k.threads > target.threads:
        deepest = min(deepest, UNIT * k.threads)  # It takes its row in one pass.
    fits = depth <= deepest and depth * 5 // 4 + 4 * k.threads <= target.shared_bytes
    inline = together == 1 and rows <= 32 and fits
    return Tile(together, min(power_of_two(depth // UNIT), 32), spread, inline, rows == together)


def _shape(k: Builder, tile: Tile, row_tiles: int, dtypes: Sequence[DType], all_lines: int) -> tuple[int, int, int]:
    """For a result with weights of these types: a run's columns, the steps it loads ahead, and a group's rounds."""
    if k.target.software:
        return 1, 1, 1
    lines, most_loads = (TUNING.shared_lines, TUNING.shared_loads) if tile.rows > 1 else (TUNING.lines, TUNING.loads)
    if tile.rows == 1 and not any(dtype.quantised for dtype in dtypes):
        # A load of floats needs fewer registers, and more of x.
        lines, most_loads = 2 * lines, 2 * most_loads
    runs = k.threads // tile.lanes
    while lines > 1 and all_lines * row_tiles < lines * runs * k.target.units:
        lines //= 2
    columns = ceil_div(lines, len(dtypes))
    loads = columns * sum(2 if dtype is Q8_0 else 1 for dtype in dtypes)
    ahead, large = max(most_loads // loads, 1), k.threads > k.target.threads
    if large and isinstance(k.target.dialect, Glsl):
        ahead = min(ahead, TUNING.large_steps)
    # Staging a row is worth sharing between several rounds.
    groups_per_unit = k.target.large_group // k.threads if large else TUNING.groups_per_unit
    resident = max(k.target.units * groups_per_unit // row_tiles, 1)
    rounds = ceil_div(all_lines, len(dtypes) * columns * runs * resident) if tile.inline else 1
    return columns, ahead, rounds


def _spread(target: Target) -> int:
    """The threads that round one unit together."""
    return 8 if target.subgroup >= 8 and not target.software else 1


def _large_spread(threads: int, depth: int) -> int:
    """The same in a large group: as many as leave it one pass over the row."""
    return next((spread for spread in (8, 4, 2) if spread * depth <= threads * UNIT), 1)


def staged(target: Target, parts: LinearParts, eps: float | None, scratch: Scratch) -> tuple[Launch, dict[str, View]]:
    """The launch of `quantise.kernel`, and by name what it leaves in scratch memory."""
    stage, x, made = Builder(target), parts.x, {}
    rows, units = math.prod(x.shape[:-1]), x.shape[-1] // UNIT
    stage.read("x", x)
    pieces = 0
    if any(view.dtype.quantised for view in parts.weights):
        pieces = ceil_div(units * _spread(target), stage.threads)
        for name, words in (("levels", 8), ("scales", 2)):
            made[name] = stage.write(name, scratch.take((rows, units, words), i32))
    if parts.norm is not None:
        pieces += 1
        stage.read("norm", parts.norm)
        made["factors"] = stage.write("factors", scratch.take((rows,), f32))
    return stage.launch("quantise", rows * pieces, parts=pieces, spread=_spread(target), eps=eps), made


def _matvec(node: Node, target: Target, grouped: bool = False) -> list[Launch]:
    (parts, op), k, scratch = parts_of(node), _builder(node, target), Scratch()
    rows, depth = math.prod(parts.x.shape[:-1]), parts.x.shape[-1]
    tile, quantised = _tile(k, node, rows, depth, grouped), any(view.dtype.quantised for view in parts.weights)
    weights, launches = readable(target, parts.weights, scratch)

    def in_place_or_copied(view: View) -> View:
        if aligned(view):
            return view
        dense = scratch.take(view.shape, f32)
        launches.append(copy(target, view, dense))
        return dense

    parts = parts._replace(x=in_place_or_copied(parts.x), norm=parts.norm and in_place_or_copied(parts.norm))
    if not tile.inline and (quantised or op.eps is not None):
        staging, made = staged(target, parts, op.eps, scratch)
        launches.append(staging)
        for name, view in made.items():
            k.read(name, view)
    for name, views in (("w", weights), ("a", parts.operands)):
        for i, view in enumerate(views):
            k.read(f"{name}{i}", view)
    k.read("x", parts.x)
    if parts.norm is not None:
        k.read("norm", parts.norm)
    if isinstance(node.op, ExpertLinear):
        k.read("ids", node.inputs[2])
    if grouped:
        order, sorting = group_by_expert(node, target, tile.rows, scratch)
        rows, launches = k.read("order", order).size, launches + sorting

    sections: list[Section] = []
    row_tiles = ceil_div(rows, tile.rows)
    for place, (result, y) in enumerate(zip(op.results, node.outputs, strict=True)):
        families: dict[int, dict[str, Planes | View]] = {}
        used = {i: parts.weights[i].dtype for i in result.reads if i < op.products}
        for i, dtype in used.items():
            step, weight = (UNIT, Planes(dtype, depth)) if dtype.quantised else (16 // dtype.itemsize, weights[i])
            families.setdefault(step, {})[f"w{i}"] = weight
        columns, ahead, rounds = _shape(k, tile, row_tiles, [*used.values()], sum(w.shape[-2] for w in parts.weights))
        first = sections[-1].last_block if sections else 0
        last = first + ceil_div(y.shape[-1], k.threads // tile.lanes * columns * rounds)
        k.write(f"y{place}", y)
        y_at = element_at(k, y) if len(y.shape) == 2 else f"y_at + place * {k.number(y.element_strides[-1])}"
        operands = _operands(k, result, parts)
        reading = "\n".join(
            f"{TYPES[parts.operands[i].dtype.compute]} a{i}_value = {get};" for i, get in operands.items()
        )
        formula = _rendered(result, parts, {i: f"a{i}_value" for i in operands})
        leads = tile.rows == len(families) == 1 and not target.software
        shape = columns, rounds, first, last, tile.lanes, ahead, leads
        sections.append(Section(families, reading, formula, f"y{place}", y_at, y.shape[-1], *shape))
    context: dict[str, Any] = {
        "rows": rows,
        "eps": op.eps,
        "large_spread": _large_spread(k.threads, depth),
        "quantised": quantised,
        "experts": parts.weights[0].shape[0],
    }
    groups = sections[-1].last_block * row_tiles
    return [*launches, k.launch("matvec", groups, tile=tile, sections=sections, **context)]


VARIANTS = [
    Variant("grouped_matvec", ExpertLinear, _refuse_grouped, functools.partial(_matvec, grouped=True), planes=True),
    Variant("matvec", (Linear, ExpertLinear), _refuse, _matvec, planes=True),
]
