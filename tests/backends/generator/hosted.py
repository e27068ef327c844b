"""The C dialect as a device of its own, so that it is tested apart from any backend's kernels."""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

from crosstie.backends.generator import C, Generator, Target
from crosstie.core.contract.capabilities import Capabilities
from crosstie.core.contract.device import DeviceInfo, KernelDevice
from crosstie.core.contract.host_memory import HostMemory, host_memory_bytes

FLAGS = ["-O2", "-shared", "-fPIC", "-nostdlib", "-fno-math-errno", "-fno-strict-aliasing", "-ffp-contract=off"]


class HostedC(HostMemory, KernelDevice):
    capabilities = Capabilities(strided_copy=True)

    def __init__(self):
        super().__init__("hosted", 0, DeviceInfo("the C dialect", host_memory_bytes()))
        self.generator, self._functions = Generator(self, Target(C())), {}

    def kernels(self, node):
        return self.generator.kernels(node)

    def compile(self, partition):
        kernels = {launch.kernel for node in partition.nodes for launch in self.generator.launches(node)}
        if missing := kernels - self._functions.keys():
            with tempfile.TemporaryDirectory() as folder:
                source, library = Path(folder, "unit.c"), Path(folder, "unit.so")
                source.write_text(self.generator.unit(missing))
                subprocess.run([sys.executable, "-m", "ziglang", "cc", *FLAGS, source, "-o", library], check=True)
                self._functions |= {kernel: ctypes.CDLL(library)[kernel.name] for kernel in missing}
        return super().compile(partition)

    def bind(self, node, partition):
        work = [(launch, self.generator.locate(launch, partition)) for launch in self.generator.launches(node)]

        def run():
            for launch, bounds in work:
                addresses = [bound.buffer.host.ctypes.data + bound.offset for bound in bounds]
                arrays = [(ctypes.c_int64 * len(values))(*values) for values in (addresses, launch.parameters)]
                # Backwards and one at a time: no group may depend on another.
                for group in reversed(range(launch.groups)):
                    self._functions[launch.kernel](*arrays, ctypes.c_int64(group), ctypes.c_int64(group + 1))

        return run
