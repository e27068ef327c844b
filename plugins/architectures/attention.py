"""Grouped-query attention over a cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.batch import Batch, Memory, State
from crosstie.plugins.architectures.model import Layer, Linear
from crosstie.plugins.architectures.rope import Rope
from crosstie.plugins.architectures.weights import Weights

MAX_HEAD_SIZE = 4096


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

    @property
    def memory(self) -> Sequence[Memory]:
        return [Memory((self.key_heads, self.size))] * 2

    def __call__(self, h: Tensor, batch: Batch, state: State) -> Tensor:
        q, k, v = self._project(h)
        gate = self.head_gate(h)[..., None] if self.head_gate else None
        if self.gate_in_query:
            q, gate = q[..., : self.size], q[..., self.size :]
        if self.head_norms:
            q, k = self.head_norms[0](q), self.head_norms[1](k)
        y = batch.attend(self.rope(q, batch), self.rope(k, batch), v, state, self.window)
        if gate is not None:
            y = y * ct.sigmoid(gate)
        return self.output(y.reshape(*h.shape[:2], -1))

    def _project(self, h: Tensor) -> list[Tensor]:
        parts = [projection(h) for projection in self.projections]
        if len(parts) == 1:
            keys = self.key_heads * self.size
            parts = [parts[0][..., : -2 * keys], parts[0][..., -2 * keys : -keys], parts[0][..., -keys:]]
        counts = self.heads, self.key_heads, self.key_heads
        return [part.reshape(*h.shape[:2], count, -1) for part, count in zip(parts, counts, strict=True)]


def head_size(w: Weights) -> int:
    settings = w.file.metadata
    size = settings.integer("attention.key_length", w.width // w.count("attention.head_count"))
    if settings.integer("attention.value_length", size) != size:
        raise settings.error("attention.value_length", f"must equal the size of a key, {size}")
    if not 2 <= size <= MAX_HEAD_SIZE:
        raise settings.error("attention.key_length", f"must be from 2 to {MAX_HEAD_SIZE:,}, not {size:,}")
    return size


def read_attention(
    w: Weights, size: int, rope: Rope, *, head_norms: bool = False, gate_in_query: bool = False, window: int = 0
) -> Attention:
    heads = w.count("attention.head_count")
    key_heads = w.count("attention.head_count_kv", heads)
    if heads % key_heads:
        raise w.file.metadata.error("attention.head_count_kv", f"must divide the {heads} heads, not be {key_heads}")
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
    )
