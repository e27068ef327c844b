"""What a device may be asked to do: what it declares, less what is disabled."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from crosstie.core.contract.capabilities import FASTEST_COPY, Capabilities, Disabled, Refusal, tags_of
from crosstie.core.contract.device import Device
from crosstie.core.graph import Node
from crosstie.core.graph.primitives import Copy, Fused
from crosstie.core.ops import Contract, MapReduce


class Support:
    """Answers are remembered, because a model asks the same questions in every layer."""

    def __init__(self, disabled: Callable[[Device], tuple[Disabled, ...]]) -> None:
        self.disabled = functools.cache(disabled)
        self._capabilities = functools.cache(lambda device: device.capabilities.without(disabled(device)))
        self._answers: dict[tuple[Any, ...], str | Refusal] = {}
        self.passed_over: dict[tuple[Device, str, str], str] = {}
        """For a device, an op and the kernel that it got, why it did not get a better one."""

    def on(self, device: Device, node: Node) -> Node | Refusal:
        """The node with its device and kernel filled in. Only a device that has batch invariance is asked for it."""
        if node.invariant and not self._capabilities(device).batch_invariance:
            placed = self.on(device, replace(node, invariant=False))
            if device.capabilities.batch_invariance and not isinstance(placed, Refusal):
                self.passed_over[device, node.op.name, placed.kernel] = "its batch invariance is disabled"
            return placed
        if isinstance(node.op, Contract | MapReduce) and (refusal := self._against_parts(device, node)):
            return refusal
        views = [(*view[1:], view.storage.constant is not None and view.whole_constant) for view in node.views]
        body = node.body if isinstance(node.op, Fused) else ()
        key = (device, node.op, node.invariant, node.rules, body, *views)
        if key not in self._answers:
            self._answers[key] = self._choose(device, node)
        answer = self._answers[key]
        return answer if isinstance(answer, Refusal) else node.placed(device, answer)

    def _against_parts(self, device: Device, node: Node) -> Refusal | None:
        """These ops share their kernels' code with the primitives, so fusing must not bring back what is disabled."""
        disabled = self.disabled(device)
        for tags in (tags_of(part, part.kernel) for part in (node.body if disabled else ())):
            for entry in disabled:
                if entry.tags <= tags:
                    return Refusal(entry.reason)
        return None

    def _choose(self, device: Device, node: Node) -> str | Refusal:
        if undeclared := device.capabilities.refusal(node):
            return undeclared
        disabled = self.disabled(device)
        if isinstance(node.op, Copy) and not all(view.contiguous for view in node.views):
            if not device.capabilities.strided_copy:
                return Refusal("it does not declare strided copies")
            for entry in disabled:
                if entry.tags == {"device:strided_copy"}:
                    return Refusal(entry.reason)
        # A device may have failed in answering this very question.
        for entry in disabled:
            if entry.tags == {f"op:{node.op.name}"}:
                return Refusal(entry.reason)
        kernels = device.kernels(node)
        if isinstance(kernels, Refusal):
            return kernels
        reasons: list[str] = []
        for kernel in kernels:
            may_run = kernels if kernel == FASTEST_COPY and isinstance(node.op, Copy) else [kernel]
            tags = [tags_of(node, each) for each in may_run] if disabled else []
            against = [entry.reason for entry in disabled if any(entry.tags <= each for each in tags)]
            if not against:
                if reasons:
                    self.passed_over[device, node.op.name, kernel] = reasons[0]
                return kernel
            reasons += against
        return Refusal(reasons[0] if reasons else f"it has no kernel for {node.op.name}")


class Links:
    """How data may move, from the kinds of memory and what is left of the declared capabilities."""

    def __init__(self, disabled: Callable[[Device], tuple[Disabled, ...]], blocking: bool) -> None:
        self.disabled, self._blocking = functools.cache(disabled), blocking
        self.capabilities: Callable[[Device], Capabilities] = functools.cache(
            lambda device: device.capabilities.without(disabled(device))
        )

    def queues_copies(self, device: Device) -> bool:
        can = self.capabilities(device)
        return can.async_host_copy and can.pinned_memory and can.events and not self._blocking

    def shares_events(self, first: Device, second: Device) -> bool:
        events = self.capabilities(first).events and self.capabilities(second).events
        return events and self.peers(first, second) and not self._blocking

    def copies_directly(self, source: Device, target: Device) -> bool:
        declared = self.capabilities(source).peer_copy and self.capabilities(target).peer_copy
        return declared and self.shares_events(source, target)

    def replays(self, device: Device) -> bool:
        """Whether an executable may hold several nodes and be launched again. Only a failed case says no."""
        return all(entry.tags != {"device:replay"} for entry in self.disabled(device))

    @staticmethod
    def peers(first: Device, second: Device) -> bool:
        return first is second or (first.is_peer(second) and second.is_peer(first))
