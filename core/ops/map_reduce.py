"""Reductions with the maps before, between and after them."""

from dataclasses import dataclass

from crosstie.core.graph import Op
from crosstie.core.graph.expr import Expr
from crosstie.core.graph.primitives import Map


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

    @property
    def tags(self) -> tuple[str, ...]:
        of_formulas = (tag for formula in (*self.terms, *self.results) for tag in Map(formula).tags)
        return (*(f"function:{kind}" for kind in self.kinds), *of_formulas)
