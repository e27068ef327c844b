"""Attention that also rotates one token and writes it to the caches, which saves a launch in each layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from crosstie.backends import Node, Op, Proposal, Refusal, Replace, Surroundings, rule
from crosstie.backends.dtypes import f16
from crosstie.backends.generator import attention, rope
from crosstie.backends.generator.builder import Builder, Launch, Variant
from crosstie.backends.generator.dialects import Target
from crosstie.backends.ops import OverCache

_OWN_ARRAYS: dict[attention.Way, int] = {"last_joins": 4, "split_cells": 2}
"""Those that the kernel takes beside the node's inputs."""


@dataclass(frozen=True)
class TokenAttention(Op):
    """(keys, values, pages, positions, *the inputs of `writing`) -> the result, and the caches as rows of cells."""

    name = "token_attention"
    attention: OverCache
    writing: rope.RopeIntoCache

    @property
    def keeps_output(self) -> bool:
        return True


def _halves(node: Node) -> tuple[Node, Node]:
    """The writing and the attention, which here both have the queries before their rotation."""
    assert isinstance(node.op, TokenAttention)
    (y, *caches), q = node.outputs, node.inputs[7]
    queries = q._replace(shape=(1, *q.shape), strides=(0, *q.strides))
    writing = Node(node.op.writing, node.inputs[4:], (q, *caches))
    return writing, Node(node.op.attention, (queries, *node.inputs[:4]), (y,), node.invariant)


def _refuse(node: Node, target: Target, *, way: attention.Way) -> Refusal | None:
    if len(node.inputs) + _OWN_ARRAYS[way] > target.dialect.max_arguments:
        return Refusal(f"a kernel takes at most {target.dialect.max_arguments} arrays")
    return attention.refuse(_halves(node)[1], target, way=way)


def _build(node: Node, target: Target, *, way: attention.Way) -> Sequence[Launch]:
    assert isinstance(node.op, TokenAttention)
    writing, attending = _halves(node)
    parts = rope.parts_of(writing)

    def arguments(builder: Builder, attending: Node) -> None:
        _, keys, values, _, positions = attending.inputs
        builder.write("keys", keys)
        builder.write("values", values)
        builder.read("pages", OverCache.pages(attending))
        builder.read("positions", positions)
        for name, view in zip(("table", "table_rows", "cells"), writing.inputs, strict=False):
            builder.read(name, view)
        for part in parts:
            rope.read_part(builder, part)

    return attention.launches(
        attending,
        target,
        way=way,
        arguments=arguments,
        template="token_attention",
        parts=parts,
        lanes=rope.lanes_for(target),
        interleaved=node.op.writing.interleaved,
    )


@rule(OverCache, example=partial(rope.attention_layer_example, tokens=1))
def token_into_attention(node: Node, graph: Surroundings) -> Proposal:
    assert isinstance(node.op, OverCache)
    q, *caches = node.inputs[:3]
    writing = graph.producer(q)
    if not (writing and isinstance(writing.op, rope.RopeIntoCache) and q.shape[:2] == (1, 1) and q.whole):
        return None
    cells = [cache.reshaped((cache.shape[0] * cache.shape[1], *cache.shape[2:])) for cache in caches]
    if cells != [*writing.outputs[1:]] or writing.outputs[0].shape != q.shape[1:]:
        return None
    if q.shape[3] % 8 or any(cache.dtype is not f16 for cache in caches):
        return None
    inputs, outputs = (*node.inputs[1:], *writing.inputs), (*node.outputs, *writing.outputs[1:])
    return Replace([writing, node], [Node(TokenAttention(node.op, writing.op), inputs, outputs)])


VARIANTS = tuple(
    Variant(way, TokenAttention, partial(_refuse, way=way), partial(_build, way=way)) for way in _OWN_ARRAYS
)
RULES = (token_into_attention,)
