"""The tokens of one step, and how layers keep state from one step to the next."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import crosstie as ct
from crosstie import Tensor
from crosstie.plugins.architectures.paged import Paged

State = Sequence[Any]
"""What a layer asked for, in order: a `Paged` for each paged memory, and an array for any other."""


class Memory(NamedTuple):
    """State that a layer needs for each sequence.

    It is f16 [slots, context, *shape], a cell for each token, or, when `recurrent`, f32 [slots, snapshots, *shape].
    """

    shape: tuple[int, ...]
    recurrent: bool = False
    paged: bool = False
    """Its cells lie in the pool that all sequences share, and only `attend` and `recall` use them."""
    window: int = 0
    """If it is paged, how many of the latest tokens are ever read, or 0 for all."""

    @staticmethod
    def for_attention(key_heads: int, size: int, window: int = 0) -> Sequence["Memory"]:
        """Keys and values."""
        return [Memory((key_heads, size), paged=True, window=window)] * 2

    @property
    def dtype(self) -> ct.DType:
        return ct.f32 if self.recurrent else ct.f16

    def layout(self, slots: int, context: int, snapshots: int) -> tuple[int, ...]:
        return slots, snapshots if self.recurrent else context, *self.shape

    def nbytes(self, slots: int, context: int, snapshots: int) -> int:
        return math.prod(self.layout(slots, context, snapshots)) * self.dtype.itemsize


class Batch(NamedTuple):
    """Tokens of several sequences. Padding has the position and cell -1, and a padded sequence has the slot -1."""

    tokens: Tensor
    """[sequences, tokens], as are `positions` and `cells`."""
    positions: Tensor
    cells: Tensor
    """slot * context + position."""
    slots: Tensor
    """[sequences], as are `rewind` and `counts`."""
    rewind: Tensor
    """The snapshot that recurrent state starts from, or -1 for none."""
    counts: Tensor
    context: int
    span: int
    """No position reaches this, so attention is shown no more of the cache."""
    snapshots: int = 1
    first_snapshot: int = 0
    """Where in a slot the newest of the snapshots goes."""
    layer_inputs: Tensor | None = None
    """[sequences, tokens, blocks, size], in a model that gives each block an embedding of its own."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, state: State, window: int = 0, scale: float | None = None
    ) -> Tensor:
        """Add keys and values to their caches, and attend to all that each sequence has there."""
        keys, values = state
        if isinstance(keys, Paged):
            rows = keys.rows(self.slots, self.positions, self.span)
            keys.write(rows, k)
            values.write(rows, v)
        else:
            for cache, new in ((keys, k), (values, v)):
                ct.scatter(cache.reshape(-1, *cache.shape[2:]), self.cells, new)
        return self.recall(q, state, window, scale)

    def recall(self, q: Tensor, state: State, window: int = 0, scale: float | None = None) -> Tensor:
        """Attend to caches that already hold this step's keys and values."""
        keys, values = state
        options: dict[str, Any] = dict(scale=scale, window=window)
        if isinstance(keys, Paged):
            if keys.window and not 0 < window <= keys.window:
                raise ct.Error(
                    f"a layer attends to {window or 'all'} tokens, but its memory keeps only the last {keys.window}; "
                    "give that window to `Memory.for_attention`"
                )
            options |= dict(key_scales=keys.scales, value_scales=values.scales)
            pages = keys.pages(self.slots, self.span)
            return ct.paged_attention(q, keys.cells, values.cells, pages, self.positions, **options)
        shown = keys[:, : self.span], values[:, : self.span]
        return ct.cached_attention(q, *shown, self.slots, self.positions, **options)

    def convolve(self, x: Tensor, taps: Tensor, windows: Tensor) -> Tensor:
        y, latest = ct.causal_conv(x, taps, windows, self.slots, self.rewind, self.counts, snapshots=self.snapshots)
        self.keep(windows, latest)
        return y

    def delta(
        self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor, cache: Tensor, grouped: bool
    ) -> Tensor:
        indices = self.slots, self.rewind, self.counts
        y, latest = ct.gated_delta(q, k, v, gate, beta, cache, *indices, snapshots=self.snapshots, grouped=grouped)
        self.keep(cache, latest)
        return y

    def keep(self, cache: Tensor, latest: Tensor) -> None:
        """Store recurrent state [sequences, snapshots, ...], newest first."""
        ct.scatter(cache[:, self.first_snapshot : self.first_snapshot + self.snapshots], self.slots, latest)
