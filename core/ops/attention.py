"""Attention. Query head h reads key head h // (heads / key heads)."""

import math
from dataclasses import dataclass

import numpy as np

from crosstie.core.arrays import functions as fn
from crosstie.core.errors import require
from crosstie.core.graph import Op
from crosstie.core.graph.dtypes import f32
from crosstie.core.ops.norms import softmax
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Operand, Tensor

HIDDEN = float("-inf")


@dataclass(frozen=True)
class Attention(Op):
    """(q[batch, heads, tokens, size], k and v[batch, key heads, length, size], optional mask) -> f32, shaped as q.

    Operands are of any float type, and v's size may differ. The f32 mask [batch, heads, tokens, length] is added to
    the scores. With `causal`, the last query lines up with the last key. A query that sees nothing gives zeros.
    """

    name = "attention"
    scale: float
    causal: bool

    def decompose(self, *inputs: Tensor) -> Tensor:
        q, k, v = inputs[:3]
        batch, heads, tokens, size = q.shape
        key_heads, length = k.shape[1:3]
        grouped = (batch, key_heads, heads // key_heads * tokens)
        scores = (q.astype(f32).reshape(*grouped, size) @ k.mT).reshape(batch, heads, tokens, length) * self.scale
        if inputs[3:]:
            scores = scores + inputs[3]
        if self.causal:
            last = as_tensor(np.arange(length - tokens, length)[:, None])
            scores = fn.where(fn.arange(length) <= last, scores, HIDDEN)
        return (softmax(scores).reshape(*grouped, length) @ v).reshape(batch, heads, tokens, v.shape[3])


def check_heads(op: str, q: Tensor, k: Tensor, v: Tensor, head_axis: int) -> None:
    shapes = f"{q.shape}, {k.shape} and {v.shape}"
    require(q.ndim == k.ndim == v.ndim == 4, f"{op}: q, k and v need 4 axes each, not {shapes}")
    require(all(x.dtype.floating for x in (q, k, v)), f"{op} needs floats, not {q.dtype}, {k.dtype} and {v.dtype}")
    require(q.shape[3] == k.shape[3] > 0 and k.shape[:3] == v.shape[:3], f"{op}: shapes {shapes} do not agree")
    heads, key_heads = q.shape[head_axis], k.shape[head_axis]
    require(key_heads > 0 and heads % key_heads == 0, f"{op}: {heads} heads cannot share {key_heads} key heads")


def scale_for(scale: float | None, q: Tensor) -> float:
    return 1 / math.sqrt(q.shape[3]) if scale is None else float(scale)


def attention(
    q: Operand, k: Operand, v: Operand, mask: Operand | None = None, causal: bool = False, scale: float | None = None
) -> Tensor:
    """Scaled dot-product attention on (batch, heads, tokens, size), with an additive mask. See `Attention`."""
    q, k, v = as_tensor(q), as_tensor(k), as_tensor(v)
    check_heads("attention", q, k, v, 1)
    require(q.shape[0] == k.shape[0], f"attention: batches of {q.shape[0]} and {k.shape[0]} do not agree")
    shape, inputs = (*q.shape[:3], v.shape[3]), [q, k, v]
    if mask is not None:
        mask = as_tensor(mask)
        require(mask.dtype.floating, f"attention: the mask is added to the scores, so it cannot be {mask.dtype}")
        inputs.append(fn.broadcast_to(mask.astype(f32), (*q.shape[:3], k.shape[2])))
    if k.shape[2] == 0:
        return fn.full(shape, 0.0)
    return emit(Attention(scale_for(scale, q), bool(causal)), inputs, shape, f32)
