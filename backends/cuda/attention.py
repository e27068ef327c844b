"""Attention over an f16 cache (see `kernels/attend_few.cu` and `kernels/attend_many.cu`)."""

import math
from collections.abc import Sequence

from crosstie.backends import Node, Refusal
from crosstie.backends.cuda.builder import Builder, Chip, Launch, Scratch, Setting, Variant, aligned, divide_up
from crosstie.backends.cuda.ops import AttentionStep, parts_of
from crosstie.backends.dtypes import f16
from crosstie.backends.ops import OverCache

_MAX_SIZE = 256
_MAX_WRITTEN_ROWS = 32
"""With more, the cache is written by a launch of its own."""
_FEWEST_PROMPT_TOKENS = 17
_MAX_SPLITS = 32
_SOLO_CELLS = 256
"""Up to here one block takes a head, since joining several would cost more than they save."""


def _refuse_few(node: Node, chip: Chip) -> Refusal | None:
    q, keys, values = node.inputs[:3]
    if q.shape[3] % 16 or q.shape[3] > _MAX_SIZE:
        return Refusal(f"a head's size is a multiple of 16, up to {_MAX_SIZE}")
    if not all(cache.dtype is f16 and aligned(cache) for cache in (keys, values)):
        return Refusal("the caches are f16, in rows aligned to 16 bytes")
    if OverCache.pages(node).shape[1] > 1 and keys.shape[1] % 16:
        return Refusal("a page holds a multiple of 16 cells")
    return None


def _refuse_many(node: Node, chip: Chip) -> Refusal | None:
    if node.invariant or node.inputs[0].shape[1] < _FEWEST_PROMPT_TOKENS:
        return Refusal("it is for many tokens, which need not keep their bits in other batches")
    return _refuse_few(node, chip)


def _builder(node: Node, setting: Setting, *, writes: bool) -> Builder:
    """What `heads.cuh` and `softmax.cuh` need."""
    op, (q, keys, values, _, positions, *rest), *_ = parts_of(node)
    attention = op.attention if isinstance(op, AttentionStep) else op
    assert isinstance(attention, OverCache)
    builder = Builder(setting)
    builder.define(**dict(zip(("SEQUENCES", "TOKENS", "HEADS", "SIZE"), q.shape, strict=True)))
    builder.define(
        **dict(zip(("PAGES", "PAGE", "KEY_HEADS"), keys.shape, strict=False)), CONTEXT=attention.context(node)
    )
    builder.define(SCALE=attention.scale / math.log(2), WINDOW=min(attention.window, 2**31 - 1), WRITES=writes)
    builder.views(q=q)
    builder.views(keys=keys, values=values, pages=attention.pages(node), positions=positions, early=True)
    if not isinstance(op, AttentionStep):
        builder.define(PAIRS=0, INTERLEAVED=False, NORMED=False)
        return builder
    table, angles, cells, k, v, *norms = rest
    builder.define(PAIRS=table.shape[1], TABLE_ROWS=table.shape[0], INTERLEAVED=op.interleaved, NORMED=bool(norms))
    builder.views(angles=angles, cells=cells, early=True)
    builder.views(table=table, k=k, v=v)
    if op.eps is not None:
        builder.define(EPS=float(op.eps))
        builder.views(q_norm=norms[0], k_norm=norms[1])
    return builder


def _write_caches(node: Node, setting: Setting) -> list[Launch]:
    if not isinstance(parts_of(node).op, AttentionStep):
        return []
    (sequences, tokens, *_), key_heads, warps = node.inputs[0].shape, node.inputs[1].shape[2], 8
    builder = _builder(node, setting, writes=True)
    builder.define(WARPS=warps)
    launch = builder.launch("write_caches", (divide_up(2 * sequences * tokens * key_heads, warps),), 32 * warps)
    return [launch._replace(early=())]


def _few(node: Node, setting: Setting) -> Sequence[Launch]:
    op, (q, keys, *_), result, operands = parts_of(node)
    (sequences, tokens, heads, size), context, key_heads = q.shape, OverCache.context(node), keys.shape[2]
    rows, queries, pitch = sequences * tokens, tokens * heads // key_heads, 2 * (size + 8)
    # The warps and the splits set the order of sums, so they depend on neither the batch nor the context.
    warps = 8 if size <= 128 else 4
    splits = min(max(setting.chip.multiprocessors // key_heads, 1), _MAX_SPLITS)
    fixed_bytes, row_bytes = (warps * 32 + 8) * pitch + 4 + 4 * warps, size * 4
    most_rows = min((setting.chip.block_shared_bytes() - fixed_bytes) // row_bytes, _MAX_WRITTEN_ROWS)
    writes = isinstance(op, AttentionStep) and rows <= most_rows
    builder = _builder(node, setting, writes=writes)
    builder.epilogue(result, operands, node.outputs[0])
    blocks = min(splits, 1 + divide_up(max(context - _SOLO_CELLS, 0), 16 * warps))
    teams = sequences * key_heads * divide_up(queries, 8)
    builder.define(WARPS=warps, SPLITS=splits, SOLO_CELLS=_SOLO_CELLS)
    builder.pointer("partials", "float", Scratch("partials", teams * blocks * (min(queries, 8) * size + 16) * 4))
    builder.pointer("arrivals", "u32", Scratch("arrivals", teams * 4))
    shared_bytes = fixed_bytes + (rows if writes else 1) * row_bytes
    launch = builder.launch("attend_few", (teams, 1, blocks), 32 * warps, shared_bytes)
    return [launch] if writes else [*_write_caches(node, setting), launch]


def _many(node: Node, setting: Setting) -> Sequence[Launch]:
    _, (q, keys, *_), result, operands = parts_of(node)
    (sequences, tokens, heads, size), key_heads = q.shape, keys.shape[2]
    warps, cells = 4, 64 if size <= 128 else 16 if setting.chip.block_shared_bytes() < 104 << 10 else 32
    builder = _builder(node, setting, writes=False)
    builder.epilogue(result, operands, node.outputs[0])
    builder.define(WARPS=warps, CELLS=cells)
    blocks = sequences * key_heads * divide_up(tokens * heads // key_heads, 16 * warps)
    shared_bytes = (16 * warps + 4 * cells) * 2 * (size + 8) + 8 * warps
    launch = builder.launch("attend_many", (blocks,), 32 * warps, shared_bytes)
    return [*_write_caches(node, setting), launch._replace(early=())]


VARIANTS = (
    Variant("attend_many", (OverCache, AttentionStep), _refuse_many, _many),
    Variant("attend_few", (OverCache, AttentionStep), _refuse_few, _few),
)
