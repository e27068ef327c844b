"""Whether a program needs a check. This module is light: once the answer is remembered, nothing more is imported.

Only the check of a like node counts as evidence. A pass in the suite never does, so running the suite removes no check.
"""

from collections.abc import Sequence

from crosstie.backends.reference.device import ReferenceDevice
from crosstie.conformance.evidence.identity import identity_of
from crosstie.conformance.first_use.contract_cases import CONTRACT_CASES, PEER_CASES
from crosstie.conformance.first_use.ledger import ledger_beside
from crosstie.conformance.first_use.resemblance import likeness, views_within
from crosstie.conformance.harness.peers import peer_of
from crosstie.core.contract import certificates
from crosstie.core.contract.device import Device
from crosstie.core.forks import Guarded
from crosstie.core.graph import Node, Storage

_checking = Guarded()


def _kind(node: Node) -> tuple[object, ...]:
    """Equal for the same node in each layer of a model, and cheaper than its likeness.

    One node of each kind is checked, so it must tell apart all that the likeness does.
    """
    places: dict[Storage, int] = {}
    views = [(places.setdefault(v.storage, len(places)), v.whole_constant, v[1:]) for v in views_within(node)]
    return node.op, node.kernel, node.rules, node.invariant, *views, *[part.op for part in node.body]


def _largest_of_each_likeness(nodes: Sequence[Node]) -> dict[str, Node]:
    distinct = {_kind(node): node for node in nodes}.values()
    return {likeness(node): node for node in sorted(distinct, key=lambda node: sum(view.size for view in node.views))}


def check(device: Device, nodes: Sequence[Node]) -> None:
    if type(device) is ReferenceDevice:
        return
    with _checking.lock:
        certificate, identity = certificates.load(device), identity_of(device)
        ledger = ledger_beside(certificates.path_of(device), identity)
        results = certificate.results if certificate and certificate.identity == identity else {}
        if not results:
            ledger.clear()
        promises = CONTRACT_CASES + (PEER_CASES if peer_of(device) else ())
        contract = [case for case in promises if case not in results or results[case].outcome == "not run"]
        likenesses = _largest_of_each_likeness(nodes)
        new = ledger.lacks(likenesses)
        if contract or new:
            from crosstie.conformance.first_use.checking import check_nodes

            ledger.add(check_nodes(device, contract, {key: node for key, node in likenesses.items() if key in new}))
