"""Grouped-query attention over a cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.batch import Batch, Memory, State
from crosstie.plugins.architectures.model import Layer, Linear
from crosstie.plugins.architectures.packed import Packed, for_each
from crosstie.plugins.architectures.paged import Paged
from crosstie.plugins.architectures.rope import Rope
from crosstie.plugins.architectures.weights import Weights

MAX_HEAD_SIZE = 4096
_DECISIVE_LEAD = 30.0
"""A score that is this far above the sink's leaves it nothing that f32 can show."""


@dataclass(frozen=True, eq=False)
class Attention:
    projections: Sequence[Linear]
    """Those of queries, keys and values, or one for all three."""
    output: Layer
    heads: int
    key_heads: int
    size: int
    rope: Rope
    head_norms: tuple[Layer, Layer] | None = None
    gate_in_query: bool = False
    """Each head's query is followed by a gate for each element of its result."""
    head_gate: Layer | None = None
    window: int = 0
    scale: float | None = None
    sinks: Tensor | None = None
    """For each head, the score of one more key, whose value is zero."""
    takes_packed = True

    @property
    def memory(self) -> Sequence[Memory]:
        return Memory.for_attention(self.key_heads, self.size, self.window)

    def __call__(self, h: Tensor, batch: Batch | Packed, state: State) -> Tensor:
        q, k, v = self._project(h)
        gates = [self.head_gate(h)[..., None]] if self.head_gate else []
        y = for_each(batch, partial(self._attend, state), q, k, v, *gates)
        return self.output(y.reshape(*h.shape[:2], -1))

    def _attend(
        self, state: State, batch: Batch, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None
    ) -> Tensor:
        if self.gate_in_query:
            q, gate = q[..., : self.size], q[..., self.size :]
        if self.head_norms:
            q, k = self.head_norms[0](q), self.head_norms[1](k)
        q = self.rope(q, batch)
        y = batch.attend(q, self.rope(k, batch), v, state, self.window, self.scale)
        if self.sinks is not None:
            y = y * self._share_beside_sinks(q, batch, state[0], self.sinks)
        return y if gate is None else y * ct.sigmoid(gate)

    def _share_beside_sinks(self, q: Tensor, batch: Batch, cache: Paged, sinks: Tensor) -> Tensor:
        """How much of each query's attention the real keys keep. No attention op gives the sum that this needs."""
        sequences, tokens = q.shape[:2]
        keys = cache.read(batch.slots, batch.span)
        grouped = ct.permute_dims(q, (0, 2, 1, 3)).reshape(sequences, self.key_heads, -1, self.size)
        scores = (grouped @ ct.permute_dims(keys, (0, 2, 3, 1))).reshape(sequences, self.heads, tokens, -1)
        lead = scores * (self.scale or self.size**-0.5) - sinks[:, None, None]
        age = batch.positions[:, None, :, None] - ct.arange(keys.shape[1])
        seen = (age >= 0) & (age < (self.window or batch.context))
        odds = ct.sum(ct.where(seen, ct.exp(ct.minimum(lead, _DECISIVE_LEAD)), 0.0), axis=-1, keepdims=True)
        return ct.permute_dims(odds / (odds + 1), (0, 2, 1, 3))

    def _project(self, h: Tensor) -> list[Tensor]:
        parts = [projection(h) for projection in self.projections]
        if len(parts) == 1:
            keys = self.key_heads * self.size
            parts = [parts[0][..., : -2 * keys], parts[0][..., -2 * keys : -keys], parts[0][..., -keys:]]
        counts = self.heads, self.key_heads, self.key_heads
        return [part.reshape(*h.shape[:2], count, -1) for part, count in zip(parts, counts, strict=True)]


def head_size(w: Weights, suffix: str = "") -> int:
    settings, key, value = w.file.metadata, f"attention.key_length{suffix}", f"attention.value_length{suffix}"
    size = settings.integer(key, w.width // w.count("attention.head_count"))
    if settings.integer(value, size) != size:
        raise settings.error(value, f"must equal the size of a key, {size}")
    if not 2 <= size <= MAX_HEAD_SIZE:
        raise settings.error(key, f"must be from 2 to {MAX_HEAD_SIZE:,}, not {size:,}")
    return size


def window_of(w: Weights, period: int = 0) -> int:
    """A block's sliding window, or 0. Unless the file says otherwise, the last block of each `period` has none."""
    settings, key, number = w.file.metadata, "attention.sliding_window_pattern", (w.index or 0) + 1
    if isinstance(settings.get(key), list | tuple):
        slides = settings.flags(key, number)[-1]
    else:
        period = settings.integer(key, period)
        slides = period == 0 or number % period > 0
    window = settings.integer("attention.sliding_window", 0)
    return window if slides else 0


def head_counts(w: Weights) -> tuple[int, int]:
    """Those of queries, and of keys."""
    heads = w.count("attention.head_count")
    key_heads = w.count("attention.head_count_kv", heads)
    if heads % key_heads:
        raise w.file.metadata.error("attention.head_count_kv", f"must divide the {heads} heads, not be {key_heads}")
    return heads, key_heads


def read_attention(
    w: Weights,
    size: int,
    rope: Rope,
    *,
    head_norms: bool = False,
    gate_in_query: bool = False,
    window: int = 0,
    scale: float | None = None,
) -> Attention:
    heads, key_heads = head_counts(w)
    rows = {"attn_q": heads * size * (1 + gate_in_query), "attn_k": key_heads * size, "attn_v": key_heads * size}
    if w.has("attn_qkv"):
        rows = {"attn_qkv": sum(rows.values())}
    return Attention(
        [w.linear(name, count) for name, count in rows.items()],
        w.linear("attn_output", w.width, heads * size),
        heads,
        key_heads,
        size,
        rope,
        (w.norm("attn_q_norm", size), w.norm("attn_k_norm", size)) if head_norms else None,
        gate_in_query,
        w.linear("attn_gate", heads) if w.has("attn_gate") else None,
        window,
        w.file.metadata.number("attention.scale", 0.0) or scale,
    )
