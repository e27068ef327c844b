"""The check on a device's first use. This module is light: once the answer is remembered, nothing more is imported."""

import hashlib
from collections.abc import Iterable, Sequence

from crosstie.backends.reference.device import ReferenceDevice
from crosstie.conformance.evidence.identity import identity_of
from crosstie.conformance.first_use.contract_cases import CONTRACT_CASES, PEER_CASES
from crosstie.conformance.harness.peers import peer_of
from crosstie.core.contract import certificates
from crosstie.core.contract.capabilities import tags_of
from crosstie.core.contract.certificates import Result
from crosstie.core.contract.device import Device
from crosstie.core.forks import Guarded
from crosstie.core.graph import Node

_checking = Guarded()


def case_for(node: Node, tags: frozenset[str]) -> str:
    digest = hashlib.sha256(" ".join(sorted(tags)).encode()).hexdigest()[:12]
    return f"node/op={node.op.name},digest=x{digest}"


def _kind(node: Node) -> tuple[object, ...]:
    """Equal for the same node in each layer of a model, and cheaper than its tags."""
    return node.op, node.kernel, node.rules, node.invariant, *((view.storage.role, view[1:]) for view in node.views)


def _split(tags: Iterable[str]) -> tuple[frozenset[str], frozenset[str]]:
    functions = frozenset(tag for tag in tags if tag.startswith("function:"))
    return frozenset(tags) - functions, functions


def _seen_to_pass(results: Iterable[Result]) -> dict[frozenset[str], set[str]]:
    """For each combination of tags but for functions, the functions that passed with it."""
    seen: dict[frozenset[str], set[str]] = {}
    for words in {check.tags for result in results for check in result.checks if check.outcome == "pass"}:
        rest, functions = _split(words.split())
        seen.setdefault(rest, set()).update(functions)
    return seen


def untested(device: Device, nodes: Sequence[Node]) -> tuple[list[str], dict[str, Node]]:
    """The contract cases that have not run, and for each class of node that has not, its largest member."""
    certificate = certificates.load(device)
    results = certificate.results if certificate and certificate.identity == identity_of(device) else {}
    current = {case: result for case, result in results.items() if result.outcome != "not run"}
    distinct = {_kind(node): node for node in nodes}
    classes: dict[frozenset[str], Node] = {}
    for node in sorted(distinct.values(), key=lambda node: sum(view.size for view in node.views)):
        classes[tags_of(node, node.kernel)] = node
    unknown = {tags: node for tags, node in classes.items() if case_for(node, tags) not in current}
    seen, missing = _seen_to_pass(current.values()) if unknown else {}, {}
    for tags, node in unknown.items():
        rest, functions = _split(tags)
        if rest not in seen or not functions <= seen[rest]:
            missing[case_for(node, tags)] = node
    contract = CONTRACT_CASES + (PEER_CASES if peer_of(device) else ())
    return [case for case in contract if case not in current], missing


def check(device: Device, nodes: Sequence[Node]) -> None:
    if type(device) is ReferenceDevice:
        return
    with _checking.lock:
        contract, missing = untested(device, nodes)
        if contract or missing:
            from crosstie.conformance.first_use.checking import check_nodes

            check_nodes(device, contract, missing)
