"""The ops that every device must have. Each takes its node, then its inputs and outputs as raw, strided arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from crosstie.backends import Node, Op, View, expr, from_stored, ops, to_stored
from numpy.typing import NDArray

Array = NDArray[Any]


def load(raw: Array, view: View) -> Array:
    """Stored elements, widened to the type that they are computed in: f32, i32 or bool."""
    return from_stored(raw, view.dtype).astype(view.dtype.compute.stored_as, copy=False)


def elementwise(node: Node, *arrays: Array) -> None:
    assert isinstance(node.op, ops.Map)
    operands = map(load, arrays[:-1], node.inputs)
    arrays[-1][...] = to_stored(expr.evaluate(node.op.expr, *operands), node.outputs[0].dtype)


def copy(node: Node, source: Array, target: Array) -> None:
    target[...] = source


def reduce(node: Node, x: Array, result: Array) -> None:
    assert isinstance(node.op, ops.Reduce)
    function = {"sum": np.add, "max": np.maximum, "min": np.minimum}[node.op.kind]
    result[...] = function.reduce(load(x, node.inputs[0]), axis=-1, dtype=result.dtype)


def matmul(node: Node, a: Array, b: Array, result: Array) -> None:
    result[...] = load(a, node.inputs[0]) @ load(b, node.inputs[1])


def gather(node: Node, table: Array, ids: Array, rows: Array) -> None:
    rows[...] = table[ids.clip(0, len(table) - 1)]


def scatter(node: Node, values: Array, ids: Array, target: Array) -> None:
    inside = (ids >= 0) & (ids < len(target))
    source, wanted = node.inputs[0], node.outputs[0].dtype
    target[ids[inside]] = values[inside] if source.dtype is wanted else to_stored(load(values[inside], source), wanted)


def cumsum(node: Node, x: Array, sums: Array) -> None:
    sums[...] = np.cumsum(load(x, node.inputs[0]), axis=-1, dtype=sums.dtype)


def top_k(node: Node, x: Array, values: Array, indices: Array) -> None:
    order = np.argsort(np.where(np.isnan(x), np.inf, -x), axis=-1, kind="stable")
    indices[...] = order[..., : indices.shape[-1]]
    values[...] = np.take_along_axis(x, indices, axis=-1)


PRIMITIVES: dict[type[Op], Callable[..., None]] = {
    ops.Map: elementwise,
    ops.Copy: copy,
    ops.Reduce: reduce,
    ops.Matmul: matmul,
    ops.Gather: gather,
    ops.Scatter: scatter,
    ops.CumSum: cumsum,
    ops.TopK: top_k,
}
