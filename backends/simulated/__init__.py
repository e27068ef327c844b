"""Simulated devices, for tests. They are not registered: make them with `Simulation`, and pass them as devices."""

from crosstie.backends.simulated.device import SimulatedDevice
from crosstie.backends.simulated.simulation import Simulation

__all__ = ["SimulatedDevice", "Simulation"]
