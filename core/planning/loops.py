"""Gives each loop a plan for its body, in which the storages outside the loop are state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from crosstie.core.contract.device import Device
from crosstie.core.graph import Graph, Node, Role, Storage, View
from crosstie.core.graph.loops import Loop

if TYPE_CHECKING:
    from crosstie.core.planning.plan import Plan


@dataclass(frozen=True, eq=False, repr=False)
class PlannedLoop(Loop):
    plan: Plan


def plan_loops(graph: Graph, plan_on: Callable[[Graph, Device], Plan]) -> Graph:
    def planned(node: Node) -> Node:
        loop = node.op
        if not isinstance(loop, Loop):
            return node
        assert node.device is not None
        twins = {each: Storage(each.nbytes, Role.STATE, each.name, home=node.device) for each in loop.parameters}

        def moved(views: tuple[View, ...]) -> tuple[View, ...]:
            return tuple(view._replace(storage=twins.get(view.storage, view.storage)) for view in views)

        body = tuple(replace(part, inputs=moved(part.inputs), outputs=moved(part.outputs)) for part in loop.nodes)
        plan = plan_on(Graph(body, (), ()), node.device)
        return replace(node, op=PlannedLoop(loop.count, plan.graph.nodes, tuple(twins.values()), plan))

    return replace(graph, nodes=tuple(map(planned, graph.nodes)))
