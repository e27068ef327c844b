"""Devices that count what they are asked for."""

from collections import Counter

from crosstie.backends.cpu.device import CpuDevice
from crosstie.backends.simulated import SimulatedDevice, Simulation


class _Counts:
    def compile(self, partition):
        self.counts["compile"] += 1
        return super().compile(partition)

    def allocate(self, nbytes):
        self.counts["allocate"] += 1
        return super().allocate(nbytes)

    def prepare(self, constant, layout):
        self.counts["prepare"] += 1
        return super().prepare(constant, layout)


class CountingCpu(_Counts, CpuDevice):
    """Its executables rebind."""

    def __init__(self):
        self.counts = Counter()
        super().__init__(threads=1)


class CountingQueue(_Counts, SimulatedDevice):
    """It is asynchronous, and its executables do not rebind."""

    def __init__(self, seed=0, **options):
        self.counts = Counter()
        super().__init__(Simulation(seed), **options)

    def used(self):
        self.synchronize()
        return self.info.memory_bytes - self.free_memory()
