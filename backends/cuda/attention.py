"""Attention over a cache of f16 or of 8-bit blocks (see the `attend_` files of `kernels/`)."""

import math
from collections.abc import Sequence
from dataclasses import replace

from crosstie.backends import Node, Refusal, View
from crosstie.backends.cuda.builder import Builder, Chip, Launch, Scratch, Setting, Variant
from crosstie.backends.cuda.ops import AttentionStep, parts_of
from crosstie.backends.dtypes import f16, i8
from crosstie.backends.generator import aligned, ceil_div, refuse_optional_types
from crosstie.backends.ops import OverCache

_MAX_SIZE = 256
BLOCK = 32
"""The elements of a quantised cache that share a scale."""
_MAX_WRITTEN_ROWS, _MAX_WRITTEN_TOKENS = 256, 32
"""With more, the cache is written by a launch of its own."""
_BLOCKS_EACH = 2
"""With more for each multiprocessor, a block takes several splits."""
_FEWEST_PROMPT_TOKENS = 17
_MAX_SPLITS = 32
_SOLO_CELLS = 256
"""Up to here one block takes a head, since joining several would cost more than they save."""


def _attention(node: Node) -> OverCache:
    op = parts_of(node).op
    attention = op.attention if isinstance(op, AttentionStep) else op
    assert isinstance(attention, OverCache)
    return attention


def _scales(node: Node) -> Sequence[View]:
    """Those of the keys and of the values as [pages, cells, key heads, blocks], if they have any."""
    op, (_, keys, _, _, _, *rest), *_ = parts_of(node)
    if not isinstance(op, AttentionStep):
        return rest
    return [
        view._replace(
            shape=(*keys.shape[:2], *view.shape[1:]), strides=(keys.shape[1] * view.strides[0], *view.strides)
        )
        for view in node.outputs[3:]
    ]


def _refuse_few(node: Node, chip: Chip) -> Refusal | None:
    (q, keys, values), scales = node.inputs[:3], _scales(node)
    if q.shape[3] % 16 or q.shape[3] > _MAX_SIZE:
        return Refusal(f"a head's size is a multiple of 16, up to {_MAX_SIZE}")
    if not all(cache.dtype is (i8 if scales else f16) and aligned(cache) for cache in (keys, values)):
        return Refusal("the caches are f16 or quantised, in rows aligned to 16 bytes")
    if refusal := refuse_optional_types(replace(node, inputs=(q, *node.inputs[3:]), outputs=node.outputs[:1], body=())):
        return refusal
    if not all(each.shape[3] * BLOCK == q.shape[3] and q.shape[3] % 64 == 0 and aligned(each, 4) for each in scales):
        return Refusal(f"a quantised cache has a scale for each {BLOCK} elements, in aligned pairs")
    if OverCache.pages(node).shape[1] > 1 and keys.shape[1] % 16:
        return Refusal("a page holds a multiple of 16 cells")
    return None


def _refuse_many(node: Node, chip: Chip) -> Refusal | None:
    if node.invariant or node.inputs[0].shape[1] < _FEWEST_PROMPT_TOKENS:
        return Refusal("it is for many tokens, which need not keep their bits in other batches")
    return _refuse_few(node, chip)


def _refuse_warpgroups(node: Node, chip: Chip) -> Refusal | None:
    if chip.capability != 90 or node.inputs[0].shape[3] not in (64, 128) or not _attention(node).scale > 1e-30:
        return Refusal("it is for compute capability 9.0, heads of 64 or 128, and a positive scale")
    return _refuse_many(node, chip)


def _builder(node: Node, setting: Setting, *, writes: bool) -> Builder:
    """What `heads.cuh` and `cells.cuh` need."""
    op, (q, keys, values, _, positions, *rest), *_ = parts_of(node)
    attention, scales, builder = _attention(node), _scales(node), Builder(setting)
    builder.define(**dict(zip(("SEQUENCES", "TOKENS", "HEADS", "SIZE"), q.shape, strict=True)))
    builder.define(
        **dict(zip(("PAGES", "PAGE", "KEY_HEADS"), keys.shape, strict=False)), CONTEXT=attention.context(node)
    )
    builder.define(SCALE=attention.scale / math.log(2), WINDOW=min(attention.window, 2**31 - 1), WRITES=writes)
    builder.views(q=q)
    builder.views(keys=keys, values=values, pages=attention.pages(node), positions=positions, early=True)
    builder.define(QUANTISED=bool(scales), BLOCK=BLOCK)
    if scales:
        builder.views(key_scales=scales[0], value_scales=scales[1], early=True)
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
    launch = builder.launch("write_caches", (ceil_div(2 * sequences * tokens * key_heads, warps),), 32 * warps)
    return [launch._replace(early=())]


def _few(node: Node, setting: Setting) -> Sequence[Launch]:
    op, (q, keys, *_), result, operands = parts_of(node)
    (sequences, tokens, heads, size), context, key_heads = q.shape, OverCache.context(node), keys.shape[2]
    rows, queries, pitch = sequences * tokens, tokens * heads // key_heads, 2 * (size + 8)
    # The warps and the splits set the order of sums, so they depend on neither the batch nor the context.
    warps = 8 if size <= 128 else 4
    # Decoding a quantised cache takes two blocks on each multiprocessor to keep up with memory.
    splits = min(max((2 if _scales(node) else 1) * setting.chip.multiprocessors // key_heads, 1), _MAX_SPLITS)
    teams = sequences * key_heads * ceil_div(queries, 8)
    most_blocks = max(_BLOCKS_EACH * setting.chip.multiprocessors // teams, 1)
    splits = splits if node.invariant else min(splits, most_blocks)
    parts = min(splits, 1 + ceil_div(max(context - _SOLO_CELLS, 0), 16 * warps))
    blocks = min(parts, most_blocks)
    # A warp has 16 keys and values as f16, or twice as many as codes with their scales.
    warp_bytes = 64 * (size + 16 + size // 16) if _scales(node) else 32 * pitch
    fixed_bytes, row_bytes = warps * warp_bytes + 8 * pitch + 4, size * 4
    most_tokens = min((setting.chip.block_shared_bytes() - fixed_bytes) // row_bytes, _MAX_WRITTEN_TOKENS)
    writes = isinstance(op, AttentionStep) and tokens <= most_tokens and rows <= _MAX_WRITTEN_ROWS
    builder = _builder(node, setting, writes=writes)
    builder.epilogue(result, operands, node.outputs[0])
    builder.define(WARPS=warps, SPLITS=splits, PARTS=parts, BLOCKS=blocks, SOLO_CELLS=_SOLO_CELLS)
    builder.pointer("partials", "float", Scratch("partials", teams * parts * (min(queries, 8) * size + 16) * 4))
    builder.pointer("arrivals", "u32", Scratch("arrivals", teams * 4))
    shared_bytes = fixed_bytes + (tokens if writes else 1) * row_bytes
    launch = builder.launch("attend_few", (teams, 1, blocks), 32 * warps, shared_bytes)
    return [launch] if writes else [*_write_caches(node, setting), launch]


def _many(node: Node, setting: Setting) -> Sequence[Launch]:
    _, (q, keys, *_), result, operands = parts_of(node)
    (sequences, tokens, heads, size), key_heads = q.shape, keys.shape[2]
    warps, cells = 4, 64 if size <= 128 else 16 if setting.chip.block_shared_bytes() < 104 << 10 else 32
    builder = _builder(node, setting, writes=False)
    builder.epilogue(result, operands, node.outputs[0])
    builder.define(WARPS=warps, CELLS=cells)
    blocks = sequences * key_heads * ceil_div(tokens * heads // key_heads, 16 * warps)
    shared_bytes = (16 * warps + 4 * cells) * 2 * (size + 8) + 8 * warps
    launch = builder.launch("attend_many", (blocks,), 32 * warps, shared_bytes)
    return [*_write_caches(node, setting), launch._replace(early=())]


def _by_warpgroups(node: Node, setting: Setting) -> Sequence[Launch]:
    _, (q, keys, *_), result, operands = parts_of(node)
    (sequences, tokens, heads, size), key_heads, held = q.shape, keys.shape[2], 128
    cells = 64 if _scales(node) and size == 128 else 128
    stages = 3 if cells * size == 128 * 128 else 4
    builder = _builder(node, setting, writes=False)
    builder.epilogue(result, operands, node.outputs[0])
    builder.define(CELLS=cells, STAGES=stages, SHUFFLED=node.outputs[0].storage in setting.narrowed)
    blocks = sequences * key_heads * ceil_div(tokens * heads // key_heads, held)
    shared_bytes = stages * (4 * cells * size + 16) + held * 2 * (size + 8) + 16
    launch = builder.launch("attend_warpgroups", (blocks,), 384, shared_bytes)
    return [*_write_caches(node, setting), launch._replace(early=())]


VARIANTS = (
    Variant("attend_warpgroups", (OverCache, AttentionStep), _refuse_warpgroups, _by_warpgroups, every_type=True),
    Variant("attend_many", (OverCache, AttentionStep), _refuse_many, _many, every_type=True),
    Variant("attend_few", (OverCache, AttentionStep), _refuse_few, _few, every_type=True),
)
