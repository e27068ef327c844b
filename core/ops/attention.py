"""Attention and rotary positions. Query head h reads key head h // (heads / key heads)."""

import math
from dataclasses import dataclass

import numpy as np

from crosstie.core import functions as fn
from crosstie.core.dtypes import f32
from crosstie.core.graph import Op
from crosstie.core.ops.norms import softmax
from crosstie.core.tensor import Operand, Tensor, as_indices, as_tensor, emit, require

HIDDEN = float("-inf")


@dataclass(frozen=True)
class Rope(Op):
    """(f32 x[rows, heads, size], f32 table[positions, pairs, 2], i32 positions[rows]) -> x, rotated.

    The table holds cosine and sine, and a position is clamped to it. Pair i is elements (2i, 2i + 1) when
    `interleaved`, else (i, i + pairs). Elements past 2 * pairs are copied.
    """

    name = "rope"
    interleaved: bool

    def decompose(self, *inputs: Tensor) -> Tensor:
        x, table, positions = inputs
        pairs = table.shape[1]
        angles = fn.gather(table, positions)[:, None]
        cos, sin = angles[..., 0], angles[..., 1]
        if self.interleaved:
            a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        else:
            a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
        turned = fn.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if self.interleaved else -2)
        turned = turned.reshape(*x.shape[:2], 2 * pairs)
        return turned if 2 * pairs == x.shape[2] else fn.concat([turned, x[..., 2 * pairs :]], axis=-1)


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


@dataclass(frozen=True)
class CachedAttention(Op):
    """(f32 q[sequences, tokens, heads, size], keys, values, i32 slots[sequences], i32 positions[sequences, tokens]).

    The caches are [slots, context, key heads, size], of a float type. A query at position p sees cells 0 to p of its
    slot, or the last `window` of them when that is not 0. What the other cells hold must not matter, so long as it is
    finite. A negative position marks padding and gives zeros. A slot is clamped. The result is f32, shaped as q.
    A device may round q and the attention weights to the caches' type, but sums in f32.
    """

    name = "cached_attention"
    state_inputs = (1, 2)
    scale: float
    window: int = 0

    def decompose(self, *inputs: Tensor) -> Tensor:
        q, keys, values, slots, positions = inputs
        k, v = (fn.gather(cache, slots) if cache.shape[0] > 1 else cache for cache in (keys, values))
        cells, last = fn.arange(keys.shape[1]), positions[:, None, :, None]
        seen = (cells <= last) & (cells > last - self.window) if self.window else cells <= last
        q, k, v = (fn.permute_dims(fn.broadcast_to(x, (slots.size, *x.shape[1:])), (0, 2, 1, 3)) for x in (q, k, v))
        return fn.permute_dims(attention(q, k, v, fn.where(seen, 0.0, HIDDEN), scale=self.scale), (0, 2, 1, 3))


def rope(x: Operand, table: Operand, positions: Operand, *, interleaved: bool = False) -> Tensor:
    """Rotate x[..., heads, size] by the rows of table[positions, pairs, (cos, sin)] that positions[...] names."""
    x, table, positions = as_tensor(x).astype(f32), as_tensor(table).astype(f32), as_indices(positions)
    require(x.ndim >= 2 and x.shape[:-2] == positions.shape, f"rope: positions {positions.shape} do not fit {x.shape}")
    require(
        table.ndim == 3 and table.shape[0] > 0 and table.shape[2] == 2 and 2 * table.shape[1] <= x.shape[-1],
        f"rope: the table must be (positions, at most {x.shape[-1] // 2} pairs, 2), not {table.shape}",
    )
    if not table.size:
        return x.copy()
    rows = x.reshape(positions.size, *x.shape[-2:])
    return emit(Rope(interleaved), [rows, table, positions.reshape(-1)], rows.shape, f32).reshape(x.shape)


def _check_heads(op: str, q: Tensor, k: Tensor, v: Tensor, head_axis: int) -> None:
    shapes = f"{q.shape}, {k.shape} and {v.shape}"
    require(q.ndim == k.ndim == v.ndim == 4, f"{op}: q, k and v need 4 axes each, not {shapes}")
    require(all(x.dtype.floating for x in (q, k, v)), f"{op} needs floats, not {q.dtype}, {k.dtype} and {v.dtype}")
    require(q.shape[3] == k.shape[3] > 0 and k.shape[:3] == v.shape[:3], f"{op}: shapes {shapes} do not agree")
    heads, key_heads = q.shape[head_axis], k.shape[head_axis]
    require(key_heads > 0 and heads % key_heads == 0, f"{op}: {heads} heads cannot share {key_heads} key heads")


def _scale(scale: float | None, q: Tensor) -> float:
    return 1 / math.sqrt(q.shape[3]) if scale is None else float(scale)


def attention(
    q: Operand, k: Operand, v: Operand, mask: Operand | None = None, causal: bool = False, scale: float | None = None
) -> Tensor:
    """Scaled dot-product attention on (batch, heads, tokens, size), with an additive mask. See `Attention`."""
    q, k, v = as_tensor(q), as_tensor(k), as_tensor(v)
    _check_heads("attention", q, k, v, 1)
    require(q.shape[0] == k.shape[0], f"attention: batches of {q.shape[0]} and {k.shape[0]} do not agree")
    shape, inputs = (*q.shape[:3], v.shape[3]), [q, k, v]
    if mask is not None:
        mask = as_tensor(mask)
        require(mask.dtype.floating, f"attention: the mask is added to the scores, so it cannot be {mask.dtype}")
        inputs.append(fn.broadcast_to(mask.astype(f32), (*q.shape[:3], k.shape[2])))
    if k.shape[2] == 0:
        return fn.full(shape, 0.0)
    return emit(Attention(_scale(scale, q), bool(causal)), inputs, shape, f32)


def cached_attention(
    q: Operand,
    keys: Operand,
    values: Operand,
    slots: Operand,
    positions: Operand,
    *,
    scale: float | None = None,
    window: int = 0,
) -> Tensor:
    """Attention of several sequences, each over its own slot of a cache. See `CachedAttention`."""
    q, keys, values = as_tensor(q).astype(f32), as_tensor(keys), as_tensor(values)
    slots, positions = as_indices(slots), as_indices(positions)
    _check_heads("cached_attention", q, keys, values, 2)
    require(keys.shape == values.shape and keys.size > 0, "cached_attention: the caches must be alike, and not empty")
    require(
        slots.shape == q.shape[:1] and positions.shape == q.shape[:2],
        f"cached_attention: slots {slots.shape} and positions {positions.shape} do not fit queries {q.shape}",
    )
    require(window >= 0, f"cached_attention: the window cannot be {window}")
    window = min(window, 2**31 - 1)
    return emit(CachedAttention(_scale(scale, q), window), [q, keys, values, slots, positions], q.shape, f32)
