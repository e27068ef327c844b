"""Attention. Query head h reads key head h // (heads / key heads)."""

import math
from dataclasses import dataclass

import numpy as np

from crosstie.core import arrays as fn
from crosstie.core.errors import require
from crosstie.core.graph import Op
from crosstie.core.graph.dtypes import f32, f64
from crosstie.core.ops.norms import softmax
from crosstie.core.tracing.constants import as_tensor, as_tensors
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Operand, Tensor

HIDDEN = float("-inf")


@dataclass(frozen=True)
class Attention(Op):
    """(q[batch, heads, tokens, size], k and v[batch, key heads, length, size], optional mask) -> f32, shaped as q.

    Operands are of any float type, and v's size may differ. The f32 mask [batch, heads, tokens, length] is added to
    the scores. With `causal`, the last query lines up with the last key. A query that sees nothing gives zeros.
    On a device that declares `narrow_attention`, a rule may give the output the 16-bit type of q, k and v.
    """

    name = "attention"
    scale: float
    causal: bool

    def decompose(self, *inputs: Tensor) -> Tensor:
        q, k, v = inputs[:3]
        batch, heads, tokens, size = q.shape
        key_heads, length = k.shape[1:3]
        grouped = (batch, key_heads, heads // key_heads * tokens)
        scores = (q.astype(q.dtype.compute).reshape(*grouped, size) @ k.mT).reshape(
            batch, heads, tokens, length
        ) * self.scale
        if len(inputs) > 3:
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


@eager
def attention(
    q: Operand, k: Operand, v: Operand, mask: Operand | None = None, causal: bool = False, scale: float | None = None
) -> Tensor:
    """Scaled dot-product attention on (batch, heads, tokens, size), as f32 or f64. See `Attention`.

    A float mask is added to the scores. A boolean mask is true where a query may see a key.

    >>> q, v = ct.zeros((1, 1, 2, 1)), ct.asarray([[[[10.0], [20.0]]]])
    >>> print(ct.attention(q, q, v, causal=True).ravel())
    [10. 15.]
    """
    q, k, v = as_tensors(q, k, v)
    dtype = f64 if f64 in (q.dtype, k.dtype, v.dtype) else f32
    check_heads("attention", q, k, v, 1)
    require(q.shape[0] == k.shape[0], f"attention: batches of {q.shape[0]} and {k.shape[0]} do not agree")
    shape, inputs = (*q.shape[:3], v.shape[3]), [q, k, v]
    if mask is not None:
        (mask,) = as_tensors(mask, beside=dtype)
        require(not mask.dtype.integer, f"attention: a mask is of floats or booleans, not {mask.dtype}")
        added = mask if mask.dtype.floating else fn.where(mask, 0.0, HIDDEN)
        inputs.append(fn.broadcast_to(added.astype(dtype), (*q.shape[:3], k.shape[2])))
    if k.shape[2] == 0:
        return fn.full(shape, 0.0, dtype)
    op = Attention(scale_for(scale, q), bool(causal))
    return op.decompose(*inputs) if dtype is f64 else emit(op, inputs, shape, f32)
