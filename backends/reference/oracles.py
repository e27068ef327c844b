"""What each op means, in float64 numpy, written apart from its decomposition so that the two cannot share a mistake."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crosstie.backends import Op, ops
from crosstie.backends.dtypes import DType, from_stored, to_stored
from crosstie.backends.expr import FUNCTIONS, Expr

Array = NDArray[Any]


def numbers(raw: Array, dtype: DType) -> Array:
    """Raw memory as float64, bool or its integer compute type. The gguf package decodes quantised blocks."""
    if dtype.quantised:
        import gguf

        if not raw.size:
            return np.zeros((*raw.shape[:-1], raw.shape[-1] // dtype.itemsize * dtype.block))
        return gguf.dequantize(np.ascontiguousarray(raw), gguf.GGMLQuantizationType[dtype.name]).astype(np.float64)
    with np.errstate(invalid="ignore"):
        return from_stored(raw, dtype).astype(np.float64 if dtype.floating else dtype.compute.stored_as)


def _clamped(index: Any, length: int) -> int:
    return min(max(int(index), 0), length - 1)


def scalar(step: Expr, *operands: Array) -> Array:
    """One step of an expression, with every float in float64."""
    if step.op == "cast":
        value = from_stored(to_stored(operands[0], step.value), step.value)
    elif step.op == "float_bits":
        value = FUNCTIONS[step.op](to_stored(operands[0], step.args[0].dtype))
    else:
        value = FUNCTIONS[step.op](*operands)
    return _widened(value, step.dtype)


def _widened(value: Any, dtype: DType) -> Array:
    return np.asarray(value).astype(np.float64 if dtype.floating else dtype.stored_as, copy=False)


def elementwise(op: ops.Map, *operands: Array) -> Array:
    done: dict[Expr, Array] = {}
    for step in op.expr.steps:
        if step.args:
            done[step] = scalar(step, *(done[operand] for operand in step.args))
        else:
            done[step] = _widened(operands[step.value] if step.op == "arg" else step.number, step.dtype)
    return done[op.expr]


def top_k(op: ops.TopK, x: Array) -> tuple[Array, Array]:
    order = np.argsort(np.where(np.isnan(x), np.inf, -x), axis=-1, kind="stable")[..., : op.k]
    return np.take_along_axis(x, order, axis=-1), order


def rms_norm(op: ops.RmsNorm, x: Array, weight: Array | float = 1.0) -> Array:
    return np.asarray(x * weight * (np.square(x).mean(-1, keepdims=True) + op.eps) ** -0.5)


def softmax(x: Array) -> Array:
    top = x.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(x - top)
    return np.where(np.isneginf(top), 0.0, weights / weights.sum(-1, keepdims=True))


def expert_linear(op: ops.ExpertLinear, x: Array, weights: Array, ids: Array) -> Array:
    result = np.empty((*ids.shape, weights.shape[1]))
    for place in np.ndindex(ids.shape):
        result[place] = weights[_clamped(ids[place], len(weights))] @ x[place]
    return result


def rope(op: ops.Rope, x: Array, table: Array, positions: Array) -> Array:
    turns = (table[..., 0] + 1j * table[..., 1])[np.clip(positions, 0, len(table) - 1), None]
    pairs = np.arange(table.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if op.interleaved else (pairs, pairs + len(pairs))
    turned, result = (x[..., real] + 1j * x[..., imaginary]) * turns, x.copy()
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result


def attention(op: ops.Attention, q: Array, k: Array, v: Array, mask: Array | float = 0.0) -> Array:
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.mT * op.scale + mask
    if op.causal:
        tokens, length = scores.shape[-2:]
        scores = np.where(np.tri(tokens, length, length - tokens, dtype=bool), scores, -np.inf)
    return np.asarray(softmax(scores) @ v)


def cached_attention(op: ops.OverCache, q: Array, keys: Array, values: Array, slots: Array, positions: Array) -> Array:
    result = np.zeros(q.shape)
    for (sequence, token), position in np.ndenumerate(positions):
        seen = slice(max(position + 1 - op.window, 0) if op.window else 0, max(position + 1, 0))
        k, v = (cache[_clamped(slots[sequence], len(cache)), seen].swapaxes(0, 1) for cache in (keys, values))
        if k.size:
            heads = q[sequence, token].reshape(len(k), -1, q.shape[3])
            result[sequence, token] = (softmax(heads @ k.mT * op.scale) @ v).reshape(q.shape[2:])
    return result


def paged_attention(
    op: ops.PagedAttention, q: Array, keys: Array, values: Array, pages: Array, positions: Array, *scales: Array
) -> Array:
    result = np.zeros(q.shape)
    for sequence in range(len(q)):
        one = slice(sequence, sequence + 1)
        k, v = (
            cells_seen(cache, pages[sequence], positions[sequence], *scales[which : which + 1])[None]
            for which, cache in enumerate((keys, values))
        )
        result[one] = cached_attention(op, q[one], k, v, np.zeros(1, int), positions[one])
    return result


def cells_seen(cache: Array, pages: Array, positions: Array, scales: Array | None = None) -> Array:
    """One sequence's cells in order, as far as its last position."""
    places = np.arange(min(int(positions.max(initial=-1)) + 1, len(pages) * cache.shape[1]))
    where = np.clip(pages[places // cache.shape[1]], 0, len(cache) - 1), places % cache.shape[1]
    factors = 1.0 if scales is None else scales[where].repeat(cache.shape[3] // scales.shape[3], -1)
    return np.asarray(cache[where] * factors)


def _recur(
    op: ops.CausalConv | ops.GatedDelta,
    shape: tuple[int, ...],
    advance: Callable[[Array, int, int], tuple[Array, Array]],
    cache: Array,
    slots: Array,
    rewind: Array,
    counts: Array,
) -> tuple[Array, Array]:
    y, snapshots = np.zeros(shape), np.empty((shape[0], op.snapshots, *cache.shape[2:]))
    for s in range(shape[0]):
        stored = cache[_clamped(slots[s], len(cache)), _clamped(rewind[s], cache.shape[1])]
        states = [stored if rewind[s] >= 0 else np.zeros_like(stored)] * op.snapshots
        for t in range(min(counts[s], shape[1])):
            state, y[s, t] = advance(states[0], s, t)
            states = [state, *states[:-1]]
        snapshots[s] = states
    return y, snapshots


def causal_conv(op: ops.CausalConv, x: Array, taps: Array, *state: Array) -> tuple[Array, Array]:
    def advance(window: Array, s: int, t: int) -> tuple[Array, Array]:
        recent = np.vstack([window, x[s, t]])
        return recent[1:], np.einsum("wc,cw->c", recent, taps)

    return _recur(op, x.shape, advance, *state)


def gated_delta(
    op: ops.GatedDelta, q: Array, k: Array, v: Array, gate: Array, beta: Array, *state: Array
) -> tuple[Array, Array]:
    heads, key_heads = np.arange(v.shape[2]), q.shape[2]
    paired = heads // (len(heads) // key_heads) if op.grouped else heads % key_heads

    def advance(matrix: Array, s: int, t: int) -> tuple[Array, Array]:
        key, matrix = k[s, t, paired], matrix * np.exp(gate[s, t])[:, None, :]
        error = v[s, t] - np.einsum("hji,hi->hj", matrix, key)
        matrix = matrix + np.einsum("h,hj,hi->hji", beta[s, t], error, key)
        return matrix, np.einsum("hji,hi->hj", matrix, q[s, t, paired]) / np.sqrt(q.shape[3])

    return _recur(op, v.shape, advance, *state)


ORACLES: dict[type[Op], Callable[..., Array | tuple[Array, ...]]] = {
    ops.Map: elementwise,
    ops.Reduce: lambda op, x: np.asarray(getattr(x, op.kind)(axis=-1)),
    ops.Matmul: lambda op, a, b: a @ b,
    ops.CumSum: lambda op, x: np.cumsum(x, axis=-1),
    ops.TopK: top_k,
    ops.RmsNorm: rms_norm,
    ops.L2Norm: lambda op, x: x / np.hypot(np.linalg.norm(x, axis=-1, keepdims=True), np.sqrt(op.eps)),
    ops.Softmax: lambda op, x: softmax(x),
    ops.Linear: lambda op, x, weight: x @ weight.T,
    ops.ExpertLinear: expert_linear,
    ops.Dequantize: lambda op, weights: weights,
    ops.Rope: rope,
    ops.Attention: attention,
    ops.CachedAttention: cached_attention,
    ops.PagedAttention: paged_attention,
    ops.CausalConv: causal_conv,
    ops.GatedDelta: gated_delta,
}


def oracle_of(op: Op) -> Callable[..., Array | tuple[Array, ...]] | None:
    """What computes the op from its inputs: its own method, or else the function here. Moves of data have neither."""
    if type(op).oracle is not Op.oracle:
        return op.oracle
    return functools.partial(ORACLES[type(op)], op) if type(op) in ORACLES else None
