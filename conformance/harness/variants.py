"""Plans a case for one device, as a trial for each kernel variant that the device offers."""

from dataclasses import replace

from crosstie.conformance.errors import Declined
from crosstie.conformance.harness.launching import moved
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.harness.trials import Trial
from crosstie.conformance.judging import hostile
from crosstie.core.contract.capabilities import Disabled, Refusal, tags_of
from crosstie.core.contract.device import Device
from crosstie.core.contract.rules import Rule
from crosstie.core.errors import PlanError
from crosstie.core.fusion.shared import SHARED_RULES
from crosstie.core.graph import Graph, Node
from crosstie.core.planning.plan import Plan, Settings, make_plan
from crosstie.core.planning.routing import pack_constants
from crosstie.core.registry import registry


def shared_rules() -> tuple[Rule, ...]:
    return (*SHARED_RULES, *registry().collect("crosstie_rules"))


def _plan(bench: Bench, graph: Graph, disabled: tuple[Disabled, ...]) -> Plan:
    """A rule that another of the device's gets ahead of is tried with those others off."""
    for off in (frozenset[str](), frozenset(rule.name for rule in bench.device.rules) - {bench.rule}):
        try:
            plan = make_plan(graph, Settings((bench.device,), None, shared_rules(), off, lambda _: disabled))
        except PlanError as error:
            raise Declined(str(error).rpartition("]: ")[2].partition(". Without strict")[0]) from None
        if not bench.rule or any(bench.rule in node.rules for node in plan.graph.nodes):
            return plan
    reasons = [each.reason for each in plan.declined if each.rule == bench.rule]
    raise Declined(reasons[0] if reasons else "the rule does not apply to its example on this device")


def trials_of(bench: Bench, graph: Graph, disabled: tuple[Disabled, ...] = ()) -> list[Trial]:
    """The graph on the bench's device alone: as routing would run it, then once more for each further variant."""
    device = bench.device
    nodes, original, detour = tuple(bench.routed), None, ""
    for entry in disabled if nodes else ():
        if any(entry.tags <= tags_of(node, node.kernel) for node in nodes):
            raise Declined(entry.reason)
    if not nodes:
        plan = _plan(bench, graph, disabled)
        nodes, original = plan.graph.nodes, graph if plan.fallbacks else None
        detour = plan.fallbacks[0].reason if plan.fallbacks else ""
    choices = [
        [node.kernel] if original or bench.routed or bench.work else _kernels(device, node, disabled) for node in nodes
    ]
    rounds = hostile.rounds(bench.routed or graph.nodes, bench.contents, bench.rng) if bench.hostile else []
    common = Trial(device, (), bench.contents, bench.expected, original, detour, bench.launches)
    common = replace(common, rounds=rounds, special=bench.special, by_nodes=bench.by_nodes)
    trials = []
    for place in range(max(map(len, choices), default=0)):
        chosen = (
            replace(node, kernel=names[min(place, len(names) - 1)]) for node, names in zip(nodes, choices, strict=True)
        )
        packed = pack_constants(Graph(tuple(chosen), (), ())).nodes
        trials.append(replace(common, nodes=packed))
        if trials[-1].offsets[None] > device.capabilities.max_allocation:
            raise Declined("its operands are larger than the device's largest allocation")
    return trials


def _kernels(device: Device, node: Node, disabled: tuple[Disabled, ...]) -> list[str]:
    plain = {view.storage: replace(view.storage, layout="plain") for view in node.inputs if view.storage.constant}
    offered = device.kernels(moved(node, plain))
    others = [] if isinstance(offered, Refusal) else [name for name in offered if name != node.kernel]
    return [node.kernel, *(name for name in others if not any(each.tags <= tags_of(node, name) for each in disabled))]
