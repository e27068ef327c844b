"""Causal convolution and the gated delta rule (see their files in `kernels/`)."""

from collections.abc import Sequence

from crosstie.backends import Node, Refusal, View
from crosstie.backends.cuda.builder import MAX_GRID_Y, Builder, Chip, Launch, Setting, Variant
from crosstie.backends.cuda.ops import NormedDelta, parts_of
from crosstie.backends.generator import aligned, ceil_div
from crosstie.backends.ops import CausalConv, GatedDelta, Recurrent

_THREADS = 128
_MAX_WIDTH = 9
_MAX_KEY_SIZE = 256
_MAX_SPAN = 16


def _builder(op: Recurrent, state: Sequence[View], snapshots: View, setting: Setting) -> Builder:
    cache, slots, rewind, counts = state
    builder = Builder(setting)
    builder.define(THREADS=_THREADS, STORE=op.store, SNAPSHOTS=op.snapshots, TARGETS=snapshots.shape[0])
    builder.define(CACHE_SLOTS=cache.shape[0], CACHE_KEPT=cache.shape[1])
    builder.define(SEQUENCES=slots.size, SHARED_ROWS=slots.size > 1 and cache.overlaps(snapshots))
    builder.views(cache=cache, slots=slots, rewind=rewind, counts=counts, early=True)
    builder.views(snapshots=snapshots)
    return builder


def _refuse_conv(node: Node, chip: Chip) -> Refusal | None:
    channels, width = node.inputs[1].shape
    if width > _MAX_WIDTH or channels > MAX_GRID_Y * _THREADS:
        return Refusal(f"it takes up to {_MAX_WIDTH} taps and {MAX_GRID_Y * _THREADS:,} channels")
    return None


def _conv(node: Node, setting: Setting) -> Sequence[Launch]:
    op, (x, taps, *state), result, operands = parts_of(node)
    assert isinstance(op, CausalConv)
    sequences, tokens, channels = x.shape
    span = min(tokens, _MAX_WIDTH - 1)
    spans = ceil_div(tokens, span)
    builder = _builder(op, state, node.outputs[1], setting)
    builder.define(TOKENS=tokens, CHANNELS=channels, WIDTH=taps.shape[1], SPAN=span, SPANS=spans)
    builder.views(x=x)
    builder.views(taps=taps, early=True)
    builder.epilogue(result, operands, node.outputs[0])
    return [builder.launch("causal_conv", (sequences * spans, ceil_div(channels, _THREADS)), _THREADS)]


def _lanes(key_size: int) -> int:
    """How many share a row of the state."""
    return next(lanes for lanes in (16 if key_size > 128 else 8, 8, 4, 2, 1) if key_size % (4 * lanes) == 0)


def _refuse_delta(node: Node, chip: Chip) -> Refusal | None:
    key_size = node.inputs[0].shape[3]
    if not key_size or key_size % 4 or key_size > _MAX_KEY_SIZE or key_size > 32 * _lanes(key_size):
        return Refusal(f"a key of {key_size} values does not divide among a row's lanes")
    if not (aligned(node.inputs[5]) and aligned(node.outputs[1])):
        return Refusal("the state's rows are not aligned to 16 bytes")
    return None


def _delta(node: Node, setting: Setting) -> Sequence[Launch]:
    op = node.op.delta if isinstance(node.op, NormedDelta) else node.op
    assert isinstance(op, GatedDelta)
    q, k, v, gate, beta, *state = node.inputs
    (sequences, tokens, heads, size), (key_heads, key_size) = v.shape, q.shape[2:]
    lanes, channel_gates = _lanes(key_size), gate.shape[3] > 1
    held = _THREADS // lanes
    span = min(tokens, held, _MAX_SPAN)
    builder = _builder(op, state, node.outputs[1], setting)
    builder.define(TOKENS=tokens, HEADS=heads, SIZE=size, KEY_HEADS=key_heads, KEY_SIZE=key_size, GROUPED=op.grouped)
    builder.define(LANES=lanes, SPAN=span, CHANNEL_GATES=channel_gates, SCALE=float(key_size**-0.5))
    builder.define(ALIGNED=aligned(q) and aligned(k), NORMED=isinstance(node.op, NormedDelta))
    if isinstance(node.op, NormedDelta):
        builder.define(EPS=float(node.op.eps))
    builder.views(q=q, k=k, v=v, gate=gate, beta=beta, out=node.outputs[0])
    shared_bytes = 4 * span * (2 * key_size + (key_size if channel_gates else 4) + held + 1)
    return [builder.launch("gated_delta", (sequences * heads * ceil_div(size, held),), _THREADS, shared_bytes)]


VARIANTS = (
    Variant("channel_conv", CausalConv, _refuse_conv, _conv),
    Variant("register_delta", (GatedDelta, NormedDelta), _refuse_delta, _delta),
)
