"""Rules that widen a matrix product or a contraction: with its epilogue, its 8-bit factors or its constant."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from crosstie.core import arrays as fn
from crosstie.core.contract.rules import Proposal, Replace, Surroundings, rule
from crosstie.core.fusion.formulas import example, formula_of, is_small, operand, read_only_by
from crosstie.core.fusion.spaces import arranged, seen_through, tidied
from crosstie.core.graph import Node, View
from crosstie.core.graph.dtypes import i8, i32, u8
from crosstie.core.graph.expr import Expr, arg, cast, const
from crosstie.core.ops import Contract, Copy, Map, Matmul
from crosstie.core.tracing.constants import constant
from crosstie.core.tracing.tensor import Tensor

_INTEGER = arg(0, i32)


def _can_widen(node: Node) -> bool:
    return isinstance(node.op, Matmul | Contract) and not node.invariant and all(view.size for view in node.inputs)


@rule((Map, Copy), example=example(lambda x, w, b: fn.relu(x @ w.T + b), (5, 96), (40, 96), (40,)))
def epilogue_into_product(node: Node, graph: Surroundings) -> Proposal:
    if isinstance(node.op, Copy) and node.inputs[0].whole:
        return None  # `write_in_place` does that, for every op.
    proposals = []
    for view in dict.fromkeys(reversed(node.inputs)):
        source = graph.producer(view)
        if not (source and _can_widen(source) and read_only_by([node], view, graph)):
            continue
        op, (a, b, earlier), made = *Contract.of(source), tidied(source.outputs[0])
        views = arranged(node.views, view, made)
        if views is None or any(each.storage is made.storage and each != made for each in views):
            continue
        operands, value = list(earlier), cast(op.epilogue(a.dtype), made.dtype)
        reads = [value if each == made else operand(each, operands) for each in views[:-1]]
        result = formula_of(node).substitute(dict(enumerate(reads)))
        if is_small([result], operands):
            fused = Node(replace(op, result=result), (a, b, *operands), (views[-1],))
            proposals.append(Replace([source, node], [fused]))
    return proposals


@rule(Matmul, example=example(lambda x, w: x @ w.T, (2, 256), weights=1))
def constant_into_product(node: Node, graph: Surroundings) -> Proposal:
    """A device may repack any view of a constant for a `Contract`."""
    if not _can_widen(node) or not any(view.storage.constant for view in node.inputs):
        return None
    op, (a, b, _) = Contract.of(node)
    return Replace([node], [Node(op, (a, b), node.outputs)])


class _Bytes(NamedTuple):
    """A factor as 8-bit codes less a zero point, which is a formula of arrays that have the factor's shape."""

    makers: list[Node]
    codes: View
    zero: Expr
    operands: Sequence[View]


def _behind(view: View, graph: Surroundings) -> tuple[Node, list[View]] | None:
    """The map that made an i32 view, and its operands in the view's shape."""
    source = graph.producer(view)
    if not (source and isinstance(source.op, Map) and view.dtype is i32):
        return None
    seen = seen_through(view, source.outputs[0], source.inputs)
    return (source, seen.operands) if seen and seen.shape == view.shape else None


def _as_bytes(factor: View, depth: int, graph: Surroundings) -> _Bytes | None:
    makers, zero, operands = [], const(0, i32), list[View]()
    found = _behind(factor, graph)
    if found and (formula := formula_of(found[0])).op == "sub" and formula.args[0] is _INTEGER:
        makers, zero, (factor, *_), operands = [found[0]], formula.args[1], found[1], found[1]
        if any(any(tidied(operands[i]).strides[-depth:]) for i in zero.reads):
            return None
        found = _behind(factor, graph)
    if found and formula_of(found[0]) is _INTEGER:
        makers, factor = [found[0], *makers], found[1][0]
    return _Bytes(makers, factor, zero, operands) if makers and factor.dtype in (u8, i8) else None


def _still_needed(makers: Sequence[Node], product: Node, graph: Surroundings) -> list[Node]:
    """Those whose values something else reads. Each is read by the next."""
    dropped = [product]
    for node in reversed(makers):
        if not read_only_by(dropped, node.outputs[0], graph):
            break
        dropped.append(node)
    return [node for node in makers if node not in dropped]


def _quantised_example(rng: np.random.Generator) -> tuple[Any, Sequence[Any]]:
    def product(a: Tensor, zero: Tensor, b: Tensor) -> Tensor:
        return (a.astype(i32) - zero) @ (b.astype(i32) - 3)

    a, zero = (rng.integers(0, 256, shape, np.uint8) for shape in ((9, 70), (9, 1)))
    return product, [a, zero, constant(rng.integers(-128, 128, (70, 40)), i8)]


@rule((Matmul, Contract), example=_quantised_example)
def bytes_into_product(node: Node, graph: Surroundings) -> Proposal:
    """(a.astype(i32) - zero) @ (b.astype(i32) - zero), for 8-bit a and b. It must come before maps are fused."""
    if node.outputs[0].dtype is not i32 or not _can_widen(node):
        return None
    op, (a, b, earlier) = Contract.of(node)
    if op.zeros or not op.depth:
        return None
    left, right = _as_bytes(a, op.depth, graph), _as_bytes(b, op.depth, graph)
    if left is None or right is None:
        return None
    operands, zeros = list(earlier), []
    for side, found in enumerate((left, right)):
        spread = {i: op.over_output(found.operands[i], side, node.outputs[0].shape) for i in found.zero.reads}
        zeros.append(found.zero.substitute({i: operand(view, operands) for i, view in spread.items()}))
    kept = dict.fromkeys(each for found in (left, right) for each in _still_needed(found.makers, node, graph))
    fused = Node(replace(op, zeros=tuple(zeros)), (left.codes, right.codes, *operands), node.outputs)
    return Replace([*dict.fromkeys(left.makers + right.makers), node], [*kept, fused])
