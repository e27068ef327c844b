"""Lays temporaries out with their channels last, on devices whose convolutions run best that way."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from crosstie.core.contract.capabilities import Refusal
from crosstie.core.fusion.spaces import seen_through
from crosstie.core.graph import Graph, Node, Role, Storage, View
from crosstie.core.ops import Contract, Conv, Copy, Map, MapReduce, Reduce
from crosstie.core.planning.support import Support

CHANNELS_LAST = "channels_last"
"""The name by which `rules_off` leaves this stage out."""
_OUTPUT_CHANNELS = 2
"""The axis, in a convolution's contraction: [batch, groups, outputs, *places]."""


class _Channels(NamedTuple):
    """An axis of a storage, which is to become its innermost."""

    length: int
    stride: int

    def moved(self, view: View) -> View | None:
        """The same cells afterwards. None where strides cannot say that."""
        size, (outer, rest) = view.dtype.itemsize, divmod(view.storage.nbytes, self.length * self.stride)
        if rest or self.stride % size:
            return None
        before = View.dense(view.storage, (outer, self.length, self.stride // size), view.dtype)
        after = before._replace(strides=(self.length * self.stride, size, self.length * size))
        seen = seen_through(view, before, [after])
        return seen.operands[0] if seen and seen.shape == view.shape else None


def _parts(node: Node) -> Iterator[Node]:
    yield node
    for part in node.body:
        yield from _parts(part)


def _is_convolution(node: Node) -> bool:
    if not (isinstance(node.op, Contract) and node.device):
        return False
    wanted = node.inputs[1].dtype in node.device.capabilities.channels_last
    return wanted and any(part.origin and part.origin[0] == Conv.name for part in _parts(node))


def _wishes(nodes: Sequence[Node]) -> dict[Storage, _Channels]:
    """For what convolutions read and write, and for whatever is read or written cell for cell beside that."""
    wishes: dict[Storage, _Channels] = {}

    def wish(view: View, axis: int) -> None:
        if axis < len(view.shape) and view.shape[axis] > 1 and view.strides[axis] > 0:
            wishes.setdefault(view.storage, _Channels(view.shape[axis], view.strides[axis]))

    for node in filter(_is_convolution, nodes):
        wish(node.inputs[1], len(node.inputs[1].shape) - Contract.of(node)[0].depth)
        wish(node.outputs[0], _OUTPUT_CHANNELS)
    for node in (*reversed(nodes), *nodes):
        if isinstance(node.op, Map | Copy | MapReduce | Contract):
            views = node.views[2:] if isinstance(node.op, Contract) else node.views
            axes = (enumerate(zip(view.shape, view.strides, strict=True)) for view in views)
            found = [
                a for view, own in zip(views, axes, strict=True) for a, at in own if wishes.get(view.storage) == at
            ]
            for view in views if found else ():
                wish(view, found[0])
    return wishes


def _moved(node: Node, moves: dict[View, View]) -> Node:
    inputs, outputs = (tuple(map(moves.get, views, views)) for views in (node.inputs, node.outputs))
    return replace(node, inputs=inputs, outputs=outputs, body=tuple(_moved(part, moves) for part in node.body))


def with_channels_last(graph: Graph, support: Support) -> Graph:
    """A temporary moves only if all its views can follow, and all its nodes take any strides."""
    if not any(map(_is_convolution, graph.nodes)):
        return graph
    users: dict[Storage, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for storage in {view.storage for view in node.views}:
            users[storage].append(node)
    results, moves = {view.storage for view in graph.outputs}, dict[View, View]()
    for storage, channels in _wishes(graph.nodes).items():
        nodes = users[storage]
        if storage.role is not Role.TEMPORARY or storage in results or len({node.device for node in nodes}) > 1:
            continue
        views = {view for node in nodes for part in _parts(node) for view in part.views if view.storage is storage}
        moved = {view: found for view in views if (found := channels.moved(view))}
        any_strides = all(isinstance(node.op, Map | Copy | Reduce | MapReduce | Contract) for node in nodes)
        if any_strides and len(moved) == len(views) and len({view.dtype for view in views}) == 1:
            moves |= moved
    placed = []
    for node in graph.nodes:
        changed = node.device and any(view in moves for view in node.views)
        answer = support.on(node.device, _moved(node, moves)) if node.device and changed else node
        if isinstance(answer, Refusal):
            return graph
        placed.append(answer)
    return replace(graph, nodes=tuple(placed))
