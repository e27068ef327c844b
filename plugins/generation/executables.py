"""The compiled steps of a model, each made when it is first needed."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import crosstie as ct
from crosstie.core.contract.capabilities import Capabilities
from crosstie.core.contract.certificates import disabled_on

_RULES_OFF = ("maps_into_reduction",)
"""Outside batch invariance, it would change the order in which experts are added, and with that a seeded text."""


def _for_pages(disabled: Sequence[ct.Disabled]) -> list[ct.Disabled]:
    """Devices have one kernel for both ops, so what is off for `cached_attention` must be off for a model too."""
    cached, paged = {"op:cached_attention"}, {"op:paged_attention"}
    return [ct.Disabled(each.tags - cached | paged, each.reason) for each in disabled if cached <= each.tags]


class Executables:
    """`options` are those of `ct.jit`."""

    def __init__(self, devices: Sequence[ct.Device], options: Mapping[str, Any], throughput: bool = False) -> None:
        self.devices, self.throughput = tuple(devices), throughput
        stored = [each for device in devices for each in disabled_on(device)] if options.get("certified", True) else []
        asked = options.get("disable", ())
        disable = (*asked, *_for_pages([*asked, *stored]))
        self._options: dict[str, Any] = {**options, "disable": disable}
        self.seconds = 0.0
        """The time spent on compiling and on loading weights."""
        self._compiled: dict[Hashable, ct.Jitted] = {}

    def capabilities(self, device: ct.Device) -> Capabilities:
        """What the device declares, less what is disabled."""
        found = disabled_on(device) if self._options.get("certified", True) else ()
        return device.capabilities.without((*self._options.get("disable", ()), *found))

    def jit(self, function: Callable[..., Any], *, prompt: bool = False) -> ct.Jitted:
        """Prompts may always trade batch invariance for speed, since they run alone and in the same chunks."""
        invariant, streams = not prompt and not self.throughput, prompt and len(self.devices) > 1
        options = dict(self._options)
        if not invariant:
            options["rules_off"] = (*options.get("rules_off", ()), *_RULES_OFF)
        return ct.jit(function, self.devices, batch_invariant=invariant, stream_weights=streams, **options)

    def has_kernel(self, device: ct.Device, op: str, function: Callable[..., Any], *args: Any) -> bool:
        """Whether the device runs that op of the function as it is."""
        probe = ct.jit(function, device, **{**self._options, "check": False, "strict": False})
        parts = (part for node in probe.plan(*args).graph.nodes if node.device is device for part in (node, *node.body))
        return any(part.op.name == op for part in parts)

    def get(self, key: Hashable, function: Callable[..., Any], *args: Any, prompt: bool = False) -> ct.Jitted:
        """`key` must tell apart all that makes a different graph."""
        if key not in self._compiled:
            start, jitted = time.perf_counter(), self.jit(function, prompt=prompt)
            jitted.compile(*args)
            self._compiled[key] = jitted
            self.seconds += time.perf_counter() - start
        return self._compiled[key]

    def forget(self) -> None:
        self._compiled.clear()

    def submit(self, key: Hashable, function: Callable[..., Any], *args: Any, prompt: bool = False) -> ct.Pending:
        return self.get(key, function, *args, prompt=prompt).submit(*args)
