"""Steps for kernels/rows.c."""

import math

from crosstie.backends import Node, View
from crosstie.backends.cpu.compiler import tuned
from crosstie.backends.cpu.steps import Binding, Field, Step, with_leading_axes
from crosstie.backends.cpu.variant import Variant
from crosstie.backends.dtypes import f16, f32
from crosstie.backends.generator import round_up
from crosstie.backends.ops import L2Norm, MapReduce, RmsNorm, Rope, Scatter, Softmax, TopK

MAX_LENGTH = 2**20
"""Each thread holds a whole row, so longer ones go to the generated kernels."""
_WAITING_ENTRIES = 256


def _rows(node: Node) -> list[View] | None:
    """The first input and the outputs, with three axes of rows."""
    return with_leading_axes(3, 1, node.inputs[0], *node.outputs)


def _fits(node: Node) -> bool:
    return node.inputs[0].shape[-1] <= MAX_LENGTH and _rows(node) is not None


def is_faster_unfused(node: Node) -> bool:
    """Whether a `MapReduce` holds one of the norms here, over rows that lie along memory."""
    norms = (part for part in node.body if isinstance(part.op, RmsNorm | L2Norm | Softmax))
    return isinstance(node.op, MapReduce) and any(part.inputs[0].rows_contiguous for part in norms)


def _row_bytes(view: View, binding: Binding) -> int:
    return 4 * round_up(view.shape[-1], binding.lanes)


def _step(node: Node, binding: Binding, name: str, extra: list[Field], parameters: list[Field], scratch: int) -> Step:
    x, views = node.inputs[0], _rows(node)
    assert views is not None
    arguments = [*map(binding.array, views), *extra]
    return Step(tuned("rows.c", name), arguments, parameters, math.prod(x.shape[:-1]), 2 * x.size, scratch)


def _norm(node: Node, binding: Binding) -> list[Step]:
    assert isinstance(node.op, RmsNorm | L2Norm)
    x, weight = node.inputs[0], with_leading_axes(3, 1, node.inputs[1]) if len(node.inputs) > 1 else None
    parameters: list[Field] = [float(node.op.eps), float(x.shape[-1] if isinstance(node.op, RmsNorm) else 1)]
    extra: list[Field] = [binding.array(weight[0] if weight else None)]
    return [_step(node, binding, "norm", extra, parameters, 2 * _row_bytes(x, binding))]


def _softmax(node: Node, binding: Binding) -> list[Step]:
    return [_step(node, binding, "softmax", [], [], _row_bytes(node.inputs[0], binding))]


def _top_k(node: Node, binding: Binding) -> list[Step]:
    assert isinstance(node.op, TopK)
    room = 2 * node.op.k + _WAITING_ENTRIES
    return [_step(node, binding, "top_k", [], [room], 16 * room + _row_bytes(node.inputs[0], binding))]


def _rope(node: Node, binding: Binding) -> list[Step]:
    assert isinstance(node.op, Rope)
    x, table, positions, output = node.views
    rows = (view._replace(shape=(1, *view.shape), strides=(0, *view.strides)) for view in (x, output))
    arguments, scratch = [*map(binding.array, (*rows, table, positions))], 4 * _row_bytes(x, binding)
    return [Step(tuned("rows.c", "rope"), arguments, [node.op.interleaved], x.shape[0], 2 * x.size, scratch)]


def _narrows(node: Node) -> bool:
    """Whether it writes whole rows of f32 into a cache of f16."""
    values, _, target = node.views
    rows = (view._replace(shape=view.shape[1:], strides=view.strides[1:]) for view in (values, target))
    return (values.dtype, target.dtype) == (f32, f16) and all(row.contiguous for row in rows)


def _scatter(node: Node, binding: Binding) -> list[Step]:
    values = node.inputs[0]
    arguments = [binding.array(view._replace(shape=view.shape[:1], strides=view.strides[:1])) for view in node.views]
    return [
        Step(tuned("rows.c", "scatter"), arguments, [math.prod(values.shape[1:])], values.shape[0], values.size // 2)
    ]


VARIANTS = (
    Variant("vector", Scatter, _scatter, _narrows),
    Variant("vector", (RmsNorm, L2Norm), _norm, _fits),
    Variant("vector", Softmax, _softmax, _fits),
    Variant("vector", TopK, _top_k, _fits),
    Variant("vector", Rope, _rope),
)
