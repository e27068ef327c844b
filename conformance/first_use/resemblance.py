"""When one node's pass speaks for another."""

import dataclasses
import functools
import hashlib
import math
from typing import Any

from crosstie.core.contract.capabilities import VECTOR_BYTES, tags_of
from crosstie.core.graph import Node, Op, Storage, View
from crosstie.core.graph.dtypes import DType
from crosstie.core.graph.expr import Expr
from crosstie.core.graph.primitives import Fused

_WIDEST_TILE = 64
_FINE_FROM = 2**12


@functools.lru_cache(maxsize=4096)
def _length(n: int) -> tuple[int, int, int]:
    """Its power of two, which for a long axis is cut in four, and the largest tile that it fills exactly."""
    bits = (n - 1).bit_length()
    return bits if n else -1, (n - 1) >> (bits - 3) if n > _FINE_FROM else 0, math.gcd(n, _WIDEST_TILE)


def _number(value: float) -> object:
    """Compilers treat a few constants specially. Of the rest, only sign and rough size are told apart."""
    if value in (0, 1, -1) or not math.isfinite(value):
        return repr(value)
    return value < 0, round(math.log10(abs(value)) / 8)


def _parameter(value: Any) -> object:
    if isinstance(value, Expr):
        places = {step: place for place, step in enumerate(value.steps)}
        leaves = [_number(step.number) if step.op == "const" else step.value for step in value.steps]
        return leaves, [(step.op, step.dtype, [places[each] for each in step.args]) for step in value.steps]
    if isinstance(value, bool | str | DType | None):
        return value
    if isinstance(value, int):
        return value < 0, _length(abs(value))
    if isinstance(value, float):
        return _number(value)
    if isinstance(value, tuple):
        return [_parameter(each) for each in value]
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return type(value).__qualname__, [_parameter(getattr(value, each.name)) for each in fields]


@functools.lru_cache(maxsize=4096)
def _op(op: Op) -> str:
    return repr(_parameter(op))


def _operand(view: View) -> tuple[object, ...]:
    strides = [stride for length, stride in zip(view.shape, view.strides, strict=True) if length > 1]
    order = sorted(range(len(strides)), key=lambda axis: abs(strides[axis]))
    walk = () if view.contiguous else (order, [(stride > 0) - (stride < 0) for stride in strides], view.rows_contiguous)
    start = view.offset % VECTOR_BYTES == 0, -(-view.offset.bit_length() // 8)
    return view.dtype, view.whole_constant, [*map(_length, view.shape)], view.size.bit_length(), walk, start


def views_within(node: Node) -> list[View]:
    """Its operands. A fused node's op says nothing of how its parts read each other, so theirs follow."""
    parts = node.body if isinstance(node.op, Fused) else ()
    return [view for part in (node, *parts) for view in part.views]


def likeness(node: Node) -> str:
    """Equal for nodes with the same kernel and formula, whose operands agree in all that a kernel is apt to branch on.

    That is their types, ranks and layouts, which of them share memory, and each axis's magnitude and remainder.
    """
    places: dict[Storage, int] = {}
    operands = [(places.setdefault(view.storage, len(places)), _operand(view)) for view in views_within(node)]
    described = sorted(tags_of(node, node.kernel)), [_op(part.op) for part in (node, *node.body)], operands
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]
