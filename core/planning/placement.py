"""Gives every node the device that it should run on."""

from collections.abc import Sequence
from dataclasses import replace

from crosstie.core.device import Device
from crosstie.core.graph import Graph, Storage


def place(graph: Graph, devices: Sequence[Device]) -> Graph:
    """A node stays where `ct.on` put it. Otherwise it follows the state that it writes, then its largest input."""
    where: dict[Storage, Device] = {}
    nodes = []
    for node in graph.nodes:
        by_pull = [*node.outputs, *sorted(node.inputs, key=lambda view: -view.nbytes)] if devices[1:] else []
        homes = (view.storage.home or where.get(view.storage) for view in by_pull)
        device = node.device or next((home for home in homes if home in devices), None) or devices[0]
        where.update((view.storage, device) for view in node.outputs)
        nodes.append(node if node.device else replace(node, device=device))
    return replace(graph, nodes=tuple(nodes))
