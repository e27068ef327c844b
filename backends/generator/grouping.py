"""Sorts the rows of an `ExpertLinear` by expert, so that a tile of rows can share the loads of its weights."""

from typing import NamedTuple

from crosstie.backends import Node, Refusal, View
from crosstie.backends.dtypes import i32
from crosstie.backends.generator.builder import Builder, Launch, Scratch
from crosstie.backends.generator.dialects import Target


class Grouping(NamedTuple):
    order: View
    """i32 [tiles * rows of a tile]: the numbers of rows. A tile's are of one expert, and -1 fills what they leave."""
    launches: list[Launch]


def refuse_grouping(node: Node, target: Target, rows_each: int) -> Refusal | None:
    if not target.dialect.grouped:
        return Refusal("it needs groups of threads")
    if node.inputs[2].size < rows_each * node.inputs[1].shape[0]:
        return Refusal(f"it has fewer than {rows_each} rows for each expert")
    return None


def group_by_expert(node: Node, target: Target, tile: int, scratch: Scratch) -> Grouping:
    experts, ids = node.inputs[1].shape[0], node.inputs[2]
    counts, order = scratch.take((experts,), i32), scratch.take(((ids.size // tile + experts) * tile,), i32)
    counting, listing = Builder(target), Builder(target)
    for k in (counting, listing):
        k.read("ids", ids)
    listing.read("counts", counting.write("counts", counts))
    listing.write("order", order)
    return Grouping(order, [counting.launch("grouping", experts), listing.launch("grouping", experts + 1, tile=tile)])
