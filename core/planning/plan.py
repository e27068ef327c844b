"""The plan of a step, and the stages that make it."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from crosstie.core.capabilities import Disabled
from crosstie.core.device import Device
from crosstie.core.graph import Graph
from crosstie.core.planning.memory import Layout, lay_out
from crosstie.core.planning.placement import place
from crosstie.core.planning.rewrite import Declined, drop_unused, rewrite
from crosstie.core.planning.routing import Fallback, pack_constants, route
from crosstie.core.planning.schedule import Split, Step, lifetimes, schedule
from crosstie.core.planning.support import Support
from crosstie.core.rules import Rule


@dataclass(frozen=True)
class Settings:
    devices: tuple[Device, ...]
    stand_ins: Callable[[], Iterable[Device]] | None = None
    """Gives the devices that may take what a node's own cannot run. None is strict."""
    rules: Sequence[Rule] = ()
    rules_off: frozenset[str] = frozenset()
    disabled: Callable[[Device], tuple[Disabled, ...]] = field(default=lambda device: ())
    blocking: bool = False


@dataclass(frozen=True, repr=False)
class Plan:
    graph: Graph
    steps: tuple[Step, ...]
    output_devices: tuple[Device, ...]
    memory: Mapping[Device, Layout]
    fallbacks: tuple[Fallback, ...]
    declined: tuple[Declined, ...]

    @property
    def splits(self) -> list[Split]:
        return [step for step in self.steps if isinstance(step, Split)]

    def __repr__(self) -> str:
        lines = []
        for step in self.steps:
            lines += (
                [f"on {step.device}:", *(f"  {node}" for node in step.nodes)]
                if isinstance(step, Split)
                else [str(step)]
            )
        lines += [f"{count} x {note}" for note, count in Counter(self.fallbacks + self.declined).items()]
        return "\n".join(lines)


def make_plan(graph: Graph, settings: Settings) -> Plan:
    support = Support(settings.disabled)
    graph = place(drop_unused(graph), settings.devices)
    graph, declined = rewrite(graph, settings.rules, settings.rules_off, support)
    graph, fallbacks = route(graph, support, settings.stand_ins)
    if fallbacks:
        # Decompositions bring new work to fuse, and values that nothing reads.
        graph, declined = rewrite(drop_unused(graph), settings.rules, settings.rules_off, support)
    graph = pack_constants(graph)
    steps, output_devices = schedule(graph, settings.devices[0])
    memory = {device: lay_out(spans, device.capabilities) for device, spans in lifetimes(steps, graph).items()}
    return Plan(graph, steps, output_devices, memory, fallbacks, declined)
