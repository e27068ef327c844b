"""Reductions with the maps before, between and after them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from crosstie.core.graph import Node, Op, View
from crosstie.core.graph.expr import Expr, arg, total
from crosstie.core.graph.primitives import Map, Reduce

if TYPE_CHECKING:
    from crosstie.core.ops.norms import Norm


@dataclass(frozen=True)
class MapReduce(Op):
    """(*operands[*kept, *row]) -> one output for each of `results`, shaped either [*kept] or as the operands.

    A row is the last `axes` axes. Fold j reduces `terms[j]` over each row, as a `Reduce` of `kinds[j]` would. Argument
    i of a formula is operand i, and `expr.total(j)` is the value of fold j, which later terms and the results may
    read. A result shaped [*kept] is the same all along its row.

    Only a rule makes it, so it decomposes into its node's `body`.
    """

    name = "map_reduce"
    axes: int
    kinds: tuple[str, ...]
    terms: tuple[Expr, ...]
    results: tuple[Expr, ...]

    @staticmethod
    def of(node: Node) -> tuple["MapReduce", list[View]]:
        """The work of a `Reduce`, a norm or a `MapReduce`, and its operands."""
        op, inputs = node.op, list(node.inputs)
        if isinstance(op, Reduce):
            return MapReduce.plain(op.kind, *node.views), inputs
        return (op, inputs) if isinstance(op, MapReduce) else cast("Norm", op).in_folds(inputs)

    @staticmethod
    def plain(kind: str, x: View, y: View) -> "MapReduce":
        return MapReduce(1, (kind,), (arg(0, x.dtype),), (total(0, y.dtype),))

    @property
    def tags(self) -> tuple[str, ...]:
        of_formulas = (tag for formula in (*self.terms, *self.results) for tag in Map(formula).tags)
        return (*(f"function:{kind}" for kind in self.kinds), *of_formulas)
