"""Sequences of arrays, which are lists, and optional values, which may be None."""

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.onnx import values
from crosstie.plugins.onnx.errors import require
from crosstie.plugins.onnx.graphs import Subgraph
from crosstie.plugins.onnx.operators.shapes import equal_lengths, pieces
from crosstie.plugins.onnx.table import operator
from crosstie.plugins.onnx.values import Known, Value, ints


def _place(position: Known, length: int, room: int = 0) -> int:
    at = int(position.item())
    require(-length <= at < length + room, f"position {at} is outside a sequence of {length}")
    return at + length if at < 0 else at


@operator("SequenceEmpty")
def empty(*, dtype: int = 1) -> list[Value]:
    return []


@operator("SequenceConstruct")
def construct(*arrays: Value) -> list[Value]:
    return list(arrays)


@operator("SequenceLength")
def length(sequence: list[Value]) -> Known:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt")
def item(sequence: list[Value], position: Known) -> Value:
    return sequence[_place(position, len(sequence))]


@operator("SequenceInsert")
def insert(sequence: list[Value], array: Value, position: Known | None = None) -> list[Value]:
    at = len(sequence) if position is None else _place(position, len(sequence), room=1)
    return [*sequence[:at], array, *sequence[at:]]


@operator("SequenceErase")
def erase(sequence: list[Value], position: Known | None = None) -> list[Value]:
    at = _place(np.array(-1) if position is None else position, len(sequence))
    return sequence[:at] + sequence[at + 1 :]


@operator("SequenceMap")
def mapped(sequence: list[Value], *others: Value, outputs: int, body: Subgraph) -> tuple[list[Value], ...]:
    results = [
        body(*(each[at] if isinstance(each, list) else each for each in (sequence, *others)))
        for at in range(len(sequence))
    ]
    return tuple([result[place] for result in results] for place in range(outputs))


@operator("ConcatFromSequence")
def joined(sequence: list[Value], *, axis: int, new_axis: int = 0) -> Tensor:
    return (ct.stack if new_axis else ct.concat)(values.to_tensor(sequence), axis)


@operator("SplitToSequence")
def split(x: Tensor, lengths: Known | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if lengths is None and not keepdims:
        return list(ct.unstack(x, axis))
    if lengths is not None and lengths.ndim:
        return list(pieces(x, ints(lengths), axis))
    size = 1 if lengths is None else lengths.item()
    return list(pieces(x, equal_lengths(x.shape[axis], size, -(-x.shape[axis] // size)), axis))


@operator("Optional")
def optional(value: Value = None, *, type: object = None) -> Value:
    return value


@operator("OptionalHasElement")
def has_element(value: Value = None) -> Known:
    return np.array(value is not None)


@operator("OptionalGetElement")
def element(value: Value) -> Value:
    require(value is not None, "the optional value is empty")
    return value
