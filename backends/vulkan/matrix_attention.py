"""Attention for prompts, on cooperative matrices."""

from collections.abc import Sequence

from crosstie.backends import Node, Refusal
from crosstie.backends.dtypes import f16
from crosstie.backends.generator import Builder, Launch, Target, aligned, ceil_div, is_prompt, read_attention_inputs
from crosstie.backends.ops import OverCache
from crosstie.backends.vulkan.matrices import KERNELS, Tile


def refuse(tile: Tile, node: Node, target: Target) -> Refusal | None:
    (q, keys, values, *_), size = node.inputs, node.inputs[0].shape[3]
    side = tile.rows
    if not tile.square:
        return Refusal("the kernel needs square tiles")
    if not is_prompt(node):
        return Refusal("the kernel is for prompts")
    if keys.dtype is not f16 or values.dtype is not f16 or not all(map(aligned, (q, keys, values, *node.outputs))):
        return Refusal("the kernel needs f16 caches, and rows that start on 16 bytes")
    shared_bytes = 16 * (64 * (size // 8 + 1) + 4 * side * 14) + 8
    if size % 32 or shared_bytes > target.shared_bytes:
        return Refusal("the kernel needs heads of a multiple of 32 elements, which fit in shared memory")
    if not side <= target.subgroup <= min(side * side // 4, target.threads // 4):
        return Refusal("the kernel does not suit the size of a subgroup")
    return None


def build(tile: Tile, node: Node, target: Target) -> Sequence[Launch]:
    assert isinstance(node.op, OverCache)
    builder, side = Builder(target, 4 * target.subgroup), tile.rows
    read_attention_inputs(builder, node)
    builder.write("y", node.outputs[0])
    (sequences, tokens, heads, size), key_heads = node.inputs[0].shape, node.inputs[1].shape[2]
    launch = builder.launch(
        "matrix_attention",
        sequences * key_heads * ceil_div(tokens * heads // key_heads, 4 * side),
        KERNELS,
        side=side,
        lanes=target.subgroup,
        size=size,
        key_heads=key_heads,
        sharing=heads // key_heads,
        context=node.op.context(node),
        window=min(node.op.window, 2**31 - 1),
        scale=node.op.scale,
    )
    return [launch]
