"""What a case that drives the device itself works on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import crosstie as ct
from crosstie.backends.reference.device import ReferenceDevice
from crosstie.conformance.errors import Declined, Wrong
from crosstie.conformance.harness.launching import NO_REPLAY
from crosstie.conformance.harness.traced import Bench
from crosstie.conformance.harness.trials import Trial
from crosstie.conformance.harness.variants import trials_of
from crosstie.conformance.judging.oracle import difference
from crosstie.core.contract.capabilities import Capabilities, Disabled
from crosstie.core.contract.device import Device, Region
from crosstie.core.graph import Bytes


@dataclass
class Rig:
    device: Device
    rng: np.random.Generator
    disabled: tuple[Disabled, ...]
    blame: Callable[[str], None]
    """Name the tags that a failure from here on counts against, be it a wrong result, a crash or a hang."""
    reference: Device = field(default_factory=lambda: ReferenceDevice("judge"))
    note: str = ""
    """Said with a pass."""

    @property
    def capabilities(self) -> Capabilities:
        return self.device.capabilities.without(self.disabled)

    @property
    def piecemeal(self) -> bool:
        return any(each.tags == NO_REPLAY for each in self.disabled)

    def suspects(self, tags: str) -> None:
        """Blame these tags from here on, or decline if they are disabled already."""
        for entry in self.disabled:
            if entry.tags <= set(tags.split()):
                raise Declined(entry.reason)
        self.blame(tags)

    def needs(self, *features: str, blame: str = "") -> None:
        """Decline unless the device declares these. The first is the one under test."""
        for feature in features:
            if not getattr(self.capabilities, feature):
                raise Declined(f"it does not offer {feature}")
        self.blame(blame or f"device:{features[0]}")

    def bytes(self, count: int) -> Bytes:
        return self.rng.integers(0, 256, count, np.uint8)

    def filled(self, data: Bytes, device: Device | None = None) -> Region:
        device = device or self.device
        if data.size > device.capabilities.max_allocation:
            raise Declined(f"it cannot allocate {data.size:,} bytes at once")
        region = Region(device.allocate(data.size), 0, data.size)
        device.upload(data, region)
        return region

    def read(self, region: Region) -> Bytes:
        data = np.zeros(region.nbytes, np.uint8)
        self.device.download(region, data)
        return data

    def trial(self, build: Callable[..., Any], *args: Any, invariant: bool = False) -> Trial:
        bench = Bench(self.device, self.rng)
        bench.trace.invariant = invariant
        return trials_of(bench, bench.record(build, *args), self.disabled)[0]

    def jit(self, function: Callable[..., Any], devices: Sequence[Device] = (), **options: Any) -> ct.Jitted:
        """Compile for the device with fallback off. The certificate is ignored, but not what this run has found."""
        return ct.jit(function, devices or self.device, strict=True, certified=False, disable=self.disabled, **options)

    def expect(self, condition: bool, message: str) -> None:
        if not condition:
            raise Wrong(message)

    def expect_equal(self, found: ArrayLike, wanted: ArrayLike, what: str, within: float = 0.0) -> None:
        if fault := difference(np.asarray(found), np.asarray(wanted), within):
            raise Wrong(f"{what}: {fault}")
