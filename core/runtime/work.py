"""What a node costs: the bytes that it moves, and the arithmetic of its products."""

import math
from collections.abc import Iterator

from crosstie.core.graph import Node
from crosstie.core.graph.primitives import Matmul
from crosstie.core.ops import (
    Attention,
    Contract,
    Conv,
    Embed,
    ExpertLinear,
    Gather,
    Linear,
    Rope,
    Scatter,
)
from crosstie.core.ops.sequence.cached_attention import OverCache


def bytes_moved(node: Node) -> int:
    """The bytes of a node's operands. Of a table that it picks rows from, only those count."""
    of_parts = {view: size for part in parts(node) for view, size in zip(part.views, _sizes(part), strict=True)}
    return sum(min(size, of_parts.get(view, size)) for view, size in zip(node.views, _sizes(node), strict=True))


def _sizes(node: Node) -> list[int]:
    sizes = [min(view.nbytes, view.span[1] - view.span[0]) for view in node.views]
    if isinstance(node.op, Embed | Gather | ExpertLinear):
        table = 1 if isinstance(node.op, ExpertLinear) else 0
        sizes[table] = min(sizes[table], sizes[table] // node.inputs[table].shape[0] * node.inputs[-1].size)
    elif isinstance(node.op, Scatter):
        sizes[-1] = node.inputs[0].size * node.outputs[0].dtype.itemsize
    elif isinstance(node.op, Rope):
        sizes[1] = min(sizes[1], sizes[1] // node.inputs[1].shape[0] * node.inputs[2].size)
    elif isinstance(node.op, OverCache):
        # How much of the caches it reads depends on the positions, which only the device knows.
        sizes = [size if place in (0, 3, 4, len(sizes) - 1) else 0 for place, size in enumerate(sizes)]
    return sizes


def parts(node: Node) -> Iterator[Node]:
    """The nodes that a fused one stands for, or else itself."""
    if not node.body:
        yield node
    for part in node.body:
        yield from parts(part)


def flops(node: Node) -> int:
    """Two for each term of a product. Other arithmetic is bound by memory, and is not counted."""
    return sum(2 * part.outputs[0].size * _terms(part) for part in parts(node))


def _terms(node: Node) -> int:
    match node.op:
        case Matmul() | Linear() | ExpertLinear():
            return node.inputs[0].shape[-1]
        case Contract(depth=depth):
            return math.prod(node.inputs[0].shape[len(node.inputs[0].shape) - depth :])
        case Conv():
            return math.prod(node.inputs[1].shape[1:])
        case Attention():
            return 2 * node.inputs[1].shape[-2]
    return 0
