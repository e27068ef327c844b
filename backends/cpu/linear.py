"""Steps for kernels/linear.c."""

import functools
import hashlib
import math
from collections.abc import Sequence

from crosstie.backends.cpu.compiler import Symbol, tuned
from crosstie.backends.cpu.steps import Binding, Field, PointerTo, Step, permuted, pieces, round_up, with_leading_axes
from crosstie.backends.cpu.tiles import weights_fields
from crosstie.backends.cpu.variant import Variant
from crosstie.backends.generator.expressions import render
from crosstie.core.dtypes import f32
from crosstie.core.expr import Expr
from crosstie.core.graph import Node, View
from crosstie.core.ops import Embed, ExpertLinear, Linear, Matmul

ITEM, TOKENS, STRIP, RUN, MAX_ARGUMENTS = 16, 64, 64, 32, 16
_SLOT = TOKENS * STRIP
_QUANTISED_RUN_BYTES = 48


def _room(rows: int, weights: Sequence[View], slots: int) -> tuple[int, int, bool, bool]:
    """A `Room`, whose groups of tokens are about equal."""
    kinds = {view.dtype.quantised for view in weights}
    return pieces(rows, pieces(rows, TOKENS)), slots, True in kinds, False in kinds


def _bench_bytes(room: tuple[int, int, bool, bool], columns: int, lanes: int) -> int:
    """What `lay_out` carves, with room to align each piece."""
    group, slots, quantised, floats = room
    per_run = (2 + lanes + group * floats) * RUN * 4 + group * quantised * _QUANTISED_RUN_BYTES
    return pieces(columns, RUN) * per_run + slots * _SLOT * 4 + 512


@functools.cache
def _epilogue(result: Expr, prelude: str) -> Symbol:
    """It takes the arguments that the result reads, in rising order."""
    statements, value = render(result, {index: f"arguments[{i * _SLOT} + e]" for i, index in enumerate(result.reads)})
    loop = f"for (wide_t e = 0; e < count; e++) {{\n{statements}\nresults[e] = {value};\n}}"
    name = f"epilogue_{hashlib.sha256(loop.encode()).hexdigest()[:16]}"
    signature = f"void {name}(const float *restrict arguments, float *restrict results, wide_t count)"
    return Symbol(name, prelude, f"{signature} {{\n{loop}\n}}")


def _fits_linear(node: Node) -> bool:
    assert isinstance(node.op, Linear)
    return (
        all(view.dtype.floating for view in node.op.parts(node).operands)
        and all(view.dtype is f32 for view in node.outputs)
        and all(result.dtype is f32 and len(result.reads) <= MAX_ARGUMENTS for result in node.op.results)
    )


def _linear(node: Node, binding: Binding) -> list[Step]:
    op = node.op
    assert isinstance(op, Linear)
    x, norm, weights, operands = op.parts(node)
    arguments: list[Field] = [binding.array(x), binding.array(norm)]
    for result, output in zip(op.results, node.outputs, strict=True):
        products = [PointerTo(weights_fields(weights[i], binding)) for i in result.reads if i < op.products]
        others = [PointerTo([binding.array(operands[i - op.products])]) for i in result.reads if i >= op.products]
        epilogue = 0 if result.op == "arg" else _epilogue(result, binding.prelude)
        arguments += binding.array(output), epilogue, len(products), len(others)
        for pointers in (products, others):
            arguments += *pointers, bytes(8 * (MAX_ARGUMENTS - len(pointers)))
    rows, columns = x.shape
    room = _room(rows, weights, 1 + max(len(result.reads) for result in op.results))
    items = sum(pieces(output.shape[1], ITEM) for output in node.outputs)
    parameters = [*room, items, norm is not None, float(op.eps or 0)]
    cost, scratch = rows * sum(view.size for view in weights) // 4, _bench_bytes(room, columns, binding.lanes)
    return [Step(tuned("linear.c", "linear"), arguments, parameters, items * pieces(rows, room[0]), cost, scratch)]


def _matmul(node: Node, binding: Binding) -> list[Step]:
    views = with_leading_axes(2, 2, *node.views)
    assert views is not None
    x, weights, output = views[0], permuted(views[1], 0, 1, 3, 2), views[2]
    room = _room(x.shape[2], [weights], 1)
    arguments = [binding.array(x), binding.array(output), *weights_fields(weights, binding)]
    items = math.prod(x.shape[:2]) * pieces(x.shape[2], room[0]) * pieces(output.shape[3], ITEM)
    scratch = _bench_bytes(room, x.shape[3], binding.lanes)
    return [Step(tuned("linear.c", "matmul"), arguments, room, items, output.size * x.shape[3] // 4, scratch)]


def _expert_linear(node: Node, binding: Binding) -> list[Step]:
    x, weights, ids, output = node.views
    room = _room(ids.size, [weights], 1)
    arguments = [*map(binding.array, (x, ids, output)), *weights_fields(weights, binding)]
    scratch = _bench_bytes(room, x.shape[2], binding.lanes) + round_up(8 * ids.size, 64) + 8 * (weights.shape[0] + 1)
    items, cost = ids.size * pieces(output.shape[2], ITEM), output.size * x.shape[2] // 4
    return [Step(tuned("linear.c", "expert_linear"), arguments, room, items, cost, scratch)]


def _embed(node: Node, binding: Binding) -> list[Step]:
    table, ids, output = node.views
    arguments = [binding.array(ids), binding.array(output), *weights_fields(table, binding)]
    scratch = _bench_bytes((0, 0, False, False), table.shape[1], binding.lanes)
    return [Step(tuned("linear.c", "embed"), arguments, [], ids.size, 4 * output.size, scratch)]


def reads_tiles(node: Node, index: int) -> bool:
    """Whether input `index` is a weight that the node's kernel would rather have in tiles."""
    if node.kernel == "tiled" and isinstance(node.op, Linear):
        return 0 <= index - (1 if node.op.eps is None else 2) < node.op.products
    return node.kernel == "tiled" and index in node.op.weight_inputs


VARIANTS = (
    Variant("tiled", Linear, _linear, _fits_linear),
    Variant("tiled", Matmul, _matmul, lambda node: with_leading_axes(2, 2, *node.views) is not None),
    Variant("tiled", ExpertLinear, _expert_linear),
    Variant("tiled", Embed, _embed),
)
