"""The option `verify` of `ct.jit`."""

from collections.abc import Callable

from crosstie.core.contract.device import Device, Executable, Partition
from crosstie.core.errors import PlanError
from crosstie.core.registry import registry


class Verifier:
    """Has the plugins recheck a share of the nodes that run."""

    def __init__(self, rate: float) -> None:
        if not (isinstance(rate, int | float) and 0 <= rate <= 1):
            raise PlanError(f"verify is the share of nodes to recheck, from 0 to 1, not {rate!r}")
        self._rate = rate
        self.departures = 0
        """Each has disabled something, so plans from before it are out of date."""

    def __call__(self, device: Device, partition: Partition, compile: Callable[[Partition], Executable]) -> Executable:
        executable: Executable | None = registry().manager.hook.crosstie_verify(
            device=device, partition=partition, compile=compile, rate=self._rate, departed=self._departed
        )
        if executable is None:
            raise PlanError("verify needs the conformance plugin, which is not loaded")
        return executable

    def _departed(self) -> None:
        self.departures += 1
