"""What stands round the products of a mixture of experts: the rules that join it, and two small kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import crosstie as ct
from crosstie import Tensor
from crosstie.backends import Example, Node, Proposal, Refusal, Replace, Surroundings, rule
from crosstie.backends.cuda.builder import MAX_GRID_Y, Builder, Chip, Launch, Setting, Variant
from crosstie.backends.cuda.ops import ExpertProducts, Mixture, NormAndScores, parts_of
from crosstie.backends.dtypes import f16, f32
from crosstie.backends.expr import arg
from crosstie.backends.generator import aligned, ceil_div
from crosstie.backends.ops import ExpertLinear, Linear, Map, MapReduce, Reduce, RmsNorm, Softmax

_MAX_SCORES, _MAX_CHOSEN, _MAX_PRODUCTS = 1024, 32, 2
_THREADS = 256


def _example(function: Callable[..., Any]) -> Example:
    """On three rows that each choose two of four experts."""

    def drawn(rng: np.random.Generator) -> tuple[Callable[..., Any], Sequence[Any]]:
        stacks = [ct.constant(rng.normal(0, 0.1, (4, 48, 128)), f16) for _ in range(2)]
        return function, [
            rng.normal(0, 1, (3, 1, 128)).astype(np.float32),
            rng.integers(0, 4, (3, 2), np.int32),
            stacks,
        ]

    return drawn


def _routed(x: Tensor, ids: Tensor, stacks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    normed = ct.rms_norm(x, ct.constant(np.linspace(0.5, 1.5, 128), f32))
    router = ct.constant(np.sin(np.arange(512)).reshape(4, 128), f32)
    return ct.linear(normed, router), ct.expert_linear(normed, stacks[0], ids)


def _gated(x: Tensor, ids: Tensor, stacks: Sequence[Tensor]) -> Tensor:
    gate, up = (ct.expert_linear(x, stack, ids) for stack in stacks)
    return ct.silu(gate) * up


def _mixed(x: Tensor, ids: Tensor, stacks: Sequence[Tensor]) -> Tensor:
    return ct.sum(ct.expert_linear(x, stacks[0], ids) * ct.softmax(x[:, 0, :2])[..., None], axis=1)


@rule(Linear, example=_example(_routed))
def norm_beside_router(node: Node, graph: Surroundings) -> Proposal:
    """The norm is also read by the experts, so it cannot just go into the router's product."""
    rows, norm = node.inputs[0], graph.producer(node.inputs[0])
    if not (node.op == Linear() and node.inputs[1].dtype is f32 and rows.whole):
        return None
    if not (norm and isinstance(norm.op, RmsNorm) and norm.inputs[1:] and norm.inputs[0].shape[-1] == rows.shape[1]):
        return None
    x = norm.inputs[0].reshaped(rows.shape)
    if x is None or not any(isinstance(reader.op, ExpertLinear) for reader in graph.readers(rows)):
        return None
    fused = Node(NormAndScores(norm.op.eps), (x, norm.inputs[1], node.inputs[1]), (rows, *node.outputs))
    return Replace([norm, node], [fused])


@rule((Reduce, MapReduce), example=_example(_mixed))
def weights_into_mixture(node: Node, graph: Surroundings) -> Proposal:
    old = [node] if node.body else [each for each in (graph.producer(node.inputs[0]), node) if each]
    parts = [part for each in old for part in each.body or (each,)]
    if [part.op for part in parts] != [Map(arg(0) * arg(1)), Reduce("sum")]:
        return None
    (results, spread), (weighted,), (terms,) = parts[0].inputs, parts[0].outputs, parts[1].inputs
    experts = graph.producer(results)
    if not (experts and isinstance(experts.op, ExpertLinear) and results == experts.outputs[0]):
        return None
    by_column = weighted._replace(shape=_swapped(weighted.shape), strides=_swapped(weighted.strides))
    if spread.strides[2] or terms != by_column or any(view.dtype is not f32 for view in (spread, *node.outputs)):
        return None
    weights, output = spread._replace(shape=spread.shape[:2], strides=spread.strides[:2]), parts[1].outputs
    proposals = [Replace(old, [Node(Mixture(False), (results, weights), output)])]
    softmax = graph.producer(weights)
    if softmax and isinstance(softmax.op, Softmax) and weights.whole and softmax.outputs[0].shape == weights.shape:
        proposals.insert(0, Replace([softmax, *old], [Node(Mixture(True), (results, *softmax.inputs), output)]))
    return proposals


def _swapped(axes: tuple[int, ...]) -> tuple[int, ...]:
    return axes[0], axes[2], axes[1]


@rule(Map, example=_example(_gated))
def map_into_experts(node: Node, graph: Surroundings) -> Proposal:
    assert isinstance(node.op, Map)
    makers = {view: graph.producer(view) for view in node.inputs}
    made = {view: each for view, each in makers.items() if each and isinstance(each.op, ExpertLinear)}
    if not 0 < len(made) <= _MAX_PRODUCTS or any(view != each.outputs[0] for view, each in made.items()):
        return None
    sources = {(each.inputs[0], each.inputs[2], each.inputs[1].shape) for each in made.values()}
    if len(sources) > 1 or node.outputs[0].dtype is not f32 or node.op.expr.dtype is not f32:
        return None
    (x, ids, _), operands = sources.pop(), [view for view in makers if view not in made]
    order = [*made, *operands]
    result = node.op.expr.substitute({i: arg(order.index(view), view.dtype) for i, view in enumerate(node.inputs)})
    inputs = (x, *(each.inputs[1] for each in made.values()), *operands, ids)
    return Replace([*made.values(), node], [Node(ExpertProducts(len(made), result), inputs, node.outputs)])


def _refuse_scores(node: Node, chip: Chip) -> Refusal | None:
    x, _, weight = node.inputs
    if not 0 < weight.shape[0] <= _MAX_SCORES or x.shape[1] % 4:
        return Refusal(f"it gives up to {_MAX_SCORES} scores, of rows that are a multiple of 4 long")
    return None if all(v.dtype is f32 and aligned(v) for v in node.inputs) else Refusal("it reads aligned rows of f32")


def _scores(node: Node, setting: Setting) -> Sequence[Launch]:
    assert isinstance(node.op, NormAndScores)
    (x, norm, weight), (normed, scores), builder, warps = node.inputs, node.outputs, Builder(setting), 4
    (rows, depth), columns = x.shape, weight.shape[0]
    held, width = min(rows, 4), 1 if rows <= 8 else 4 if rows <= 128 else 8
    builder.define(ROWS=rows, K=depth, COLUMNS=columns, HELD=held, WIDTH=width, WARPS=warps, NORMED=False)
    builder.define(EPS=float(node.op.eps))
    builder.views(x=x, normed=normed, scores=scores)
    builder.views(norm=norm, weight=weight, early=True)
    grid = (ceil_div(rows, held), ceil_div(columns, width))
    return [builder.launch("score_rows", grid, 32 * warps, 4 * warps * held * (width + 1))]


def _refuse_mixture(node: Node, chip: Chip) -> Refusal | None:
    _, chosen, columns = node.inputs[0].shape
    if chosen > _MAX_CHOSEN or columns > MAX_GRID_Y * _THREADS:
        return Refusal(f"it adds up to {_MAX_CHOSEN} experts, of up to {MAX_GRID_Y * _THREADS:,} columns")
    return None


def _mixture(node: Node, setting: Setting) -> Sequence[Launch]:
    op, (results, weights), result, operands = parts_of(node)
    assert isinstance(op, Mixture)
    (rows, chosen, columns), builder = results.shape, Builder(setting)
    builder.define(THREADS=_THREADS, CHOSEN=chosen, COLUMNS=columns, SOFTMAX=op.softmax)
    builder.views(results=results, weights=weights)
    builder.epilogue(result, operands, node.outputs[0])
    return [builder.launch("mix_experts", (rows, ceil_div(columns, _THREADS)), _THREADS)]


RULES = (norm_beside_router, weights_into_mixture, map_into_experts)
VARIANTS = (
    Variant("score_rows", NormAndScores, _refuse_scores, _scores),
    Variant("mix_experts", Mixture, _refuse_mixture, _mixture),
)
