"""Keeps numbers that change from one trace to the next out of the text of kernels.

`x + i` for each `i`, or a mean over each length, would otherwise compile a kernel for every value.
"""

import functools
from collections.abc import Container
from dataclasses import replace

from crosstie.core.graph import Graph, Node, expr, views
from crosstie.core.graph.expr import Expr
from crosstie.core.graph.primitives import Map
from crosstie.core.tracing.constants import constant

MAX_FORMS = 1024


class VaryingNumbers:
    """Watches the traces of one function."""

    def __init__(self) -> None:
        self._first: dict[Expr, set[Expr]] = {}
        """For each form of formula, the numbers that it had in the first trace that used it."""

    def as_operands(self, graph: Graph) -> Graph:
        new: dict[Expr, set[Expr]] = {}
        nodes = []
        for node in graph.nodes:
            if isinstance(node.op, Map):
                form, numbers = _form_and_numbers(node.op.expr)
                if form not in self._first:
                    new.setdefault(form, set()).update(numbers)
                elif not self._first[form].issuperset(numbers):
                    node = _with_operands(node, node.op.expr, self._first[form])
            nodes.append(node)
        if len(self._first) < MAX_FORMS:
            self._first |= new
        return replace(graph, nodes=tuple(nodes))


@functools.lru_cache(MAX_FORMS)
def _form_and_numbers(formula: Expr) -> tuple[Expr, tuple[Expr, ...]]:
    numbers = tuple(step for step in formula.steps if step.op == "const")
    return formula.replace({number: expr.const(0, number.dtype) for number in numbers}), numbers


def _with_operands(node: Node, formula: Expr, kept: Container[Expr]) -> Node:
    lifted = [number for number in _form_and_numbers(formula)[1] if number not in kept]
    reads = {number: expr.arg(place, number.dtype) for place, number in enumerate(lifted, len(node.inputs))}
    operands = (views.broadcast(constant(each.number, each.dtype).view, node.outputs[0].shape) for each in lifted)
    return replace(node, op=Map(formula.replace(reads)), inputs=(*node.inputs, *operands))
