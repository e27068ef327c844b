"""Gives every node the device that it should run on."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from crosstie.core.contract.device import Device
from crosstie.core.graph import Graph, Node, Storage, View
from crosstie.core.graph.loops import Loop
from crosstie.core.ops import Embed, ExpertLinear, Linear

MIN_STREAMED_BYTES = 2**16
"""A smaller constant is simply kept on the device."""

StreamingPays = Callable[[Device, Device, int, float], bool]
"""Whether the second device, sent so many bytes of weights, does so many operations sooner than the first."""


def place(graph: Graph, devices: Sequence[Device]) -> Graph:
    """A node stays where `ct.on` put it. Otherwise it follows the state that it writes, then its largest input."""
    where: dict[Storage, Device] = {}
    nodes = []
    for node in graph.nodes:
        by_pull = [*node.outputs, *sorted(node.inputs, key=lambda view: -view.nbytes)] if len(devices) > 1 else []
        homes = (view.storage.home or where.get(view.storage) for view in by_pull)
        device = node.device or next((home for home in homes if home in devices), None) or devices[0]
        where.update((view.storage, device) for view in node.outputs)
        nodes.append(node if node.device else node.placed(device, node.kernel))
    return replace(graph, nodes=tuple(nodes))


def _streamed(view: View, twins: dict[Storage, Storage]) -> View:
    storage = view.storage
    if not view.whole_constant or storage.nbytes < MIN_STREAMED_BYTES:
        return view
    return view._replace(storage=twins.setdefault(storage, replace(storage, streamed=True)))


def _is_product(node: Node) -> bool:
    return isinstance(node.op, Linear | ExpertLinear) and node.inputs[1].whole_constant


def stream_weights(graph: Graph, devices: Sequence[Device], pays: StreamingPays) -> Graph:
    """Move what the host's processor was given to an accelerator, which gets the weights anew in each step.

    Work on state stays with its state, and a look-up stays with its table.
    """
    twins: dict[Storage, Storage] = {}
    target = next((each for each in devices if not each.synchronous and not each.info.software), None)
    for host in (each for each in devices if each.synchronous and target):
        assert target is not None
        products = [node for node in graph.nodes if node.device is host and _is_product(node)]
        operations = sum(2.0 * node.outputs[0].size * node.inputs[0].shape[-1] for node in products)
        if not products or not pays(host, target, sum(node.inputs[1].nbytes for node in products), operations):
            continue
        nodes = []
        for node in graph.nodes:
            stays = isinstance(node.op, Embed | Loop) or any(view.storage.home is host for view in node.views)
            if node.device is host and not stays:
                if _is_product(node):
                    node = replace(node, inputs=(node.inputs[0], _streamed(node.inputs[1], twins), *node.inputs[2:]))
                node = replace(node, device=target)
            nodes.append(node)
        graph = replace(graph, nodes=tuple(nodes))
    return graph
