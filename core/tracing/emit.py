"""Records ops in the current trace."""

from __future__ import annotations

from collections.abc import Sequence

from crosstie.core.errors import TraceError
from crosstie.core.graph import Node, Op, Shape, View, views
from crosstie.core.graph.dtypes import DType
from crosstie.core.graph.expr import Expr
from crosstie.core.graph.primitives import Map
from crosstie.core.tracing.tensor import Tensor
from crosstie.core.tracing.trace import current_trace


def emit_several(op: Op, inputs: Sequence[Tensor], outputs: Sequence[tuple[Shape, DType]]) -> tuple[Tensor, ...]:
    """Record an op with outputs of these shapes and types, inside `ct.jit`.

    >>> class Both(ct.Op):
    ...     name = "both"
    ...     def decompose(self, x): return x + 1, x - 1
    >>> print(*ct.jit(lambda x: ct.emit_several(Both(), [x], [(x.shape, x.dtype)] * 2))(np.arange(2)))
    [1 2] [-1  0]
    """
    for index, tensor in enumerate(inputs):
        if tensor.dtype.quantised and index not in op.weight_inputs:
            raise TraceError(f"{op.name} cannot read {tensor.dtype}; use ct.linear, ct.embed or ct.dequantize")
    made = [View.temporary(shape, dtype) for shape, dtype in outputs]
    current_trace().add(op, [tensor.view for tensor in inputs], made)
    return tuple(map(Tensor, made))


def emit(op: Op, inputs: Sequence[Tensor], shape: Shape, dtype: DType) -> Tensor:
    """Record an op with one output, inside `ct.jit`. This is how the function for a custom op ends.

    >>> class Double(ct.Op):
    ...     name = "double"
    ...     def decompose(self, x): return x + x
    >>> print(ct.jit(lambda x: ct.emit(Double(), [x], x.shape, x.dtype))(np.arange(3)))
    [0 2 4]
    """
    return emit_several(op, inputs, [(shape, dtype)])[0]


def emit_map(formula: Expr, operands: Sequence[Tensor], dtype: DType, shape: Shape) -> Tensor:
    return emit(Map(formula), [Tensor(views.broadcast(each.view, shape)) for each in operands], shape, dtype)


def emit_decomposition(node: Node) -> tuple[Tensor, ...] | None:
    """Record the node's op as simpler ops, and give their results. A primitive gives None."""
    results = node.op.decompose(*map(Tensor, node.inputs))
    if results is None:
        return None
    results = results if isinstance(results, tuple) else (results,)
    found, promised = ([(each.shape, each.dtype) for each in side] for side in (results, node.outputs))
    if found != promised:
        raise TraceError(f"the decomposition of {node.op.name} gives {found}, but the op gives {promised}")
    return results
