"""Ops that read weights, which may be of any weight type.

They accumulate in f32 or exact integers. Against f32 weights they keep full precision. Against others a device may
round the activations: to f16 or bf16, or, for quantised weights, to 8 bits in blocks of at least 32.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from crosstie.core import arrays as fn
from crosstie.core.arrays.conversion import in_f32
from crosstie.core.arrays.gathers import check_reach, indices_of_rows
from crosstie.core.errors import require
from crosstie.core.graph import Node, Op, View
from crosstie.core.graph.dtypes import WEIGHT_TYPES, bf16, f16, f32, f64, i32
from crosstie.core.graph.expr import Expr, arg, evaluate
from crosstie.core.graph.formats import ELEMENT, FORMATS
from crosstie.core.tracing.constants import as_tensor, as_tensors
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.emit import emit, emit_map
from crosstie.core.tracing.tensor import Operand, Tensor

PRODUCT = arg(0)
_FEW_ROWS = 16


class LinearParts(NamedTuple):
    x: View
    norm: View | None
    weights: tuple[View, ...]
    operands: tuple[View, ...]

    def weights_of(self, result: Expr) -> dict[int, View]:
        """The weights whose products a result reads, by the number of the argument."""
        return {i: view for i, view in enumerate(self.weights) if i in result.reads}

    def operands_of(self, result: Expr) -> dict[int, View]:
        """The operands that a result reads, by the number of the argument."""
        return {i: view for i, view in enumerate(self.operands, len(self.weights)) if i in result.reads}


@dataclass(frozen=True)
class Linear(Op):
    """(f32 x[rows, k], weight[n, k]) -> f32 x @ weight.T. Rules widen it to the general form:

    (x, optional f32 norm[k], *weights, *operands) -> one f32 [rows, n] output for each of `results`.

    With `eps`, x is first RMS-normed and multiplied by `norm`. In a result, argument i is the product with weight i,
    and argument `products + j` is operand j, which has that result's shape. Each weight serves exactly one result.
    """

    name = "linear"
    eps: float | None = None
    products: int = 1
    results: tuple[Expr, ...] = (PRODUCT,)

    @property
    def weight_inputs(self) -> tuple[int, ...]:  # type: ignore[override]
        first = 1 if self.eps is None else 2
        return tuple(range(first, first + self.products))

    def parts(self, node: Node) -> LinearParts:
        """The inputs by name."""
        inputs, places = node.inputs, self.weight_inputs
        norm = None if self.eps is None else inputs[1]
        return LinearParts(inputs[0], norm, inputs[places[0] : places[-1] + 1], inputs[places[-1] + 1 :])

    def decompose(self, *inputs: Tensor) -> Tensor:
        x, weight = inputs
        return x @ _floats(weight).T


@dataclass(frozen=True)
class ExpertLinear(Op):
    """(f32 x[rows, chosen, k], weights[experts, n, k], i32 ids[rows, chosen]) -> f32 [rows, chosen, n].

    Only the chosen experts are read. An id is clamped. x is often broadcast along `chosen`.
    """

    name = "expert_linear"
    weight_inputs = (1,)

    def decompose(self, *inputs: Tensor) -> Tensor:
        x, weights, ids = inputs
        experts, height, width = weights.shape
        if ids.size > experts:
            # Decoding an expert for each use would take more memory than multiplying by them all.
            check_reach(ids.size * experts)
            every = x.reshape(ids.size, width) @ _floats(weights).reshape(experts * height, width).T
            places = fn.clip(ids.reshape(-1), 0, experts - 1) + np.arange(ids.size) * experts
            return fn.gather(every.reshape(ids.size * experts, height), places).reshape(*ids.shape, height)
        chosen = _floats(_rows_of(weights, ids.reshape(-1)))
        return (x.reshape(ids.size, 1, x.shape[-1]) @ chosen.mT).reshape(*ids.shape, weights.shape[1])


@dataclass(frozen=True)
class Embed(Op):
    """(table[rows, k], i32 ids[n]) -> f32 [n, k]. An id is clamped."""

    name = "embed"
    weight_inputs = (0,)

    def decompose(self, *inputs: Tensor) -> Tensor:
        table, ids = inputs
        return dequantize(_rows_of(table, ids))


@dataclass(frozen=True)
class Dequantize(Op):
    """(quantised weights[..., k]) -> f32 [..., k]."""

    name = "dequantize"
    weight_inputs = (0,)

    def decompose(self, *inputs: Tensor) -> Tensor:
        (weights,) = inputs
        dtype, expr = weights.dtype, FORMATS[weights.dtype].weight
        columns = Tensor(weights.view.raw).reshape(-1, dtype.itemsize).T
        elements = np.arange(dtype.block, dtype=np.int32)
        operands, replacements = [as_tensor(elements[:, None])], {}
        for load in (step for step in expr.steps if step.op == "byte"):
            offsets = evaluate(load.args[0], elements)
            replacements[load] = arg(len(operands), i32)
            operands.append(fn.gather(columns, offsets) if offsets.ndim else columns[int(offsets)])
        replacements[ELEMENT] = arg(0, i32)
        shape = (dtype.block, columns.shape[1])
        return emit_map(expr.replace(replacements), operands, f32, shape).T.reshape(weights.shape)


def _floats(weights: Tensor) -> Tensor:
    return dequantize(weights) if weights.dtype.quantised else weights


def _rows_of(table: Tensor, ids: Tensor) -> Tensor:
    raw = fn.gather(Tensor(table.view.raw), ids)
    return Tensor(View.dense(raw.view.storage, (ids.size, *table.shape[1:]), table.dtype))


def _weights(weights: Operand, rank: int, op: str) -> Tensor:
    weights = as_tensor(weights)
    require(weights.dtype in WEIGHT_TYPES, f"{op}: weights cannot be {weights.dtype}")
    require(weights.ndim == rank, f"{op}: weights need {rank} axes, not shape {weights.shape}")
    return weights


@eager
def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    """x[..., k] @ weight[n, k].T + bias, for a weight of any weight type.

    >>> print(ct.linear([10, 1], [[1.0, 2.0], [3.0, 4.0]], bias=[0, 100]))
    [ 12. 134.]
    """
    x, weight = as_tensors(x, weight)
    if f64 in (x.dtype, weight.dtype) and weight.ndim == 2:
        return x @ _floats(weight).T + (0 if bias is None else bias)
    x, weight = x if x.dtype.floating else x.astype(f32), _weights(weight, 2, "linear")
    require(x.shape[-1:] == weight.shape[1:], f"linear: rows of {x.shape} do not fit weights of {weight.shape}")
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if x.dtype is weight.dtype and x.dtype in (f16, bf16) and len(rows) > _FEW_ROWS:
        product = rows @ weight.T  # There is nothing to round, so widening x would only cost a pass.
    else:
        product = emit(Linear(), [rows.astype(f32), weight], (len(rows), len(weight)), f32)
    return (product if bias is None else product + bias).reshape(*x.shape[:-1], weight.shape[0])


@eager
def expert_linear(x: Operand, weights: Operand, ids: Operand) -> Tensor:
    """Multiply x[rows, chosen or 1, k] by the experts in weights[experts, n, k] that ids[rows, chosen] names.

    >>> print(ct.expert_linear([[[2]]], [[[10.0]], [[30.0]]], ids=[[1]]))
    [[[60.]]]
    """
    x, weights = in_f32(x, "expert_linear"), _weights(weights, 3, "expert_linear")
    ids = indices_of_rows(ids, weights)
    require(ids.ndim == 2 and x.ndim == 3, f"expert_linear: x needs 3 axes and ids 2, not {x.shape} and {ids.shape}")
    require(x.shape[2] == weights.shape[2], f"expert_linear: rows of {x.shape} do not fit weights of {weights.shape}")
    require(weights.shape[0] > 0, "expert_linear: there are no experts")
    rows = fn.broadcast_to(x, (*ids.shape, x.shape[2]))
    return emit(ExpertLinear(), [rows, weights, ids], (*ids.shape, weights.shape[1]), f32)


@eager
def embed(table: Operand, ids: Operand) -> Tensor:
    """Rows of a weight table, as f32. An id outside the table is clamped to it.

    >>> print(ct.embed([[1.0, 2.0], [3.0, 4.0]], [1]))
    [[3. 4.]]
    """
    table = _weights(table, 2, "embed")
    ids = indices_of_rows(ids, table)
    require(table.shape[0] > 0, "embed: the table is empty")
    return emit(Embed(), [table, ids.reshape(-1)], (ids.size, table.shape[1]), f32).reshape(*ids.shape, table.shape[1])


@eager
def dequantize(weights: Operand) -> Tensor:
    """Weights of any type, as f32.

    >>> block = np.uint8([*np.float16([0.5]).view(np.uint8), *range(32)])
    >>> print(ct.dequantize(ct.constant(block, "Q8_0"))[:3])
    [0.  0.5 1. ]
    """
    weights = as_tensor(weights)
    return emit(Dequantize(), [weights], weights.shape, f32) if weights.dtype.quantised else weights.astype(f32)
