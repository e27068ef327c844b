"""Steps for kernels/linear.c."""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from crosstie.backends import Node, View
from crosstie.backends.cpu.compiler import Symbol, tuned
from crosstie.backends.cpu.steps import Binding, Field, PointerTo, Shared, Step
from crosstie.backends.cpu.tiles import RUN, weights_fields
from crosstie.backends.cpu.variant import Variant
from crosstie.backends.dtypes import f32
from crosstie.backends.expr import Expr
from crosstie.backends.generator import ceil_div, render, round_up
from crosstie.backends.ops import Embed, ExpertLinear, Linear

ITEM, TOKENS, STRIP, MAX_ARGUMENTS = 16, 64, 64, 16
_SLOT = TOKENS * STRIP
_QUANTISED_RUN_BYTES = 48
PREPARED_FROM = 8
"""Rows, from which preparing them once is worth a step of its own."""
MAX_COLUMNS = 2**17
"""Each thread holds whole rows of a tile and of a group, so longer ones go to the generated kernels."""


class _Room(NamedTuple):
    group: int = 0
    slots: int = 0
    quantised: bool = False
    floats: bool = False

    @staticmethod
    def of(rows: int, weights: Sequence[View], slots: int = 1) -> "_Room":
        """Groups of tokens are about equal, and hold whole fours where there are several."""
        kinds, groups = {view.dtype.quantised for view in weights}, ceil_div(rows, TOKENS)
        return _Room(min(round_up(ceil_div(rows, groups), 4), rows), slots, True in kinds, False in kinds)

    def group_bytes(self, columns: int) -> int:
        """What `place_activations` carves."""
        runs = self.group * ceil_div(columns, RUN)
        return self.quantised * round_up(runs * _QUANTISED_RUN_BYTES, 64) + self.floats * runs * RUN * 4

    def scratch_bytes(self, columns: int, lanes: int) -> int:
        """What `lay_out` carves."""
        return 4 * ((2 + 2 * lanes) * round_up(columns, RUN) + self.slots * _SLOT) + self.group_bytes(columns)


@functools.lru_cache(1024)
def _epilogue(result: Expr, prelude: str) -> Symbol:
    """It takes the arguments that the result reads, in rising order."""
    statements, value = render(result, {index: f"arguments[{i * _SLOT} + e]" for i, index in enumerate(result.reads)})
    loop = f"for (wide_t e = 0; e < count; e++) {{\n{statements}\nresults[e] = {value};\n}}"
    name = f"epilogue_{hashlib.sha256(loop.encode()).hexdigest()[:16]}"
    signature = f"void {name}(const float *restrict arguments, float *restrict results, wide_t count)"
    return Symbol(name, prelude, f"{signature} {{\n{loop}\n}}")


def _short_rows(node: Node) -> bool:
    return node.inputs[0].shape[-1] <= MAX_COLUMNS


def _fits_linear(node: Node) -> bool:
    assert isinstance(node.op, Linear)
    return (
        _short_rows(node)
        and all(view.dtype.floating for view in node.op.parts(node).operands)
        and all(view.dtype is f32 for view in node.outputs)
        and all(result.dtype is f32 and len(result.reads) <= MAX_ARGUMENTS for result in node.op.results)
    )


def _linear(node: Node, binding: Binding) -> list[Step]:
    op = node.op
    assert isinstance(op, Linear)
    parts = op.parts(node)
    x, norm, weights, _ = parts
    rows, columns = x.shape
    room = _Room.of(rows, weights, 1 + max(len(result.reads) for result in op.results))
    groups, group_bytes = ceil_div(rows, room.group), room.group_bytes(columns)
    prepared = Shared(groups * group_bytes) if rows >= PREPARED_FROM else 0
    arguments: list[Field] = [binding.array(x), binding.array(norm), prepared]
    for result, output in zip(op.results, node.outputs, strict=True):
        products = [PointerTo(weights_fields(view, binding)) for view in parts.weights_of(result).values()]
        others = [PointerTo([binding.array(view)]) for view in parts.operands_of(result).values()]
        epilogue = 0 if result.op == "arg" else _epilogue(result, binding.prelude)
        arguments += binding.array(output), epilogue, len(products), len(others)
        for pointers in (products, others):
            arguments += *pointers, bytes(8 * (MAX_ARGUMENTS - len(pointers)))
    items = sum(ceil_div(out.shape[1], ITEM) for out in node.outputs)
    scratch = room.scratch_bytes(columns, binding.lanes)
    parameters = [*room, items, group_bytes, norm is not None, float(op.eps or 0)]
    fours, cost = groups * ceil_div(room.group, 4) if prepared else 0, rows * sum(view.size for view in weights) // 4
    return [
        Step(tuned("linear.c", "prepare_linear"), arguments, parameters, fours, 4 * x.size, scratch),
        Step(tuned("linear.c", "linear"), arguments, parameters, groups * items, cost, scratch),
    ]


def _expert_linear(node: Node, binding: Binding) -> list[Step]:
    x, weights, ids, output = node.views
    room = _Room.of(ids.size, [weights])
    arguments = [*map(binding.array, (x, ids, output)), *weights_fields(weights, binding)]
    scratch = room.scratch_bytes(x.shape[2], binding.lanes) + round_up(8 * ids.size, 64) + 8 * (weights.shape[0] + 1)
    items, cost = ids.size * ceil_div(output.shape[2], ITEM), output.size * x.shape[2] // 4
    return [Step(tuned("linear.c", "expert_linear"), arguments, room, items, cost, scratch)]


def _embed(node: Node, binding: Binding) -> list[Step]:
    table, ids, output = node.views
    arguments = [binding.array(ids), binding.array(output), *weights_fields(table, binding)]
    scratch = _Room().scratch_bytes(table.shape[1], binding.lanes)
    return [Step(tuned("linear.c", "embed"), arguments, [], ids.size, 4 * output.size, scratch)]


def reads_tiles(node: Node, index: int) -> bool:
    """Whether input `index` is a weight that the node's kernel would rather have in tiles."""
    return node.kernel in ("tiled", "blocked") and index in node.op.weight_inputs


VARIANTS = (
    Variant("tiled", Linear, _linear, _fits_linear),
    Variant("tiled", ExpertLinear, _expert_linear, _short_rows),
    Variant("tiled", Embed, _embed, _short_rows),
)
