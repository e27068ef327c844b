"""Rotary positions, alone or in one launch with the norms before them and the cache writes after them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from crosstie import Tensor, cached_attention, constant, rms_norm, rope, scatter
from crosstie.backends import Node, Op, Proposal, Replace, Surroundings, View, ceil_div, rule
from crosstie.backends.dtypes import f16, f32
from crosstie.backends.generator.builder import Builder, Launch, Variant, generic
from crosstie.backends.generator.dialects import Target
from crosstie.backends.ops import OverCache, RmsNorm, Rope, Scatter


@dataclass(frozen=True)
class RopeIntoCache(Op):
    """(table, positions, cells, q, k, v, *norm weights) -> rotated q, and the caches with rotated k and v at `cells`.

    q and k are first RMS-normed where their `eps` is given.
    """

    name = "rope_into_cache"
    interleaved: bool
    eps: tuple[float | None, float | None]

    @property
    def keeps_output(self) -> bool:
        return True


class Part(NamedTuple):
    name: str
    source: View
    target: View
    rotated: bool = True
    cached: bool = False
    eps: float | None = None
    norm: View | None = None
    groups: int = 0


def lanes_for(target: Target) -> int:
    """The threads that share a head. They set the order in which its norm is summed."""
    if not target.dialect.grouped:
        return 1
    return max(min(target.subgroup, 32), 1) if target.software else 32


def read_part(builder: Builder, part: Part) -> None:
    """Under the names that `heads.kernel` uses."""
    builder.read(part.name, part.source)
    if part.norm:
        builder.read(f"{part.name}_norm", part.norm)


def _launch(target: Target, interleaved: bool, indices: Sequence[View], parts: Sequence[Part]) -> Sequence[Launch]:
    builder, lanes = Builder(target, 32 if target.software else 128), lanes_for(target)
    for name, view in zip(("table", "positions", "cells"), indices, strict=False):
        builder.read(name, view)
    for part in parts:
        read_part(builder, part)
        builder.write(f"{part.name}_to", part.target)
    parts = [part._replace(groups=ceil_div(part.source.shape[1] * lanes, builder.threads)) for part in parts]
    groups = parts[0].source.shape[0] * sum(part.groups for part in parts)
    return [builder.launch("rope", groups, parts=parts, lanes=lanes, interleaved=interleaved)]


def _alone(node: Node, target: Target) -> Sequence[Launch]:
    assert isinstance(node.op, Rope)
    return _launch(target, node.op.interleaved, node.inputs[1:], [Part("x", node.inputs[0], node.outputs[0])])


def parts_of(node: Node) -> list[Part]:
    """The queries, keys and values of a `RopeIntoCache`."""
    assert isinstance(node.op, RopeIntoCache)
    (q, k, v), (rotated, keys, values), weights = node.inputs[3:6], node.outputs, iter(node.inputs[6:])
    q_norm, k_norm = ((eps, None if eps is None else next(weights)) for eps in node.op.eps)
    return [
        Part("q", q, rotated, True, False, *q_norm),
        Part("new_keys", k, keys, True, True, *k_norm),
        Part("new_values", v, values, False, True),
    ]


def _into_cache(node: Node, target: Target) -> Sequence[Launch]:
    assert isinstance(node.op, RopeIntoCache)
    return _launch(target, node.op.interleaved, node.inputs[:3], parts_of(node))


class _Chain(NamedTuple):
    """A rope, and the norm before it if there is one."""

    nodes: tuple[Node, ...]
    source: View
    eps: float | None = None
    weights: tuple[View, ...] = ()


def _chain(view: View, graph: Surroundings) -> _Chain | None:
    turn = graph.producer(view)
    if turn is None or not isinstance(turn.op, Rope) or not view.whole:
        return None
    x = turn.inputs[0]
    norm = graph.producer(x)
    if norm and isinstance(norm.op, RmsNorm) and norm.inputs[1:] and x.whole and norm.outputs[0].whole:
        source = norm.inputs[0].reshaped(x.shape) if norm.inputs[0].shape[-1] == x.shape[-1] else None
        if source and list(graph.readers(x)) == [turn] and not graph.is_output(x):
            return _Chain((norm, turn), source, norm.op.eps, norm.inputs[1:])
    return _Chain((turn,), x)


def _joined(q: _Chain, key_write: Node, value_write: Node, graph: Surroundings) -> Replace | None:
    k, turn = _chain(key_write.inputs[0], graph), q.nodes[-1]
    if k is None or k.nodes[-1] is turn or (k.nodes[-1].op, k.nodes[-1].inputs[1:]) != (turn.op, turn.inputs[1:]):
        return None
    (rotated, cells), (v, value_cells) = key_write.inputs, value_write.inputs
    if cells != value_cells or key_write is value_write or not rotated.shape == v.shape == k.source.shape:
        return None
    assert isinstance(turn.op, Rope)
    inputs = (*turn.inputs[1:], cells, q.source, k.source, v, *q.weights, *k.weights)
    outputs = (*turn.outputs, *key_write.outputs, *value_write.outputs)
    fused = Node(RopeIntoCache(turn.op.interleaved, (q.eps, k.eps)), inputs, outputs)
    return Replace([*q.nodes, *k.nodes, key_write, value_write], [fused])


def _layer(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, table: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    tokens = q.shape[1]
    positions, cells = constant([[17, 18, -1][:tokens]]), constant([41, 42, -1][:tokens])
    q, k = (rope(rms_norm(x, weight), table, positions) for x in (q, k))
    for cache, rows in ((keys, k), (values, v)):
        scatter(cache.reshape(48, 2, 64), cells, rows.reshape(tokens, 2, 64))
    return cached_attention(q, keys, values, constant([1]), positions)


def attention_layer_example(rng: np.random.Generator, tokens: int = 3) -> tuple[Any, Sequence[Any]]:
    shapes = [*((1, tokens, heads, 64) for heads in (4, 2, 2)), (64,), (24, 16, 2), (2, 24, 2, 64), (2, 24, 2, 64)]
    types = [f32] * 5 + [f16] * 2
    return _layer, [rng.normal(0, 0.5, shape).astype(t.stored_as) for shape, t in zip(shapes, types, strict=True)]


@rule(OverCache, example=attention_layer_example)
def rope_into_cache(node: Node, graph: Surroundings) -> Proposal:
    q = _chain(node.inputs[0], graph)
    if q is None:
        return None
    key_writes, value_writes = (
        [write for write in graph.writers(cache) if isinstance(write.op, Scatter)] for cache in node.inputs[1:3]
    )
    return [found for key in key_writes for value in value_writes if (found := _joined(q, key, value, graph))]


VARIANTS: tuple[Variant, ...] = (generic(Rope, _alone), generic(RopeIntoCache, _into_cache))
RULES = (rope_into_cache,)
