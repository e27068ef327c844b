"""Attention over the caches of several sequences."""

from dataclasses import dataclass

from crosstie.core import arrays as fn
from crosstie.core.arrays.conversion import in_f32
from crosstie.core.arrays.gathers import as_indices
from crosstie.core.errors import require
from crosstie.core.graph import Node, Op, View
from crosstie.core.graph.dtypes import f32
from crosstie.core.ops.attention import HIDDEN, attention, check_heads, scale_for
from crosstie.core.tracing.constants import as_tensor
from crosstie.core.tracing.eager import eager
from crosstie.core.tracing.emit import emit
from crosstie.core.tracing.tensor import Operand, Tensor


@dataclass(frozen=True)
class OverCache(Op):
    """What `CachedAttention` and `PagedAttention` share. One kernel can serve both: a slot is a sequence's one page."""

    state_inputs = (1, 2)
    scale: float
    window: int = 0

    @staticmethod
    def pages(node: Node) -> View:
        """The fourth input as [sequences, pages]."""
        view = node.inputs[3]
        return view if len(view.shape) == 2 else view._replace(shape=(*view.shape, 1), strides=(*view.strides, 0))

    @staticmethod
    def context(node: Node) -> int:
        """How many cells each sequence has."""
        return OverCache.pages(node).shape[1] * node.inputs[1].shape[1]


@dataclass(frozen=True)
class CachedAttention(OverCache):
    """(f32 q[sequences, tokens, heads, size], keys, values, i32 slots[sequences], i32 positions[sequences, tokens]).

    The caches are [slots, context, key heads, size], of a float type. A query at position p sees cells 0 to p of its
    slot, or the last `window` of them when that is not 0. What the other cells hold must not matter, so long as it is
    finite. A negative position marks padding and gives zeros. A slot is clamped. The result is f32, shaped as q.
    A device may round q and the attention weights to the caches' type, but sums in f32.
    """

    name = "cached_attention"

    def decompose(self, *inputs: Tensor) -> Tensor:
        q, keys, values, slots, positions = inputs
        k, v = (fn.gather(cache, slots) if cache.shape[0] > 1 else cache for cache in (keys, values))
        cells, last = fn.arange(keys.shape[1]), positions[:, None, :, None]
        seen = (cells <= last) & (cells > last - self.window) if self.window else cells <= last
        q, k, v = (fn.permute_dims(fn.broadcast_to(x, (slots.size, *x.shape[1:])), (0, 2, 1, 3)) for x in (q, k, v))
        return fn.permute_dims(attention(q, k, v, fn.where(seen, 0.0, HIDDEN), scale=self.scale), (0, 2, 1, 3))


@eager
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
    """Attention of several sequences, each over its own slot of a cache. See `CachedAttention`.

    >>> keys, values = ct.zeros((1, 3, 1, 1)), ct.asarray([10.0, 20.0, 99.0]).reshape(1, 3, 1, 1)
    >>> print(ct.cached_attention(ct.zeros((1, 1, 1, 1)), keys, values, slots=[0], positions=[[1]]).ravel())
    [15.]
    """
    q, keys, values = in_f32(q, "cached_attention"), as_tensor(keys), as_tensor(values)
    slots, positions = as_indices(slots), as_indices(positions)
    check_heads("cached_attention", q, keys, values, 2)
    require(keys.shape == values.shape and keys.size > 0, "cached_attention: the caches must be alike, and not empty")
    require(
        slots.shape == q.shape[:1] and positions.shape == q.shape[:2],
        f"cached_attention: slots {slots.shape} and positions {positions.shape} do not fit queries {q.shape}",
    )
    require(keys.dtype.compute is values.dtype.compute is f32, "cached_attention: the caches cannot be f64")
    require(window >= 0, f"cached_attention: the window cannot be {window}")
    window = min(window, 2**31 - 1)
    return emit(CachedAttention(scale_for(scale, q), window), [q, keys, values, slots, positions], q.shape, f32)
