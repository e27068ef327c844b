"""Compiles the generator's kernels, binds their arguments, and launches them."""

import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyopencl as cl
from crosstie.backends import Buffer, Executable, Partition
from crosstie.backends.generator import Generator, Kernel, Launch


class Memory(Buffer):
    def __init__(self, nbytes: int, handle: cl.Buffer) -> None:
        super().__init__(nbytes)
        self.handle = handle


class Compiler:
    def __init__(self, context: cl.Context, generator: Generator) -> None:
        self.context, self.generator = context, generator
        self.programs: dict[Kernel, cl.Program] = {}
        exact = context.devices[0].single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self.options = ["-w", "-cl-fp32-correctly-rounded-divide-sqrt"] if exact else ["-w"]

    def compile(self, kernels: Iterable[Kernel]) -> None:
        """As one program, since a compiler is slow to start."""
        if missing := [kernel for kernel in dict.fromkeys(kernels) if kernel not in self.programs]:
            program = cl.Program(self.context, self.generator.unit(missing)).build(self.options)
            self.programs |= dict.fromkeys(missing, program)


class Launches(Executable):
    def __init__(self, queue: cl.CommandQueue, compiler: Compiler, partition: Partition) -> None:
        self.queue, self.compiler, self.partition = queue, compiler, partition
        self.buffers: list[Buffer] = []
        work = [compiler.generator.launches(node) for node in partition.nodes]
        compiler.compile(launch.kernel for launches in work for launch in launches)
        self.calls = [[self._bind(launch) for launch in launches] for launches in work]

    def _bind(self, launch: Launch) -> Callable[[], object]:
        """The dialect's convention: a buffer and a byte offset for each argument, and then the parameters."""
        bounds = self.compiler.generator.locate(launch, self.partition)
        self.buffers += [bound.buffer for bound in bounds]
        arguments = [part for bound in bounds for part in (bound.buffer.handle, np.int64(bound.offset))]
        arguments += map(np.int64 if launch.kernel.wide else np.int32, launch.parameters)
        kernel = cl.Kernel(self.compiler.programs[launch.kernel], launch.kernel.name)
        kernel.set_args(*arguments)
        threads = launch.kernel.threads
        return lambda: cl.enqueue_nd_range_kernel(self.queue, kernel, (launch.groups * threads,), (threads,))

    def launch(self) -> None:
        for calls in self.calls:
            for call in calls:
                call()

    def profile(self) -> Sequence[float]:
        seconds = []
        self.queue.finish()
        for calls in self.calls:
            start = time.perf_counter()
            for call in calls:
                call()
            self.queue.finish()
            seconds.append(time.perf_counter() - start)
        return seconds
