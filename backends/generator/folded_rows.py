"""A `MapReduce` as its kernels see it: the order of its axes, what it touches, and its stages when rows are long."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from crosstie.backends import Node, Shape, View, merge_axes
from crosstie.backends.expr import Expr, arg, total
from crosstie.backends.generator.builder import Builder, Launch, Scratch
from crosstie.backends.generator.cuts import SHORT_ROW, cycles_along
from crosstie.backends.generator.dialects import Target
from crosstie.backends.ops import MapReduce

_MOST_TAPS = 49


class Output(NamedTuple):
    view: View
    formula: Expr
    per_row: bool


@dataclass(frozen=True)
class Rows:
    """A `MapReduce` on views that all have its whole shape. The first `kept` axes count the rows."""

    shape: Shape
    kept: int
    operands: Sequence[View]
    kinds: Sequence[str]
    terms: Sequence[Expr]
    outputs: Sequence[Output]

    @staticmethod
    def of(op: MapReduce, inputs: Sequence[View], outputs: Sequence[View]) -> "Rows":
        shape = inputs[0].shape
        kept = len(shape) - op.axes
        made = [
            Output(repeated(view, len(view.shape), shape), formula, len(view.shape) == kept)
            for view, formula in zip(outputs, op.results, strict=True)
        ]
        return Rows(shape, kept, inputs, op.kinds, op.terms, made)

    @property
    def views(self) -> list[View]:
        return [*self.operands, *(each.view for each in self.outputs)]

    @property
    def row(self) -> Shape:
        return self.shape[self.kept :]

    @property
    def flat(self) -> Shape:
        return (*self.shape[: self.kept], math.prod(self.row))

    @property
    def used(self) -> list[int]:
        """The places of the operands that it reads at all."""
        return _read_by(*self.terms, *(each.formula for each in self.outputs))

    @property
    def read(self) -> list[View]:
        """The operands that it reads for each cell."""
        per_cell = (each.formula for each in self.outputs if not each.per_row)
        return [self.operands[i] for i in _read_by(*self.terms, *per_cell)]

    @property
    def walked(self) -> list[View]:
        return [*self.read, *(each.view for each in self.outputs if not each.per_row)]

    @property
    def main(self) -> View:
        return _largest(self.read or self.operands)

    def declared(self, k: Builder, parts: int, part_step: int) -> dict[str, View]:
        """Its kernel's arguments by name. Each part of a row leaves its own per-row results, `part_step` apart."""
        views = {f"x{i}": self.operands[i] for i in self.used}
        once_a_row = {f"x{i}" for each in self.outputs if each.per_row for i in each.formula.reads}
        for name, view in views.items():
            k.read(name, self._touched(view, name in once_a_row))
        for place, each in enumerate(self.outputs):
            views[f"y{place}"], written = each.view, self._touched(each.view, each.per_row)
            shape, strides = (*written.shape, parts), (*written.strides, part_step * written.dtype.itemsize)
            k.write(f"y{place}", written._replace(shape=shape, strides=strides))
        return views

    def _touched(self, view: View, once_a_row: bool) -> View:
        """What is touched once a row is touched for an empty row too. Barriers are placed by these views."""
        return _compact(repeated(view, self.kept, self.shape[: self.kept]) if once_a_row else view)

    def in_order(self, target: Target, packed: bool = False) -> "Rows":
        """With as few axes as can be, but one of each kind, and the largest operand's closest cells innermost.

        For a `packed` kernel, an output that is larger still decides the order of the rows.
        """
        views, main = self.views, self.main if packed else _largest(self.operands)

        def merged(axes: range, main: View) -> list[tuple[int, ...]]:
            order = sorted(axes, key=lambda axis: -(abs(main.strides[axis]) or math.inf))
            lengths, steps = merge_axes(
                *(tuple(of[a] for a in order) for of in (self.shape, *(v.strides for v in views)))
            )
            return list(zip(lengths, *steps, strict=True)) or [(1, *[0] * len(views))]

        leader = _largest([main, *(each.view for each in self.outputs if packed)])
        kept, row = merged(range(self.kept), leader), merged(range(self.kept, len(self.shape)), main)
        if 0 in self.row:
            row = [(0, *[0] * len(views))]
        if target.dialect.grouped and not packed and row[-1][0] < SHORT_ROW:
            row.sort(key=lambda axis: axis[0])
        shape, *strides = zip(*kept, *row, strict=True)
        views = [view._replace(shape=shape, strides=own) for view, own in zip(views, strides, strict=True)]
        outputs = [each._replace(view=v) for each, v in zip(self.outputs, views[len(self.operands) :], strict=True)]
        return replace(self, shape=shape, kept=len(kept), operands=views[: len(self.operands)], outputs=outputs)

    def goes_across(self) -> bool:
        """Whether neighbouring lanes had better take neighbouring rows than neighbouring cells of one row."""
        walked = [*self.operands, *(each.view for each in self.outputs if not each.per_row)]

        def cycles(axis: int, to_start: int) -> float:
            return cycles_along(self.shape[axis], [view.element_strides[axis] for view in walked], to_start)

        return cycles(self.kept - 1, 10) < cycles(-1, 30)


def repeated(view: View, kept: int, shape: Shape) -> View:
    """The view's first `kept` axes, repeated along the rest of a shape."""
    return view._replace(shape=shape, strides=view.strides[:kept] + (0,) * (len(shape) - kept))


def _read_by(*formulas: Expr) -> list[int]:
    return sorted({i for formula in formulas for i in formula.reads if i >= 0})


def _largest(views: Sequence[View]) -> View:
    return max(views, key=lambda view: view.span[1] - view.span[0])


def _compact(view: View) -> View:
    return view._replace(shape=tuple(n if s else min(n, 1) for n, s in zip(view.shape, view.strides, strict=True)))


def plain(kind: str, x: View, y: View) -> Rows:
    return Rows.of(MapReduce.plain(kind, x, y), [x], [y])


def rows_of(node: Node) -> Rows:
    """Of a `Reduce`, a `MapReduce` or a norm."""
    return Rows.of(*MapReduce.of(node), node.outputs)


def is_of_windows(rows: Rows) -> bool:
    """Whether each row is a small window, whose size is the program's own and not that of its input."""
    lengths = rows.shape[: rows.kept]
    slides = any(
        step and step in view.strides[: rows.kept] for view in rows.operands for step in view.strides[rows.kept :]
    )
    return 0 < rows.flat[-1] <= _MOST_TAPS and lengths[-1] > 1 and (slides or len(rows.row) > 1)


def in_stages(
    rows: Rows,
    scratch: Scratch,
    one_fold: Callable[[Rows, Scratch], list[Launch]],
    mapped: Callable[[Expr, Sequence[View], View], Launch],
) -> list[Launch]:
    """For long rows: the launches of each fold by itself, and a map for each output that has the whole shape."""
    launches, kept = [], rows.shape[: rows.kept]
    operands, known = list(rows.operands), dict[int, Expr]()
    per_cell = [each for each in rows.outputs if not each.per_row]
    for place, (kind, term) in enumerate(zip(rows.kinds, rows.terms, strict=True)):
        term, last, own = term.substitute(known), place == len(rows.terms) - 1, total(0, term.dtype)
        now = known | {-1 - place: own}
        outputs = [
            each._replace(formula=each.formula.substitute(now)) for each in rows.outputs if last and each.per_row
        ]
        found = repeated(scratch.take(kept, term.dtype), rows.kept, rows.shape)
        if per_cell or not last:
            outputs.append(Output(found, own, True))
        stage = Rows(rows.shape, rows.kept, list(operands), [kind], [term], outputs)
        launches += one_fold(stage, scratch)
        known[-1 - place] = arg(len(operands), term.dtype)
        operands.append(found)
    return launches + [mapped(each.formula.substitute(known), operands, each.view) for each in per_cell]


def split_fold(rows: Rows, parts: int, across: bool, scratch: Scratch) -> tuple[Rows, int, Rows]:
    """One fold as two: that of each part, the step between the results of parts, and the fold of those results."""
    leading = rows.shape[: rows.kept]
    dtype, shape = rows.terms[0].dtype, (*leading, parts)
    partial = scratch.take((parts, *leading) if across else shape, dtype)
    if across:
        partial = partial._replace(shape=shape, strides=(*partial.strides[1:], partial.strides[0]))
    first = replace(rows, outputs=[Output(repeated(partial, rows.kept, rows.shape), total(0, dtype), True)])
    operands = [*(repeated(view, rows.kept, shape) for view in rows.operands), partial]
    outputs = [each._replace(view=repeated(each.view, rows.kept, shape)) for each in rows.outputs]
    second = Rows(shape, rows.kept, operands, rows.kinds, [arg(len(operands) - 1, dtype)], outputs)
    return first, partial.element_strides[-1], second
