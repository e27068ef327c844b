"""Ops that carry state from token to token, for several sequences at once. Everything but the indices is f32.

Their last four inputs are cache[slots, kept, ...] and i32 slots, rewind and counts, each [sequences]. A sequence
starts from cache[slot, rewind], both clamped, or from zeros when `rewind` is negative. Only its first `count` tokens,
from 0 to all, are real: the others change no state, and their outputs are zeros.

The second output is [sequences, snapshots, ...]. Snapshot s is the state after max(count - s, 0) tokens. With `store`,
which only a rule sets, that output is instead a [slots, snapshots, ...] view of a cache, often the one being read,
and a sequence writes the row of its slot, or nothing when the slot is outside it. Every sequence still starts from
the cache as it was before the step, even when its slot is clamped to a row that another one writes.
"""

import math
from dataclasses import dataclass

import numpy as np

from crosstie.core import arrays as fn
from crosstie.core.arrays.conversion import in_f32
from crosstie.core.arrays.gathers import as_indices
from crosstie.core.errors import require
from crosstie.core.graph import Op, Shape
from crosstie.core.graph.dtypes import f32
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.emit import emit_several
from crosstie.core.tracing.tensor import Operand, Tensor


@dataclass(frozen=True)
class Recurrent(Op):
    snapshots: int
    store: bool = False

    @property
    def keeps_output(self) -> bool:
        return self.store


@dataclass(frozen=True)
class CausalConv(Recurrent):
    """(x[sequences, tokens, channels], taps[channels, width], cache, ...) -> y, shaped as x, and snapshots.

    A depthwise convolution whose last tap is the current token. The state is the last width - 1 inputs, oldest first:
    [width - 1, channels].
    """

    name = "causal_conv"
    state_inputs = (2,)

    def decompose(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, taps, cache, slots, rewind, counts = inputs
        (sequences, tokens, channels), width = x.shape, taps.shape[1]
        history = fn.concat([_start(cache, slots, rewind), x], axis=1)
        y = history[:, :tokens] * taps[:, 0]
        for tap in range(1, width):
            y = y + history[:, tap : tap + tokens] * taps[:, tap]
        first = fn.clip(counts[:, None] - np.arange(self.snapshots), 0, tokens)
        rows = first[:, :, None] + (np.arange(sequences)[:, None, None] * history.shape[1] + np.arange(width - 1))
        real = fn.arange(tokens)[:, None] < counts[:, None, None]
        return fn.where(real, y, 0.0), fn.gather(history.reshape(-1, channels), rows)


@dataclass(frozen=True)
class GatedDelta(Recurrent):
    """(q, k, v, gate, beta, cache, ...) -> y, shaped as v, and snapshots.

    q and k are [sequences, tokens, key heads, key size], v [sequences, tokens, heads, size], gate [sequences, tokens,
    heads, 1 or key size] and beta [sequences, tokens, heads]. The state M is [heads, size, key size]. For each token:

        M *= exp(gate);  M += outer(beta * (v - M k), k);  y = M q / sqrt(key size)

    Head h uses key head h // (heads / key heads) when `grouped`, else h % key heads.
    """

    name = "gated_delta"
    state_inputs = (5,)
    grouped: bool = False

    def decompose(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, gate, beta, cache, slots, rewind, counts = inputs
        tokens, heads = v.shape[1:3]
        q, k = (self._per_head(x, heads) for x in (q, k))
        decay, state = fn.exp(gate), _start(cache, slots, rewind)
        ends = (counts[:, None] - np.arange(self.snapshots))[:, :, None, None, None]
        snapshots, outputs = state[:, None], []
        for t in range(tokens):
            key, decayed = k[:, t, :, None, :], state * decay[:, t, :, None, :]
            change = beta[:, t, :, None, None] * (v[:, t, :, :, None] - decayed @ key.mT)
            state = decayed + change * key
            outputs.append((state @ q[:, t, :, :, None])[..., 0])
            snapshots = fn.where(ends > t, state[:, None], snapshots)
        real = fn.arange(tokens)[:, None, None] < counts[:, None, None, None]
        return fn.where(real, fn.stack(outputs, axis=1) / math.sqrt(q.shape[3]), 0.0), snapshots

    def _per_head(self, x: Tensor, heads: int) -> Tensor:
        copies = [x] * (heads // x.shape[2])
        return fn.stack(copies, axis=3 if self.grouped else 2).reshape(*x.shape[:2], heads, x.shape[3])


def _start(cache: Tensor, slots: Tensor, rewind: Tensor) -> Tensor:
    rows, kept = cache.shape[:2]
    cells = fn.clip(slots, 0, rows - 1) * kept + fn.clip(rewind, 0, kept - 1)
    state = fn.gather(cache.reshape(rows * kept, *cache.shape[2:]), cells)
    return fn.where(rewind.reshape(-1, *[1] * (state.ndim - 1)) < 0, 0.0, state)


def _emit(op: Recurrent, operands: list[Tensor], y: Shape, state: Shape, *rest: Operand) -> tuple[Tensor, Tensor]:
    cache, indices = as_tensor(rest[0]), [as_indices(each) for each in rest[1:]]
    require(
        cache.dtype is f32 and cache.shape[2:] == state and cache.size > 0,
        f"{op.name}: the cache must be f32 (slots, kept, {str(state)[1:]}, not {cache.dtype} {cache.shape}",
    )
    require(all(each.shape == y[:1] for each in indices), f"{op.name}: slots, rewind and counts must be {y[:1]}")
    require(op.snapshots > 0 and y[1] > 0, f"{op.name} needs at least one token and one snapshot")
    results = emit_several(op, [*operands, cache, *indices], [(y, f32), ((y[0], op.snapshots, *state), f32)])
    return results[0], results[1]


@eager
def causal_conv(
    x: Operand, taps: Operand, cache: Operand, slots: Operand, rewind: Operand, counts: Operand, *, snapshots: int = 1
) -> tuple[Tensor, Tensor]:
    """A depthwise causal convolution, and its last `snapshots` windows. See `CausalConv`.

    >>> x, cache = ct.asarray([[[1.0], [2.0]]]), ct.zeros((1, 1, 1, 1))
    >>> y, window = ct.causal_conv(x, [[10, 1]], cache, slots=[0], rewind=[-1], counts=[2])
    >>> print(y.ravel(), window.ravel())
    [ 1. 12.] [2.]
    """
    x, taps = in_f32(x, "causal_conv"), in_f32(taps, "causal_conv")
    require(
        x.ndim == 3 and taps.ndim == 2 and taps.shape[0] == x.shape[2] and taps.shape[1] > 1,
        f"causal_conv: needs x (sequences, tokens, channels) and taps (channels, 2+), not {x.shape} and {taps.shape}",
    )
    window = (taps.shape[1] - 1, x.shape[2])
    return _emit(CausalConv(snapshots), [x, taps], x.shape, window, cache, slots, rewind, counts)


@eager
def gated_delta(
    q: Operand,
    k: Operand,
    v: Operand,
    gate: Operand,
    beta: Operand,
    cache: Operand,
    slots: Operand,
    rewind: Operand,
    counts: Operand,
    *,
    snapshots: int = 1,
    grouped: bool = False,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule, and its last `snapshots` states. See `GatedDelta`.

    >>> one, cache = ct.ones((1, 1, 1, 1)), ct.zeros((1, 1, 1, 1, 1))
    >>> y, state = ct.gated_delta(one, one, one * 8, one * 0, [[[0.5]]], cache, slots=[0], rewind=[-1], counts=[1])
    >>> print(y.ravel(), state.ravel())
    [4.] [4.]
    """
    q, k, v, gate, beta = operands = [in_f32(x, "gated_delta") for x in (q, k, v, gate, beta)]
    require(
        q.ndim == v.ndim == 4
        and q.shape == k.shape
        and q.shape[:2] == v.shape[:2]
        and q.shape[2] > 0
        and v.shape[2] % q.shape[2] == 0
        and beta.shape == v.shape[:3]
        and gate.shape in ((*beta.shape, 1), (*beta.shape, q.shape[3])),
        f"gated_delta: the shapes of q, k, v, gate and beta do not agree: {[x.shape for x in operands]}",
    )
    op = GatedDelta(snapshots, grouped=grouped)
    return _emit(op, operands, v.shape, (*v.shape[2:], q.shape[3]), cache, slots, rewind, counts)
