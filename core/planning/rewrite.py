"""Applies rules, and checks for them that each replacement is safe."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from crosstie.core.contract.capabilities import Refusal
from crosstie.core.contract.rules import Replace, Rule
from crosstie.core.graph import Graph, Node, Role, Storage, View
from crosstie.core.planning.support import Support


@dataclass(frozen=True)
class Declined:
    """A rule matched, but was not applied."""

    rule: str
    device: str
    reason: str


class _Draft:
    """A graph being edited. Each node has a rank, and a replacement takes ranks between those of its neighbours."""

    def __init__(self, graph: Graph) -> None:
        self.rank: dict[Node, float] = {}
        self._outputs = {view.storage for view in graph.outputs}
        self._readers: dict[Storage, list[Node]] = defaultdict(list)
        """In the order of their ranks, as are the writers."""
        self._writers: dict[Storage, list[Node]] = defaultdict(list)
        self._listed_in: dict[Node, list[list[Node]]] = {}
        for rank, node in enumerate(graph.nodes):
            self._insert(node, rank)

    def producer(self, view: View) -> Node | None:
        writers = self._writers[view.storage]
        if len(writers) != 1 or view.storage.role is not Role.TEMPORARY:
            return None
        (node,) = writers
        for output in node.outputs:
            if output.storage is view.storage and output.whole:
                return node
        return None

    def readers(self, view: View) -> Sequence[Node]:
        return self._readers[view.storage]

    def writers(self, view: View) -> Sequence[Node]:
        return self._writers[view.storage]

    def precedes(self, first: Node, second: Node) -> bool:
        return self.rank[first] < self.rank[second]

    def is_output(self, view: View) -> bool:
        return view.storage in self._outputs

    def ordered(self) -> list[Node]:
        nodes = sorted(self.rank, key=self.rank.__getitem__)
        self.rank = dict(zip(nodes, itertools.count()))
        return nodes

    def _insert(self, node: Node, rank: float) -> None:
        self.rank[node] = rank
        lists = self._listed_in[node] = []
        for views, users in (node.inputs, self._readers), (node.outputs, self._writers):
            for storage in {view.storage for view in views}:
                lists.append(users[storage])
                bisect.insort(lists[-1], node, key=self.rank.__getitem__)

    def _remove(self, node: Node) -> None:
        for nodes in self._listed_in.pop(node):
            del nodes[nodes.index(node, bisect.bisect_left(nodes, self.rank[node], key=self.rank.__getitem__))]
        del self.rank[node]

    def _window(self, old: Sequence[Node]) -> tuple[float, float]:
        """The ranks of the last other node that must run before any of these, and of the first that must run after."""
        after, before = -1.0, float("inf")
        for node in old:
            conflicting = [self._writers[view.storage] for view in node.views]
            for others in conflicting + [self._readers[view.storage] for view in node.outputs]:
                if not others or (len(others) == 1 and others[0] in old):
                    continue
                earlier = later = bisect.bisect_left(others, self.rank[node], key=self.rank.__getitem__)
                while earlier and others[earlier - 1] in old:
                    earlier -= 1
                while later < len(others) and others[later] in old:
                    later += 1
                if earlier:
                    after = max(after, self.rank[others[earlier - 1]])
                if later < len(others):
                    before = min(before, self.rank[others[later]])
        return after, before

    def _dropped_but_used(self, old: Sequence[Node], new: Sequence[Node]) -> bool:
        dropped = {v.storage for node in old for v in node.outputs} - {v.storage for node in new for v in node.outputs}
        return any(view.storage in dropped for node in new for view in node.inputs) or any(
            storage.role is not Role.TEMPORARY
            or storage in self._outputs
            or any(reader not in old for reader in self._readers[storage])
            for storage in dropped
        )

    def apply(self, name: str, proposal: Replace, support: Support) -> list[Node] | Refusal:
        old = sorted(proposal.old, key=self.rank.__getitem__)
        device = old[0].device
        if device is None or any(node.device is not device for node in old):
            return Refusal("its parts are on different devices")
        if self._dropped_but_used(old, proposal.new):
            return Refusal("a value that it would drop has another reader")
        after, before = self._window(old)
        if after >= before:
            return Refusal("other work must run between its parts")
        parts = [part for node in old for part in node.body or (node,)]
        rules = tuple(sorted({name, *(earlier for node in old for earlier in node.rules)}))
        new, invariant = [], any(part.invariant for part in old)
        for node in proposal.new:
            body = _needed_for(node, parts) if len(proposal.new) > 1 else tuple(parts)
            node = Node(node.op, node.inputs, node.outputs, invariant, body=body, rules=rules, origin=node.origin)
            placed = Refusal("its output overlaps another operand") if _aliases(node) else support.on(device, node)
            if isinstance(placed, Refusal):
                return placed
            new.append(placed)
        # As late as is safe, but no later than the last of the old nodes.
        latest = self.rank[old[-1]]
        end = min(before, max(latest, after) + 0.5)
        start = max(after, end - 1)
        for node in old:
            self._remove(node)
        for place, node in enumerate(new, 1):
            self._insert(node, start + (end - start) * place / (len(new) + 1))
        return new


def _needed_for(node: Node, parts: Sequence[Node]) -> tuple[Node, ...]:
    """Of the nodes that a replacement stands for, those that make this one's outputs from its inputs."""
    wanted, given, kept = {view.storage for view in node.outputs}, {view.storage for view in node.inputs}, []
    for part in reversed(parts):
        if any(view.storage in wanted for view in part.outputs):
            kept.append(part)
            wanted.update(view.storage for view in part.inputs if view.storage not in given)
    return tuple(reversed(kept))


def _aliases(node: Node) -> bool:
    """Whether a kernel could destroy what it has yet to read. State updated row for row in place is safe."""
    state = {part.inputs[index] for part in node.body for index in part.op.state_inputs}
    for place, output in enumerate(node.outputs):
        if any(output.overlaps(other) for other in node.outputs[:place]):
            return True
        for view in node.inputs:
            if output.overlaps(view) and not (view in state and node.op.keeps_output and _same_rows(view, output)):
                return True
    return False


def _same_rows(state: View, output: View) -> bool:
    if state.contiguous and output.contiguous and state.span == output.span:
        return state.shape[0] == output.shape[0] or len(state.shape) != len(output.shape)
    return (state.offset, state.strides, state.shape[2:]) == (output.offset, output.strides, output.shape[2:])


def rewrite(
    graph: Graph, rules: Sequence[Rule], off: frozenset[str], support: Support
) -> tuple[Graph, tuple[Declined, ...]]:
    """Apply each rule in turn until it no longer matches: first `rules`, then the devices' own."""
    draft = _Draft(graph)
    declined: dict[Node, list[Declined]] = defaultdict(list)
    devices = dict.fromkeys(node.device for node in graph.nodes if node.device)
    for rule, owner in [*((r, None) for r in rules), *((r, device) for device in devices for r in device.rules)]:
        waiting = [] if rule.name in off else [each for each in draft.ordered() if isinstance(each.op, rule.anchor)]
        waiting.reverse()
        while waiting:
            node = waiting.pop()
            if not isinstance(node.op, rule.anchor) or node not in draft.rank or owner not in (None, node.device):
                continue
            if not (found := rule.propose(node, draft)):
                continue
            outcome: list[Node] | Refusal = found if isinstance(found, Refusal) else []
            for proposal in [found] if isinstance(found, Replace) else found if isinstance(found, Sequence) else []:
                outcome = draft.apply(rule.name, proposal, support)
                if not isinstance(outcome, Refusal):
                    waiting += [new for new in reversed(outcome) if len(outcome) < len(proposal.old)]
                    break
            if isinstance(outcome, Refusal):
                declined[node].append(Declined(rule.name, str(node.device), outcome.reason))
    nodes = tuple(draft.ordered())
    return replace(graph, nodes=nodes), tuple(entry for node in nodes for entry in declined.get(node, ()))
