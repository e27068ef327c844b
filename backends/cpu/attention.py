"""Steps for kernels/attend_few.c and attend_many.c."""

from typing import NamedTuple

from crosstie.backends import Node, View
from crosstie.backends.cpu.compiler import tuned
from crosstie.backends.cpu.steps import Binding, Field, Shared, Step, permuted
from crosstie.backends.cpu.variant import Variant
from crosstie.backends.generator import ceil_div, round_up
from crosstie.backends.ops import Attention, OverCache

CHUNK, PARTS, FEW, MANY = 32, 4, 32, 64
MANY_FROM = 16
"""Queries for each key head, from which they fill the lanes well enough."""
_TEAM_BYTES = 2048
"""How much of each cell an item of `attend_few` reads."""
_BLOCK_BYTES = 64 + 40 * MANY


class _Operands(NamedTuple):
    """As the kernel's `Arguments`, with tokens before heads."""

    q: View
    output: View
    keys: View
    values: View
    mask: View | None = None
    pages: View | None = None
    positions: View | None = None
    key_scales: View | None = None
    value_scales: View | None = None

    @staticmethod
    def of(node: Node) -> "_Operands":
        if isinstance(node.op, OverCache):
            q, keys, values, _, positions, *scales, output = node.views
            return _Operands(q, output, keys, values, None, node.op.pages(node), positions, *scales)
        q, keys, values, *mask, output = (permuted(view, 0, 2, 1, 3) for view in node.views)
        return _Operands(q, output, keys, values, *mask)

    @property
    def queries(self) -> int:
        return self.q.shape[1] * self.q.shape[2] // self.keys.shape[2]

    @property
    def cost(self) -> int:
        return self.q.size * self.keys.shape[1] * (self.pages.shape[1] if self.pages else 1)

    def blocks(self, limit: int) -> int:
        return self.q.shape[0] * self.keys.shape[2] * ceil_div(self.queries, limit)

    def padded_sizes(self, lanes: int) -> tuple[int, int]:
        return round_up(self.q.shape[3], 4 * lanes), round_up(self.values.shape[3], 4 * lanes)


def _parameters(node: Node) -> list[Field]:
    if isinstance(node.op, OverCache):
        return [float(node.op.scale), min(node.op.window, 2**31), True]
    assert isinstance(node.op, Attention)
    return [float(node.op.scale), 0, node.op.causal]


def _few(node: Node, binding: Binding) -> list[Step]:
    operands = _Operands.of(node)
    blocks, sizes = operands.blocks(FEW), operands.padded_sizes(binding.lanes)
    floats = blocks * PARTS * min(operands.queries, FEW) * (sizes[1] + 2 * binding.lanes)
    arguments: list[Field] = [*map(binding.array, operands), Shared(4 * floats)]
    key_heads = operands.keys.shape[2]
    heads = min(key_heads, ceil_div(_TEAM_BYTES, 2 * sizes[0]), max(blocks * PARTS // (2 * binding.threads), 1))
    parameters, items = [*_parameters(node), heads], blocks // key_heads * ceil_div(key_heads, heads) * PARTS
    scratch = heads * (_BLOCK_BYTES + 4 * FEW * sizes[0]) + 4 * CHUNK * sum(sizes)
    return [
        Step(tuned("attend_few.c", "attend_few"), arguments, parameters, items, operands.cost, scratch),
        Step(tuned("attend_few.c", "join_parts"), arguments, parameters, blocks, floats, scratch),
    ]


def _many(node: Node, binding: Binding) -> list[Step]:
    operands = _Operands.of(node)
    arguments: list[Field] = [*map(binding.array, operands), 0]
    kernel = tuned("attend_many.c", "attend_many")
    scratch = 4 * (CHUNK + MANY) * sum(operands.padded_sizes(binding.lanes))
    return [Step(kernel, arguments, _parameters(node), operands.blocks(MANY), operands.cost, scratch)]


def _has_many(node: Node) -> bool:
    # The two kernels round differently, so rows that must keep their bits always take the other.
    return not node.invariant and _Operands.of(node).queries >= MANY_FROM


VARIANTS = (
    Variant("many_queries", Attention, _many, _has_many),
    Variant("few_queries", Attention, _few),
    Variant("many_queries", OverCache, _many, _has_many, every_type=True),
    Variant("few_queries", OverCache, _few, every_type=True),
)
