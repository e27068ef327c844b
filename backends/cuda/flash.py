"""`Attention` on 16-bit operands, on tensor cores (see `kernels/flash.cu`)."""

from collections.abc import Sequence
from typing import NamedTuple

from crosstie.backends import Node, Refusal
from crosstie.backends.cuda.builder import Builder, Chip, Launch, Setting, Variant
from crosstie.backends.cuda.factors import LINE_BYTES, STEP, Factor, within_reach
from crosstie.backends.dtypes import bf16, f16
from crosstie.backends.generator import ceil_div
from crosstie.backends.ops import Attention

_MAX_SIZE = 256
_SCALES = 2.0**-60, 2.0**60


class _Shape(NamedTuple):
    """Of a block."""

    height: int
    cells: int
    stages: int
    resident: int

    def shared_bytes(self, node: Node) -> int:
        keys, values = (ceil_div(view.shape[3], STEP) * LINE_BYTES for view in node.inputs[1:3])
        return self.height * keys + self.stages * self.cells * (keys + values)


def _shape(node: Node, chip: Chip) -> _Shape | None:
    """The first that fits, of those that did best on an H100."""
    (sequences, heads, tokens, _), (*_, length, size) = node.inputs[0].shape, node.inputs[2].shape
    many = tokens > 64 and sequences * heads * ceil_div(tokens, 128) >= chip.multiprocessors
    if size <= STEP:
        shapes = [_Shape(64, 64, 3, 3) if many and length <= 256 else _Shape(64, 128, 2, 2)]
    else:
        shapes = [_Shape(128, 64, 2, 2)] * (many and size <= 2 * STEP) + [_Shape(128, 64, 2, 1)] * many
    shapes += [_Shape(64, 64, 2, 2), _Shape(64, 64, 2, 1)]
    return next((each for each in shapes if each.shared_bytes(node) <= chip.block_shared_bytes(each.resident)), None)


def _refuse(node: Node, chip: Chip) -> Refusal | None:
    q, k, v = node.inputs[:3]
    if q.dtype not in (f16, bf16) or not q.dtype is k.dtype is v.dtype:
        return Refusal("tensor cores take q, k and v of one 16-bit float type")
    if not all(view.size for view in node.views) or not within_reach(node.views):
        return Refusal("an operand is empty, or too large for 32-bit indices")
    if node.invariant:
        return Refusal("its queries must keep the bits that they would have alone")
    if max(q.shape[3], v.shape[3]) > _MAX_SIZE or not _shape(node, chip):
        return Refusal("its heads are too large for shared memory")
    return None


def _build(node: Node, setting: Setting) -> Sequence[Launch]:
    (q, k, v, *masks), (out,), builder = node.inputs, node.outputs, Builder(setting)
    (sequences, heads, tokens, size), shape = q.shape, _shape(node, setting.chip)
    assert shape and isinstance(node.op, Attention)
    builder.define(
        HEADS=heads, KEY_HEADS=k.shape[1], TOKENS=tokens, LENGTH=k.shape[2], SIZE=size, VALUE_SIZE=v.shape[3]
    )
    builder.define(HEIGHT=shape.height, CELLS=shape.cells, STAGES=shape.stages, RESIDENT=shape.resident)
    builder.define(SCALE=float(node.op.scale), ORDINARY_SCALE=_SCALES[0] < node.op.scale < _SCALES[1])
    builder.define(CAUSAL=node.op.causal, MASKED=bool(masks), BFLOAT=q.dtype is bf16)
    starts = (out.offset, 2 * out.shape[3], *out.strides[:3])
    builder.define(PAIRED=out.rows_contiguous and all(each % 4 == 0 for each in starts))
    builder.views(early=False, out=out, **dict(zip(["mask"], masks, strict=False)))
    builder.code('#include "factors.cuh"')
    for name, kind, view, own, depth in (("q", "Queries", q, 2, 3), ("k", "Keys", k, 2, 3), ("v", "Values", v, 3, 2)):
        builder.pointer(name, "const u16", view)
        builder.code(f"using {kind} = {Factor.of(view, (0, 1), (own,), (depth,))};")
    blocks = sequences * heads * ceil_div(tokens, shape.height)
    return [builder.launch("flash", (blocks,), 2 * shape.height, shape.shared_bytes(node))]


VARIANT = Variant("tensor_flash", Attention, _refuse, _build)
