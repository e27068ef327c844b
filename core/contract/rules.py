"""Rewrite rules: named pattern-and-replacement pairs.

A rule only matches and proposes. The planner refuses a proposal when something else reads a value that it drops, when
its outputs overlap its inputs, when no place in the order is safe, or when the device has no kernel for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from crosstie.core.contract.capabilities import Refusal
from crosstie.core.graph import Node, Op, Role, View
from crosstie.core.graph.primitives import Fused

Example = Callable[[np.random.Generator], tuple[Callable[..., Any], Sequence[Any]]]
"""Gives a function to trace, and its arguments, on which the rule applies. The suite runs it with and without."""


class Surroundings(Protocol):
    """What a rule may ask about the graph."""

    def producer(self, view: View) -> Node | None:
        """The only node that writes the view's storage, if that is a temporary and the node writes all of it."""

    def readers(self, view: View) -> Sequence[Node]:
        """The nodes that read the view's storage, in order."""

    def writers(self, view: View) -> Sequence[Node]:
        """The nodes that write the view's storage, in order."""

    def precedes(self, first: Node, second: Node) -> bool:
        """Whether one node runs before another."""

    def is_output(self, view: View) -> bool:
        """Whether the caller receives the view's storage."""


@dataclass(frozen=True)
class Replace:
    """`new` does the work of `old`. The planner fills in each new node's device, kernel, body and rules."""

    old: Sequence[Node]
    new: Sequence[Node]


Proposal = Replace | Sequence[Replace] | Refusal | None
"""A replacement; several, of which the first that is safe is taken; a match that is declined; or no match."""


@dataclass(frozen=True)
class Rule:
    name: str
    anchor: type[Op] | tuple[type[Op], ...]
    propose: Callable[[Node, Surroundings], Proposal]
    example: Example


def rule(
    anchor: type[Op] | tuple[type[Op], ...], *, example: Example
) -> Callable[[Callable[[Node, Surroundings], Proposal]], Rule]:
    """Make a rule, named after the function, that is tried on each node whose op is an `anchor`."""
    return lambda propose: Rule(propose.__name__, anchor, propose, example)


def fuse(kind: str, nodes: Sequence[Node], graph: Surroundings) -> Replace:
    """Propose one `Fused` node for these, given in order. It keeps only the values that are used outside them."""
    written = [view for node in nodes for view in node.outputs]
    inside = {view.storage for view in written if graph.producer(view) is not None}
    inputs = [view for node in nodes for view in node.inputs if view.storage not in inside]
    outputs = [
        view
        for view in written
        if view.storage not in inside
        or view.storage.role is not Role.TEMPORARY
        or graph.is_output(view)
        or any(reader not in nodes for reader in graph.readers(view))
    ]
    return Replace(nodes, [Node(Fused(kind), tuple(dict.fromkeys(inputs)), tuple(dict.fromkeys(outputs)))])
