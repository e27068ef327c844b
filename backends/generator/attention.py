"""Attention over a cache, at a cost that follows the positions and with bits that follow nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from crosstie.backends import Node, Refusal, ceil_div, power_of_two
from crosstie.backends.dtypes import f32, u32
from crosstie.backends.expr import const
from crosstie.backends.generator.builder import Builder, Launch, Scratch, Variant, aligned
from crosstie.backends.generator.dialects import Target
from crosstie.backends.generator.elementwise import mapped
from crosstie.backends.ops import OverCache

MAX_HEAD_SIZE = 512
PROMPT_ROWS = 16
"""From this many rows on, there is enough work without splitting a row's cells."""
_THREADS, _TILE, _MAX_TOGETHER = 128, 32, 4
Arguments = Callable[[Builder, Node], None]
Way = Literal["whole_rows", "last_joins", "split_cells"]
"""A group takes all of a row's cells, or they are split, and joined by the last group or by another launch."""
WAYS: tuple[Way, ...] = ("whole_rows", "last_joins", "split_cells")


def is_prompt(node: Node) -> bool:
    sequences, tokens = node.inputs[0].shape[:2]
    return not node.invariant and sequences * tokens >= PROMPT_ROWS


def _refuse_codes(node: Node) -> Refusal | None:
    q, keys, values, _, _, scales, _ = node.inputs
    if not node.invariant and q.shape[1] >= PROMPT_ROWS:
        return Refusal("a prompt reads each cell many times, so its quantised cache is better decoded once")
    if keys.shape[3] // scales.shape[3] % 8 or not (aligned(keys) and aligned(values)):
        return Refusal("the kernel reads quantised caches in aligned runs of 8 that share a scale")
    return None


def refuse(node: Node, target: Target, *, way: Way) -> Refusal | None:
    if not target.dialect.grouped or max(target.threads, target.thread_limit) < _THREADS:
        return Refusal(f"the kernel needs groups of {_THREADS} threads")
    if node.inputs[1].dtype.integer and (refusal := _refuse_codes(node)):
        return refusal
    if node.inputs[0].shape[3] > MAX_HEAD_SIZE:
        return Refusal(f"the kernel holds heads of at most {MAX_HEAD_SIZE} elements")
    if way == "last_joins" and not target.dialect.groups_hand_over:
        return Refusal("the kernel needs groups that see each other's results")
    return Refusal("the kernel is for prompts") if way == "whole_rows" and not is_prompt(node) else None


def read_inputs(builder: Builder, node: Node) -> None:
    """Under the names that `attention_span.kernel` and `pages.kernel` use."""
    names = "q", "keys", "values", "pages", "positions", "keys_scales", "values_scales"
    for name, view in zip(names, node.inputs, strict=False):
        builder.read(name, OverCache.pages(node) if name == "pages" else view)


def span_of(node: Node) -> dict[str, Any]:
    """What a kernel needs to find the cells that a query sees."""
    assert isinstance(node.op, OverCache)
    return {"context": node.op.context(node), "window": min(node.op.window, 2**31 - 1)}


def launches(
    node: Node,
    target: Target,
    *,
    way: Way,
    arguments: Arguments = read_inputs,
    template: str = "attention",
    **context: Any,
) -> Sequence[Launch]:
    """`arguments` gives the kernel its inputs. Another `template` extends `attention.kernel`, and sees `context`."""
    assert isinstance(node.op, OverCache)
    (q, keys, values, _, positions, *_), (y,) = node.inputs, node.outputs
    (sequences, tokens, heads, size), key_heads = q.shape, keys.shape[2]
    splits = 1 if way == "whole_rows" else 2 if target.software else 32
    sharing = heads // key_heads
    bundles = ceil_div(sharing, _MAX_TOGETHER if size <= 256 else 2)
    span: dict[str, Any] = span_of(node) | {"splits": splits}

    target = replace(target, threads=_THREADS)
    scratch, builder = Scratch(), Builder(target, _THREADS)
    statistics = scratch.take((sequences * tokens * heads, splits, 2), f32)
    partials = scratch.take((sequences * tokens * heads, splits, size), f32)
    arguments(builder, node)
    row_groups, before = sequences * tokens * key_heads * bundles, []
    if way != "whole_rows":
        builder.write("statistics", statistics)
        builder.write("partials", partials)
    if way == "last_joins":
        # The zeros depend on nothing, so they are written beside the launch before them.
        before = [mapped(target, const(0, u32), [], builder.write("arrivals", scratch.take((row_groups,), u32)))]
    if way != "split_cells":
        builder.write("y", y)
    attending = builder.launch(
        template,
        row_groups * splits,
        **span,
        **context,
        scale=node.op.scale,
        size=size,
        key_heads=key_heads,
        sharing=sharing,
        bundles=bundles,
        together=ceil_div(sharing, bundles),
        teams=min(_THREADS // power_of_two(ceil_div(size, 4)), _TILE),
        whole={name: size % 8 == 0 and aligned(view) for name, view in (("q", q), ("keys", keys), ("values", values))},
    )
    if way != "split_cells":
        return [*before, attending]
    join = Builder(target, _THREADS)
    join.read("positions", positions)
    join.read("statistics", statistics)
    join.read("partials", partials)
    join.write("y", y)
    return [attending, join.launch("attention_join", ceil_div(y.size, _THREADS), **span)]


VARIANTS = tuple(
    Variant(way, OverCache, partial(refuse, way=way), partial(launches, way=way), every_type=True) for way in WAYS
)
