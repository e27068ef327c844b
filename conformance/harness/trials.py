"""A trial is some nodes, each with one kernel, on memory of their own in which guard bytes surround every storage."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from crosstie.backends.reference.oracles import numbers
from crosstie.conformance.errors import Unavailable
from crosstie.conformance.judging import hostile
from crosstie.conformance.judging.data import Array, poisoned
from crosstie.conformance.judging.oracle import Decoded, Oracle, difference
from crosstie.core.contract.device import Device
from crosstie.core.counts import round_up
from crosstie.core.graph import Bytes, Graph, Node, Storage, View
from crosstie.core.graph.primitives import Copy, Gather, Scatter

GUARD_BYTES = 256
ORACLE_FAILED = "the oracle failed on"


def _only_moves(node: Node) -> bool:
    return isinstance(node.op, Copy | Gather | Scatter) and node.inputs[0].dtype is node.outputs[0].dtype


def _consult(oracle: Oracle, nodes: Sequence[Node]) -> None:
    """An oracle's own error must not count against the device."""
    try:
        oracle.run(nodes)
    except Exception as error:
        raise Unavailable(f"{ORACLE_FAILED} {nodes[0].op.name}: {error!r}") from error


@dataclass(eq=False)
class Trial:
    device: Device
    nodes: tuple[Node, ...]
    contents: Mapping[Storage, Bytes]
    expected: Sequence[tuple[View, Array, float]] = ()
    original: Graph | None = None
    """What the nodes are a decomposition of."""
    detour: str = ""
    """Why the device did not take them as they were."""
    launches: int = 2
    decoded: Decoded = field(default_factory=dict)
    rounds: Sequence[hostile.Round] = ()
    special: bool = False
    by_nodes: bool = False
    partial: bool = False
    """It is one step or one round of a case, which need not show much by itself."""
    unjudged: float = 0.0
    """The share of its outputs that had no bound, when it was last judged."""

    def _part(self, **changes: Any) -> "Trial":
        return replace(self, expected=(), original=None, rounds=(), partial=True, **changes)

    @property
    def variations(self) -> list["Trial"]:
        """The same nodes on the contents of each round."""
        return [self._part(contents=each.contents, special=self.special or each.special) for each in self.rounds]

    @functools.cached_property
    def offsets(self) -> dict[Storage | None, int]:
        """Where each storage starts in the trial's one buffer. None gives the buffer's end."""
        alignment = self.device.capabilities.alignment
        offsets: dict[Storage | None, int] = {}
        end = 0
        views = (view for node in self.nodes for view in node.views)
        for storage in dict.fromkeys(view.storage for view in views if not view.storage.constant):
            offsets[storage] = start = round_up(end + GUARD_BYTES, alignment)
            end = start + storage.nbytes
        return offsets | {None: end + GUARD_BYTES}

    @property
    def nbytes(self) -> int:
        constants = {view.storage for node in self.nodes for view in node.inputs if view.storage.constant}
        return self.offsets[None] * (1 + len(self.rounds)) + sum(storage.nbytes for storage in constants)

    def parts(self, image: Bytes) -> dict[Storage, Bytes]:
        return {each: image[start : start + each.nbytes] for each, start in self.offsets.items() if each}

    def image(self, decoy: bool = False) -> Bytes:
        """The buffer before a launch. A decoy has its inputs back to front, which keeps indices valid."""
        image = poisoned(self.offsets[None])
        parts = self.parts(image)
        for storage in parts.keys() & self.contents.keys():
            parts[storage][:] = self.contents[storage]
        inputs = {view.storage: view for node in self.nodes for view in node.inputs if view.storage in self.contents}
        for view in inputs.values() if decoy else ():
            if not view.dtype.quantised:
                view.numpy(parts[view.storage])[...] = np.flip(view.numpy(self.contents[view.storage]))
        return image

    def judge(self, found: Bytes, decoy: bool = False) -> str:
        """What is wrong with the buffer after a launch. Empty when nothing is."""
        wanted, theirs = self.image(decoy), self.parts(found)
        oracle = Oracle(self.parts(wanted), self.decoded)
        last_writer = {view.storage: node for node in self.nodes for view in node.outputs}
        waiting: list[tuple[Node, View]] = []
        outputs = unjudged = 0
        for node in self.nodes:
            _consult(oracle, [node])
            waiting = [(node, view) for view in node.outputs] + waiting
            for writer, view in waiting:
                if last_writer[view.storage] is node:
                    moved = len(self.nodes) == 1 and _only_moves(writer)
                    if fault := oracle.departure(view, view.numpy(theirs[view.storage]), signed_zeros=moved):
                        return f"{writer.op.name}, output {writer.outputs.index(view)} {list(view.shape)}: {fault}"
                    outputs, unjudged = outputs + view.size, unjudged + oracle.unjudged(view)
                    oracle.adopt(view, view.numpy(theirs[view.storage]))
            waiting = [(writer, view) for writer, view in waiting if last_writer[view.storage] is not node]
        self.unjudged = 0.0 if self.expected else unjudged / max(outputs, 1)
        return self._stray(found, wanted) or ("" if decoy else self._unexpected(theirs))

    def _stray(self, found: Bytes, wanted: Bytes) -> str:
        changed = np.flatnonzero(found != wanted)
        if not changed.size:
            return ""
        storage = min(self.parts(found), key=lambda s: abs(2 * (changed[0] - self.offsets[s]) - s.nbytes) - s.nbytes)
        role = "an output" if any(v.storage is storage for node in self.nodes for v in node.outputs) else "an input"
        return (
            f"it changed {changed.size} bytes outside its outputs, the first at byte "
            f"{changed[0] - self.offsets[storage]} of the {storage.nbytes} that hold {role}"
        )

    def _unexpected(self, theirs: Mapping[Storage, Bytes]) -> str:
        for view, values, within in self.expected:
            if fault := difference(numbers(view.numpy(theirs[view.storage]), view.dtype), values, within):
                return f"against the known result, {fault}"
        if self.original and not self.by_nodes:
            oracle = Oracle({storage: memory.copy() for storage, memory in self.contents.items()}, self.decoded)
            _consult(oracle, self.original.nodes)
            kept = {view.storage for view in self.original.outputs} | self.contents.keys()
            results = [view for node in self.original.nodes for view in node.outputs if view.storage in kept]
            for view in results:
                if fault := oracle.departure(view, view.numpy(theirs[view.storage])):
                    return f"its decomposition: {fault}"
            share = sum(map(oracle.unjudged, results)) / max(sum(view.size for view in results), 1)
            self.unjudged = min(self.unjudged, share)
        return ""

    def steps(self) -> Iterator["Trial"]:
        """Each distinct node as a trial of its own, on the inputs that it should get."""
        oracle, seen = Oracle(self.parts(self.image()), self.decoded), set()
        for node in self.nodes:
            kind = (node.op, node.kernel, *(view[1:] for view in node.views))
            if kind not in seen:
                seen.add(kind)
                storages = {view.storage for view in node.views if not view.storage.constant}
                contents = {storage: oracle.memory[storage].copy() for storage in storages}
                yield self._part(nodes=(node,), contents=contents)
            oracle.run([node])
        for variation in self.variations:
            yield from variation.steps()
