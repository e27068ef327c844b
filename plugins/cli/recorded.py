"""A device that is not here, as its certificate records it. `crosstie plan --as` plans for one."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from crosstie.backends.reference.device import ReferenceDevice
from crosstie.core.contract import certificates
from crosstie.core.contract.capabilities import DEVICE_FEATURES, SPECIAL_VALUES, Capabilities, Refusal, tags_of
from crosstie.core.contract.certificates import Certificate
from crosstie.core.contract.device import Buffer, DeviceInfo, Partition
from crosstie.core.errors import DeviceError
from crosstie.core.graph import Node, primitives

UNKNOWN_MEMORY = 0
_RUNS = ("native", "partial")
_DECISIVE, _DECISIVE_WEIGHT = ("dtype:", "rule:"), 8


class _Precedent(NamedTuple):
    """What the device did with one node: it offered a kernel, or declined."""

    tags: frozenset[str]
    answer: str | Refusal


def _work(tags: Sequence[str] | frozenset[str]) -> frozenset[str]:
    return frozenset(tag for tag in tags if not tag.startswith("kernel:") and tag != SPECIAL_VALUES)


def _named(kind: str, tags: str) -> list[str]:
    return [tag.removeprefix(kind) for tag in tags.split() if tag.startswith(kind)]


def _precedents(certificate: Certificate) -> dict[str, list[_Precedent]]:
    """For each op. A case with several ops that was declined does not tell which of them was."""
    found = defaultdict(list)
    for result in certificate.results.values():
        for check in result.checks:
            for op, kernel in zip(_named("op:", check.tags), _named("kernel:", check.tags), strict=False):
                found[op].append(_Precedent(_work(check.tags.split()), kernel))
        ops = _named("op:", result.tags)
        if len(ops) == 1 and (result.outcome == "unsupported" or result.route == "decomposed"):
            reason = result.message or "it has no kernel for it"
            found[ops[0]].append(_Precedent(_work(result.tags.split()), Refusal(f"{reason} (as in {result.case})")))
    return {op: list(dict.fromkeys(precedents)) for op, precedents in found.items()}


def _seen_capabilities(certificate: Certificate) -> Capabilities:
    """Without limits: the basic types, and the features that were seen to work."""
    cases = {"strided_copy": "strided_copy", "live_context": "early_position_costs_less"}
    passed = {case for case, result in certificate.results.items() if result.outcome == "pass"}
    working = {row.name for row in certificate.features if row.status in _RUNS}
    seen: dict[str, Any] = {name: name in working or cases.get(name) in passed for name in DEVICE_FEATURES}
    return Capabilities(**seen)


class RecordedDevice(ReferenceDevice):
    """It answers for a node as the real one did for the most similar case. Planning may compute, which numpy does."""

    shares_host_memory = False

    def __init__(self, certificate: Certificate) -> None:
        identity, limits = certificate.identity, certificate.limits
        index = certificate.device.rpartition(":")[2]
        super().__init__(identity.backend, int(index) if index.isdecimal() else 0)
        memory_bytes = limits.memory_bytes if limits else UNKNOWN_MEMORY
        self.info = DeviceInfo(identity.description, memory_bytes, identity.driver, identity.compiler)
        self.capabilities = limits.capabilities() if limits else _seen_capabilities(certificate)
        self.synchronous = limits.synchronous if limits else not self.capabilities.events  # type: ignore[misc]
        self.certificate, self._precedents, self._host = certificate, _precedents(certificate), ReferenceDevice()

    @staticmethod
    def read(path: Path) -> "RecordedDevice":
        device = RecordedDevice(certificates.read(path))
        certificates.assume(device, device.certificate)
        return device

    def kernels(self, node: Node) -> Sequence[str] | Refusal:
        tags = _work(tags_of(node, ""))

        def distance(precedent: _Precedent) -> int:
            return sum(_DECISIVE_WEIGHT if tag.startswith(_DECISIVE) else 1 for tag in tags ^ precedent.tags)

        rules = {tag for tag in tags if tag.startswith("rule:")}
        alike = [each for each in self._precedents.get(node.op.name, ()) if not rules or rules & each.tags]
        alike.sort(key=lambda each: (distance(each), isinstance(each.answer, Refusal)))
        if not alike:
            return self._by_rows(node, tags)
        if isinstance(alike[0].answer, Refusal):
            return alike[0].answer
        nearby = (each.answer for each in alike if distance(each) < distance(alike[0]) + _DECISIVE_WEIGHT)
        return list(dict.fromkeys(answer for answer in nearby if isinstance(answer, str)))

    def _by_rows(self, node: Node, tags: frozenset[str]) -> Sequence[str] | Refusal:
        """From the rows of the matrix, which are all that a compact certificate has. They name no kernels."""
        op, rows = node.op.name, {row.name: row for row in self.certificate.features}
        weights = [f"{op} {node.inputs[index].dtype}" for index in node.op.weight_inputs]
        names = [name for name in weights if name in rows] or [f"{op} {view.dtype}" for view in node.inputs[:1]]
        names = [name if name in rows else op for name in names or [op]]
        only_made_by_rules = bool(node.rules) and not any(name in rows for name in names)
        if only_made_by_rules or type(node.op).__module__ == primitives.__name__:
            names = []
        for name in (*names, *node.rules):
            if name not in rows or rows[name].status == "untested":
                return Refusal(f"its certificate has no case of {name}")
            if rows[name].status not in _RUNS:
                return Refusal(f"its certificate has {name} as {rows[name].status}")
            for limit in rows[name].limits:
                if limit.tags and tags.issuperset(limit.tags.split()):
                    return Refusal(limit.reason)
        return ["unnamed"]

    def free_memory(self) -> int:
        return self.info.memory_bytes

    def allocate(self, nbytes: int) -> Buffer:
        return self._host.allocate(nbytes)

    def bind(self, node: Node, partition: Partition) -> Callable[[], None]:
        if isinstance(self._host.kernels(node), Refusal):
            raise DeviceError(f"{self.name} is only a record, and this plan needs it to run {node.op.name}")
        return super().bind(node, partition)
