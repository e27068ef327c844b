"""Causal convolution and the gated delta rule, with snapshots written where the node says."""

from collections.abc import Sequence
from typing import Any

from crosstie.backends import Node, Refusal, ceil_div, power_of_two
from crosstie.backends.generator.builder import Builder, Launch, Variant, aligned
from crosstie.backends.generator.dialects import Target
from crosstie.backends.ops import CausalConv, GatedDelta

MAX_TAPS = 16
MAX_KEY_SIZE = 512
_KEYS_PER_LANE = 8


def _bind(builder: Builder, node: Node, *names: str) -> dict[str, Any]:
    """Gives what `sequences.kernel` needs beside the arguments."""
    cache, slots = node.inputs[-4:-2]
    in_place = cache.overlaps(node.outputs[1])
    for name, view in zip((*names, "cache", "slots", "rewind", "counts"), node.inputs, strict=True):
        # A cache that the snapshots may overwrite must not be read as if it were constant.
        (builder.write if name == "cache" and in_place else builder.read)(name, view)
    builder.write("y", node.outputs[0])
    builder.write("snapshots", node.outputs[1])
    return {"op": node.op, "shared_rows": in_place and slots.size > 1}


def _refuse_convolution(node: Node, target: Target) -> Refusal | None:
    return Refusal(f"the kernel holds at most {MAX_TAPS} taps") if node.inputs[1].shape[1] > MAX_TAPS else None


def _convolution(node: Node, target: Target) -> Sequence[Launch]:
    builder = Builder(target, 128)
    context = _bind(builder, node, "x", "taps")
    sequences, tokens, channels = node.inputs[0].shape
    items = sequences * ceil_div(tokens, MAX_TAPS) * channels
    return [builder.launch("causal_conv", ceil_div(items, builder.threads), stretch=MAX_TAPS, **context)]


def _refuse_delta(node: Node, target: Target) -> Refusal | None:
    if not 0 < node.inputs[0].shape[3] <= MAX_KEY_SIZE:
        return Refusal(f"the kernel holds keys of 1 to {MAX_KEY_SIZE} elements")
    return None


def _delta(node: Node, target: Target) -> Sequence[Launch]:
    builder = Builder(target, 128)
    context = _bind(builder, node, "q", "keys", "v", "gate", "beta")
    q, keys, v, gate, _, cache = node.inputs[:6]
    key_size, (sequences, _, heads, size) = q.shape[3], v.shape
    lanes = min(power_of_two(ceil_div(key_size, _KEYS_PER_LANE)), target.subgroup or 1)
    quads = ceil_div(key_size, 4 * lanes)
    views = {"q": q, "keys": keys, "gate": gate, "cache": cache, "snapshots": node.outputs[1]}
    whole = {name: key_size == 4 * lanes * quads and aligned(view) for name, view in views.items()}
    per_sequence = ceil_div(heads * size * lanes, builder.threads)
    context |= {"lanes": lanes, "quads": quads, "whole": whole, "per_sequence": per_sequence}
    return [builder.launch("gated_delta", sequences * per_sequence, **context)]


VARIANTS = (
    Variant("window", CausalConv, _refuse_convolution, _convolution),
    Variant("registers", GatedDelta, _refuse_delta, _delta),
)
