"""Rechecks a sample of a running program's nodes against the oracle, on the data that they really have."""

import hashlib
import math
import random
from collections.abc import Callable

from crosstie.conformance.errors import Declined
from crosstie.conformance.first_use.checking import record_departure
from crosstie.conformance.first_use.lifted_nodes import lift_with_contents
from crosstie.conformance.first_use.resemblance import likeness
from crosstie.conformance.harness.launching import partition_of
from crosstie.conformance.harness.lockstep import departure, read_operands
from crosstie.conformance.judging.data import MOST_ELEMENTS
from crosstie.conformance.judging.oracle import Oracle, unfused
from crosstie.core.contract.device import Device, Executable, Partition, Region
from crosstie.core.graph import Node


def _can_be_judged(node: Node) -> bool:
    try:
        return bool(list(unfused(node))) and max(view.size for view in node.views) <= MOST_ELEMENTS
    except Declined:
        return False


class Verified(Executable):
    """A launch in which no node is drawn is the ordinary one. Any other runs node by node, and waits for those drawn.

    A node that departs gets the oracle's result, and from then on every node is checked.
    """

    def __init__(
        self,
        device: Device,
        partition: Partition,
        compile: Callable[[Partition], Executable],
        rate: float,
        departed: Callable[[], None],
    ) -> None:
        self._device, self._nodes, self._compile, self._departed = device, partition.nodes, compile, departed
        self._whole, self._regions = compile(partition), dict(partition.regions)
        self._alone: list[Executable] = []
        self._reported: set[str] = set()
        self._rate, self._chance = rate, random.Random()
        self._skipped = self._gap()
        """How many nodes will run before the next that is drawn."""

    def _gap(self) -> float:
        return 0 if self._rate == 1 else math.log(1 - self._chance.random()) // math.log1p(-self._rate)

    def _compile_each(self) -> None:
        # A device that compiles graphs has no memory for the values between nodes.
        for storage in (view.storage for node in self._nodes for view in node.views):
            if storage not in self._regions:
                self._regions[storage] = Region(self._device.allocate(max(storage.nbytes, 1)), 0, storage.nbytes)
        self._alone = [self._compile(partition_of([node], self._regions)) for node in self._nodes]

    def launch(self) -> None:
        if self._skipped >= len(self._nodes):
            self._skipped -= len(self._nodes)
            self._whole.launch()
            return
        if not self._alone:
            self._compile_each()
        for node, executable in zip(self._nodes, self._alone, strict=True):
            if self._skipped == 0 and _can_be_judged(node):
                self._check(node, executable)
            else:
                executable.launch()
            self._skipped = self._skipped - 1 if self._skipped else self._gap()

    def _check(self, node: Node, executable: Executable) -> None:
        before = read_operands(self._device, node, self._regions)
        executable.launch()
        oracle = Oracle({storage: memory.copy() for storage, memory in before.items()})
        if not (fault := departure(self._device, node, self._regions, oracle)):
            return
        for storage in {view.storage for view in node.outputs if view.size}:
            self._device.upload(oracle.memory[storage], self._regions[storage])
        self._rate = 1
        if (key := likeness(node)) not in self._reported:
            self._reported.add(key)
            digest = "x" + hashlib.sha256(f"{key} {fault}".encode()).hexdigest()[:16]
            record_departure(self._device, digest, node, lift_with_contents(node, self._device, before), fault)
            self._departed()
