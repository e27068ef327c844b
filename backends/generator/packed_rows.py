"""Reductions, norms and running sums on a GPU, in packs. Each cell is read once wherever its row fits in registers."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from crosstie.backends import Node, Refusal, View, ceil_div, power_of_two
from crosstie.backends.dtypes import u32
from crosstie.backends.expr import Expr, arg, const
from crosstie.backends.generator.builder import Builder, Launch, Scratch, Variant
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.elementwise import mapped
from crosstie.backends.generator.expressions import TYPES, Rendered, converted, render
from crosstie.backends.generator.folded_rows import Rows, in_stages, is_of_windows, plain, rows_of, split_fold
from crosstie.backends.generator.folds import Fold, fold_of
from crosstie.backends.generator.packed_maps import copied_in_packs, mapped_in_packs
from crosstie.backends.generator.packs import (
    FEWEST_CELLS,
    Packed,
    pack_size,
    resident_threads,
    stride,
    walk,
    widest_pack,
)
from crosstie.backends.ops import CumSum, L2Norm, MapReduce, Norm, Reduce, RmsNorm, Softmax

_HELD_CELLS = 32
"""The most cells of a row that one thread holds."""
_FEWEST_LANES = 4
_SHORTEST_ROW = 256
"""A row this long pays for packs even if there are few."""
_LOADS_IN_FLIGHT = 4
_MOST_SPELLED = 80
"""The cells of a thread's windows that it loads all at once."""
_LINE_BYTES = 128
"""What neighbouring threads should read together."""
_FEWEST_STEPS, _MOST_STEPS = 16, 4096
"""The cells that a thread folds, when rows that lie side by side are cut into parts."""
_MOST_EARLIER_PARTS = 4096
"""The sums that a part of a running sum adds up by itself."""
_FILL = 4
"""More lanes share each row until they make one part in so many of the threads that fill the device."""


class _Share(NamedTuple):
    """A row is cut into `parts`, and each of a part's `lanes` threads takes `packs` packs of `size` cells at a time."""

    size: int
    lanes: int
    packs: int
    parts: int


def _share_along(target: Target, rows: Rows, free: bool) -> _Share:
    """Unless it is `free`, it depends only on the row's length and type."""
    size = pack_size(rows.walked, -1) if free else widest_pack(rows.operands[0], -1)
    count, most = rows.flat[-1] // size, _HELD_CELLS // size
    widest = min(power_of_two(count), target.threads)
    # Enough lanes to read half a line together, unless that leaves each with too little to load.
    together = min(_LINE_BYTES // 2 // (size * rows.main.dtype.itemsize), power_of_two(count) // _LOADS_IN_FLIGHT)
    fewest = max(together, _FEWEST_LANES) if count > _FEWEST_LANES else 1
    lanes = min(max(power_of_two(ceil_div(count, most)), fewest), widest)
    while lanes < widest and not (free and math.prod(rows.flat[:-1]) * lanes * _FILL >= resident_threads(target)):
        lanes *= 2
    parts = ceil_div(count, lanes * most)
    return _Share(size, lanes, ceil_div(count, lanes * parts), parts)


def _share_across(target: Target, rows: Rows) -> _Share:
    (*leading, width), size = rows.flat, pack_size(rows.walked, rows.kept - 1)
    if is_of_windows(rows):
        return _Share(size, 1, width if width * size <= _MOST_SPELLED else _LOADS_IN_FLIGHT, 1)
    columns, wanted = math.prod(leading) // size, 2 * resident_threads(target)
    line = min(_LINE_BYTES // (size * rows.main.dtype.itemsize), 32)
    lanes = max(target.threads // power_of_two(columns), 1)
    while columns * lanes < wanted and width > lanes * _LOADS_IN_FLIGHT * 2 and lanes * line < target.threads:
        lanes *= 2
    parts = min(wanted // (columns * lanes), width // (lanes * _FEWEST_STEPS))
    parts = max(parts if parts > 2 else 1, ceil_div(width, lanes * _MOST_STEPS))
    return _Share(size, lanes, _LOADS_IN_FLIGHT, ceil_div(width, ceil_div(width, parts)))


def _goes_across(rows: Rows) -> bool:
    """Whether neighbouring threads read less memory by taking neighbouring rows than neighbouring cells of one row."""

    def cost(axis: int) -> float:
        return (
            sum(min(abs(view.element_strides[axis]), 8) for view in rows.walked) if rows.shape[axis] > 1 else math.inf
        )

    return is_of_windows(rows) or cost(rows.kept - 1) < cost(-1)


class _Output(NamedTuple):
    packed: Packed
    value: Rendered


class _Pass(NamedTuple):
    """One walk along a row. It loads some operands, sets aside values for later passes, and then folds or stores."""

    loads: list[Packed]
    kept: list[tuple[str, str, Rendered]]
    """The type, name and value of each array."""
    fold: Fold | None
    term: Rendered | None
    outputs: list[_Output]


class _Writer:
    """Declares the arguments of a kernel whose packs lie along `axis`, and spells its formulas."""

    def __init__(self, target: Target, rows: Rows, share: _Share, axis: int, part_step: int, total: str) -> None:
        self.k, self._rows, self._size = Builder(target), rows, share.size
        self.views = rows.declared(self.k, share.parts, part_step)
        self._packed = {name: Packed.along(self.k, name, view, axis, share.size) for name, view in self.views.items()}
        self.folds = [fold_of(kind, term.dtype) for kind, term in zip(rows.kinds, rows.terms, strict=True)]
        self._totals = {-1 - j: f"{fold.to_value}({total.format(j)})" for j, fold in enumerate(self.folds)}
        self._number = functools.cache(self.k.number)

    def spelled(self, formula: Expr, read: Callable[[int], str] | None = None) -> Rendered:
        cells = {i: read(i) if read else f"x{i}_cells[u * {self._size} + e]" for i in formula.reads if i >= 0}
        return render(formula, cells | self._totals, parameter=self._number)

    def operands(self, formulas: Iterable[Expr]) -> list[Packed]:
        names = dict.fromkeys(f"x{i}" for formula in formulas for i in formula.reads)
        return [self._packed[name] for name in names if name in self._packed]

    def output(self, place: int, formula: Expr, read: Callable[[int], str] | None = None) -> _Output:
        (statements, value), packed = self.spelled(formula, read), self._packed[f"y{place}"]
        return _Output(packed, Rendered(statements, converted(value, formula.dtype, packed.view.dtype)))

    def formulas(self, per_row: bool) -> dict[int, Expr]:
        return {place: each.formula for place, each in enumerate(self._rows.outputs) if each.per_row == per_row}

    def walks(self, kept_size: int, row_size: int, fixed: bool = False) -> dict[str, Any]:
        """The offsets `_at` of row number `row`, and the further offsets `_on` of place number `place` along it."""
        shape, kept, steps = self._rows.shape, self._rows.kept, {n: v.element_strides for n, v in self.views.items()}
        return {
            "row_offsets": walk(
                self.k, "row", shape[:kept], {f"{n}_at": s[:kept] for n, s in steps.items()}, kept_size
            ),
            "place_offsets": walk(
                self.k, "place", shape[kept:], {f"{n}_on": s[kept:] for n, s in steps.items()}, row_size, fixed
            ),
        }


def _worth_keeping(stages: Sequence[Sequence[Expr]]) -> list[list[Expr]]:
    """For each pass, the values of its cells that a later pass would otherwise compute again."""
    made_in: dict[Expr, int] = {}
    wanted: set[Expr] = set()
    for number, formulas in enumerate(stages):
        steps = (step for formula in formulas for step in formula.steps if step not in made_in)
        new = dict.fromkeys(step for step in steps if step.args and max(step.reads, default=-1) >= 0)
        wanted |= {each for each in (*formulas, *(operand for step in new for operand in step.args)) if each in made_in}
        made_in |= dict.fromkeys(new, number)
    return [[step for step in made_in if step in wanted and made_in[step] == number] for number in range(len(stages))]


def _along(target: Target, rows: Rows, share: _Share, part_step: int = 0) -> Launch:
    writer = _Writer(target, rows, share, -1, part_step, "total{}")
    per_cell, passes, loaded = writer.formulas(False), [], list[Packed]()
    stages, held = [*([term] for term in rows.terms), [*per_cell.values()]], dict[Expr, Expr]()
    for formulas, values, fold in zip(stages, _worth_keeping(stages), [*writer.folds, None], strict=True):
        # With registers to spare, all the loads wait for memory together.
        wanted = writer.operands([each for stage in stages for each in stage] if share.packs == 1 else formulas)
        loads, kept = [each for each in wanted if each not in loaded], []
        loaded += loads
        for value in values:
            number = len(rows.operands) + len(held)
            kept.append((TYPES[value.dtype], f"x{number}_cells", writer.spelled(value.replace(held))))
            held[value] = arg(number, value.dtype)
        outputs = [] if fold else [writer.output(place, each.replace(held)) for place, each in per_cell.items()]
        passes.append(_Pass(loads, kept, fold, writer.spelled(formulas[0].replace(held)) if fold else None, outputs))
    items = math.prod(rows.flat[:-1]) * share.parts
    return writer.k.launch(
        "reduce_along",
        ceil_div(items, writer.k.threads // share.lanes),
        share=share,
        items=items,
        count=rows.flat[-1] // share.size,
        passes=passes,
        per_row=[
            writer.output(at, each, lambda i: f"GET(x{i}, x{i}_at)") for at, each in writer.formulas(True).items()
        ],
        part_step=part_step,
        **writer.walks(1, share.size),
    )


def _across(target: Target, rows: Rows, share: _Share, part_step: int = 0) -> Launch:
    writer, window = _Writer(target, rows, share, rows.kept - 1, part_step, "totals{}[e]"), is_of_windows(rows)

    def storing(formulas: dict[int, Expr]) -> _Pass:
        outputs = [writer.output(place, formula) for place, formula in formulas.items()]
        return _Pass(writer.operands(formulas.values()), [], None, None, outputs)

    pairs = zip(writer.folds, rows.terms, strict=True)
    columns = math.prod(rows.flat[:-1]) // share.size
    blocks = ceil_div(columns, writer.k.threads // share.lanes)
    return writer.k.launch(
        "reduce_columns",
        blocks * share.parts,
        share=share,
        sizes=(columns, blocks, rows.flat[-1]),
        window=window,
        folding=[_Pass(writer.operands([term]), [], fold, writer.spelled(term), []) for fold, term in pairs],
        per_row=storing(writer.formulas(True)),
        per_cell=storing(writer.formulas(False)),
        part_step=part_step,
        **writer.walks(share.size, 1, window),
    )


def _reduced(target: Target, rows: Rows, scratch: Scratch, free: bool) -> list[Launch]:
    rows = rows.in_order(target, packed=True)
    across = free and _goes_across(rows)
    share, launch = (_share_across(target, rows), _across) if across else (_share_along(target, rows, free), _along)
    if share.parts == 1:
        return [launch(target, rows, share)]
    if len(rows.terms) > 1 or not all(each.per_row for each in rows.outputs):
        fold = functools.partial(_reduced, target, free=free)
        return in_stages(rows, scratch, fold, functools.partial(mapped_in_packs, target))
    first, part_step, second = split_fold(rows, share.parts, across, scratch)
    return [launch(target, first, share, part_step), *_reduced(target, second, scratch, free)]


def _refuse(node: Node, target: Target) -> Refusal | None:
    """An invariant node's answer must not depend on how many rows it has."""
    x = node.inputs[0]
    width = math.prod(x.shape[-node.op.axes :]) if isinstance(node.op, MapReduce) else x.shape[-1]
    long_enough = width >= (FEWEST_CELLS if target.software else _SHORTEST_ROW)
    if width < 2 or not (long_enough or (x.size >= FEWEST_CELLS and not node.invariant)):
        return Refusal("its rows are too few and too short")
    if isinstance(node.op, CumSum) and x.dtype.bits > 32:
        return Refusal("its running sums have 32 bits")
    in_stages_only = isinstance(node.op, Softmax | RmsNorm | L2Norm) and width > target.threads * _HELD_CELLS
    return Refusal("its rows do not fit in a group's registers") if in_stages_only else None


def _reduction(node: Node, target: Target) -> list[Launch]:
    return _reduced(target, rows_of(node), Scratch(), not node.invariant)


def _scanned(target: Target, x: View, y: View, scratch: Scratch, free: bool) -> list[Launch]:
    launches, k = [], Builder(target)
    if x.size >= FEWEST_CELLS and abs(x.element_strides[-1]) > 1:
        x, strided = scratch.take(x.shape, x.dtype), x
        launches.append(copied_in_packs(target, strided, x))
    sums = scratch.take((*x.shape[:-1], ceil_div(x.shape[-1], target.threads * _HELD_CELLS)), y.dtype)
    rows = plain("sum", x, sums._replace(shape=sums.shape[:-1], strides=sums.strides[:-1])).in_order(
        target, packed=True
    )
    share = _share_along(target, rows, free)
    assert share.parts == sums.shape[-1]
    if 1 < share.parts <= _MOST_EARLIER_PARTS and target.dialect.groups_can_wait:
        posts = k.write("posts", scratch.take((sums.size, 2), u32))
        launches.append(mapped(target, const(0, u32), [], posts))
    elif share.parts > 1:
        launches.append(_along(target, rows, share, 1))
        if share.parts > _MOST_EARLIER_PARTS:
            sums, parts = scratch.take(sums.shape, y.dtype), sums
            launches += _scanned(target, parts, sums, scratch, free)
        k.read("sums", sums)
    items, views = math.prod(x.shape[:-1]) * share.parts, {"x": k.read("x", x), "y": k.write("y", y)}
    source, result = (Packed.along(k, name, view, -1, share.size) for name, view in views.items())
    scan = k.launch(
        "scan",
        ceil_div(items, k.threads // share.lanes),
        share=share,
        items=items,
        source=source,
        result=result,
        how=fold_of("sum", y.dtype),
        step=lambda view: stride(k, view.element_strides[-1]),
        summed=share.parts > _MOST_EARLIER_PARTS,
    )
    return [*launches, scan]


def _cumsum(node: Node, target: Target) -> list[Launch]:
    return _scanned(target, node.inputs[0], node.outputs[0], Scratch(), not node.invariant)


VARIANTS = [
    Variant("packed", (Reduce, MapReduce), _refuse, _reduction, every_type=True),
    Variant("packed", Norm, _refuse, _reduction),
    Variant("packed", CumSum, _refuse, _cumsum, every_type=True),
]
