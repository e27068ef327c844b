"""A prompt's attention over a cache, on matrix hardware."""

from functools import partial

from crosstie.backends import Node, Refusal, ceil_div
from crosstie.backends.dtypes import f16
from crosstie.backends.generator.attention import is_prompt, read_inputs, span_of
from crosstie.backends.generator.builder import Builder, Launch, Variant, aligned
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.flash import LOWEST, MatrixBlocking
from crosstie.backends.generator.matrices import MatrixUnit
from crosstie.backends.ops import OverCache

BLOCKINGS = [MatrixBlocking(64, 64, 16), MatrixBlocking(64, 32, 16), MatrixBlocking(64, 16, 16)]
"""The first that fits is taken, however many tokens there are, so that a row's sums keep one order."""
_MOST_REGISTERS = 224
"""That a thread fills with queries, sums and the next step's cells."""


def _blocking(unit: MatrixUnit, size: int, target: Target) -> MatrixBlocking | None:
    def fits(each: MatrixBlocking) -> bool:
        registers = each.sums(size, size) + each.keys * size // each.threads
        shared_bytes = each.shared_bytes(size, size) + 4 * (2 * each.queries + each.threads)
        enough_threads = each.queries <= each.threads <= target.threads
        return enough_threads and registers <= _MOST_REGISTERS and shared_bytes <= target.shared_bytes

    return next(filter(fits, (each.on(unit) for each in BLOCKINGS)), None)


def _refuse(unit: MatrixUnit, node: Node, target: Target) -> Refusal | None:
    (q, keys, values, *_), size = node.inputs, node.inputs[0].shape[3]
    if not unit.square:
        return Refusal("it needs square matrices")
    if not is_prompt(node):
        return Refusal("the kernel is for prompts")
    if keys.dtype is not f16 or values.dtype is not f16 or not all(map(aligned, (q, keys, values, *node.outputs))):
        return Refusal("the kernel needs f16 caches, and rows that start on 16 bytes")
    if size % 16 or not _blocking(unit, size, target):
        return Refusal("the kernel needs heads of a multiple of 16 elements, which a group can hold")
    return None


def _build(unit: MatrixUnit, node: Node, target: Target) -> list[Launch]:
    (sequences, tokens, heads, size), key_heads = node.inputs[0].shape, node.inputs[1].shape[2]
    blocking, sharing = _blocking(unit, size, target), heads // key_heads
    assert isinstance(node.op, OverCache) and blocking
    builder = Builder(target, blocking.threads)
    read_inputs(builder, node)
    builder.write("y", node.outputs[0])
    launch = builder.launch(
        "matrix_prompt",
        sequences * key_heads * ceil_div(tokens * sharing, blocking.queries),
        unit.folder,
        t=blocking,
        unit=unit,
        kind=f16,
        size=size,
        key_heads=key_heads,
        sharing=sharing,
        **span_of(node),
        scale=node.op.scale,
        lowest=LOWEST,
    )
    return [launch]


def on_matrices(unit: MatrixUnit) -> Variant:
    return Variant("matrix", OverCache, partial(_refuse, unit), partial(_build, unit))
